"""One class's current images, matched against its release history."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from wardround_client.config import SiteConfig
from wardround_client.data.differencing import ImageMatcher, Images, ReleaseGuard, Selection
from wardround_client.data.pseudonyms import Pseudonyms
from wardround_client.data.snapshots import (
    PLACEHOLDER_PREFIX,
    ClassHistory,
    ImageEntry,
    Snapshot,
    SnapshotStore,
)
from wardround_client.readers.case import SPLITS, Case, Split
from wardround_client.readers.splits import assign_hash_splits


class SnapshotChoice(NamedTuple):
    snapshot: Snapshot
    is_deferring_training_images: bool
    left_out_patients: int


class ClassState:
    def __init__(
        self,
        cases: Sequence[Case],
        pixel_digests: Mapping[str, str],
        history: ClassHistory,
        store: SnapshotStore,
        config: SiteConfig,
    ) -> None:
        self._history, self._store, self._config = history, store, config
        self._pseudonyms: Pseudonyms = store.load_pseudonyms()
        self._images = [ImageEntry(c.digest, self._pseudonyms.hash_unit(c.unit)) for c in cases]
        self._cases = dict(zip(self._images, cases, strict=True))
        self._matcher = ImageMatcher(self._images, pixel_digests)
        moved_units = self._find_moved_units(cases)
        self._images_by_split: dict[Split, list[ImageEntry]] = {split: [] for split in SPLITS}
        for image, case in zip(self._images, cases, strict=True):
            if case.split:
                self._images_by_split[moved_units.get(image.unit, case.split)].append(image)

    def make_full_snapshot(self) -> Snapshot:
        return self._make_snapshot(self._images_by_split)

    def compute_missing_share(self, snapshot: Snapshot) -> float:
        """Return the share of the snapshot's images that is missing, withdrawals aside."""
        is_missing = [
            self._matcher.get_identity(image) not in self._matcher.present
            for image in snapshot.list_images()
            if not image.unit.startswith(PLACEHOLDER_PREFIX)
        ]
        return sum(is_missing) / max(1, len(is_missing))

    def make_guard(self, split: Split) -> ReleaseGuard:
        return ReleaseGuard(
            self._load_splits(self._history.list_manifests([split]), split),
            self._load_splits(self._history.released[split], split),
            self._matcher,
            self._config.floor if split == "train" else self._config.evaluation_floor,
        )

    def choose_snapshot(self, pinned: Snapshot | None) -> SnapshotChoice:
        """Choose a safe subset of each split. With `pinned`, no new image enters."""
        chosen: dict[Split, Images] = {}
        left_out: set[str] = set()
        is_deferring = False
        for split in SPLITS:
            guard = self.make_guard(split)
            pool: Images = self._images_by_split[split]
            eligible = pool
            if pinned:
                eligible = self._list_previously_used(pinned, split, guard)
                intact = self._matcher.find_identical_subset(pinned.images[split], self._images)
                pool = eligible if intact is None else intact
            selection = guard.select_images(pool)
            if split == "train" and (selection is None or self._config.evaluate_only):
                selection, eligible = Selection(pool), pool  # The catalog withholds these.
            chosen[split] = selection.images if selection else []
            if selection and selection.is_deferring:
                is_deferring |= split == "train"
            else:
                used = self._collect_identities([chosen[split]])
                left_out |= {i.unit for i in eligible if self._matcher.get_identity(i) not in used}
        snapshot = self._make_snapshot(chosen)
        if pinned and all(
            _list_digests(chosen[s]) == _list_digests(pinned.images[s]) for s in SPLITS
        ):
            snapshot = pinned  # Changed patient ids alone do not rename a committed snapshot.
        return SnapshotChoice(snapshot, is_deferring, len(left_out))

    def _list_previously_used(self, pinned: Snapshot, split: Split, guard: ReleaseGuard) -> Images:
        """List the pinned images that remain, and released ones that `pinned` left out."""
        get_identity = self._matcher.get_identity
        pinned_here = self._collect_identities([pinned.images[split]])
        unpinned = self._collect_identities(guard.releases)
        unpinned -= self._collect_identities(pinned.images.values())
        return [
            *(image for image in self._images if get_identity(image) in pinned_here),
            *(image for image in self._images_by_split[split] if get_identity(image) in unpinned),
        ]

    def _find_moved_units(self, cases: Sequence[Case]) -> dict[str, Split]:
        """Map patients to their released split, where a re-export changed their hash split.

        Hash splits follow the patient id or the file digest, and a re-export may change either.
        """
        released_splits = {
            self._matcher.get_identity(image): split
            for split in reversed(SPLITS)
            for images in self._load_splits(self._history.list_manifests([split]), split)
            for image in images
        }
        moved_units: dict[str, Split] = {}
        stable_units = set()
        for image, case in zip(self._images, cases, strict=True):
            if (split := released_splits.get(self._matcher.get_identity(image))) == case.split:
                stable_units.add(image.unit)
            elif split:
                moved_units[image.unit] = split
        # Splits that the data gives are the operator's choice.
        if moved_units and assign_hash_splits([c._replace(split=None) for c in cases]) != [*cases]:
            return {}
        return {unit: split for unit, split in moved_units.items() if unit not in stable_units}

    def _load_splits(self, manifests: Iterable[str], split: Split) -> list[Images]:
        """Return the distinct non-empty image sets, latest first."""
        snapshots = (self._store.load_snapshot(self._history.key, m) for m in manifests)
        image_sets = [tuple(snapshot.images[split]) for snapshot in snapshots if snapshot]
        return [images for images in dict.fromkeys(reversed(image_sets)) if images]

    def _collect_identities(self, image_sets: Iterable[Images]) -> set[str]:
        return {self._matcher.get_identity(image) for images in image_sets for image in images}

    def _make_snapshot(self, images: Mapping[Split, Images]) -> Snapshot:
        cases = {split: [self._cases[image] for image in images[split]] for split in SPLITS}
        return Snapshot.from_cases(self._history.key, cases, self._pseudonyms)


def _list_digests(images: Images) -> list[str]:
    return sorted(image.digest for image in images)
