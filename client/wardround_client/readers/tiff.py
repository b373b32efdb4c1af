"""TIFF files that Pillow misreads or rejects: deep, signed or with previews. Through tifffile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin
from tifffile import COMPRESSION, PHOTOMETRIC

_MAX_SAMPLES_PER_PIXEL = 5


def is_8_bit_single_page(image: Image.Image) -> bool:
    """Whether `image` is one page of unsigned samples of at most 8 bits."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) <= 8
        and max(image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))) == 1
        and not image.is_animated
    )


@contextmanager
def open_main_page(file: IO[bytes]) -> Iterator[tuple[Any, int]]:
    """Yield the first page that is not a preview or mask, and the number of such pages."""
    with tifffile.TiffFile(file) as tiff_file:
        all_pages: list[Any] = list(tiff_file.pages)
        if not all_pages:
            raise ValueError("the TIFF file has no image directory; copy it again")
        pages = [page for page in all_pages if not (page.is_reduced or page.is_mask)] or all_pages
        yield pages[0], len(pages)


def decode_page(page: Any) -> tuple[NDArray[Any], bool]:
    """Return grey or RGB values, and whether the lowest value is white."""
    photometric, sample_count = page.photometric, page.samplesperpixel
    if sample_count > _MAX_SAMPLES_PER_PIXEL:
        raise _make_unsupported_error(page)
    values = page.asarray()
    if "S" in page.axes:
        values = np.moveaxis(values, page.axes.index("S"), -1)
    values = values.reshape(page.imagelength, page.imagewidth, sample_count)
    # The JPEG decoder converts YCbCr to RGB.
    is_jpeg = page.compression == COMPRESSION.JPEG
    if photometric == PHOTOMETRIC.RGB or (photometric == PHOTOMETRIC.YCBCR and is_jpeg):
        return values[..., :3], False
    if photometric == PHOTOMETRIC.PALETTE:
        return (page.colormap.T >> 8).astype(np.uint8)[values[..., 0]], False
    if photometric == PHOTOMETRIC.SEPARATED and sample_count >= 4 and values.dtype.kind == "u":
        maximum = 2**page.bitspersample - 1
        remainders = maximum - values.astype(np.float32)
        return (remainders[..., :3] * remainders[..., 3:4] / maximum).astype(values.dtype), False
    if photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE) and sample_count <= 3:
        # Some writers label three colour channels as grey with two extra samples.
        values = values if sample_count == 3 else values[..., 0]
        return values, photometric == PHOTOMETRIC.MINISWHITE
    raise _make_unsupported_error(page)


def _make_unsupported_error(page: Any) -> ValueError:
    return ValueError(
        f"TIFF photometric interpretation {getattr(page.photometric, 'name', page.photometric)} "
        f"with {page.samplesperpixel} samples per pixel is not supported; save it as grey or RGB"
    )
