"""Every rank has some of the layers, and micro-batches flow through them."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from cloud_agents.engine.batch import Padded, TokenRow
from cloud_agents.engine.parallel.loading import BaseReader, frozen_tensors, move_buffers
from cloud_agents.engine.parallel.rank import Rank
from cloud_agents.engine.parallel.stages import EndOfStage, Stage
from cloud_agents.jobs import Outcome

MICRO_BATCHES_PER_STAGE = 2
NEW_TIMING = 0.2  # Its weight in the moving average.
IDLE_SHARE = 0.1


def recommended(seconds: Sequence[float], rows: int) -> int:
    """The fewest micro-batches with which filling and draining add a tenth to the slowest stage."""
    return max(1, min(rows, math.ceil((sum(seconds) / max(seconds) - 1) / IDLE_SHARE)))


class Pipelined(Rank):
    def compute(
        self, rows: Sequence[TokenRow], batch_size: int, seed: int, **options: Any
    ) -> Outcome:
        outcome = super().compute(rows, batch_size, seed, **options)
        if self._spec.options.micro_batches == "auto":
            return outcome.but(inexact="a pipeline chose its micro-batches by its timings")
        return outcome

    def _place(self) -> None:
        network, device, last = self._network, self._device, self.size - 1
        self._stage, self._seconds = Stage(network.model, self.rank, self.size), [0.0] * self.size
        self._embedding = network.model.get_input_embeddings().weight
        holders = self._stage.holders() | {id(p): [last] for p in network.heads.parameters()}
        self._holders = {name: holders[id(p)] for name, p in network.trained().items()}
        shared = sorted({tuple(stages) for stages in self._holders.values() if len(stages) > 1})
        self._sharers = {stages: dist.new_group(list(stages)) for stages in shared}

        own = {name: p for name, p in network.trained().items() if self.rank in holders[id(p)]}
        frozen = frozen_tensors(network)
        for parameter in (*network.model.parameters(), *network.heads.parameters()):
            if self.rank in holders[id(parameter)]:
                # A trained one gets its memory from the flat buffer.
                shape = (0,) if parameter.requires_grad else parameter.shape
                empty = torch.empty(shape, dtype=parameter.dtype, device=device)
                torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
        if self._spec.base:
            reader = BaseReader(self._spec.recipe, self._spec.base, network)
            for name in (name for name, tensor in frozen.items() if not tensor.is_meta):
                reader.fill(name, frozen[name])
        self._adopt(own, {name: self.layout[name] for name in own})
        self._stage.replace_the_others()
        move_buffers(network.model, device)
        tokens = torch.zeros(1, 2, dtype=torch.long, device=device)
        with torch.no_grad(), self._autocast():
            tuples = self.rank == 0 and self._stage.first_block_returns_a_tuple(tokens)
            self._stage.blocks_return_tuples = bool(self._total(tuples)[0])
            if self.rank > 0:
                self._stage.require_only_hidden_states(self._hidden(tokens.shape, device))

    def _hidden(self, shape: Sequence[int], device: torch.device | str) -> Tensor:
        """As the stages hand it over."""
        width = self._network.model.config.get_text_config().hidden_size
        return torch.ones(*shape, width, dtype=self._embedding.dtype, device=device)

    def _owns(self, name: str) -> bool:
        return self._holders[name][0] == self.rank

    def _run(
        self, batches: list[Sequence[TokenRow]], scale: float, progress: Callable[[], None]
    ) -> Counter[str]:
        rows, own = [row for batch in batches for row in batch], Counter[str]()
        parts = self._micro_batches(rows, len(batches[0]))
        spent = 0.0

        def forward(hidden: Tensor | None, number: int) -> Tensor:
            nonlocal spent
            began = time.monotonic()
            output = self._forward(parts[number], hidden, scale, own)
            output.flatten()[0].item()  # A GPU has finished only when it is asked for a value.
            spent += time.monotonic() - began
            progress()
            return output

        self._flow(_StageModule(forward), parts)
        if self._training:
            self._note_time(
                spent / sum(part.tokens.numel() for part in parts), len(rows), len(parts)
            )
            for name, gradient in self.gradients.named.items():
                if len(stages := tuple(self._holders[name])) > 1:
                    dist.all_reduce(gradient, group=self._sharers[stages])
        return self._total_losses(own)

    def _micro_batches(self, rows: list[TokenRow], most_rows: int) -> list[Padded]:
        """All have one shape, since the stages must know what they will receive."""
        wanted = self._spec.options.micro_batches
        if wanted == "auto" and max(self._seconds):
            wanted = recommended(self._seconds, len(rows))
        count = wanted if isinstance(wanted, int) else MICRO_BATCHES_PER_STAGE * self.size
        size = min(math.ceil(len(rows) / count), self.limits.rows or most_rows)
        filler = (rows[-1][0], np.zeros_like(rows[-1][1]))
        whole = Padded.of(rows + [filler] * (-len(rows) % size), self._device)
        return [Padded(*part) for part in zip(*(each.split(size) for each in whole), strict=True)]

    def _flow(self, module: nn.Module, parts: list[Padded]) -> None:
        first, last, count = self.rank == 0, self.rank == self.size - 1, len(parts)
        numbers, train = torch.arange(count, device=self._device), bool(self._training)
        hidden = self._hidden(parts[0].tokens.shape, "meta").requires_grad_(train)
        loss = torch.empty(1, device="meta", requires_grad=train)
        stage = PipelineStage(
            module,
            self.rank,
            self.size,
            self._device,
            input_args=numbers[:1] if first else hidden,
            output_args=loss if last else hidden,
        )
        kind = Schedule1F1B if train and count >= self.size else ScheduleGPipe
        loss_fn = (lambda objective, _: objective.sum()) if train else None
        schedule = kind(stage, count, loss_fn, scale_grads=False)
        target = numbers if last and train else None
        schedule.step(*[numbers] * first, target=target, return_outputs=False, number=numbers)

    def _forward(
        self, batch: Padded, hidden: Tensor | None, scale: float, own: Counter[str]
    ) -> Tensor:
        if hidden is not None:
            self._stage.incoming = hidden
        try:
            losses = self._losses(batch, hidden)
        except EndOfStage as end:
            return end.hidden.to(self._embedding.dtype)
        own.update({name: loss.item() for name, loss in losses.items()})
        return self._objective(losses, scale)[None]

    def _note_time(self, seconds: float, rows: int, used: int) -> None:
        timed = self._total(*(seconds * (stage == self.rank) for stage in range(self.size)))
        weight = NEW_TIMING if max(self._seconds) else 1.0
        self._seconds = [
            old + weight * (new - old) for old, new in zip(self._seconds, timed, strict=True)
        ]
        best = recommended(self._seconds, rows)
        shares = ", ".join(f"{each / sum(self._seconds):.0%}" for each in self._seconds)
        text = (
            f"The stages take {shares} of the time. Try --micro-batches {best} in place of {used}."
        )
        self.advice = None if best == used else text


class _StageModule(nn.Module):
    """Every rank has the job's tokens, so a micro-batch travels as its number."""

    def __init__(self, forward: Callable[[Tensor | None, int], Tensor]) -> None:
        super().__init__()
        self._forward = forward

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        return self._forward(received if received.is_floating_point() else None, int(number))
