"""Initial weights. The coordinator fetches them and sends them on, so sites need no internet."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from safetensors import SafetensorError
from torch import Tensor

from wardround_common.encoder import Encoder
from wardround_common.errors import ConfigError
from wardround_common.models.backbone import (
    compute_stage_maps,
    create_backbone,
    create_model,
    get_patch_size,
)
from wardround_common.models.encoder_spec import EncoderSpec
from wardround_common.plan_options import DEFAULT_BACKBONE, LIGHT_BACKBONE, Options
from wardround_server.workflow.backbone_source import (
    WEIGHTS_FILE,
    BackboneSource,
    download_weights,
    is_hub_name,
    resolve_backbone,
)

_MIN_SIZE_PX, _MAX_SIZE_PX = 32, 1024
_MAX_DETAIL_LENGTH = 300
_LOADING_ERRORS = (OSError, SafetensorError, KeyError, RuntimeError)


def check_backbone(name: str) -> None:
    """Raise ConfigError unless `name` is a hub name, or timm knows its architecture and tag."""
    if not is_hub_name(name):
        resolve_backbone(Options(), name)


def select_default_backbone(options: Options) -> str:
    """The light backbone trains better from random weights, and keeps a run on phantoms short."""
    if options.weights:
        with suppress(ConfigError):
            _read_checkpoint(options.weights, BackboneSource(LIGHT_BACKBONE), image_size=64)
            return LIGHT_BACKBONE
        return DEFAULT_BACKBONE
    return LIGHT_BACKBONE if options.synthetic or not options.pretrained else DEFAULT_BACKBONE


def round_image_size(
    options: Options, name: str, image_size: int, resumed_spec: EncoderSpec | None = None
) -> int:
    """Round to a multiple of the backbone's patch size, since it ignores partial patches."""
    if resumed_spec:
        source = BackboneSource(resumed_spec.backbone, arguments=resumed_spec.backbone_arguments)
    else:
        source = resolve_backbone(options, name)
    with _report_model_errors(name, image_size), torch.device("meta"):
        model = timm.create_model(source.architecture, **source.arguments.model_dump())
    sizes = range(0, _MAX_SIZE_PX + 1, get_patch_size(model))
    return min(
        (size for size in reversed(sizes) if size >= _MIN_SIZE_PX),
        key=lambda size: abs(size - image_size),
    )


def create_initial_encoder(options: Options, name: str, image_size: int) -> Encoder:
    source = resolve_backbone(options, name)
    path = options.weights or (download_weights(source) if options.pretrained else None)
    with _report_model_errors(name, image_size), torch.random.fork_rng(devices=[]), torch.no_grad():
        checkpoint = _read_checkpoint(path, source, image_size) if path else {}
        torch.manual_seed(options.seed)
        backbone = create_backbone(source.architecture, source.arguments, image_size, **checkpoint)
        maps = compute_stage_maps(backbone.eval(), torch.zeros(1, 3, image_size, image_size))
    spec = EncoderSpec.model_validate(
        {
            "backbone": source.architecture,
            "backbone_arguments": source.arguments,
            "image_size": image_size,
            "widths": [stage.shape[1] for stage in maps],
            "mean": source.mean,
            "std": source.std,
        }
    )
    return Encoder(spec, backbone)


@contextmanager
def _report_model_errors(name: str, image_size: int) -> Iterator[None]:
    try:
        yield
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{name} cannot give feature maps at {image_size} px ({error}). "
            "Choose another --image-size or --backbone."
        ) from error


def _read_checkpoint(path: Path, source: BackboneSource, image_size: int) -> dict[str, Any]:
    """Return the `create_backbone` options that load the safetensors file at `path`.

    Raises:
        ConfigError: A tensor outside the classifier is missing, unexpected or of another shape.
    """
    errors: list[Exception] = []
    try:
        weights = safetensors.torch.load_file(path)
        for class_count in _list_class_counts(weights, source.architecture):
            overlay = {
                "state_dict": dict(weights),  # timm deletes entries.
                "num_classes": class_count,
                "label_offset": 0,
                "input_size": (source.channel_count, image_size, image_size),
            }
            options = {"pretrained": True, "pretrained_cfg_overlay": overlay, "in_chans": 3}
            try:
                # The full model loads strictly, where a feature extractor skips missing tensors.
                create_model(source.architecture, source.arguments, image_size, **options)
            except _LOADING_ERRORS as error:
                errors.append(error)
            else:
                overlay["state_dict"] = weights
                return options
    except _LOADING_ERRORS as error:
        errors.append(error)
    detail = " ".join(str(errors[0]).split())[:_MAX_DETAIL_LENGTH]
    raise ConfigError(
        f"{path} is not a whole safetensors file of {source.architecture} ({detail}). Give a "
        f"{WEIGHTS_FILE} in timm's format, or set --backbone to the file's architecture."
    )


def _list_class_counts(weights: dict[str, Tensor], architecture: str) -> list[int]:
    """List the class counts that the file may have: 0 stands for no classifier."""
    config = timm.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()
    name = config.classifier[0] if isinstance(config.classifier, tuple) else config.classifier
    if (classifier := weights.get(f"{name}.weight")) is not None:
        return [len(classifier)]
    # timm renames the tensors of some other formats while it loads them.
    return list(dict.fromkeys([0, config.num_classes]))
