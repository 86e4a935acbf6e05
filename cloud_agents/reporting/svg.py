"""The report's pictures. Every text that enters one is escaped here."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cloud_agents.reporting.history import AgentTimeline, Timeline
from cloud_agents.system.units import duration

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 480, 210, 58, 24, 12
LANES_LEFT, LANES_WIDTH, MAX_LANES = 130, 850, 200
FEW_POINTS = 40
RANGE_LEFT, RANGE_HEIGHT = 190, 22
CLOCK_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)
MARKS = {
    "died": ("M-4-4l8 8m0-8l-8 8", "died"),
    "reissued": ("M-4-5h8l-4 7z", "got a job that was issued again"),
    "resumed": ("M0-5l5 5-5 5-5-5z", "resumed from a checkpoint"),
}


class Series(NamedTuple):
    """A series is one line of a chart. `kind` has its CSS classes."""

    points: Sequence[tuple[float, float]]
    kind: str
    title: str = ""


def chart(lines: Sequence[Series], last_step: int, ceiling: float | None = None) -> str:
    """Draw the lines. Any value above the `ceiling` is drawn at it."""
    most = math.inf if ceiling is None else ceiling
    if not (values := [min(value, most) for line in lines for _, value in line.points]):
        return "<p class=quiet>Nothing yet.</p>"
    low, high = min(values), max(values)
    spare = (high - low) / 20 or abs(high) / 10 or 1
    low, high = max(low - spare, min(low, 0)), high + spare

    def x(step: float) -> float:
        return round(LEFT + step / max(last_step, 1) * (WIDTH - LEFT - 2 * MARGIN), 1)

    def y(value: float) -> float:
        return round(MARGIN + (high - value) / (high - low) * (HEIGHT - BOTTOM - MARGIN), 1)

    parts = []
    for value in _ticks(low, high):
        parts.append(f'<path class="grid" d="M{LEFT} {y(value)}H{x(last_step)}"/>')
        parts.append(_text(LEFT - 6, y(value) + 4, f"{value:.5g}", "end"))
    steps = [step for step in _ticks(0, max(last_step, 1)) if step.is_integer()]
    parts += [_text(x(step), HEIGHT - 6, f"{step:,.0f}", "middle") for step in steps]
    for line in lines:
        points = [(x(step), y(min(value, most))) for step, value in line.points]
        path = " ".join(f"{a},{b}" for a, b in points)
        title = f"<title>{escape(line.title)}</title>" if line.title else ""
        parts.append(f'<polyline class="line {line.kind}" points="{path}">{title}</polyline>')
        dots = points if len(points) * len(lines) <= 2 * FEW_POINTS or not points[1:] else []
        parts += [f'<circle class="{line.kind}" cx="{a}" cy="{b}" r="2"/>' for a, b in dots]
    return _svg(WIDTH, HEIGHT, parts)


class Range(NamedTuple):
    """A range is a value with its interval. `kind` has its CSS classes."""

    value: float
    low: float
    high: float
    kind: str
    title: str


def ranges(bars: Sequence[Range]) -> str:
    low, high = min(bar.low for bar in bars), max(bar.high for bar in bars)
    high, bottom = max(high, low + 1e-9), RANGE_HEIGHT * len(bars)

    def x(value: float) -> float:
        return round(RANGE_LEFT + (value - low) / (high - low) * (WIDTH - RANGE_LEFT - MARGIN), 1)

    parts = []
    for tick in _ticks(low, high):
        parts.append(f'<path class="grid" d="M{x(tick)} 0V{bottom}"/>')
        parts.append(_text(x(tick), bottom + 16, f"{tick:.5g}", "middle"))
    for number, bar in enumerate(bars):
        y = RANGE_HEIGHT * number + RANGE_HEIGHT // 2
        title = bar.title if len(bar.title) <= 26 else f"…{bar.title[-25:]}"
        parts.append(_text(RANGE_LEFT - 8, y + 4, title, "end"))
        parts.append(f'<path class="line {bar.kind}" d="M{x(bar.low)} {y}H{x(bar.high)}"/>')
        parts.append(f'<circle class="{bar.kind}" cx="{x(bar.value)}" cy="{y}" r="3"/>')
    return _svg(WIDTH, bottom + BOTTOM, parts)


def timeline(line: Timeline) -> str:
    """In each slice of time, a lane is filled by the shares of compute and of transfer."""
    if not line.lanes:
        return "<p class=quiet>No agent has joined yet.</p>"
    lanes = ([line.coordinator] if line.coordinator.marks else []) + line.lanes[:MAX_LANES]
    height, merged = (26, 1) if len(lanes) <= 20 else (12, 4)
    span = max(line.end, line.bin_seconds)
    scale, parts = LANES_WIDTH / span, []
    for number, lane in enumerate(lanes):
        drawn = "".join(_lane(lane, line.bin_seconds, merged, scale, height - 3))
        parts.append(f'<g transform="translate({LANES_LEFT} {8 + number * height})">{drawn}</g>')
    bottom = 8 + len(lanes) * height
    every = next((step for step in CLOCK_STEPS if span / step <= 10), span / 10)
    for at in np.arange(0, span, every):
        parts.append(_text(LANES_LEFT + at * scale, bottom + 14, duration(at), "middle"))
    return _svg(LANES_LEFT + LANES_WIDTH + 2 * MARGIN, bottom + 20, parts)


def mark(event: str, x: float, y: float, title: str = "") -> str:
    place = f'transform="translate({x:.1f} {y})" d="{MARKS[event][0]}"'
    return f'<path class="{event}" {place}><title>{escape(title)}</title></path>'


def _lane(
    lane: AgentTimeline, seconds: float, merged: int, scale: float, height: int
) -> Iterator[str]:
    name = lane.name if len(lane.name) <= 19 else f"{lane.name[:12]}…{lane.name[-6:]}"
    yield f"<g><title>{escape(lane.name)}</title>{_text(-8, height / 2 + 4, name, 'end')}</g>"
    present, transfer, compute = lane.seconds.reshape(3, -1, merged).sum(2) / (merged * seconds)
    for kind, shares in {
        "idle": present,
        "transfer": transfer + compute,
        "compute": compute,
    }.items():
        steps, end = [], 0.0
        for top, run in groupby(np.trim_zeros(np.ceil(height * shares.clip(0, 1) - 0.01), "b")):
            end += len(list(run)) * merged * seconds * scale
            steps.append(f"V{height - top:.0f}H{min(end, LANES_WIDTH):.1f}")
        yield f'<path class="{kind}" d="M0 {height}{"".join(steps)}V{height}z"/>'
    for (event, index), count in sorted(lane.marks.items(), reverse=True):
        title = f"{lane.name} {MARKS[event][1]} at {duration(index * seconds)}"
        title += f" ({count} times)" if count > 1 else ""
        yield mark(event, index * seconds * scale, height / 2, title)


def _ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 6)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: int, height: int, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img">{"".join(parts)}</svg>'
