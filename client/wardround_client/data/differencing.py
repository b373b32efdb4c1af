"""Choose images such that no two releases of a split differ by only a few patients.

Two sums that differ by one patient reveal that patient's features. So a release must be identical
to each earlier one in decoded pixels, or differ from it by at least `floor` patients.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from wardround_client.data.snapshots import ImageEntry, count_patients

Images = Sequence[ImageEntry]


class ImageMatcher:
    """Identifies an image by its pixel digest if that is known, else by its file digest."""

    def __init__(self, present: Images, pixel_digests: Mapping[str, str]) -> None:
        self._pixel_digests = pixel_digests
        self.present = self.group_units(present)
        """The class's images that are in the data now, in any split."""

    def get_identity(self, image: ImageEntry) -> str:
        return self._pixel_digests.get(image.digest, image.digest)

    def group_units(self, images: Iterable[ImageEntry]) -> dict[str, list[str]]:
        """Map each identity to one unit per copy of that image."""
        units = defaultdict(list)
        for image in images:
            units[self.get_identity(image)].append(image.unit)
        return dict(units)

    def find_identical_subset(self, expected: Images, pool: Images) -> Images | None:
        """Return one image of `pool` for each of `expected`, or None if any is missing."""
        required_counts, preferred = Counter(map(self.get_identity, expected)), set(expected)
        subset = []
        for image in sorted(pool, key=lambda image: image not in preferred):
            if required_counts[identity := self.get_identity(image)]:
                required_counts[identity] -= 1
                subset.append(image)
        return subset if len(subset) == len(expected) else None


class _Difference:
    """The difference between a pool of images and one earlier release."""

    def __init__(self, release: Images, pool: Images, matcher: ImageMatcher) -> None:
        self._present = matcher.present
        self._released, self._pooled = matcher.group_units(release), matcher.group_units(pool)
        self._differing = {
            identity
            for identity in self._released.keys() | self._pooled.keys()
            if len(self._released.get(identity, ())) != len(self._pooled.get(identity, ()))
        }
        self._identities_by_unit = defaultdict(set)
        for image in pool:
            self._identities_by_unit[image.unit].add(matcher.get_identity(image))

    def classify_patient(self, unit: str) -> frozenset[bool]:
        """Return whether the patient's images are in the release: all, none or some."""
        return frozenset(identity in self._released for identity in self._identities_by_unit[unit])

    def count_changed_patients(self, left_out: Set[str] = frozenset()) -> int | None:
        """Return a lower bound for the pool without the `left_out` units, or None if identical.

        An image that is missing from the data may be an added one after lossy re-encoding, so
        only the net of those two counts. A further copy of a released image counts as nothing.
        """
        added, missing, omitted = [], [], []
        is_identical = True
        for identity in self._differing.union(*(self._identities_by_unit[u] for u in left_out)):
            before = self._released.get(identity, [])
            after = [unit for unit in self._pooled.get(identity, []) if unit not in left_out]
            is_identical &= len(before) == len(after)
            if after and not before:
                added.append(after[0])
            elif before and not after and identity in self._present:
                omitted.append((before[0], self._present[identity][0]))
            elif before and not after:
                missing.append(before[0])
        if is_identical:
            return None
        # Patient ids may have changed since the release, so count under both sets of ids.
        old_units, new_units = {old for old, _ in omitted}, {new for _, new in omitted}
        net_images = len(added) - len(missing)
        net_added = min(len(set(added) - new_units) - len(set(missing)), net_images)
        net_missing = min(len(set(missing) - old_units) - len(set(added)), -net_images)
        return min(len(old_units), len(new_units)) + max(0, net_added, net_missing)


class Selection(NamedTuple):
    images: Images
    is_deferring: bool = False
    """Whether it omits only new images, of fewer than `floor` patients."""


@dataclass(frozen=True)
class ReleaseGuard:
    """The differencing rule for one split of one class."""

    releases: Collection[Images]
    """Every set that may have been released."""
    repeatable: Collection[Images]
    """Those that the site itself released, so that a repeat reveals nothing new.

    A set that only the coordinator reports is not repeatable: it could report two offered
    snapshots that differ by one patient, and then request both.
    """
    matcher: ImageMatcher
    floor: int

    def is_safe(self, images: Images) -> bool:
        identities = sorted(map(self.matcher.get_identity, images))
        return (
            not images
            or any(identities == sorted(map(self.matcher.get_identity, r)) for r in self.repeatable)
            or not self._sum_deficits(self._compare(images), set())
        )

    def select_images(self, pool: Images) -> Selection | None:
        """Return a largest safe subset of `pool`, or None if it would be under the floor."""
        if self.is_safe(pool):
            return Selection(pool)
        subsets = (self.matcher.find_identical_subset(release, pool) for release in self.releases)
        candidates = [subset for subset in subsets if subset and self.is_safe(subset)]
        for subset in candidates:
            if self._is_deferral(subset, pool):
                return Selection(subset, is_deferring=True)
        if reduced := self._exclude_patients(pool):
            candidates.append(reduced)
        # On a tie, `max` keeps the first, so an earlier release is repeated.
        return Selection(max(candidates, key=count_patients)) if candidates else None

    def _is_deferral(self, subset: Images, pool: Images) -> bool:
        """Return whether `subset` omits only unreleased images, of under `floor` patients."""
        get_identity = self.matcher.get_identity
        released = {get_identity(image) for release in self.releases for image in release}
        retained = set(map(get_identity, subset))
        omitted = [image for image in pool if get_identity(image) not in retained]
        are_new = released.isdisjoint(map(get_identity, omitted))
        return are_new and count_patients(omitted) < self.floor

    def _exclude_patients(self, pool: Images) -> Images | None:
        """Greedily leave out the patient who most reduces the deficits.

        A patient who is in every release reduces all of them by one, which is optimal.
        """
        differences = self._compare(pool)
        queues = defaultdict(list)
        # Patients with few images go first. The digest breaks ties in the same way everywhere.
        image_counts = Counter(image.unit for image in sorted(pool))
        for unit in sorted(image_counts, key=image_counts.__getitem__):
            queues[tuple(d.classify_patient(unit) for d in differences)].append(unit)
        left_out: list[str] = []
        while self._sum_deficits(differences, set(left_out)):
            if len(image_counts) - len(left_out) <= self.floor:
                return None
            best_queue = min(
                filter(None, queues.values()),
                key=lambda queue: self._sum_deficits(differences, {*left_out, queue[0]}),
            )
            left_out.append(best_queue.pop(0))
        required = set(left_out)
        for unit in left_out:
            if not self._sum_deficits(differences, required - {unit}):
                required.remove(unit)
        return [image for image in pool if image.unit not in required]

    def _compare(self, pool: Images) -> list[_Difference]:
        return [_Difference(release, pool, self.matcher) for release in self.releases]

    def _sum_deficits(self, differences: Iterable[_Difference], left_out: Set[str]) -> int:
        counts = (difference.count_changed_patients(left_out) for difference in differences)
        return sum(max(0, self.floor - count) for count in counts if count is not None)
