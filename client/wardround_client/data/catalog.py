"""A site's images by class and split, and the subset that its policy lets a run use."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from wardround_client.config import SiteConfig, SiteDirectory
from wardround_client.data.class_split import ClassSplit, list_cached_splits
from wardround_client.data.class_state import ClassState
from wardround_client.data.listing import list_cases
from wardround_client.data.overlap_guard import find_exposed_patients
from wardround_client.data.pseudonyms import Pseudonyms
from wardround_client.data.snapshots import (
    ClassHistory,
    Rendering,
    Snapshot,
    SnapshotStore,
    count_patients,
)
from wardround_client.data.withdrawal import purge_file_index
from wardround_client.errors import SiteError
from wardround_client.readers.case import SPLITS, Case, Split, split_classes
from wardround_client.readers.decoding import READER_VERSION, CaseDecoder, ImageDecodeError
from wardround_common.io.hashing import hash_bytes
from wardround_common.models.encoder_spec import EncoderSpec
from wardround_common.names import normalize_name
from wardround_common.protocol.inventory import (
    ClassInventory,
    ClassRef,
    ClassRequest,
    Cohort,
    WithholdingReason,
)


class Catalog:
    def __init__(self, config: SiteConfig, directory: SiteDirectory) -> None:
        self.config = config
        listing = list_cases(config, directory)
        self.notes = listing.notes
        """Remarks on the data. They may name files, so they must not leave the site."""
        self._directory = directory
        self._store = SnapshotStore(directory)
        self._classes: dict[str, list[Case]] = defaultdict(list)
        self._labels: dict[str, str] = {}
        self._supersets: dict[Split, ClassSplit] = {}
        self._splits: dict[tuple[str, Split], ClassSplit] = {}
        """By manifest and split."""
        self._cases = listing.cases
        self._new_pixel_digests: dict[Rendering, dict[str, str]] = defaultdict(dict)
        self._pseudonyms: Pseudonyms | None = None
        self._apply_withdrawals()

    def list_labels(self) -> list[str]:
        """List the class names. They must not leave the site, as they may be patients' names."""
        return sorted(label for key, label in self._labels.items() if self._classes[key])

    def get_cases(self, name: str) -> list[Case]:
        return self._classes[normalize_name(name)]

    def list_cases(self, names: Iterable[str]) -> list[Case]:
        """List the cases of these classes. A case that is in several is listed once."""
        return list({id(case): case for name in names for case in self.get_cases(name)}.values())

    def make_split(self, cases: Iterable[Case], split: Split) -> ClassSplit:
        """Wrap `cases`, which are in order of digest."""
        cases, superset = tuple(cases), self._supersets.get(split)
        is_subset = superset and all(case.digest in superset.indices for case in cases)
        return ClassSplit(cases, superset if is_subset else None)

    def select_snapshot(self, request: ClassRequest) -> ClassInventory | None:
        """Choose and store the images of a class for this run. None if the site has none."""
        key = normalize_name(request.name)
        with self._store.lock:
            self._apply_withdrawals()
            history = self._store.load_history(key)
            reported = [*history.reported, *request.history, *filter(None, [request.pinned])]
            history = history.model_copy(update={"reported": tuple(dict.fromkeys(reported))})
            self._store.save_history(history)
            state = self._load_state(history)
            if unknown_manifests := self._store.list_unknown_manifests(history):
                current = state.make_full_snapshot()
                if current.manifest in unknown_manifests:
                    self._store.save_snapshot(current)
            pinned = self._store.load_snapshot(key, request.pinned) if request.pinned else None
            if not pinned and not self._classes[key]:
                return None
            if pinned and state.compute_missing_share(pinned) > self.config.max_missing:
                raise SiteError(
                    "absent",
                    f"Its images of {request.name!r} have shrunk sharply since a committed task: "
                    f"more than max_missing = {self.config.max_missing:g} are missing. "
                    "Restore them, or raise max_missing in its site.toml.",
                )
            choice = state.choose_snapshot(None if request.renew else pinned)
            self._store.save_snapshot(choice.snapshot)
            withheld = self._get_withholding_reason(choice.snapshot)
        images = choice.snapshot.images
        training_images = [] if withheld else images["train"]
        return ClassInventory(
            train=len(training_images),
            val=len(images["val"]),
            test=len(images["test"]),
            train_patients=count_patients(training_images),
            val_patients=count_patients(images["val"]),
            test_patients=count_patients(images["test"]),
            manifest=choice.snapshot.manifest,
            withheld=withheld,
            held_back=choice.is_deferring_training_images,
            left_out_patients=choice.left_out_patients,
        )

    def get_splits(self, cohort: Cohort, split: Split) -> list[ClassSplit]:
        """Return the cohort's images. Every request reads them here, so that policy applies.

        Raises:
            SiteError: A snapshot is unknown or withheld, or some of its images are gone.
        """
        with self._store.lock:
            self._apply_withdrawals()
            return [
                self._get_split(name, snapshot, split)
                for name, snapshot in self._iter_snapshots(cohort)
            ]

    def record_release(
        self,
        cohort: Cohort,
        split: Split,
        spec: EncoderSpec,
        hash_pixels: Callable[[ClassSplit, EncoderSpec], list[str]],
    ) -> list[ClassSplit]:
        """Like `get_splits`. Call it before anything computed from the images leaves the site."""
        rendering = Rendering(
            reader_version=READER_VERSION,
            image_size=spec.image_size,
            preprocessing=spec.preprocessing,
        )
        # Decoding may take hours, so it runs without the lock, and the checks run again after it.
        class_splits = self.get_splits(cohort, split)
        pixel_digests = {
            case.digest: digest
            for part in filter(None, list_cached_splits(class_splits))
            for case, digest in zip(part.cases, hash_pixels(part, spec), strict=True)
        }
        with self._store.lock:
            self._apply_withdrawals()
            for name, snapshot in self._iter_snapshots(cohort):
                history = self._store.load_history(snapshot.key)
                if history.rendering != rendering:
                    # Images that were equal under another rendering may differ under this one.
                    update = {"rendering": rendering, "pixel_digests": {}}
                    self._store.save_history(history := history.model_copy(update=update))
                cases = self._get_split(name, snapshot, split).cases
                added = {case.digest: pixel_digests[case.digest] for case in cases}
                if not added.items() <= history.pixel_digests.items():
                    merged = history.pixel_digests | added
                    history = history.model_copy(update={"pixel_digests": merged})
                self._store.save_history(history.add_releases(split, [snapshot.manifest]))
        return class_splits

    def is_available(self, member: ClassRef) -> bool:
        """Return whether all of these training images are present and policy permits their use."""
        try:
            self.get_splits((member,), "train")
        except SiteError:
            return False
        return True

    def _apply_withdrawals(self) -> None:
        """Drop withdrawn patients' cases, including those withdrawn since the listing."""
        if (pseudonyms := self._store.load_pseudonyms()) == self._pseudonyms:
            return
        self._pseudonyms = pseudonyms
        if pseudonyms.withdrawn:
            withdrawn_cases: list[Case] = []
            listed_cases, self._cases = self._cases, []
            for case in listed_cases:
                is_withdrawn = pseudonyms.is_case_withdrawn(case)
                (withdrawn_cases if is_withdrawn else self._cases).append(case)
            purge_file_index(self._directory, pseudonyms, withdrawn_cases)
        self._index_classes()

    def _index_classes(self) -> None:
        cases = self._cases
        if self.config.task_type == "multi-label":
            cases = self._remove_exposed_patients(cases)
            for split in SPLITS:
                unique = {case.digest: case for case in cases if case.split == split}
                self._supersets[split] = ClassSplit(tuple(map(unique.__getitem__, sorted(unique))))

        @cache
        def list_keys(label: str) -> list[str]:
            names = split_classes(label)
            for name in names:
                self._labels.setdefault(normalize_name(name), name)
            return list(map(normalize_name, names))

        self._classes.clear()
        self._splits.clear()
        for case in cases:
            for key in list_keys(case.label):
                self._classes[key].append(case)

    def _remove_exposed_patients(self, cases: list[Case]) -> list[Case]:
        training_cases = [case for case in cases if case.split == "train"]
        if not (units := find_exposed_patients(training_cases, self.config.floor)):
            return cases
        self.notes.append(
            f"Training patients left out, since their combination of findings would identify "
            f"them in the statistics: {len(units):,}."
        )
        return [case for case in cases if case.split != "train" or case.unit not in units]

    def _iter_snapshots(self, cohort: Cohort) -> Iterator[tuple[str, Snapshot]]:
        keys = [normalize_name(member.name) for member in cohort]
        if len(set(keys)) < len(keys):
            raise SiteError("request", "The request's cohort has a duplicate class name.")
        for key, member in zip(keys, cohort, strict=True):
            if not (snapshot := self._store.load_snapshot(key, member.manifest)):
                raise SiteError("request", f"It never offered these images of {member.name!r}.")
            yield member.name, snapshot

    def _get_split(self, name: str, snapshot: Snapshot, split: Split) -> ClassSplit:
        if (key := (snapshot.manifest, split)) not in self._splits:
            self._splits[key] = self._find_cases(name, snapshot, split)
        if split == "train" and (reason := self._get_withholding_reason(snapshot)):
            raise SiteError("policy", f"It withholds {name!r} ({reason}).")
        if split != "train" and not self._is_safe(snapshot, split):
            raise SiteError(
                "policy",
                f"Its {split} images of {name!r} differ from an earlier release by fewer than "
                f"evaluation_floor = {self.config.evaluation_floor} patients. "
                "Restart the coordinator.",
            )
        return self._splits[key]

    def _find_cases(self, name: str, snapshot: Snapshot, split: Split) -> ClassSplit:
        copies = defaultdict(list)
        for case in self._classes[snapshot.key]:
            copies[case.digest].append(case)
        if any(image.digest not in copies for image in snapshot.images[split]):
            raise SiteError(
                "absent",
                f"Some of its images of {name!r} were removed or withdrawn during the run. "
                "The coordinator takes a new inventory.",
            )
        pseudonyms, cases = self._store.load_pseudonyms(), []
        for digest, unit in snapshot.images[split]:
            # Several patients may have copies of one file.
            matches = (c for c in copies[digest][1:] if pseudonyms.hash_unit(c.unit) == unit)
            cases.append(next(matches, copies[digest][0]))
        return self.make_split(cases, split)

    def _get_withholding_reason(self, snapshot: Snapshot) -> WithholdingReason | None:
        if self.config.evaluate_only:
            return "evaluate-only"
        if self._store.list_unknown_manifests(self._store.load_history(snapshot.key)):
            return "unknown-history"
        if count_patients(snapshot.images["train"]) < self.config.floor:
            return "below-floor"
        return None if self._is_safe(snapshot, "train") else "small-change"

    def _is_safe(self, snapshot: Snapshot, split: Split) -> bool:
        history = self._store.load_history(snapshot.key)
        if snapshot.manifest in history.released[split] or not history.list_manifests([split]):
            return True
        return self._load_state(history).make_guard(split).is_safe(snapshot.images[split])

    def _load_state(self, history: ClassHistory) -> ClassState:
        cases = self._classes[history.key]
        return ClassState(cases, self._hash_all_pixels(history), history, self._store, self.config)

    def _hash_all_pixels(self, history: ClassHistory) -> dict[str, str]:
        """Return the history's pixel digests, plus those of the class's unreleased files."""
        rendering = history.rendering
        if not rendering or rendering.reader_version != READER_VERSION:
            return {}
        new_digests = self._new_pixel_digests[rendering]
        new_cases = [
            case
            for case in self._classes[history.key]
            if case.digest not in history.pixel_digests and case.digest not in new_digests
        ]
        size, preprocessing = rendering.image_size, rendering.preprocessing
        results = CaseDecoder().map_cases(
            new_cases, lambda scan: hash_bytes(scan.render(size, preprocessing).tobytes())
        )
        for case, result in zip(new_cases, results, strict=True):
            # The prepare step reports unreadable images.
            new_digests[case.digest] = (
                case.digest if isinstance(result, ImageDecodeError) else result
            )
        return new_digests | history.pixel_digests
