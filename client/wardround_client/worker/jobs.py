"""A queue that runs jobs in the background, one at a time, so that the site stays responsive."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass

from wardround_client.data.weight_cache import MissingWeightsError
from wardround_client.progress import JobCancelledError, ProgressReporter
from wardround_common.protocol.commands import Failure, JobState
from wardround_common.records import Record

_MAX_FINISHED_JOBS = 16

JobContextFactory = Callable[[], AbstractContextManager[object]]
JobFunction = Callable[[ProgressReporter], Record]


@dataclass(frozen=True)
class _Job:
    reporter: ProgressReporter
    future: Future[JobState]


class JobQueue:
    """Runs idempotent jobs by id, and keeps the results of the most recent ones.

    Args:
        executor: Runs the jobs.
        describe_error: Converts a job's exception to the Failure that may leave the site.
        job_context: Creates the context manager within which each job runs.
    """

    def __init__(
        self,
        executor: Executor,
        describe_error: Callable[[Exception], Failure],
        job_context: JobContextFactory,
    ) -> None:
        self._executor = executor
        self._describe_error = describe_error
        self._job_context = job_context
        self._jobs: dict[str, _Job] = {}

    def start(self, job_id: str, function: JobFunction, guard: Callable[[], None]) -> None:
        """Queue `function`, unless the job is running or done and has not been cancelled.

        `guard` is called on each progress update, and raises to abort the job.
        """
        job = self._jobs.get(job_id)
        is_current = job is not None and not job.reporter.cancelled.is_set()
        if is_current and self.get_state(job_id).state in ("running", "done"):
            return
        finished_ids = [other_id for other_id, other in self._jobs.items() if other.future.done()]
        for finished_id in finished_ids[:-_MAX_FINISHED_JOBS]:
            del self._jobs[finished_id]
        reporter = ProgressReporter(guard)
        self._jobs[job_id] = _Job(reporter, self._executor.submit(self._run, function, reporter))

    def get_state(self, job_id: str, timeout_s: float = 0) -> JobState:
        """Return the job's state, after waiting up to `timeout_s` for it to finish."""
        if (job := self._jobs.get(job_id)) is None:
            return JobState(state="unknown")
        if not wait([job.future], timeout_s).done:
            return JobState(state="running", progress=job.reporter.progress)
        return job.future.result()

    def discard(self, job_id: str) -> None:
        """Forget a finished job, so that the next `start` runs it again."""
        self._jobs.pop(job_id, None)

    def cancel(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.reporter.cancelled.set()

    def cancel_all(self) -> None:
        for job_id in list(self._jobs):
            self.cancel(job_id)

    def _run(self, function: JobFunction, reporter: ProgressReporter) -> JobState:
        with self._job_context():
            try:
                reporter.begin(0)
                return JobState(state="done", content=function(reporter).encode())
            except JobCancelledError:
                return JobState(state="cancelled")
            except MissingWeightsError:
                return JobState(state="needs-weights")
            except Exception as error:
                return JobState(state="failed", failure=self._describe_error(error))
