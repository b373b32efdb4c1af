"""The arguments that the `wardround coordinator` commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

if TYPE_CHECKING:
    from wardround_server.directory import CoordinatorDirectory

Directory = Annotated[Path, Argument(metavar="DIR", help="The coordinator directory.")]
Site = Annotated[str, Argument(help="The site's name, as in the plan.")]


def open_directory(directory: Path) -> CoordinatorDirectory:
    from wardround_server.directory import CoordinatorDirectory

    return CoordinatorDirectory.open(directory)
