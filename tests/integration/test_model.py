"""Inference: out-of-distribution flags, heatmaps, evaluation and ONNX export."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import ExifTags, Image

import wardround
from support.samples import make_image, render_case, run_simulation, write_classes
from support.scans import make_volume, write_volume
from wardround.inference.overlay import render_overlay
from wardround_common.errors import DataError
from wardround_common.runtime import allocator


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    write_classes(root / "data", "abc", {"train": 40, "val": 60, "test": 40})
    return run_simulation(root / "data", root / "run", tasks="a,b/c", method="frozen")


@pytest.fixture(scope="module")
def model(run):
    return wardround.load_model(run.model_path)


def test_predict_out_of_distribution_images_are_flagged(run, model, tmp_path):
    for index in range(10):
        Image.fromarray(np.uint8(make_volume(index)[0] // 2)).save(tmp_path / f"{index}.png")
    assert all(prediction.unfamiliar for prediction in model.predict(tmp_path))
    assert model.evaluate(run.directory.parent / "data").unfamiliar <= 0.05


def test_predict_fast_is_close_and_keeps_torch_thread_count(run, monkeypatch):
    monkeypatch.setattr(
        "wardround.inference.prediction.select_fast_dtype", lambda _: torch.bfloat16
    )
    thread_count, data = torch.get_num_threads(), run.directory.parent / "data" / "test"
    exact, fast = (
        [row.confidence for row in wardround.load_model(run.model_path, fast=fast).predict(data)]
        for fast in (False, True)
    )
    assert fast != exact
    assert fast == pytest.approx(exact, abs=0.05)
    with ThreadPoolExecutor(1) as pool:
        assert (
            torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == thread_count
        )


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGB", "png"), ("L", "png"), ("RGBA", "png"), ("I;16", "png"), ("F", "tif")],
)
def test_predict_array_and_pil_image_match_file(model, tmp_path, mode, suffix):
    pixels = np.uint8(0.55 * make_image("a") + 0.45 * make_image("b"))[:, :24]
    image = Image.fromarray(pixels if "RGB" in mode else pixels[..., 0]).convert(mode)
    image.save(path := tmp_path / f"image.{suffix}")
    expected, *in_memory = (model.predict(value)[0] for value in (path, image, np.asarray(image)))
    assert [prediction.probabilities for prediction in in_memory] == [expected.probabilities] * 2


def test_predict_pil_image_applies_exif_orientation_without_modifying_it(model):
    pixels = make_image("a")[:, :24]
    image = Image.fromarray(np.rot90(pixels))
    image.getexif()[ExifTags.Base.Orientation] = 6
    assert model.predict(image) == model.predict(pixels)
    assert image.size == (32, 24)


def test_predict_mixed_inputs_keep_order_and_get_heatmaps(model, tmp_path):
    Image.fromarray(make_image("b")).save(path := tmp_path / "b.png")
    inputs = (make_image("a"), path, Image.fromarray(make_image("c")))
    predictions = model.predict(*inputs, heatmaps=tmp_path / "maps")
    expected = [("inputs[0]", "a"), (str(path), "b"), ("inputs[2]", "c")]
    assert [(prediction.path, prediction.label) for prediction in predictions] == expected
    assert len(list((tmp_path / "maps").iterdir())) == 3


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros((3, 32, 32)), "put channels last"),
        (np.zeros((2, 32, 32, 3)), r"shape \(2, 32, 32, 3\)"),
        (np.zeros(32), "expected real numbers"),
        (np.zeros((0, 32)), "expected real numbers"),
        (np.zeros((32, 32), complex), "got complex128"),
        (np.full((32, 32), np.nan), "NaN or infinite"),
        (np.broadcast_to(np.uint8(0), (10**5, 10**5)), "at most 80,000,000 pixels"),
        (Image.new("RGB", (0, 0)), "no pixels"),
        ([np.zeros((32, 32))], "got list"),
        (torch.zeros(32, 32), "got Tensor"),
    ],
)
def test_predict_invalid_in_memory_input_raises_data_error(model, value, message):
    with pytest.raises(DataError, match=rf"inputs\[1\]: .*{message}"):
        model.predict(make_image("a"), value)


def test_predict_volume_array_matches_npz(tmp_path):
    volumes = np.stack([make_volume(index, index % 2) for index in range(20)])
    np.savez(data := tmp_path / "set.npz", train_images=volumes, train_labels=np.arange(20) % 2)
    run = run_simulation(data, tmp_path / "run", tasks="0,1", method="frozen")
    model = wardround.load_model(run.model_path)
    from_arrays, from_file = model.predict(*volumes), model.predict(data)
    assert [row.probabilities for row in from_arrays] == [row.probabilities for row in from_file]


def test_predict_single_image_does_not_trim_heap(model, monkeypatch):
    trims = []
    monkeypatch.setattr(allocator, "release_freed_memory", lambda: trims.append(True))
    model.predict(make_image("a"))
    assert not trims
    model.predict(make_image("a"), make_image("b"))
    assert trims


def test_evaluate_test_split_reproduces_run_scores(run, command):
    exit_code, output = command("evaluate", run.model_path, run.directory.parent / "data", "--json")
    scores = json.loads(output[: output.rindex("}") + 1])
    assert (exit_code, scores["confusion_matrix"]) == (0, run.results.confusion_matrix)
    assert scores["auroc"] == pytest.approx(run.results.auroc, abs=1e-3)
    assert scores["calibration_error"] == pytest.approx(run.results.calibration_error, abs=1e-3)


def test_evaluate_unknown_label_requires_mapping(run, command, tmp_path):
    write_classes(tmp_path / "own", "ab", {"": 5}, seed=1)
    (tmp_path / "own" / "b").rename(tmp_path / "own" / "bee")
    assert "no class for the labels bee" in command("evaluate", run.model_path, "own")[1]
    exit_code, output = command("evaluate", run.model_path, "own", "--label", "bee=b")
    assert (exit_code, "Balanced accuracy" in output) == (0, True)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_predict_heatmap_peaks_at_finding(tmp_path, command, backbone):
    def make_scan(index, spot):
        pixels = np.random.default_rng(index).integers(60, 100, (96, 96), np.uint8)
        if spot:
            pixels[spot[0] : spot[0] + 16, spot[1] : spot[1] + 16] = 255
        return Image.fromarray(pixels)

    for index in range(80):
        label, spot = (
            ("spot", (16 * (index % 5), 16 * (index % 6))) if index < 40 else ("clear", None)
        )
        (tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
        make_scan(index, spot).save(tmp_path / "data" / label / f"{index}.png")
    options = {"method": "frozen", "backbone": backbone, "image_size": 96}
    model = run_simulation(tmp_path / "data", tmp_path / "run", sites=1, **options).model_path
    make_scan(99, (16, 64)).save(tmp_path / "new.png")
    write_volume(tmp_path / "new.mha", make_volume())
    predict = ["predict", model, "new.png", "new.mha", "--out", "out.csv", "--heatmaps"]
    assert command(*predict, "maps")[0] == 0
    assert "new.png,spot" in (tmp_path / "out.csv").read_text()
    overlay = np.asarray(Image.open(tmp_path / "maps" / "00001-new.png")).astype(int)[:, 224:]
    row, column = np.unravel_index((overlay[..., 0] - overlay[..., 2]).argmax(), (224, 224))
    assert (row * 96 / 224, column * 96 / 224) == pytest.approx((24, 72), abs=10)
    assert (tmp_path / "maps" / "00002-new.png").exists()
    assert "new or empty directory" in command(*predict, "data")[1]


def test_predict_heatmap_is_deterministic(model, tmp_path):
    for name in ("first", "second"):
        model.predict(make_image("a"), heatmaps=tmp_path / name)
    first, second = (path.read_bytes() for path in tmp_path.glob("*/*.png"))
    assert first == second


@pytest.mark.parametrize("has_slice_channels", [True, False])
def test_render_overlay_keeps_color_unless_channels_are_slices(has_slice_channels):
    slabs = np.full((2, 8, 8, 3), (200, 100, 0), np.uint8)
    overlay = render_overlay(slabs, np.zeros((2, 8, 8)), has_slice_channels=has_slice_channels)
    assert overlay.getpixel((0, 0)) == ((100, 100, 100) if has_slice_channels else (200, 100, 0))


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_export_onnx_matches_predict(images, tmp_path, command, backbone):
    model = run_simulation(images, tmp_path / "run", method="frozen", backbone=backbone).model_path
    assert command("export", model, "--out", "model.onnx")[0] == 0
    files = []
    for index, weight in enumerate(np.linspace(0, 1, 9)):
        files.append(tmp_path / f"{index}.png")
        Image.fromarray(np.uint8(weight * make_image("a") + (1 - weight) * make_image("b"))).save(
            files[-1]
        )
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    batch = np.float32(
        np.concatenate([render_case(file) for file in files]).transpose(0, 3, 1, 2) / 255
    )
    (probabilities,) = session.run(["probabilities"], {"images": batch})
    expected = [list(p.probabilities.values()) for p in wardround.load_model(model).predict(*files)]
    assert probabilities == pytest.approx(np.array(expected), abs=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["wardround"])["classes"] == list(
        "abcd"
    )
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
