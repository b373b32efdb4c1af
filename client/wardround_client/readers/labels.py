"""Find a sheet's label columns, and decode their cells into class names."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from wardround_client.readers.case import Case, join_classes, normalize_id, split_classes
from wardround_client.readers.table_parser import Table, normalize_cell
from wardround_common.errors import DataError
from wardround_common.names import normalize_name

LABEL_HEADINGS = ("label", "class")
# A sheet may also have these as metadata, so one counts only if it is the sheet's only one.
_OTHER_HEADINGS = (
    *("labels", "class name", "class label", "category", "target", "ground truth"),
    *("diagnosis", "dx", "finding", "findings", "finding labels", "grade", "level"),
)
MISSING_VALUES = frozenset(
    {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", "?"}
    | {"#value!", "#ref!", "#name?", "#div/0!", "#num!", "#null!"}
)
_INDICATORS = {"true": True, "yes": True, "x": True, "false": False, "no": False, "": False}
_MIN_ONE_HOT_SHARE = 0.8
_WORD_SEPARATOR = re.compile(r"(?<=[^\W_])[_-](?=[^\W\d_])")
_LIST_SEPARATOR = re.compile(r"[|;\n]")
_LIST_LITERAL = re.compile(r"\[.*,.*\]")
# These also occur inside one class name, as in "normal, benign" and Gleason "3+4".
AMBIGUOUS_SEPARATORS = (re.compile(r"[,+/&]| and "), re.compile(" "))


@dataclass(frozen=True)
class LabelColumns:
    """The column or columns that hold a row's label."""

    indices: tuple[int, ...]
    class_names: tuple[str, ...] = ()
    """For one-hot columns: the class of each."""
    member: str | None = None
    """For a column of label lists: the label whose presence gives 1, and absence 0."""
    is_inferred: bool = False
    """Whether the columns were neither mapped nor headed `label` or `class`."""

    def read_label(self, cells: Sequence[str]) -> str:
        """Return the label text of a row's `cells`. Several labels are joined by `|`."""
        if self.class_names:
            flags = [parse_indicator(cell) for cell in cells]
            if None in flags:
                index = flags.index(None)
                raise ValueError(f"its {self.class_names[index]} is {cells[index]!r}, not 0 or 1")
            return "|".join(name for name, on in zip(self.class_names, flags, strict=True) if on)
        if self.member and cells[0] and cells[0].lower() not in MISSING_VALUES:
            return str(int(normalize_id(self.member) in _split_list(cells[0])))
        return cells[0]


def find_mapped_columns(table: Table, name: str) -> LabelColumns | None:
    """Resolve `label=NAME`, `label=A,B,C` (one-hot) or `label=NAME:LABEL` (membership)."""
    if (index := table.find_column([name])) is not None:
        return LabelColumns((index,))
    indices = [table.find_column([part]) for part in name.split(",") if part.strip()]
    if len(indices) > 1 and None not in indices:
        return _make_one_hot(table, [i for i in indices if i is not None], is_inferred=False)
    heading, _, member = name.rpartition(":")
    if heading and (index := table.find_column([heading])) is not None:
        if not any(normalize_id(member) in _split_list(c) for _, (c,) in table.iter_rows([index])):
            raise DataError(
                f"No cell of the column {heading!r} in {table.path} holds the label {member!r}. "
                "Check its spelling."
            )
        return LabelColumns((index,), member=member)
    return None


def infer_label_columns(table: Table, used_columns: Collection[int]) -> LabelColumns | None:
    """Return the label columns, or None unless the sheet leaves only one choice."""
    unused = [i for i, name in enumerate(table.header) if name and i not in used_columns]
    if column := find_label_column(table):
        return column
    if not table.header_row_number:
        return LabelColumns((unused[0],)) if len(unused) == 1 else None
    return None if _find_other_headings(table) else _infer_one_hot(table, unused)


def find_label_column(table: Table) -> LabelColumns | None:
    """Return the one column whose heading says that it holds labels."""
    if (index := table.find_column(LABEL_HEADINGS)) is not None:
        return LabelColumns((index,))
    named = _find_other_headings(table)
    return LabelColumns((named[0],), is_inferred=True) if len(named) == 1 else None


def _find_other_headings(table: Table) -> list[int]:
    return [i for name in _OTHER_HEADINGS if (i := table.find_column([name])) is not None]


def _infer_one_hot(table: Table, unused: list[int]) -> LabelColumns | None:
    # An occasional invalid cell is then reported by row.
    min_valid_count = _MIN_ONE_HOT_SHARE * len(table.sample)
    binary = [
        index
        for index in unused
        if sum(parse_indicator(row[index]) is not None for row in table.sample) >= min_valid_count
    ]
    # Two indicator columns among other unknown ones could be `male` and `female`.
    min_count = 2 if binary == unused else 3
    if len(binary) < min_count:
        return None
    patterns = [
        tuple(bool(parse_indicator(cell)) for cell in cells) for _, cells in table.iter_rows(binary)
    ]
    distinct = set(patterns)
    # Binary metadata may precede or follow the classes.
    for count in range(len(binary), min(len(binary), 3) - 1, -1):
        for window in (slice(count), slice(-count, None)):
            active = {pattern[window] for pattern in distinct}
            if len(active) > 1 and all(sum(pattern) == 1 for pattern in active):
                return _make_one_hot(table, binary[window], is_inferred=True)
    # The remaining rows are then reported as empty or multi-label.
    one_hot_count = sum(sum(pattern) == 1 for pattern in patterns)
    if len(distinct) > 1 and one_hot_count >= _MIN_ONE_HOT_SHARE * len(patterns):
        return _make_one_hot(table, binary, is_inferred=True)
    return None


@lru_cache(maxsize=1024)
def parse_indicator(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell))
    except ValueError:
        return _INDICATORS.get(cell.lower())


def _make_one_hot(table: Table, indices: list[int], *, is_inferred: bool) -> LabelColumns:
    names = tuple(table.header[index] for index in indices)
    return LabelColumns(tuple(indices), names, is_inferred=is_inferred)


def _split_list(cell: str) -> set[str]:
    return {normalize_id(part.strip(" []'\"")) for part in re.split(r"[|;,\n]", cell)}


class LabelDecoder:
    """Applies the `labels` option, and refuses cells that do not hold exactly one label."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self._mapping = {normalize_id(normalize_cell(word)): name for word, name in mapping.items()}

    def has_mapping(self, label: str) -> bool:
        return normalize_id(label) in self._mapping

    def map_label(self, label: str) -> str:
        """Return the class of `label`, or an empty string if its images are to be skipped."""
        return self._mapping.get(normalize_id(label), label)

    def decode_column(
        self, columns: LabelColumns | None, rows: Iterable[tuple[str, ...]]
    ) -> dict[tuple[str, ...], str | ValueError | None]:
        """Map the label cells of each distinct row to a class, to an error, or to None to skip it.

        Without `columns`, every row's label is empty, for the caller to fill in.
        """
        if columns is None:
            return {(): ""}
        decoded: dict[tuple[str, ...], str | ValueError | None] = {}
        texts = {}
        for cells in set(rows):
            try:
                texts[cells] = columns.read_label(cells)
            except ValueError as error:
                decoded[cells] = error
        all_keys = set(map(normalize_id, texts.values()))
        for cells, text in texts.items():
            key = normalize_id(text)
            if key not in self._mapping and (problem := _describe_problem(text, key, all_keys)):
                decoded[cells] = ValueError(problem)
            else:
                decoded[cells] = self.map_label(" ".join(text.split())) or None
        return decoded


def _describe_problem(cell: str, key: str, all_keys: set[str]) -> str | None:
    if not key:
        return "its label is empty. Fill it in, or map it (--label =CLASS) or skip it (--label =)"
    if key in MISSING_VALUES:
        return f"its label {cell!r} is a missing value. Fill it in, or skip it (--label '{cell}=')"
    part_sets = [set(map(normalize_id, sep.split(key))) for sep in AMBIGUOUS_SEPARATORS]
    if (
        _LIST_SEPARATOR.search(cell)
        or _LIST_LITERAL.fullmatch(cell)
        or any(len(parts) > 1 and parts <= all_keys for parts in part_sets)
    ):
        return (
            f"its label {cell!r} holds several labels, and one is expected. To learn them "
            'all, set task_type = "multi-label" (--task-type multi-label). Or select one '
            "(--column label=COLUMN:LABEL), or map the cell (--label CELL=CLASS)"
        )
    return None


def choose_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map each label that is written in several ways to its shortest spelling.

    The ways are leading zeros, a final full stop, and `_` or `-` in place of a space. Letter case
    is left, because class names are compared without it.
    """
    shortest: dict[str, str] = {}
    spellings = {}
    for label in sorted(set(labels), key=lambda label: (len(label), label)):
        key = normalize_id(_WORD_SEPARATOR.sub(" ", label).removesuffix("."))
        if normalize_name(spelling := shortest.setdefault(key, label)) != normalize_name(label):
            spellings[label] = spelling
    return spellings


def rename_labels(cases: list[Case], names: Mapping[str, str]) -> list[Case]:
    """Replace the classes in `names`, and drop the cases that are left with none."""
    if not names:
        return cases

    @cache
    def rename(label: str) -> str:
        return join_classes(filter(None, (names.get(name, name) for name in split_classes(label))))

    return [case._replace(label=new) for case in cases if (new := rename(case.label))]
