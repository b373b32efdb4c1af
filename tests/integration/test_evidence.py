"""A study's results, from aggregates, against scikit-learn on the pooled predictions."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as sk

import wardround
from support.in_process_federation import InProcessFederation
from support.samples import make_image, run_simulation
from wardround_client.config import SiteDirectory
from wardround_common.models.model_file import ModelFile
from wardround_server.reporting.results_local import score_predictions

CLASSES = ("grade 10", "grade 1", "grade 2")
GRADES = np.array([2, 0, 1])
TARGET, TARGET_INDEX = "grade 2", 2
OPTIONS = {
    "method": "frozen",
    "ordinal": True,
    "target_sensitivity": {TARGET: 0.9},
    "subgroups": ["sex", "age"],
}
PATIENT_COUNTS = {"train": 10, "val": 6, "test": 12}
COLUMNS = ("path", "label", "split", "patient", "Gender", "age")


def write_patients(directory, split, label, numbers):
    """Write one or two images a patient. Most men's test images look like another class."""
    directory.mkdir(exist_ok=True)
    with (directory / "labels.csv").open("a", newline="") as file:
        sheet = csv.writer(file)
        if not file.tell():
            sheet.writerow(COLUMNS)
        for number in numbers:
            patient, sex = f"{split}-{CLASSES.index(label)}-{number}", "FM"[number % 2]
            for visit in range(1 + (number % 3 == 0)):
                rng = np.random.default_rng([number, visit, *f"{directory.name}{patient}".encode()])
                is_atypical = rng.random() < (0.8 if (sex, split) == ("M", "test") else 0.1)
                look = str(rng.choice(CLASSES)) if is_atypical else label
                path = f"{patient}-{visit}.png"
                image = make_image(look, directory.name, path, side=12)
                Image.fromarray(image).save(directory / path)
                sheet.writerow([path, label, split, patient, sex, 30 + 35 * (number % 4 > 1)])


class Study(InProcessFederation):
    def add_site(self, name):
        for split, count in PATIENT_COUNTS.items():
            for label in CLASSES:
                write_patients(self.get_data_path(name), split, label, range(count))
        self.sites[name] = SiteDirectory(self.root / name)
        self.configure(name, ignore_patient_ids=False)

    def run_sites(self, *sites, **keys):
        return self.run(*((site, CLASSES) for site in sites), **{**OPTIONS, **keys})

    def predict(self, *sites, split="test"):
        rows = [
            row | {"path": self.get_data_path(site) / row["path"], "site": site}
            for site in sites
            for row in csv.DictReader(
                (self.get_data_path(site) / "labels.csv").read_text().split("\n")
            )
            if row["split"] == split
        ]
        model = wardround.load_model(self.root / "model.safetensors")
        predictions = model.predict(*[Image.open(row["path"]) for row in rows])
        probabilities = np.array([[p.probabilities[name] for name in CLASSES] for p in predictions])
        return SimpleNamespace(
            probabilities=probabilities,
            predicted=probabilities.argmax(axis=1),
            labels=np.array([CLASSES.index(row["label"]) for row in rows]),
            patients=np.array([f"{row['site']} {row['patient']}" for row in rows]),
            **{key: np.array([row[key] for row in rows]) for key in ("site", "Gender", "age")},
        )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """North and south train, and then west, which sets evaluate_only, joins."""
    study = Study(tmp_path_factory.mktemp("study"))
    study.add_site("west")
    study.configure("west", ignore_patient_ids=False, evaluate_only=True)
    study.without_west = study.run_sites("north", "south")
    study.model_without_west = (study.root / "model.safetensors").read_bytes()
    study.results = study.run_sites("north", "south", "west")
    study.pools = {
        "internal": (study.results, study.predict("north", "south")),
        "external": (study.results.external, study.predict("west")),
    }
    return study


@pytest.fixture(params=["internal", "external"])
def pool(study, request):
    return study.pools[request.param]


def assert_metrics_match(scores, labels, probabilities):
    predicted = probabilities.argmax(axis=1)
    kappa = sk.cohen_kappa_score(GRADES[labels], GRADES[predicted], weights="quadratic")
    assert scores.confusion_matrix == sk.confusion_matrix(labels, predicted).tolist()
    assert scores.accuracy == pytest.approx(sk.accuracy_score(labels, predicted))
    assert scores.balanced_accuracy == pytest.approx(sk.balanced_accuracy_score(labels, predicted))
    assert scores.quadratic_weighted_kappa == pytest.approx(kappa)
    auroc = sk.roc_auc_score(labels, probabilities, multi_class="ovr")
    assert scores.auroc == pytest.approx(auroc, abs=0.005)
    actual = [(c.precision, c.sensitivity, c.f1) for c in scores.per_class.values()]
    expected = np.transpose(sk.precision_recall_fscore_support(labels, predicted)[:3])
    np.testing.assert_allclose(actual, expected)


def test_image_metrics_match_scikit_learn(pool):
    scores, cases = pool
    assert 0.4 < scores.accuracy < 0.9
    assert_metrics_match(scores, cases.labels, cases.probabilities)


def test_patient_metrics_match_scikit_learn_on_mean_probabilities(pool):
    scores, cases = pool
    masks = [cases.patients == patient for patient in np.unique(cases.patients)]
    labels = np.array([cases.labels[mask][0] for mask in masks])
    probabilities = np.array([cases.probabilities[mask].mean(axis=0) for mask in masks])
    assert_metrics_match(scores.patient_level, labels, probabilities)


def test_curves_match_scikit_learn(pool):
    scores, cases = pool
    for index, name in enumerate(CLASSES):
        expected = sk.average_precision_score(cases.labels == index, cases.probabilities[:, index])
        actual = scores.curves.precision_recall[name].average_precision
        assert actual == pytest.approx(expected, abs=0.02)
    bins = (cases.probabilities.max(axis=1) * 15).astype(int).clip(max=14)
    expected = [(cases.predicted == cases.labels)[bins == k].mean() for k in np.unique(bins)]
    assert scores.curves.calibration.accuracy == pytest.approx(expected, abs=1e-3)


def test_operating_point_matches_scikit_learn_pooled_and_at_each_site(pool):
    scores, cases = pool
    point = scores.operating_points[TARGET]
    assert set(point.per_site) == set(cases.site)
    for site, actual in {None: point.pooled, **point.per_site}.items():
        mask = cases.site == site if site else slice(None)
        is_flagged = cases.probabilities[mask, TARGET_INDEX] >= point.threshold
        (npv, ppv), (specificity, sensitivity), *_ = sk.precision_recall_fscore_support(
            cases.labels[mask] == TARGET_INDEX, is_flagged
        )
        expected = {"sensitivity": sensitivity, "specificity": specificity, "ppv": ppv, "npv": npv}
        assert {name: getattr(actual, name) for name in actual.intervals} == pytest.approx(expected)


def test_threshold_in_model_file_reaches_target_on_validation_images(study):
    point, cases = (
        study.results.operating_points[TARGET],
        study.predict("north", "south", split="val"),
    )
    assert ModelFile.read(study.root / "model.safetensors").card.thresholds == {
        TARGET: point.threshold
    }
    sensitivity = np.mean(
        cases.probabilities[cases.labels == TARGET_INDEX, TARGET_INDEX] >= point.threshold
    )
    assert sensitivity == pytest.approx(point.validation_sensitivity, abs=0.07)
    assert point.validation_sensitivity >= 0.9


def test_subgroup_accuracy_matches_scikit_learn(pool):
    scores, cases = pool
    masks = {
        ("sex", "female"): cases.Gender == "F",
        ("sex", "male"): cases.Gender == "M",
        ("age", "under 40"): cases.age == "30",
        ("age", "60 to under 80"): cases.age == "65",
    }
    for (attribute, group), mask in masks.items():
        expected = sk.accuracy_score(cases.labels[mask], cases.predicted[mask])
        assert scores.subgroups[attribute].groups[group].accuracy == pytest.approx(expected)
    assert scores.subgroups["age"].groups["80 and over"].accuracy is None


def test_subgroup_gap_is_flagged_only_where_it_exists(study):
    gaps = {(gap.class_name, gap.lower_group) for gap in study.results.subgroups["sex"].gaps}
    assert (None, "male") in gaps
    assert study.results.subgroups["age"].gaps == []


def test_intervals_match_those_of_pooled_predictions(pool):
    scores, cases = pool
    expected = score_predictions(
        CLASSES,
        cases.labels.tolist(),
        np.log(cases.probabilities),
        cases.patients,
        {TARGET: scores.operating_points[TARGET].threshold},
        GRADES.tolist(),
    )
    for select in (
        lambda item: item,
        lambda item: item.patient_level,
        lambda item: item.per_class[TARGET],
        lambda item: item.operating_points[TARGET].pooled,
    ):
        assert len(select(expected).intervals) >= 4
        for name, interval in select(expected).intervals.items():
            assert select(scores).intervals[name] == pytest.approx(interval, abs=0.01), name


def test_task_and_site_figures_lie_within_their_intervals(study):
    results = study.results
    for name in ("average_accuracy", "forgetting", "backward_transfer"):
        assert results.intervals[name][0] < getattr(results, name) < results.intervals[name][1]
    for scores in results.per_site.values():
        assert scores.intervals["accuracy"][0] < scores.accuracy < scores.intervals["accuracy"][1]


def test_external_site_changes_neither_model_nor_headline(study):
    assert (study.root / "model.safetensors").read_bytes() == study.model_without_west
    per_task = {"tasks", "tasks_done", "tasks_planned", "accuracy_matrix", "forgetting_per_task"}
    excluded = {"external", "sites", "local_baseline", *per_task}
    assert study.results.model_dump(exclude=excluded) == study.without_west.model_dump(
        exclude=excluded
    )


def test_patient_counts_list_only_the_splits_that_are_used(study):
    stored = json.loads((study.root / "results.json").read_text())
    assert stored["patient_level"]["patients"]["north"][TARGET] == PATIENT_COUNTS
    external = stored["external"]["patient_level"]["patients"]
    assert external["west"][TARGET] == {"train": 0, "val": 0, "test": 12}
    assert stored["grade_order"] == ["grade 1", "grade 2", "grade 10"]


@pytest.fixture(scope="module")
def changed_study(tmp_path_factory):
    """North adds many hard test images, and then sets evaluate_only while south retires."""
    study = Study(tmp_path_factory.mktemp("changed"))
    tasks = [("north", CLASSES[:2]), ("south", CLASSES), ("north", CLASSES[:2])]
    study.run(*tasks[:2], method="frozen")
    for label in CLASSES[:2]:
        write_patients(study.get_data_path("north"), "test", label, range(101, 181, 2))
    study.after_new_images = study.run(*tasks, method="frozen")
    study.configure("north", ignore_patient_ids=False, evaluate_only=True)
    study.after_retirement = study.run(*tasks, tasks[0], retired=["south"], method="frozen")
    return study


def test_declines_and_forgetting_after_new_hard_images_compare_same_images(changed_study):
    """The model of task 1 knew fewer classes, so it really was better at north."""
    results = changed_study.after_new_images
    assert results.accuracy_matrix[2][0] < results.accuracy_matrix[1][0] - 0.05
    assert {decline.task for decline in results.declines} <= {1}
    entry = changed_study.ledger.read_tasks()[2]
    best = max(item["north"].groups[0].correct for item in entry.rescored.values())
    drop = (best - entry.test["north"].groups[0].correct) / sum(entry.test["north"].images)
    assert set(entry.rescored) == {1, 2}
    assert results.forgetting_per_task[0] == pytest.approx(drop)


def test_results_after_retirement_cover_remaining_sites_and_classes(changed_study):
    results = changed_study.after_retirement
    assert (results.retired_sites, results.unscored_classes) == (["south"], [CLASSES[2]])
    assert results.average_accuracy == pytest.approx(results.per_site["north"].accuracy)
    assert results.balanced_accuracy == pytest.approx(results.per_site["north"].balanced_accuracy)
    assert None not in (results.forgetting, results.auroc)


def test_site_that_sets_evaluate_only_after_training_is_not_external(changed_study):
    assert changed_study.after_retirement.external is None


def test_pooled_simulation_has_subgroups_and_reports_external_site_apart(study, tmp_path):
    tasks = [
        {"site": site, "classes": CLASSES, "evaluate_only": site == "west"}
        for site in ("north", "west")
    ]
    results = run_simulation(
        None,
        tmp_path,
        sites={task["site"]: study.get_data_path(task["site"]) for task in tasks},
        plan={"task": tasks, "subgroups": ["sex"]},
        method="pooled",
    ).results
    assert list(results.external.per_site) == ["west"]
    assert results.average_accuracy == results.accuracy == results.per_site["north"].accuracy
    assert results.subgroups["sex"].left_out_images == 0
