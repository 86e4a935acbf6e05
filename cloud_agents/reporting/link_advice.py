"""Noticing that the link limits a run, and saying once which setting would help."""

import logging
from statistics import median

from cloud_agents.config import Settings
from cloud_agents.jobs import Coding, Seconds
from cloud_agents.training.events import Listener
from cloud_agents.training.reducer import Counted
from cloud_agents.transport import codecs

WARM_UP_ROUNDS, ROUNDS = 1, 4
WORTH_SAYING = 1.5
LEAST_SECONDS = 0.5  # of transfer in a job. Less is lost in the noise of a busy machine.

log = logging.getLogger(__name__)


class LinkAdvice(Listener):
    """Listens to where the jobs' time goes."""

    def __init__(self, config: Settings) -> None:
        self._config, self._rounds = config, 0
        self._jobs: list[Seconds] = []
        self._said = False

    def on_round(self, step: int, results: list[Counted]) -> None:
        self._rounds += 1
        if self._said or self._rounds <= WARM_UP_ROUNDS:
            return
        self._jobs += [result.seconds for result in results]
        if (self._rounds - WARM_UP_ROUNDS) % ROUNDS == 0 and self._jobs:
            typical = {
                name: median(getattr(j, name) for j in self._jobs) for name in Seconds.model_fields
            }
            self._jobs.clear()
            if text := advice(self._config, Seconds(**typical)):
                self._said = True
                log.warning("%s", text)


def advice(config: Settings, job: Seconds) -> str | None:
    transfer = job.fetch + job.send
    if transfer < max(job.compute, LEAST_SECONDS):
        return None
    now, gains = _step_seconds(config, job, config), []
    for changes in _remedies(config, job):
        gain = now / _step_seconds(config, job, config.model_copy(update=changes))
        if gain >= WORTH_SAYING:
            settings = " ".join(f"{key}={value}".lower() for key, value in changes.items())
            gains.append(f"about {gain:.2g} times as fast with {settings}")
    if not gains:
        return None
    return (
        f"The link limits this run: a job computes for {job.compute:.2g} s and transfers for "
        f"{transfer:.2g} s. In a new output_dir, steps would be {', or '.join(gains)}."
    )


def _remedies(config: Settings, job: Seconds) -> list[dict[str, object]]:
    if config.mode != "local":
        has_bytes_to_save = job.fetch + job.send > WORTH_SAYING * 2 * job.round_trip
        is_heavy = has_bytes_to_save and config.compression in ("none", "fp16")
        lighter = {"compression": "int8"} if is_heavy else {}
        hidden = {"overlap": True} if config.mode == "sync" and not config.overlap else {}
        local: dict[str, object] = {"mode": "local", "compression": "int4"}
        return [{**hidden, **lighter}, *([] if config.rewards else [local])]
    return [{"compression": "int4"}, {"local_steps": min(1000, 4 * config.local_steps)}]


def _step_seconds(measured: Settings, job: Seconds, config: Settings) -> float:
    """Forecast a step of `config`. Fewer bytes shorten a transfer, but not its round trips."""

    def scaled(seconds: float, share: float) -> float:
        trip = min(seconds, job.round_trip)
        return trip + (seconds - trip) * share

    (up, down), (was_up, was_down) = _bits(config.compression), _bits(measured.compression)
    steps = config.steps_per_round
    compute = job.compute * steps / measured.steps_per_round
    stages = scaled(job.fetch, down / was_down), compute, scaled(job.send, up / was_up)
    whole = sum(stages) + job.round_trip  # The offer comes, and the result goes.
    # With overlap two rounds are under way at once, each in another stage.
    return (max(*stages, whole / 2) if config.overlaps_rounds else whole) / steps


def _bits(compression: Coding) -> tuple[float, float]:
    return codecs.CODECS[compression].bits, codecs.for_updates(compression).bits
