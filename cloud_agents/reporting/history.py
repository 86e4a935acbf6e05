"""A run's journals, folded as they grow into curves and a timeline of a bounded size."""

import math
import os
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cloud_agents.checkpoints.journal import (
    ANSWERS,
    EVENTS,
    LEDGER,
    METRICS,
    Line,
    Tail,
    figures,
    in_proportion,
)
from cloud_agents.pool.progress import CURVES_ID, Credit, Curves, Sample
from cloud_agents.system.ownership import OwnFiles

POINTS, BINS = 500, 1024
PUBLISHED_POINTS, LONGEST_TEXT = 125, 500
FIRST_BIN_SECONDS = 2**-8
MAX_ERRORS, MAX_SCORES, RECENT_ROUNDS = 20, 8, 32
REWARDS = ("reward", "answer_length", "reward_accuracy", "reward_margin", "tool_calls")
CHARTS = {
    "Loss": {"loss": "training", "eval_loss": "evaluation"},
    "Learning rate": {"learning_rate": ""},
    "Gradient norm": {"grad_norm": ""},
    "Memory (MB)": {"agent": "agents' peak", "coordinator": "coordinator"},
}


def transcript(line: Line) -> list[str]:
    """Return a line's answer, or each text, call and result of its episode."""
    parts = []
    for message in line.get("episode") or [{"role": "assistant", "content": line["answer"]}]:
        text = message["content"]
        parts += (
            [f"→ {text}"] if message["role"] == "tool" else [message.get("reasoning_content"), text]
        )
        for call in (each["function"] for each in message.get("tool_calls", ())):
            arguments = ", ".join(f"{key}={value!r}" for key, value in call["arguments"].items())
            parts.append(f"{call['name']}({arguments})")
    return list(filter(None, parts))


def prompt_of(line: Line) -> str:
    return line["prompt"] if isinstance(line["prompt"], str) else str(line["prompt"][-1]["content"])


def cut(text: str) -> str:
    return f"{text[:LONGEST_TEXT]}…" if len(text) > LONGEST_TEXT else text


class Curve:
    """When it has too many points, each two neighbours become their mean."""

    def __init__(self) -> None:
        self.last: float | None = None
        self._sums: list[list[float]] = []
        self._each = 1

    def add(self, step: int, value: float) -> None:
        self.last = value
        if self._sums and self._sums[-1][2] < self._each:
            sums = self._sums[-1]
            sums[:] = sums[0] + step, sums[1] + value, sums[2] + 1
            return
        if len(self._sums) == POINTS:
            self._sums = np.reshape(self._sums, (-1, 2, 3)).sum(1).tolist()
            self._each *= 2
        self._sums.append([step, value, 1])

    def points(self, most: int = POINTS) -> list[tuple[float, float]]:
        sums = self._sums
        if len(sums) > most:
            sums = np.add.reduceat(sums, range(0, len(sums), math.ceil(len(sums) / most))).tolist()
        return [(steps / count, values / count) for steps, values, count in sums]


@dataclass(eq=False)
class AgentTimeline:
    """This is one agent, or several of one name in turn.

    `seconds` has bins for each kind of time.
    """

    name: str
    since: float | None = None
    seconds: np.ndarray = field(default_factory=lambda: np.zeros((3, BINS)))
    marks: Counter[tuple[str, int]] = field(default_factory=Counter)


class Timeline:
    PRESENT, TRANSFER, COMPUTE = range(3)

    def __init__(self) -> None:
        self.bin_seconds, self.end = FIRST_BIN_SECONDS, 0.0
        self.coordinator = AgentTimeline("coordinator")
        self.lanes: list[AgentTimeline] = []
        self.counts: Counter[str] = Counter()
        self.errors: deque[Line] = deque(maxlen=MAX_ERRORS)
        self.of_agent: dict[str, AgentTimeline] = {}

    def add(self, line: Line) -> None:
        event, at, lane = line["event"], line["at"], self.of_agent.get(line.get("agent", ""))
        self._reach(at)
        self.counts[event] += 1
        if event == "joined":
            self._join(line["agent"], line["name"], at)
        elif event == "job" and lane:
            computed = at - line["send"]
            began = computed - line["compute"]
            self._spend(lane, self.TRANSFER, began - line["fetch"], began)
            self._spend(lane, self.COMPUTE, began, computed)
            self._spend(lane, self.TRANSFER, computed, at)
        elif event == "failed":
            self.errors.append(line | {"name": lane.name if lane else line["agent"]})
        if event in ("resumed", "died", "left"):
            for leaving in self.lanes if event == "resumed" else filter(None, [lane]):
                self._attend(leaving, until=at)
                leaving.since = None
        if event in ("died", "reissued", "resumed"):
            (lane or self.coordinator).marks[event, int(at / self.bin_seconds)] += 1

    def count_presence(self) -> None:
        """Count those who are still there as present up to the last event."""
        for lane in self.lanes:
            self._attend(lane, until=self.end)

    def _join(self, agent: str, name: str, at: float) -> None:
        free = (lane for lane in self.lanes if lane.name == name and lane.since is None)
        if (lane := next(free, None)) is None:
            self.lanes.append(lane := AgentTimeline(name))
        self.of_agent[agent], lane.since = lane, at

    def _attend(self, lane: AgentTimeline, until: float) -> None:
        if lane.since is not None:
            self._spend(lane, self.PRESENT, lane.since, until)
            lane.since = until

    def _spend(self, lane: AgentTimeline, kind: int, start: float, end: float) -> None:
        width, bins, start = self.bin_seconds, lane.seconds[kind], max(0.0, start)
        for index in range(int(start / width), int(end / width) + 1) if start < end else ():
            bins[index] += min(end, (index + 1) * width) - max(start, index * width)

    def _reach(self, at: float) -> None:
        self.end = max(self.end, at)
        while at >= BINS * self.bin_seconds:
            self.bin_seconds *= 2
            for lane in (self.coordinator, *self.lanes):
                halved = lane.seconds.reshape(3, -1, 2).sum(2)
                lane.seconds = np.hstack([halved, np.zeros_like(halved)])
                marks, lane.marks = lane.marks, Counter()
                for (event, index), count in marks.items():
                    lane.marks[event, index // 2] += count


class History:
    """`answers` are the first evaluation's and the last's. `shares` counts each agent's leaves.

    `evaluation` is the last one's line of metrics.
    """

    def __init__(self, root: Path) -> None:
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.timeline, self.step = Timeline(), 0
        self.scores: dict[str, float] = {}
        self.shares: Counter[str] = Counter()
        self.credit: dict[str, Credit] = defaultdict(Credit)
        self.speedups: deque[float] = deque(maxlen=RECENT_ROUNDS)
        self.answers: dict[int, list[Line]] = {}
        self.evaluation: Line = {}
        self._tails = {name: Tail(root / name) for name in (METRICS, LEDGER, EVENTS, ANSWERS)}
        if OwnFiles(root).is_foreign(root / ANSWERS):  # A run without scores needs no such file.
            self._tails[ANSWERS] = Tail(Path(os.devnull))

    def charts(self) -> dict[str, dict[str, str]]:
        """Return each chart's title, and its curves' keys and labels."""
        names = [key for key in REWARDS if key in self.curves] + list(self.scores)[:MAX_SCORES]
        sides = {name: {name: "training", f"eval_{name}": "evaluation"} for name in names}
        loss, *others = CHARTS.items()
        more = [
            (name, {key: label for key, label in keys.items() if key in self.curves})
            for name, keys in sides.items()
        ]
        return dict([loss, *more, *others])

    def lines(self, most: int = POINTS) -> dict[str, dict[str, list[tuple[float, float]]]]:
        """Return each chart's title, and its curves' labels and points."""
        return {
            title: {label: self.curves[key].points(most) for key, label in labels.items()}
            for title, labels in self.charts().items()
        }

    def samples(self) -> list[Line]:
        """Return a few answers of the last evaluation, right and wrong ones in proportion."""
        last = next(reversed(self.answers.values()), [])
        return in_proportion([line for line in last if "worst" not in line])

    def published(self) -> Curves:
        """Return what a dashboard draws. It is small, since the pool keeps every revision."""
        charts = {
            title: {k: [(round(x, 1), float(f"{y:.4g}")) for x, y in v] for k, v in lines.items()}
            for title, lines in self.lines(PUBLISHED_POINTS).items()
        }
        answers = [
            Sample(
                prompt=cut(prompt_of(line)),
                answer=cut("\n".join(transcript(line))),
                scores=line["scores"],
            )
            for line in self.samples()
        ]
        return Curves(id=CURVES_ID, step=self.step, charts=charts, answers=answers)

    def catch_up(self) -> None:
        for line in self._tails[METRICS].new_lines():
            self.step, self.scores = line["step"], line.get("scores", self.scores)
            self.evaluation = line if "eval_loss" in line else self.evaluation
            for key, value in figures(line).items():
                self.curves[key].add(self.step, value)
        for line in self._tails[LEDGER].new_lines():
            self.shares.update(line.get("shares", {}))
            for name, each in line.get("machines", {}).items():
                self.credit[name] += Credit(**each)
            self.speedups.extend(filter(None, [line.get("speedup")]))
            for key, count in line.get("memory", {}).items():
                if count:
                    self.curves[key].add(line["step"], count / 1e6)
        for line in self._tails[EVENTS].new_lines():
            self.timeline.add(line)
        self.timeline.count_presence()
        for line in self._tails[ANSWERS].new_lines():
            self.answers.setdefault(line["step"], []).append(line)
            for step in list(self.answers)[1:-1]:
                del self.answers[step]
