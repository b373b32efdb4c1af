"""The status of a run, as stored in its ledger."""

import time
from pathlib import Path
from typing import Literal

from pydantic import Field

from wardround_common.protocol.commands import Progress
from wardround_common.protocol.enrolment import EnrolmentStatus, compute_fingerprint
from wardround_common.records import Record
from wardround_common.task import Task
from wardround_server.identity.membership import Membership
from wardround_server.reporting.class_count_table import ClassCountTable, read_class_count_table
from wardround_server.storage.history import RolledBackTask, open_history
from wardround_server.storage.ledger import Ledger

State = Literal["waiting", "running", "finished", "failed"]
SiteState = Literal["working", "idle", "offline", "waiting", "lost", "failed", "retired"]

_COORDINATOR_TIMEOUT_S = 20


class SiteStatus(Record):
    state: SiteState = "offline"
    detail: str | None = None
    """The cause of a wait or failure, and the fix."""
    standing: EnrolmentStatus | None = None
    fingerprint: str | None = None
    """Of the site's enrolled or unconfirmed public key."""
    device: str | None = None
    gpu_problem: str | None = None
    """Why the site does not use its GPU, and the fix."""
    progress: Progress | None = None
    last_contact: float | None = None
    bytes_to: int = 0
    bytes_from: int = 0


class Status(Record):
    state: State = "waiting"
    detail: str = "The coordinator has not been started."
    """The current step, or why the run waits or has failed."""
    tasks_done: int = 0
    tasks_planned: int = 0
    route: tuple[Task, ...] = ()
    synthetic: bool = False
    step_seconds_left: float | None = None
    seconds_left: float | None = None
    """For the whole plan, assuming that later tasks take as long as earlier ones."""
    sites: dict[str, SiteStatus] = Field(default_factory=dict)
    updated: float = 0
    """Unix time."""
    changes: tuple[tuple[float, str], ...] = ()
    """Rejections, the operator's decisions and data changes as (Unix time, text), oldest first."""
    rolled_back: tuple[RolledBackTask, ...] = ()
    class_counts: ClassCountTable | None = None


def load_saved_status(ledger: Ledger) -> Status:
    """Return the status exactly as the coordinator last saved it."""
    saved = ledger.get_note("status")
    return Status.model_validate_json(saved) if saved else Status()


def read_status(directory: Path) -> Status:
    """Return the saved status, with current membership, and corrected if it is stale."""
    ledger = Ledger.open(directory)
    status, membership = load_saved_status(ledger), Membership(ledger)
    enrolment_statuses = membership.list_statuses()
    public_keys = membership.list_public_keys() | membership.list_public_keys("unconfirmed")
    update: dict[str, object] = {"tasks_done": ledger.count_tasks()}
    update["class_counts"] = read_class_count_table(ledger)
    if ledger.has_history():
        with open_history(ledger) as history:
            update["changes"] = tuple(history.list_changes())
            update["rolled_back"] = tuple(history.list_rolled_back_tasks())
    is_stale = 0 < status.updated < time.time() - _COORDINATOR_TIMEOUT_S
    if is_stale and status.state in ("waiting", "running"):
        update |= {"state": "waiting", "detail": "The coordinator is not running. Start it again."}
        update |= {"step_seconds_left": None, "seconds_left": None}
    sites = {}
    for name in {**status.sites, **enrolment_statuses}:
        site = status.sites.get(name, SiteStatus())
        site_update: dict[str, object] = {"standing": enrolment_statuses.get(name)}
        if name in public_keys:
            site_update["fingerprint"] = compute_fingerprint(public_keys[name])
        if is_stale and site.state != "failed":
            site_update |= {"state": "offline", "detail": None, "progress": None}
        if enrolment_statuses.get(name) == "retired":
            site_update |= {"state": "retired", "detail": None}
        sites[name] = site.model_copy(update=site_update)
    return status.model_copy(update={**update, "sites": sites})
