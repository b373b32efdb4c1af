"""A cache of decoded images, in memory-mapped files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wardround_client import verified_files
from wardround_client.data.class_split import ClassSplit
from wardround_client.data.npy_writer import write_rows
from wardround_client.data.verifying_decoder import VerifyingDecoder
from wardround_client.errors import SiteError
from wardround_client.readers.decoding import (
    READER_VERSION,
    CaseDecoder,
    ImageDecodeError,
    make_decode_error,
)
from wardround_common.encoder import Pixels
from wardround_common.io.atomic_write import write_atomically
from wardround_common.io.hashing import hash_bytes
from wardround_common.models.encoder_spec import EncoderSpec


@dataclass(frozen=True)
class DecodedImages:
    pixels: Pixels
    """(slabs, size, size, 3): the slabs of all cases, concatenated."""
    slab_counts: list[int]

    def iter_cases(self) -> Iterator[Pixels]:
        pixels = np.asarray(self.pixels)
        return (
            pixels[start:end] for start, end in pairwise(accumulate(self.slab_counts, initial=0))
        )


class _IndexEntry(NamedTuple):
    case_digest: str
    slab_count: int
    pixel_digest: str


class _CachedCase(NamedTuple):
    entry: _IndexEntry
    slabs: Pixels

    @property
    def is_intact(self) -> bool:
        return hash_bytes(self.slabs.tobytes()) == self.entry.pixel_digest


class ImageCache:
    """Each class split has an .npy file of pixels, and a .json index with one entry per case."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def decode(
        self, splits: Sequence[ClassSplit], spec: EncoderSpec, advance: Callable[[int], None]
    ) -> None:
        """Decode the cases that are missing from the cache, or corrupt in it.

        Raises:
            SiteError: Images are unreadable (the detail lists all), or changed since the listing.
        """
        missing = []
        for split in filter(None, splits):
            if self._is_cached(split, spec):
                advance(len(split))
            else:
                missing.append(split)
        cached_cases = self._find_cached_cases(spec) if missing else {}
        problems: list[str] = []
        decoder = VerifyingDecoder()
        # Group by .npz array, since the decoder keeps only the last one in memory.
        for split in sorted(missing, key=lambda split: split.cases[0].array or ""):
            path = self._get_path(split, spec)
            try:
                with write_atomically(path) as temporary_path:
                    slabs = self._iter_slabs(split, spec, cached_cases, decoder, advance)
                    write_rows(temporary_path, slabs)
                verified_files.mark_verified([path, _get_index_path(path)])
            except ExceptionGroup as group:
                problems += map(str, group.exceptions)
        if problems:
            message = f"{len(problems)} of its images cannot be read."
            raise SiteError("data", message, str(make_decode_error(problems)))

    def get(self, split: ClassSplit, spec: EncoderSpec) -> DecodedImages:
        """Return the pixels of a non-empty split, decoding them if necessary."""
        slab_counts = [entry.slab_count for entry in self._load_index(split, spec)]
        return DecodedImages(np.load(self._get_path(split, spec), mmap_mode="r"), slab_counts)

    def hash_pixels(self, split: ClassSplit, spec: EncoderSpec) -> list[str]:
        """Return the SHA-256 of each case's decoded pixels, in the order of `split.cases`."""
        return [entry.pixel_digest for entry in self._load_index(split, spec)]

    def delete_except(self, splits: Sequence[ClassSplit], spec: EncoderSpec) -> None:
        retained_stems = {self._get_path(split, spec).stem for split in splits}
        for path in self._directory.glob("*"):
            if path.stem not in retained_stems:
                path.unlink()

    def _load_index(self, split: ClassSplit, spec: EncoderSpec) -> list[_IndexEntry]:
        self.decode([split], spec, lambda _: None)
        return _read_index(self._get_path(split, spec))

    def _is_cached(self, split: ClassSplit, spec: EncoderSpec) -> bool:
        path = self._get_path(split, spec)

        def is_valid() -> bool:
            cached_cases = _read_cases(path, spec)
            intact_digests = [case.entry.case_digest for case in cached_cases if case.is_intact]
            return intact_digests == [case.digest for case in split.cases]

        return verified_files.verify_entry([path, _get_index_path(path)], is_valid)

    def _find_cached_cases(self, spec: EncoderSpec) -> dict[str, _CachedCase]:
        """Map case digests to unverified cached pixels, so that only new cases are decoded."""
        paths = self._directory.glob(f"{_hash_decoding_options(spec)}-*.npy")
        return {case.entry.case_digest: case for path in paths for case in _read_cases(path, spec)}

    def _iter_slabs(
        self,
        split: ClassSplit,
        spec: EncoderSpec,
        cached_cases: dict[str, _CachedCase],
        decoder: CaseDecoder,
        advance: Callable[[int], None],
    ) -> Iterator[Pixels]:
        """Yield each case's slabs, then write the split's index."""
        reusable = {
            case.digest: cached
            for case in split.cases
            if (cached := cached_cases.get(case.digest)) and cached.is_intact
        }
        decoded = decoder.map_cases(
            (case for case in split.cases if case.digest not in reusable),
            lambda scan: scan.render(spec.image_size, spec.preprocessing),
        )
        index, errors = [], []
        for case in split.cases:
            cached = reusable.get(case.digest)
            slabs = cached.slabs if cached else next(decoded)
            advance(1)
            if isinstance(slabs, ImageDecodeError):
                errors.append(slabs)
                continue
            pixel_digest = cached.entry.pixel_digest if cached else hash_bytes(slabs.tobytes())
            index.append(_IndexEntry(case.digest, len(slabs), pixel_digest))
            yield slabs
        if errors:
            raise ExceptionGroup("unreadable images", errors)
        verified_files.write_checked_json(_get_index_path(self._get_path(split, spec)), index)

    def _get_path(self, split: ClassSplit, spec: EncoderSpec) -> Path:
        return self._directory / f"{_hash_decoding_options(spec)}-{split.digest}.npy"


def _hash_decoding_options(spec: EncoderSpec) -> str:
    options = f"{READER_VERSION} {spec.image_size} {spec.preprocessing.model_dump_json()}"
    return hash_bytes(options.encode())[:16]


def _get_index_path(path: Path) -> Path:
    return path.with_suffix(".json")


def _read_index(path: Path) -> list[_IndexEntry]:
    """Read the index of the .npy file at `path`. A missing or corrupt index is empty."""
    rows = verified_files.read_checked_json(_get_index_path(path)) or []
    return [_IndexEntry(*row) for row in rows]


def _read_cases(path: Path, spec: EncoderSpec) -> Iterable[_CachedCase]:
    """Map the cases in `path` without reading their pixels. A malformed file has none."""
    index = _read_index(path)
    try:
        pixels = np.load(path, mmap_mode="r")
    except Exception:  # NumPy's header parser raises many exception types on corrupt input.
        return []
    slab_counts = [entry.slab_count for entry in index]
    expected_shape = (sum(slab_counts), spec.image_size, spec.image_size, 3)
    if (pixels.shape, pixels.dtype) != (expected_shape, np.uint8):
        return []
    return map(_CachedCase, index, DecodedImages(pixels, slab_counts).iter_cases())
