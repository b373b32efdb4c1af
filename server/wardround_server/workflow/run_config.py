"""Resolve a plan into the settings of a run, and check that it can resume from the ledger."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from wardround_common.errors import ConfigError, format_list
from wardround_common.io.hashing import hash_file
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.plan import Plan
from wardround_common.plan_options import FEDAVG
from wardround_common.protocol.geometry import resolve_preprocessing
from wardround_common.task import Task
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.storage.ledger import Ledger
from wardround_server.storage.schema import Settings, Setup, TaskEntry
from wardround_server.transport.site_client import SiteClient
from wardround_server.workflow import defaults
from wardround_server.workflow.evidence import check_study_options
from wardround_server.workflow.sizing import RunSizer
from wardround_server.workflow.throughput import collect_throughput

_SIZED_FIELDS = {
    "image_size",
    "rounds",
    "max_epochs",
    "augmentation_strength",
    "time_budget_minutes",
}


def resolve_setup(
    ledger: Ledger,
    sites: SiteClient,
    callback: RunCallback,
    inventory: DataInventory,
    committed: Sequence[TaskEntry],
    *,
    is_deployment: bool,
) -> Setup:
    """Resolve the setup. Raises ConfigError if it contradicts a committed task."""
    check_study_options(plan := inventory.plan)
    previous = ledger.read_setup() if committed else None
    settings = _resolve_settings(inventory, previous.settings if previous else None)
    if not previous:
        return _create_setup(ledger, sites, callback, RunSizer(inventory, settings, is_deployment))
    settings = _round_image_size(plan, settings, previous)
    versions = {reply.version for reply in inventory.replies.values()}
    # An upgrade may change the defaults of the settings that the plan omits.
    compared_keys = plan.settings if versions != {committed[-1].version} else None
    changes = [
        *_iter_setting_changes(previous.settings, settings, compared_keys),
        *_iter_task_changes(committed, inventory, is_deployment),
    ]
    if changes:
        raise make_resume_error(changes)
    return Setup(
        settings=settings,
        tasks=plan.tasks,
        start=previous.start,
        synthetic=plan.synthetic or previous.synthetic,
        throughput=previous.throughput,
    )


def _create_setup(
    ledger: Ledger, sites: SiteClient, callback: RunCallback, sizer: RunSizer
) -> Setup:
    plan, throughput = sizer.inventory.plan, {}
    settings = _round_image_size(plan, sizer.select_unmeasured_settings(), None)
    start = _store_initial_encoder(ledger, plan, settings)
    if sizer.needs_throughput:
        callback.on_step("Measuring the sites' throughput")
        throughput = collect_throughput(sites, sizer, start, ledger.read_setup())
        settings = _round_image_size(plan, sizer.fit_settings(throughput), None)
        callback.on_event(sizer.describe_fit(settings, throughput))
        if settings.image_size != start.spec.image_size:
            start = _store_initial_encoder(ledger, plan, settings)
    return Setup(
        settings=settings,
        tasks=plan.tasks,
        start=start,
        synthetic=plan.synthetic,
        throughput=throughput,
    )


def make_resume_error(changes: Sequence[str]) -> ConfigError:
    return ConfigError(
        "The directory holds a run that differs from this one:\n"
        + format_list([f"- {change}" for change in changes], separator="\n")
        + "\nUndo the change to resume, or start in a new directory."
    )


def _store_initial_encoder(ledger: Ledger, plan: Plan, settings: Settings) -> EncoderRef:
    # Imported late, since a resumed run needs no torch.
    from wardround_server.workflow.backbones import create_initial_encoder

    encoder = create_initial_encoder(plan, settings.backbone, settings.image_size)
    spec = encoder.spec.model_copy(update={"preprocessing": settings.preprocessing})
    return EncoderRef(spec=spec, weights=ledger.weights.add(encoder.dump(half_precision=True)))


def _resolve_settings(inventory: DataInventory, previous: Settings | None) -> Settings:
    plan, method = inventory.plan, inventory.method
    head = plan.head or method.head
    gate = (method.gate and head != "softmax") if plan.gate is None else plan.gate
    if head == "softmax" and not method.has_classifier:
        raise ConfigError(f'{plan.method} trains no classifier. Use head = "lda" or "ncm".')
    if plan.task_type == "multi-label" and method.trains and not method.is_multi_label:
        raise ConfigError(f"{plan.method} does not support multi-label tasks. Use another method.")
    if head == "softmax" and gate:
        raise ConfigError(
            "The gate must add new classes to the teacher's head, which a softmax head cannot do. "
            'Use gate = false, or head = "lda".'
        )
    if plan.method == FEDAVG and (head != "softmax" or plan.refresh is False):
        raise ConfigError(
            "fedavg averages a softmax classifier, and every site trains in each round. "
            "Remove head and refresh from the plan."
        )
    preprocessing = resolve_preprocessing(
        plan.preprocessing,
        defaults.list_geometries(inventory),
        previous.preprocessing if previous else None,
    )
    # RunSizer resolves these for a new run. A resumed run keeps those that the plan omits.
    sizes: dict[str, Any] = {"image_size": defaults.MAX_SIZE_PX}
    sizes |= previous.model_dump(include=_SIZED_FIELDS) if previous else {}
    explicit_sizes: dict[str, Any] = {
        "image_size": plan.image_size,
        "rounds": plan.laps if plan.method == FEDAVG else None,
        "time_budget_minutes": plan.time_budget_minutes,
    }
    weights = _hash_weights_file(plan, previous)
    return Settings(
        method=plan.method,
        settings=method.settings,
        backbone=plan.backbone or _select_backbone(plan, previous),
        pretrained=plan.pretrained,
        weights=weights,
        preprocessing=preprocessing,
        epochs=plan.epochs,
        seed=plan.seed,
        head=head,
        refresh=(method.refresh and not plan.epsilon) if plan.refresh is None else plan.refresh,
        gate=gate,
        epsilon=plan.epsilon,
        task_type=plan.task_type,
        **sizes | {key: value for key, value in explicit_sizes.items() if value},
    )


def _hash_weights_file(plan: Plan, previous: Settings | None) -> str | None:
    if not plan.weights:
        return None
    if plan.weights.is_file():
        return hash_file(plan.weights)
    # Once a task is committed, the ledger holds the initial weights and the file may be deleted.
    if previous and previous.weights:
        return previous.weights
    raise ConfigError(f"There is no weights file at {plan.weights}. Check the path.")


def _select_backbone(plan: Plan, previous: Settings | None) -> str:
    if previous:
        return previous.backbone
    from wardround_server.workflow.backbones import select_default_backbone

    return select_default_backbone(plan)


def _round_image_size(plan: Plan, settings: Settings, previous: Setup | None) -> Settings:
    if previous and settings.image_size == previous.settings.image_size:
        return settings
    from wardround_server.workflow.backbones import round_image_size

    spec = previous.start.spec if previous else None
    size = round_image_size(plan, settings.backbone, settings.image_size, spec)
    return settings.model_copy(update={"image_size": size})


def _iter_setting_changes(
    previous: Settings, current: Settings, keys: Iterable[str] | None
) -> Iterator[str]:
    """Of the method's own settings, compare those in `keys`, or all if it is None."""
    old, new = (
        item.model_dump(exclude={"settings"}) | {"task_type": item.task_type}
        for item in (previous, current)
    )
    if previous.epsilon and current.epsilon:
        del old["epsilon"]  # Raising it gives the sites a budget for appended tasks.
    if previous.method == current.method:
        # A setting that an upgrade added or removed is not a change.
        for key in previous.settings.keys() & (current.settings if keys is None else keys):
            old[f"settings.{key}"] = previous.settings[key]
            new[f"settings.{key}"] = current.settings[key]
    for key in sorted(old):
        if old[key] != new[key]:
            before, after = ("unset" if value is None else value for value in (old[key], new[key]))
            yield f"the setting {key} was {before} and is now {after}"


def _iter_task_changes(
    committed: Sequence[TaskEntry], inventory: DataInventory, is_deployment: bool
) -> Iterator[str]:
    for entry in committed:
        number, site = entry.number, entry.task.site
        if (reply := inventory.replies.get(site)) is None:
            continue
        # Other code under another version is an upgrade. Under the same version it is an edit.
        if reply.version == entry.version and reply.method.code != entry.code:
            yield f"the method's code behind task {number} has changed at site {site}"
        # In a deployment, each site's own policy governs changes to its data.
        for item in () if is_deployment else entry.cohort:
            if inventory.get_class_inventory(site, item.name).manifest != item.manifest:
                yield f"the data behind task {number} has changed: {item.name!r} at site {site}"


def describe_task(task: Task) -> str:
    labels = [task.qualify_class_name(name) for name in task.all_classes]
    return f"{task.site} ({format_list(labels) or 'any classes'})"
