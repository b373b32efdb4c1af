"""Site keys: fingerprints, and confirmation after a restore."""

import hashlib
import io

import pytest

from wardround_client import keys
from wardround_common.protocol.enrolment import (
    LEAVE_MESSAGE,
    EnrolmentRequest,
    compute_fingerprint,
)
from wardround_server.directory import CoordinatorDirectory
from wardround_server.identity.membership import Membership
from wardround_server.reporting.status import read_status


def join_with_new_key(membership, token, key_path):
    key_path.unlink(missing_ok=True)
    keys.ensure_key(key_path)
    request = EnrolmentRequest(
        action="join", public_key=keys.read_public_key(key_path), proof=token
    )
    return membership.handle_request(request)


@pytest.fixture
def original(tmp_path):
    directory = CoordinatorDirectory.create(tmp_path / "original", "localhost:1")
    membership = Membership(directory.ledger)
    for site in ("north", "south"):
        join_with_new_key(membership, membership.invite(site, 60), tmp_path / site)
    return directory


@pytest.fixture
def pending_token(original):
    return Membership(original.ledger).invite("east", 60)


@pytest.fixture
def restored(original, pending_token, tmp_path):
    original.write_backup(tmp_path / "backup.tar")
    directory = CoordinatorDirectory.restore(tmp_path / "backup.tar", tmp_path / "restored")
    return Membership(directory.ledger)


def test_compute_fingerprint_is_grouped_sha256_prefix():
    groups = compute_fingerprint("key").split(" ")
    assert [len(group) for group in groups] == [4] * 8
    assert hashlib.sha256(b"key").hexdigest().startswith("".join(groups))


def test_status_and_event_show_fingerprint_of_enrolled_key(original, tmp_path):
    fingerprint = compute_fingerprint(keys.read_public_key(tmp_path / "north"))
    assert read_status(original.root).sites["north"].fingerprint == fingerprint
    assert any(fingerprint in text for _, text in original.ledger.read_events())


def test_list_public_keys_omits_revoked_and_replaced_keys(original, tmp_path):
    membership, old_key = Membership(original.ledger), keys.read_public_key(tmp_path / "north")
    membership.end_membership("south", "revoked")
    join_with_new_key(membership, membership.invite("north", 60), tmp_path / "north")
    assert membership.list_public_keys() == {"north": keys.read_public_key(tmp_path / "north")}
    assert membership.find_site(old_key) is None


def test_restore_admits_no_key(restored, tmp_path):
    assert restored.find_site(keys.read_public_key(tmp_path / "north")) is None
    assert "coordinator confirm" in restored.describe_absence("north")


def test_restore_invalidates_pending_invitations(restored, pending_token, tmp_path):
    assert join_with_new_key(restored, pending_token, tmp_path / "east") == "unknown"


@pytest.mark.parametrize(
    ("response", "expected_sites"), [("y\n", ["north"]), ("n\n", []), ("", [])]
)
def test_confirm_admits_only_unrevoked_keys_after_yes(
    restored, command, monkeypatch, response, expected_sites
):
    command("coordinator", "revoke", "restored", "south")
    monkeypatch.setattr("sys.stdin", io.StringIO(response))
    command("coordinator", "confirm", "restored")
    assert list(restored.list_public_keys()) == expected_sites


def test_join_with_new_invitation_revokes_unconfirmed_key(restored, tmp_path):
    join_with_new_key(restored, restored.invite("north", 60), tmp_path / "north")
    assert list(restored.list_public_keys("unconfirmed")) == ["south"]


def test_leave_with_unconfirmed_key_is_recorded(restored, tmp_path):
    request = EnrolmentRequest(
        action="leave",
        public_key=keys.read_public_key(tmp_path / "north"),
        proof=keys.sign_message(tmp_path / "north", LEAVE_MESSAGE),
    )
    assert restored.handle_request(request) == "left"
    assert list(restored.list_public_keys("unconfirmed")) == ["south"]
