"""Draws docs/slow-links.svg from the table of times in docs/benchmarks.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
HEAD = "| on the link |"


def main() -> None:
    table = HEAD + (DOCS / "benchmarks.md").read_text().partition(HEAD)[2].partition("\n\n")[0]
    rows = [line.replace("`", "").split("|")[1:3] for line in table.splitlines()[2:]]
    names, seconds = [name.strip() for name, _ in rows], [float(value) for _, value in rows]
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#98a2b3" if name.startswith("DDP") else "#2f6fde" for name in names]
    axes.bar_label(axes.barh(names, seconds, color=colours), padding=3)
    axes.set_xlabel("seconds a step: 0.8M weights, 20 Mbit/s, a round trip of 50 ms")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(DOCS / "slow-links.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
