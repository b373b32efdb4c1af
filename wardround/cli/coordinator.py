"""`wardround coordinator ...`."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from wardround.cli import consortium
from wardround.cli.coordinator_arguments import Directory, Site, open_directory
from wardround.cli.runs import ANY_LOCAL_PORT, DashboardAddress, LogLevelOption
from wardround_server.log_file import log_to_directory

app = typer.Typer(no_args_is_help=True, help="Run a federation.")
app.add_typer(consortium.app)

NewAddress = Annotated[
    str | None, Option(metavar="HOST:PORT", help="A new address, for sites to put in site.toml.")
]


@app.command()
def init(
    directory: Directory,
    address: Annotated[str, Option(metavar="HOST:PORT", help="The address that sites connect to.")],
) -> None:
    """Create a federation, with its own certificate authority."""
    from wardround_server.directory import CoordinatorDirectory

    CoordinatorDirectory.create(directory, address)
    print(f"Created {directory}. Next: wardround coordinator invite {directory} SITE --out FILE")


@app.command()
def invite(
    directory: Directory,
    site: Site,
    out: Annotated[Path, Option(metavar="FILE", help="The invitation file to write.")],
    hours: Annotated[float, Option(min=0, max=24 * 366, help="Hours until it expires.")] = 168,
) -> None:
    """Write a single-use invitation for a site."""
    invitation = open_directory(directory).invite(site, out, timedelta(hours=hours))
    print(
        f"Wrote {out}, valid until {invitation.expires:%F %R} UTC. Send it as you would a "
        f"password.\nOnce the coordinator is started, the site runs: wardround site join "
        f"{out.name} DIR --data PATH"
    )


@app.command()
def start(
    directory: Directory,
    plan: Annotated[
        Path | None, Option(metavar="FILE", help="Default: DIR/plan.toml, else the last plan run.")
    ] = None,
    stay: Annotated[
        bool, Option("--stay", help="Keep serving after the plan ends or fails; reload plan edits.")
    ] = False,
    dashboard: DashboardAddress = ANY_LOCAL_PORT,
    trust_network: Annotated[
        bool,
        Option("--trust-network", help="No token: only this machine can reach --dashboard."),
    ] = False,
    log_level: LogLevelOption = "info",
) -> None:
    """Serve the sites and run the plan, resuming after its last committed task."""
    from wardround.cli import console
    from wardround_server import http_server
    from wardround_server.service import Service
    from wardround_server.views import dashboard as dashboard_view

    coordinator_directory = open_directory(directory)
    with (
        log_to_directory(directory, log_level),
        console.show_progress(on_interrupt="Stopped. Start again to resume.") as callback,
        http_server.open_listener(dashboard, "--dashboard") as listener,
        dashboard_view.serve_dashboard(directory, listener, trusted=trust_network) as url,
    ):
        callback.on_event(f"The dashboard is at {url}")
        results = Service(coordinator_directory, plan, callback, stay=stay).run()
    console.show_results(results, directory)


@app.command()
def status(
    directory: Directory,
    json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    watch: Annotated[bool, Option("--watch", help="Follow the run until it ends.")] = False,
    check: Annotated[
        bool, Option("--check", help="Exit with 3 while it runs, and 4 while it waits.")
    ] = False,
) -> None:
    """Show the run's status. Exits with 1 if the run has failed."""
    from wardround.cli import status_view

    state = status_view.show_status(directory, as_json=json, watch=watch)
    exit_codes = {"failed": 1, **({"running": 3, "waiting": 4} if check else {})}
    raise typer.Exit(exit_codes.get(state, 0))


@app.command()
def log(directory: Directory) -> None:
    """Show every invitation, enrolment, revocation, run and task."""
    from wardround_server.storage.ledger import Ledger

    for time, text in Ledger.open(directory).read_events():
        print(f"{datetime.fromtimestamp(time, UTC):%FT%TZ} {text}")


@app.command()
def revoke(directory: Directory, site: Site) -> None:
    """Refuse a site's key from now on. The run waits until it is invited again or retired."""
    from wardround_server.identity.membership import Membership

    Membership(open_directory(directory).ledger).end_membership(site, "revoked")
    print(f"Revoked {site}.")


@app.command()
def retire(directory: Directory, site: Site) -> None:
    """End a site's membership. Its contribution stays in the model; pending tasks do not run."""
    from wardround_server.identity.membership import Membership

    Membership(open_directory(directory).ledger).end_membership(site, "retired")
    print(f"Retired {site}.")


def _set_hold(directory: Path, hold: str | None, event: str) -> None:
    ledger = open_directory(directory).ledger
    ledger.set_note("hold", hold)
    ledger.record_event(event)
    print(event)


@app.command()
def pause(directory: Directory) -> None:
    """Stop the sites' jobs until `resume`. Training resumes from its last checkpoint."""
    _set_hold(directory, "paused", "The operator asked for a pause.")


@app.command()
def resume(directory: Directory) -> None:
    """Resume the run after `pause` or `cancel`, or check a rejected contribution again."""
    open_directory(directory).ledger.set_note("rejection", None)
    _set_hold(directory, None, "The operator asked to resume.")


@app.command()
def cancel(directory: Directory) -> None:
    """Stop the sites' jobs and end the run. Committed tasks are kept."""
    _set_hold(directory, "cancelled", "The operator asked to cancel the run.")


@app.command()
def renew(directory: Directory, address: NewAddress = None) -> None:
    """Issue a new certificate. No site has to enrol again."""
    coordinator_directory = open_directory(directory)
    coordinator_directory.renew(address)
    address, expiry_time = (
        coordinator_directory.config.address,
        coordinator_directory.certificates.expiry_time,
    )
    print(f"The certificate for {address} is valid until {expiry_time:%F}.")


@app.command()
def backup(
    directory: Directory,
    out: Annotated[Path, Option(metavar="FILE", help="The archive to write.")],
) -> None:
    """Save the whole federation in one file, even while it runs."""
    open_directory(directory).write_backup(out)
    print(f"Wrote {out}. It contains the federation's private keys: keep it secret.")


@app.command()
def restore(
    file: Annotated[Path, Argument(help="An archive written by `backup`.")],
    directory: Directory,
    address: NewAddress = None,
) -> None:
    """Extract a backup into a new directory. Its site keys are refused until `confirm`."""
    from wardround_server.directory import CoordinatorConfig, CoordinatorDirectory

    if address:
        CoordinatorConfig.from_address(address)
    CoordinatorDirectory.restore(file, directory).renew(address)
    print(
        f"Restored {directory}. Unused invitations are void, and no site is admitted until you "
        f"confirm its key. Next: wardround coordinator confirm {directory}"
    )


@app.command()
def confirm(
    directory: Directory,
    yes: Annotated[bool, Option("--yes", help="Admit the listed keys without a prompt.")] = False,
) -> None:
    """List the site keys that were restored from a backup, and admit them."""
    from wardround_common.protocol.enrolment import compute_fingerprint
    from wardround_server.identity.membership import Membership

    membership = Membership(open_directory(directory).ledger)
    if not (public_keys := membership.list_public_keys("unconfirmed")):
        print("No key needs confirmation.")
        return
    for site, public_key in public_keys.items():
        print(f"{compute_fingerprint(public_key)}  {site}")
    if not yes:
        print(
            "The backup does not record keys that were revoked, replaced or retired after it was "
            f"made. For each of those, first run: wardround coordinator revoke {directory} SITE"
        )
        typer.confirm("Admit all of these keys?", abort=True)
    membership.approve_keys(public_keys)
    print(f"Admitted the keys. Next: wardround coordinator start {directory}")
