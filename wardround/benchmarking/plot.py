"""Plot each candidate's average accuracy after each task."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from wardround.benchmarking.summary import Row
from wardround_common.io.atomic_write import write_atomically
from wardround_server.views.formatting import describe_test_data

_MARKERS = "osD^vP*X"


def plot_accuracy_curves(rows: Sequence[Row], path: Path) -> None:
    """Write one curve per row, with a band of one standard deviation, to `path` as SVG."""
    figure = Figure((8, 4.5), layout="constrained")
    axes, lines = figure.subplots(), []
    for index, row in enumerate(rows):
        color = f"C{index}"
        means = np.array([score.mean for score in row.curve], float)
        deviations = np.array([score.deviation or 0 for score in row.curve])
        if row.pooled:  # It trains on all classes at once, so only its final score compares.
            lines.append(axes.axhline(means[-1], color=color, linestyle="--"))
            continue
        tasks = np.arange(1, len(means) + 1)
        lines += axes.plot(tasks, means, color=color, marker=_MARKERS[index % len(_MARKERS)])
        axes.fill_between(tasks, means - deviations, means + deviations, color=color, alpha=0.15)
    data_name = describe_test_data(rows[0].synthetic)
    axes.set(xlabel="Tasks done", title=f"Average accuracy on {data_name}, mean ± SD")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    legend = figure.legend(lines, [row.name for row in rows], loc="outside right upper")
    for text in legend.get_texts():
        text.set_parse_math(False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="svg")
