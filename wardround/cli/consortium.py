"""The `wardround coordinator` commands that plan a study and change its course."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from wardround.cli.coordinator_arguments import Directory, Site, open_directory

if TYPE_CHECKING:
    from wardround_server.reporting.class_count_table import ClassCountTable

app = typer.Typer()

_CHANGE_TIMEOUT_S = 120


@app.command()
def inventory(
    directory: Directory,
    classes: Annotated[str, Option(metavar="A,B,C", help="The class names to ask for.")],
    timeout: Annotated[float, Option(min=0, help="Seconds to wait for the sites.")] = 120,
) -> None:
    """Show how many patients of each class each site holds. Needs `coordinator start` running."""
    from wardround_common.errors import ConfigError
    from wardround_common.io.locks import is_directory_locked
    from wardround_server.workflow.class_counter import request_class_counts

    ledger = open_directory(directory).ledger
    if not is_directory_locked(directory):
        raise ConfigError(
            "The coordinator is not running, so it cannot reach the sites. In another terminal, "
            f"run: wardround coordinator start {directory} --stay\nIt needs no plan."
        )
    if not (table := request_class_counts(ledger, classes.split(","), timeout)):
        raise ConfigError(
            f"The coordinator did not take up the request within --timeout {timeout:g}. "
            f"Check it with: wardround coordinator status {directory}"
        )
    if not table.sites:
        raise ConfigError("No site has joined yet. Invite one with: wardround coordinator invite")
    _print_table(table)
    if problems := table.list_problems():
        print(*problems, "The dashboard shows replies that arrive later.", sep="\n")
        raise typer.Exit(1)


@app.command()
def rollback(
    directory: Directory,
    to_task: Annotated[int, Option(metavar="N", help="The last task to keep; 0 keeps none.")],
) -> None:
    """Resume from an earlier task's model. The later tasks' models stay in the history."""
    _submit_change(directory, kind="rollback", task_count=to_task)


@app.command()
def remove(
    directory: Directory,
    site: Site,
    yes: Annotated[bool, Option("--yes", help="Remove it without a prompt.")] = False,
) -> None:
    """Retire a site, delete every model that it influenced, and retrain without it."""
    from wardround_server.identity.membership import Membership

    if not yes and site in Membership(open_directory(directory).ledger).list_statuses():
        prompt = f"Retire {site} and delete every model that it influenced? This cannot be undone."
        typer.confirm(prompt, abort=True)
    _submit_change(directory, kind="remove", site=site)


@app.command()
def accept(directory: Directory) -> None:
    """Commit the contribution that failed its check, after all."""
    _submit_change(directory, kind="accept")


@app.command()
def skip(directory: Directory) -> None:
    """Continue without the contribution that failed its check."""
    _submit_change(directory, kind="skip")


def _submit_change(directory: Path, **fields: Any) -> None:
    from wardround_common.io.locks import is_directory_locked
    from wardround_server.workflow.changes import ChangeRequest, submit_change

    ledger = open_directory(directory).ledger
    if not (description := submit_change(ledger, ChangeRequest(**fields), _CHANGE_TIMEOUT_S)):
        print(f"The change is still queued. See: wardround coordinator status {directory}")
        raise typer.Exit(1)
    print(description)
    if not is_directory_locked(directory):
        print(f"Next: wardround coordinator start {directory}")


def _print_table(table: ClassCountTable) -> None:
    from rich import box
    from rich.table import Column, Table

    from wardround.cli.console import create_console

    columns = (Column(site, justify="right", overflow="fold") for site in table.sites)
    view = Table(Column("Class", overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for row in table.format_rows():
        view.add_row(*row)
    create_console().print(view)
    print(table.legend)
