"""The DICOM pixel pipeline: codecs, rescale, lookup tables, inversion, padding and colour."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from support.samples import make_image, render_case
from support.scans import (
    decode_scan,
    make_plane_groups,
    make_volume,
    write_dicom,
    write_enhanced,
    write_series,
    write_volume,
)
from wardround_client.readers.decoding import ImageDecodeError

SAMPLE_DIRECTORY = Path(pydicom.__file__).parent / "data" / "test_files"
PLANE = make_volume(shape=(1, 32, 32))[0].astype(np.uint16)
RADIOGRAPH = {"SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "Modality": "DX"}
CT = {"SOPClassUID": uid.CTImageStorage, "Modality": "CT"}


def make_table(entries, first_value, bit_count):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), first_value, bit_count])
    item.add_new("LUTData", "OW", entries.tobytes())
    return [item]


def render_dicom(tmp_path, pixels, **tags):
    return render_case(write_dicom(tmp_path / "x.dcm", pixels, **tags)).astype(int)


@pytest.mark.parametrize("slope", [250, 0.0008])
def test_read_dicom_per_slice_slope_rescales_in_floating_point(tmp_path, slope):
    stored = make_volume().astype(np.uint16)
    slopes = [1, *[slope] * 7]
    write_series(tmp_path, stored, Modality="PT", per_slice=lambda i: {"RescaleSlope": slopes[i]})
    assert np.allclose(decode_scan(tmp_path).values, stored * np.reshape(slopes, (-1, 1, 1)))


def test_read_dicom_per_frame_rescale_applies_to_each_frame(tmp_path):
    def make_groups(index):
        rescale = {"RescaleSlope": index + 1, "RescaleIntercept": -index}
        return {**make_plane_groups([0, 0, 3 * index]), "PixelValueTransformationSequence": rescale}

    scan = decode_scan(write_enhanced(tmp_path / "x.dcm", make_volume(), make_groups))
    indices = np.arange(8)[:, None, None]
    assert np.array_equal(scan.values, make_volume() * (indices + 1) - indices)


def test_read_dicom_modality_lut_maps_and_clamps(tmp_path):
    table = make_table(np.array([7, 4000, 9], "<u2"), 10, 12)
    stored = np.array([[0, 10, 11], [12, 13, 500]], np.uint16)
    scan = decode_scan(write_dicom(tmp_path / "x.dcm", stored, ModalityLUTSequence=table, **CT))
    assert scan.values.tolist() == [[7, 7, 4000], [9, 9, 9]]


@pytest.mark.parametrize("kind", ["window", "rescaled window", "sigmoid", "table", "8-bit table"])
def test_read_dicom_radiograph_applies_voi_lut(tmp_path, kind):
    ramp = np.clip((np.arange(1024) - 300) / 200, 0, 1)
    if kind == "sigmoid":
        ramp = 1 / (1 + np.exp(-4 * (np.arange(1024) - 400) / 200))
    tags = {
        "window": {"WindowCenter": [400.5, 9], "WindowWidth": [201, 9]},
        "rescaled window": {"RescaleSlope": 2, "WindowCenter": 800.5, "WindowWidth": 401},
        "sigmoid": {"WindowCenter": 400, "WindowWidth": 200, "VOILUTFunction": "SIGMOID"},
        "table": {"VOILUTSequence": make_table((4095 * ramp).astype("<u2"), 0, 12)},
        "8-bit table": {"VOILUTSequence": make_table((255 * ramp).round().astype("u1"), 0, 8)},
    }[kind]
    expected = render_dicom(tmp_path, (4095 * ramp[PLANE]).astype(np.uint16), **RADIOGRAPH)
    assert np.abs(render_dicom(tmp_path, PLANE, **RADIOGRAPH, **tags) - expected).max() <= 1


@pytest.mark.parametrize(("modality", "width"), [("CT", 50), ("MR", 50), ("DX", 0)])
def test_read_dicom_cross_sectional_or_invalid_window_is_ignored(tmp_path, modality, width):
    path = write_dicom(
        tmp_path / "x", PLANE, Modality=modality, WindowCenter=400, WindowWidth=width
    )
    assert np.array_equal(decode_scan(path).values, PLANE)


@pytest.mark.parametrize(
    "tags",
    [
        {"PhotometricInterpretation": "MONOCHROME1"},
        {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
        {"PresentationLUTShape": "INVERSE"},
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_render_inverted_dicom_inverts_once_after_window(tmp_path, tags, dtype):
    stored, window = (PLANE // 3).astype(dtype), {"WindowCenter": 120, "WindowWidth": 60}
    expected = 255 - render_dicom(tmp_path, stored, **RADIOGRAPH, **window)
    actual = render_dicom(tmp_path, stored, **RADIOGRAPH, **window, **tags)
    assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize("interpretation", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("padding_value", [0, 60000])
def test_render_padding_is_black_and_excluded_from_window(tmp_path, interpretation, padding_value):
    stored = np.tile(PLANE[:16], (2, 1))
    tags = {**RADIOGRAPH, "PhotometricInterpretation": interpretation}
    expected = render_dicom(tmp_path, stored, **tags)
    stored[16:] = padding_value + np.arange(32) % 3
    padding = {"PixelPaddingValue": padding_value, "PixelPaddingRangeLimit": padding_value + 2}
    actual = render_dicom(tmp_path, stored, **tags, **padding)
    assert not actual[0, 16:].any()
    assert np.abs(actual - expected)[0, :16].max() <= 5


def test_read_dicom_high_bit_above_bits_stored_shifts_samples(tmp_path):
    path = write_dicom(tmp_path / "x.dcm", (PLANE * 5) << 4, BitsStored=12, HighBit=15)
    assert np.array_equal(decode_scan(path).values, PLANE * 5)


def test_render_ct_is_windowed_in_hounsfield_units_in_any_format(tmp_path):
    hounsfield = np.tile(np.repeat([-1000, -160, 40, 240], 8), (4, 32, 1)).astype(np.int16)
    stored = ((hounsfield + 1024) // 2).astype(np.uint16)
    write_series(tmp_path / "dicom", stored, RescaleSlope=2, RescaleIntercept=-1024, **CT)
    slabs = render_case(tmp_path / "dicom")
    assert slabs[6, 16, 4::8, 0].tolist() == pytest.approx([0, 0, 127.5, 255], abs=0.5)
    assert (render_case(write_volume(tmp_path / "x.nii", hounsfield)) == slabs).all()
    assert render_case(tmp_path / "x.nii", modality="mr")[6, 16, 12, 0] > 150


def test_render_mr_is_independent_of_gain(tmp_path):
    low, high = (
        render_case(write_volume(tmp_path / f"{gain}.mha", make_volume() * gain)) for gain in (1, 7)
    )
    assert np.abs(low.astype(int) - high).max() <= 1


def test_render_colour_cine_loop_keeps_each_frame(tmp_path):
    frames = np.array([make_image("a", index) for index in range(23)])
    tags = {"PhotometricInterpretation": "RGB", "Modality": "US", "FrameTime": 33}
    path = write_dicom(tmp_path / "x.dcm", frames, SliceThickness=1, **tags)
    assert np.array_equal(render_case(path), frames[::2])


def test_render_colour_volume_keeps_colour(tmp_path):
    slices = np.full((8, 24, 20, 3), (200, 10, 90), np.uint8)
    write_series(tmp_path, slices, PhotometricInterpretation="RGB")
    assert np.array_equal(render_case(tmp_path), np.full((12, 32, 32, 3), (200, 10, 90)))


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda values: imagecodecs.jpeg8_encode(values, lossless=True)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda values: imagecodecs.jpeg2k_encode(values, codecformat="j2k")),
    ],
)
@pytest.mark.parametrize("values", [PLANE, make_image("a")], ids=["grey", "rgb"])
def test_read_dicom_lossless_codec_returns_stored_values(tmp_path, syntax, encode, values):
    interpretation = "RGB" if values.ndim == 3 else "MONOCHROME2"
    path = write_dicom(tmp_path / "x.dcm", values, PhotometricInterpretation=interpretation)
    dataset = pydicom.dcmread(path)
    dataset.PixelData = pydicom.encaps.encapsulate([encode(values)])
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path)
    assert np.array_equal(decode_scan(path).values, values)


def test_read_dicom_signed_12_bit_jpeg_extends_sign(tmp_path):
    values = PLANE.astype(np.int16) - 400
    dataset = pydicom.dcmread(write_dicom(tmp_path / "x.dcm", values, BitsStored=12, HighBit=11))
    frame = imagecodecs.jpeg8_encode(
        values.view(np.uint16) & 0xFFF, lossless=True, bitspersample=12
    )
    dataset.PixelData = pydicom.encaps.encapsulate([frame])
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    dataset.save_as(tmp_path / "x.dcm")
    assert np.array_equal(decode_scan(tmp_path / "x.dcm").values, values)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("rtdose_expb.dcm", "rtdose.dcm"), ("SC_rgb_rle_16bit.dcm", "SC_rgb_rle.dcm")],
)
def test_render_deep_big_endian_or_rle_sample_matches_reference(name, reference):
    expected = render_case(SAMPLE_DIRECTORY / reference).astype(int)
    assert np.abs(render_case(SAMPLE_DIRECTORY / name) - expected).max() <= 1


def test_read_dicom_truncated_file_raises(tmp_path):
    path = write_dicom(tmp_path / "x.dcm", PLANE)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ImageDecodeError, match=r"x\.dcm: .*less than expected"):
        decode_scan(path)


def test_read_dicom_pydicom_samples_match_gdcm():
    compared_count = 0
    for pattern in (
        "CT_*",
        "MR_small*",
        "JPG*",
        "JPEG2000.dcm",
        "SC_rgb_[dgj]*",
        "examples_[or]*",
    ):
        for path in SAMPLE_DIRECTORY.glob(pattern):
            expected = sitk.GetArrayFromImage(sitk.ReadImage(path))[0]
            actual = decode_scan(path).values
            assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.99, path.name
            compared_count += 1
    assert compared_count > 25


def test_read_dicom_palette_matches_pydicom():
    dataset = pydicom.dcmread(SAMPLE_DIRECTORY / "examples_palette.dcm")
    expected = pydicom.pixels.apply_color_lut(dataset.pixel_array, dataset) >> 8
    assert np.array_equal(decode_scan(Path(dataset.filename)).values, expected)


def test_read_dicom_frame_voi_lut_applies_to_tomosynthesis(tmp_path):
    def make_groups(index):
        window = {"WindowCenter": 5000, "WindowWidth": 2} if index else {}
        return {**make_plane_groups([0, 0, 3 * index]), "FrameVOILUTSequence": window}

    scan = decode_scan(write_enhanced(tmp_path / "x", make_volume(), make_groups, Modality="MG"))
    assert scan.values.any(axis=(1, 2)).tolist() == [True, *[False] * 7]
