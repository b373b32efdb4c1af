"""Handlers for the start and the end of a run."""

import logging
from statistics import median_high
from typing import Any

import torch

from wardround_client import methods
from wardround_client.data import layout_checks
from wardround_client.data.geometry import measure_geometry
from wardround_client.privacy.release_filter import Result
from wardround_client.readers import validation
from wardround_client.worker.handlers.context import JobContext
from wardround_common.errors import format_list
from wardround_common.io.atomic_write import write_file
from wardround_common.models.model_file import ModelFile
from wardround_common.names import normalize_name
from wardround_common.protocol.base import EmptyReply
from wardround_common.protocol.inventory import describe_withholding
from wardround_common.protocol.messages import (
    InventoryReply,
    InventoryRequest,
    PrepareRequest,
    SaveModelRequest,
    list_weight_digests,
)
from wardround_common.runtime.devices import find_gpu_fallback_cause, select_fast_dtype

logger = logging.getLogger(__name__)


def describe_site(request: InventoryRequest, context: JobContext) -> dict[str, Any]:
    """Return the fields of InventoryReply that depend on no patient's data."""
    data = context.data
    if gpu_failure := find_gpu_fallback_cause(data.config.device):
        logger.warning("The GPU is not used. %s", gpu_failure)
    layout_checks.check_site_options(data.config, request.preprocessing)
    return {
        "version": methods.get_method_version(request.method),
        "device": data.device.type,
        "gpu_problem": gpu_failure.problem if gpu_failure else None,
        "has_fast_16_bit": select_fast_dtype(data.device) != torch.float32,
        "identity": context.keyring.identity,
        "floor": data.config.floor,
        "evaluation_floor": data.config.evaluation_floor,
        "method": methods.describe_method(request.method, request.settings),
    }


def handle_inventory(request: InventoryRequest, context: JobContext) -> Result:
    data = context.data
    data.invalidate_catalog()
    site_fields, catalog = describe_site(request, context), data.catalog
    inventories = tuple(map(catalog.select_snapshot, request.classes))
    logger.info("Starting a run of %s.", request.method)
    requested = {normalize_name(item.name) for item in request.classes}
    if unused := [name for name in catalog.list_labels() if normalize_name(name) not in requested]:
        logger.info("The plan does not ask this site for: %s.", format_list(unused))
    for note in catalog.notes:
        logger.info("%s", note)
    for item, inventory in zip(request.classes, inventories, strict=True):
        if inventory and (reason := describe_withholding(inventory, data.config.floor)):
            logger.info("The class %r is %s.", item.name, reason)
    cases = catalog.list_cases(item.name for item in request.classes)
    layout_checks.check_required_sequences(cases, layout := request.preprocessing)
    reply = InventoryReply(
        **site_fields,
        classes=inventories,
        has_patient_ids=all(case.patient for case in cases),
        geometry=measure_geometry(cases, layout.sequences) if request.measure_images else None,
        view_count=median_high([len(case.views) for case in cases] or [1]),
        overlaps={kind: len(found) for kind, found in validation.find_overlaps(cases).items()},
    )
    return Result(reply)


def handle_prepare(request: PrepareRequest, context: JobContext) -> Result:
    data = context.data
    splits = [
        *data.catalog.get_splits(request.training, "train"),
        *data.catalog.get_splits(request.evaluation, "val"),
        *data.catalog.get_splits(request.evaluation, "test"),
    ]
    data.weights.pin(list_weight_digests(request))
    data.prepare_caches(splits, request.spec, context.reporter)
    return Result(EmptyReply())


def handle_save_model(request: SaveModelRequest, context: JobContext) -> Result:
    weights, path = context.data.weights.read(request.encoder.weights), context.data.directory.model
    write_file(path, ModelFile(request.card, weights, request.head, request.reference).encode())
    logger.info("The run is finished. The final model is %s.", path)
    return Result(EmptyReply())
