"""Resolve a plan's `backbone` into an architecture, a normalization and a weights file.

Only two files of a hub repository are read, config.json and model.safetensors, so no code from the
hub runs and nothing is unpickled.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, PositiveFloat, ValidationError, model_validator
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from wardround_common.errors import ConfigError, format_list, format_validation_error, suggest_name
from wardround_common.models.architecture import DEFAULT_ARGUMENTS, ArchitectureArguments
from wardround_common.plan_options import Options

WEIGHTS_FILE = "model.safetensors"
_CONFIG_FILE = "config.json"
_HUB_PREFIXES = ("hf-hub", "hf_hub")
# These describe the input size, the classifier or the regularization of pretraining.
_IGNORED_ARGUMENTS = frozenset(
    [
        "img_size",
        "dynamic_img_size",
        "dynamic_img_pad",
        "strict_img_size",
        "in_chans",
        "num_classes",
        "drop_rate",
        "drop_path_rate",
        "attn_drop_rate",
        "proj_drop_rate",
        "pos_drop_rate",
        "patch_drop_rate",
        "weight_init",
    ]
)


@dataclass(frozen=True)
class BackboneSource:
    """What the coordinator needs to create a backbone."""

    architecture: str
    """A name in timm's registry."""
    repository: str | None = None
    """The hub repository of the weights, as OWNER/NAME or OWNER/NAME@REVISION."""
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    arguments: ArchitectureArguments = DEFAULT_ARGUMENTS
    channel_count: int = 3
    """The input channels of the weights. timm adapts 1 to RGB."""


class _InputConfig(BaseModel, allow_inf_nan=False):
    input_size: tuple[int, int, int] = (3, 224, 224)
    mean: tuple[float] | tuple[float, float, float]
    std: tuple[PositiveFloat] | tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class _HubConfig(BaseModel):
    """The keys of timm's config.json that define an encoder."""

    architecture: str
    model_args: dict[str, Any] | None = None
    pretrained_cfg: _InputConfig

    @model_validator(mode="before")
    @classmethod
    def _nest_flat_config(cls, keys: Any) -> Any:
        """timm before 0.8 wrote the keys of `pretrained_cfg` at the top level."""
        return {"pretrained_cfg": keys, **keys} if isinstance(keys, dict) else keys


def is_hub_name(name: str) -> bool:
    return name.partition(":")[0] in _HUB_PREFIXES


def resolve_backbone(options: Options, name: str) -> BackboneSource:
    """Resolve a timm name or `hf-hub:OWNER/NAME`. Raises ConfigError if it is not usable."""
    if not is_hub_name(name):
        _check_timm_name(name)
        if (config := timm.get_pretrained_cfg(name)) is None:
            return BackboneSource(name)
        return BackboneSource(name, config.hf_hub_id, config.mean, config.std)
    repository = name.partition(":")[2]
    if options.weights and (path := options.weights.with_name(_CONFIG_FILE)).is_file():
        return _read_config(path, repository)
    return _read_config(_download_file(repository, _CONFIG_FILE), repository)


def download_weights(source: BackboneSource) -> Path:
    if not source.repository:
        raise ConfigError(
            f"timm publishes no weights for {source.architecture}. "
            "Pass --weights FILE or --random-weights."
        )
    return _download_file(source.repository, WEIGHTS_FILE)


def _check_timm_name(name: str) -> None:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        hint = suggest_name(architecture, timm.list_models())
        if "/" in name:
            hint = "Name a hub repository as hf-hub:OWNER/NAME, and a local file with --weights."
        raise ConfigError(f"timm has no backbone {name!r}. {hint}")
    if tag and name not in (tagged := timm.list_models(f"{architecture}.*", include_tags=True)):
        raise ConfigError(f"timm has no weights {name!r}. {suggest_name(name, tagged)}")


def _read_config(path: Path, repository: str) -> BackboneSource:
    subject = f"The {_CONFIG_FILE} of {repository}"
    try:
        config = _HubConfig.model_validate(json.loads(path.read_bytes()))
    except ValueError as error:
        raise ConfigError(
            f"{subject} is not a timm configuration: expected JSON with architecture, mean and "
            "std. Choose a repository whose library is timm."
        ) from error
    _check_timm_name(architecture := config.architecture.partition(".")[0])
    keys, inputs = config.model_args or {}, config.pretrained_cfg
    if (channel_count := keys.get("in_chans", inputs.input_size[0])) not in (1, 3):
        raise ConfigError(f"{subject} has {channel_count} input channels; expected 1 or 3.")
    keys = {name: value for name, value in keys.items() if name not in _IGNORED_ARGUMENTS}
    if unknown := sorted(keys.keys() - ArchitectureArguments.model_fields.keys()):
        raise ConfigError(
            f"{subject} has model_args that sites do not accept: {format_list(unknown)}. "
            "Choose another --backbone."
        )
    try:
        arguments = ArchitectureArguments.model_validate(keys)
    except ValidationError as error:
        problems = format_validation_error(error, ArchitectureArguments)
        raise ConfigError(f"{subject} has invalid model_args. {problems}") from error
    mean, std = (values * (3 // len(values)) for values in (inputs.mean, inputs.std))
    return BackboneSource(architecture, repository, mean, std, arguments, channel_count)


def _download_file(repository: str, filename: str) -> Path:
    """Return the file from the hub's local cache, after downloading it if it is not there."""
    name, _, revision = repository.partition("@")
    with suppress(OSError, ValueError):
        return Path(
            hf_hub_download(name, filename, revision=revision or None, local_files_only=True)
        )
    try:
        return Path(hf_hub_download(name, filename, revision=revision or None))
    except Exception as error:  # The hub client raises its own, its transport's and OS errors.
        files = f"https://huggingface.co/{name}/resolve/{revision or 'main'}/{WEIGHTS_FILE}"
        if filename != WEIGHTS_FILE:
            files += f" with its {filename}"
        raise ConfigError(
            f"Cannot download {filename} of {repository!r}. Check that the repository has that "
            "file, and set HF_TOKEN if it is gated or private. Without internet here, save "
            f"{files} and pass it with --weights FILE. Or start from --random-weights."
        ) from error
