"""Read attributes of cases, such as sex and age, from sheets and DICOM tags.

They are read when a plan's `subgroups` needs them, so that listing the data costs no more.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from wardround_client.readers import dicom, discovery, partition_file, picai, sheet_selection
from wardround_client.readers.case import Case, normalize_id
from wardround_client.readers.labelled import get_data_directory, make_absolute
from wardround_client.readers.metadata import find_value
from wardround_client.readers.options import ReaderOptions
from wardround_client.readers.path_fields import find_path_fields
from wardround_client.readers.path_resolver import PathResolver
from wardround_client.readers.sheet import find_table, open_sheet
from wardround_common.names import normalize_name

logger = logging.getLogger(__name__)

_HEADING_SYNONYMS = {
    "sex": ("gender", "patient sex", "patient gender"),
    "age": ("patient age", "age approx", "age years"),
}
_DICOM_KEYWORDS = {"sex": "PatientSex", "age": "PatientAge"}


def read_attributes(
    data: Path, options: ReaderOptions, cases: Sequence[Case], names: Sequence[str]
) -> list[list[str]]:
    """Return, for each of `names`, the text of each case. It is empty where the data has none.

    A sheet's column takes precedence over a DICOM tag.

    Raises:
        DataError: A sheet cannot be read.
    """
    if data.suffix == partition_file.SUFFIX:
        stored = [get_attached_attributes(case) for case in cases]
        return [[values.get(name, "") for values in stored] for name in names]
    values: dict[str, dict[str, str]] = {name: {} for name in names}
    if data.is_dir() or discovery.is_sheet(data.name):
        for name, path, cell in _iter_cells(make_absolute(data), options, names):
            if cell:
                values[name].setdefault(path, cell)
    columns = [[find_value(values[name], case) or "" for case in cases] for name in names]
    _fill_from_dicom_tags(columns, cases, names)
    for name, column in zip(names, columns, strict=True):
        if cases and not any(column):
            logger.warning("No sheet column or DICOM tag in %s gives %r for subgroups.", data, name)
    return columns


def attach_attributes(
    data: Path, options: ReaderOptions, cases: list[Case], names: Sequence[str]
) -> list[Case]:
    """Return `cases` with their attributes, for a partition file, which has no sheet."""
    if not names:
        return cases
    rows = zip(*read_attributes(data, options, cases, names), strict=True)
    return [
        case._replace(attributes=tuple(x for pair in zip(names, row, strict=True) for x in pair))
        for case, row in zip(cases, rows, strict=True)
    ]


def get_attached_attributes(case: Case) -> dict[str, str]:
    return dict(zip(case.attributes[::2], case.attributes[1::2], strict=True))


def _list_headings(name: str) -> list[str]:
    return [name, *_HEADING_SYNONYMS.get(normalize_name(name), ())]


def _iter_cells(
    data: Path, options: ReaderOptions, names: Sequence[str]
) -> Iterator[tuple[str, str, str]]:
    """Yield an attribute's name, the path that a row names, and the row's cell."""
    tree = discovery.scan_directory(str(get_data_directory(data)))
    sheet_path = sheet_selection.find_default_sheet(tree) if data.is_dir() else data
    marksheet = sheet_path or picai.find_sheet(data)
    if marksheet and marksheet.name == picai.SHEET:
        yield from _iter_marksheet_cells(tree, marksheet, names)
        return
    columns = {str(role): name for role, name in options.columns.items()}
    resolver, fields = PathResolver(tree), find_path_fields(columns)
    headings = {role: name for role, name in columns.items() if role not in fields}
    sheets = [open_sheet(sheet_path, resolver, headings)] if sheet_path else []
    for sheet in sheets + sheet_selection.open_other_sheets(resolver, headings, sheet_path)[0]:
        for name in names:
            if (index := sheet.table.find_column(_list_headings(name))) is not None:
                for _, path, (cell,) in sheet.iter_resolved_rows([index]):
                    yield name, path, cell


def _iter_marksheet_cells(
    tree: discovery.FileTree, path: Path, names: Sequence[str]
) -> Iterator[tuple[str, str, str]]:
    table, studies = find_table(path, ["study_id"], None, lambda _: []), picai.group_studies(tree)
    for name in names:
        found = map(table.find_column, (["patient_id"], ["study_id"], _list_headings(name)))
        if len(indices := [index for index in found if index is not None]) == 3:
            for _, (patient, study, cell) in table.iter_rows(indices):
                for file in studies.get((normalize_id(patient), normalize_id(study)), ()):
                    yield name, file, cell


def _fill_from_dicom_tags(
    columns: Sequence[list[str]], cases: Sequence[Case], names: Sequence[str]
) -> None:
    tags = [
        (column, keyword)
        for name, column in zip(names, columns, strict=True)
        if (keyword := _DICOM_KEYWORDS.get(normalize_name(name)))
    ]
    for index, case in enumerate(cases):
        if case.inputs[0].series and not all(column[index] for column, _ in tags):
            dataset = dicom.read_dataset(case.first_file, stop_before_pixels=True)
            for column, keyword in tags:
                column[index] = column[index] or dicom.get_text(dataset, keyword)
