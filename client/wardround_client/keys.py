"""A site's enrolment key. The private half is created at the site and never leaves it."""

from pathlib import Path

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from wardround_common.errors import StorageError
from wardround_common.io.atomic_write import write_private_file

_PEM = serialization.Encoding.PEM


def ensure_key(path: Path) -> None:
    """Create a key at `path`, unless there is one."""
    if path.exists():
        return
    key, key_format = ec.generate_private_key(ec.SECP384R1()), serialization.PrivateFormat.OpenSSH
    write_private_file(path, key.private_bytes(_PEM, key_format, serialization.NoEncryption()))


def read_public_key(path: Path) -> str:
    """Return the PEM text by which Flower identifies a node."""
    key_format = serialization.PublicFormat.SubjectPublicKeyInfo
    return read_private_key(path).public_key().public_bytes(_PEM, key_format).decode()


def sign_message(path: Path, message: bytes) -> str:
    return read_private_key(path).sign(message, ec.ECDSA(hashes.SHA256())).hex()


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except ValueError:
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise StorageError(
            f"{path} is corrupt: expected an elliptic-curve key in OpenSSH format. "
            "Restore it, or join again with a new invitation."
        )
    return key
