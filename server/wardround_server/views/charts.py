"""Chart geometry, which the templates render as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wardround_common.arrays import Integers
from wardround_server.reporting.results_evidence import CalibrationCurve, PrecisionRecallCurve
from wardround_server.views.formatting import format_decimal

# The plot area inside a 220 x 130 view box.
_LEFT, _RIGHT, _TOP, _BOTTOM = 38, 214, 8, 108
_GRID_SIZE = 60


@dataclass(frozen=True)
class Chart:
    """A line chart. `points` is an SVG polyline; the ranges are the labels of the axes' ends."""

    title: str
    points: str
    x_range: tuple[str, str]
    y_range: tuple[str, str]
    caption: str
    has_diagonal: bool = False
    has_markers: bool = False


def build_loss_charts(
    losses: Sequence[dict[str, float]], epoch_count: int, completed_fraction: float = 1
) -> list[Chart]:
    """Return one chart per loss term. `losses` covers `completed_fraction` of the training."""
    charts = []
    for term in losses[0] if losses else ():
        values = np.array([point.get(term, 0) for point in losses])
        y_min, y_max = min(0, values.min()), max(values.max(), 1e-6)
        x = completed_fraction * np.arange(1, len(values) + 1) / len(values)
        charts.append(
            Chart(
                title=term.replace("_", " "),
                points=_format_polyline(x, (values - y_min) / (y_max - y_min)),
                x_range=("0", f"epoch {epoch_count}"),
                y_range=(f"{y_min:.2g}", f"{y_max:.2g}"),
                caption=f"{values[-1]:.3g}",
            )
        )
    return charts


def build_roc_chart(class_name: str, histogram: Integers, auroc: float) -> Chart:
    """Return the ROC curve of a (2, bins) score histogram: negatives, then positives."""
    # Lower the threshold from the highest score.
    counts = np.pad(histogram[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
    rates = counts / histogram.sum(axis=1)[:, None]
    points = _format_polyline(*_reduce_points(rates))
    caption = f"AUROC {auroc:.3f}"
    return Chart(class_name, points, ("0", "1"), ("0", "1"), caption, has_diagonal=True)


def build_precision_recall_chart(class_name: str, curve: PrecisionRecallCurve) -> Chart:
    points = _format_polyline(*_reduce_points(np.array([curve.recall, curve.precision])))
    return Chart(class_name, points, ("0", "1"), ("0", "1"), f"AP {curve.average_precision:.3f}")


def build_calibration_chart(title: str, curve: CalibrationCurve, error: float | None) -> Chart:
    caption = f"ECE {format_decimal(error)}"
    points = _format_polyline(np.array(curve.confidence), np.array(curve.accuracy))
    return Chart(
        title, points, ("0", "1"), ("0", "1"), caption, has_diagonal=True, has_markers=True
    )


def _reduce_points(points: np.ndarray) -> np.ndarray:
    """Keep the first of the (2, count) `points` in each grid cell, and the last of all."""
    indices = np.unique((points * _GRID_SIZE).round(), axis=1, return_index=True)[1]
    return points[:, [*np.sort(indices), -1]]


def _format_polyline(x: np.ndarray, y: np.ndarray) -> str:
    """Map `x` and `y` from [0, 1] to the plot area."""
    svg_x, svg_y = _LEFT + x * (_RIGHT - _LEFT), _BOTTOM - y * (_BOTTOM - _TOP)
    points = [f"{a:.1f},{b:.1f}" for a, b in zip(svg_x, svg_y, strict=True)]
    # SVG renders a single point only as a zero-length line.
    return " ".join(points if len(points) > 1 else points * 2)
