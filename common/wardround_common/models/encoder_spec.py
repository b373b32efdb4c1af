"""An encoder's architecture and preprocessing. This module does not import torch."""

from pydantic import Field, PositiveFloat, PositiveInt

from wardround_common.io.hashing import Digest
from wardround_common.models.architecture import DEFAULT_ARGUMENTS, ArchitectureArguments
from wardround_common.plan_options import ImageSize
from wardround_common.preprocessing import Pooling, Preprocessing
from wardround_common.records import Record


class EncoderSpec(Record):
    """Everything that defines an encoder except its weights."""

    backbone: str = Field(pattern=r"^\w+(\.[\w.-]+)?$", max_length=200)
    """A timm model name. The pattern rejects timm's hub and local-directory prefixes."""
    backbone_arguments: ArchitectureArguments = Field(
        DEFAULT_ARGUMENTS, exclude_if=lambda arguments: arguments == DEFAULT_ARGUMENTS
    )
    """From the config.json of a hub repository."""
    image_size: ImageSize
    preprocessing: Preprocessing = Preprocessing()
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    """The channel count of each stage whose features the head uses."""

    @property
    def pooling(self) -> Pooling:
        return self.preprocessing.pooling or "mean"

    @property
    def embedding_width(self) -> int:
        return self.widths[-1]

    @property
    def feature_width(self) -> int:
        return 2 * sum(self.widths[:-1]) + self.embedding_width


class EncoderRef(Record):
    """An encoder specification and the SHA-256 digest of its weights."""

    spec: EncoderSpec
    weights: Digest
