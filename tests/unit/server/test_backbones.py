"""Hub repositories, local weights files and patch sizes."""

import json

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import wardround
from support.lessons import make_second_task
from support.samples import make_image, run_simulation
from wardround_common.errors import ConfigError
from wardround_common.models.encoder_spec import EncoderSpec
from wardround_common.models.model_file import ModelFile
from wardround_common.plan_options import Options
from wardround_server.workflow.backbones import create_initial_encoder, round_image_size

HUB_NAME = "hf-hub:Clinic/Retina@V1"
ARGUMENTS = {"patch_size": 14, "depth": 3, "init_values": 0.5}
MEAN, STD = [0.7, 0.5, 0.6], [0.2, 0.3, 0.1]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Return a function that puts a repository into an offline hub cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    root, commit = tmp_path / "hub/models--Clinic--Retina", "a" * 40
    (directory := root / "snapshots" / commit).mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs/V1").write_text(commit)

    def write_repository(model=None, **keys):
        config = {"architecture": "test_vit", "pretrained_cfg": {"mean": MEAN, "std": STD}}
        (directory / "config.json").write_text(json.dumps(config | keys))
        if model:
            safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
        return directory

    return write_repository


def load_weights(weights, name, tmp_path):
    safetensors.torch.save_file(weights, path := tmp_path / "weights.safetensors")
    return create_initial_encoder(Options(weights=path), name, 32)


def test_simulate_hub_backbone_needs_no_hub_after_first_task(images, tmp_path, publish):
    published = timm.create_model("test_vit", img_size=42, num_classes=0, **ARGUMENTS).eval()
    directory = publish(published, model_args={**ARGUMENTS, "img_size": 42, "num_classes": 0})
    options = {"backbone": HUB_NAME, "pretrained": True, "method": "frozen", "image_size": 40}
    run_simulation(images, tmp_path / "run", tasks="a,b", **options)
    for path in directory.iterdir():
        path.unlink()
    run = run_simulation(images, tmp_path / "run", tasks="a,b/c", **options)
    assert (run.results.settings.backbone, run.results.settings.image_size) == (HUB_NAME, 42)
    model_file = ModelFile.read(run.model_path)
    assert (model_file.card.encoder.backbone, [*model_file.card.encoder.mean]) == ("test_vit", MEAN)
    weights = safetensors.torch.load(model_file.weights)
    assert weights["model.blocks.2.ls1.gamma"].equal(published.blocks[2].ls1.gamma)
    assert wardround.load_model(run.model_path).predict(make_image("c", 99))[0].label == "c"


def test_hub_backbone_with_weights_reads_adjacent_flat_config(tmp_path, publish):
    model = timm.create_model("test_resnet", num_classes=3)
    config = {"architecture": "test_resnet", "mean": MEAN, "std": STD}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert [*load_weights(model.state_dict(), "hf-hub:not/cached", tmp_path).spec.std] == STD


def test_hub_backbone_with_one_channel_gives_same_features_for_grey_image(publish):
    published = timm.create_model("test_resnet", in_chans=1).eval()
    inputs = {"input_size": [1, 32, 32], "mean": [0.5], "std": [0.25]}
    publish(published, architecture="test_resnet", pretrained_cfg=inputs)
    grey = torch.rand(1, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    actual = create_initial_encoder(Options(), HUB_NAME, 32)(grey.expand(-1, 3, -1, -1))[-1]
    assert torch.allclose(actual, published.forward_features((grey - 0.5) / 0.25), atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_args": {"checkpoint_path": "weights.pt"}}, "do not accept: checkpoint_path"),
        ({"model_args": {"depth": 10**6}}, "depth: Input should be less"),
        ({"model_args": {"act_layer": "unknown"}}, "cannot give feature maps|not a whole"),
        ({"model_args": {"in_chans": 4}}, "4 input channels"),
        ({"architecture": "hf-hub:other/repository"}, "timm has no backbone"),
        ({"architecture": None}, "not a timm configuration"),
        ({"model_args": {"depth": 2}}, "not a whole safetensors file.*blocks.2"),
    ],
)
def test_hub_backbone_with_invalid_config_is_rejected(publish, keys, message):
    publish(timm.create_model("test_vit"), **keys)
    with pytest.raises(ConfigError, match=message):
        create_initial_encoder(Options(), HUB_NAME, 32)


def test_hub_backbone_without_safetensors_is_rejected(publish):
    (publish() / "pytorch_model.bin").touch()
    with pytest.raises(ConfigError, match=r"Cannot download model\.safetensors"):
        create_initial_encoder(Options(), HUB_NAME, 32)


def test_encoder_spec_rejects_unlisted_backbone_argument():
    keys = {"backbone": "a", "image_size": 32, "mean": MEAN, "std": STD, "widths": [1]}
    assert "backbone_arguments" not in EncoderSpec(**keys).model_dump_json()
    with pytest.raises(ValueError, match="pretrained"):
        EncoderSpec(**keys, backbone_arguments={"pretrained": True})


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
@pytest.mark.parametrize("class_count", [0, 7])
def test_weights_file_with_any_class_count_is_loaded(tmp_path, name, class_count):
    model = timm.create_model(name, num_classes=class_count)
    weights = load_weights(model.state_dict(), name, tmp_path).backbone.parameters()
    assert np.isin(next(p for p in weights if p.dim() == 4).detach(), get_stem(model)).all()


def get_stem(model):
    return next(p for p in model.parameters() if p.dim() == 4).detach()


def test_weights_file_without_classifier_and_one_layer_is_rejected(tmp_path):
    weights = timm.create_model("test_resnet", num_classes=0).state_dict()
    del weights["bn1.weight"]
    with pytest.raises(ConfigError, match=r"Missing key.*bn1\.weight"):
        load_weights(weights, "test_resnet", tmp_path)


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("vit_small_patch14_dinov2", 96, 98),
        ("vit_small_patch14_dinov2", 32, 42),
        ("test_vit", 1024, 1024),
        ("test_convnext", 48, 48),
        ("test_resnet", 33, 33),
    ],
)
def test_round_image_size_gives_nearest_multiple_of_patch_size(name, size, expected):
    assert round_image_size(Options(), name, size) == expected


@pytest.mark.parametrize(
    ("backbone", "keys", "expected"),
    [
        ("test_convnext", {}, 1e-4),
        ("test_vit", {}, 3e-5),
        ("test_vit", {"teacher_is_random": True}, 1e-3),
        ("test_vit", {"learning_rate": 0.01}, 0.01),
    ],
)
def test_learning_rate_default_depends_on_architecture(backbone, keys, expected):
    learner, *_ = make_second_task("generative-kd", backbone, **{"learning_rate": None, **keys})
    assert learner.optimizers[0].defaults["lr"] == pytest.approx(expected)
