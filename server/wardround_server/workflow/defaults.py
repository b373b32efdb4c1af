"""Defaults that follow from the amount of data and from the sites' hardware."""

import math
from collections import defaultdict

from wardround_common.plan_options import POOLED
from wardround_common.preprocessing import Preprocessing
from wardround_common.protocol.geometry import ImageGeometry
from wardround_common.protocol.inventory import Cohort
from wardround_common.task_types import TASK_TYPES
from wardround_server.aggregation.data_inventory import DataInventory

SIZE_STEP_PX, _MIN_SIZE_PX, MAX_SIZE_PX = 32, 64, 224
# Differential privacy trains no encoder, and embeds each image once.
_FLOAT32_PIXEL_BUDGET, _FAST_PIXEL_BUDGET = 125_000_000, 312_500_000
# The number of images that a task should see, and the maximum number of epochs.
_PRETRAINED_SCHEDULE, _FROM_SCRATCH_SCHEDULE = (3000, 3), (220_000, 12)
_MIN_STOPPING_PATIENTS = 30


def list_geometries(inventory: DataInventory) -> list[ImageGeometry]:
    return [reply.geometry for reply in inventory.internal_replies if reply.geometry]


def select_private_image_size(inventory: DataInventory, preprocessing: Preprocessing) -> int:
    """Fit a pixel budget. Under differential privacy no site reports its images' side."""
    cohorts = inventory.get_training_cohorts(inventory.plan.tasks)
    image_count = sum(count_images(inventory, *item, preprocessing) for item in cohorts.items())
    is_fast = all(reply.has_fast_16_bit for reply in inventory.internal_replies)
    budget = _FAST_PIXEL_BUDGET if is_fast else _FLOAT32_PIXEL_BUDGET
    return round_size_down(math.sqrt(budget / image_count))


def round_size_down(size: float) -> int:
    """Round down to a multiple of 32, from 64 to 224 px."""
    return max(_MIN_SIZE_PX, int(min(size, MAX_SIZE_PX)) // SIZE_STEP_PX * SIZE_STEP_PX)


def count_images_per_case(preprocessing: Preprocessing) -> int:
    return preprocessing.slabs if preprocessing.field_mm else 1


def count_images(
    inventory: DataInventory, site: str, cohort: Cohort, preprocessing: Preprocessing
) -> int:
    images_per_case = inventory.replies[site].view_count * count_images_per_case(preprocessing)
    return inventory.count_training_images(site, cohort) * images_per_case


def can_stop_early(inventory: DataInventory, site: str, cohort: Cohort) -> bool:
    """Whether the site has enough validation patients, of at least two classes, to rank epochs."""
    task_type = TASK_TYPES[inventory.plan.task_type]
    groups: dict[int, list[int]] = defaultdict(list)
    for ref in cohort:
        count = inventory.get_class_inventory(site, ref.name).val_patients
        if count >= inventory.replies[site].evaluation_floor:
            groups[task_type.get_group_index(ref.index)].append(count)
    min_count = 0 if inventory.plan.method == POOLED else _MIN_STOPPING_PATIENTS
    return any(len(counts) > 1 and sum(counts) >= min_count for counts in groups.values())


def select_epoch_count(image_count: int, *, from_scratch: bool) -> int:
    target_count, max_epochs = _FROM_SCRATCH_SCHEDULE if from_scratch else _PRETRAINED_SCHEDULE
    return min(max_epochs, max(1, round(target_count / image_count)))


def select_epoch_limit(epochs: int, max_epochs: int | None) -> int | None:
    """Return the limit of a task that can stop early, or None if its `epochs` are fixed.

    Early stopping also limits memorisation, so it applies even if the budget adds no epoch.
    """
    limit = max(epochs, max_epochs) if max_epochs else 0
    return limit if limit > 1 else None
