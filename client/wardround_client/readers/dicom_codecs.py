"""A pydicom decoder plug-in for the transfer syntaxes that Pillow lacks, through imagecodecs."""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import get_decoder

PLUGIN_NAME = "imagecodecs"
_JPEG_SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS_SYNTAXES = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_JPEG_2000_SYNTAXES = (
    *(uid.JPEG2000Lossless, uid.JPEG2000),
    *(uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
)
TRANSFER_SYNTAXES = (*_JPEG_SYNTAXES, *_JPEG_LS_SYNTAXES, *_JPEG_2000_SYNTAXES)


def is_available(transfer_syntax: str) -> bool:
    """Required by pydicom's plug-in interface."""
    return transfer_syntax in TRANSFER_SYNTAXES


def decode_frame(content: bytes, runner: Any) -> bytes:
    """Return one frame's interleaved samples, in the colour space that `runner` then reports."""
    if runner.transfer_syntax in _JPEG_2000_SYNTAXES:
        values = imagecodecs.jpeg2k_decode(content, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in _JPEG_LS_SYNTAXES:
        values = imagecodecs.jpegls_decode(content)
    else:
        # Equal input and output colour spaces leave the conversion to pydicom.
        colour_space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg_decode(
            content, colorspace=colour_space, outcolorspace=colour_space
        )
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
    # The codestream's precision may be lower than Bits Allocated.
    return values.astype(runner.pixel_dtype, copy=False).tobytes()


for _transfer_syntax in TRANSFER_SYNTAXES:
    get_decoder(_transfer_syntax).add_plugin(PLUGIN_NAME, (__name__, decode_frame.__name__))
