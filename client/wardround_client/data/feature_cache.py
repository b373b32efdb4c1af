"""The features of a site's images, computed once per encoder. They never leave the site."""

import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from wardround_client.data import encoder_cache
from wardround_client.data.class_split import ClassSplit
from wardround_client.data.image_cache import ImageCache
from wardround_client.data.npy_writer import write_rows
from wardround_client.errors import SiteError
from wardround_client.progress import ProgressReporter
from wardround_client.readers.decoding import READER_VERSION
from wardround_client.verified_files import has_valid_checksum, write_with_checksum
from wardround_common.arrays import Floats
from wardround_common.encoder import Encoder, Pixels
from wardround_common.io.hashing import hash_bytes
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.weight_store import WeightStore
from wardround_common.runtime.devices import select_fast_dtype


class FeatureCache:
    """One directory per weights digest, with one checksummed .npy file per class split."""

    def __init__(
        self, directory: Path, weights: WeightStore, images: ImageCache, device: torch.device
    ) -> None:
        self._directory = directory
        self._weights = weights
        self._images = images
        self._device = device

    def load_encoder(self, ref: EncoderRef, *, exact: bool = False) -> Encoder:
        """Load an encoder that computes in float32 if `exact`, and else in the fastest dtype."""
        dtype = torch.float32 if exact else select_fast_dtype(self._device)
        return Encoder.load(ref.spec, self._weights.read(ref.weights), self._device, dtype)

    def get(
        self,
        ref: EncoderRef,
        splits: Sequence[ClassSplit],
        reporter: ProgressReporter,
        *,
        exact: bool = False,
        allow_non_finite: bool = False,
    ) -> list[Floats]:
        """Return one memory-mapped array per split, computing those that are missing or corrupt.

        An array is (cases, features).
        """
        paths = [self._get_path(ref, split) for split in splits]
        missing = {
            path: split
            for path, split in zip(paths, splits, strict=True)
            if split and not has_valid_checksum(path)
        }
        if missing:
            decoded = [self._images.get(split, ref.spec) for split in missing.values()]
            reporter.begin(sum(len(d.slab_counts) for d in decoded))
            encoder = encoder_cache.get_cached_encoder(
                (ref, exact, self._device),
                lambda: self.load_encoder(ref, exact=exact).prepare_for_inference(),
            )
            for path, images in zip(missing, decoded, strict=True):
                batches = _iter_features(encoder, images.iter_cases(), reporter, allow_non_finite)
                with write_with_checksum(path) as temporary_path:
                    write_rows(temporary_path, batches)
        empty = np.zeros((0, ref.spec.feature_width), np.float32)
        return [
            np.load(path, mmap_mode="r") if split else empty
            for path, split in zip(paths, splits, strict=True)
        ]

    def delete_except(self, weight_digests: Collection[str]) -> None:
        """Delete the features of all other encoders."""
        for directory in self._directory.glob("*"):
            if directory.name not in weight_digests:
                shutil.rmtree(directory)

    def delete_except_splits(self, splits: Sequence[ClassSplit]) -> None:
        """Delete the features of all other splits, and with them those of any removed image."""
        split_digests = {split.digest for split in splits}
        for path in self._directory.glob("*/*"):
            if path.name.partition(".")[0] not in split_digests:
                path.unlink()

    def _get_path(self, ref: EncoderRef, split: ClassSplit) -> Path:
        spec_key = hash_bytes(f"{READER_VERSION}".encode() + ref.spec.encode())[:16]
        return self._directory / ref.weights / f"{split.digest}.{spec_key}.npy"


def _iter_features(
    encoder: Encoder, cases: Iterable[Pixels], reporter: ProgressReporter, allow_non_finite: bool
) -> Iterator[Floats]:
    for features in encoder.iter_case_features(cases):
        if not (allow_non_finite or np.isfinite(features).all()):
            raise SiteError(
                "diverged", "The encoder's features are NaN or infinite. Lower learning_rate."
            )
        yield features
        reporter.advance(len(features))
