"""The pixel transformations of DICOM PS3.3: padding, Modality LUT, VOI LUT and palette colour.

Inversion is the last step of that pipeline, so `Scan.render` applies it after its own window.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut, apply_windowing

from wardround_client.readers import dicom, dicom_codecs

# By Dataset.original_encoding: (is implicit VR, is little endian).
_NATIVE_SYNTAXES: dict[object, uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_DECODER_OPTIONS = {
    "rows": "Rows",
    "columns": "Columns",
    "samples_per_pixel": "SamplesPerPixel",
    "planar_configuration": "PlanarConfiguration",
    "photometric_interpretation": "PhotometricInterpretation",
    "bits_allocated": "BitsAllocated",
    "bits_stored": "BitsStored",
    "pixel_representation": "PixelRepresentation",
}
_FLOAT_PREFIXES = {"f4": "Float", "f8": "DoubleFloat"}


def get_modality(dataset: Dataset) -> str:
    """Return the Modality tag, or else what the SOP class or a VOI LUT implies."""
    if modality := dicom.get_text(dataset, "Modality"):
        return modality
    class_words = uid.UID(dicom.get_sop_class(dataset)).name.split()
    has_voi = "WindowCenter" in dataset or "VOILUTSequence" in dataset
    return next((name for name in ("CT", "MR") if name in class_words), "OT" if has_voi else "")


def has_padding_value(dataset: Dataset) -> bool:
    keywords = (f"{prefix}PixelPaddingValue" for prefix in ("", *_FLOAT_PREFIXES.values()))
    return any(dicom.get_numbers(dataset, keyword) for keyword in keywords)


def is_inverted(dataset: Dataset) -> bool:
    """MONOCHROME1 and the INVERSE shape that must accompany it specify the same one inversion."""
    interpretation = dicom.get_text(dataset, "PhotometricInterpretation")
    shape = dicom.get_text(dataset, "PresentationLUTShape")
    return interpretation == "MONOCHROME1" or (interpretation, shape) == ("MONOCHROME2", "INVERSE")


def iter_frames(dataset: Dataset) -> Iterator[NDArray[Any]]:
    """Yield each frame's grey or RGB values in stored order. NaN marks padding."""
    frames = _decode_stored_values(dataset)
    interpretation = dicom.get_text(dataset, "PhotometricInterpretation")
    if interpretation == "PALETTE COLOR":
        yield from _apply_palette(frames, dataset)
    elif frames.ndim == 4:
        yield from frames
    else:
        for index, frame in enumerate(frames):
            yield _transform_grey_frame(frame, dataset, index)


def _decode_stored_values(dataset: Dataset) -> NDArray[Any]:
    """Return (frames, rows, columns), with RGB channels last if any."""
    syntax = uid.UID(
        dicom.get_text(dataset.file_meta, "TransferSyntaxUID")
        or _NATIVE_SYNTAXES[dataset.original_encoding]
    )
    options = {name: dicom.get_value(dataset, tag) for name, tag in _DECODER_OPTIONS.items()}
    options = {name: value for name, value in options.items() if value is not None}
    if (sample_count := options.setdefault("samples_per_pixel", 1)) not in (1, 3):
        raise ValueError(f"SamplesPerPixel is {sample_count}, expected 1 or 3")
    keyword = dicom.find_pixel_keyword(dataset)
    if keyword is None:
        raise ValueError("it has no PixelData, so it may be truncated; copy it again")
    element = dataset[keyword]
    # Older devices store samples in the high bits, and pydicom would mask those off.
    shift = (dicom.get_value(dataset, "HighBit") or 0) + 1 - options.get("bits_stored", math.inf)
    is_shifted = shift > 0 and options["bits_stored"] + shift <= options["bits_allocated"]
    if is_shifted := is_shifted and not syntax.is_compressed:
        options["bits_stored"] += shift
    frame_count = dicom.get_frame_count(dataset)
    options.update(number_of_frames=frame_count, pixel_keyword=keyword, pixel_vr=element.VR)
    # Given a Dataset, pydicom would convert every attribute, which costs more than decoding.
    values, _ = get_decoder(syntax).as_array(
        element.value,
        decoding_plugin=dicom_codecs.PLUGIN_NAME if dicom_codecs.is_available(syntax) else "",
        **options,
    )
    frame_shape = (options["rows"], options["columns"], 3)[: 2 if sample_count == 1 else 3]
    return (values >> shift if is_shifted else values).reshape(-1, *frame_shape)[:frame_count]


def _apply_palette(frames: NDArray[Any], dataset: Dataset) -> NDArray[np.uint8]:
    # Looking up each index once avoids pydicom's temporary arrays for a long cine loop.
    lowest = int(frames.min())
    indices = np.arange(lowest, int(frames.max()) + 1).astype(frames.dtype)
    palette = apply_color_lut(indices, dataset)[:, :3]
    # Some devices store 8-bit entries under a 16-bit descriptor.
    palette = palette >> 8 if palette.max() > 255 else palette
    colours: NDArray[np.uint8] = palette.astype(np.uint8)[frames - frames.dtype.type(lowest)]
    return colours


def _transform_grey_frame(stored: NDArray[Any], dataset: Dataset, index: int) -> NDArray[Any]:
    values = _apply_modality_lut(stored, dataset, index)
    # A stored window would make CT differ between sites, and MR differ from its NIfTI conversion.
    if get_modality(dataset) not in dicom.CROSS_SECTIONAL_MODALITIES:
        levels = _apply_voi_lut(values, dataset, index)
        if levels is not None:
            values = levels.round().astype(np.uint8) if stored.dtype == np.uint8 else levels
    if values is stored and stored.dtype == np.uint8 and dataset.BitsStored < 8:
        values = (stored * (255 / (2**dataset.BitsStored - 1))).round().astype(np.uint8)
    padding = _find_padding(stored, dataset)
    if padding is None or not padding.any():
        return values
    if values.dtype == np.uint8:
        return np.where(padding, np.uint8(255 * is_inverted(dataset)), values)
    return np.where(padding, np.float32(np.nan), values)


def _find_padding(stored: NDArray[Any], dataset: Dataset) -> NDArray[np.bool] | None:
    """Pixel Padding Value and its range limit refer to stored values (PS3.3 C.7.5.1.1.2)."""
    prefix = _FLOAT_PREFIXES.get(stored.dtype.str[1:], "")
    if (value := dicom.get_number(dataset, f"{prefix}PixelPaddingValue")) is None:
        return None
    bounds = [value, *dicom.get_numbers(dataset, f"{prefix}PixelPaddingRangeLimit")]
    if stored.dtype.kind == "i":
        bounds = [_to_signed(bound) for bound in bounds]
    return (stored >= min(bounds)) & (stored <= max(bounds))


def _to_signed(value: float) -> float:
    """Reinterpret a 16-bit attribute that was written as US although it is signed."""
    return value - 2**16 if value >= 2**15 else value


def _apply_modality_lut(stored: NDArray[Any], dataset: Dataset, index: int) -> NDArray[Any]:
    group = dicom.get_frame_group(dataset, index, "PixelValueTransformationSequence")
    if tables := dicom.get_value(group, "ModalityLUTSequence"):
        return _apply_lookup_table(stored, tables[0], dataset)
    slope = dicom.get_number(group, "RescaleSlope") or 1
    intercept = dicom.get_number(group, "RescaleIntercept") or 0
    if (slope, intercept) == (1, 0):
        return stored
    values = stored.astype(np.float32)
    values *= slope
    values += intercept
    return values


def _apply_voi_lut(values: NDArray[Any], dataset: Dataset, index: int) -> NDArray[Any] | None:
    """Return grey levels from 0 to 255, or None if the frame has no valid table or window."""
    group = dicom.get_frame_group(dataset, index, "FrameVOILUTSequence")
    tables = dicom.get_value(group, "VOILUTSequence")
    if tables and tables[0].get("LUTData"):
        levels = _apply_lookup_table(values, tables[0], dataset)
        # Some devices declare fewer bits than their entries have.
        levels *= 255 / max(2 ** tables[0].LUTDescriptor[2] - 1, float(levels.max()))
        return levels
    centre, width = dicom.get_number(group, "WindowCenter"), dicom.get_number(group, "WindowWidth")
    function = dicom.get_text(group, "VOILUTFunction").upper() or "LINEAR"
    if centre is None or width is None or width <= 0 or (function == "LINEAR" and width < 1):
        return None
    # pydicom takes the output range from these attributes.
    window = Dataset()
    window.PhotometricInterpretation, window.BitsStored = "MONOCHROME2", 8
    window.PixelRepresentation, window.VOILUTFunction = 0, function
    window.WindowCenter, window.WindowWidth = centre, width
    with np.errstate(over="ignore"):
        if values.dtype.kind == "u" and values.itemsize <= 2:
            # A table of all values is much faster than a pass in float64 over a radiograph.
            table = apply_windowing(np.arange(int(values.max()) + 1), window)
            return table.astype(np.float32).take(values)
        return apply_windowing(values, window).astype(np.float32)


def _apply_lookup_table(values: NDArray[Any], item: Dataset, dataset: Dataset) -> NDArray[Any]:
    """Apply a Modality or VOI LUT (PS3.3 C.11.1.1 and C.11.2.1.1).

    pydicom 3.0 fails on 12-bit modality tables and on packed 8-bit entries, and its index
    overflows in an 8-bit VOI table of over 256 entries.
    """
    entry_count, first_value, _ = item.LUTDescriptor
    entry_count = entry_count % 2**16 or 2**16
    if dicom.get_value(dataset, "PixelRepresentation") == 1:
        first_value = _to_signed(first_value)
    table = item.LUTData
    if isinstance(table, bytes):
        word_type = "<u2" if dataset.original_encoding[1] else ">u2"
        table = np.frombuffer(table, word_type if len(table) >= 2 * entry_count else np.uint8)
    table = np.array(table, np.float32, ndmin=1)[:entry_count]
    indices = (values.round() if values.dtype.kind == "f" else values).astype(np.int32)
    return table.take(indices - int(first_value), mode="clip")
