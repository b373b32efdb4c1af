"""Sort the files below a directory into images, sheets, masks and archives.

Paths are strings, which are much faster in bulk than Path objects.
"""

import os
import re
from dataclasses import dataclass, field
from operator import attrgetter

from wardround_client.readers import masks
from wardround_common.errors import DataError, format_list

MAX_DEPTH = 32

RASTER_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
VOLUME_SUFFIXES = (".mha", ".mhd", ".nii", ".nii.gz", ".nrrd", ".nhdr")
_IMAGE_SUFFIXES = (*RASTER_SUFFIXES, *VOLUME_SUFFIXES, ".dcm")
_SHEET_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx")
_ARCHIVE_SUFFIX = re.compile(r"(\.tar)?\.(zip|7z|rar|tar|tgz|gz|bz2|xz|zst)(\.\d+)?$")
_IGNORED_NAMES = {
    *("__macosx", "@eadir", "dicomdir", "icon\r"),
    *("license", "licence", "readme", "changes"),
}
_IGNORED_SUFFIXES = (
    *(".xls", ".ods", ".json", ".xml", ".toml", ".yaml", ".yml", ".license", ".cff", ".rst"),
    *(".txt", ".md", ".pdf", ".doc", ".docx", ".html", ".log", ".ini", ".inf", ".db", ".lnk"),
    *(".py", ".ipynb", ".sh", ".md5", ".sha256"),
    # BIDS sidecars.
    *(".bval", ".bvec", ".tsv.gz"),
    # These are read through the .mhd or .nhdr file that names them.
    *(".raw", ".zraw", ".raw.gz"),
)
_BIDS_MARKERS = {"dataset_description.json", "participants.tsv"}
_BIDS_AUXILIARY_DIRECTORIES = {"code", "derivatives", "sourcedata", "stimuli"}
_MAX_SHEET_DEPTH = 1
# A directory with more sheets holds one sidecar for each image.
_MAX_SHEETS_PER_DIRECTORY = 20


@dataclass
class FileTree:
    """The files below `root`, in order of name."""

    root: str
    images: list[str] = field(default_factory=list)
    """Every file of no other known kind, so that an unusual image is refused, never skipped."""
    sheets: list[str] = field(default_factory=list)
    """Those in `root` and its direct subdirectories."""
    masks: list[str] = field(default_factory=list)
    archives: list[str] = field(default_factory=list)
    """Those without an extracted directory of the same name beside them."""

    def describe_masks(self) -> list[str]:
        """Return a note on the skipped masks, if there are any."""
        examples = format_list(self.masks, max_items=3)
        note = f"Skipped {len(self.masks)} files whose names mark segmentation masks: {examples}"
        return [note] if self.masks else []


def scan_directory(directory: str) -> FileTree:
    """Classify every file below `directory`."""
    tree = FileTree(directory)
    _scan_into(tree, directory, 0, tree.images)
    return tree


def _scan_into(tree: FileTree, directory: str, depth: int, images: list[str]) -> None:
    if depth > MAX_DEPTH:
        raise DataError(
            f"{directory} is over {MAX_DEPTH} directories deep. Remove any link that forms a loop."
        )
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=attrgetter("name"))
    names = [entry.name.lower() for entry in entries]
    is_bids_root = not _BIDS_MARKERS.isdisjoint(names)
    files: dict[str, str] = {}
    subdirectories: dict[str, str] = {}
    sheets, archives = [], {}
    for entry, name in zip(entries, names, strict=True):
        if name.startswith((".", "~$")) or name in _IGNORED_NAMES:
            continue
        if entry.is_dir():
            if not (is_bids_root and name in _BIDS_AUXILIARY_DIRECTORIES):
                subdirectories[entry.path] = name
            continue
        if not name.endswith(_IMAGE_SUFFIXES):
            if name.endswith(_IGNORED_SUFFIXES):
                continue
            if is_sheet(name):
                sheets.append(entry.path)
                continue
            if is_archive(name):
                archives[entry.path] = _ARCHIVE_SUFFIX.sub("", name)
                continue
        if not entry.is_file():
            raise DataError(f"{entry.path} is a broken link or a device. Remove it.")
        files[entry.path] = name
    if depth <= _MAX_SHEET_DEPTH and (not depth or len(sheets) <= _MAX_SHEETS_PER_DIRECTORY):
        tree.sheets += sheets
    directory_names = set(subdirectories.values())
    tree.archives += [path for path, stem in archives.items() if stem not in directory_names]
    mask_files = _find_mask_files(files)
    if not mask_files and not subdirectories:
        images += files
        return
    for path in sorted([*files, *subdirectories]):
        if path in files:
            (tree.masks if path in mask_files else images).append(path)
        else:
            is_mask = masks.is_mask_directory(
                subdirectories[path], directory_names, has_images=bool(files)
            )
            _scan_into(tree, path, depth + 1, tree.masks if is_mask else images)


def _find_mask_files(files: dict[str, str]) -> set[str]:
    if not masks.has_mask_word(files.values()):
        return set()
    stems = {path: split_path(name)[1] for path, name in files.items()}
    return masks.find_masks(stems, {p for p, n in files.items() if n.endswith(VOLUME_SUFFIXES)})


def is_sheet(name: str) -> bool:
    """Return whether a file name is a sheet's. Some repositories serve sheets without a suffix."""
    name = name.lower()
    return name.endswith(_SHEET_SUFFIXES) or ("." not in name and name.endswith("_metadata"))


def is_archive(name: str) -> bool:
    """Return whether a file name is a compressed archive's."""
    name = name.lower()
    return not name.endswith(_IMAGE_SUFFIXES) and bool(_ARCHIVE_SUFFIX.search(name))


def describe_archive(path: object) -> str:
    """Return the error message for an archive."""
    return f"{path} is an archive. Extract it, and move the archive out of the data."


def split_path(path: str) -> tuple[str, str]:
    """Return the directory, and the file name without its image suffix."""
    directory, _, name = path.rpartition("/")
    lower_name = name.lower()
    if not lower_name.endswith(_IMAGE_SUFFIXES):
        return directory, name
    return directory, name[: -len(".nii.gz") if lower_name.endswith(".gz") else name.rindex(".")]
