"""Incremental .npy writing, with memory use independent of the array's size."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray


def write_rows(path: Path, batches: Iterable[NDArray[Any]]) -> None:
    """Write the concatenation of one or more `batches` as an .npy file.

    On a full disk, plain writes raise OSError, whereas a memory map would crash the process.
    """
    with path.open("wb") as file:
        row_count = 0
        for batch in batches:
            if not file.tell():
                _write_header(file, batch, 0)
            file.write(batch.tobytes())
            row_count += len(batch)
        # NumPy pads the header so that the first axis can grow in place.
        file.seek(0)
        _write_header(file, batch, row_count)


def _write_header(file: BinaryIO, batch: NDArray[Any], row_count: int) -> None:
    shape = (row_count, *batch.shape[1:])
    header = {"descr": batch.dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
