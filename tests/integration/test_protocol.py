"""The messages between coordinator and sites, observed and corrupted in transit."""

import random
import shutil
import signal
import threading

import numpy as np
import pytest
import safetensors.numpy

from support.samples import make_plan_keys, run_simulation
from wardround_common.errors import WardroundError
from wardround_common.models.encoder_spec import EncoderSpec
from wardround_common.models.model_file import ModelFile
from wardround_common.models.weight_vector import flatten_weights
from wardround_common.protocol.commands import Command, JobState, pack_message, unpack_message
from wardround_common.protocol.evaluation import ScoreReply
from wardround_common.protocol.messages import TrainReply
from wardround_common.protocol.statistics import HeadReply
from wardround_common.records import Record
from wardround_server.storage.ledger import Ledger
from wardround_server.transport.site_client import SiteUnreachableError

PLAN = make_plan_keys(("north", "ab"), ("south", "cd"))
MARKER = "PATIENT-4711"


def get_sent_weights(payload):
    return getattr(unpack_message(Command, payload).action, "weights", ())


def test_lost_and_repeated_messages_give_same_model(images, tmp_path, intercept):
    baseline = run_simulation(images, tmp_path / "baseline", plan=PLAN)
    rng, losses = random.Random(0), iter([True, False, False] * 4)

    def forward_message(payload, deliver):
        if rng.random() < 0.5:
            deliver(payload)
        if next(losses, False):
            raise SiteUnreachableError("lost")
        return deliver(payload)

    intercept(forward_message)
    run = run_simulation(images, tmp_path / "disturbed", plan=PLAN)
    assert run.model_path.read_bytes() == baseline.model_path.read_bytes()
    assert any("Waiting for site" in text for _, text in Ledger(run.directory).read_events())


def test_weights_reach_each_site_once(images, tmp_path, intercept):
    sent = []
    intercept(lambda payload, deliver: sent.extend(get_sent_weights(payload)) or deliver(payload))
    run_simulation(images, tmp_path, plan=PLAN, gate=False)
    # The initial encoder to both, and north's student to south. South's student is a delta.
    assert len(sent) == 3


def test_encoders_travel_at_half_size_to_one_site_at_a_time(images, tmp_path, intercept):
    sizes, in_flight, concurrency = [], [], []

    def forward_message(payload, deliver):
        if not (weights := get_sent_weights(payload)):
            return deliver(payload)
        sizes.extend(map(len, weights))
        in_flight.append(None)
        concurrency.append(len(in_flight))
        try:
            return deliver(payload)
        finally:
            in_flight.pop()

    intercept(forward_message)
    run = run_simulation(images, tmp_path, sites=4, gate=False)
    float32_size = flatten_weights(ModelFile.read(run.model_path).weights).nbytes
    assert max(sizes) < 0.55 * float32_size
    assert set(concurrency) == {1}


def test_site_error_names_no_file_outside_site(images, tmp_path, intercept):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "train" / "a" / f"{MARKER}.png").write_text(MARKER)
    responses = []
    intercept(lambda payload, deliver: responses.append(deliver(payload)) or responses[-1])
    with pytest.raises(WardroundError, match=MARKER):
        run_simulation(data, tmp_path / "run", plan=PLAN)
    assert any(b"1 of its images cannot be read" in response for response in responses)
    assert not any(MARKER.encode() in response for response in responses)
    assert MARKER.encode() not in (tmp_path / "run" / "ledger.sqlite").read_bytes()


def make_confusion_patch(function):
    return lambda reply: {
        "groups": tuple(
            group.model_copy(update={"confusion": function(group.confusion)})
            for group in reply.groups
        )
    }


def add_to_first_word(reply):
    return {"masked": reply.masked + 1000 * (np.arange(len(reply.masked)) == 0).astype(np.uint64)}


@pytest.mark.parametrize(
    ("reply_type", "change", "message"),
    [
        (ScoreReply, make_confusion_patch(np.negative), "north sent negative"),
        (ScoreReply, make_confusion_patch(lambda rows: rows[:1]), "north sent .*shape"),
        (ScoreReply, make_confusion_patch(lambda rows: rows * np.nan), "north sent .*NaN"),
        (ScoreReply, make_confusion_patch(lambda rows: rows * 1000), "north sent .*do not add up"),
        (ScoreReply, add_to_first_word, "sum of the replies .*do not add up"),
        (ScoreReply, lambda reply: {"masked": reply.masked + 1}, "masks do not cancel"),
        (ScoreReply, lambda reply: {"masked": reply.masked[1:]}, "north sent .*masked words"),
        (HeadReply, lambda r: {"weights": None if r.weights is None else 2 * r.weights}, "north"),
        (TrainReply, lambda _: {"weights": "0" * 64}, "north sent .*hash"),
    ],
)
def test_faulty_reply_stays_out_of_ledger(images, tmp_path, intercept, reply_type, change, message):
    def forward_message(payload, deliver):
        state = unpack_message(JobState, deliver(payload))
        try:
            reply = reply_type.decode(state.content)
        except ValueError:
            return pack_message(state)
        if reply.encode() == state.content:
            state = state.model_copy(
                update={"content": reply.model_copy(update=change(reply)).encode()}
            )
        return pack_message(state)

    intercept(forward_message)
    with pytest.raises(WardroundError, match=message):
        run_simulation(images, tmp_path, plan=make_plan_keys(("north", "ab")))
    assert Ledger(tmp_path).read_tasks() == []


def test_site_refuses_statistics_of_class_under_its_floor(images, tmp_path, intercept):
    data = shutil.copytree(images, tmp_path / "data")
    for file in sorted((data / "train" / "b").iterdir())[1:]:
        file.unlink()

    def forward_message(payload, deliver):
        """Act as a coordinator that disregards the inventory."""
        state = unpack_message(JobState, deliver(payload))
        content = state.content.replace(b'"train":0', b'"train":9')
        return pack_message(state.model_copy(update={"content": content}))

    intercept(forward_message)
    with pytest.raises(WardroundError, match=r"withholds .*'b'"):
        run_simulation(data, tmp_path / "run", plan=PLAN)


def test_interrupt_cancels_job_at_site(images, tmp_path, intercept):
    states = []

    def forward_message(payload, deliver):
        response, command = deliver(payload), unpack_message(Command, payload)
        if command.action.kind == "cancel":
            cancel = pack_message(command.model_copy(update={"wait_s": 10}))
            states.append(unpack_message(JobState, deliver(cancel)).state)
        elif unpack_message(JobState, response).progress.total > 10_000 and not states:
            states.append("running")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return response

    intercept(forward_message)
    with pytest.raises(KeyboardInterrupt):
        run_simulation(images, tmp_path, plan=PLAN, epochs=10_000)
    assert states == ["running", "cancelled"]


@pytest.mark.parametrize("backbone", ["hf-hub:timm/resnet18", "local-dir:/etc", "../resnet18"])
def test_encoder_spec_refuses_repository_or_directory(backbone):
    with pytest.raises(ValueError, match="backbone"):
        EncoderSpec(backbone=backbone, image_size=64, mean=(0, 0, 0), std=(1, 1, 1), widths=(1,))


@pytest.mark.parametrize(
    "content", [b"", b"\x80\x04pickle", safetensors.numpy.save({"x": np.zeros(1)})]
)
def test_decode_refuses_other_content(content):
    with pytest.raises(ValueError, match="not a record"):
        Record.decode(content)
