"""The `cohorts/` directory: the images behind each manifest, and which were released.

Snapshots let a committed task keep its images while new ones arrive. Class histories let the site
compare a new snapshot with every earlier release.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar

from filelock import FileLock
from pydantic import Field

from wardround_client.config import SiteDirectory
from wardround_client.data.pseudonyms import Pseudonyms
from wardround_client.errors import SiteError
from wardround_client.readers.case import SPLITS, Case, Split
from wardround_common.io.atomic_write import write_file
from wardround_common.io.hashing import Digest, hash_bytes
from wardround_common.preprocessing import Preprocessing
from wardround_common.records import Record

PLACEHOLDER_PREFIX = "withdrawn-"
"""Starts both fields of an entry that replaces a withdrawn patient's image."""

_SNAPSHOT_GLOB = "?" * 64 + ".json"
_FORMAT_1_PREFIX = b'{"format":1,'
_FORMAT_1_RELEASES = "released.json"

RecordT = TypeVar("RecordT", bound=Record)


class ImageEntry(NamedTuple):
    digest: str
    """The file digest, as in `Case.digest`."""
    unit: str
    """The output of `Pseudonyms.hash_unit`."""


def count_patients(images: Iterable[ImageEntry]) -> int:
    return len({image.unit for image in images})


class _ManifestSource(Record):
    """The JSON whose hash is a manifest. A snapshot file of format 1 holds exactly this."""

    format: Literal[1] = 1
    key: str
    images: dict[Split, list[tuple[str, str]]]
    """Sorted pairs of `Case.digest` and `Case.unit`."""


class Snapshot(Record):
    """One class's images by split, in order of digest."""

    format: Literal[2] = 2
    key: str
    """The normalized class name."""
    manifest: Digest
    """Independent of the site's secret, so that the same data always reproduces it."""
    images: dict[Split, list[ImageEntry]]

    @classmethod
    def from_cases(
        cls, key: str, cases: Mapping[Split, Iterable[Case]], pseudonyms: Pseudonyms
    ) -> Self:
        images = {split: sorted((c.digest, c.unit) for c in cases[split]) for split in SPLITS}
        source = _ManifestSource(key=key, images=images)
        return cls.from_source(source, hash_bytes(source.model_dump_json().encode()), pseudonyms)

    @classmethod
    def from_source(cls, source: _ManifestSource, manifest: str, pseudonyms: Pseudonyms) -> Self:
        images = {
            split: [ImageEntry(digest, pseudonyms.hash_unit(unit)) for digest, unit in pairs]
            for split, pairs in source.images.items()
        }
        return cls(key=source.key, manifest=manifest, images=images)

    def list_images(self) -> list[ImageEntry]:
        return [image for split in SPLITS for image in self.images[split]]


class Rendering(Record):
    """Everything that decoded pixels depend on, apart from the file."""

    reader_version: int
    image_size: int
    preprocessing: Preprocessing


class ClassHistory(Record):
    format: Literal[1] = 1
    key: str
    released: dict[Split, tuple[Digest, ...]] = Field(default=dict.fromkeys(SPLITS, ()))
    """The manifests whose split this site has checked and released, oldest first."""
    reported: tuple[Digest, ...] = ()
    """The manifests that a coordinator reported as used by committed tasks."""
    dismissed: tuple[Digest, ...] = ()
    """The lost manifests that the operator has accepted."""
    rendering: Rendering | None = None
    pixel_digests: dict[str, str] = Field(default_factory=dict)
    """Maps each released file's digest to that of its pixels under `rendering`."""

    def add_releases(self, split: Split, manifests: Iterable[str]) -> Self:
        merged = tuple(dict.fromkeys([*self.released[split], *manifests]))
        return self.model_copy(update={"released": {**self.released, split: merged}})

    def list_manifests(self, splits: Iterable[Split] = SPLITS) -> list[str]:
        """List the manifests of which any of `splits` may have been released."""
        released = [manifest for split in splits for manifest in self.released[split]]
        return list(dict.fromkeys([*self.reported, *released]))


class SnapshotStore:
    """Hold `lock` from a read to the write that depends on it: commands run beside the worker."""

    def __init__(self, site: SiteDirectory) -> None:
        self._site_root, self._directory = site.root, site.cohorts
        self._records: dict[Path, tuple[tuple[int, ...], Record]] = {}
        self.lock = FileLock(site.cohorts / ".lock")
        with self.lock:
            self._migrate_format_1()

    def load_pseudonyms(self) -> Pseudonyms:
        with self.lock:
            return Pseudonyms.load(self._site_root)

    def load_snapshot(self, key: str, manifest: str) -> Snapshot | None:
        """Return None if the snapshot is missing, corrupt or of another class."""
        snapshot = self._read_snapshot(self._directory / f"{manifest}.json")
        return snapshot if snapshot and snapshot.key == key else None

    def iter_snapshots(self) -> Iterator[Snapshot]:
        return filter(None, map(self._read_snapshot, sorted(self._directory.glob(_SNAPSHOT_GLOB))))

    def save_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot != self.load_snapshot(snapshot.key, snapshot.manifest):
            self._write_record(self._directory / f"{snapshot.manifest}.json", snapshot)

    def load_history(self, key: str) -> ClassHistory:
        path = self._get_history_path(key)
        return self._read_history(path) if path.exists() else ClassHistory(key=key)

    def iter_histories(self) -> Iterator[ClassHistory]:
        return map(self._read_history, sorted(self._directory.glob("history-*.json")))

    def save_history(self, history: ClassHistory) -> None:
        if history != self.load_history(history.key):
            self._write_record(self._get_history_path(history.key), history)

    def list_unknown_manifests(self, history: ClassHistory) -> list[str]:
        """List the manifests that were used, have no snapshot and are not dismissed."""
        return [
            manifest
            for manifest in history.list_manifests()
            if manifest not in history.dismissed and not self.load_snapshot(history.key, manifest)
        ]

    def _get_history_path(self, key: str) -> Path:
        return self._directory / f"history-{hash_bytes(key.encode())}.json"

    def _read_snapshot(self, path: Path) -> Snapshot | None:
        with suppress(FileNotFoundError, ValueError):
            return self._read_record(path, Snapshot)
        return None

    def _read_history(self, path: Path) -> ClassHistory:
        try:
            return self._read_record(path, ClassHistory)
        except ValueError as error:
            raise _make_corrupt_file_error(path) from error

    def _read_record(self, path: Path, record_type: type[RecordT]) -> RecordT:
        status = path.stat()
        stamp = (status.st_ino, status.st_size, status.st_ctime_ns)
        cached_stamp, record = self._records.get(path, (None, None))
        if cached_stamp != stamp or not isinstance(record, record_type):
            record = record_type.model_validate_json(path.read_bytes())
            self._records[path] = (stamp, record)
        return record

    def _write_record(self, path: Path, record: Record) -> None:
        self._records.pop(path, None)
        write_file(path, record.model_dump_json().encode())

    def _migrate_format_1(self) -> None:
        """Replace plain patient ids and `released.json`. Each step is safe to repeat."""
        for path in self._directory.glob(_SNAPSHOT_GLOB):
            with path.open("rb") as file:
                if file.read(len(_FORMAT_1_PREFIX)) != _FORMAT_1_PREFIX:
                    continue
            if hash_bytes(content := path.read_bytes()) != path.stem:
                path.unlink()  # It is corrupt, so its manifest is unknown, but it still holds ids.
                continue
            source = _ManifestSource.model_validate_json(content)
            self.save_snapshot(Snapshot.from_source(source, path.stem, self.load_pseudonyms()))
        if (path := self._directory / _FORMAT_1_RELEASES).exists():
            try:
                releases: dict[str, list[str]] = json.loads(path.read_bytes())
            except ValueError as error:
                raise _make_corrupt_file_error(path) from error
            for key, manifests in releases.items():
                history = self.load_history(key)
                # Format 1 lists training releases only. The same tasks evaluated val and test.
                for split in SPLITS:
                    history = history.add_releases(split, manifests)
                self.save_history(history)
            path.unlink()


def _make_corrupt_file_error(path: Path) -> SiteError:
    message = "A file in its cohorts/ is corrupt or of a later format. Restore it from a backup."
    return SiteError("data", message, f"{path}: {message}")
