"""Find the file or directory that a sheet's path cell names."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from wardround_client.readers.case import Split, normalize_id
from wardround_client.readers.discovery import FileTree, split_path
from wardround_client.readers.path_fields import find_directory_split
from wardround_common.errors import format_list


class PathResolver:
    """Matches paths that come from Windows or another machine, differ in letter case, or lack
    the suffix, leading zeros or leading directories."""

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree
        self.files = {*tree.images, *tree.masks}
        self._suffix_indices: dict[int, dict[str, list[str]]] = {}

    def resolve(self, cell: str, base: str, prefix_length: int, split: Split | None) -> str:
        """Return the one match of `find_matches`, or raise ValueError.

        Of several matches, the one under a directory of `split` is meant. Copies are equivalent.
        """
        matches = self.find_matches(cell, base, prefix_length)
        if len(matches) > 1 and split:
            root = self.tree.root
            matches = [m for m in matches if find_directory_split(root, m) == split] or matches
        if not matches:
            archives = format_list(self.tree.archives, max_items=1)
            fix = f"Extract {archives}" if archives else "Correct the path, or delete the row"
            raise ValueError(f"{cell} is not in {self.tree.root}. {fix}")
        if len(matches) > 1 and not all(filecmp.cmp(matches[0], m, False) for m in matches[1:]):
            raise ValueError(
                f"{cell} could be any of {format_list(matches, max_items=3)}. Add its directory"
            )
        return matches[0]

    def find_matches(self, cell: str, base: str, prefix_length: int = 0) -> list[str]:
        """Return what `cell` may name, in a sheet in the directory `base`.

        Up to `prefix_length` leading directories of `cell` may lie above the data.
        """
        if (exact := f"{base}/{cell}") in self.files:
            return [exact]
        path = cell.replace("\\", "/")
        exact = os.path.normpath(path if path.startswith("/") else f"{base}/{path}")
        if exact in self.files or (
            os.path.exists(exact)  # noqa: PTH110  (Path.exists raises on a long name)
            and not f"{base}/".startswith(f"{exact.rstrip('/')}/")
        ):
            return [exact]
        names = _split_names(path)
        is_foreign = path.startswith("/") or path[1:2] == ":"
        if is_foreign:
            prefix_length = len(names)
        elif (root_name := self.tree.root.rpartition("/")[2]) in names[:-1]:
            prefix_length = max(prefix_length, names.index(root_name) + 1)
        # Without its first directories a path must start at the data's root, or else
        # test/1.png would match train/1.png.
        for start in range(min(prefix_length + 1, len(names))):
            if matches := self._match_from_root(names[start:], base):
                return matches
        return [] if is_foreign else _drop_nested(self._match_suffix(names))

    def _match_from_root(self, names: list[str], base: str) -> list[str]:
        for directory in dict.fromkeys([base, self.tree.root]):
            if (exact := "/".join([directory, *names])) in self.files:
                return [exact]
            candidates = self._match_suffix(names)
            if matches := [p for p in candidates if p.rsplit("/", len(names))[0] == directory]:
                return matches
        return []

    def _match_suffix(self, names: list[str]) -> list[str]:
        if len(names) not in self._suffix_indices:
            self._suffix_indices[len(names)] = self._build_suffix_index(len(names))
        return self._suffix_indices[len(names)].get("/".join(map(normalize_id, names)), [])

    def _build_suffix_index(self, length: int) -> dict[str, list[str]]:
        """Map the last `length` names of every file and directory to their paths."""
        index = defaultdict(list)
        for directory, (keys, files) in self._directories.items():
            if len(keys) >= length > 0:
                index["/".join(keys[-length:])].append(directory)
            if len(keys) >= length - 1 >= 0:
                prefix = "".join(f"{key}/" for key in keys[len(keys) - length + 1 :])
                for path in files:
                    for name in {path[len(directory) + 1 :], split_path(path)[1]}:
                        index[prefix + normalize_id(name)].append(path)
        return index

    @cached_property
    def _directories(self) -> dict[str, tuple[list[str], list[str]]]:
        """Each directory's normalized names below the root, and its images."""
        root = self.tree.root
        directories: dict[str, tuple[list[str], list[str]]] = {root: ([], [])}

        def add_directory(directory: str) -> tuple[list[str], list[str]]:
            if directory not in directories:
                parent, _, name = directory.rpartition("/")
                directories[directory] = [*add_directory(parent)[0], normalize_id(name)], []
            return directories[directory]

        for path in self.tree.images:
            add_directory(path.rpartition("/")[0])[1].append(path)
        return directories


def count_foreign_directories(cells: Iterable[str], base: str) -> int:
    """Count the leading directories that all `cells` share, unless they start in `base`."""
    directories = [_split_names(cell.replace("\\", "/"))[:-1] for cell in cells if cell]
    shared = os.path.commonprefix(directories)  # noqa: RUF071  (it compares lists by item)
    return 0 if not shared or os.path.exists(f"{base}/{shared[0]}") else len(shared)  # noqa: PTH110


def _split_names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _drop_nested(paths: list[str]) -> list[str]:
    """Keep the directory 007 and drop 007/007.png, when both match."""
    if len(paths) < 2:
        return paths
    all_paths = set(paths)
    return [path for path in paths if path.rpartition("/")[0] not in all_paths]
