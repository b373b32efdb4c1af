"""Messages of an aggregation round, in which the coordinator learns only a sum over sites."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints

from wardround_common.arrays import Floats
from wardround_common.io.hashing import Digest, hash_bytes
from wardround_common.names import SiteName
from wardround_common.plan_options import MAX_TASKS
from wardround_common.protocol.base import BaseRequest, Reply
from wardround_common.protocol.inventory import ClassRef, Cohort
from wardround_common.records import Array, Record

Hex = Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{2})+$", max_length=400)]


class SiteIdentity(Record):
    public_key: str = Field(max_length=1000)
    """The enrolment key, as PEM."""
    exchange_key: Digest
    """The X25519 public key."""
    signature: Hex
    """Of `exchange_key`, by the enrolment key."""


Participants = Annotated[dict[SiteName, SiteIdentity], Field(min_length=1, max_length=MAX_TASKS)]


class StoredClass(Record):
    """A class whose statistics the site stored at the end of an earlier task."""

    class_ref: ClassRef
    label: Digest
    """The weights of that task's encoder."""


class TestGroup(Record):
    """Classes of a site whose test accuracy is reported together, and how each is disclosed.

    A class in neither list enters the masked sums, but has no confusion row of its own.
    """

    classes: tuple[NonNegativeInt, ...] = Field(min_length=1)
    published: tuple[NonNegativeInt, ...] = ()
    """The classes whose confusion rows the site returns unmasked."""
    residual: tuple[NonNegativeInt, ...] = ()
    """The classes that count only toward the group's number of correct predictions."""
    donor: NonNegativeInt | None = None
    """The class whose patients fill the residual up to the evaluation floor."""
    is_pooled: bool = True
    """Whether the group enters the masked sums."""
    tasks: tuple[NonNegativeInt, ...] = ()
    """The positions of the tasks whose accuracy the group is part of."""


class Scope(Record):
    """The part of a request that differs between sites."""

    training: Cohort = ()
    """The classes whose training images are read."""
    stored: tuple[StoredClass, ...] = ()
    evaluation: Cohort = ()
    """The classes whose validation or test images are read."""
    groups: tuple[TestGroup, ...] = ()


class Round(Record):
    task: PositiveInt
    participants: Participants
    """The first is the leader."""
    scope_digests: dict[SiteName, Digest]
    """Binds each site's scope to the masks, so that no mask can cover two different values."""

    @property
    def leader(self) -> str:
        return next(iter(self.participants))


class ArraySpec(NamedTuple):
    """The shape of a summed array, and its fixed-point format in 64 bits."""

    shape: tuple[int, ...]
    fraction_bits: int = 0


Layout = Mapping[str, ArraySpec]
CHECK_WORD_COUNT = 1
"""Zeros that follow the values. Their sum is zero only if the masks cancel."""


class AggregationRequest(BaseRequest):
    """Every field but `scope` is the same at all participants."""

    round: Round
    scope: Scope = Scope()

    @property
    @abstractmethod
    def class_count(self) -> int: ...

    @abstractmethod
    def get_layout(self) -> Layout:
        """Return the arrays that are summed, by name."""

    def hash_shared_fields(self) -> bytes:
        return hash_bytes(self.model_copy(update={"scope": Scope()}).encode()).encode()


class MaskedReply(Reply):
    masked: Array = np.zeros(0, np.uint64)
    """The arrays of the request's layout, in fixed point and masked. The release filter sets it."""


def count_words(layout: Layout) -> int:
    return sum(math.prod(spec.shape) for spec in layout.values()) + CHECK_WORD_COUNT


def encode_fixed_point(arrays: Mapping[str, ArrayLike], layout: Layout) -> NDArray[np.uint64]:
    """Concatenate `arrays` in two's complement. Raises OverflowError if a sum might not fit."""
    parts = []
    for name, spec in layout.items():
        scaled = np.asarray(arrays[name], np.float64).reshape(spec.shape) * 2.0**spec.fraction_bits
        if not (np.abs(scaled) < 2**60).all():
            raise OverflowError(f"{name} must be finite and below 2**{60 - spec.fraction_bits}")
        parts.append(scaled.round().astype(np.int64).ravel())
    return np.concatenate([*parts, np.zeros(CHECK_WORD_COUNT, np.int64)]).view(np.uint64)


def decode_fixed_point(words: NDArray[np.uint64], layout: Layout) -> dict[str, Floats]:
    """Invert `encode_fixed_point` on a sum. Raises ValueError if masks remain in it."""
    if words[-CHECK_WORD_COUNT:].any():
        raise ValueError("the masks do not cancel")
    arrays: dict[str, Floats] = {}
    start = 0
    for name, spec in layout.items():
        end = start + math.prod(spec.shape)
        values = words[start:end].view(np.int64).reshape(spec.shape)
        arrays[name], start = values / 2.0**spec.fraction_bits, end
    return arrays
