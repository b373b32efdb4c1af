"""Recognize segmentation masks by name. As training images they would reveal the label."""

import re
from collections.abc import Collection, Mapping

_SEPARATOR = r"[ _.-]"
_NUMBER = rf"(?:{_SEPARATOR}?\d+)?"
_MASK_WORD = "masks?|segmentations?|superpixels"
# These words also occur in the names of ordinary images, so they need more evidence.
_AMBIGUOUS_WORD = "seg|segm|gt|labels?|anno|annotation|groundtruth"
_WORD_STEMS = ("mask", "seg", "superpixels", "gt", "label", "anno", "groundtruth")
_MASK_STEM = re.compile(
    rf"(?:.*{_SEPARATOR}|.*\d)?(?:{_MASK_WORD}){_NUMBER}|(?:{_MASK_WORD}){_SEPARATOR}.*"
)
_AMBIGUOUS_STEM = re.compile(rf"(?:(.*){_SEPARATOR})?(?:{_AMBIGUOUS_WORD}){_NUMBER}")
_MASK_DIRECTORY = re.compile(rf"(?:.*{_SEPARATOR})?(?:masks|segmentations|ground[ _-]?truths?)")
_AMBIGUOUS_DIRECTORY = re.compile(r"mask|seg|segmentation|gt|annotations?|labels?|labelst[rs]")
_IMAGE_DIRECTORY = re.compile(r"(?:image|img|scan|volume)s?|imagest[rs]")


def has_mask_word(names: Collection[str]) -> bool:
    """Return whether any lower-case name could be a mask's. It is faster than `find_masks`."""
    text = "/".join(names)
    return any(stem in text for stem in _WORD_STEMS)


def find_masks(stems: Mapping[str, str], volumes: Collection[str]) -> set[str]:
    """Return the masks among the files of one directory.

    `stems` maps each file to its lower-case name without the suffix; `volumes` are the 3D files.
    A directory in which every name looks like a mask's has none: masks accompany images.
    """
    all_stems, masks = set(stems.values()), set()
    for path, stem in stems.items():
        match = _AMBIGUOUS_STEM.fullmatch(stem)
        if _MASK_STEM.fullmatch(stem) or (match and (path in volumes or match[1] in all_stems)):
            masks.add(path)
    return masks if len(masks) < len(stems) else set()


def is_mask_directory(name: str, sibling_directories: Collection[str], *, has_images: bool) -> bool:
    """Return whether the lower-case `name` holds the masks of the images that lie beside it."""
    if _MASK_DIRECTORY.fullmatch(name):
        return has_images or not all(map(_MASK_DIRECTORY.fullmatch, sibling_directories))
    return bool(_AMBIGUOUS_DIRECTORY.fullmatch(name)) and (
        has_images or any(map(_IMAGE_DIRECTORY.fullmatch, sibling_directories))
    )
