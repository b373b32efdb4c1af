"""Decide whether a directory's labels come from its sheets or from its class directories."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from wardround_client.readers import class_directories
from wardround_client.readers.case import SPLIT_WORDS, Split, normalize_id
from wardround_client.readers.discovery import FileTree
from wardround_client.readers.path_resolver import PathResolver
from wardround_client.readers.sheet import Sheet, open_sheet
from wardround_common.errors import DataError, format_list

_DEFAULT_NAMES = ("labels.csv", "labels.tsv", "labels.xlsx")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_MAX_SHEET_COUNT = 100


def find_default_sheet(tree: FileTree) -> Path | None:
    """Return the root's labels.csv, labels.tsv or labels.xlsx."""
    paths = [path for path in tree.sheets if path[len(tree.root) + 1 :].lower() in _DEFAULT_NAMES]
    if len(paths) > 1:
        raise DataError(f"There are two label sheets: {format_list(paths)}. Give one as the data.")
    return Path(paths[0]) if paths else None


def open_other_sheets(
    resolver: PathResolver, headings: Mapping[str, str], excluded: Path | None
) -> tuple[list[Sheet], list[str]]:
    """Return the sheets that name images of the data, and why each of the others is not used."""
    sheets, reasons = [], []
    for path in map(Path, resolver.tree.sheets[:_MAX_SHEET_COUNT]):
        if path == excluded:
            continue
        try:
            sheet = open_sheet(path, resolver, headings)
            if _contains_predictions(sheet):
                reasons.append(f"{path} holds predictions, not labels.")
            elif sheet.has_image_paths():
                sheets.append(sheet)
            else:
                reasons.append(f"No row of {path} names a file in {resolver.tree.root}.")
        except DataError as error:
            reasons.append(str(error))
    return sheets, reasons


def _contains_predictions(sheet: Sheet) -> bool:
    """Recognize the output of `predict`, and a competition's sample submission."""
    is_output = sheet.table.header[:3] == ["path", "label", "confidence"]
    return is_output or "submission" in sheet.table.path.name.lower()


def select_label_sheets(tree: FileTree, sheets: list[Sheet]) -> list[Sheet]:
    """Return the sheets that label the data, or none if its class directories do."""
    # Sheets whose names differ only in the split form one group.
    named_groups: dict[tuple[str, ...], list[Sheet]] = defaultdict(list)
    for sheet in sheets:
        if sheet.label_columns:
            words, split = _parse_sheet_name(tree, sheet)
            named_groups[words].append(replace(sheet, split=split))
    groups = list(named_groups.values())
    is_mapped = any("label" in sheet.headings for sheet in sheets)
    if sheets and not is_mapped and class_directories.has_class_layout(tree):
        groups = [group for group in groups if _is_preferred_to_directories(tree, group)]
    elif not groups:
        return sheets[:1]  # Reading it raises the error that lists its columns.
    selected = [sheet for group in groups for sheet in group]
    if len(selected) == 1:
        return [replace(selected[0], split=None)]
    if len(groups) > 1 or not all(sheet.split for sheet in selected):
        paths = format_list([sheet.table.path for sheet in selected])
        raise DataError(f"Several sheets could label {tree.root}: {paths}. Give one as the data.")
    return selected


def _parse_sheet_name(tree: FileTree, sheet: Sheet) -> tuple[tuple[str, ...], Split | None]:
    """Return the words of the sheet's path other than split names, and its split."""
    words = [word.lower() for word in _WORD.findall(str(sheet.table.path.relative_to(tree.root)))]
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    split = "train" if "train" in splits else min(splits, default=None)
    return tuple(word for word in words if word not in SPLIT_WORDS), split


def _is_preferred_to_directories(tree: FileTree, sheets: list[Sheet]) -> bool:
    """Compare the sheets' labels with the class directories; raise DataError if it is unclear."""
    parse_directory = cache(partial(class_directories.parse_directory, tree.root))
    pairs, paths, names_class_directories = set(), [], True
    for sheet in sheets:
        columns = sheet.require_label_columns()
        for _, path, cells in sheet.iter_resolved_rows(list(columns.indices)):
            is_file = path in sheet.resolver.files
            location = parse_directory(path.rpartition("/")[0] if is_file else path)
            names_class_directories &= not is_file and not location.is_nested
            pairs.add((location.label or "", tuple(cells)))
            paths.append(path)
    pairs = {(normalize_id(name), tuple(map(normalize_id, cells))) for name, cells in pairs}
    directories, labels = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
    if len(pairs) == len(directories) == len(labels):
        return False
    is_partial = 2 * len(paths) < len(tree.images) and sheet.resolver.files.issuperset(paths)
    shares_names = any(directories.intersection(cells) for cells in labels)
    if names_class_directories or not (columns.is_inferred or is_partial or shares_names):
        return True
    headings = ",".join(sheet.table.header[index] for index in columns.indices)
    level = parse_directory(tree.images[0].rpartition("/")[0]).level
    raise DataError(
        f"{sheet.table.path} and the directories in {tree.root} give different classes. Choose "
        f"the sheet (--column 'label={headings}') or the directories "
        f"(--column label=directory:{level})."
    )
