"""Decode the label cells of a multi-label sheet: a list of findings, or a column for each."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from wardround_client.readers.case import join_classes, normalize_id
from wardround_client.readers.labels import (
    AMBIGUOUS_SEPARATORS,
    MISSING_VALUES,
    LabelColumns,
    LabelDecoder,
    choose_spellings,
    find_label_column,
    parse_indicator,
)
from wardround_client.readers.table_parser import Table
from wardround_common.errors import DataError
from wardround_common.names import MAX_CLASSES
from wardround_common.task_types import ABSENT_SUFFIX

Outcomes = dict[str, bool]
"""Whether each known finding is present."""

_MAPPED_OUTCOMES = {"unknown": None, "present": True, "1": True, "absent": False, "0": False}
_UNCERTAIN_VALUES = MISSING_VALUES | {"-1", "u", "uncertain", "unknown", "equivocal"}
_NO_FINDING = {"none", "no finding", "no findings", "normal", "negative", "healthy", "nil", "-"}
_SEPARATOR = re.compile(r"[|;,\n]")
_MIN_VALID_SHARE = 0.8


def infer_finding_columns(table: Table, used_columns: Collection[int]) -> LabelColumns | None:
    """Return the column of finding lists, or else every column of indicators."""
    indices = [
        index
        for index, name in enumerate(table.header)
        if name
        and index not in used_columns
        and sum(_is_outcome(row[index]) for row in table.sample)
        >= _MIN_VALID_SHARE * len(table.sample)
    ]
    # A column of free text may be empty in the sample, and in nearly every row.
    marked = {
        index
        for cells in {tuple(cells) for _, cells in table.iter_rows(indices)}
        for index, cell in zip(indices, cells, strict=True)
        if cell and parse_indicator(cell) is not None
    }
    named = find_label_column(table)
    if named and not (named.indices[0] in marked and len(marked) > 1):
        return named
    indices = sorted(marked)
    names = tuple(table.header[index] for index in indices)
    return LabelColumns(tuple(indices), names, is_inferred=True) if indices else None


def _is_outcome(cell: str) -> bool:
    return parse_indicator(cell) is not None or cell.lower() in _UNCERTAIN_VALUES


def encode_outcomes(outcomes: Outcomes) -> str:
    """Return the `Case.label` of a case with these `outcomes`."""
    return join_classes(
        name if is_present else name + ABSENT_SUFFIX for name, is_present in outcomes.items()
    )


def decode_findings(
    table: Table, columns: LabelColumns, rows: Iterable[tuple[str, ...]], mapping: Mapping[str, str]
) -> dict[tuple[str, ...], str | ValueError | None]:
    """Map each distinct row's label cells to a `Case.label`, to an error, or to None to skip it.

    Raises:
        DataError: The columns cannot hold findings, or hold too many.
    """
    if columns.member:
        raise DataError(
            "label=COLUMN:LABEL makes two classes of one finding. For a multi-label task, map "
            "the whole column."
        )
    distinct_rows, decoder = set(rows), LabelDecoder(mapping)
    names = columns.class_names
    if not names and all(_is_outcome(cell) for (cell,) in distinct_rows):
        names = (table.header[columns.indices[0]],)
    reader = (
        _ColumnReader(names, distinct_rows, decoder)
        if names
        else _ListReader([cell for (cell,) in distinct_rows], decoder)
    )
    if len(reader.findings) > MAX_CLASSES // 2:
        raise DataError(
            f"{table.path} has {len(reader.findings):,} findings, and the limit is "
            f"{MAX_CLASSES // 2}. Check that its label column holds findings, not free text."
        )
    if names := tuple(n for n in reader.findings if normalize_id(n).endswith(ABSENT_SUFFIX)):
        raise DataError(
            f"{table.path} has the finding {names[0]!r}, whose ending is reserved. Rename it with "
            f"--label '{names[0]}=NAME', or if it states an absence, '{names[0]}=none'."
        )
    decoded: dict[tuple[str, ...], str | ValueError | None] = {}
    for cells in distinct_rows:
        try:
            decoded[cells] = encode_outcomes(reader.read_outcomes(cells)) or None
        except ValueError as error:
            decoded[cells] = error
    return decoded


def _map_outcome(cell: str, subject: str, decoder: LabelDecoder) -> bool | None:
    """Return the outcome that `labels` gives an ambiguous `cell`, or raise ValueError."""
    if decoder.has_mapping(cell) and (key := decoder.map_label(cell).lower()) in _MAPPED_OUTCOMES:
        return _MAPPED_OUTCOMES[key]
    raise ValueError(
        f"its {subject} is {repr(cell) if cell else 'empty'}, not 0 or 1. Map such cells to "
        f"unknown, absent or present, as with --label '{cell}=unknown'"
    )


class _ColumnReader:
    """Reads one column for each finding. Columns that map to one finding are merged."""

    def __init__(
        self, headings: Sequence[str], rows: Collection[tuple[str, ...]], decoder: LabelDecoder
    ) -> None:
        # A column that is empty throughout was not annotated.
        self._names = [
            decoder.map_label(" ".join(heading.split())) if any(row[index] for row in rows) else ""
            for index, heading in enumerate(headings)
        ]
        self.findings = sorted(set(self._names) - {""})
        self._decoder = decoder
        # Where only findings are marked, an empty cell is the only way to write an absence.
        has_zeros = any(cell and parse_indicator(cell) is False for row in rows for cell in row)
        self._is_empty_ambiguous = has_zeros or decoder.has_mapping("")

    def read_outcomes(self, cells: Sequence[str]) -> Outcomes:
        values: dict[str, set[bool | None]] = {name: set() for name in self.findings}
        for name, cell in zip(self._names, cells, strict=True):
            if name:
                value = parse_indicator(cell)
                if value is None or (not cell and self._is_empty_ambiguous):
                    value = _map_outcome(cell, name, self._decoder)
                values[name].add(value)
        return {
            name: True in found
            for name, found in values.items()
            if True in found or None not in found
        }


class _ListReader:
    """Reads cells such as `Effusion|Mass`. A finding of the sheet that a cell omits is absent."""

    def __init__(self, cells: Collection[str], decoder: LabelDecoder) -> None:
        self._decoder = decoder
        self._keys = {normalize_id(item) for cell in cells for item in _split_cell(cell)}
        names = {
            name
            for cell in cells
            if not self._is_missing(cell)
            for item in self._list_items(cell)
            if (name := self._map_item(item)) and not _is_no_finding(name)
        }
        spellings = choose_spellings(names)
        self._spellings = {name: spellings.get(name, name) for name in names}
        by_key = {normalize_id(name): name for name in sorted(self._spellings.values())[::-1]}
        self._spellings = {name: by_key[normalize_id(s)] for name, s in self._spellings.items()}
        self.findings = sorted(by_key.values())

    def read_outcomes(self, cells: Sequence[str]) -> Outcomes:
        (cell,) = cells
        outcomes = dict.fromkeys(self.findings, False)
        if self._is_missing(cell):
            if not self._decoder.has_mapping(cell):
                raise ValueError(
                    f"its label is {repr(cell) if cell else 'empty'}. Map such cells to no "
                    f"finding (--label '{cell}=none'), or skip them (--label '{cell}=unknown')"
                )
            return {}
        for item in self._list_items(cell):
            if not (name := self._map_item(item)):
                return {}
            if _is_no_finding(name):
                continue
            is_uncertain = "?" in item and not self._decoder.has_mapping(item)
            value = _map_outcome("?", f"{name}'s mark", self._decoder) if is_uncertain else True
            if value is None:
                outcomes.pop(self._spellings[name], None)
            else:
                outcomes[self._spellings[name]] = value
        return outcomes

    def _is_missing(self, cell: str) -> bool:
        """Return whether the cell says nothing about any finding."""
        mapped = self._decoder.map_label(cell).lower()
        return not mapped or mapped in _UNCERTAIN_VALUES

    def _map_item(self, item: str) -> str:
        name = item if self._decoder.has_mapping(item) else item.strip("? ")
        return self._decoder.map_label(name)

    def _list_items(self, cell: str) -> list[str]:
        if self._decoder.has_mapping(cell):
            return [cell]
        return [part for item in _split_cell(cell) for part in self._split_item(item)]

    def _split_item(self, item: str) -> list[str]:
        """Split at a separator that names also contain, if every part is a finding or a number."""
        for separator in () if self._decoder.has_mapping(item) else AMBIGUOUS_SEPARATORS:
            parts = [part.strip() for part in separator.split(item)]
            if len(parts) > 1 and all(p.isdigit() or normalize_id(p) in self._keys for p in parts):
                return parts
        return [item]


def _split_cell(cell: str) -> list[str]:
    items = (" ".join(part.strip(" []{}'\"").split()) for part in _SEPARATOR.split(cell))
    return [item for item in items if item]


def _is_no_finding(name: str) -> bool:
    return normalize_id(name.replace("_", " ")) in _NO_FINDING
