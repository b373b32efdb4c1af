"""Messages with which a site joins a federation, queries its status and leaves."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, AwareDatetime, Field

from wardround_common.io.hashing import hash_bytes
from wardround_common.names import SiteName
from wardround_common.records import Record

PATH = "/v1/enrolment"
MAX_BYTES = 4096
# A site signs this to leave. That invalidates its key, so the signature cannot be replayed.
LEAVE_MESSAGE = b"wardround: this site leaves the federation"

EnrolmentStatus = Literal["invited", "enrolled", "unconfirmed", "revoked", "left", "retired"]


def compute_fingerprint(public_key_pem: str) -> str:
    """Return the first 32 hex digits of the PEM text's SHA-256, in groups of four."""
    digest = hash_bytes(public_key_pem.encode())
    return " ".join(digest[offset : offset + 4] for offset in range(0, 32, 4))


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port. Raises ValueError unless `address` is HOST:PORT."""
    try:
        parts = urlsplit(f"//{address}")
        is_plain = parts.netloc == address and address.isascii() and not set(address) & set(" @")
        if is_plain and parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"{address!r} is not HOST:PORT, such as coordinator.example.org:9443")


def _check_address(address: str) -> str:
    split_address(address)
    return address


Address = Annotated[str, AfterValidator(_check_address)]


class Invitation(Record):
    format: int = 1
    site: SiteName
    address: Address
    expires: AwareDatetime
    token: str
    """Secret until used: whoever presents it first becomes this site."""
    authority: str
    """The only certificate authority that the site will trust."""


class EnrolmentRequest(Record):
    action: Literal["join", "ask", "leave"]
    public_key: str = Field(max_length=1000)
    proof: str = Field("", max_length=1000)
    """To join, the invitation's token. To leave, the signature of LEAVE_MESSAGE, in hex."""


class EnrolmentReply(Record):
    standing: EnrolmentStatus | Literal["unknown", "expired"]
    protocol: int
    time: float
