"""`metrics.png`"""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cloud_agents.reporting.history import History
from cloud_agents.reporting.svg import FEW_POINTS

COLOURS = ("#2f6fde", "#e8890c")


def draw(history: History, path: Path) -> None:
    charts = history.charts()
    rows = math.ceil(len(charts) / 2)
    figure = Figure(figsize=(11, 3.5 * rows), dpi=100)
    figure.subplots_adjust(0.08, 0.08, 0.98, 0.95, wspace=0.2, hspace=0.32)
    for number, (title, labels) in enumerate(charts.items(), 1):
        axes = figure.add_subplot(rows, 2, number)
        for colour, (key, label) in zip(COLOURS, labels.items(), strict=False):
            if points := history.curves[key].points():
                marker = "." if len(points) <= FEW_POINTS else ""
                axes.plot(*zip(*points, strict=True), color=colour, marker=marker, label=label)
        axes.set_title(title[:60], parse_math=False)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        if len(labels) > 1 and axes.lines:
            axes.legend(frameon=False)
    figure.savefig(path, format="png")
