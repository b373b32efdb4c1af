"""Estimates of the time remaining in the current step and in the plan."""

import time
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from wardround_common.protocol.commands import Progress


class _JobProgress(NamedTuple):
    first_report_time: float
    first: Progress
    latest: Progress


class TimeEstimator:
    def __init__(self, task_count: int = 0, task_durations_s: Iterable[float] = ()) -> None:
        """`task_durations_s` has one element for each of the `task_count` tasks that is done."""
        self._task_count = task_count
        self._task_durations_s = list(task_durations_s)
        self._task_start_time = time.monotonic()
        self._jobs: dict[str, _JobProgress] = {}

    def record_task(self, duration_s: float) -> None:
        self._task_durations_s.append(duration_s)
        self._task_start_time = time.monotonic()

    def record_progress(self, site: str, progress: Progress) -> None:
        job = self._jobs.get(site)
        if job is None or job.latest.total != progress.total:
            job = _JobProgress(time.monotonic(), progress, progress)
        self._jobs[site] = job._replace(latest=progress)

    def end_job(self, site: str) -> None:
        self._jobs.pop(site, None)

    def estimate_step_s(self) -> float | None:
        """Extrapolate the slowest job from its rate since its first report."""
        estimates = [
            (time.monotonic() - start) * (latest.total - latest.done) / (latest.done - first.done)
            for start, first, latest in list(self._jobs.values())
            if latest.done > first.done
        ]
        return max(estimates, default=0) or None

    def estimate_plan_s(self) -> float | None:
        """Assume that each remaining task takes the mean duration of the committed ones."""
        durations_s, step_s = self._task_durations_s, self.estimate_step_s() or 0
        if not (durations_s or step_s):
            return None
        elapsed_s = time.monotonic() - self._task_start_time
        task_s = fmean(durations_s) if durations_s else elapsed_s + step_s
        later_task_count = max(0, self._task_count - len(durations_s) - 1)
        return max(task_s - elapsed_s, step_s) + task_s * later_task_count
