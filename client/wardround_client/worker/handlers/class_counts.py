"""The handler of `coordinator inventory`."""

from wardround_client.data.catalog import Catalog
from wardround_client.privacy.release_filter import Result
from wardround_client.worker.handlers.context import JobContext
from wardround_common.protocol.class_counts import CountReply, CountRequest, PatientCounts


def handle_count(request: CountRequest, context: JobContext) -> Result:
    config = context.data.config
    # A new listing, which leaves that of a run in progress as it is.
    catalog = Catalog(config, context.data.directory)
    step = max(config.floor, config.evaluation_floor)

    def count_patients(name: str, split: str) -> int:
        units = {case.unit for case in catalog.get_cases(name) if case.split == split}
        return len(units) // step * step

    counts = tuple(
        PatientCounts(
            train=0 if config.evaluate_only else count_patients(name, "train"),
            test=count_patients(name, "test"),
        )
        for name in request.classes
    )
    return Result(CountReply(step=step, classes=counts))
