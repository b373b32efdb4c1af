"""The command line. Commands import their dependencies lazily, so that --help is fast."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wardround.cli import coordinator, model, runs, simulate, site, site_consent
from wardround_common import __version__
from wardround_common.runtime.tuning import tune_main_process

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

app.command("simulate")(simulate.run_simulation)
app.command("benchmark")(simulate.run_benchmark)
app.command("predict")(model.predict_labels)
app.command("evaluate")(model.evaluate_model)
app.command("export")(model.export_model)
app.command("dashboard")(runs.open_dashboard)
app.command("compare")(runs.compare_runs)
app.command("log-metrics")(runs.log_run_metrics)
app.add_typer(coordinator.app, name="coordinator")
site.app.command("withdraw")(site_consent.withdraw_patient)
site.app.command("accept-history-loss")(site_consent.accept_history_loss)
app.add_typer(site.app, name="site")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"wardround {__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Federated continual learning of one image classifier across hospitals."""


@app.command("health")
def check_health(directory: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Exit with 0 if the coordinator or site in DIR is serving, for container health checks."""
    from wardround_common.runtime.health import is_healthy

    if not is_healthy(directory / "flower"):
        sys.exit(f"No coordinator or site is serving in {directory}.")


def main() -> None:
    # Handle a service manager's SIGTERM like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tune_main_process()
    try:
        app()
    except OSError as error:
        sys.exit(f"Error: cannot use {error.filename or 'a file'}: {error.strerror or error}.")
    except Exception as error:
        from wardround_common.errors import WardroundError

        if not isinstance(error, WardroundError):
            raise
        sys.exit(f"Error: {error}")
