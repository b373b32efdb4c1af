"""Flatten `Results` into the names and scalars that every tracker receives."""

import re

from wardround_common.io.hashing import hash_bytes
from wardround_common.records import Record
from wardround_server.reporting.results import Results, TaskResult

# Both trackers accept the remaining characters in a name. "/" and "." would form paths.
_UNSAFE_CHARACTERS = re.compile(r"[^\w-]")
_HASH_LENGTH = 8


def get_run_id(results: Results) -> str:
    """Return an id that is stable as tasks are added, and differs for a rerun from scratch."""
    return _hash_text(f"{results.settings.seed} {results.tasks[0].seconds!r}")


def collect_scalars(task: TaskResult) -> dict[str, float]:
    """Return each measured score of `task` by its series name."""
    records: dict[str, Record] = {"test": task.scores, "gate": task.gate}
    for name, class_scores in task.scores.per_class.items():
        records[f"class/{_escape_name(name)}"] = class_scores
    for name, site_scores in task.scores.per_site.items():
        records[f"site/{_escape_name(name)}"] = site_scores
    scalars = {
        f"{prefix}/{field}": value
        for prefix, record in records.items()
        for field, value in record
        if isinstance(value, float)
    }
    for term, value in (task.losses[-1] if task.losses else {}).items():
        scalars[f"loss/{_escape_name(term)}"] = value
    return scalars | {"task/seconds": task.seconds}


def _escape_name(name: str) -> str:
    """Replace unsafe characters, and then append a hash so that distinct names stay distinct."""
    escaped = _UNSAFE_CHARACTERS.sub("_", name)
    return name if escaped == name else f"{escaped}-{_hash_text(name)}"


def _hash_text(text: str) -> str:
    return hash_bytes(text.encode())[:_HASH_LENGTH]
