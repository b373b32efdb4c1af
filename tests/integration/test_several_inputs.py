"""Cases of several sequences or views, in simulations, at sites and in inference."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import wardround
from support.federation import Federation
from support.in_process_federation import InProcessFederation
from support.samples import run_simulation
from support.studies import list_studies, write_sequence, write_studies, write_view_studies
from wardround.simulation.compose import provision_volumes
from wardround_client.data import contact_sheet, withdrawal
from wardround_client.data.catalog import Catalog
from wardround_client.data.verifying_decoder import VerifyingDecoder
from wardround_client.errors import SiteError
from wardround_client.readers.decoding import CaseDecoder
from wardround_client.reconfiguration import update_site_config
from wardround_common.errors import DataError
from wardround_common.protocol.inventory import ClassRequest
from wardround_server.transport.site_client import SiteFailureError
from wardround_server.workflow import defaults

PLAN = {"sequences": ["t2", "adc"], "method": "frozen", "preprocessing": {"slabs": 2}}
TASK = ("north", ["high", "low"])


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    return write_studies(tmp_path_factory.mktemp("studies"))


@pytest.fixture(scope="module")
def model(studies, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    run_simulation(studies, out, sites=1, **{**PLAN, "method": "mutual-distillation"})
    return wardround.load_model(out / "model.safetensors")


@pytest.fixture
def federation(studies, tmp_path):
    federation = InProcessFederation(tmp_path)
    shutil.rmtree(federation.get_data_path("north"))
    shutil.copytree(studies, federation.get_data_path("north"))
    federation.configure("north", sequences=["adc", "t2"], ignore_patient_ids=False)
    return federation


def load_catalog(federation):
    directory = federation.sites["north"]
    return Catalog(directory.read_config(), directory)


def list_training_cases(federation):
    return [case for case in load_catalog(federation).get_cases("low") if case.split == "train"]


def test_model_with_sequences_predicts_each_study_by_its_absolute_adc(model, studies, tmp_path):
    predictions = model.predict(studies)
    assert [p.label for p in predictions] == ["high"] * 24 + ["low"] * 24
    assert model.evaluate(studies).accuracy == 1
    model.predict(studies / "low/patient1", heatmaps=tmp_path / "maps")
    assert len(list((tmp_path / "maps").iterdir())) == 1


def test_predict_files_of_two_studies_gives_their_directories_results(model, studies):
    directories = [studies / "low/patient1", studies / "high/patient2"]
    files = [path for directory in directories for path in directory.iterdir()]
    assert model.predict(*files) == model.predict(*directories)


def test_predict_study_with_other_names_needs_sequence_rule(model, studies, tmp_path):
    shutil.copy(studies / "low/patient1/t2.nii", tmp_path / "t2.nii")
    shutil.copy(studies / "low/patient1/adc.nii", tmp_path / "map.nii")
    with pytest.raises(DataError, match="has no sequence 'adc'"):
        model.predict(tmp_path)
    assert [p.label for p in model.predict(tmp_path, sequence_rules={"adc": "map"})] == ["low"]


def test_model_with_views_predicts_one_row_per_study(tmp_path):
    data = write_view_studies(tmp_path / "data")
    run_simulation(data, tmp_path / "run", sites=1, group_by="study")
    model = wardround.load_model(tmp_path / "run/model.safetensors")
    assert [p.label for p in model.predict(data)] == ["a"] * 24 + ["b"] * 24
    paths = sorted((data / "a/patient2").iterdir())
    (from_files,), (from_memory,) = model.predict(*paths), model.predict(*map(Image.open, paths))
    assert from_memory.probabilities == from_files.probabilities


def test_deployment_with_views_counts_each_view_as_an_image(tmp_path, monkeypatch):
    federation, counts, count_images = InProcessFederation(tmp_path), [], defaults.count_images
    shutil.rmtree(federation.get_data_path("north"))
    write_view_studies(federation.get_data_path("north"))
    federation.configure("north", group_by="study", ignore_patient_ids=False)
    monkeypatch.setattr(
        defaults, "count_images", lambda *args: counts.append(count_images(*args)) or counts[-1]
    )
    federation.run(("north", "ab"), group_by="study")
    assert set(counts) == {2 * sum(federation.training_counts)}


@pytest.mark.slow
def test_deployment_over_flower_trains_on_sequences_from_site_join(studies, tmp_path):
    site = tmp_path / "north"
    with closing(Federation(tmp_path)) as federation:
        federation.init().write_plan(TASK, **PLAN)
        federation.start("coordinator")
        options = ["--data", studies, "--sequences", "adc,t2", "--sequence-rule", "t2=T2"]
        joined = federation.run_command("site", "join", federation.invite("north"), site, *options)
        assert "48 images, 2 classes and 48 patients" in joined.output
        assert "All 48 images can be read" in federation.run_command("site", "check", site).output
        federation.start("north")
        federation.finish()
    evaluation = wardround.load_model(site).evaluate(site)
    assert (evaluation.accuracy, evaluation.left_out_patients > 24) == (1, True)


@pytest.mark.slow
def test_findings_of_sequences_train_over_flower_and_export_to_onnx(tmp_path):
    rng, rows = np.random.default_rng(0), ["path,patient,restricted,bright"]
    for index in range(120):
        directory, is_restricted, is_bright = tmp_path / f"data/{index}", index % 2, index // 2 % 2
        write_sequence(directory / "t2.nii", 500, (-300, 300)[is_bright] + rng.normal(0, 30))
        write_sequence(directory / "adc.nii", (1900, 900)[is_restricted] + rng.normal(0, 60), -300)
        rows.append(f"{index},patient{index},{is_restricted},{is_bright}")
    (tmp_path / "data/labels.csv").write_text("\n".join(rows))
    keys = PLAN | {"method": "generative-kd", "task_type": "multi-label", "in_process": False}
    run = run_simulation(tmp_path / "data", tmp_path / "run", tasks="restricted/bright", **keys)
    assert [task.epochs for task in run.results.tasks] == [1, 1]
    model, studies = (
        wardround.load_model(run.model_path),
        [tmp_path / f"data/{n}" for n in range(4)],
    )
    predictions = model.predict(*studies)
    assert [p.label for p in predictions] == ["none", "restricted", "bright", "restricted|bright"]
    model.export(path := tmp_path / "model.onnx")
    preprocessing = run.results.settings.preprocessing
    cases = [case for study in studies for case in list_studies(study, "t2,adc")]
    pixels = np.stack([CaseDecoder().open(case).render(32, preprocessing) for case in cases])
    images = pixels.transpose(0, 1, 4, 2, 3) / np.float32(255)
    (actual,) = onnxruntime.InferenceSession(path).run(["probabilities"], {"images": images})
    expected = [list(prediction.probabilities.values()) for prediction in predictions]
    assert actual == pytest.approx(np.array(expected), abs=1e-3)


def test_deployment_withholds_one_patients_replaced_sequence(federation):
    federation.run(TASK, **PLAN)
    assert federation.ledger.read_setup().start.spec.preprocessing.sequences == ("t2", "adc")
    cases = list_training_cases(federation)
    write_sequence(Path(cases[0].parts[1].path), 800)
    inventory = load_catalog(federation).select_snapshot(ClassRequest(name="low"))
    assert inventory.withheld == "small-change"


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"sequences": ["t2", "dwi"]}, "--sequences t2,dwi"),
        ({"sequences": []}, "--series RULE"),
        ({"group_by": "patient"}, "--group-by patient"),
    ],
)
def test_deployment_with_other_layout_fails_and_names_fix(federation, keys, fix):
    with pytest.raises(SiteFailureError, match=f"site configure DIR.*{fix}"):
        federation.run(TASK, **{**PLAN, **keys})


def test_deployment_with_missing_sequence_needs_optional_sequences(federation):
    (federation.get_data_path("north") / "low/patient1/adc.nii").unlink()
    with pytest.raises(SiteFailureError, match="optional_sequences") as error:
        federation.run(TASK, **PLAN)
    assert "patient1" not in str(error.value)
    federation.run(TASK, **PLAN, optional_sequences=["adc"])
    assert len(federation.ledger.read_tasks()) == 1


def test_deployment_refuses_optional_sequence_of_few_patients(federation):
    for case in list_training_cases(federation)[1:]:
        Path(case.parts[0].path).unlink()
    with pytest.raises(SiteFailureError, match="fewer than 10 patients have the sequence 'adc'"):
        federation.run(TASK, **PLAN, optional_sequences=["adc"])


def test_verifying_decoder_detects_change_in_any_sequence(federation):
    case = list_training_cases(federation)[0]
    write_sequence(Path(case.parts[1].path), 800)
    with pytest.raises(SiteError, match=r"t2\.nii changed after it was listed"):
        VerifyingDecoder().open(case)


def test_withdrawal_purges_every_sequence_from_file_index(federation):
    directory = federation.sites["north"]
    assert withdrawal.withdraw_patient(directory, "patient47") == 1
    assert len(load_catalog(federation).get_cases("low")) == 23
    index = directory.file_index.read_text()
    assert ("patient45/t2" in index, "patient47" in index) == (True, False)


def test_contact_sheet_has_row_for_each_class_and_sequence(federation, tmp_path):
    catalog = load_catalog(federation)
    classes = {label: catalog.get_cases(label) for label in catalog.list_labels()}
    contact_sheet.write_contact_sheet(tmp_path / "sheet.png", classes)
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.height == 4 * 152
        high_adc, low_adc = (sheet.getpixel((4, 152 * row + 100))[0] for row in (0, 2))
    assert (high_adc, low_adc) == pytest.approx((1900 / 3000 * 255, 900 / 3000 * 255), abs=15)


def test_configure_without_sequence_removes_its_rule(federation):
    directory = federation.sites["north"]
    update_site_config(directory, {"sequence_rules": {"t2": "t2", "adc": "adc"}})
    update_site_config(directory, {"sequences": "t2"})
    assert directory.read_config().sequence_rules == {"t2": "t2"}


def test_provision_compose_copies_all_sequences(studies, tmp_path):
    plan = tmp_path / "plan.toml"
    plan.write_text(
        'sequences = ["t2", "adc"]\n[simulation]\nsequence_rules = { adc = "x y | adc" }'
    )
    for slot in ("site-1", "site-2", "site-3"):
        (tmp_path / "inboxes" / slot).mkdir(parents=True)
    variables = {"DATA": str(studies), "PLAN": str(plan)}
    provision_volumes(variables, tmp_path / "coordinator", tmp_path / "inboxes", tmp_path)
    options = (tmp_path / "inboxes/site-1/join-options").read_text()
    assert options.split() == ["--sequences=t2,adc", "--sequence-rule=adc=x?y|adc"]
    federation = InProcessFederation(tmp_path)
    shutil.rmtree(federation.get_data_path("north"))
    federation.get_data_path("north").symlink_to(tmp_path / "inboxes/site-1/data")
    federation.configure("north", sequences="t2,adc", sequence_rules={"adc": "x?y|adc"})
    assert [len(case.parts) for case in load_catalog(federation).get_cases("high")] == [2] * 24
