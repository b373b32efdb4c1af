"""GPU results compared with CPU results. These tests need neither Flower nor a download."""

import gc

import numpy as np
import pytest
import torch

import wardround
from support.lessons import TRAINING_METHODS, CancellingReporter, make_second_task
from support.samples import make_image, run_simulation
from wardround_client.learning.cuda_graphs import use_capture_stream
from wardround_client.learning.train_step import TrainStepRunner
from wardround_client.learning.training import train_student
from wardround_client.progress import JobCancelledError, ProgressReporter
from wardround_common.encoder import Encoder
from wardround_common.plan_options import Options
from wardround_server.workflow.backbones import create_initial_encoder

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
GPU = torch.device("cuda")
# No augmentation, since each device has its own RNG. There are two batch sizes and short rounds.
BASE_SETTINGS = {"augment": False, "batch_size": 5, "learning_rate": 1e-4}
METHOD_SETTINGS = {"generative-kd": {"student_steps": 3, "covariance_weight": 0.1}}


def run_training(directory, method, *, replayed=True, reporter=None, **options):
    """Return the total losses and the change of each weight."""
    settings = BASE_SETTINGS | METHOD_SETTINGS.get(method, {}) | options
    learner, data, request, teacher = make_second_task(method, **settings)
    learner.is_replayable = replayed
    request = request.model_copy(update={"epochs": 6})
    losses = train_student(
        learner, data, request, directory / "job", reporter or ProgressReporter()
    )
    pairs = zip(learner.student.parameters(), teacher.parameters(), strict=True)
    deltas = torch.cat([(student - initial).flatten() for student, initial in pairs])
    return [sum(point.values()) for point in losses], deltas.detach().cpu()


def assert_similar(actual, expected, error, min_similarity):
    assert actual[0] == pytest.approx(expected[0], abs=error * max(expected[0]))
    assert torch.cosine_similarity(actual[1], expected[1], dim=0) > min_similarity
    assert actual[1].norm() == pytest.approx(expected[1].norm(), rel=0.2)


@pytest.mark.parametrize(
    ("dtype", "error", "min_similarity"),
    [(torch.float32, 0.02, 0.95), (torch.bfloat16, 0.15, 0.7), (torch.half, 0.3, 0.7)],
)
@pytest.mark.parametrize("method", TRAINING_METHODS)
def test_training_on_gpu_matches_cpu(method, dtype, error, min_similarity, tmp_path):
    cpu = run_training(tmp_path / "cpu", method, backbone="test_convnext", dtype=torch.float32)
    gpu = run_training(tmp_path / "gpu", method, backbone="test_convnext", device=GPU, dtype=dtype)
    assert_similar(gpu, cpu, error, min_similarity)


# Adam on a random ResNet amplifies rounding errors, so that even two eager runs diverge.
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adam", "backbone": "test_convnext"},
        {"optimizer": "adadelta", "backbone": "test_resnet", "learning_rate": 0.05},
    ],
)
@pytest.mark.parametrize("method", TRAINING_METHODS)
@pytest.mark.usefixtures("every_epoch_saved")
def test_cuda_graph_training_after_resume_matches_eager(method, options, tmp_path):
    options = {"device": GPU, "dtype": torch.float32, **options}
    reference = run_training(tmp_path / "reference", method, replayed=False, **options)
    with pytest.raises(JobCancelledError):
        run_training(tmp_path / "replayed", method, reporter=CancellingReporter(), **options)
    assert_similar(run_training(tmp_path / "replayed", method, **options), reference, 0.02, 0.95)


@pytest.mark.parametrize("teacher_is_random", [False, True])
@pytest.mark.parametrize("method", TRAINING_METHODS)
def test_cuda_graph_step_needs_no_sync_and_resamples_augmentation(method, teacher_is_random):
    options = {"teacher_is_random": teacher_is_random, "learning_rate": 1e-30}
    learner, data, *_ = make_second_task(method, device=GPU, **options)
    calls, totals = [], []
    learner.register_forward_hook(lambda *_: calls.append(None))
    with use_capture_stream(GPU):
        runner = TrainStepRunner(learner)
        for step in range(8):
            learner.begin_step(step)
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            try:
                totals.append(sum(runner.step(data.load_batch(torch.arange(18), GPU), 1).values()))
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert len(calls) == 3
    assert len({total.item() for total in totals}) == 8


@pytest.mark.parametrize("backbone", ["resnet18", "test_convnext", "test_vit"])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-5), (torch.bfloat16, 0.03)])
def test_features_on_gpu_match_cpu(backbone, dtype, error):
    reference = create_initial_encoder(Options(pretrained=False), backbone, 32)
    optimized = Encoder.load(reference.spec, reference.dump(), GPU, dtype).prepare_for_inference()
    pixels = np.stack([make_image("a", n) for n in range(20)])
    expected = reference.compute_features(pixels)
    assert np.linalg.norm(optimized.compute_features(pixels) - expected) < error * np.linalg.norm(
        expected
    )


def test_training_out_of_gpu_memory_uses_micro_batches(tmp_path, caplog):
    learner, data, request, _ = make_second_task("lwf", "resnet18", device=GPU, batch_size=18)
    learner.student.register_forward_pre_hook(
        lambda _, inputs: torch.nn.functional.interpolate(inputs[0], 1024)
    )
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(GPU).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 3e9) / total)
    try:
        with caplog.at_level("INFO"):
            losses = train_student(learner, data, request, tmp_path / "job", ProgressReporter())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in caplog.text
    assert len(losses) == 3


@pytest.mark.parametrize("method", ["mutual-distillation", "generative-kd"])
def test_simulation_on_gpu_releases_memory_and_model_runs_on_cpu(images, tmp_path, method):
    options = {"method": method, "backbone": "resnet18", "epochs": 4, "gate": False}
    reserved_bytes = []
    for name in ("first", "second"):
        run = run_simulation(images, tmp_path / name, tasks="a,b/c,d", device="cuda:0", **options)
        reserved_bytes.append(torch.cuda.memory_reserved())
    # Only cuBLAS's per-stream workspace remains allocated.
    assert reserved_bytes[1] <= reserved_bytes[0] < 400e6
    assert {task.device for task in run.results.tasks} == {"cuda"}
    assert run.results.average_accuracy > 0.9
    on_cpu, on_gpu = (
        [[*row.probabilities.values()] for row in model.predict(images / "test")]
        for model in (wardround.load_model(run.model_path, device) for device in ("cpu", "cuda"))
    )
    assert np.array(on_gpu) == pytest.approx(np.array(on_cpu), abs=1e-3)
