"""How a model lies on its devices and runs micro-batches there. `parallel` has the other ways."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from cloud_agents.engine.batch import Batch, MicroBatch, by_length
from cloud_agents.engine.devices import autocast, is_idle
from cloud_agents.engine.loss import Loss, Prediction
from cloud_agents.engine.network import Network
from cloud_agents.engine.packing import can_pack, packed
from cloud_agents.jobs import Layout, Precision, Recipe
from cloud_agents.system import machine
from cloud_agents.tensor_ops import Flat, layout_of
from cloud_agents.work.rows import in_parts

WORTH_RELEASING = 2**22


@dataclass
class PassRunner:
    """A runner makes the forward and backward passes of one leaf, at one loss scale."""

    network: Network
    recipe: Recipe
    loss: Loss
    precision: Precision
    device: torch.device
    train: bool
    progress: Callable[[], None]
    scale: float = 1.0
    max_size: int | None = None
    device_waited: bool = False

    @property
    def with_router(self) -> bool:
        return self.train and self.recipe.router_aux_loss_coef > 0

    def forward(self, batch: Batch, embedded: Tensor | None = None) -> dict[str, Tensor]:
        with autocast(self.precision, self.device):
            return self.loss.sums(self._predict(batch, embedded), batch)

    def _predict(self, batch: Batch, embedded: Tensor | None) -> Prediction:
        """Run the model, and make logits only where a token counts.

        The positions are picked on their way into the output layer, so that whatever the model
        does after it, such as capping or scaling the logits, still happens. Where they are many,
        the output layer takes them in pieces instead.
        A later stage of a pipeline has no embeddings, and gives something `embedded` instead.
        """
        heads, readout = list(self.network.heads) if self.train else [], self.loss.readout(batch)
        places, wanted = zip(*(batch.counted(n) for n in range(1, len(heads) + 2)), strict=True)
        targets, layer = torch.cat(wanted), self.network.output_layer
        picked: list[Tensor] = []

        def pick(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            own, *further = (inputs[0].flatten(0, 1).index_select(0, each) for each in places)
            further = [h + functional.silu(head(h)) for head, h in zip(heads, further, strict=True)]
            picked.append(torch.cat([own, *further]))
            return picked[0][None, :1] if in_pieces else picked[0][None]

        in_pieces = layer.needs_pieces(len(targets))
        options: dict[str, Any] = {"output_router_logits": True} if self.with_router else {}
        options |= {"input_ids": batch.tokens} if embedded is None else {"inputs_embeds": embedded}
        with layer.module.register_forward_pre_hook(pick), layer.probing(in_pieces) as check:
            output = self.network.model(**batch.inputs, use_cache=False, **options)
        if heads and not picked:
            raise ValueError("this model's output layer cannot take multi_token_prediction")
        if not picked:
            logits = output.logits.flatten(0, 1).index_select(0, places[0])
            each, details = readout(logits, targets, slice(None))
        elif in_pieces:
            check(output.logits)
            each, details = layer.read(picked[0], targets, self.scale, readout)
        else:
            each, details = readout(output.logits[0], targets, slice(None))

        own, further = each.tensor_split([len(wanted[0])])
        extra = {"mtp_loss": -further.sum() / len(heads)} if heads else {}
        if self.with_router and torch.is_tensor(getattr(output, "aux_loss", None)):
            extra["aux_loss"] = output.aux_loss.float() * len(own)
        return Prediction(own, details[: len(own)], extra)

    def scaled_loss(self, losses: Mapping[str, Tensor]) -> Tensor:
        """Return the one number that the backward pass starts from."""
        weights = {
            "loss": 1.0,
            "aux_loss": self.recipe.router_aux_loss_coef,
            "mtp_loss": self.recipe.mtp_loss_weight,
        }
        return torch.stack(
            [self.scale * weights[name] * losses[name] for name in weights if name in losses]
        ).sum()

    def run_whole(self, batch: MicroBatch) -> dict[str, Tensor]:
        """Run the micro-batch in exactly one pass. Its losses stay on the device, unwaited for."""
        with self._laid_out(batch) as laid_out:
            losses = self.forward(laid_out)
            if self.train:
                self.scaled_loss(losses).backward()
        self.progress()
        return {name: loss.detach() for name, loss in losses.items()}

    def run(self, batches: Sequence[MicroBatch]) -> Counter[str]:
        """Run the micro-batches in the passes that suit the device, and add up their losses.

        A CPU gains nothing from padding, but the router's loss needs its micro-batch whole.
        """
        if self.device.type == "cpu" and not (self.with_router or self._packs):
            batches = [part for batch in batches for part in by_length(batch)]
        passes = [self.run_whole(batch) for batch in self.fitted(batches)]
        self.device_waited = is_idle(self.device)
        return summed(passes)

    @property
    def _packs(self) -> bool:
        """Say whether to pack rows. The draws of dropout would change with their layout."""
        is_random = self.train and self.loss.dropout and self.network.draws_at_random
        return not is_random and can_pack(self.network.model)

    def _laid_out(self, batch: MicroBatch) -> AbstractContextManager[Batch]:
        """Share a prefix only where each row then gets what it would get alone.

        On Apple's GPUs the gradients of its rows would be added in no fixed order.
        """
        if not self._packs:
            return nullcontext(Batch.padded(batch, self.device))
        share = not (self.with_router or self.device.type == "mps")
        return packed(self.network.model.config, batch, self.device, share=share)

    def fitted(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """Split the micro-batches that are known not to fit in memory."""
        return [part for batch in batches for part in in_parts(batch, self.max_size or len(batch))]


def summed(passes: Sequence[Mapping[str, Tensor | float]]) -> Counter[str]:
    """Add up the passes' losses on the host. This is where a leaf waits for its device."""
    totals: Counter[str] = Counter()
    for losses in passes:
        totals.update({name: float(loss) for name, loss in losses.items()})
    return totals


@dataclass
class LocalParameters:
    """These are the trained tensors, or the parts of them, that lie on one device.

    `buffers` are all the memory of the gradients. Of several devices that hold the same values,
    only one has them in `owned`. A part of a tensor begins at its value in `offsets`.
    """

    weights: Mapping[str, Tensor]
    gradients: Mapping[str, Tensor]
    buffers: list[Tensor]
    owned: Collection[str]
    offsets: Mapping[str, int] = field(default_factory=dict)


class FlatParameters(LocalParameters):
    """These parameters and their gradients are views of two flat buffers, ready to be sent."""

    def __init__(
        self,
        trained: Mapping[str, nn.Parameter],
        layout: Layout,
        device: torch.device,
        trains: bool = True,
    ) -> None:
        self.flat_weights = weights = Flat(layout, device)
        for name, parameter in trained.items():
            parameter.data = weights.named[name]
        if len(weights) > WORTH_RELEASING:
            machine.release_freed_memory()  # Where the parameters were.
        self.flat_gradients = gradients = Flat(layout, device if trains else torch.device("meta"))
        self._pairs = [(parameter, gradients.named[name]) for name, parameter in trained.items()]
        for parameter, view in self._pairs:
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, view))
        super().__init__(weights.named, gradients.named, [gradients.values], owned=layout)

    @contextmanager
    def accumulating(self, train: bool) -> Iterator[None]:
        """With `train`, replace the gradients by the sum of the backward passes in this block.

        A parameter's first gradient overwrites the old one, which saves zeroing the buffer.
        """
        pairs = self._pairs if train else []
        for parameter, _ in pairs:
            parameter.grad = None
        yield
        for parameter, view in pairs:
            if parameter.grad is None:
                view.zero_()


def _move_gradient(view: Tensor, parameter: Tensor) -> None:
    """Move a first gradient into the flat buffer, where autograd then adds the later ones."""
    if parameter.grad is not None and parameter.grad is not view:
        # Unlike a copy, this turns -0.0 into 0.0, as adding to a zeroed buffer does.
        parameter.grad = torch.add(parameter.grad, 0.0, out=view)


class Strategy(Protocol):
    """A strategy puts a model on its device as it is made, and then runs jobs there.

    `can_retry` is false in a group: the other ranks wait for this one, so the agent starts them
    all again. `inexact` says why the same job may give other bits.
    """

    parameters: LocalParameters
    can_retry: bool = False
    advice: str | None = None
    inexact: str | None = None

    def run(self, runner: PassRunner, batches: Sequence[MicroBatch]) -> Counter[str]:
        """Return the losses of the whole job. When training, leave its gradient in `parameters`."""

    def total(self, value: float) -> float:
        """Return the sum of a value over all the model's devices."""


class SingleDevice(Strategy):
    """The model computes on one device. Unless it `trains`, its gradients take no memory."""

    parameters: FlatParameters
    can_retry = True

    def __init__(self, network: Network, device: torch.device, trains: bool = True) -> None:
        layout = layout_of(network.trained())
        self.parameters = FlatParameters(network.trained(), layout, device, trains)

    def run(self, runner: PassRunner, batches: Sequence[MicroBatch]) -> Counter[str]:
        with self.parameters.accumulating(runner.train):
            return runner.run(batches)

    def total(self, value: float) -> float:
        return value
