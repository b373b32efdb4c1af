"""Which sites belong to the federation, and with which public key."""

import secrets
import time
from collections.abc import Mapping
from typing import Literal

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from wardround_common.errors import ConfigError, suggest_name
from wardround_common.io.hashing import hash_bytes
from wardround_common.protocol.enrolment import (
    LEAVE_MESSAGE,
    EnrolmentRequest,
    EnrolmentStatus,
    compute_fingerprint,
)
from wardround_server.storage.ledger import Ledger
from wardround_server.storage.membership_store import MembershipStore, open_membership_store

_ABSENCE_REASONS = {
    None: "It has not been invited. Run: wardround coordinator invite",
    "invited": "It has not joined yet. It must run: wardround site join",
    "enrolled": "It is offline. It must run: wardround site start",
    "unconfirmed": "Its key was restored from a backup and is not confirmed. "
    "Run: wardround coordinator confirm",
    "revoked": "Its key is revoked. Invite it again, or run: wardround coordinator retire",
    "left": "It has left. Invite it again, or run: wardround coordinator retire",
    "retired": "It is retired.",
}


class Membership:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def list_statuses(self) -> dict[str, EnrolmentStatus]:
        with open_membership_store(self._ledger) as store:
            return store.list_statuses()

    def list_retired(self) -> frozenset[str]:
        statuses = self.list_statuses()
        return frozenset(site for site, status in statuses.items() if status == "retired")

    def list_public_keys(
        self, status: Literal["enrolled", "unconfirmed"] = "enrolled"
    ) -> dict[str, str]:
        """Return the PEM public key of each site that has `status`, by site name."""
        with open_membership_store(self._ledger) as store:
            return store.list_keys(status)

    def describe_absence(self, site: str) -> str:
        """Explain why a site may not be connected, and give the fix."""
        return _ABSENCE_REASONS[self.list_statuses().get(site)]

    def find_site(self, public_key: str) -> str | None:
        """Return the site that is enrolled with `public_key`, if any."""
        with open_membership_store(self._ledger) as store:
            row = store.find_key(public_key)
        return row.site if row and row.status == "enrolled" else None

    def invite(self, site: str, lifetime_s: float) -> str:
        """Return a single-use token, and invalidate the site's earlier tokens."""
        token = secrets.token_urlsafe(32)
        with open_membership_store(self._ledger, write=True) as store:
            for name, status in store.list_statuses().items():
                if name.casefold() == site.casefold() and (name != site or status == "retired"):
                    raise ConfigError(
                        f"The name {site!r} is taken by the {status} site {name}. Use another name."
                    )
            store.set_invitation(site, hash_bytes(token.encode()), time.time() + lifetime_s)
            store.add_event(f"Invited site {site}.")
        return token

    def handle_request(
        self, request: EnrolmentRequest
    ) -> EnrolmentStatus | Literal["unknown", "expired"]:
        """Return the key's status after the request. Raises ValueError unless it is P-384."""
        key = _load_public_key(request.public_key)
        is_leaving = request.action == "leave" and _verify_leave_signature(key, request.proof)
        is_joining = request.action == "join"
        # Under the write lock, only one of two requests with the same token succeeds.
        with open_membership_store(self._ledger, write=is_joining or is_leaving) as store:
            if (row := store.find_key(request.public_key)) is None:
                return _enrol_key(store, request) if is_joining else "unknown"
            if is_leaving and row.status in ("enrolled", "unconfirmed"):
                _end_membership(store, row.site, "left")
                return "left"
            return row.status

    def end_membership(self, site: str, status: Literal["revoked", "left", "retired"]) -> None:
        """Invalidate the site's key and invitation. A retired site stays retired."""
        with open_membership_store(self._ledger, write=True) as store:
            statuses = store.list_statuses()
            if site not in statuses:
                hint = suggest_name(site, statuses) if statuses else "No site has been invited."
                raise ConfigError(f"There is no site {site!r}. {hint}")
            if statuses[site] != "retired":
                _end_membership(store, site, status)

    def require_confirmation(self) -> None:
        """Refuse every key until it is confirmed, and invalidate every invitation.

        A restored ledger does not know which keys were revoked, or which invitations were used,
        after its backup.
        """
        with open_membership_store(self._ledger, write=True) as store:
            for site, status in store.list_statuses().items():
                store.delete_invitation(site)
                if status == "enrolled":
                    store.set_status(site, "unconfirmed")

    def approve_keys(self, public_keys: Mapping[str, str]) -> None:
        """Admit those of `public_keys`, given by site name, that are still unconfirmed."""
        with open_membership_store(self._ledger, write=True) as store:
            for site, public_key in store.list_keys("unconfirmed").items():
                if public_keys.get(site) == public_key:
                    store.set_status(site, "enrolled")
                    fingerprint = compute_fingerprint(public_key)
                    store.add_event(f"The operator confirmed the key {fingerprint} of site {site}.")


def _enrol_key(
    store: MembershipStore, request: EnrolmentRequest
) -> Literal["enrolled", "unknown", "expired"]:
    if (invitation := store.find_invitation(hash_bytes(request.proof.encode()))) is None:
        return "unknown"
    if time.time() > invitation.expiry_time:
        return "expired"
    site = invitation.site
    store.delete_invitation(site)
    store.set_status(site, "revoked")  # Revokes the key that this one replaces.
    store.set_status(site, "enrolled")
    store.add_key(site, request.public_key)
    fingerprint = compute_fingerprint(request.public_key)
    store.add_event(f"Site {site} enrolled, with the key {fingerprint}.")
    return "enrolled"


def _end_membership(store: MembershipStore, site: str, status: EnrolmentStatus) -> None:
    store.delete_invitation(site)
    store.set_status(site, status)
    store.add_event(f"Site {site} {'has' if status == 'left' else 'is'} {status}.")


def _load_public_key(pem: str) -> ec.EllipticCurvePublicKey:
    try:
        key = load_pem_public_key(pem.encode())
    except UnsupportedAlgorithm as error:
        raise ValueError("public_key has an unsupported algorithm") from error
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp384r1":
        raise ValueError("public_key is not a P-384 key")
    return key


def _verify_leave_signature(key: ec.EllipticCurvePublicKey, signature_hex: str) -> bool:
    try:
        key.verify(bytes.fromhex(signature_hex), LEAVE_MESSAGE, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature:
        return False
    return True
