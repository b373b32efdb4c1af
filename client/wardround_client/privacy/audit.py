"""The audit log: one JSON line for each command received, with the response to it."""

import json
from datetime import UTC, datetime
from pathlib import Path

from cachetools import LRUCache

from wardround_common.io.hashing import hash_bytes
from wardround_common.protocol.commands import (
    Command,
    FetchWeights,
    JobState,
    StartJob,
    compute_job_id,
)

_MAX_TRACKED_JOBS = 64


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._request_kinds: LRUCache[str, str] = LRUCache(_MAX_TRACKED_JOBS)

    def record(
        self, command: Command | None, received: bytes, state: JobState, sent: bytes
    ) -> None:
        """Append an entry. Call it before sending, so that nothing leaves unrecorded."""
        action = command.action if command else None
        if isinstance(action, StartJob):
            job_id: str | None = compute_job_id(action.request)
            self._request_kinds[job_id or ""] = action.request.kind
        else:
            job_id = action.job if action else None
        request_kind = self._request_kinds.get(job_id or "")
        sent_kinds = {"done": f"{request_kind} reply", "running": "progress"}
        sent_kind = sent_kinds.get(state.state, state.state)
        if isinstance(action, FetchWeights) and state.content:
            sent_kind = "weights"
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "command": action.kind if action else "refused",
            "request": request_kind,
            "job": job_id,
            "received": _summarize_payload(received),
            "sent": {"kind": sent_kind, **_summarize_payload(sent)},
            "error": state.failure.message if state.failure else None,
        }
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")


def _summarize_payload(payload: bytes) -> dict[str, int | str]:
    return {"bytes": len(payload), "sha256": hash_bytes(payload)}
