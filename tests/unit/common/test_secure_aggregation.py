"""Masks, sealed secrets, rotations and fixed-point encoding."""

import numpy as np
import pytest
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec

from wardround_common import membership_audit
from wardround_common.protocol.aggregation import ArraySpec, decode_fixed_point, encode_fixed_point
from wardround_common.secure_aggregation import Keyring, generate_rotation, has_valid_signature

LAYOUT = {"counts": ArraySpec((3,)), "values": ArraySpec((4, 5), 40)}


def make_keyrings(count):
    return [Keyring(ec.derive_private_key(seed + 1, ec.SECP384R1())) for seed in range(count)]


def mask_random_arrays(site_count):
    rng, keyrings = np.random.default_rng(site_count), make_keyrings(site_count)
    participants = [keyring.identity for keyring in keyrings]
    arrays = [
        {"counts": rng.integers(9, size=3), "values": rng.normal(size=(4, 5))} for _ in keyrings
    ]
    masked = [
        keyring.mask_values(encode_fixed_point(site_arrays, LAYOUT), participants, b"round")
        for keyring, site_arrays in zip(keyrings, arrays, strict=True)
    ]
    return arrays, np.stack(masked)


@pytest.mark.parametrize("site_count", [1, 2, 50])
def test_masks_cancel_in_sum_over_all_sites(site_count):
    arrays, masked = mask_random_arrays(site_count)
    sums = decode_fixed_point(masked.sum(axis=0), LAYOUT)
    assert (sums["counts"] == sum(item["counts"] for item in arrays)).all()
    assert sums["values"] == pytest.approx(sum(item["values"] for item in arrays), abs=1e-10)


@pytest.mark.parametrize("site_count", [2, 50])
def test_masks_remain_in_sum_without_one_site(site_count):
    with pytest.raises(ValueError, match="do not cancel"):
        decode_fixed_point(mask_random_arrays(site_count)[1][1:].sum(axis=0), LAYOUT)


def test_mask_repeats_for_same_context_only():
    (first, second), (restarted, _) = make_keyrings(2), make_keyrings(2)
    participants, zeros = [first.identity, second.identity], np.zeros(8, np.uint64)
    mask = first.mask_values(zeros, participants, b"1")
    assert (restarted.mask_values(zeros, participants, b"1") == mask).all()
    assert (first.mask_values(zeros, participants, b"2") != mask).all()


def test_group_secret_opens_for_its_recipient_and_context_only():
    leader, member, outsider = make_keyrings(3)
    own, sealed = leader.encrypt_group_secret([leader.identity, member.identity], b"1")
    secret = member.decrypt_group_secret(sealed, leader.identity, b"1")
    assert leader.decrypt_group_secret(own, leader.identity, b"1") == secret
    for keyring, context in ((outsider, b"1"), (member, b"2")):
        with pytest.raises(InvalidTag):
            keyring.decrypt_group_secret(sealed, leader.identity, context)


def test_signature_binds_exchange_key_to_enrolment_key():
    first, second = (keyring.identity for keyring in make_keyrings(2))
    assert has_valid_signature(first)
    assert not has_valid_signature(first.model_copy(update={"exchange_key": second.exchange_key}))


def test_rotations_are_orthogonal_and_have_moments_of_haar_measure():
    rotations = np.stack([generate_rotation(seed.to_bytes(32), 6) for seed in range(4000)])
    assert rotations[0] @ rotations[0].T == pytest.approx(np.eye(6), abs=1e-12)
    for power, expected, tolerance in [(1, 0, 0.03), (2, 1 / 6, 0.012), (4, 1 / 16, 0.008)]:
        assert (rotations**power).mean(axis=0) == pytest.approx(expected, abs=tolerance)
    assert np.mean(np.trace(rotations, axis1=1, axis2=2) ** 2) == pytest.approx(1, abs=0.1)
    assert np.linalg.det(rotations).mean() == pytest.approx(0, abs=0.06)


@pytest.mark.parametrize("value", [2.0**21, np.nan])
def test_encoding_refuses_value_out_of_range(value):
    with pytest.raises(OverflowError, match="values"):
        encode_fixed_point({"counts": np.zeros(3), "values": np.full((4, 5), value)}, LAYOUT)


@pytest.mark.parametrize(
    ("shift", "spread", "expected"), [(0, 1, 0.5), (2, 1, 0.84), (0, 20, 0.97)]
)
def test_membership_audit_matches_known_auc(shift, spread, expected):
    rng = np.random.default_rng(0)
    members = rng.normal(size=(5000, 2)) + np.array([shift, 0])
    histograms = membership_audit.compute_histograms(
        members, spread * rng.normal(size=(5000, 2)), 0
    )
    auc = membership_audit.compute_membership_auc(np.stack([histograms, 0 * histograms]))
    assert auc == pytest.approx(expected, abs=0.02)
