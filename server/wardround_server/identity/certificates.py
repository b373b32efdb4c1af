"""The federation's private certificate authority, and the coordinator's TLS certificate."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from wardround_common.errors import StorageError
from wardround_common.io.atomic_write import write_file, write_private_file

_AUTHORITY_VALIDITY_DAYS = 20 * 365
_SERVER_VALIDITY_DAYS = 397
_RENEWAL_WINDOW_DAYS = 30
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Certificates:
    directory: Path

    @property
    def authority_path(self) -> Path:
        return self.directory / "authority.crt"

    @property
    def certificate_path(self) -> Path:
        return self.directory / "server.crt"

    @property
    def key_path(self) -> Path:
        return self.directory / "server.key"

    @property
    def _authority_key_path(self) -> Path:
        return self.directory / "authority.key"

    @property
    def expiry_time(self) -> datetime:
        certificate = x509.load_pem_x509_certificate(self.certificate_path.read_bytes())
        return certificate.not_valid_after_utc

    def needs_renewal(self) -> bool:
        return (self.expiry_time - datetime.now(UTC)).days < _RENEWAL_WINDOW_DAYS

    def create_authority(self) -> None:
        key = _create_key(self._authority_key_path)
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        certificate = (
            _create_certificate_builder("wardround authority", key, key, _AUTHORITY_VALIDITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(key, hashes.SHA256())
        )
        write_file(self.authority_path, certificate.public_bytes(_PEM))

    def create_server_certificate(self, hosts: Sequence[str]) -> None:
        """Create a server key, and a certificate for the DNS names or IP addresses in `hosts`."""
        signer = serialization.load_pem_private_key(self._authority_key_path.read_bytes(), None)
        if not isinstance(signer, ec.EllipticCurvePrivateKey):
            raise StorageError(
                f"{self._authority_key_path} is not an elliptic-curve key. Restore a backup."
            )
        certificate = (
            _create_certificate_builder(
                "wardround coordinator", _create_key(self.key_path), signer, _SERVER_VALIDITY_DAYS
            )
            .add_extension(
                x509.SubjectAlternativeName(map(_make_subject_name, hosts)), critical=False
            )
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(signer, hashes.SHA256())
        )
        write_file(self.certificate_path, certificate.public_bytes(_PEM))


def _create_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    no_encryption = serialization.NoEncryption()
    write_private_file(
        path, key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, no_encryption)
    )
    return key


def _create_certificate_builder(
    subject: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    authority_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "wardround authority")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(authority_key_id, critical=False)
    )


def _make_subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
