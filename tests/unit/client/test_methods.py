"""Contract tests over every training method and each backbone family."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.lessons import TRAINING_METHODS, CancellingReporter, make_second_task
from support.samples import make_image
from wardround_client.learning import checkpoints
from wardround_client.learning.augmentation import augment_images
from wardround_client.learning.train_step import TrainStepRunner
from wardround_client.learning.training import train_student
from wardround_client.progress import JobCancelledError, ProgressReporter
from wardround_common.encoder import Encoder
from wardround_common.plan_options import Options
from wardround_server.workflow.backbones import create_initial_encoder

DEFAULT_TERMS = {
    "mutual-distillation": {"new", "mutual", "feature"},
    "generative-kd": {"triplet", "attention", "distance", "feature"},
    "lwf": {"cross_entropy", "soft"},
    "finetune": {"cross_entropy"},
    "fedavg": {"cross_entropy"},
}
ALL_TERMS_SETTINGS = {
    "mutual-distillation": {"stand_ins": True, "soft_weight": 1, "old_weight": 0},
    "generative-kd": {"local_triplets": False, "margin": 4, "covariance_weight": 1},
}


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_vit"])
@pytest.mark.parametrize("method", TRAINING_METHODS)
@pytest.mark.usefixtures("every_epoch_saved")
def test_train_student_changes_only_student_and_resumes_exactly(method, backbone, tmp_path):
    learner, data, request, teacher = make_second_task(method, backbone)
    before = teacher.dump()
    losses = train_student(
        learner, data, request, tmp_path / "uninterrupted" / "job", ProgressReporter()
    )
    assert [set(point) for point in losses] == [DEFAULT_TERMS[method]] * 3
    assert teacher.dump() == before != learner.student.dump()

    checkpoint = tmp_path / "interrupted" / "job"
    with pytest.raises(JobCancelledError):
        train_student(
            make_second_task(method, backbone)[0], data, request, checkpoint, CancellingReporter()
        )
    assert checkpoint.exists()
    resumed = make_second_task(method, backbone)[0]
    assert train_student(resumed, data, request, checkpoint, ProgressReporter()) == losses
    assert resumed.student.dump() == learner.student.dump()


@pytest.mark.parametrize("labels", [(2, 3), (2,)])
@pytest.mark.parametrize("method", TRAINING_METHODS)
def test_learner_each_loss_term_has_encoder_gradient(method, labels):
    learner, data, _, _ = make_second_task(
        method, labels=labels, **ALL_TERMS_SETTINGS.get(method, {})
    )
    with torch.no_grad():
        for parameter in learner.student.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    batch = data.load_batch(torch.arange(len(data)), torch.device("cpu"))
    learner.begin_step(0)
    first = next(learner.student.parameters())
    for name, term in learner(batch).items():
        (gradient,) = torch.autograd.grad(term, first, retain_graph=True)
        assert gradient.isfinite().all(), name
        assert gradient.any(), name


@pytest.mark.parametrize("method", TRAINING_METHODS)
def test_train_step_in_float16_does_not_skip_first_step(method):
    learner, data, *_ = make_second_task(method, "test_convnext", dtype=torch.half, augment=False)
    before = learner.student.dump()
    learner.begin_step(0)
    TrainStepRunner(learner).step(data.load_batch(torch.arange(6, 12), torch.device("cpu")), 1)
    assert learner.student.dump() != before


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):
        self.calls.append(
            (str(operation), [getattr(argument, "shape", None) for argument in arguments])
        )
        return operation(*arguments, **(keywords or {}))


@pytest.mark.parametrize("teacher_is_random", [False, True])
@pytest.mark.parametrize("method", TRAINING_METHODS)
def test_learner_step_meets_cuda_graph_requirements(method, teacher_is_random):
    """Each step runs the same operations, needs no host sync and updates its state in place."""
    options = {"dtype": torch.float32, "teacher_is_random": teacher_is_random}
    learner, data, *_ = make_second_task(method, **options, **ALL_TERMS_SETTINGS.get(method, {}))
    assert learner.is_replayable
    traces, addresses = [], []
    for rows in (torch.arange(6), torch.arange(6, 12)):
        learner.begin_step(0)
        batch = data.load_batch(rows, torch.device("cpu"))
        with OperationRecorder() as recorder:
            sum(learner(batch._replace(images=augment_images(batch.images))).values()).backward()
        learner.zero_grad()
        traces.append(recorder.calls)
        state = [*learner.state_dict().values(), *getattr(learner, "_round_tensors", ())]
        addresses.append([tensor.data_ptr() for tensor in state])
    assert traces[0] == traces[1]
    assert addresses[0] == addresses[1]
    host_operations = ("local_scalar", "lift_fresh", "nonzero.", "masked_select", "check_errors")
    names = {name for name, _ in traces[0] if "count_nonzero" not in name}
    assert not [name for name in names if any(word in name for word in host_operations)]


@pytest.mark.parametrize("method", ["mutual-distillation", "generative-kd"])
def test_learner_with_random_teacher_predicts_class_and_rotation(method):
    learner, data, *_ = make_second_task(method, teacher_is_random=True)
    batch, student_inputs, logits = data.load_batch(torch.arange(18), torch.device("cpu")), [], []
    learner.student.register_forward_pre_hook(lambda _, inputs: student_inputs.extend(inputs[0]))
    learner.classifier.register_forward_hook(lambda _, _inputs, output: logits.append(output))
    terms = learner(batch)
    rotations = [
        [original.rot90(k, (1, 2)).equal(image) for k in range(4)].index(True)
        for original, image in zip(batch.images, student_inputs, strict=True)
    ]
    assert set(rotations) == {0, 1, 2, 3}
    expected = torch.nn.functional.cross_entropy(
        logits[0], 4 * batch.labels + torch.tensor(rotations)
    )
    torch.testing.assert_close(terms, {"turns": expected})


def limit_memory(module, max_batch_size):
    def check(_, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    module.register_forward_pre_hook(check)


def test_train_step_out_of_memory_accumulates_same_gradient(tmp_path):
    def run_training(max_batch_size):
        options = {"batch_size": 18, "optimizer": "adadelta", "freeze_batch_norm": True}
        learner, data, request, _ = make_second_task("lwf", **options)
        learner.student.dtype = torch.float32
        limit_memory(learner.student, max_batch_size)
        losses = train_student(
            learner, data, request, tmp_path / str(max_batch_size) / "job", ProgressReporter()
        )
        return losses[-1], learner.classifier.weight.grad

    (full_loss, gradient), (accumulated_loss, accumulated_gradient) = (
        run_training(18),
        run_training(5),
    )
    assert accumulated_loss == pytest.approx(full_loss, rel=1e-4)
    assert torch.allclose(accumulated_gradient, gradient, atol=1e-5)
    with pytest.raises(torch.OutOfMemoryError):
        run_training(1)


def test_compute_features_out_of_memory_splits_batch():
    encoder = create_initial_encoder(Options(pretrained=False), "test_resnet", 32)
    pixels = np.stack([make_image("a", n) for n in range(7)])
    expected = encoder.compute_features(pixels)
    limit_memory(encoder, 2)
    assert encoder.compute_features(pixels) == pytest.approx(expected, abs=1e-5)


def test_mutual_distillation_uses_old_classes_only_with_stand_ins():
    def compute_loss(shift, **settings):
        learner, data, _, _ = make_second_task("mutual-distillation", mutual_weight=0, **settings)
        learner.classifier.data[:2] += shift * learner.classifier.data[2:]
        return learner(data.load_batch(torch.arange(len(data)), torch.device("cpu")))["new"].item()

    assert compute_loss(0) == compute_loss(3)
    assert compute_loss(0, stand_ins=True) < compute_loss(3, stand_ins=True)


def test_train_student_interpolates_weights_and_freezes_depthwise_filters(tmp_path):
    students = {}
    for share in (1, 0.25):
        learner, data, request, teacher = make_second_task(
            "lwf", "test_convnext", student_share=share
        )
        train_student(learner, data, request, tmp_path / str(share) / "job", ProgressReporter())
        students[share] = learner.student.state_dict()
    for name, teacher_tensor in teacher.state_dict().items():
        assert torch.allclose(
            students[0.25][name], teacher_tensor.lerp(students[1][name], 0.25), atol=1e-6
        )
        assert "conv_dw" not in name or students[1][name].equal(teacher_tensor)


@pytest.mark.parametrize("backbone", ["mobilenetv3_small_050", "resnet50", "vgg11"])
def test_train_student_supports_paper_backbone_families(backbone, tmp_path):
    learner, data, request, teacher = make_second_task(
        "mutual-distillation", backbone, batch_size=18
    )
    train_student(
        learner,
        data,
        request.model_copy(update={"epochs": 1}),
        tmp_path / "job",
        ProgressReporter(),
    )
    assert learner.student.dump() != teacher.dump()


def test_generator_increases_distance_without_updating_batch_norm():
    distances = []
    for steps in (0, 20):
        learner, *_ = make_second_task("generative-kd", generator_steps=steps)
        student = learner.student.train()
        with torch.no_grad():
            for parameter in student.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        before = student.dump()
        learner.begin_step(0)
        distances.append(learner._compute_distillation_terms()["distance"].item())
        assert student.dump() == before
    assert distances[1] > 1.05 * distances[0]


@pytest.mark.parametrize(
    "backbone",
    [
        "resnet18",
        "vgg11",
        "mobilenetv3_small_050",
        "vit_tiny_patch16_224",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_compute_features_width_matches_spec(backbone):
    encoder = create_initial_encoder(Options(pretrained=False), backbone, 64)
    features = encoder.compute_features(
        np.stack([make_image("a", side=64), make_image("b", side=64)])
    )
    assert features.shape == (2, encoder.spec.feature_width)
    assert len(encoder.spec.widths) >= 4
    assert backbone != "resnet18" or encoder.spec.feature_width == 1536


# In a DenseNet, a batch norm's input has other consumers.
@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_convnext", "test_vit", "test_efficientnet", "densenet121"]
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_prepare_for_inference_preserves_features(backbone, dtype, error):
    reference = create_initial_encoder(Options(pretrained=False), backbone, 32)
    for layer in reference.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for tensor in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
                tensor.data += 0.2 * torch.rand_like(tensor)
    optimized = Encoder.load(
        reference.spec, reference.dump(), torch.device("cpu"), dtype
    ).prepare_for_inference()
    pixels = np.stack([make_image("a"), make_image("b")])
    expected = reference.compute_features(pixels)
    assert backbone != "test_resnet" or "BatchNorm" not in str(optimized)
    assert np.linalg.norm(optimized.compute_features(pixels) - expected) < error * np.linalg.norm(
        expected
    )


def test_iter_case_features_with_hooked_backbone_keeps_batches_separate():
    encoder = create_initial_encoder(
        Options(pretrained=False), "legacy_xception", 128
    ).prepare_for_inference()
    assert hasattr(encoder.backbone, "hooks")
    pixels = np.stack([make_image(str(n), side=128) for n in range(64)])
    expected = np.concatenate([encoder.compute_features(part) for part in np.split(pixels, 4)])
    assert np.array_equal(np.concatenate([*encoder.iter_case_features(pixels[:, None])]), expected)


def test_should_save_large_model_only_after_enough_training_time():
    learner, *_ = make_second_task("finetune", "resnet18")
    assert not checkpoints.should_save(learner, 1)
    assert checkpoints.should_save(learner, 10)


@pytest.mark.parametrize(
    ("factor", "expected"), [(1, "float16"), (1e7, "float32"), (1e-6, "float32")]
)
def test_half_precision_dump_keeps_kernel_outside_float16_range(factor, expected):
    encoder = create_initial_encoder(Options(pretrained=False), "resnet18", 32)
    with torch.no_grad():
        encoder.backbone.conv1.weight.mul_(factor)
    assert (
        safetensors.numpy.load(encoder.dump(half_precision=True))["conv1.weight"].dtype == expected
    )
