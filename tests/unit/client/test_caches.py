"""A site's caches detect corrupt entries and rebuild them."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from support.lessons import CancellingReporter, make_second_task
from support.samples import make_image, render_case, write_classes
from wardround_client import verified_files
from wardround_client.data import image_cache
from wardround_client.data.class_split import ClassSplit
from wardround_client.data.feature_cache import FeatureCache
from wardround_client.data.image_cache import ImageCache
from wardround_client.data.weight_cache import WeightCache
from wardround_client.errors import SiteError
from wardround_client.learning.training import train_student
from wardround_client.progress import JobCancelledError, ProgressReporter
from wardround_client.readers.scan import Scan
from wardround_common.models.encoder_spec import EncoderRef, EncoderSpec
from wardround_common.plan_options import Options
from wardround_server.workflow.backbones import create_initial_encoder

SPEC = EncoderSpec(backbone="x", image_size=32, mean=(0, 0, 0), std=(1, 1, 1), widths=(1,))


def invert_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


CORRUPTIONS = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "zeroed after header": lambda content: content[:128].ljust(len(content), b"\0"),
    "bit flipped in header": lambda content: invert_bit(content, 10),
    "bit flipped in data": lambda content: invert_bit(content, len(content) // 2),
}


@pytest.fixture(params=CORRUPTIONS.values(), ids=CORRUPTIONS)
def corrupt_file(request):
    def apply_corruption(path):
        content = request.param(path.read_bytes())
        # On a coarse clock, a write this soon after the last could leave the timestamps equal.
        path.with_name("replacement").write_bytes(content)
        path.with_name("replacement").replace(path)

    return apply_corruption


@pytest.fixture
def split(tmp_path, read):
    return ClassSplit(tuple(read(write_classes(tmp_path / "data", "a", {"": 5}))))


@pytest.fixture
def cache(tmp_path):
    return ImageCache(tmp_path / "images")


@pytest.fixture
def rendered_scans(monkeypatch):
    scans, render = [], Scan.render
    monkeypatch.setattr(
        Scan, "render", lambda scan, *args: scans.append(scan) or render(scan, *args)
    )
    return scans


@pytest.fixture(scope="module")
def encoder():
    return create_initial_encoder(Options(pretrained=False), "test_resnet", 32)


@pytest.mark.parametrize("suffix", ["npy", "json"])
def test_image_cache_corrupt_file_is_rebuilt(tmp_path, cache, split, corrupt_file, suffix):
    expected = np.array(cache.get(split, SPEC).pixels)
    corrupt_file(*tmp_path.glob(f"images/*.{suffix}"))
    assert np.array_equal(cache.get(split, SPEC).pixels, expected)


def test_image_cache_new_split_does_not_reuse_corrupt_pixels(tmp_path, cache, split, corrupt_file):
    expected = np.array(cache.get(split, SPEC).pixels)
    corrupt_file(*tmp_path.glob("images/*.npy"))
    assert np.array_equal(cache.get(ClassSplit(split.cases[1:]), SPEC).pixels, expected[1:])


def test_image_cache_copied_directory_is_used_without_decoding(
    tmp_path, cache, split, rendered_scans
):
    cache.get(split, SPEC)
    ImageCache(shutil.copytree(tmp_path / "images", tmp_path / "copy")).get(split, SPEC)
    assert len(rendered_scans) == len(split)


def test_image_cache_new_listing_decodes_only_changed_image(
    tmp_path, cache, split, read, rendered_scans
):
    cache.get(split, SPEC)
    Image.fromarray(make_image("changed")).save(tmp_path / "data" / "a" / "1.png")
    (tmp_path / "data" / "a" / "2.png").unlink()
    cases = tuple(read(tmp_path / "data"))
    expected = np.concatenate([render_case(Path(case.path)) for case in cases])
    rendered_scans.clear()
    assert np.array_equal(cache.get(ClassSplit(cases), SPEC).pixels, expected)
    assert len(rendered_scans) == 1


def test_image_cache_new_reader_version_decodes_again(cache, split, rendered_scans, monkeypatch):
    cache.get(split, SPEC)
    monkeypatch.setattr(image_cache, "READER_VERSION", "next")
    cache.get(split, SPEC)
    assert len(rendered_scans) == 2 * len(split)


def test_hash_pixels_returns_sha256_of_each_decoded_case(cache, split):
    expected = [
        hashlib.sha256(render_case(Path(case.path)).tobytes()).hexdigest() for case in split.cases
    ]
    assert cache.hash_pixels(split, SPEC) == expected
    assert cache.hash_pixels(ClassSplit(split.cases[::-1]), SPEC) == expected[::-1]
    assert cache.hash_pixels(ClassSplit(()), SPEC) == []


def test_image_cache_file_overwritten_after_listing_is_not_cached(tmp_path, cache, split):
    path = tmp_path / "data" / "a" / "3.png"
    expected = np.concatenate([render_case(Path(case.path)) for case in split.cases])
    original = path.read_bytes()
    Image.fromarray(make_image("changed")).save(path)
    with pytest.raises(SiteError, match=r"3\.png") as error:
        cache.get(split, SPEC)
    assert "3.png" not in error.value.failure.model_dump_json()
    path.write_bytes(original)
    assert np.array_equal(cache.get(split, SPEC).pixels, expected)


def test_image_cache_npz_overwritten_after_listing_is_not_cached(tmp_path, cache, read):
    path, pixels = tmp_path / "data.npz", np.stack([make_image("a", n) for n in range(3)])
    np.savez(path, train_images=pixels, train_labels=[0, 0, 0])
    split = ClassSplit(tuple(read(path)))
    np.savez(path, train_images=pixels[::-1], train_labels=[0, 0, 0])
    with pytest.raises(SiteError, match="changed"):
        cache.get(split, SPEC)
    np.savez(path, train_images=pixels, train_labels=[0, 0, 0])
    assert np.array_equal(cache.get(split, SPEC).pixels, pixels)


def test_feature_cache_corrupt_file_is_rebuilt(tmp_path, cache, split, encoder, corrupt_file):
    weights = WeightCache(tmp_path / "weights")
    ref = EncoderRef(spec=encoder.spec, weights=weights.add(encoder.dump()))
    features = FeatureCache(tmp_path / "features", weights, cache, torch.device("cpu"))
    expected = np.array(features.get(ref, [split], ProgressReporter()))
    corrupt_file(*tmp_path.glob("features/*/*.npy"))
    assert np.array_equal(features.get(ref, [split], ProgressReporter()), expected)


def test_verify_entry_unchanged_file_is_verified_once(tmp_path):
    path, calls = tmp_path / "entry", []
    for content in (b"first", b"second"):
        path.write_bytes(content)
        for _ in range(3):
            assert verified_files.verify_entry([path], lambda: not calls.append(path.read_bytes()))
    assert calls == [b"first", b"second"]


def test_has_valid_checksum_file_from_another_process_passes(tmp_path):
    content = np.random.default_rng(0).bytes(2**21 + 5)
    with verified_files.write_with_checksum(tmp_path / "entry") as temporary_path:
        temporary_path.write_bytes(content)
    copy = shutil.copy(tmp_path / "entry", tmp_path / "copy")
    assert verified_files.has_valid_checksum(copy)
    assert verified_files.read_without_checksum(copy) == content


@pytest.mark.usefixtures("every_epoch_saved")
def test_train_student_truncated_checkpoint_restarts_with_same_result(tmp_path):
    def run_training(checkpoint, reporter):
        learner, data, request, _ = make_second_task("finetune", batch_size=18)
        return train_student(learner, data, request, checkpoint, reporter), learner.student.dump()

    expected = run_training(tmp_path / "uninterrupted" / "job", ProgressReporter())
    checkpoint = tmp_path / "interrupted" / "job"
    with pytest.raises(JobCancelledError):
        run_training(checkpoint, CancellingReporter())
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    assert run_training(checkpoint, ProgressReporter()) == expected
