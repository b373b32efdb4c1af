import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from support.samples import RecordingCallback, make_plan_keys, run_simulation, write_classes
from wardround.simulation.in_process_transport import start_in_process_sites
from wardround_client import keys, preflight
from wardround_client.config import SiteConfig, SiteDirectory
from wardround_client.differential_privacy.budget import PrivacyBudget
from wardround_client.errors import SiteError
from wardround_client.progress import ProgressReporter
from wardround_client.worker.handlers import HANDLERS
from wardround_client.worker.request_dispatcher import RequestDispatcher
from wardround_common.errors import ConfigError, WardroundError
from wardround_common.io.hashing import hash_bytes
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.model_file import ModelFile
from wardround_common.plan import make_plan
from wardround_common.protocol import messages
from wardround_common.protocol.commands import (
    Command,
    GetJobStatus,
    JobState,
    StartJob,
    compute_job_id,
    pack_message,
    unpack_message,
)
from wardround_common.protocol.differential_privacy import (
    FeatureScaler,
    NoisyEvaluationReply,
    NoisyEvaluationRequest,
    NoisyMomentsReply,
    NoisyMomentsRequest,
)
from wardround_common.protocol.inventory import ClassRef, ClassRequest
from wardround_server.storage.ledger import Ledger

# Noise is secret, so no test can seed it. These counts are many standard deviations above a floor.
COUNTS = {"train": 60, "val": 20, "test": 20}
TASKS = [("north", "ab"), ("south", "c")]
COHORT = (ClassRef(name="a", index=0, manifest="0" * 64),)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"), "abcd", COUNTS)


@pytest.fixture(scope="module")
def finished_run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return run_simulation(data, out, plan=make_plan_keys(*TASKS), epsilon=20)


@pytest.fixture
def resume_run(data, finished_run, tmp_path):
    """A function that resumes a copy of the finished run."""
    out = shutil.copytree(finished_run.directory, tmp_path / "copy")

    def resume(*tasks, **options):
        return run_simulation(data, out, plan=make_plan_keys(*TASKS, *tasks), **options)

    return resume


class Site:
    """A site with max_epsilon = 8, which restarts for every request."""

    def __init__(self, root, data, run):
        self.data = shutil.copytree(data, root / "data")
        self.directory = SiteDirectory(root / "site")
        self.directory.create()
        self.configure()
        ledger = Ledger.open(run.directory)
        self.entry = ledger.read_tasks()[-1]
        self.weights = ledger.weights.read(self.entry.encoder.weights)
        self.scaler = FeatureScaler.decode(ledger.weights.read(self.entry.privacy.scaler))

    def configure(self, **settings):
        settings |= {"name": "north", "data": self.data, "ignore_patient_ids": True}
        self.directory.write_config(SiteConfig(device="cpu", max_epsilon=8, **settings))

    def send(self, request):
        """Return the final state, and keep all states in `states`."""
        action, self.states = StartJob(request=request, weights=(self.weights,)), []
        with start_in_process_sites({"north": self.directory}) as transport:
            while not self.states or self.states[-1].state == "running":
                payload = pack_message(Command(action=action, wait_s=0.005))
                response = transport.exchange("north", payload, None)
                self.states.append(unpack_message(JobState, response))
                action = GetJobStatus(job=compute_job_id(request))
        return self.states[-1]

    def request_inventory(self, names="a", epsilon=8):
        classes = tuple(ClassRequest(name=name) for name in names)
        fields = {"nonce": "", "method": "frozen", "settings": {}, "measure_images": True}
        return self.send(messages.InventoryRequest(classes=classes, epsilon=epsilon, **fields))

    def request_moments(self, **fields):
        defaults = {"epsilon": 8, "share": 1, "encoder": self.entry.encoder, "task": 1}
        return self.send(
            NoisyMomentsRequest(**defaults | fields, cohort=COHORT, scaler=self.scaler)
        )

    def request_evaluation(self, split, head):
        fields = {"epsilon": 8, "share": 1, "encoder": self.entry.encoder, "cohort": COHORT}
        return self.send(NoisyEvaluationRequest(split=split, head=head, **fields))

    def get_spent_epsilon(self):
        return PrivacyBudget(self.directory.privacy_budget).get_spent_epsilon()


@pytest.fixture
def site(data, finished_run, tmp_path):
    return Site(tmp_path, data, finished_run)


def test_simulate_epsilon_learns_with_a_frozen_encoder(finished_run):
    results, ledger = finished_run.results, Ledger.open(finished_run.directory)
    assert results.average_accuracy > 0.7
    assert results.settings.method == "frozen"
    assert ledger.read_tasks()[-1].encoder == ledger.read_setup().start


def test_simulate_epsilon_reports_spent_budget_in_every_output(finished_run):
    assert json.loads(finished_run.results_path.read_text())["privacy"] == {
        "membership_auc": None,
        "epsilon": 20,
        "delta": 1e-5,
        "epsilon_per_site": {"north": 20, "south": 20},
    }
    assert "ε = 20, δ = 1e-05" in finished_run.report_path.read_text()
    assert ModelFile.read(finished_run.model_path).card.epsilon == 20


def test_simulate_epsilon_sends_only_accounted_requests(finished_run):
    lines = (finished_run.directory / "sites" / "north" / "audit.jsonl").read_text().splitlines()
    kinds = {json.loads(line)["request"] for line in lines}
    assert kinds == {"survey", "prepare", "noisy-moments", "noisy-evaluation"}


def test_simulate_interrupted_before_commit_reuses_the_noise(data, tmp_path, monkeypatch):
    commit, entries = Ledger.commit, []

    def fail_second_commit(ledger, entry, event):
        entries.append(entry)
        if len(entries) == 2:
            raise WardroundError("interrupted")
        commit(ledger, entry, event)

    monkeypatch.setattr(Ledger, "commit", fail_second_commit)
    options = {"plan": make_plan_keys(("north", "ab"), ("north", "c")), "epsilon": 20}
    with pytest.raises(WardroundError, match="interrupted"):
        run_simulation(data, tmp_path, **options)
    assert run_simulation(data, tmp_path, **options).results.privacy.epsilon == 20
    lost, committed = (entry.model_copy(update={"seconds": 0}) for entry in entries[1:])
    assert lost.encode() == committed.encode()


def test_simulate_appended_task_at_new_site_leaves_spent_sites_unmeasured(resume_run):
    callback = RecordingCallback()
    results = resume_run(("east", "d"), epsilon=20, callback=callback).results
    assert results.accuracy_matrix[-1][:2] == [None, None]
    assert results.accuracy_matrix[-1][2] > 0.5
    assert any("north has spent" in event for event in callback.events)


def test_simulate_appended_task_at_spent_site_fails_with_the_fix(resume_run):
    with pytest.raises(ConfigError, match="Raise epsilon in the plan"):
        resume_run(("south", "d"), epsilon=20)


def test_simulate_raised_epsilon_pays_for_appended_task(resume_run):
    results = resume_run(("south", "d"), epsilon=100).results
    assert results.privacy.epsilon_per_site == {"north": 100, "south": 100}
    assert results.average_accuracy > 0.6


def test_simulate_resumed_without_epsilon_is_refused(resume_run):
    with pytest.raises(ConfigError, match=r"epsilon was 20\.0 and is now unset"):
        resume_run(method="frozen")


@pytest.mark.parametrize("option", [{"method": "lwf"}, {"head": "ncm"}, {"gate": True}])
def test_make_plan_epsilon_with_unaccounted_option_is_refused(option):
    with pytest.raises(ConfigError, match=f"epsilon needs {next(iter(option))}"):
        make_plan(make_plan_keys(*TASKS, epsilon=8, **option))


@pytest.mark.parametrize("epsilon", [None, 8.1])
def test_site_inventory_beyond_max_epsilon_is_refused(site, epsilon):
    assert "max_epsilon = 8" in site.request_inventory(epsilon=epsilon).failure.message
    assert site.get_spent_epsilon() == 0


def test_site_moments_beyond_max_epsilon_are_refused(site):
    assert "max_epsilon = 8" in site.request_moments(epsilon=9).failure.message


def test_site_with_max_epsilon_refuses_every_unaccounted_request_type(site):
    keys.ensure_key(site.directory.key)
    dispatcher = RequestDispatcher(site.directory)
    for request_type in HANDLERS.keys() - {messages.SaveModelRequest}:
        with pytest.raises(SiteError, match="no epsilon"):
            dispatcher.dispatch(request_type.model_construct(), ProgressReporter())


def test_site_changed_data_returns_the_same_bytes(site):
    first = site.request_inventory().content, site.request_moments(share=0.5).content
    spent_epsilon = site.get_spent_epsilon()
    (site.data / "train" / "a" / "0.png").unlink()
    assert site.request_moments().content == first[1]
    before, after = map(
        messages.InventoryReply.decode, (first[0], site.request_inventory().content)
    )
    assert before.classes == after.classes
    assert site.get_spent_epsilon() == spent_epsilon < 8


def test_site_inventory_hides_absent_class_and_geometry(site):
    site.configure(floor=40)
    reply = messages.InventoryReply.decode(site.request_inventory("z").content)
    assert (reply.classes[0].withheld, reply.geometry) == ("below-floor", None)


def test_site_new_requests_after_budget_is_spent_release_nothing(site):
    assert site.request_moments().state == "done"
    assert "spent the privacy budget" in site.request_moments(task=2).failure.message
    heads = (site.entry.head, site.entry.head.apply_temperature(2))
    first, second = (site.request_evaluation("test", head).content for head in heads)
    assert NoisyEvaluationReply.decode(first).result
    assert NoisyEvaluationReply.decode(second).result is None
    assert site.get_spent_epsilon() == 8


def test_site_patient_moved_from_train_to_test_is_not_scored(site):
    site.request_moments()
    for path in (site.data / "train" / "a").iterdir():
        path.rename(site.data / "test" / "a" / f"moved-{path.name}")
    reply = NoisyEvaluationReply.decode(site.request_evaluation("test", site.entry.head).content)
    assert reply.result.counts.sum() == pytest.approx(COUNTS["test"], abs=10)


def test_site_running_job_reports_no_progress_counts(site):
    site.request_moments()
    assert len(site.states) > 1
    assert {state.progress.total for state in site.states} == {0}


def test_site_unreadable_images_fail_without_their_count(site):
    (site.data / "train" / "a" / "0.png").write_bytes(b"\x89PNG\r\n\x1a\n truncated")
    failure = site.request_moments().failure
    assert failure.message == "Its data cannot be read. Run there: wardround site check DIR"
    assert site.get_spent_epsilon() == 0


def test_site_encoder_that_overflows_gets_a_finite_reply(site):
    tensors = safetensors.numpy.load(site.weights)
    site.weights = safetensors.numpy.save(
        {name: array * np.nan if array.ndim == 4 else array for name, array in tensors.items()}
    )
    encoder = EncoderRef(spec=site.entry.encoder.spec, weights=hash_bytes(site.weights))
    moments = NoisyMomentsReply.decode(site.request_moments(encoder=encoder).content).moments
    assert np.isfinite(moments.sums).all()


def test_site_evaluate_only_refuses_moments(site):
    site.configure(evaluate_only=True)
    assert "evaluate_only" in site.request_moments().failure.message


def test_site_corrupt_budget_file_releases_nothing(site):
    site.directory.privacy_budget.write_bytes(b"not a database" * 100)
    assert "privacy budget cannot be read" in site.request_moments().failure.message


def test_check_site_after_release_shows_spent_epsilon(site, monkeypatch):
    site.request_moments()
    monkeypatch.setattr(preflight, "_check_connection", lambda *_: ())
    finding = next(f for f in preflight.check_site(site.directory) if f.subject == "privacy")
    assert finding.text == "Spent epsilon 8 of max_epsilon 8."
