"""A methods paragraph for a paper. It states only what the ledger records."""

from collections.abc import Iterator

import numpy as np

from wardround_common.errors import format_list
from wardround_common.plan_options import POOLED
from wardround_common.task_types import TASK_TYPES
from wardround_server.reporting.results import Results
from wardround_server.reporting.results_evidence import SplitCounts
from wardround_server.storage.schema import Setup
from wardround_server.views.formatting import format_count, format_percent
from wardround_server.views.study_text import is_comparable

_HEAD_NAMES = {
    "lda": "linear discriminant analysis",
    "ncm": "a nearest-class-mean rule",
    "softmax": "a softmax layer",
}


def build_methods_paragraph(setup: Setup, results: Results) -> str:
    sentences = (
        *_describe_data(setup, results),
        *_describe_model(results),
        *_describe_evaluation(results),
    )
    return " ".join(sentences)


def sum_split_counts(counts_by_class: dict[str, SplitCounts]) -> SplitCounts:
    rows = [dict(counts) for counts in counts_by_class.values()]
    return SplitCounts(**{key: sum(row[key] for row in rows) for key in SplitCounts.model_fields})


def count_training_images(results: Results) -> int:
    """Return the number of training images; of a multi-label run, the most for any finding."""
    counts = np.array(list(results.training_images.values()))
    groups = TASK_TYPES[results.settings.task_type].group_classes(len(counts))
    return int(counts[groups].sum(axis=1).max())


def _describe_data(setup: Setup, results: Results) -> Iterator[str]:
    tasks = [task for task in setup.tasks[: results.tasks_done] if not task.evaluate_only]
    lap_count = max((task.lap for task in tasks), default=1)
    tasks = [task for task in tasks if task.lap == 1]
    sites = format_count(len({task.site for task in tasks}), "site")
    design = f"federated learning at {sites}, in {format_count(len(tasks), 'sequential task')}"
    if lap_count > 1:
        design += f" repeated for {lap_count} laps"
    if rounds := results.settings.rounds:
        design = f"federated averaging at {sites}, in {format_count(rounds, 'round')}"
    if results.settings.method == POOLED:
        design = "training on the pooled images of all training sites"
    versions = format_list(list(dict.fromkeys(task.version for task in results.tasks)))
    nouns = ("finding", "findings") if results.is_multi_label else ("class", "classes")
    yield (
        f"A classifier of {format_count(len(results.classes), *nouns)} "
        f"({format_list(results.classes)}) was developed by {design}, with wardround {versions}."
    )
    if results.synthetic:
        yield "All images were synthetic phantoms."
    if results.settings.epsilon:
        yield (
            f"Each site's outputs were differentially private for each patient "
            f"(ε = {results.privacy.epsilon:.3g}, δ = {results.privacy.delta:g}), so all counts "
            "and scores include random noise."
        )
    elif results.is_multi_label:
        yield (
            "An image could have several findings, and was left out for any that its site had not "
            f"annotated. Each finding had up to {count_training_images(results):,} training images."
        )
    elif level := results.patient_level:
        images, patients = (
            sum_split_counts({site: sum_split_counts(item) for site, item in by_site.items()})
            for by_site in (level.images, level.patients)
        )
        yield (
            f"The training, validation and test sets held {images.train:,}, {images.val:,} and "
            f"{images.test:,} images, from {patients.train:,}, {patients.val:,} and "
            f"{patients.test:,} patients, counted once for each site and class."
        )
    else:
        yield f"The training set held {count_training_images(results):,} images."
    if results.sites_without_patient_ids:
        names = format_list(results.sites_without_patient_ids)
        yield f"The data of {names} had no patient ids, so each image counted as one patient."
    for verb, rejections in (("left out", setup.skipped), ("accepted", setup.accepted)):
        if rejections:
            names = format_list([rejection.site for rejection in rejections])
            yield f"Contributions from {names} failed the quality check and were {verb}."
    if results.retired_sites:
        names = format_list(results.retired_sites)
        yield f"The final model was not tested at {names}, which had left the federation."


def _describe_model(results: Results) -> Iterator[str]:
    settings = results.settings
    weights = "pretrained weights" if settings.pretrained else "random weights"
    yield (
        f"Images were resized to {settings.image_size} pixels square and encoded by "
        f"{settings.backbone}, initialized from {'a local file' if settings.weights else weights}."
    )
    if settings.preprocessing.pooling == "max":
        yield "Each feature of a case was its maximum over the case's slabs, frames or views."
    update_count = sum(task.gate.kept == "student" for task in results.tasks)
    updates = f"updated in {format_count(update_count, 'task')}" if update_count else "not updated"
    if update_count and any(task.lap > 1 for task in results.tasks):
        updates = f"updated {format_count(update_count, 'time')}"
    yield (
        f"The encoder was {updates} (method {settings.method}, seed {settings.seed}), and its "
        f"features were classified by {_HEAD_NAMES[settings.head]}."
    )
    if any(task.gate.student_score is not None for task in results.tasks) and settings.gate:
        metric = "mean AUROC" if results.is_multi_label else "balanced accuracy"
        yield f"Updates were accepted or rejected by their {metric} on validation data."
    if results.is_multi_label:
        yield (
            "Each finding's probability was calibrated on the pooled validation images by Platt "
            "scaling. Its threshold was its validation prevalence, unless it had a target "
            "sensitivity."
        )
    if (temperature := results.tasks[-1].temperature) != 1:
        yield f"Probabilities were temperature-scaled on validation data (T = {temperature:.3g})."
    for name, point in results.operating_points.items():
        if point.threshold is not None:
            yield (
                f"The threshold for {name} ({point.threshold:.3g}) was set on the pooled "
                "validation images, for a sensitivity of "
                f"{format_percent(point.target_sensitivity)}."
            )


def _describe_evaluation(results: Results) -> Iterator[str]:
    if external := results.external:
        yield (
            f"External validation used {format_count(external.test_images, 'image')} from "
            f"{format_list(list(external.per_site))}, which only evaluated the model."
        )
    if results.auroc is not None:
        yield "AUROC is the macro average of one-vs-rest areas, computed from binned scores."
    if results.patient_level and results.patient_level.accuracy is not None:
        yield "Patient-level metrics use the mean probabilities of a patient's images of one class."
    if results.grade_order:
        yield (
            "Agreement on the ordered grades "
            f"({format_list(results.grade_order)}) is quadratic weighted kappa."
        )
    if results.intervals:
        yield "The 95% confidence intervals use a sandwich variance, clustered by patient."
    if results.intervals and results.is_multi_label:
        yield "The interval of a mean over findings is the mean of their bounds, which is wider."
    if attributes := [name for name, item in results.subgroups.items() if is_comparable(item)]:
        yield (
            f"Performance was compared by {format_list(attributes)}, with Newcombe "
            "intervals and a Bonferroni correction."
        )
    if results.local_baseline:
        yield (
            f"At {format_count(len(results.local_baseline), 'site')}, the model was compared, on "
            "the same test images, with linear discriminant analysis fitted to that site's data "
            "alone on the initial encoder's features."
        )
