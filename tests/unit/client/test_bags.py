"""Cases that are bags of instances: their features, batches, losses and heatmaps."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.lessons import TRAINING_METHODS, make_second_task
from support.samples import make_image
from wardround.inference.heatmap import compute_heatmap
from wardround.inference.overlay import render_overlay
from wardround_client import methods
from wardround_client.learning.finding_set import FindingSet
from wardround_client.learning.task_context import TrainingSet, make_lesson
from wardround_client.learning.train_step import TrainStepRunner
from wardround_common.encoder import extract_features
from wardround_common.models.head import Head
from wardround_common.models.pooling import PADDING, transform_instances
from wardround_common.plan_options import Options
from wardround_common.preprocessing import Preprocessing
from wardround_common.protocol.geometry import ImageGeometry, resolve_preprocessing
from wardround_server.workflow.backbones import create_initial_encoder

CPU = torch.device("cpu")
SIZES = [3, 1, 4, 2]
REDUCERS = {"mean": np.mean, "max": np.max}


def set_pooling(encoder, pooling):
    encoder.spec = encoder.spec.model_copy(update={"preprocessing": Preprocessing(pooling=pooling)})
    return encoder


def make_encoder(pooling):
    encoder = create_initial_encoder(Options(pretrained=False), "test_resnet", 32)
    return set_pooling(encoder, pooling)


def make_bags(label):
    return [np.stack([make_image(label, size, n) for n in range(size)]) for size in SIZES]


def embed_cases(encoder, cases):
    return np.concatenate(list(encoder.iter_case_features(cases)))


def make_training_set(encoder):
    groups = [make_bags("2"), make_bags("3")]
    features = [embed_cases(encoder, bags) for bags in groups]
    return TrainingSet([*map(np.concatenate, groups)], features, [2, 3], [4, 4], [SIZES] * 2)


@pytest.mark.parametrize("pooling", REDUCERS)
def test_iter_case_features_pools_each_feature_over_instances(pooling):
    encoder, bags = make_encoder(pooling), make_bags("a")
    expected = [REDUCERS[pooling](encoder.compute_features(bag), axis=0) for bag in bags]
    assert embed_cases(encoder, bags) == pytest.approx(np.array(expected), abs=1e-5)


@pytest.mark.parametrize("pooling", REDUCERS)
def test_iter_case_features_of_single_image_is_unchanged_by_pooling(pooling):
    encoder, bags = make_encoder(pooling), make_bags("a")
    expected = encoder.compute_features(np.concatenate(bags))[SIZES[0]]
    assert np.array_equal(embed_cases(encoder, bags)[1], expected)


@pytest.mark.parametrize("pooling", REDUCERS)
def test_encoder_on_padded_batch_gives_features_of_inference(pooling):
    encoder = make_encoder(pooling)
    batch = make_training_set(encoder).load_batch(torch.arange(8), CPU)
    assert batch.images.shape == (8, 4, 3, 32, 32)
    actual = extract_features(encoder(batch.images))
    assert torch.allclose(actual, batch.teacher_features, atol=1e-5)


def test_encoder_on_bag_has_gradient_of_pooled_features():
    encoder, generator = make_encoder("max"), torch.Generator().manual_seed(0)
    images = torch.rand(5, 3, 32, 32, generator=generator, requires_grad=True)
    weights = torch.randn(encoder.spec.feature_width, generator=generator)
    scores = (
        extract_features(encoder(images[None]))[0] @ weights,
        extract_features(encoder(images)).amax(dim=0) @ weights,
    )
    actual, expected = (torch.autograd.grad(score, images)[0] for score in scores)
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_transform_instances_keeps_padding():
    bags = torch.zeros(2, 3, 3, 4, 4)
    bags[0, 1:] = PADDING
    result = transform_instances(lambda images: images + 0.5, bags)
    assert result.mean(dim=(2, 3, 4)).tolist() == [[0.5, PADDING, PADDING], [0.5] * 3]


@pytest.mark.parametrize("teacher_is_random", [False, True])
@pytest.mark.parametrize("method", TRAINING_METHODS)
def test_learner_on_bags_ignores_instance_order_and_trains(method, teacher_is_random):
    options = {"dtype": torch.float32, "teacher_is_random": teacher_is_random, "batch_size": 15}
    template, _, request, teacher = make_second_task(method, **options)
    data = make_training_set(set_pooling(teacher, "max"))
    lesson, batch = make_lesson(request, teacher, data), data.load_batch(torch.arange(8), CPU)
    totals = []
    for images in (batch.images.flip(1), batch.images):
        torch.manual_seed(0)
        learner = methods.load_method(method).learner(template.settings, lesson)
        learner.begin_step(0)
        totals.append(sum(learner(batch._replace(images=images)).values()).item())
    assert totals[0] == pytest.approx(totals[1], rel=1e-3)
    assert learner.settings.batch_size == 6
    before = learner.student.dump()
    assert all(term.isfinite() for term in TrainStepRunner(learner).step(batch, 1).values())
    assert learner.student.dump() != before


def test_learner_with_large_bags_has_four_cases_per_batch():
    learner, *_ = make_second_task("finetune", batch_size=32)
    lesson = replace(learner.lesson, mean_bag_size=64)
    assert type(learner)(learner.settings, lesson).settings.batch_size == 4


@pytest.mark.parametrize("pooling", REDUCERS)
def test_heatmap_and_overlay_mark_deciding_slab(pooling):
    encoder, slabs = make_encoder(pooling), np.stack([make_image("a", n) for n in range(4)])
    normal = embed_cases(encoder, [slabs])
    slabs[2, 8:20, 8:20] = 255
    weight = np.concatenate([0 * normal, embed_cases(encoder, [slabs]) - normal])
    heatmap = compute_heatmap(encoder, Head(weight=weight, bias=np.zeros(2)), slabs, np.arange(2))
    assert heatmap.max(axis=(1, 2)).argmax() == 2
    overlay = render_overlay(slabs, heatmap, has_slice_channels=False)
    corners = [overlay.getpixel((448 * (n % 2), 224 * (n // 2))) for n in range(4)]
    assert [corner == (0, 220, 255) for corner in corners] == [False, False, True, False]


@pytest.mark.parametrize(
    ("keys", "geometry", "previous", "expected"),
    [
        ({}, {}, None, None),
        ({}, {"field_mm": (8, 8, 8)}, None, "max"),
        ({}, {"has_cine_loops": True}, None, "max"),
        ({"group_by": "study"}, {}, None, "max"),
        ({"pooling": "Mean"}, {"field_mm": (8, 8, 8)}, None, None),
        ({}, {}, Preprocessing(pooling="max"), "max"),
        ({}, {"field_mm": (8, 8, 8)}, Preprocessing(field_mm=(8, 8, 8)), None),
    ],
)
def test_resolve_preprocessing_selects_max_only_for_new_run_on_bags(
    keys, geometry, previous, expected
):
    site = ImageGeometry(**{"side_px": 64, "field_mm": None, **geometry})
    assert resolve_preprocessing(Preprocessing(**keys), [site], previous).pooling == expected


def test_finding_set_has_one_row_per_bag_with_known_finding():
    bags, features = make_bags("a"), np.arange(4, dtype=np.float32)[:, None]
    class_cases = {0: np.array([0]), 1: np.array([2, 3])}
    data = FindingSet(np.concatenate(bags), features, SIZES, class_cases)
    batch = data.load_batch(torch.arange(len(data)), CPU)
    assert batch.labels.tolist() == [[0], [1], [1]]
    assert batch.teacher_features.tolist() == [[0], [2], [3]]
    assert np.array_equal((255 * batch.images[1]).round().permute(0, 2, 3, 1), bags[2])
