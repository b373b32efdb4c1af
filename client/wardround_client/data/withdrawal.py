"""Operator actions on a site's history: withdraw a patient, or accept a lost record."""

import errno
import re
import secrets
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from wardround_client.config import SiteDirectory
from wardround_client.data.listing import list_cases
from wardround_client.data.pseudonyms import Pseudonyms
from wardround_client.data.snapshots import PLACEHOLDER_PREFIX, ImageEntry, SnapshotStore
from wardround_client.errors import SiteError
from wardround_client.readers.case import Case, normalize_id
from wardround_client.readers.file_index import FileIndex
from wardround_common.errors import DataError
from wardround_common.names import normalize_name

_PURGE_MARKER = ".purge-pending"
_SHELF_MARKER = ".purge-shelf-pending"


def withdraw_patient(directory: SiteDirectory, patient_id: str) -> int:
    """Purge a patient from the site directory, and exclude them from all later work.

    It is idempotent, may run beside the worker, and does not modify the site's data.

    Returns:
        The number of the patient's images that are still in the data.

    Raises:
        DataError: Neither the data nor `cohorts/` has `patient_id`.
        SiteError: `cohorts/` lacks `patient_id`, and the data cannot be listed.
    """
    config, listing_error = directory.read_config(), None
    try:
        all_cases = list_cases(config, directory).cases
    except SiteError as error:
        all_cases, listing_error = [], error
    normalized_id = normalize_id(patient_id)
    cases = [c for c in all_cases if c.patient and normalize_id(c.patient) == normalized_id]
    store = SnapshotStore(directory)
    with store.lock:
        pseudonyms = store.load_pseudonyms()
        unit = pseudonyms.hash_patient(patient_id)
        digests = {digest for case in cases for digest in case.list_digests()}
        for snapshot in store.iter_snapshots():
            digests |= {image.digest for image in snapshot.list_images() if image.unit == unit}
        for history in store.iter_histories():  # Add earlier exports of the same images.
            pixel_digests = {history.pixel_digests.get(digest) for digest in digests}
            digests |= {d for d, pixels in history.pixel_digests.items() if pixels in pixel_digests}
        if not digests and not pseudonyms.is_patient_withdrawn(patient_id):
            raise listing_error or DataError(
                f"No patient in the data or in {directory.cohorts} has the id {patient_id!r}. "
                "Give the id as the label sheet or the DICOM header has it. If the site has no "
                "patient ids, delete the patient's files instead."
            )
        # This comes first, so that the patient is excluded even if the purge is interrupted.
        pseudonyms.add_withdrawal(patient_id, digests).save(directory.root)
        (directory.root / _PURGE_MARKER).touch()
        if any(i.digest in digests for s in store.iter_snapshots() for i in s.images["train"]):
            (directory.root / _SHELF_MARKER).touch()
        _purge_cohorts(store, digests)
        _delete_derived_data(directory)
    directory.contact_sheet.unlink(missing_ok=True)
    _purge_logs(directory, normalized_id, _list_paths(cases))
    return len(cases)


def apply_pending_purge(directory: SiteDirectory) -> bool:
    """Delete what a job has cached since a withdrawal. Return whether there was a withdrawal.

    The worker calls this before each job and between its batches.
    """
    if not (directory.root / _PURGE_MARKER).exists():
        return False
    with SnapshotStore(directory).lock:
        _delete_derived_data(directory)
        for marker in (_SHELF_MARKER, _PURGE_MARKER):
            (directory.root / marker).unlink(missing_ok=True)
    return True


def purge_file_index(
    directory: SiteDirectory, pseudonyms: Pseudonyms, withdrawn_cases: Iterable[Case]
) -> None:
    """Delete the entries that a listing adds while withdrawn patients' files are in the data."""
    paths = _list_paths(withdrawn_cases)
    FileIndex(directory.file_index).delete_entries(
        lambda path, header: (
            path in paths or pseudonyms.is_patient_withdrawn(header.patient if header else None)
        )
    )


def list_classes_with_lost_history(directory: SiteDirectory) -> list[str]:
    store = SnapshotStore(directory)
    return sorted(h.key for h in store.iter_histories() if store.list_unknown_manifests(h))


def accept_unknown_manifests(directory: SiteDirectory, keys: Iterable[str]) -> None:
    """Let these classes train again, with no comparison against their lost releases."""
    store = SnapshotStore(directory)
    with store.lock:
        for history in map(store.load_history, keys):
            dismissed = (*history.dismissed, *store.list_unknown_manifests(history))
            store.save_history(history.model_copy(update={"dismissed": dismissed}))


def _list_paths(cases: Iterable[Case]) -> set[str]:
    """List the cases' files, except .npz files, which other patients share."""
    inputs = (item for case in cases for item in case.inputs)
    return {path for item in inputs if not item.array for path in (item.path, *item.series)}


def _purge_cohorts(store: SnapshotStore, digests: Collection[str]) -> None:
    """Replace the patient's entries with random placeholders, which keep the counts."""
    for history in store.iter_histories():
        retained = {
            key: value for key, value in history.pixel_digests.items() if key not in digests
        }
        store.save_history(history.model_copy(update={"pixel_digests": retained}))
    unit = PLACEHOLDER_PREFIX + secrets.token_hex(8)
    placeholders = {d: ImageEntry(f"{unit}-{index}", unit) for index, d in enumerate(digests)}
    for snapshot in store.iter_snapshots():
        images = {
            split: sorted(
                (placeholders.get(image.digest, image) for image in entries),
                key=lambda image: image.digest,
            )
            for split, entries in snapshot.images.items()
        }
        store.save_snapshot(snapshot.model_copy(update={"images": images}))


def _delete_derived_data(directory: SiteDirectory) -> None:
    """Delete the report, and every cache except the weights, which the coordinator also holds."""
    paths = [path for path in directory.cache.glob("*") if path.name != "weights"]
    paths.append(directory.report)
    if (directory.root / _SHELF_MARKER).exists():
        paths += directory.shelf.glob("*")
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, onerror=_raise_unless_concurrent_change)
        else:
            path.unlink(missing_ok=True)


def _raise_unless_concurrent_change(
    _: object, __: str, info: tuple[object, BaseException, object]
) -> None:
    """A running job may add or rename files. It repeats the purge at its next batch."""
    if getattr(info[1], "errno", None) not in (errno.ENOENT, errno.ENOTEMPTY):
        raise info[1]


def _purge_logs(directory: SiteDirectory, normalized_id: str, paths: Collection[str]) -> None:
    """Delete the lines that have the patient's id or one of their file names."""
    # A colon before digits marks a time of day, not an id.
    patterns = [rf"(?<![^\W_])(?<!\d:)0*{re.escape(normalized_id)}(?![^\W_])(?!:\d)"]
    patterns += [re.escape(normalize_name(Path(path).name)) for path in paths]
    pattern = re.compile("|".join(patterns))
    for path in filter(Path.exists, (directory.log, directory.last_error)):
        lines = path.read_bytes().splitlines(keepends=True)
        retained = (
            line
            for line in lines
            if not pattern.search(normalize_name(line.decode(errors="replace")))
        )
        path.write_bytes(b"".join(retained))
