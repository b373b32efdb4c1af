"""Changes of course: roll back, remove a site, and accept or skip a rejected contribution.

Only the holder of the directory's lock applies a change, so that it never races with a commit. A
command therefore stores a request, which the running service or else the command itself applies.
Applying a request again after a crash gives the same ledger, apart from a repeated event.
"""

import time
from contextlib import ExitStack
from typing import Literal

from wardround_common.errors import ConfigError, StorageError, format_list
from wardround_common.io.locks import lock_directory
from wardround_common.records import Record
from wardround_server.identity.membership import Membership
from wardround_server.reporting.status import load_saved_status
from wardround_server.storage.history import open_history
from wardround_server.storage.ledger import Ledger
from wardround_server.storage.schema import Rejection, Setup, TaskEntry
from wardround_server.views import outputs

_POLL_INTERVAL_S = 0.2


class ChangeRequest(Record):
    kind: Literal["rollback", "remove", "accept", "skip"]
    task_count: int = 0
    """The number of tasks that a rollback keeps."""
    site: str = ""
    """The site to remove."""


def submit_change(ledger: Ledger, request: ChangeRequest, timeout_s: float) -> str | None:
    """Have `request` applied, and return its description, or None if it is still queued.

    Raises:
        ConfigError: The request is invalid, or another one is queued.
    """
    ledger.migrate()
    _validate_request(ledger, request)
    if not ledger.add_note("change", request.model_dump_json()):
        raise ConfigError(
            "An earlier change is still queued. The coordinator applies it as soon as it can, "
            "or when it is started. Then run this command again."
        )
    deadline = time.monotonic() + timeout_s
    while ledger.get_note("change"):
        if time.monotonic() > deadline:
            return None
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_directory(ledger.directory))
            except StorageError:
                time.sleep(_POLL_INTERVAL_S)
            else:
                apply_queued_change(ledger)
    with open_history(ledger) as history:
        return history.list_changes()[-1][1]


def apply_queued_change(ledger: Ledger) -> str | None:
    """Apply the queued request, if any, and describe it. The caller holds the directory's lock."""
    if not (text := ledger.get_note("change")):
        return None
    request = ChangeRequest.model_validate_json(text)
    if request.kind == "rollback":
        description = _roll_back(ledger, request.task_count)
    elif request.kind == "remove":
        description = _remove_site(ledger, request.site)
    elif not (rejection := read_rejection(ledger)):
        description = f"The operator asked to {request.kind} a contribution, but none was waiting."
        record_change(ledger, description)
    elif request.kind == "accept":
        description = _accept_contribution(ledger, rejection)
    else:
        description = skip_contribution(ledger, rejection)
    _refresh_files(ledger)
    _reset_status(ledger)
    ledger.set_note("change", None)
    return description


def record_change(ledger: Ledger, description: str) -> None:
    with open_history(ledger) as history:
        history.add_change(description)


def read_rejection(ledger: Ledger) -> Rejection | None:
    """Return the rejected contribution that waits for the operator's decision."""
    text = ledger.get_note("rejection")
    return Rejection.model_validate_json(text) if text else None


def skip_contribution(ledger: Ledger, rejection: Rejection) -> str:
    """Leave the rejected task out of the run, and return the description of that."""
    setup, entries = ledger.read_setup(), ledger.read_tasks()
    assert setup  # It is recorded before any task runs.
    number = rejection.task_number
    tasks = setup.tasks[: number - 1] + setup.tasks[number:]
    setup = setup.model_copy(update={"tasks": tasks, "skipped": (*setup.skipped, rejection)})
    description = (
        f"Skipped {describe_contribution(rejection)}. It stays out of the model, of validation "
        "and of the scores."
    )
    if (kept_count := _count_reusable_tasks(ledger, setup, entries)) < len(entries):
        description += (
            f" Task {len(entries)} is now the last, and runs again for the final results."
        )
    with open_history(ledger) as history:
        history.roll_back(setup, entries, kept_count)
        history.replace_setup(setup)
        history.add_change(description)
    return description


def describe_contribution(rejection: Rejection) -> str:
    return f"the contribution of site {rejection.site} ({format_list(rejection.classes)})"


def can_repeat_task(ledger: Ledger, setup: Setup, entry: TaskEntry) -> bool:
    """Whether the task's site is still active, and running it again spends no privacy budget."""
    is_retired = entry.task.site in Membership(ledger).list_retired()
    return not is_retired and not setup.settings.epsilon


def _validate_request(ledger: Ledger, request: ChangeRequest) -> None:
    if request.kind == "rollback":
        if not 0 <= request.task_count < (count := ledger.count_tasks()):
            choices = f"Give a number from 0 to {count - 1}." if count else "Nothing can be undone."
            raise ConfigError(
                f"--to-task is {request.task_count}, and the number of committed tasks is "
                f"{count}. {choices}"
            )
    elif request.kind == "remove":
        Membership(ledger).end_membership(request.site, "retired")
    elif not read_rejection(ledger):
        raise ConfigError(
            f"No rejected contribution is waiting, so there is none to {request.kind}."
        )


def _accept_contribution(ledger: Ledger, rejection: Rejection) -> str:
    setup = ledger.read_setup()
    assert setup
    description = f"The operator accepted {describe_contribution(rejection)}, despite its check."
    with open_history(ledger) as history:
        history.replace_setup(setup.model_copy(update={"accepted": (*setup.accepted, rejection)}))
        history.add_change(description)
    ledger.set_note("rejection", None)
    return description


def _roll_back(ledger: Ledger, task_count: int) -> str:
    setup, entries = ledger.read_setup(), ledger.read_tasks()
    assert setup
    description = (
        f"The operator rolled back from task {len(entries)} to task {task_count}. The later "
        "tasks' models stay in the history, and the plan's later tasks run again."
    )
    sites = {entry.task.site for entry in entries[task_count:]}
    if retired := sorted(sites & Membership(ledger).list_retired()):
        description += f" Those of the retired {format_list(retired)} cannot, and are left out."
    with open_history(ledger) as history:
        history.roll_back(setup, entries, task_count)
        history.replace_setup(_delete_decisions(setup, task_count))
        history.add_change(description)
    return description


def _remove_site(ledger: Ledger, site: str) -> str:
    setup, entries = ledger.read_setup(), ledger.read_tasks()
    kept_count = next((e.number - 1 for e in entries if e.task.site == site), len(entries))
    description = f"The operator removed site {site}. "
    if kept_count < len(entries):
        description += (
            f"The models and results from task {kept_count + 1} on, which it influenced, are "
            "deleted. The run resumes from there without it, and without the classes that only "
            "it had."
        )
    else:
        description += (
            "It has no committed task, so the current model does not depend on it. Any "
            "rolled-back models that it influenced are deleted."
        )
    with open_history(ledger) as history:
        if setup:
            update = {
                "tasks": tuple(task for task in setup.tasks if task.site != site),
                "retired_sites": tuple(name for name in setup.retired_sites if name != site),
            }
            new_setup = setup.model_copy(update=update)
            if kept_count < len(entries):
                new_setup = _delete_decisions(new_setup, kept_count)
            if new_setup.tasks != setup.tasks:
                kept_count = _count_reusable_tasks(ledger, new_setup, entries[:kept_count])
            history.roll_back(new_setup, entries, kept_count)
            history.replace_setup(new_setup)
        history.delete_site(site)
        history.add_change(description)
    return description


def _count_reusable_tasks(ledger: Ledger, setup: Setup, entries: list[TaskEntry]) -> int:
    """A task that has become the plan's last runs again, as the last one alone has some results."""
    has_become_last = len(entries) == len(setup.tasks) > 0
    return len(entries) - (has_become_last and can_repeat_task(ledger, setup, entries[-1]))


def _delete_decisions(setup: Setup, task_count: int) -> Setup:
    """Contributions after `task_count` are checked again, as the model may differ."""
    update = {
        "skipped": tuple(item for item in setup.skipped if item.task_number <= task_count),
        "accepted": tuple(item for item in setup.accepted if item.task_number <= task_count),
    }
    return setup.model_copy(update=update)


def _reset_status(ledger: Ledger) -> None:
    """Replace a status such as "finished". A running service overwrites this one at once."""
    setup = ledger.read_setup()
    tasks = setup.tasks if setup else ()
    update = {
        "state": "waiting",
        "detail": "The operator changed the run. It resumes when the coordinator is started.",
        "route": tasks,
        "tasks_planned": len(tasks),
    }
    ledger.set_note("status", load_saved_status(ledger).model_copy(update=update).model_dump_json())


def _refresh_files(ledger: Ledger) -> None:
    """Make the weights and the output files match the ledger."""
    ledger.weights.delete_except(ledger.list_used_weights())
    outputs.delete_outputs(ledger.directory)
    if (setup := ledger.read_setup()) and (entries := ledger.read_tasks()):
        outputs.publish_outputs(ledger, setup, entries)
