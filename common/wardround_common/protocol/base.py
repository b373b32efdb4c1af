"""Base classes of the requests that a coordinator sends and the replies that a site returns."""

from typing import ClassVar, Literal

from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.protocol.inventory import Cohort
from wardround_common.records import Record

Split = Literal["train", "val", "test"]


class BaseRequest(Record):
    """A request holds class names, hashes and numbers: never code, a path or an address."""

    def get_epsilon(self) -> float | None:
        """Return the plan's epsilon if the reply must be differentially private."""
        return None

    def list_encoders(self) -> list[EncoderRef]:
        """Return the encoders whose weights the site needs before it can start."""
        return []

    def list_inputs(self) -> list[tuple[Cohort, Split]]:
        """Return the images that the reply is computed from."""
        return []


class Reply(Record):
    disclosure: ClassVar[str]
    """What the reply tells the coordinator. docs/security.md must quote it."""


class EmptyReply(Reply):
    disclosure = "That the job finished"
