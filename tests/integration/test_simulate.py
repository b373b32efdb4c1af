"""Complete in-process simulations."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
from PIL import Image

import wardround
from benchmarks.heatmaps import measure_model
from support.samples import (
    RecordingCallback,
    make_image,
    make_plan_keys,
    run_simulation,
    write_classes,
)
from wardround_client import methods
from wardround_client.data.image_cache import ImageCache
from wardround_client.readers import decoding, file_index
from wardround_common.errors import ConfigError, WardroundError
from wardround_common.models.model_file import ModelFile
from wardround_server.storage.ledger import Ledger
from wardround_server.workflow import model_selection

FIRST, SECOND, THIRD = ("north", "ab"), ("south", "c"), ("east", "d")


@pytest.mark.parametrize("refresh", [True, False])
# fedavg has rounds in place of tasks, and no refresh. test_fedavg.py covers it.
@pytest.mark.parametrize("method", [name for name in methods.ALLOWED if name != "fedavg"])
def test_simulate_each_method_predict_reproduces_confusion(images, tmp_path, method, refresh):
    # One class first; then new classes, an old class elsewhere, and a second task for a site.
    plan = make_plan_keys(("north", "a"), ("south", "bc"), ("east", "ad"), ("north", "b"))
    run = run_simulation(images, tmp_path, plan=plan, method=method, refresh=refresh)
    results = run.results
    assert results.classes == ("a", "b", "c", "d")
    assert [task.epochs for task in results.tasks] == [0] + [int(method != "frozen")] * 3
    assert results.average_accuracy == pytest.approx(np.mean(results.accuracy_matrix[-1]))
    confusion = np.zeros((4, 4), int)
    for row in wardround.load_model(run.model_path).predict(images / "test"):
        confusion["abcd".index(row.path.split("/")[-2]), "abcd".index(row.label)] += 1
    assert confusion.tolist() == results.confusion_matrix
    assert json.loads(run.results_path.read_text()) == results.model_dump(mode="json")


@pytest.mark.parametrize(
    ("method", "head"),
    [("generative-kd", "ncm"), ("mutual-distillation", "softmax"), ("finetune", "lda")],
)
def test_simulate_non_default_head_learns_first_task(images, tmp_path, method, head):
    plan = make_plan_keys(
        FIRST, SECOND, head=head, settings={"batch_size": 4, "learning_rate": 1e-3}
    )
    results = run_simulation(images, tmp_path, plan=plan, method=method, epochs=6).results
    assert results.settings.head == head
    assert results.accuracy_matrix[0][0] > 0.8


@pytest.mark.slow
@pytest.mark.hub
def test_simulate_phantoms_methods_keep_ranking(tmp_path):
    def run_method(method, **options):
        out = tmp_path / f"{method}-{len(options)}"
        return wardround.simulate(method=method, in_process=True, out=out, **options)

    # With the gate off, only the students can match the frozen encoder.
    default = run_method("mutual-distillation", gate=False)
    generative = run_method("generative-kd", gate=False, epochs=1).results
    frozen, stale = run_method("frozen").results, run_method("frozen", refresh=False).results
    finetune = run_method("finetune", epochs=2).results
    assert finetune.forgetting > 0.4
    assert default.results.forgetting < 0.1
    assert default.results.average_accuracy > max(0.85, frozen.average_accuracy - 0.02)
    assert generative.average_accuracy > frozen.average_accuracy - 0.03
    assert stale.average_accuracy > frozen.average_accuracy - 0.03
    assert frozen.average_accuracy > finetune.average_accuracy + 0.2
    assert default.results.synthetic
    assert wardround.load_model(default.model_path).synthetic
    measurements = measure_model(default.model_path, "test", image_count=10, seed=0)["all"]
    assert np.mean([is_hit for is_hit, *_ in measurements]) >= 0.7


def test_gate_keeps_better_encoder_and_records_both_scores(tmp_path):
    plan = {"settings": {"batch_size": 8, "learning_rate": 3e-3}}
    run = run_simulation(None, tmp_path, plan=plan, epochs=3, image_size=64)
    ledger = Ledger(tmp_path)
    teacher = ledger.read_setup().start
    for entry, task in zip(ledger.read_tasks(), run.results.tasks, strict=True):
        tied = task.gate.student_score == task.gate.teacher_score
        won = task.gate.student_score > task.gate.teacher_score or (
            tied and "did not" not in task.gate.reason
        )
        assert (task.gate.kept == "student") == won == (entry.encoder != teacher)
        teacher = entry.encoder


@pytest.mark.parametrize(
    ("score", "log_loss", "kept"),
    [
        (0.91, 9, "student"),
        (0.89, 0, "teacher"),
        (0.9, 0.9, "student"),
        (0.9, 1, "teacher"),
        (None, 0, "teacher"),
    ],
)
def test_select_model_log_loss_breaks_only_ties(score, log_loss, kept):
    student, teacher = (
        SimpleNamespace(score=s, log_loss=n) for s, n in [(score, log_loss), (0.9, 1)]
    )
    assert model_selection.select_model(student, teacher).kept == kept


@pytest.mark.parametrize("method", ["finetune", "mutual-distillation", "frozen"])
def test_evaluate_last_gives_same_final_scores_and_no_earlier_ones(images, tmp_path, method):
    plan = make_plan_keys(FIRST, SECOND, THIRD, ("west", "a"))
    plan["task"][-1]["evaluate_only"] = True
    each, last = (
        run_simulation(images, tmp_path / when, plan=plan, method=method, evaluate=when)
        for when in ("each", "last")
    )
    assert last.results.accuracy_matrix == [*[[None] * 4] * 3, each.results.accuracy_matrix[-1]]
    assert last.results.forgetting is None
    assert "No site or class is below its peak" not in last.report_path.read_text()
    assert last.results.calibration_error == pytest.approx(each.results.calibration_error)


@pytest.mark.parametrize(("device", "message"), [("gpu", "Use auto"), ("cuda:99", "cannot find")])
def test_simulate_unavailable_device_is_rejected(images, tmp_path, device, message):
    with pytest.raises(WardroundError, match=message):
        run_simulation(images, tmp_path, device=device)


def test_simulate_unknown_keyword_error_suggests_name(images, tmp_path):
    with pytest.raises(ConfigError, match=r"Unknown argument 'epoch'\. Did you mean 'epochs'"):
        run_simulation(images, tmp_path, epoch=2)


def test_simulate_different_test_images_give_same_model(images, tmp_path):
    other = shutil.copytree(images, tmp_path / "other")
    write_classes(other, "abcd", {"test": 9}, seed=1)
    first, second = (
        run_simulation(d, tmp_path / f"run-{d.name}", tasks="a,b/c,d") for d in (images, other)
    )
    assert first.model_path.read_bytes() == second.model_path.read_bytes()


def test_simulate_class_without_held_out_images_is_not_measured(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    shutil.rmtree(data / "val" / "c")
    shutil.rmtree(data / "test" / "c")
    results = run_simulation(data, tmp_path / "run", tasks="a,b/c").results
    assert results.tasks[1].gate.kept == "teacher"
    assert "no validation images of c" in results.tasks[1].gate.reason
    assert results.accuracy_matrix[1][1] is results.average_accuracy is None


def test_simulate_appended_task_trains_alone_and_gives_same_model(images, tmp_path):
    run_simulation(images, tmp_path / "extended", plan=make_plan_keys(FIRST, SECOND))
    callback = RecordingCallback()
    extended = run_simulation(
        images, tmp_path / "extended", plan=make_plan_keys(FIRST, SECOND, THIRD), callback=callback
    )
    whole = run_simulation(images, tmp_path / "whole", plan=make_plan_keys(FIRST, SECOND, THIRD))
    assert [step for step in callback.steps if "training" in step] == ["Task 3/3: training at east"]
    assert extended.model_path.read_bytes() == whole.model_path.read_bytes()


@pytest.mark.parametrize("refresh", [False, True])
def test_simulate_reads_earlier_training_images_only_with_refresh(
    images, tmp_path, monkeypatch, refresh
):
    run_simulation(images, tmp_path, plan=make_plan_keys(FIRST), refresh=refresh)
    opened = []

    def record_calls(module, name):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path: opened.append(Path(path)) or original(path))

    record_calls(decoding, "read_raster")
    record_calls(file_index, "hash_file")
    run_simulation(images, tmp_path, plan=make_plan_keys(FIRST, SECOND, THIRD), refresh=refresh)
    assert any(path.match("train/c/*") for path in opened)
    assert any(path.match("train/[ab]/*") for path in opened) == refresh


def test_simulate_without_refresh_task_uses_only_own_training_images(images, tmp_path, monkeypatch):
    callback, used, original = RecordingCallback(), set(), ImageCache.get

    def record_classes(self, split, spec):
        case = split.cases[0]
        if case.split == "train" and callback.steps[-1].startswith("Task"):
            used.add((callback.steps[-1][5], case.label))
        return original(self, split, spec)

    monkeypatch.setattr(ImageCache, "get", record_classes)
    run_simulation(
        images,
        tmp_path,
        plan=make_plan_keys(FIRST, SECOND, THIRD),
        refresh=False,
        callback=callback,
    )
    assert used == {("1", "a"), ("1", "b"), ("2", "c"), ("3", "d")}


class TestResume:
    @pytest.fixture
    def resume(self, images, tmp_path):
        self.data = shutil.copytree(images, tmp_path / "data")
        model = run_simulation(
            self.data, tmp_path / "run", plan=make_plan_keys(FIRST, SECOND)
        ).model_path
        before = model.read_bytes()
        yield lambda **options: run_simulation(
            self.data, tmp_path / "run", **{"plan": make_plan_keys(FIRST, SECOND), **options}
        )
        assert model.read_bytes() == before

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"epochs": 2}, "the setting epochs was 1 and is now 2"),
            ({"method": "frozen"}, "the setting method was mutual-distillation and is now frozen"),
            (
                {"plan": make_plan_keys(FIRST, SECOND, settings={"temperature": 3})},
                "settings.temperature",
            ),
            (
                {"plan": make_plan_keys(FIRST, THIRD)},
                r"task 2 was south \(c\) and is now east \(d\)",
            ),
            ({"plan": make_plan_keys(FIRST)}, "task 2 .* is now gone"),
        ],
    )
    def test_resume_changed_settings_are_rejected(self, resume, options, message):
        with pytest.raises(WardroundError, match=message):
            resume(**options)

    def test_resume_changed_data_is_rejected(self, resume):
        Image.fromarray(make_image("new")).save(self.data / "train" / "c" / "0.png")
        with pytest.raises(
            WardroundError, match=r"data behind task 2 has changed: 'c' at site south"
        ):
            resume()

    def test_resume_moved_and_renamed_data_is_accepted(self, resume):
        (self.data / "train" / "c" / "0.png").rename(self.data / "train" / "c" / "z.png")
        self.data = self.data.rename(self.data.with_name("moved"))
        assert resume().results.tasks_done == 2

    def test_resume_changed_code_is_accepted_only_with_new_version(self, resume, monkeypatch):
        monkeypatch.setattr(methods, "hash_method_code", lambda _: "0" * 64)
        with pytest.raises(WardroundError, match="code behind task 1 has changed"):
            resume()
        monkeypatch.setattr("wardround_client.methods.__version__", "99.0")
        assert resume().results.tasks_done == 2

    def test_resume_changed_defaults_are_accepted_only_with_new_version(self, resume, monkeypatch):
        original = methods.validate_settings
        monkeypatch.setattr(
            methods, "validate_settings", lambda m, s: original(m, {"temperature": 3, **s})
        )
        with pytest.raises(WardroundError, match=r"settings\.temperature"):
            resume()
        monkeypatch.setattr("wardround_client.methods.__version__", "99.0")
        with pytest.raises(WardroundError, match=r"settings\.temperature"):
            resume(plan=make_plan_keys(FIRST, SECOND, settings={"temperature": 4}))
        assert resume(backbone=None).results.settings.backbone == "test_resnet"


@pytest.mark.parametrize("method", ["finetune", "mutual-distillation"])
def test_simulate_nan_loss_commits_no_task(images, tmp_path, method):
    settings = {"learning_rate": 1e30, "batch_size": 4}
    with pytest.raises(WardroundError, match=r"NaN.*Lower learning_rate"):
        run_simulation(
            images, tmp_path, plan=make_plan_keys(FIRST, settings=settings), method=method
        )
    assert Ledger(tmp_path).read_tasks() == []
    assert not (tmp_path / "model.safetensors").exists()
    assert (
        run_simulation(
            images, tmp_path, plan=make_plan_keys(FIRST), method=method
        ).results.tasks_done
        == 1
    )


def test_simulate_grey_and_color_sites_share_classes_by_name(tmp_path):
    north = write_classes(tmp_path / "north", ["Normal", "cnv"], mode="L")
    south = write_classes(tmp_path / "south", ["normal", "dme"], {"": 30}, seed=1)
    results = run_simulation(None, tmp_path / "run", sites={"north": north, "south": south}).results
    assert results.classes == ("cnv", "Normal", "dme")
    assert results.per_class["Normal"].test_images == 12
    assert set(results.per_site["south"].per_class) == {"Normal", "dme"}


def test_simulate_npz_predict_reproduces_accuracy(tmp_path):
    arrays = {}
    for split, count in {"train": 30, "test": 12}.items():
        labels = np.arange(count) % 3
        arrays[f"{split}_labels"] = labels[:, None]
        arrays[f"{split}_images"] = [
            make_image(str(c), split, n)[..., 0] for n, c in enumerate(labels)
        ]
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    run = run_simulation(tmp_path / "set.npz", tmp_path / "run", tasks="0,1/2")
    labels = [p.label for p in wardround.load_model(run.model_path).predict(tmp_path / "set.npz")]
    correct_count = sum(label == str(n % 3) for n, label in enumerate(labels[30:]))
    assert correct_count / 12 == run.results.accuracy


def test_simulate_resnet18_weights_file_infers_backbone(images, tmp_path):
    file = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), file)
    options = {"weights": file, "pretrained": True, "method": "frozen", "backbone": None}
    run = run_simulation(images, tmp_path / "run", tasks="a,b", **options)
    assert run.results.settings.backbone == "resnet18.tv_in1k"


def test_simulate_weights_file_is_loaded_completely_or_rejected(images, tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    file = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(weights, file)
    options = {"weights": file, "pretrained": True, "method": "frozen"}
    model = ModelFile.read(run_simulation(images, tmp_path / "whole", **options).model_path)
    kernel = safetensors.torch.load(model.weights)["conv1.0.weight"]
    assert kernel.equal(weights["conv1.0.weight"].half())
    del weights["conv1.0.weight"]
    safetensors.torch.save_file(weights, file)
    with pytest.raises(WardroundError, match="not a whole safetensors file of test_resnet"):
        run_simulation(images, tmp_path / "partial", **options)
