"""`wardround dashboard`, `wardround compare` and `wardround log-metrics`."""

import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from wardround_server.log_file import LogLevel

LogLevelOption = Annotated[
    LogLevel, Option(case_sensitive=False, help="The lowest level written to DIR/coordinator.log.")
]
DashboardAddress = Annotated[
    str,
    Option(
        "--dashboard",
        metavar="HOST:PORT",
        help="The dashboard's address. Port 0 selects a free port. A non-loopback address "
        "requires a token.",
    ),
]
_RunDirectory = Annotated[Path, Argument(metavar="DIR", help="A run or coordinator directory.")]
ANY_LOCAL_PORT = "127.0.0.1:0"


def open_dashboard(
    directory: _RunDirectory,
    address: DashboardAddress = ANY_LOCAL_PORT,
) -> None:
    """Serve the dashboard of a running or finished run."""
    from wardround_server import http_server
    from wardround_server.views.dashboard import serve_dashboard

    with (
        http_server.open_listener(address, "--dashboard") as listener,
        serve_dashboard(directory, listener) as url,
    ):
        print(f"The dashboard is at {url}", flush=True)
        threading.Event().wait()


def compare_runs(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run directories.")],
) -> None:
    """Compare the settings and results of runs."""
    from wardround.cli import console
    from wardround_server.reporting.results_builder import read_results
    from wardround_server.storage.ledger import Ledger

    console.show_comparison({str(run): read_results(Ledger.open(run)) for run in runs})


def log_run_metrics(
    directory: _RunDirectory,
    tensorboard: Annotated[
        Path | None, Option(metavar="DIR", help="A TensorBoard log directory.")
    ] = None,
    mlflow: Annotated[
        str | None,
        Option(metavar="DIR|URI", help="A directory for mlflow.db, or an MLflow tracking URI."),
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="Log each new task until the run finishes or fails.")
    ] = False,
) -> None:
    """Log a run's metrics to TensorBoard or MLflow."""
    from wardround.tracking.exporter import log_metrics

    results = log_metrics(directory, tensorboard=tensorboard, mlflow=mlflow, watch=watch)
    print(f"Logged {results.tasks_done} of {results.tasks_planned} tasks.")
