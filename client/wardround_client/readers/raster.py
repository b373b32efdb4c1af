"""PNG, JPEG, TIFF, BMP and WebP. Pillow decodes them, unless it would lose bit depth."""

import warnings
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from wardround_client.readers.scan import Scan

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_SIGNATURE = b"\x89PNG"
# The bit depth and colour type in IHDR: 16-bit RGB, grey with alpha, and RGBA.
_PNG_FORMAT_BYTES = slice(24, 26)
_DEEP_PNG_FORMATS = (b"\x10\x02", b"\x10\x04", b"\x10\x06")

# MAX_PIXELS is lower than Pillow's own limit, and is an error where Pillow only warns.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_raster(path: str) -> Scan:
    # Given a path, Pillow memory-maps an uncompressed TIFF with its rotated size, which scrambles
    # orientations 5 to 8. Given a file object, it does not.
    with open(path, "rb") as file:  # noqa: PTH123  (Path is slow in bulk)
        prefix = file.read(_PNG_FORMAT_BYTES.stop)
        file.seek(0)
        if prefix.startswith(_TIFF_SIGNATURES):
            return _read_tiff(file)
        with _open_image(file) as image:
            if prefix.startswith(_PNG_SIGNATURE) and prefix[_PNG_FORMAT_BYTES] in _DEEP_PNG_FORMATS:
                return _read_deep_png(file, image)
            return decode_pil_image(image)


def decode_pil_image(image: Image.Image) -> Scan:
    """Return the pixels of `image` with its EXIF orientation applied. `image` is not modified.

    Raises:
        ValueError: If `image` exceeds MAX_PIXELS or has several frames.
    """
    _validate_pil_image(image)
    return _convert_pil_image(image)


def _open_image(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise ValueError("not a PNG, JPEG, TIFF, BMP, WebP or DICOM image") from error


def _validate_pil_image(image: Image.Image) -> None:
    # The later frames of a camera JPEG (MPO) are previews.
    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    _validate_size(image.width * image.height, frame_count)


def _validate_size(pixel_count: int, frame_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise ValueError(f"over {MAX_PIXELS:,} pixels ({pixel_count:,}); downscale or tile it")
    if frame_count > 1:
        raise ValueError(
            f"several frames ({frame_count}) in one file; save a stack as NIfTI, NRRD or MHA"
        )


def _convert_pil_image(image: Image.Image) -> Scan:
    # Loading a TIFF applies and removes its orientation tag, so the tag is read afterwards.
    image.load()
    orientation = _get_orientation(image)
    # Converting a mode deeper than 8 bits would clip it to white.
    if image.mode not in ("L", "RGB") and not image.mode.startswith(("I", "F")):
        image = (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
    return Scan(_apply_orientation(np.asarray(image), orientation))


def _read_deep_png(file: IO[bytes], image: Image.Image) -> Scan:
    import imagecodecs

    _validate_pil_image(image)
    orientation = _get_orientation(image)
    file.seek(0)
    values = imagecodecs.png_decode(file.read())
    values = values[..., :3] if values.shape[2] >= 3 else values[..., 0]
    return Scan(_apply_orientation(values, orientation))


def _read_tiff(file: IO[bytes]) -> Scan:
    from wardround_client.readers import tiff

    try:
        image: Image.Image | None = _open_image(file)
    except ValueError:
        image = None
    if image and tiff.is_8_bit_single_page(image):
        return decode_pil_image(image)
    file.seek(0)
    with tiff.open_main_page(file) as (page, page_count):
        _validate_size(page.imagewidth * page.imagelength, page_count * page.imagedepth)
        values, is_inverted = tiff.decode_page(page)
        orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
    return Scan(_apply_orientation(values, orientation), is_inverted=is_inverted)


def _get_orientation(image: Image.Image) -> int:
    orientation: int = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation


def _apply_orientation(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Apply the Orientation tag (274) that TIFF 6.0 and EXIF share."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values
