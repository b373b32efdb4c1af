"""`wardround site withdraw` and `wardround site accept-history-loss`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from wardround_client.config import SiteDirectory

DirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="The site directory.")]


@contextmanager
def _open_site(directory: Path) -> Iterator["SiteDirectory"]:
    """Yield a valid site directory, and convert a SiteError to one that the CLI prints."""
    from wardround_client.config import SiteDirectory
    from wardround_client.errors import SiteError
    from wardround_common.errors import DataError

    site = SiteDirectory(directory.absolute())
    site.read_config()
    try:
        yield site
    except SiteError as error:
        raise DataError(str(error)) from error


def withdraw_patient(
    directory: DirectoryArgument,
    patient_id: Annotated[str, Argument(help="The id in the label sheet or DICOM header.")],
) -> None:
    """Purge a patient from the site directory, and exclude them from all later work."""
    from wardround_client.data import withdrawal

    with _open_site(directory) as site:
        image_count = withdrawal.withdraw_patient(site, patient_id)
    print("Withdrew the patient, and purged the caches, logs and cohorts/.")
    if image_count:
        print(f"Images that remain in the data and will be ignored: {image_count}.")
    print("Models that were already trained are unchanged.")


def accept_history_loss(
    directory: DirectoryArgument,
    yes: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Last resort: train again on classes whose records in cohorts/ cannot be restored."""
    from wardround_client.data import withdrawal
    from wardround_common.errors import format_list

    with _open_site(directory) as site:
        if not (keys := withdrawal.list_classes_with_lost_history(site)):
            print("No class is withheld for a lost record.")
            return
        print(
            f"The site has no record of some released images of: {format_list(keys)}. If the data "
            "differs from those by only a few patients, new statistics can reveal these patients."
        )
        if not yes:
            typer.confirm("Release statistics of these classes again?", abort=True)
        withdrawal.accept_unknown_manifests(site, keys)
    print("These classes train again from the coordinator's next start.")
