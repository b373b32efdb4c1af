"""Cryptography for secure aggregation: pairwise masks, a group secret and a secret rotation.

Each pair of sites agrees on a secret by X25519 and expands it with ChaCha20 into a mask, which one
adds to its fixed-point values and the other subtracts. The masks cancel modulo 2**64 in the sum
over all participants and in no smaller sum (Bonawitz et al., 2017, without dropout recovery).

Every secret is derived from the site's private key and a context, so a repeated job returns the
same bytes, also after a restart. A context must therefore determine the values that it masks.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import scipy
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from wardround_common.arrays import Floats
from wardround_common.protocol.aggregation import SiteIdentity

_SIGNATURE_PREFIX = b"wardround exchange key:"
_SIGNATURE_ALGORITHM = ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
# Each key encrypts one message or one stream, so a constant nonce is safe.
_AEAD_NONCE, _STREAM_NONCE = bytes(12), bytes(16)
_LAPACK_BLOCK_SIZE = 64


class Keyring:
    """A site's secrets, derived from its enrolment key."""

    def __init__(self, enrolment_key: ec.EllipticCurvePrivateKey) -> None:
        self._root_secret = enrolment_key.private_numbers().private_value.to_bytes(48)
        self._exchange_key = x25519.X25519PrivateKey.from_private_bytes(
            derive_key(self._root_secret, b"exchange key")
        )
        exchange_key = self._exchange_key.public_key().public_bytes_raw()
        public_key = enrolment_key.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        signature = enrolment_key.sign(_SIGNATURE_PREFIX + exchange_key, _SIGNATURE_ALGORITHM)
        self.identity = SiteIdentity(
            public_key=public_key.decode(),
            exchange_key=exchange_key.hex(),
            signature=signature.hex(),
        )

    def mask_values(
        self, values: NDArray[np.uint64], participants: Sequence[SiteIdentity], context: bytes
    ) -> NDArray[np.uint64]:
        """Add one mask for each other participant. All must pass the same `context`."""
        masked = values.copy()
        for peer in participants:
            if peer.exchange_key != self.identity.exchange_key:
                mask = _generate_words(self._derive_pair_key(peer, b"mask:" + context), len(values))
                combine = np.add if self.identity.exchange_key < peer.exchange_key else np.subtract
                combine(masked, mask, out=masked)
        return masked

    def encrypt_group_secret(self, recipients: Iterable[SiteIdentity], context: bytes) -> list[str]:
        """Derive the group secret of `context`, and encrypt it for each recipient."""
        secret = derive_key(self._root_secret, b"group secret:" + context)
        ciphers = (self._create_cipher(self.identity, peer, context) for peer in recipients)
        return [cipher.encrypt(_AEAD_NONCE, secret, None).hex() for cipher in ciphers]

    def decrypt_group_secret(self, sealed: str, sender: SiteIdentity, context: bytes) -> bytes:
        """Decrypt a group secret. Raises InvalidTag unless `sender` sealed it for `context`."""
        cipher = self._create_cipher(sender, self.identity, context)
        return cipher.decrypt(_AEAD_NONCE, bytes.fromhex(sealed), None)

    def _create_cipher(
        self, sender: SiteIdentity, recipient: SiteIdentity, context: bytes
    ) -> ChaCha20Poly1305:
        peer = recipient if sender == self.identity else sender
        label = b"seal:" + sender.exchange_key.encode() + context
        return ChaCha20Poly1305(self._derive_pair_key(peer, label))

    def _derive_pair_key(self, peer: SiteIdentity, label: bytes) -> bytes:
        peer_key = x25519.X25519PublicKey.from_public_bytes(bytes.fromhex(peer.exchange_key))
        return derive_key(self._exchange_key.exchange(peer_key), label)


def has_valid_signature(identity: SiteIdentity) -> bool:
    """Whether the identity's enrolment key signed its exchange key."""
    try:
        public_key = serialization.load_pem_public_key(identity.public_key.encode())
        if not isinstance(public_key, ec.EllipticCurvePublicKey):
            return False
        message = _SIGNATURE_PREFIX + bytes.fromhex(identity.exchange_key)
        public_key.verify(bytes.fromhex(identity.signature), message, _SIGNATURE_ALGORITHM)
    except (InvalidSignature, UnsupportedAlgorithm, ValueError):
        return False
    return True


def derive_key(secret: bytes, label: bytes) -> bytes:
    """Derive an independent 256-bit key for each `label`."""
    return HKDF(hashes.SHA256(), 32, salt=None, info=label).derive(secret)


def generate_rotation(key: bytes, width: int) -> Floats:
    """Return a (width, width) orthogonal matrix, Haar-distributed for anyone without `key`.

    It is distributed as the Q of a Gaussian matrix. That is a product of Householder reflections
    of independent Gaussian vectors (Stewart, 1980), so no matrix has to be factorised.
    """
    uniform = ((_generate_words(key, width * (width + 1) // 2) >> 12) + 0.5) / 2**52
    vectors = np.zeros((width, width))
    vectors[~np.tri(width, k=-1, dtype=bool)] = scipy.special.ndtri(uniform)
    heads = vectors.diagonal().copy()
    # The diagonal of R, and reflections in the form that LAPACK's dgeqrf returns.
    diagonal = -np.copysign(np.linalg.norm(vectors, axis=1), heads)
    vectors /= (heads - diagonal)[:, None]
    rotation, _, _ = scipy.linalg.lapack.dorgqr(
        vectors.T, 1 - heads / diagonal, lwork=_LAPACK_BLOCK_SIZE * width, overwrite_a=True
    )
    # The signs make the factorisation unique (Mezzadri, 2007).
    signed: Floats = rotation * np.sign(diagonal)
    return signed


def _generate_words(key: bytes, count: int) -> NDArray[np.uint64]:
    stream = Cipher(algorithms.ChaCha20(key, _STREAM_NONCE), mode=None).encryptor()
    return np.frombuffer(stream.update(bytes(8 * count)), "<u8")
