"""Validated records with array fields, serialized as JSON inside a safetensors container."""

from typing import Annotated, Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationInfo,
)
from safetensors import SafetensorError

_JSON_KEY = "json"


def _validate_array(value: object, info: ValidationInfo) -> NDArray[Any]:
    if isinstance(value, str) and info.context:
        value = info.context.get(value)
    if not isinstance(value, np.ndarray):
        raise ValueError(f"expected an array, got {type(value).__name__}")
    if value.dtype.kind == "f" and not np.isfinite(value).all():
        raise ValueError("expected a finite array, got one with NaN or infinity")
    return value


def _serialize_array(value: NDArray[Any], info: SerializationInfo[Any]) -> str:
    name = str(len(info.context))
    info.context[name] = np.ascontiguousarray(value)
    return name


def _validate_blob(value: object, info: ValidationInfo) -> bytes:
    return value if isinstance(value, bytes) else _validate_array(value, info).tobytes()


def _serialize_blob(value: bytes, info: SerializationInfo[Any]) -> str:
    return _serialize_array(np.frombuffer(value, np.uint8), info)


Array = Annotated[NDArray[Any], PlainValidator(_validate_array), PlainSerializer(_serialize_array)]
Blob = Annotated[bytes, PlainValidator(_validate_blob), PlainSerializer(_serialize_blob)]


AnyCase = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)
"""Strips and lowercases a keyword typed by a user."""


class Record(BaseModel):
    """An immutable model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    def encode(self) -> bytes:
        """Serialize the record. Equal records give equal bytes."""
        arrays: dict[str, NDArray[Any]] = {}
        text = self.model_dump_json(context=arrays)
        return safetensors.numpy.save({**arrays, _JSON_KEY: np.frombuffer(text.encode(), np.uint8)})

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """Deserialize the output of `encode`.

        Raises:
            ValueError: `content` is not a valid record of this type.
        """
        try:
            arrays = safetensors.numpy.load(content)
            text = arrays.pop(_JSON_KEY).tobytes()
        except (SafetensorError, KeyError) as error:
            raise ValueError("not a record: expected safetensors with a 'json' tensor") from error
        return cls.model_validate_json(text, context=arrays)
