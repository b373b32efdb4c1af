"""`wardround simulate` and `wardround benchmark`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from wardround.cli.runs import ANY_LOCAL_PORT, DashboardAddress, LogLevelOption
from wardround.cli.simulation_options import (
    METHODS_HELP,
    Data,
    add_shared_options,
    make_site_option,
    make_training_option,
    to_api_keywords,
)

_CANDIDATES_PANEL = "Candidates"
_INTERRUPT_MESSAGE = "Stopped. Run the same command again to resume."


@add_shared_options
def run_simulation(
    data: Data = None,
    plan: Annotated[Path | None, make_site_option("A TOML plan.", "FILE")] = None,
    order: Annotated[
        int | None,
        make_site_option("Seed of a shuffle of the classes, or else the sites. 0: none.", "N"),
    ] = None,
    method: Annotated[
        str | None, make_training_option(f"{METHODS_HELP} Default: the first.", "NAME")
    ] = None,
    seed: Annotated[int | None, make_training_option("Random seed. Default: 0.", "N")] = None,
    in_process: Annotated[
        bool, Option("--in-process", help="Call the sites directly, without Flower.")
    ] = False,
    dashboard: DashboardAddress = ANY_LOCAL_PORT,
    log_level: LogLevelOption = "info",
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="The run directory to create or resume. Default: runs/DATA-METHOD."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Train one model across simulated sites, over Flower."""
    from wardround.cli import console
    from wardround.simulation.run import simulate

    keywords = to_api_keywords(options)
    with console.show_progress(on_interrupt=_INTERRUPT_MESSAGE) as callback:
        run = simulate(
            data,
            plan=plan,
            order=order,
            method=method,
            seed=seed,
            in_process=in_process,
            dashboard=dashboard,
            log_level=log_level,
            out=out,
            callback=callback,
            **keywords,
        )
    console.show_results(run.results, run.directory)


@add_shared_options
def run_benchmark(
    data: Data = None,
    methods: Annotated[
        list[str] | None,
        Option(
            "--method",
            metavar="NAME",
            help=f"{METHODS_HELP} Repeatable. Default: the first two and the last two.",
            rich_help_panel=_CANDIDATES_PANEL,
        ),
    ] = None,
    plans: Annotated[
        list[Path] | None,
        Option(
            "--plan",
            metavar="FILE",
            help="A TOML plan. Repeatable.",
            rich_help_panel=_CANDIDATES_PANEL,
        ),
    ] = None,
    seeds: Annotated[
        int, Option(metavar="N", help="Seeds per order.", rich_help_panel=_CANDIDATES_PANEL)
    ] = 3,
    orders: Annotated[
        int,
        Option(
            metavar="N",
            help="Orders of the classes, or else of the sites. The first is unshuffled.",
            rich_help_panel=_CANDIDATES_PANEL,
        ),
    ] = 1,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="The directory to create or resume. Default: runs/DATA-benchmark."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Compare methods on your data, over seeds and class orders."""
    from wardround.benchmarking.trials import benchmark
    from wardround.cli import console

    keywords = to_api_keywords(options)
    with console.show_progress(on_interrupt=_INTERRUPT_MESSAGE) as callback:
        result = benchmark(
            data,
            methods=methods or (),
            plans=plans or (),
            seeds=seeds,
            orders=orders,
            out=out,
            callback=callback,
            **keywords,
        )
    console.show_benchmark(result)
