"""Read the cells of a CSV, TSV or xlsx sheet."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from wardround_common.errors import DataError, format_list
from wardround_common.names import normalize_name

MAX_BYTES = 500 * 10**6
MAX_HEADER_ROW = 50
_PREVIEW_ROW_COUNT = 250
_SEPARATORS = ",;\t|"
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
# Zero-width characters and directional marks survive copying from documents and web pages.
_INVISIBLE = re.compile("[\0\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")


@dataclass(frozen=True)
class Preview:
    """The first rows of one worksheet, or of a text file as one separator splits it."""

    source: int
    """The index of the worksheet or separator."""
    rows: list[list[str]]


@dataclass(frozen=True)
class Table:
    """A sheet whose header has been located. Its rows are streamed from the file."""

    path: Path
    source: int
    header: list[str]
    header_row_number: int
    """0 if the file has no header. Its columns are then named column1, column2 and so on."""
    sample: list[list[str]]
    """The first data rows, padded to the width of the header."""

    @classmethod
    def from_preview(cls, path: Path, preview: Preview, header_row_number: int) -> "Table":
        if header_row_number:
            header = preview.rows[header_row_number - 1]
        else:
            header = [f"column{n + 1}" for n in range(max(map(len, preview.rows)))]
        rows = [row for row in preview.rows[header_row_number:] if any(row) and row != header]
        sample = [row + [""] * (len(header) - len(row)) for row in rows]
        return cls(path, preview.source, header, header_row_number, sample)

    def find_column(self, names: Iterable[str]) -> int | None:
        """Return the index of the column headed by the first of `names` that is present."""
        headings = list(map(normalize_heading, self.header))
        for name in map(normalize_heading, names):
            if headings.count(name) > 1:
                raise DataError(f"{self.path} has two columns named {name!r}. Rename one.")
            if name in headings:
                return headings.index(name)
        return None

    def describe_columns(self) -> str:
        return f"Its columns are: {format_list([name for name in self.header if name])}."

    def iter_rows(self, columns: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
        """Yield each data row's number, as a spreadsheet shows it, and its cells in `columns`."""
        width, header = len(self.header), [self.header[index] for index in columns]
        with _open_sources(self.path, "strict") as sources:
            rows = enumerate(next(islice(sources, self.source, None)), 1)
            for number, row in islice(rows, self.header_row_number, None):
                count = len(row)
                cells = [normalize_cell(row[index]) if index < count else "" for index in columns]
                if cells == header or not (any(cells) or any(map(normalize_cell, row))):
                    continue
                if count > width and any(map(normalize_cell, row[width:])):
                    raise DataError(
                        f"{self.path}, row {number}: it has more cells than the header "
                        f"({count}, expected {width}). Quote each cell that holds the separator."
                    )
                yield number, cells


def read_previews(path: Path) -> list[Preview]:
    """Return the start of the file in each way that it can be split into cells.

    Invalid UTF-8 is tolerated, so that such a sheet is recognized and then refused by `iter_rows`.
    """
    with _open_sources(path, "replace") as sources:
        return [
            Preview(index, [[*map(normalize_cell, r)] for r in islice(rows, _PREVIEW_ROW_COUNT)])
            for index, rows in enumerate(sources)
        ]


def normalize_cell(cell: object) -> str:
    """Return a cell's text without padding, and a whole number without its decimal zeros."""
    text = "" if cell is None else str(cell)
    text = (text if text.isprintable() else _INVISIBLE.sub("", text)).strip()
    return match[1] if text[-1:] == "0" and (match := _WHOLE_NUMBER.fullmatch(text)) else text


def normalize_heading(text: str) -> str:
    """Return the form in which headings are compared."""
    return re.sub(r"[\s_-]", "", normalize_name(text))


@contextmanager
def _open_sources(path: Path, errors: str) -> Iterator[Iterator[Iterator[Sequence[object]]]]:
    is_workbook = path.suffix.lower() == ".xlsx"
    try:
        yield _iter_worksheets(path) if is_workbook else _iter_separators(path, errors)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or xlsx.") from error
    except (csv.Error, BadZipFile, KeyError, SyntaxError) as error:
        raise DataError(f"{path} cannot be parsed ({error}). Save it again.") from error


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(
            f"{path} holds {size // 10**6} MB, and the limit is {MAX_BYTES // 10**6} MB. "
            "Delete unused columns."
        )


def _iter_separators(path: Path, errors: str) -> Iterator[Iterator[Sequence[object]]]:
    _check_size(path, path.stat().st_size)
    with path.open(encoding="utf-8-sig", errors=errors, newline="") as file:
        for separator in _SEPARATORS:
            file.seek(0)
            yield csv.reader(file, delimiter=separator, skipinitialspace=True)


def _iter_worksheets(path: Path) -> Iterator[Iterator[Sequence[object]]]:
    import openpyxl

    with ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs write wrong dimensions.
            yield iter(sheet.values)
