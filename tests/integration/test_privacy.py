"""What the coordinator can learn, and what sites refuse when it deviates from the protocol."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import wardround
from support.in_process_federation import NORTH, SOUTH, RunWaitingError
from support.samples import make_plan_keys, render_case, run_simulation, write_classes
from wardround_client import keys
from wardround_client.privacy.peers import PeerStore
from wardround_common.encoder import Encoder
from wardround_common.errors import WardroundError
from wardround_common.models.model_file import ModelFile
from wardround_common.protocol.aggregation import MaskedReply
from wardround_common.protocol.base import Reply
from wardround_common.protocol.commands import (
    Command,
    JobState,
    StartJob,
    pack_message,
    unpack_message,
)
from wardround_common.protocol.enrolment import compute_fingerprint
from wardround_common.protocol.statistics import RotatedMomentsReply
from wardround_common.secure_aggregation import Keyring

FROZEN = {"method": "frozen"}


def list_reply_types(base=Reply):
    subclasses = base.__subclasses__()
    return [*subclasses, *(item for subclass in subclasses for item in list_reply_types(subclass))]


def patch_request(payload, kind, change):
    """Return `payload`, with `change(request)` applied if it starts a job of `kind`."""
    command = unpack_message(Command, payload)
    if not (isinstance(command.action, StartJob) and command.action.request.kind == kind):
        return payload
    request = command.action.request
    action = command.action.model_copy(
        update={"request": request.model_copy(update=change(request))}
    )
    return pack_message(command.model_copy(update={"action": action, "wait_s": 10}))


@pytest.mark.parametrize(
    "reply_type", sorted(set(list_reply_types()) - {MaskedReply}, key=str), ids=str
)
def test_security_page_quotes_disclosure_of_every_reply_type(reply_type):
    page = (Path(__file__).parents[2] / "docs" / "security.md").read_text()
    assert "disclosure" in vars(reply_type)
    assert f"| `{reply_type.__name__}` | {reply_type.disclosure} |" in page


def test_head_takes_four_round_trips_and_each_sites_moments_look_uniform(hospitals, intercept):
    kinds, replies = {}, []

    def forward_message(payload, deliver):
        action, response = unpack_message(Command, payload).action, deliver(payload)
        state = unpack_message(JobState, response)
        if isinstance(action, StartJob) and hasattr(action.request, "round"):
            kinds.setdefault(action.request.round.task, set()).add(action.request.kind)
        if state.state == "done" and len(state.content) > 100_000 and action.kind != "fetch":
            replies.append(RotatedMomentsReply.decode(state.content).masked)
        return response

    hospitals.run(NORTH, **FROZEN)
    intercept(forward_message)
    hospitals.run(NORTH, SOUTH, **FROZEN)
    head_kinds = {"coarse-moments", "rotated-moments", "head", "validate"}
    assert kinds == {2: head_kinds | {"score", "variance"}}
    assert len(replies) == 2
    for masked in replies:
        assert np.unpackbits(masked.view(np.uint8)).reshape(-1, 64).mean(axis=0) == pytest.approx(
            np.full(64, 0.5), abs=0.03
        )
    assert np.abs((replies[0] + replies[1]).view(np.int64)).max() < 2**58


def test_model_file_has_no_exact_class_mean_and_report_shows_audit(images, tmp_path):
    run = run_simulation(images, tmp_path, tasks="a,b/c", **FROZEN)
    model = ModelFile.read(run.model_path)
    encoder = Encoder.load(model.card.encoder, model.weights, torch.device("cpu"))
    pixels = np.concatenate([render_case(path) for path in (images / "train" / "a").iterdir()])
    errors = model.reference.means[0] - encoder.compute_features(pixels).mean(axis=0)
    assert np.sqrt(np.mean((errors / model.reference.scale) ** 2)) > 0.25
    auc = json.loads(run.results_path.read_text())["privacy"]["membership_auc"]
    assert 0.3 < auc < 0.9
    assert f"Membership AUC<dd>{auc:.3f}" in run.report_path.read_text()


def test_class_with_one_test_patient_is_suppressed_and_totals_are_exact(tmp_path):
    data = write_classes(tmp_path / "data", "abc", {"train": 16, "val": 6, "test": 8})
    for path in sorted((data / "test" / "b").iterdir())[1:]:
        path.unlink()
    run = run_simulation(
        data, tmp_path / "run", plan=make_plan_keys(("n", "ab"), ("s", "c")), **FROZEN
    )
    results = run.results
    for scores in (results.per_class["b"], results.per_site["n"].per_class["b"]):
        assert (scores.test_images, scores.sensitivity, scores.suppressed) == (1, None, True)
    # Two patients of class a hide b's result from a subtraction.
    assert [sum(row) for row in results.confusion_matrix] == [6, 0, 8]
    assert results.suppressed_images == 3
    assert results.accuracy == wardround.load_model(run.model_path).evaluate(data).accuracy
    assert "too few patients" in run.report_path.read_text()


@pytest.mark.parametrize("change", ["new", "changed"])
def test_unapproved_key_makes_run_wait_until_operator_approves(hospitals, command, caplog, change):
    hospitals.run(NORTH, *[SOUTH] * (change == "changed"), **FROZEN)
    north, south = hospitals.sites.values()
    hospitals.approves_peers = False
    south.key.unlink()
    keys.ensure_key(south.key)
    fingerprint = compute_fingerprint(keys.read_public_key(south.key))
    with pytest.raises(RunWaitingError, match=f"north.*south .{fingerprint}.*site approve"):
        hospitals.run(NORTH, SOUTH, ("south", "d"), **FROZEN)
    assert "wardround site approve" in caplog.text
    assert PeerStore(north).read_pending() == {"south": fingerprint}
    assert fingerprint in command("site", "approve", north.root)[1]
    assert hospitals.run(NORTH, SOUTH, ("south", "d"), **FROZEN).tasks_done == 3


def replace_exchange_key(request):
    attacker = Keyring(keys.ec.generate_private_key(keys.ec.SECP384R1())).identity
    participants = dict(request.participants)
    participants["south"] = participants["south"].model_copy(
        update={"exchange_key": attacker.exchange_key}
    )
    return {"participants": participants}


def drop_class_from_scope(request):
    return {"scope": request.scope.model_copy(update={"training": request.scope.training[:1]})}


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("prepare", replace_exchange_key, "invalid signature|lack its own key"),
        ("coarse-moments", drop_class_from_scope, "scope differs"),
        ("coarse-moments", lambda _: {"counts": np.full(101, 30)}, "max_classes"),
        ("coarse-moments", lambda _: {"width": 1}, "invalid field or array shape"),
        ("rotated-moments", lambda r: {"sealed_secrets": ("00" * 48,)}, "not sealed by north"),
        (
            "head",
            lambda r: {"rotated_weights": np.eye(r.width)[None]},
            "invalid field or array shape",
        ),
    ],
)
def test_altered_request_is_refused_and_audited(hospitals, intercept, kind, change, message):
    intercept(lambda payload, deliver: deliver(patch_request(payload, kind, change)))
    with pytest.raises(WardroundError, match=message) as raised:
        hospitals.run(NORTH, SOUTH, **FROZEN)
    audit = hospitals.sites[raised.value.site].audit.read_text().splitlines()
    assert raised.value.failure.message in [json.loads(line)["error"] for line in audit]


def test_requests_beyond_quota_are_refused_and_audited(hospitals, intercept):
    states = []

    def forward_message(payload, deliver):
        for factor in range(2, 9):
            probe = patch_request(
                payload, "head", lambda r, f=factor: {"rotated_weights": r.rotated_weights * f}
            )
            if probe != payload:
                states.append(unpack_message(JobState, deliver(probe)).state)
        return deliver(payload)

    intercept(forward_message)
    with pytest.raises(WardroundError, match="max_requests_per_task"):
        hospitals.run(NORTH, **FROZEN)
    assert states == ["done"] * 5 + ["failed"] * 2
    assert "max_requests_per_task" in hospitals.sites["north"].audit.read_text()


@pytest.mark.parametrize("kind", ["rotated-moments", "head", "validate", "score", "shelve"])
def test_restart_before_each_round_repeats_no_request_and_gives_same_model(
    hospitals, intercept, tmp_path_factory, kind
):
    baseline = type(hospitals)(tmp_path_factory.mktemp("baseline"))
    baseline.run(NORTH, SOUTH, refresh=False, **FROZEN)
    for site in hospitals.sites:
        hospitals.configure(site, max_requests_per_task=1)

    def forward_message(payload, deliver):
        request = getattr(unpack_message(Command, payload).action, "request", None)
        if request and request.kind == kind and hospitals.ledger.count_tasks():
            raise WardroundError("stopped")
        return deliver(payload)

    intercept(forward_message)
    with pytest.raises(WardroundError, match="stopped"):
        hospitals.run(NORTH, SOUTH, refresh=False, **FROZEN)
    intercept(lambda payload, deliver: deliver(payload))
    hospitals.run(NORTH, SOUTH, refresh=False, **FROZEN)
    assert hospitals.sites["north"].model.read_bytes() == baseline.sites["north"].model.read_bytes()
