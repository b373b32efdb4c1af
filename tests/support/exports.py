"""Exports for tests that list files without decoding them."""

from collections import Counter

from wardround_client.readers import read_cases
from wardround_client.readers.file_index import FileIndex
from wardround_client.readers.options import ReaderOptions


def write_files(root, *names):
    """Write files whose contents are distinct, and are not images."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def write_sheet(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def read_listing(path, **options):
    return read_cases(path, FileIndex(path.with_name("absent.json")), ReaderOptions(**options))


def count_labels(path, **options):
    return Counter(case.label for case in read_listing(path, **options).cases)
