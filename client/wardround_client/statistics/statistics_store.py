"""The statistics of finished tasks, for plans that do not read their training images again."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from wardround_client.statistics.class_statistics import ClassStatistics
from wardround_common.arrays import Floats
from wardround_common.io.atomic_write import write_file
from wardround_common.io.hashing import hash_bytes
from wardround_common.protocol.aggregation import StoredClass
from wardround_common.records import Array, Record

_CHECKSUM_LENGTH = 64


class _Entry(Record):
    format: Literal[2] = 2
    count: PositiveInt
    mean: Array
    validation_mean: Array | None
    """Under the same encoder as `mean`. None if the class has too few validation patients."""
    scatter_diagonal: Array
    scatter_triangle: Array
    """The upper triangle, row by row, in float32."""


def _read_entry(path: Path) -> _Entry | None:
    """Return None if the file is missing or corrupt."""
    content = path.read_bytes() if path.exists() else b""
    checksum, payload = content[:_CHECKSUM_LENGTH], content[_CHECKSUM_LENGTH:]
    return _Entry.decode(payload) if checksum == hash_bytes(payload).encode() else None


@dataclass(frozen=True)
class StoredStatistics:
    """Reads its scatter from disk on each use, so that one at a time is in memory."""

    path: Path
    count: int
    mean: Floats
    scatter_diagonal: Floats

    def compute_scatter_diagonal(self) -> Floats:
        return self.scatter_diagonal

    def compute_scatter(self) -> Floats:
        if (entry := _read_entry(self.path)) is None:
            raise FileNotFoundError(f"{self.path} changed during the job")
        scatter = np.zeros((len(self.mean),) * 2)
        upper = np.triu_indices(len(self.mean))
        scatter[upper] = scatter.T[upper] = entry.scatter_triangle
        return scatter

    def project_scatter(self, directions: Floats) -> Floats:
        squares: Floats = (directions @ self.compute_scatter() * directions).sum(axis=1)
        return squares


class StatisticsStore:
    """One checksummed file for each class, named by its encoder and its manifest."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def save(
        self, key: StoredClass, statistics: ClassStatistics, validation_mean: Floats | None
    ) -> None:
        scatter = statistics.compute_scatter()
        payload = _Entry(
            count=statistics.count,
            mean=statistics.mean,
            validation_mean=validation_mean,
            scatter_diagonal=scatter.diagonal(),
            scatter_triangle=scatter[np.triu_indices(len(scatter))].astype(np.float32),
        ).encode()
        path = self._get_path(key, len(scatter))
        write_file(path, hash_bytes(payload).encode() + payload)

    def load(
        self, key: StoredClass, width: int, validation_mean: Floats | None
    ) -> StoredStatistics | None:
        """Return the stored statistics, or None if the file is missing or corrupt.

        The mean moves as far as the class's validation images have moved since it was stored:
        `validation_mean` is their mean under the current encoder.
        """
        path = self._get_path(key, width)
        if (entry := _read_entry(path)) is None:
            return None
        mean = entry.mean
        if validation_mean is not None and entry.validation_mean is not None:
            mean = mean + (validation_mean - entry.validation_mean)
        return StoredStatistics(path, entry.count, mean, entry.scatter_diagonal)

    def delete_except(self, keys: Iterable[StoredClass], width: int) -> None:
        for path in set(self._directory.glob("*")) - {self._get_path(key, width) for key in keys}:
            path.unlink()

    def _get_path(self, key: StoredClass, width: int) -> Path:
        return self._directory / f"{key.class_ref.manifest}-{key.label[:16]}-{width}.statistics"
