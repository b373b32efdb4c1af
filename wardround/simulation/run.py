"""`simulate`: create the site directories, connect the sites and run the plan."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from wardround.simulation import variants
from wardround.simulation.connection import connect_sites
from wardround.simulation.overrides import PlanSource, apply_overrides
from wardround.simulation.partitioning import Scenario
from wardround.simulation.run_directory import claim_run_directory
from wardround.simulation.scenario import ScenarioBuilder, Sites, Source, TaskList, check_options
from wardround_client.config import SiteConfig, SiteDirectory
from wardround_client.privacy.peers import PeerStore
from wardround_client.privacy.request_quota import RequestQuota
from wardround_client.readers import get_data_directory, partition_file
from wardround_client.readers.file_index import FileIndex
from wardround_common.errors import ConfigError, DataError, WardroundError, suggest_name
from wardround_common.names import MAX_CLASSES
from wardround_common.plan_options import MAX_TASKS, POOLED
from wardround_common.runtime.device_names import check_device_name
from wardround_common.runtime.prefetch import limit_blas_threads
from wardround_server import http_server
from wardround_server.log_file import LogLevel, log_to_directory
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.reporting.results import Results
from wardround_server.transport.site_client import SiteFailureError
from wardround_server.views.dashboard import serve_dashboard
from wardround_server.views.outputs import MODEL_FILE, REPORT_FILE, RESULTS_FILE
from wardround_server.workflow.coordinator import run_plan

# The user owns all the data, so `floor` only has to keep a class mean from being a single image.
_SITE_POLICY: dict[str, Any] = {
    "floor": 3,
    "max_model_mb": 1e5,
    "max_job_hours": 1e4,
    "max_tasks": MAX_TASKS,
    "max_rounds": MAX_TASKS,
    "max_classes": MAX_CLASSES,
}
_ERROR_TYPES = {"data": DataError, "method": ConfigError, "policy": ConfigError}


@dataclass(frozen=True)
class Run:
    """A finished simulation: its run directory and the contents of its `results.json`."""

    directory: Path
    results: Results

    @property
    def model_path(self) -> Path:
        return self.directory / MODEL_FILE

    @property
    def results_path(self) -> Path:
        return self.directory / RESULTS_FILE

    @property
    def report_path(self) -> Path:
        return self.directory / REPORT_FILE


def simulate(
    data: Source | None = None,
    *,
    tasks: TaskList | None = None,
    sites: Sites | None = None,
    plan: PlanSource | None = None,
    device: str = "auto",
    in_process: bool = False,
    out: str | PathLike[str] | None = None,
    dashboard: str | None = None,
    log_level: LogLevel = "info",
    callback: RunCallback | None = None,
    **overrides: Any,
) -> Run:
    """Train one model across simulated sites, or resume the run in `out`.

    Args:
        data: A directory, label sheet, `.npz` file or data set name. Without `data` or per-site
            data in `sites`, the sites hold synthetic phantoms.
        tasks: The classes of each site, as "a,b/c" or `[["a", "b"], ["c"]]`.
        sites: The number of sites to partition `data` among, or each site's data by site name.
        plan: A TOML plan file, or a mapping of its keys.
        device: "auto", "cpu", "cuda" or "cuda:N".
        in_process: Whether to call the sites directly instead of over Flower.
        out: The run directory. Default: `runs/DATA-METHOD`.
        dashboard: The HOST:PORT at which to serve the dashboard during the run.
        log_level: The lowest level written to `coordinator.log` in the run directory.
        callback: Receives events, steps and progress.
        **overrides: Keys of the plan (such as `method`, `backbone`, `weights`, `pretrained`,
            `image_size`, `epochs`, `laps`, `time_budget_minutes`, `seed`, `refresh`, `gate`,
            `evaluate`, `epsilon`) or of its `[simulation]` table (such as `sites_by`, `order`,
            `series`, `columns`, `labels`, `ignore_patient_ids`). Each replaces the value in `plan`,
            unless it is None.

    Returns:
        The run directory and the results.

    Raises:
        ConfigError: An argument or the plan is invalid, or conflicts with the run in `out`.
        DataError: The data is missing or unreadable, or leaves a site without images.
        WardroundError: A site failed, or `out` is unusable. The other errors subclass it.
    """
    plan_keys = apply_overrides(plan, overrides)
    options, device = check_options(plan_keys), check_device_name(device)
    if log_level not in (levels := get_args(LogLevel)):
        raise ConfigError(f"Invalid log_level {log_level!r}. {suggest_name(log_level, levels)}")
    default_directory = Path("runs", f"{get_default_run_name(data, sites)}-{options.method}")
    directory = Path(out or default_directory).expanduser()
    for source in sites.values() if isinstance(sites, Mapping) else [data] if data else []:
        _check_outside_data(directory, source)
    callback = callback or RunCallback()
    with claim_run_directory(directory) as ledger, limit_blas_threads(), ExitStack() as stack:
        stack.enter_context(log_to_directory(directory, log_level))
        if dashboard:
            listener = stack.enter_context(http_server.open_listener(dashboard, "--dashboard"))
            url = stack.enter_context(serve_dashboard(directory, listener))
            callback.on_event(f"The dashboard is at {url}")
        callback.on_step("Listing the data")
        file_index = FileIndex(directory / "sites" / ".fingerprints.json")
        builder = ScenarioBuilder({**plan_keys, "seed": options.seed}, directory, file_index)
        scenario = builder.build_scenario(data, tasks, sites)
        file_index.save()
        if options.method == POOLED:
            scenario = variants.make_pooled_scenario(scenario)
        for note in builder.notes:
            callback.on_event(note)
        site_directories = _create_site_directories(directory / "sites", scenario, device)
        for site_directory in () if ledger.count_tasks() else site_directories.values():
            # Nothing was published, so a first attempt with other settings costs no budget.
            site_directory.privacy_budget.unlink(missing_ok=True)
        callback.on_step("Starting the sites")
        try:
            connection = connect_sites(ledger, site_directories, callback, in_process=in_process)
            with connection as (transport, tracker):
                results = run_plan(scenario.plan, ledger, transport, tracker)
        except SiteFailureError as error:
            raise _add_site_details(error, site_directories[error.site]) from error
        for site_directory in site_directories.values():
            shutil.rmtree(site_directory.cache, ignore_errors=True)
    return Run(directory, results)


def get_default_run_name(data: Source | None, sites: Sites | None) -> str:
    """Return the DATA part of a default output directory's name."""
    return Path(data).stem if data else "sites" if isinstance(sites, Mapping) else "synthetic"


def _check_outside_data(directory: Path, source: Source) -> None:
    data_directory = get_data_directory(Path(source).expanduser())
    if directory.resolve().is_relative_to(data_directory.resolve()):
        raise ConfigError(
            f"The run directory {directory} is inside the data directory of {source}. "
            "Set --out to a directory outside it."
        )


def _create_site_directories(
    parent: Path, scenario: Scenario, device: str
) -> dict[str, SiteDirectory]:
    settings = {**_SITE_POLICY, "methods": (scenario.plan.method,), "device": device}
    settings |= {"max_epsilon": scenario.plan.epsilon, "task_type": scenario.plan.task_type}
    directories = {}
    for name, cases in scenario.shares.items():
        if not cases:
            raise DataError(f"Site {name} is assigned no images. Use fewer sites or more data.")
        directory = directories[name] = SiteDirectory((parent / name).absolute())
        partition_path = directory.root / f"data{partition_file.SUFFIX}"
        directory.create()
        directory.write_config(SiteConfig(name=name, data=partition_path, **settings))
        shutil.rmtree(directory.cohorts, ignore_errors=True)
        directory.crash_counter.unlink(missing_ok=True)
        PeerStore(directory).clear()
        RequestQuota(directory).clear()
        partition_file.write_partition(partition_path, cases)
    return directories


def _add_site_details(error: SiteFailureError, directory: SiteDirectory) -> WardroundError:
    """Append the details that a site withholds from the coordinator: here one user runs both."""
    details = directory.last_error.read_text("utf-8") if directory.last_error.exists() else ""
    if error.failure.code == "internal":
        details += f"\nSee {directory.log}."
    error_type = _ERROR_TYPES.get(error.failure.code, WardroundError)
    return error_type(f"{error}\n{details}".strip())
