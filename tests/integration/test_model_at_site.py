"""Using a model at a hospital: training patients, patient rows, prevalence and thresholds."""

import csv
import dataclasses
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import expit, logit

import wardround
from support.samples import make_image, make_plan_keys, render_case, run_simulation
from wardround_client.config import SiteDirectory
from wardround_client.data.pseudonyms import Pseudonyms
from wardround_common.metrics import SCORE_EDGES
from wardround_common.models.model_file import ModelFile

PATIENT_COUNT = 80


def write_patient(data, number, image_index):
    label = "ab"[number % 2]
    Image.fromarray(make_image(label, number, image_index)).save(
        data / f"{number}-{image_index}.png"
    )
    with (data / "labels.csv").open("a") as file:
        file.write(f"{number}-{image_index}.png,{label},id{number}\n")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One site, whose patients have two images each. Its data has no split."""
    (data := tmp_path_factory.mktemp("site") / "data").mkdir()
    (data / "labels.csv").write_text("path,label,who\n")
    for number in range(PATIENT_COUNT):
        for image_index in range(2):
            write_patient(data, number, image_index)
    plan = make_plan_keys(("north", "ab"))
    options = {"plan": plan, "method": "frozen", "columns": {"patient": "who"}}
    return run_simulation(data, data.with_name("run"), **options)


@pytest.fixture
def data(run, tmp_path):
    return shutil.copytree(run.directory.with_name("data"), tmp_path / "data")


@pytest.fixture
def site(run, data, tmp_path):
    """The simulated site, reading the sheet as a deployed site does."""
    site = SiteDirectory(shutil.copytree(run.directory / "sites" / "north", tmp_path / "north"))
    update = {"data": data, "columns": {"patient": "who"}}
    site.write_config(site.read_config().model_copy(update=update))
    shutil.copy(run.model_path, site.model)
    return site


@pytest.fixture(scope="module")
def blends(tmp_path_factory):
    """Images between the two classes, as three patients' directories."""
    root = tmp_path_factory.mktemp("blends")
    for index, weight in enumerate(np.linspace(0.1, 0.9, 9)):
        (directory := root / f"patient{index // 3}").mkdir(exist_ok=True)
        pixels = np.uint8(weight * make_image("a") + (1 - weight) * make_image("b"))
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def model_path(run, blends):
    """A model with soft probabilities, whose threshold for b separates the blends."""
    model_file, path = ModelFile.read(run.model_path), run.directory.with_name("soft.safetensors")
    model_file = dataclasses.replace(model_file, head=model_file.head.apply_temperature(5))
    path.write_bytes(model_file.encode())
    scores = sorted(row.probabilities["b"] for row in wardround.load_model(path).predict(blends))
    threshold = expit(SCORE_EDGES[np.searchsorted(SCORE_EDGES, logit(scores[1]))])
    card = model_file.card.model_copy(update={"thresholds": {"b": float(threshold)}})
    path.write_bytes(dataclasses.replace(model_file, card=card).encode())
    return path


def count_test_images(run):
    return run.results.per_site["north"].test_images


@pytest.mark.parametrize("source", ["site as data", "site's model", "option", "run's model"])
def test_evaluate_leaves_out_training_patients(run, site, data, tmp_path, source):
    copy = shutil.copy(run.model_path, tmp_path / "copy.safetensors")
    model_path, data_path, options = {
        "site as data": (copy, site.root, {}),
        "site's model": (site.model, data, {}),
        "option": (copy, data, {"site": site.root}),
        "run's model": (run.model_path, data, {"columns": {"patient": "who"}}),
    }[source]
    scores = wardround.load_model(model_path).evaluate(data_path, **options)
    assert scores.confusion_matrix == run.results.confusion_matrix
    assert scores.left_out_patients == PATIENT_COUNT - count_test_images(run) // 2


def test_evaluate_new_images_count_unless_patient_was_trained_on(run, site, data):
    for number in range(PATIENT_COUNT + 10):
        write_patient(data, number, 2)
    scores = wardround.load_model(site.root).evaluate(site.root)
    assert scores.test_images == count_test_images(run) * 3 // 2 + 10


def test_evaluate_lost_cohorts_uses_current_splits(run, site):
    shutil.rmtree(site.cohorts)
    assert wardround.load_model(site.root).evaluate(site.root).test_images == count_test_images(run)


def test_evaluate_include_trained_scores_all_but_withdrawn_patients(site):
    Pseudonyms.load(site.root).add_withdrawal("id0", []).save(site.root)
    scores = wardround.load_model(site.root).evaluate(site.root, include_trained=True)
    assert (scores.test_images, scores.left_out_patients) == (2 * PATIENT_COUNT - 2, None)


def test_evaluate_command_reports_left_out_count(run, site, command):
    exit_code, output = command("evaluate", site.root, site.root)
    expected = f"Left out {PATIENT_COUNT - count_test_images(run) // 2} patients"
    assert (exit_code, expected in output) == (0, True)


def test_evaluate_intervals_are_clustered_by_patient(run, site):
    scores = wardround.load_model(site.root).evaluate(site.root)
    assert scores.intervals["accuracy"] == pytest.approx(run.results.intervals["accuracy"])
    by_image = wardround.load_model(site.root).evaluate(site.root, ignore_patient_ids=True)
    assert by_image.intervals["accuracy"][0] > scores.intervals["accuracy"][0]


def test_evaluate_operating_point_counts_positive_predictions(model_path, data, command):
    model = wardround.load_model(model_path)
    negatives = model.predict(*sorted(data.glob("*[02468]-?.png")))
    expected = np.mean([not row.positive["b"] for row in negatives])
    assert model.evaluate(data).operating_points["b"].pooled.specificity == pytest.approx(expected)
    assert "At the threshold" in command("evaluate", model_path, data)[1]


def test_evaluate_without_site_warns_of_training_patients(model_path, data):
    scores = wardround.load_model(model_path).evaluate(data)
    assert scores.test_images == 2 * PATIENT_COUNT
    assert "--site" in scores.notes[-1]


@pytest.mark.parametrize("source", ["data", "data/labels.csv"])
def test_predict_patient_column_reads_sheet(model_path, data, command, tmp_path, source):
    options = ["--out", "out.csv", "--patient-column", "who", "--per-patient"]
    assert command("predict", model_path, source, *options)[0] == 0
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[5:] == ["unfamiliar", "patient", "positive_b", "images"]
    assert {(row[6], row[8]) for row in rows} == {(f"id{n}", "2") for n in range(PATIENT_COUNT)}


def test_predict_unknown_patient_column_raises_data_error(model_path, data):
    with pytest.raises(wardround.DataError, match="has the column 'mrn'"):
        wardround.load_model(model_path).predict(data, patient_column="mrn")


def test_predict_per_patient_averages_probabilities_and_keeps_any_positive(model_path, blends):
    model = wardround.load_model(model_path)
    images, patients = (
        model.predict(blends),
        model.predict(*sorted(blends.iterdir()), per_patient=True),
    )
    assert [row.patient for row in patients] == ["patient0", "patient1", "patient2"]
    scores = np.reshape([row.probabilities["b"] for row in images], (3, 3))
    assert [row.probabilities["b"] for row in patients] == pytest.approx(scores.mean(axis=1))
    expected = (scores >= model.thresholds["b"]).any(axis=1).tolist()
    assert [row.positive["b"] for row in patients] == expected


def test_predict_prevalence_follows_bayes_rule_and_keeps_positives(model_path, blends):
    model = wardround.load_model(model_path)
    plain, adjusted = model.predict(blends), model.predict(blends, prevalence={"B": 0.02})
    scores = np.array([row.probabilities["b"] for row in plain])
    expected = 0.02 * scores / (0.02 * scores + 0.98 * (1 - scores))
    assert [row.probabilities["b"] for row in adjusted] == pytest.approx(expected, abs=1e-4)
    assert [row.label for row in adjusted] == ["ab"[int(score > 0.5)] for score in expected]
    assert [row.positive for row in adjusted] == [row.positive for row in plain]
    assert sum(row.positive["b"] for row in adjusted) == 7


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["c=0.1"], "unknown or repeated class 'c'"),
        (["b=2"], "above 0 and below 1"),
        (["b=nan"], "above 0 and below 1"),
        (["b=2%"], "expected CLASS=SHARE"),
        (["a=0.3", "b=0.3"], "must sum to 1, got 0.6"),
    ],
)
def test_predict_invalid_prevalence_is_rejected(model_path, blends, command, pairs, message):
    options = [f"--prevalence={pair}" for pair in pairs]
    exit_code, output = command("predict", model_path, blends, "--out", "out.csv", *options)
    assert (exit_code > 0, message in output) == (True, True)


def test_export_onnx_positive_output_matches_predict(model_path, blends, tmp_path):
    model = wardround.load_model(model_path)
    model.export(tmp_path / "model.onnx")
    predictions = model.predict(blends)
    pixels = np.concatenate([render_case(Path(row.path)) for row in predictions])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {"images": np.float32(pixels.transpose(0, 3, 1, 2) / 255)}
    (positive,) = session.run(["positive"], inputs)
    assert positive.tolist() == [[row.positive["b"]] for row in predictions]
