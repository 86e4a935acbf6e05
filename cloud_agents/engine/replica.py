"""An agent's copy of the model, which turns rows into losses and a gradient."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from cloud_agents import machine
from cloud_agents.engine import devices, kernels
from cloud_agents.engine.batch import Padded, Task, TokenRow, by_length
from cloud_agents.engine.limits import Limits
from cloud_agents.engine.local_steps import run_local_steps
from cloud_agents.engine.loss import Loss, predict
from cloud_agents.engine.network import GENERATOR, Network
from cloud_agents.errors import DivergedError
from cloud_agents.jobs import Layout, Memory, Outcome, Profile, Recipe
from cloud_agents.tensor_ops import Flat, TensorOps, is_finite, layout_of

# Every job starts from the first, so that its result does not depend on the jobs before it.
FP16_SCALES = (2.0**8, 2.0**4, 1.0, 2.0**-4, 2.0**-8, 2.0**-12)
WORTH_RELEASING = 2**22


class Replica:
    """The whole model on one device. The ranks of a group are subclasses."""

    advice: str | None = None

    def __init__(
        self, network: Network, recipe: Recipe, device: torch.device, threads: int, loss: Loss
    ):
        self.profile = Profile(
            hardware=devices.hardware(device),
            libraries=devices.libraries(),
            precision=devices.choose_precision(recipe.precision, device),
            threads=threads if device.type == "cpu" else 0,
        )
        self._network, self._loss = network, loss
        self._device = device
        self._threads = threads
        self._loss_weights = {
            "loss": 1.0,
            "aux_loss": recipe.router_aux_loss_coef,
            "mtp_loss": recipe.mtp_loss_weight,
        }
        # The model's own flag will not do: PEFT wraps a base in one mode in a module of the other.
        self._training: bool | None = None
        self.limits = Limits()

        kernels.fuse_activations(network.model)
        if (device.type, self.profile.precision) == ("cpu", "fp32") and kernels.favours_onednn():
            kernels.use_onednn(network.model)
        self._place()

    def _place(self) -> None:
        self._network.model.to(self._device)
        trained = self._network.trained()
        self._adopt(trained, layout_of(trained))

    def _adopt(self, trained: Mapping[str, nn.Parameter], layout: Layout) -> None:
        """Make these parameters, and their gradients, views of two flat buffers."""
        self.weights = Flat(layout, self._device)
        for name, parameter in trained.items():
            parameter.data = self.weights.named[name]
        if len(self.weights) > WORTH_RELEASING:
            machine.release_freed_memory()  # Where the parameters were.
        self.gradients = Flat(layout, self._device)
        for name, parameter in trained.items():
            parameter.grad = self.gradients.named[name]

    @classmethod
    def build(
        cls, recipe: Recipe, base: Path | None, device: torch.device, threads: int, loss: Loss
    ) -> Self:
        network = Network.build(recipe, base, dtype=devices.stored_dtype(recipe, device))
        return cls(network, recipe, device, threads, loss)

    def memory(self) -> list[Memory]:
        return [devices.memory_in_use(self._device)]

    def begin_run(self) -> None:
        """What did not fit in an earlier run says nothing of this one's rows."""
        self.limits.rows = None

    def perform(self, task: Task, progress: Callable[[], None] = lambda: None) -> Outcome:
        if task.train and task.inner:
            return run_local_steps(self, task, task.inner, progress)
        (rows,) = task.steps
        return self.compute(rows, task.batch_size, task.seed, train=task.train, progress=progress)

    def held(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        return self.weights.named, self.gradients.named

    def gradient_norm(self) -> float:
        return TensorOps.norm(self.gradients.named)

    def hidden_matrices(self) -> set[str]:
        return self._network.hidden_matrices()

    def compute(
        self,
        rows: Sequence[TokenRow],
        batch_size: int,
        seed: int,
        *,
        train: bool,
        progress: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """With `train`, the sum of the token losses' gradients is left in `gradients`."""
        micro_batches = [rows[i : i + batch_size] for i in range(0, len(rows), batch_size)]
        with GENERATOR:
            torch.set_num_threads(self._threads)
            devices.seed(seed, self._device)
            unused = devices.random_state(self._device)
            losses = self._adapting(micro_batches, seed, train, progress)
            used_dropout = not torch.equal(unused, devices.random_state(self._device))
        inexact = None
        if self.limits.rows:
            inexact = "an agent ran out of memory and split its micro-batches"
        elif not self.limits.deterministic:
            inexact = f"the model needs a kernel that is not deterministic on {self._device.type}"
        return Outcome.model_validate(
            {
                "loss": losses.pop("loss"),
                "extra_losses": losses,
                "tokens": self._loss.divisor(rows),
                "profile": self.profile,
                "used_dropout": used_dropout,
                "inexact": inexact,
            }
        )

    def _adapting(
        self,
        batches: list[Sequence[TokenRow]],
        seed: int,
        train: bool,
        progress: Callable[[], None],
    ) -> dict[str, float]:
        """Start the job again after an overflow, a lack of memory or a missing kernel."""
        scales = list(FP16_SCALES if train and self.profile.precision == "fp16" else [1.0])
        while scales:
            torch.set_deterministic_debug_mode("error" if self.limits.deterministic else "default")
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            devices.seed(seed, self._device)
            try:
                losses = self._accumulate(batches, scales[0], train, progress)
            except (RuntimeError, MemoryError) as error:
                if not self._adapt(error, len(batches[0])):
                    raise
                continue
            if not np.isfinite(list(losses.values())).all():
                raise DivergedError("the loss is not finite")
            if not train or self._gradient_is_finite():
                return losses
            del scales[0]
        raise DivergedError("the gradient is not finite")

    def _adapt(self, error: Exception, rows: int) -> bool:
        return self.limits.tighten(error, rows)

    def _gradient_is_finite(self) -> bool:
        return is_finite(self.gradients.values)

    def _buffers(self) -> list[Tensor]:
        """All the memory that gradients lie in."""
        return [self.gradients.values]

    def _accumulate(
        self,
        batches: list[Sequence[TokenRow]],
        scale: float,
        train: bool,
        progress: Callable[[], None],
    ) -> dict[str, float]:
        if self._training != train:
            self._network.model.train(train)
            self._training = train
        for buffer in self._buffers() if train else ():
            buffer.zero_()
        with torch.set_grad_enabled(train):
            totals = self._run(batches, scale, progress)
        for buffer in self._buffers() if scale != 1 else ():
            buffer.div_(scale)
        return dict(totals)

    def _run(
        self, batches: list[Sequence[TokenRow]], scale: float, progress: Callable[[], None]
    ) -> Counter[str]:
        totals: Counter[str] = Counter()
        for rows in self._passes(batches):
            totals.update(self._one_pass(rows, scale))
            progress()
        return totals

    def _one_pass(self, rows: Sequence[TokenRow], scale: float) -> dict[str, float]:
        losses = self._losses(Padded.of(rows, self._device))
        if self._training:
            self._objective(losses, scale).backward()
        return {name: loss.item() for name, loss in losses.items()}

    def _losses(self, batch: Padded, embedded: Tensor | None = None) -> dict[str, Tensor]:
        with self._autocast():
            prediction = predict(
                self._network,
                batch,
                embedded,
                with_heads=bool(self._training),
                with_router=self._with_router,
            )
            return self._loss.sums(prediction, batch)

    def _objective(self, losses: Mapping[str, Tensor], scale: float) -> Tensor:
        return torch.stack([scale * self._loss_weights[n] * losses[n] for n in losses]).sum()

    def _autocast(self) -> torch.autocast:
        precision = self.profile.precision
        half = None if precision == "fp32" else devices.DTYPES[precision]
        return torch.autocast(self._device.type, half, bool(half))

    @property
    def _with_router(self) -> bool:
        return bool(self._training) and self._loss_weights["aux_loss"] > 0

    def _passes(self, batches: list[Sequence[TokenRow]]) -> Iterator[Sequence[TokenRow]]:
        """A CPU gains nothing from padding. The router's loss needs its micro-batch whole."""
        whole = self._with_router or self._device.type != "cpu"
        for batch in batches:
            for rows in [batch] if whole else by_length(batch):
                size = self.limits.rows or len(rows)
                yield from (rows[i : i + size] for i in range(0, len(rows), size))
