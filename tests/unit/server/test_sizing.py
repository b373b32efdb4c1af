"""The sizing rule, at stated throughputs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.samples import make_plan_keys
from wardround_common.plan import make_plan
from wardround_common.preprocessing import Preprocessing
from wardround_common.protocol.inventory import ClassInventory
from wardround_common.protocol.messages import ImageGeometry, InventoryReply, MethodMetadata
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.schema import Settings, Throughput
from wardround_server.workflow.sizing import RunSizer
from wardround_server.workflow.throughput import quantize_throughput

SITES = ("north", "south")


def make_sizer(image_count, side, device="cpu", *, is_deployment=False, **keys):
    """Two sites with two classes each, which hold `image_count` training images in all."""
    train = image_count // 4
    counts = ClassInventory.model_construct(
        train=train,
        val=train // 5,
        val_patients=train // 5,
        test=train // 5,
        manifest="0" * 64,
        withheld=None,
    )
    reply = InventoryReply.model_construct(
        device=device,
        geometry=ImageGeometry(side_px=side, field_mm=None),
        evaluation_floor=3,
        method=MethodMetadata.model_construct(trains=keys.get("method") != "frozen"),
    )
    plan = make_plan(make_plan_keys(*((site, "ab") for site in SITES), **keys))
    classes = {(site, name): counts for site in SITES for name in "ab"}
    settings = Settings.model_construct(
        method=plan.method, pretrained=True, epochs=plan.epochs, preprocessing=Preprocessing()
    )
    return RunSizer(
        DataInventory(plan, dict.fromkeys(SITES, reply), classes), settings, is_deployment
    )


def state_throughput(rate):
    return dict.fromkeys(SITES, Throughput(device="cpu", images_per_second=rate))


def test_estimate_counts_training_probe_teacher_and_refresh():
    # Each site has 1,000 training, 200 validation and 200 test images.
    sizer = make_sizer(2000, 224)
    settings = sizer.select_unmeasured_settings().model_copy(update={"max_epochs": 10})
    training = 2 * (10 * (1000 + (512 + 200) / 3) + 1000 / 3)
    assert sizer.estimate_minutes(settings, state_throughput(8)) == pytest.approx(
        (training + (1400 + 2800) / 3) / 8 / 60
    )
    deployed = make_sizer(2000, 224, is_deployment=True)
    assert deployed.estimate_minutes(settings, state_throughput(8)) == pytest.approx(
        (training + 2 * 1400 / 3) / 8 / 60
    )


@pytest.mark.parametrize(
    ("count", "side", "device", "rate", "keys", "expected"),
    [
        (2_500, 144, "cpu", 8, {}, (128, 13, 1)),
        (2_500, 144, "cuda", 1024, {}, (224, 30, 2)),
        (45_000, 32, "cuda", 1024, {}, (224, 19, 2)),
        (45_000, 32, "cpu", 8, {}, (64, 2, 1)),
        (45_000, 32, "cpu", 4, {}, (48, 2, 1)),
        (45_000, 512, "cpu", 8, {}, (128, 1, 1)),
        (45_000, 512, "cpu", 8, {"time_budget_minutes": 30}, (64, 2, 1)),
        (45_000, 512, "cpu", 8, {"time_budget_minutes": 600}, (224, 5, 1)),
        (45_000, 32, "cuda", 1024, {"epochs": 40}, (128, None, 2)),
        (2_500, 144, "cpu", 8, {"image_size": 64}, (64, 30, 1)),
        (2_500, 144, "cpu", 8, {"method": "frozen"}, (128, None, 1)),
        (200, 2048, "cpu", 8, {}, (224, None, 1)),
    ],
)
def test_settings_follow_throughput_and_budget(count, side, device, rate, keys, expected):
    settings = make_sizer(count, side, device, **keys).fit_settings(state_throughput(rate))
    assert (settings.image_size, settings.max_epochs, settings.augmentation_strength) == expected


@pytest.mark.parametrize(
    ("count", "keys", "expected"),
    [(2_500, {}, (128, 10)), (10_000, {}, (128, 3)), (10_000, {"laps": 20}, (128, 20))],
)
def test_default_round_count_of_fedavg_fits_budget(count, keys, expected):
    settings = make_sizer(count, 144, method="fedavg", **keys).fit_settings(state_throughput(8))
    assert (settings.image_size, settings.rounds) == expected


@pytest.mark.parametrize(
    ("count", "keys", "expected"),
    [
        (2_500, {"image_size": 64, "epochs": 1}, False),
        (2_500, {"image_size": 64, "method": "frozen"}, False),
        (200, {"image_size": 64}, False),
        (2_500, {"epsilon": 8}, False),
        (2_500, {"image_size": 64}, True),
        (2_500, {"epochs": 1}, True),
    ],
)
def test_throughput_is_measured_only_if_it_decides_something(count, keys, expected):
    assert make_sizer(count, 144, **keys).needs_throughput == expected


@given(st.integers(40, 200_000), st.integers(28, 2048), st.integers(-2, 12), st.integers(1, 600))
def test_settings_fit_explicit_budget_or_are_smallest_and_say_so(count, side, exponent, minutes):
    sizer = make_sizer(count, side, time_budget_minutes=minutes)
    settings = sizer.fit_settings(throughput := state_throughput(2.0**exponent))
    is_over_budget = sizer.estimate_minutes(settings, throughput) > minutes
    assert ("but may take" in sizer.describe_fit(settings, throughput)) == is_over_budget
    assert not is_over_budget or (settings.image_size <= 64 and (settings.max_epochs or 0) <= 3)


def test_quantize_throughput_scales_by_pixels_and_ignores_noise():
    assert {quantize_throughput(rate, 112) for rate in (32, 40, 63.9)} == {8}
    assert quantize_throughput(0.3, 224) == 0.25
