"""The request for coarse class counts, with which a study is planned."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from wardround_common.names import ClassNames
from wardround_common.protocol.base import BaseRequest, Reply
from wardround_common.records import Record


class CountRequest(BaseRequest):
    kind: Literal["count"] = "count"
    nonce: str
    """Makes each request a new job."""
    classes: ClassNames


class PatientCounts(Record):
    """An image without a patient id counts as one patient."""

    train: NonNegativeInt
    test: NonNegativeInt


class CountReply(Reply):
    disclosure = (
        "For each class that the operator names: the training and the test patients, rounded down "
        "to a multiple of the site's larger floor, so that a few look the same as none"
    )

    step: PositiveInt
    """Each count is rounded down to a multiple of it."""
    classes: tuple[PatientCounts, ...]
    """In the request's order."""
