"""PNG, JPEG, TIFF and BMP files."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from support.samples import make_image, render_case
from support.scans import decode_scan, write_volume
from wardround_client.readers.decoding import ImageDecodeError
from wardround_client.readers.intensity import select_window
from wardround_client.readers.raster import decode_pil_image
from wardround_common.preprocessing import Preprocessing

ORIENTATION_TAG = 274
RGB = make_image("a")[:20]
DEEP_GREY = 100 + 4 * make_image("a")[..., 0].astype(np.uint16)


def make_exif(orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    return exif


def write_png(path, values):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    return path


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_read_raster_any_8_bit_mode_gives_same_pixels(tmp_path, suffix, mode):
    grey = Image.fromarray(make_image("a", side=40)).convert("L").resize((40, 57))
    grey.convert(mode).save(tmp_path / f"x{suffix}")
    expected = grey.resize((32, 32), Image.Resampling.BICUBIC).convert("RGB")
    assert (render_case(tmp_path / f"x{suffix}")[0] == expected).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_raster_orientation_tag_matches_exif_transpose(tmp_path, orientation):
    Image.fromarray(RGB).save(tmp_path / "x.png", exif=make_exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "x.png")))
    assert np.array_equal(decode_scan(tmp_path / "x.png").values, expected)
    tags = [(ORIENTATION_TAG, "H", 1, orientation)]
    for dtype in (np.uint8, np.uint16):
        for channels in (0, slice(None)):
            for compression in (None, "lzw"):
                values = RGB[..., channels].astype(dtype)
                tifffile.imwrite(
                    tmp_path / "x.tif", values, extratags=tags, compression=compression
                )
                decoded = decode_scan(tmp_path / "x.tif").values
                assert np.array_equal(decoded, expected[..., channels])


def test_decode_pil_image_with_orientation_leaves_image_unchanged(tmp_path):
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "x.png", exif=make_exif(6))
    with Image.open(tmp_path / "x.png") as image:
        assert np.array_equal(decode_pil_image(image).values, RGB)
        assert np.array_equal(image, np.rot90(RGB))


def test_read_raster_16_bit_grey_spans_black_to_white(tmp_path):
    path = write_png(tmp_path / "x.png", np.array([[1000, 2000, 4000]] * 3, np.uint16))
    assert render_case(path, 3)[0, 0, :, 0].tolist() == [0, 85, 255]


@pytest.mark.parametrize("channel_count", [2, 3, 4])
def test_read_raster_16_bit_png_keeps_depth(tmp_path, channel_count):
    path = write_png(tmp_path / "x.png", np.stack([DEEP_GREY] * channel_count, axis=-1))
    assert (np.atleast_3d(decode_scan(path).values) == DEEP_GREY[..., None]).all()


@pytest.mark.parametrize("planar_configuration", ["contig", "separate"])
def test_read_raster_16_bit_rgb_tiff_keeps_depth(tmp_path, planar_configuration):
    values = 4 * RGB.astype(np.uint16)
    stored = values if planar_configuration == "contig" else np.moveaxis(values, 2, 0)
    path = tmp_path / "x.tif"
    tifffile.imwrite(path, stored, photometric="rgb", planarconfig=planar_configuration)
    assert np.array_equal(decode_scan(path).values, values)


@pytest.mark.parametrize("dtype", ["i1", "i2", ">i2", "i4", "f2", "f4", "f8"])
def test_read_raster_signed_or_float_tiff_keeps_values(tmp_path, dtype):
    values = (RGB[..., 0].astype(int) - 128).astype(dtype)
    tifffile.imwrite(tmp_path / "x.tif", values)
    assert np.array_equal(decode_scan(tmp_path / "x.tif").values, values)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_read_raster_white_is_zero_tiff_is_inverted(tmp_path, dtype):
    values = make_image("a")[..., 0].astype(dtype)
    tifffile.imwrite(tmp_path / "black.tif", values, photometric="minisblack")
    tifffile.imwrite(tmp_path / "white.tif", 255 - values, photometric="miniswhite")
    expected = render_case(tmp_path / "black.tif").astype(int)
    assert np.abs(render_case(tmp_path / "white.tif") - expected).max() <= 1


def test_read_raster_tiff_with_preview_returns_main_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif") as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(RGB)
    assert np.array_equal(decode_scan(tmp_path / "x.tif").values, RGB)


def test_render_16_bit_hot_pixel_keeps_contrast(tmp_path):
    hot = DEEP_GREY.copy()
    hot[5, 5] = 65535
    expected = render_case(write_png(tmp_path / "clean.png", DEEP_GREY)).astype(int)
    assert np.abs(render_case(write_png(tmp_path / "hot.png", hot)) - expected).mean() < 2


@pytest.mark.parametrize("dtype", ["i1", "i2", "u2", "i4", "f4"])
def test_select_window_equals_numpy_percentiles(dtype):
    sample = np.random.default_rng(0).integers(-30000, 30000, 1001).astype(dtype)
    expected = np.percentile(sample.astype(float), (0.55, 99.55))
    window = select_window(sample, None, Preprocessing(percentiles=(0.55, 99.55)))
    assert window == pytest.approx(expected)


def test_render_sparse_16_bit_image_keeps_intensities(tmp_path):
    values = np.zeros((32, 32), np.uint16)
    values[0, :2] = 1000, 5000
    assert render_case(write_png(tmp_path / "x.png", values))[0, 0, :3, 0].tolist() == [51, 255, 0]


def test_render_ct_offset_windows_png_like_ct(tmp_path):
    hounsfield = np.tile(np.repeat([-3024, -1000, 40, 90], 8), (32, 1))
    png = write_png(tmp_path / "x.png", (hounsfield + 32768).astype(np.uint16))
    reference = write_volume(tmp_path / "x.mha", hounsfield.astype(np.int16), (1, 1))
    assert (render_case(png, ct_offset=32768) == render_case(reference)).all()


def test_read_raster_oversized_image_raises(tmp_path):
    Image.new("1", (10_000, 9_000)).save(tmp_path / "x.png")
    with pytest.raises(ImageDecodeError, match="over 80,000,000 pixels"):
        decode_scan(tmp_path / "x.png")


def test_read_raster_tiff_stack_raises(tmp_path):
    frame = Image.new("L", (4, 4))
    frame.save(tmp_path / "x.tif", save_all=True, append_images=[frame])
    with pytest.raises(ImageDecodeError, match="several frames"):
        decode_scan(tmp_path / "x.tif")


def test_read_raster_nan_raises(tmp_path):
    tifffile.imwrite(tmp_path / "x.tif", np.full((8, 8), np.nan, np.float32))
    with pytest.raises(ImageDecodeError, match="NaN"):
        decode_scan(tmp_path / "x.tif")
