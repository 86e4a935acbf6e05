"""The `pipeline` strategy, which keeps matrices whole and sends only hidden states."""

import math
import time
from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from cloud_agents.engine.batch import Batch, ExampleRows, MicroBatch
from cloud_agents.engine.devices import autocast, choose_precision
from cloud_agents.engine.network import Network, base_reader
from cloud_agents.engine.parallel.rank import ReplicaSpec, all_gather, all_losses, all_sum
from cloud_agents.engine.parallel.stages import EndOfStage, Stage
from cloud_agents.engine.strategy import FlatParameters, PassRunner, Strategy
from cloud_agents.tensor_ops import layout_of
from cloud_agents.work.rows import in_parts

MICRO_BATCHES_PER_STAGE = 2
NEW_TIMING = 0.2  # Its weight in the moving average.
IDLE_SHARE = 0.1


def recommended(seconds: Sequence[float], examples: int) -> int:
    """Return the fewest micro-batches with which filling and draining add only a tenth in time."""
    return max(1, min(examples, math.ceil((sum(seconds) / max(seconds) - 1) / IDLE_SHARE)))


class Pipelined(Strategy):
    """Every rank has some of the layers, and micro-batches flow through them."""

    parameters: FlatParameters
    total = staticmethod(all_sum)

    def __init__(self, spec: ReplicaSpec, network: Network, device: torch.device) -> None:
        self._rank, self._size, self._device = dist.get_rank(), dist.get_world_size(), device
        self._wanted, self._seconds = spec.options.micro_batches, [0.0] * self._size
        if self._wanted == "auto":
            self.inexact = "a pipeline chose its micro-batches by its timings"
        self._embedding = network.model.get_input_embeddings().weight
        self._width = network.model.config.get_text_config().hidden_size
        self._stage = Stage(network.model, self._rank, self._size)

        holders = self._stage.holders()
        holders |= {id(parameter): [self._size - 1] for parameter in network.heads.parameters()}
        self._holders = {name: tuple(holders[id(p)]) for name, p in network.trained().items()}
        shared = sorted({stages for stages in self._holders.values() if len(stages) > 1})
        self._sharers = {stages: dist.new_group(list(stages)) for stages in shared}
        self._load(spec, network, {key for key, ranks in holders.items() if self._rank in ranks})

        tokens = torch.zeros(1, 2, dtype=torch.long, device=device)
        with torch.no_grad(), autocast(choose_precision(spec.recipe, device), device):
            tuples = self._rank == 0 and self._stage.first_block_returns_a_tuple(tokens)
            self._stage.blocks_return_tuples = bool(all_sum(tuples))
            if self._rank > 0:
                self._stage.require_only_hidden_states(self._hidden(tokens.shape, device))

    def run(self, runner: PassRunner, batches: Sequence[MicroBatch]) -> Counter[str]:
        examples, own = [example for batch in batches for example in batch], Counter[str]()
        parts = self._micro_batches(examples, runner.max_size or len(batches[0]))
        spent = 0.0

        def forward(received: Tensor, number: Tensor) -> Tensor:
            """torch calls this with a micro-batch's number, since every rank has the tokens."""
            nonlocal spent
            batch, began = parts[int(number)], time.monotonic()
            output = self._forward(runner, batch, received if self._rank else None, own)
            output.flatten()[0].item()  # A GPU has finished only when it is asked for a value.
            spent += time.monotonic() - began
            runner.progress()
            return output

        module = nn.Module()
        module.forward = forward
        with self.parameters.accumulating(runner.train):
            self._flow(module, parts, runner.train)
        if runner.train:
            tokens = sum(part.tokens.numel() for part in parts)
            self._note_time(spent / tokens, len(examples), len(parts))
            for name, gradient in self.parameters.gradients.items():
                if len(stages := self._holders[name]) > 1:
                    dist.all_reduce(gradient, group=self._sharers[stages])
        return all_losses(own)

    def _load(self, spec: ReplicaSpec, network: Network, held: set[int]) -> None:
        """Give memory to the parameters whose ids are in `held`, and drop the other blocks."""
        trained = {name: p for name, p in network.trained().items() if id(p) in held}
        layout, frozen = layout_of(trained), network.frozen()
        for parameter in (*network.model.parameters(), *network.heads.parameters()):
            if id(parameter) in held:
                # A trained one gets its memory from the flat buffer.
                shape = (0,) if parameter.requires_grad else parameter.shape
                empty = torch.empty(shape, dtype=parameter.dtype, device=self._device)
                torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
        if spec.base:
            reader = base_reader(spec.recipe, spec.base)
            for name in (name for name, tensor in frozen.items() if not tensor.is_meta):
                reader.fill(name, frozen[name])
        self.parameters = FlatParameters(trained, layout, self._device)
        self.parameters.owned = {name for name in trained if self._holders[name][0] == self._rank}
        self._stage.replace_the_others()
        for module in network.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self._device))

    def _hidden(self, shape: Sequence[int], device: torch.device | str) -> Tensor:
        """Return ones in the form of the hidden states that pass between stages."""
        return torch.ones(*shape, self._width, dtype=self._embedding.dtype, device=device)

    def _micro_batches(self, examples: list[ExampleRows], max_size: int) -> list[Batch]:
        """Split the job into batches of one shape, since a stage must know what it will receive."""
        wanted = self._wanted
        if wanted == "auto" and max(self._seconds):
            wanted = recommended(self._seconds, len(examples))
        count = wanted if isinstance(wanted, int) else MICRO_BATCHES_PER_STAGE * self._size
        size = min(math.ceil(len(examples) / count), max_size)
        filler = [row._replace(counted=row.counted & False) for row in examples[-1]]
        longest = max(len(row.tokens) for example in examples for row in example)
        parts = in_parts(examples + [filler] * (-len(examples) % size), size)
        return [Batch.padded(part, self._device, longest) for part in parts]

    def _flow(self, module: nn.Module, parts: list[Batch], train: bool) -> None:
        first, last, count = self._rank == 0, self._rank == self._size - 1, len(parts)
        numbers = torch.arange(count, device=self._device)
        hidden = self._hidden(parts[0].tokens.shape, "meta").requires_grad_(train)
        loss = torch.empty(1, device="meta", requires_grad=train)
        stage = PipelineStage(
            module,
            self._rank,
            self._size,
            self._device,
            input_args=numbers[:1] if first else hidden,
            output_args=loss if last else hidden,
        )
        kind = Schedule1F1B if train and count >= self._size else ScheduleGPipe
        loss_fn = (lambda objective, _: objective.sum()) if train else None
        schedule = kind(stage, count, loss_fn, scale_grads=False)
        target = numbers if last and train else None
        inputs = [numbers] if first else []
        schedule.step(*inputs, target=target, return_outputs=False, number=numbers)

    def _forward(
        self, runner: PassRunner, batch: Batch, hidden: Tensor | None, own: Counter[str]
    ) -> Tensor:
        if hidden is not None:
            self._stage.incoming = hidden
        try:
            losses = runner.forward(batch, hidden)
        except EndOfStage as end:
            return end.hidden.to(self._embedding.dtype)
        own.update({name: loss.item() for name, loss in losses.items()})
        return runner.scaled_loss(losses)[None]

    def _note_time(self, seconds: float, examples: int, used: int) -> None:
        timed = all_gather(seconds)
        weight = NEW_TIMING if max(self._seconds) else 1.0
        self._seconds = [
            old + weight * (new - old) for old, new in zip(self._seconds, timed, strict=True)
        ]
        best = recommended(self._seconds, examples)
        shares = ", ".join(f"{each / sum(self._seconds):.0%}" for each in self._seconds)
        text = (
            f"The stages take {shares} of the time. Try --micro-batches {best} in place of {used}."
        )
        self.advice = None if best == used else text
