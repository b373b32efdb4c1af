"""CSV files that are safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from wardround_common.io.atomic_write import write_atomically


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` atomically. None becomes an empty cell."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(_format_cell, row) for row in rows)


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    # Prevent formula injection: a spreadsheet evaluates text with these prefixes.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
