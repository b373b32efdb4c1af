"""Multi-label runs, in which each site annotates its own findings."""

import csv

import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import wardround
from support.findings import FINDINGS, write_findings, write_sheet
from support.in_process_federation import InProcessFederation, RunWaitingError
from support.samples import render_case, run_simulation
from wardround.simulation.compose import provision_volumes
from wardround_client.config import SiteDirectory
from wardround_common.errors import ConfigError, WardroundError
from wardround_server.workflow.contribution_check import ContributionRejectedError

NORTH, SOUTH = ("north", ["effusion", "mass"]), ("south", ["mass", "nodule"])
KEYS = {"task_type": "multi-label", "method": "frozen"}


class FindingFederation(InProcessFederation):
    def add_site(self, name):
        rows = write_findings(self.get_data_path(name), seed=len(self.sites))
        self.rows = {**getattr(self, "rows", {}), name: rows}
        self.sites[name] = SiteDirectory(self.root / name)
        self.configure(name, task_type="multi-label")


@pytest.fixture
def federation(tmp_path):
    return FindingFederation(tmp_path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("findings") / "data"
    rows = write_findings(root, {"train": 160, "val": 80, "test": 80})
    # Wrong labels keep the scores away from 1, where they would test little.
    for index, row in enumerate(rows):
        row["label"] = rows[index - 1]["label"] if index % 8 == 0 else row["label"]
        row["sex"] = "FM"[index % 2]
    write_sheet(root, rows)
    return root


@pytest.fixture(scope="module")
def run(data):
    plan = {"subgroups": ["sex"], "target_sensitivity": {"nodule": 0.95}}
    options = {"task_type": "multi-label", "tasks": "effusion,mass/mass,nodule", "plan": plan}
    return run_simulation(data, data.parent / "run", **options)


@pytest.fixture(scope="module")
def test_rows(data):
    with (data / "labels.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["split"] == "test"]


@pytest.fixture(scope="module")
def predictions(run, data, test_rows):
    return wardround.load_model(run.model_path).predict(*(data / r["path"] for r in test_rows))


def test_model_learns_union_of_sites_findings(run):
    results = run.results
    assert results.classes == FINDINGS
    assert [task.classes for task in results.tasks] == [FINDINGS[:2], FINDINGS[1:]]
    assert all(item.auroc > 0.75 for item in results.findings.values())
    assert results.forgetting < 0.1


def test_finding_is_unknown_at_site_that_does_not_annotate_it(run):
    totals = {name: f.positives + f.negatives for name, f in run.results.findings.items()}
    assert totals == {"effusion": 40, "mass": 80, "nodule": 40}


def test_reported_scores_equal_those_of_predictions(run, predictions, test_rows):
    labels = ["mass" in row["label"] for row in test_rows]
    probabilities = [prediction.probabilities["mass"] for prediction in predictions]
    is_positive = np.array([prediction.positive["mass"] for prediction in predictions])
    reported = run.results.findings["mass"]
    assert reported.auroc == pytest.approx(roc_auc_score(labels, probabilities), abs=0.005)
    expected_precision = average_precision_score(labels, probabilities)
    assert reported.average_precision == pytest.approx(expected_precision, abs=0.02)
    assert reported.sensitivity == pytest.approx(is_positive[labels].mean())
    assert reported.intervals["auroc"][0] < reported.auroc < reported.intervals["auroc"][1]


def test_probabilities_are_calibrated_on_validation_images(run, data):
    with (data / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "val"]
    predictions = wardround.load_model(run.model_path).predict(*(data / r["path"] for r in rows))
    prevalence = np.mean(["mass" in row["label"] for row in rows])
    mean_probability = np.mean([prediction.probabilities["mass"] for prediction in predictions])
    assert mean_probability == pytest.approx(prevalence, abs=0.01)
    assert run.results.findings["mass"].threshold == pytest.approx(prevalence)


def test_label_lists_positive_findings(predictions):
    for prediction in predictions:
        expected = "|".join(name for name in FINDINGS if prediction.positive[name]) or "none"
        assert prediction.label == expected
    assert any("|" in prediction.label for prediction in predictions)


def test_target_sensitivity_sets_threshold(run):
    findings = run.results.findings
    assert [item.target_sensitivity for item in findings.values()] == [None, None, 0.95]
    assert wardround.load_model(run.model_path).thresholds == {
        name: item.threshold for name, item in findings.items()
    }


def test_evaluate_agrees_with_run(run, data):
    scores = wardround.load_model(run.model_path).evaluate(data)
    expected = run.results.findings["mass"].model_dump(include={"auroc", "sensitivity", "f1"})
    assert scores.findings["mass"].model_dump(include=set(expected)) == pytest.approx(expected)


def test_prevalence_changes_only_named_finding(run, data, test_rows, predictions):
    model = wardround.load_model(run.model_path)
    (adjusted,) = model.predict(data / test_rows[0]["path"], prevalence={"mass": 0.01})
    assert adjusted.probabilities["mass"] < predictions[0].probabilities["mass"]
    assert adjusted.probabilities["nodule"] == pytest.approx(
        predictions[0].probabilities["nodule"], abs=1e-4
    )


def test_each_positive_finding_has_heatmap(run, data, test_rows, predictions, tmp_path):
    index = next(i for i, prediction in enumerate(predictions) if "|" in prediction.label)
    wardround.load_model(run.model_path).predict(data / test_rows[index]["path"], heatmaps=tmp_path)
    names = [path.stem.rpartition("-")[2] for path in sorted(tmp_path.iterdir())]
    assert names == predictions[index].label.split("|")


def test_onnx_gives_same_probabilities_and_decisions(run, data, test_rows, predictions, tmp_path):
    wardround.load_model(run.model_path).export(path := tmp_path / "model.onnx")
    pixels = np.concatenate([render_case(data / row["path"]) for row in test_rows])
    images = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
    probabilities, _, positive = onnxruntime.InferenceSession(path).run(None, {"images": images})
    expected = [list(prediction.probabilities.values()) for prediction in predictions]
    assert probabilities == pytest.approx(np.array(expected), abs=1e-3)
    assert positive.tolist() == [list(prediction.positive.values()) for prediction in predictions]


def test_report_and_tables_list_findings(run):
    assert 'id="findings"' in run.report_path.read_text()
    with (run.directory / "tables" / "findings.csv").open(encoding="utf-8-sig") as file:
        assert tuple(row["finding"] for row in csv.DictReader(file)) == FINDINGS
    assert run.results.subgroups["sex"].groups["female"].per_class["mass"].sensitivity > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("method", ["generative-kd", "lwf", "pooled"])
def test_other_methods_train_on_findings(data, tmp_path, method):
    run = run_simulation(data, tmp_path, task_type="multi-label", sites=2, method=method)
    assert run.results.tasks[0].losses
    assert tuple(run.results.findings) == FINDINGS


def test_chestmnist_loads_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    rng, path = np.random.default_rng(0), tmp_path / ".medmnist" / "chestmnist.npz"
    path.parent.mkdir()
    images = rng.integers(0, 255, (120, 28, 28), np.uint8)
    np.savez(path, train_images=images, train_labels=rng.integers(0, 2, (120, 14), np.uint8))
    run = run_simulation("ChestMNIST", tmp_path / "run", method="frozen", tasks="effusion,hernia")
    assert tuple(run.results.findings) == ("effusion", "hernia")


def test_epsilon_is_refused(data, tmp_path):
    with pytest.raises(ConfigError, match='epsilon needs task_type = "single-label"'):
        run_simulation(data, tmp_path, task_type="multi-label", epsilon=8)


def test_site_of_another_task_type_is_named(federation):
    federation.configure("south")
    with pytest.raises((RunWaitingError, WardroundError), match="--task-type multi-label"):
        federation.run(NORTH, SOUTH, **KEYS)


def test_retired_sites_finding_keeps_its_predictions(federation):
    federation.run(NORTH, **KEYS)
    paths = sorted(federation.get_data_path("north").glob("test-*"))
    before = wardround.load_model(federation.sites["north"].root).predict(*paths)
    results = federation.run(NORTH, SOUTH, retired=["north"], **KEYS)
    after = wardround.load_model(federation.sites["south"].root).predict(*paths)
    assert [p.probabilities["effusion"] for p in after] == pytest.approx(
        [p.probabilities["effusion"] for p in before]
    )
    assert results.unscored_classes == ["effusion"]


def test_inverted_finding_is_rejected(federation):
    rows = [
        {"path": r["path"], "split": r["split"], "mass": int("mass" not in r["label"])}
        for r in federation.rows["south"]
    ]
    write_sheet(federation.get_data_path("south"), rows)
    with pytest.raises(ContributionRejectedError, match=r"'mass \(absent\)' and 'mass' look swap"):
        federation.run(NORTH, ("south", ["mass"]), **KEYS)


def test_one_corrected_label_changes_no_sum_by_one_patient(federation):
    federation.run(NORTH, **KEYS)
    before, rows = federation.training_counts, federation.rows["north"]
    next(row for row in rows if row["label"] == "No Finding")["label"] = "effusion"
    write_sheet(federation.get_data_path("north"), rows)
    federation.run(NORTH, NORTH, **KEYS)
    changes = np.subtract(before, federation.training_counts)
    assert changes.any()
    assert all(change == 0 or change >= 10 for change in changes)


def test_external_site_is_reported_apart_without_refresh(federation):
    federation.add_site("east")
    federation.configure("east", task_type="multi-label", evaluate_only=True)
    results = federation.run(NORTH, SOUTH, ("east", ["nodule"]), refresh=False, **KEYS)
    assert list(results.per_site) == ["north", "south"]
    assert list(results.external.findings) == ["nodule"]
    assert results.external.auroc > 0.9


def test_dropped_finding_leaves_model(federation):
    federation.run(NORTH, **KEYS)
    results = federation.run(NORTH, SOUTH, drop_classes=["effusion"], **KEYS)
    assert tuple(results.findings) == results.classes == ("mass", "nodule")


def test_provision_compose_keeps_each_images_findings(data, tmp_path, read):
    (plan := tmp_path / "plan.toml").write_text('task_type = "multi-label"')
    for slot in ("site-1", "site-2", "site-3"):
        (tmp_path / "inboxes" / slot).mkdir(parents=True)
    variables = {"DATA": str(data), "PLAN": str(plan), "TASKS": "effusion,mass/nodule"}
    provision_volumes(variables, tmp_path / "coordinator", tmp_path / "inboxes", tmp_path)
    inbox = tmp_path / "inboxes/site-2"
    assert "--task-type multi-label --label =unknown" in (inbox / "join-options").read_text()
    cases = read(inbox / "data", task_type="multi-label", labels={"": "unknown"})
    expected = {case.digest: case.label for case in read(data, task_type="multi-label")}
    assert len(cases) > 100
    assert [case.label for case in cases] == [expected[case.digest] for case in cases]
