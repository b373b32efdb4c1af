"""Give a run the default settings of a stated CPU, on whichever device trains it."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from wardround_server.storage.schema import Throughput
from wardround_server.workflow import run_config
from wardround_server.workflow.sizing import RunSizer


def add_cpu_rate_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu-rate",
        type=float,
        help="size the runs for CPUs that train on this many images a second at 224 px",
    )


@contextmanager
def override_cpu_rate(images_per_second: float | None) -> Iterator[None]:
    """Replace the sites' measured throughput and device type, unless the rate is None."""

    def collect_throughput(_sites, sizer, *_):
        throughput = Throughput(device="cpu", images_per_second=images_per_second)
        return dict.fromkeys(sizer.workload.sites, throughput)

    if images_per_second is None:
        yield
        return
    with (
        patch.object(run_config, "collect_throughput", collect_throughput),
        patch.object(RunSizer, "_has_only_gpus", False),
    ):
        yield
