"""Simulate every candidate with every seed and order, each in its own run directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

from wardround.benchmarking import plot
from wardround.benchmarking.summary import Row, build_csv_rows
from wardround.simulation.run import get_default_run_name, simulate
from wardround.simulation.scenario import Source, check_options
from wardround_client import methods as site_methods
from wardround_client.errors import SiteError
from wardround_common.errors import ConfigError
from wardround_common.io.csv_writer import write_csv
from wardround_common.io.locks import is_empty_directory
from wardround_common.plan import read_plan_file
from wardround_common.plan_options import POOLED
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.reporting.results import Results

DEFAULT_METHODS = ("mutual-distillation", "generative-kd", "frozen", POOLED)
MAX_RUNS = 1000
TABLE_FILE = "benchmark.csv"
PLOT_FILE = "benchmark.svg"
_RUNS_DIRECTORY = "trials"


@dataclass(frozen=True)
class Benchmark:
    """A finished benchmark: its directory and one summary row per candidate."""

    directory: Path
    rows: list[Row]


def benchmark(
    data: Source | None = None,
    *,
    methods: Sequence[str] = (),
    plans: Sequence[str | PathLike[str]] = (),
    seeds: int = 3,
    orders: int = 1,
    out: str | PathLike[str] | None = None,
    callback: RunCallback | None = None,
    **options: Any,
) -> Benchmark:
    """Compare each of `methods`, each of `plans`, or each method under each plan.

    Args:
        data: As for `simulate`.
        methods: Method names. Default, without `plans`: `DEFAULT_METHODS`.
        plans: TOML plan files.
        seeds: The number of seeds per order.
        orders: The number of class or site orders. The first is unshuffled.
        out: The output directory. Finished runs in it are verified and not repeated.
            Default: `runs/DATA-benchmark`.
        callback: Receives the events, steps and progress of every run.
        **options: Further keywords of `simulate`, applied to every run.

    Returns:
        The output directory and one summary row per candidate.

    Raises:
        ConfigError: A candidate is invalid, there are more than `MAX_RUNS` runs, or `out` holds
            something other than a benchmark.
        WardroundError: A run failed; see `simulate`.
    """
    candidates = _build_candidates(methods, list(map(Path, plans)))
    if min(seeds, orders) < 1:
        raise ConfigError(f"--seeds and --orders must be at least 1, got {seeds} and {orders}.")
    if (run_count := len(candidates) * seeds * orders) > MAX_RUNS:
        raise ConfigError(
            f"A benchmark takes at most {MAX_RUNS} runs, got {run_count}. "
            "Use fewer candidates, --seeds or --orders."
        )
    data_name = get_default_run_name(data, options.get("sites"))
    directory = Path(out or Path("runs", f"{data_name}-benchmark")).expanduser()
    if not (is_empty_directory(directory) or (directory / _RUNS_DIRECTORY).is_dir()):
        raise ConfigError(
            f"{directory} holds something other than a benchmark. "
            "Set --out to a new or empty directory."
        )
    callback = callback or RunCallback()
    results: dict[str, list[Results]] = {}
    # Candidates vary fastest, so that an interrupted benchmark still compares all of them.
    trials = list(product(range(seeds), range(orders), candidates.items()))
    for number, (seed, order, (candidate, keys)) in enumerate(trials, 1):
        callback.on_event(
            f"Run {number} of {len(trials)}: {candidate}, seed {seed}, order {order}."
        )
        run = simulate(
            data,
            plan=keys,
            seed=seed,
            order=order,
            in_process=True,
            out=directory / _RUNS_DIRECTORY / candidate / f"seed-{seed}-order-{order}",
            callback=callback,
            **options,
        )
        results.setdefault(candidate, []).append(run.results)
        rows = [Row.from_runs(name, runs) for name, runs in results.items()]
        write_csv(directory / TABLE_FILE, build_csv_rows(rows))
        plot.plot_accuracy_curves(rows, directory / PLOT_FILE)
    return Benchmark(directory, rows)


def _build_candidates(
    methods: Sequence[str], plans: Sequence[Path]
) -> Mapping[str, dict[str, Any]]:
    """Return each candidate's plan keys by name, validating all of them before the first run."""
    named_plans = [(plan.stem, read_plan_file(plan)) for plan in plans] or [("", {})]
    candidates = {}
    for (stem, plan), method in product(
        named_plans, methods or ([""] if plans else DEFAULT_METHODS)
    ):
        keys = plan | ({"method": method} if method else {})
        options = check_options(keys)
        try:
            site_methods.validate_settings(options.method, options.settings)
        except SiteError as error:
            raise ConfigError(f"{error.failure.message} {error.detail}".strip()) from error
        name = "+".join(filter(None, [stem, method and options.method]))
        if not name.strip("."):
            raise ConfigError(
                f"Invalid candidate name {name!r}. Name the method or rename the plan."
            )
        if name in candidates:
            raise ConfigError(f"Two candidates are named {name}. Remove or rename one.")
        candidates[name] = keys
    return candidates
