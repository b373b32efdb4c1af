"""SHA-256 digests and derived seeds."""

import hashlib
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(*parts: object) -> int:
    """Derive a random seed that is the same in every process."""
    return int(hash_bytes(repr(parts).encode())[:15], 16)
