"""Build a simulation's plan, and each site's partition of the data, from its arguments."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, ValidationError

from wardround.simulation import datasets, phantoms, variants
from wardround.simulation.partitioning import Scenario, partition_cases
from wardround_client import methods
from wardround_client.readers import describe_missing_patients, labels, read_cases, validation
from wardround_client.readers.attributes import attach_attributes
from wardround_client.readers.case import Case, normalize_id, split_classes
from wardround_client.readers.file_index import FileIndex
from wardround_client.readers.options import ReaderOptions
from wardround_client.readers.splits import assign_simulation_splits
from wardround_common.errors import (
    ConfigError,
    DataError,
    format_list,
    format_validation_error,
    suggest_name,
)
from wardround_common.names import normalize_name
from wardround_common.plan import Plan, make_plan
from wardround_common.task_types import TASK_TYPES, TaskType

MAX_SITES = 200
_DEFAULT_SITE_COUNT = 3

Source = str | PathLike[str]
TaskList = str | Sequence[Sequence[str]]
Sites = int | Mapping[str, Source]


class SimulationOptions(ReaderOptions):
    """A plan's [simulation] table."""

    sites_by: str | None = None
    """The label sheet's column, or the part of the path, that gives each image's site."""
    order: NonNegativeInt = 0
    """Seeds a shuffle of the classes among the tasks, or else of the tasks. 0 does not shuffle."""


@dataclass(frozen=True)
class _DataSet:
    cases: list[Case]
    numbers: dict[str, str]
    """A downloaded data set's class names, by label number."""
    task_type: TaskType

    @property
    def classes(self) -> list[str]:
        # Of several spellings, the most frequent comes last and is kept.
        counts = reversed(Counter(case.label for case in self.cases).most_common())
        names = (name for label, _ in counts for name in split_classes(label))
        spellings = {normalize_name(name): name for name in map(self.task_type.get_label, names)}
        return sorted(spellings.values(), key=_get_sort_key)

    def rename_labels(self, names: Mapping[str, str]) -> "_DataSet":
        cases = labels.rename_labels(self.cases, self.task_type.map_classes(names))
        return replace(self, cases=cases)


@dataclass(frozen=True)
class ScenarioBuilder:
    """Reads the data of a simulation. `keys` are a plan's keys, with or without tasks."""

    keys: dict[str, Any]
    directory: Path
    file_index: FileIndex
    notes: list[str] = field(default_factory=list)
    """Warnings about the data, for the user."""

    @cached_property
    def _options(self) -> SimulationOptions:
        plan = check_options(self.keys)
        layout = {"sequences": plan.sequences, "group_by": plan.group_by}
        if misplaced := layout.keys() & plan.simulation:
            raise ConfigError(f"{min(misplaced)} is a top-level key. Move it out of [simulation].")
        try:
            options = SimulationOptions.model_validate({**plan.simulation, **layout})
        except ValidationError as error:
            raise ConfigError(
                f"In [simulation]: {format_validation_error(error, SimulationOptions)}"
            ) from error
        if "task_type" in options.model_fields_set:
            raise ConfigError("In [simulation]: task_type belongs at the plan's top. Move it.")
        return options.model_copy(update={"task_type": check_options(self.keys).task_type})

    def build_scenario(
        self, data: Source | None, tasks: TaskList | None, sites: Sites | None
    ) -> Scenario:
        """Return the plan and partitions for `simulate`'s arguments, and add to `notes`."""
        if data and datasets.is_dataset_name(data):
            self.keys.setdefault("task_type", datasets.get_task_type(str(data)))
        scenario = self._partition_data(data, tasks, sites)
        cases = [case for partition in scenario.shares.values() for case in partition]
        if isinstance(sites, Mapping):
            # Separate exports may give one id to different patients.
            cases = [
                case._replace(patient=case.patient and f"{site}/{case.patient}")
                for site, partition in scenario.shares.items()
                for case in partition
            ]
        self.notes.extend(validation.describe_overlaps(cases))
        self.notes.extend(validation.describe_site_overlaps(scenario.shares))
        return scenario

    def _partition_data(
        self, data: Source | None, tasks: TaskList | None, sites: Sites | None
    ) -> Scenario:
        has_site_data = isinstance(sites, Mapping)
        task_sources = [
            tasks is not None,
            sites is not None,
            "task" in self.keys and not has_site_data,
        ]
        if sum(task_sources) > 1:
            raise ConfigError("Give only one of --tasks, --sites, --site and a plan's tasks.")
        if self._options.sites_by:
            if data is None or tasks is not None or sites is not None:
                raise ConfigError("--sites-by needs DATA, and no --tasks, --sites or --site.")
            return self._build_from_site_data(
                self._group_by_site(self._read_data_set(data)), "a value of that column"
            )
        if isinstance(sites, Mapping):
            if data is not None:
                raise ConfigError("Give either DATA or --site NAME=PATH, not both.")
            sets = {site.strip(): self._read_data_set(source) for site, source in sites.items()}
            return self._build_from_site_data(sets, "given as --site NAME=PATH")
        if sites is not None and not 1 <= sites <= MAX_SITES:
            raise ConfigError(f"--sites is {sites}. Give a number from 1 to {MAX_SITES}.")
        if data is None and self._options.task_type != "single-label":
            raise ConfigError("The phantoms have one label each. Give DATA, or remove task_type.")
        if data is None:
            if self._options.sequences or self._options.group_by:
                raise ConfigError("sequences and group_by need DATA: phantoms are single images.")
            plan = self._build_plan(phantoms.CLASSES, tasks, sites, phantoms.TASKS)
            return self._generate_phantoms(plan if sites is None else self._shuffle_tasks(plan))
        data_set = self._read_data_set(data)
        classes = data_set.classes
        plan = self._build_plan(classes, tasks, sites, None, data_set.numbers)
        used = {name for task in plan.tasks for name in task.classes}
        if unused := [name for name in classes if name not in used]:
            self.notes.append(
                f"These classes are in no task, so they are not used: {format_list(unused)}"
            )
        partitions = partition_cases(data_set.cases, plan, unevenly=sites is not None)
        return Scenario(plan if sites is None else self._shuffle_tasks(plan), partitions)

    def _build_plan(
        self,
        classes: Sequence[str],
        tasks: TaskList | None,
        site_count: int | None,
        default_groups: Sequence[Sequence[str]] | None,
        numbers: Mapping[str, str] | None = None,
    ) -> Plan:
        if selected := check_options(self.keys).classes:
            default_groups = None
        groups = default_groups or _group_classes(selected or classes)
        if site_count is not None or self._options.task_type == "multi-label":
            groups = [selected or classes] * (site_count or _DEFAULT_SITE_COUNT)
        if tasks is not None:
            groups = parse_tasks(tasks) if isinstance(tasks, str) else tasks
        task_keys = [{"site": f"site-{n}", "classes": group} for n, group in enumerate(groups, 1)]
        plan = make_plan({"task": task_keys, **self.keys})
        if len(plan.sites) > MAX_SITES:
            raise ConfigError(
                f"The plan has {len(plan.sites)} sites, and the limit is {MAX_SITES}."
            )
        plan = self._resolve_class_names(plan, dict.fromkeys(plan.sites, classes), numbers or {})
        if site_count is None:
            return variants.with_classes_shuffled(plan, self._options.order)
        return plan

    def _shuffle_tasks(self, plan: Plan) -> Plan:
        return variants.with_tasks_shuffled(plan, self._options.order)

    def _resolve_class_names(
        self, plan: Plan, classes: Mapping[str, Sequence[str]], numbers: Mapping[str, str]
    ) -> Plan:
        """Give each task its classes, spelt as the data does, and refuse those that it lacks."""
        problems, tasks = [], []
        spellings: dict[str, str] = {}
        for task in plan.tasks:
            known = {**numbers, **{normalize_id(label): label for label in classes[task.site]}}
            found = {n: known[normalize_id(n)] for n in plan.classes if normalize_id(n) in known}
            spellings |= found
            problems += [
                f"Site {task.site} is given the class {name!r}, which its data lacks. "
                + suggest_name(name, classes[task.site])
                for name in task.classes
                if normalize_id(name) not in known
            ]
            names = [known.get(normalize_id(name), name) for name in task.classes]
            tasks.append({**dict(task), "classes": names or list(found.values())})
        all_classes = list(dict.fromkeys(name for names in classes.values() for name in names))
        problems += [
            f"No site's data has the plan's class {name!r}. {suggest_name(name, all_classes)}"
            for name in plan.classes
            if name not in spellings
        ]
        if problems:
            raise ConfigError(format_list(list(dict.fromkeys(problems)), separator="\n"))
        top_level = tuple(spellings[name] for name in plan.classes)
        return plan.model_copy(update={"classes": top_level}).with_tasks(tasks)

    def _group_by_site(self, data_set: _DataSet) -> dict[str, _DataSet]:
        """Group the cases by site, spelt as in the plan, or else as in its first row."""
        planned = make_plan(self.keys).sites if "task" in self.keys else []
        names = {normalize_id(name): name for name in planned}
        sets: dict[str, _DataSet] = {}
        for case in data_set.cases:
            if not case.site:
                raise DataError(
                    f"The column {self._options.sites_by} has no value for {case.path}. Fill it in."
                )
            name = names.setdefault(normalize_id(case.site), case.site)
            sets.setdefault(name, _DataSet([], {}, data_set.task_type)).cases.append(case)
        if len(sets) > MAX_SITES:
            raise ConfigError(
                f"--sites-by {self._options.sites_by} gives {len(sets)} sites, and the limit is "
                f"{MAX_SITES}."
            )
        return {name: sets[name] for name in sorted(sets, key=_get_sort_key)}

    def _build_from_site_data(self, sets: Mapping[str, _DataSet], origin: str) -> Scenario:
        spellings = labels.choose_spellings(n for each in sets.values() for n in each.classes)
        sets = {site: data_set.rename_labels(spellings) for site, data_set in sets.items()}
        classes = {site: data_set.classes for site, data_set in sets.items()}
        keys = self.keys
        if "task" not in keys:
            # Of spellings that differ in letter case, the first site's is kept.
            all_names = [name for names in classes.values() for name in names]
            unique_names = {normalize_name(name): name for name in reversed(all_names)}
            names = sorted(unique_names.values(), key=_get_sort_key)
            keys = {"classes": names, "task": [{"site": site} for site in sets], **keys}
        plan = make_plan(keys)
        if differing := sorted(set(plan.sites) ^ set(sets)):
            raise ConfigError(
                f"Site {differing[0]} must both have a task in the plan and be {origin}."
            )
        partitions = {site: data_set.cases for site, data_set in sets.items()}
        return Scenario(
            self._shuffle_tasks(self._resolve_class_names(plan, classes, {})), partitions
        )

    def _generate_phantoms(self, plan: Plan) -> Scenario:
        partitions = {}
        for site in plan.sites:
            classes = {name for task in plan.tasks if task.site == site for name in task.classes}
            directory = self.directory / "synthetic" / f"seed-{plan.seed}" / site
            phantoms.write_site(directory, site, sorted(classes), plan.seed)
            partitions[site] = read_cases(directory, self.file_index, ReaderOptions()).cases
        size = plan.image_size or phantoms.SIDE_PX
        return Scenario(plan.model_copy(update={"image_size": size, "synthetic": True}), partitions)

    def _read_data_set(self, source: Source) -> _DataSet:
        path = Path(source).expanduser()
        numbers: dict[str, str] = {}
        if datasets.is_dataset_name(path):
            path, numbers = datasets.fetch_dataset(path.name)
        options, required = self._options, check_options(self.keys).required_sequences
        listing = read_cases(path, self.file_index, options, options.sites_by, required)
        self.notes.extend(listing.notes)
        if self._options.ignore_patient_ids:
            self.notes.append(f"{source} is split by image, because patient ids are ignored.")
        elif missing := describe_missing_patients(listing, path):
            self.notes.append(
                f"{source} is split by image, not by patient, so scores are too high if a patient "
                f"has several images: {missing}"
            )
        subgroups = list(check_options(self.keys).subgroups)
        cases = attach_attributes(path, self._options, listing.cases, subgroups)
        task_type = TASK_TYPES[self._options.task_type]
        cases = labels.rename_labels(cases, task_type.map_classes(numbers))
        return _DataSet(assign_simulation_splits(cases, self.keys["seed"]), numbers, task_type)


def check_options(keys: dict[str, Any]) -> Plan:
    """Validate the plan keys that do not depend on the data, before anything is written."""
    if "task" not in keys:  # The data decides the tasks, against which drop_classes is checked.
        keys = {**keys, "task": [{"site": "any", "classes": ["any"]}], "drop_classes": []}
    plan = make_plan(keys)
    if problem := methods.describe_missing_method(plan.method):
        raise ConfigError(problem)
    return plan


def parse_tasks(tasks: str) -> list[list[str]]:
    groups = [[name.strip() for name in group.split(",")] for group in tasks.split("/")]
    if not all(map(all, groups)):
        raise ConfigError(
            f"--tasks {tasks!r} leaves a site or a class empty. Write it like a,b/c/d."
        )
    return groups


def _group_classes(classes: Sequence[str]) -> list[Sequence[str]]:
    """Divide `classes` into consecutive groups, one for each site, larger groups first."""
    count = min(_DEFAULT_SITE_COUNT, len(classes))
    ends = [-(-len(classes) * k // count) for k in range(count + 1)]
    return [classes[ends[k] : ends[k + 1]] for k in range(count)]


def _get_sort_key(label: str) -> tuple[int, str, str]:
    """Sort numbers by value, and other labels by name."""
    return len(label) if label.isdigit() else 0, normalize_name(label), label
