"""Summarize a candidate's runs as means and standard deviations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Self

from wardround_common.plan_options import POOLED
from wardround_server.reporting.results import Results

_SCALAR_COLUMNS = ("name", "runs", "students_kept", "students_trained", "seconds", "synthetic")
_SCORE_COLUMNS = ("validation", "average_accuracy", "forgetting")


@dataclass(frozen=True)
class ScoreSummary:
    """One score over several runs."""

    mean: float | None
    """None if any run did not measure the score."""
    deviation: float | None
    """The sample standard deviation. None for a single run."""

    @classmethod
    def from_scores(cls, scores: Iterable[float | None]) -> Self:
        scores = list(scores)
        if len(measured := [score for score in scores if score is not None]) < len(scores):
            return cls(None, None)
        return cls(fmean(measured), stdev(measured) if len(measured) > 1 else None)


@dataclass(frozen=True)
class Row:
    """The summary of one candidate. `runs` is its run count."""

    name: str
    runs: int
    pooled: bool
    synthetic: bool
    validation: ScoreSummary
    """The final model's balanced accuracy on validation images, for model selection."""
    average_accuracy: ScoreSummary
    forgetting: ScoreSummary
    curve: list[ScoreSummary]
    """Average accuracy after each task."""
    students_kept: int
    students_trained: int
    seconds: float
    """The mean over runs of the total task duration."""

    @classmethod
    def from_runs(cls, name: str, runs: Sequence[Results]) -> Self:
        tasks = [task for run in runs for task in run.tasks]
        return cls(
            name=name,
            runs=len(runs),
            pooled=runs[0].settings.method == POOLED,
            synthetic=runs[0].synthetic,
            validation=ScoreSummary.from_scores(map(_get_validation_score, runs)),
            average_accuracy=ScoreSummary.from_scores(run.average_accuracy for run in runs),
            forgetting=ScoreSummary.from_scores(run.forgetting for run in runs),
            curve=[
                ScoreSummary.from_scores(task.scores.average_accuracy for task in same_tasks)
                for same_tasks in zip(*(run.tasks for run in runs), strict=True)
            ],
            students_kept=sum(task.gate.kept == "student" for task in tasks),
            students_trained=sum(task.epochs > 0 for task in tasks),
            seconds=sum(task.seconds for task in tasks) / len(runs),
        )


def build_csv_rows(rows: Sequence[Row]) -> list[list[object]]:
    """Return the header and rows of `benchmark.csv`."""
    score_header = (name + suffix for name in _SCORE_COLUMNS for suffix in ("", "_sd"))
    csv_rows: list[list[object]] = [[*_SCALAR_COLUMNS, *score_header]]
    for row in rows:
        scores = [getattr(row, name) for name in _SCORE_COLUMNS]
        values = [value for score in scores for value in (score.mean, score.deviation)]
        csv_rows.append([*(getattr(row, name) for name in _SCALAR_COLUMNS), *values])
    return csv_rows


def _get_validation_score(run: Results) -> float | None:
    """Return the last gate's score, skipping evaluation-only tasks, which change no weights."""
    gates = [task.gate for task in reversed(run.tasks)]
    scores = (
        gate.student_score if gate.kept == "student" else gate.teacher_score for gate in gates
    )
    return next((score for score in scores if score is not None), None)
