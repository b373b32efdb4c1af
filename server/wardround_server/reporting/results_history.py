"""Compare a model with earlier ones, always on the same test images."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from wardround_common import metrics
from wardround_common.evidence.intervals import Proportion, is_significantly_lower
from wardround_server.reporting.results import Decline
from wardround_server.reporting.results_pools import count_correct
from wardround_server.storage.schema import SiteCounts, TaskEntry


class NamedCounts(NamedTuple):
    """A site's counts with the class names of their indices, which may differ between tasks."""

    counts: SiteCounts
    classes: Sequence[str]

    def count_correct(self, names: Collection[str]) -> tuple[int, int]:
        indices = {index for index in self.counts.classes if self.classes[index] in names}
        return count_correct(self.counts, indices)

    def compute_accuracy(self, names: Collection[str]) -> float | None:
        return metrics.compute_ratio(*self.count_correct(names))

    def list_complete_rows(self) -> dict[str, tuple[int, int]]:
        """Return the correct images and all images of each class that is published whole."""
        images = self.counts.count_images()
        return {
            self.classes[index]: (row[index], images[index])
            for index, row in zip(self.counts.classes, self.counts.confusion, strict=True)
            if row.sum() == images[index]
        }


class _Comparison(NamedTuple):
    kind: Literal["site", "class"]
    name: str
    earlier_correct: int
    latest_correct: int
    image_count: int


class ScoreHistory:
    def __init__(self, entries: Sequence[TaskEntry]) -> None:
        self._entries = entries
        self._manifests: dict[tuple[int, str], dict[str, str]] = {}
        manifests: dict[str, dict[str, str]] = {}
        for entry in entries:
            # Format 1 records only the task's own cohort, and the other sites keep theirs.
            for site, cohort in {entry.task.site: entry.cohort, **entry.site_cohorts}.items():
                changed = {entry.classes[item.index]: item.manifest for item in cohort}
                manifests[site] = manifests.get(site, {}) | changed
            self._manifests |= {(entry.number, site): item for site, item in manifests.items()}

    def has_same_images(self, entry: TaskEntry, site: str, manifests: Mapping[str, str]) -> bool:
        """Whether the classes that `entry` shares with `manifests` had those images at `site`."""
        earlier = self._manifests.get((entry.number, site), {})
        return all(manifests.get(name, digest) == digest for name, digest in earlier.items())

    def find_counts(self, model: TaskEntry, site: str, latest: TaskEntry) -> NamedCounts | None:
        """Return the results of `model` on the images of `site` that `latest` was scored on."""
        if site not in model.test or site not in latest.test:
            return None
        manifests = self._manifests.get((latest.number, site), {})
        if self.has_same_images(model, site, manifests):
            return NamedCounts(model.test[site], model.classes)
        for entry in self._entries[model.number : latest.number]:
            counts = entry.rescored.get(model.number, {}).get(site)
            if counts and self.has_same_images(entry, site, manifests):
                return NamedCounts(counts, entry.classes)
        return None

    def rebase_matrix(self, matrix: metrics.AccuracyMatrix) -> list[list[float | None]]:
        """Return the accuracy `matrix` with each score on the images of its last row, or None."""
        entries = self._entries[: len(matrix)]
        rebased, latest = [list(row) for row in matrix], entries[-1]
        for column, task in enumerate(entries):
            site, names = task.task.site, list_task_classes(task)
            if self.has_same_images(task, site, self._manifests[latest.number, site]):
                continue
            for row in range(column, len(entries)):
                counts = self.find_counts(entries[row], site, latest)
                rebased[row][column] = counts.compute_accuracy(names) if counts else None
        return rebased

    def find_declines(self, sites: Collection[str]) -> list[Decline]:
        """Return the significant declines of `sites` and of their classes, largest first."""
        latest, declines = self._entries[-1], []
        for model in self._entries[:-1]:
            for kind, name, earlier, now, image_count in self._iter_comparisons(model, sites):
                # One trial for each patient, and no credit for pairing: both are conservative.
                trials = image_count * _compute_patient_share(latest, sites, kind, name)
                best, current = (Proportion(n / image_count, trials) for n in (earlier, now))
                if is_significantly_lower(current, best):
                    declines.append(
                        Decline(
                            kind=kind,
                            name=name,
                            best=best.value,
                            task=model.number,
                            now=current.value,
                            test_images=image_count,
                        )
                    )
        largest: dict[tuple[str, str], Decline] = {}
        for decline in sorted(declines, key=lambda item: (item.now - item.best, -item.task)):
            largest.setdefault((decline.kind, decline.name), decline)
        return list(largest.values())

    def _iter_comparisons(self, model: TaskEntry, sites: Collection[str]) -> Iterator[_Comparison]:
        latest = self._entries[-1]
        rows: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        for site in sites:
            if not (earlier := self.find_counts(model, site, latest)):
                continue
            current = NamedCounts(latest.test[site], latest.classes)
            names = {model.classes[index] for index in model.test[site].classes}
            earlier_correct, earlier_count = earlier.count_correct(names)
            correct, image_count = current.count_correct(names)
            if image_count == earlier_count > 0:
                yield _Comparison("site", site, earlier_correct, correct, image_count)
            earlier_rows = earlier.list_complete_rows()
            for name, (correct, image_count) in current.list_complete_rows().items():
                earlier_correct, earlier_count = earlier_rows.get(name, (0, 0))
                if name in names and image_count == earlier_count > 0:
                    rows[name].append((earlier_correct, correct, image_count))
        for name, cells in rows.items():
            yield _Comparison("class", name, *(sum(column) for column in zip(*cells, strict=True)))


def list_task_classes(entry: TaskEntry) -> set[str]:
    return {entry.classes[item.index] for item in entry.cohort}


def _compute_patient_share(
    entry: TaskEntry, sites: Collection[str], kind: Literal["site", "class"], name: str
) -> float:
    """Return the test patients per image of a site or class, or 1 if the entry lacks them."""
    cells = [
        sizes
        for site in ([name] if kind == "site" else sites)
        for index, sizes in (entry.evidence.sizes[site] if entry.evidence else {}).items()
        if kind == "site" or entry.classes[index] == name
    ]
    patient_count = sum(sizes.patients[2] for sizes in cells)
    return metrics.compute_ratio(patient_count, sum(sizes.images[2] for sizes in cells)) or 1
