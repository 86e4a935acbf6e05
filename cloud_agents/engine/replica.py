"""An agent's copy of the model, which turns rows into losses and a gradient."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from cloud_agents.engine import attention, devices, kernels
from cloud_agents.engine.batch import MicroBatch
from cloud_agents.engine.frozen.base import FrozenBase
from cloud_agents.engine.frozen.speed import describe_streaming
from cloud_agents.engine.kernel_packages import KernelPackages
from cloud_agents.engine.limits import Activity, Limits
from cloud_agents.engine.loading import RESIDENT, Placement, loaded
from cloud_agents.engine.local_steps import run_local_steps
from cloud_agents.engine.loss import Loss, Recorder
from cloud_agents.engine.network import GENERATOR, Network
from cloud_agents.engine.sampling import generate_answers
from cloud_agents.engine.strategy import FlatParameters, PassRunner, SingleDevice, Strategy
from cloud_agents.errors import DivergedError
from cloud_agents.jobs import Memory, Outcome, Profile, Recipe
from cloud_agents.system import machine
from cloud_agents.tensor_ops import Vector, is_finite
from cloud_agents.work.kinds import KINDS, Progress
from cloud_agents.work.request import Output, Request
from cloud_agents.work.rows import TokenRow, counted_tokens, in_parts

# A GPU that is done as soon as the last kernel is launched, so many times in a row, has room.
IDLE_LEAVES = 8
IDLE = (
    "The GPU waits for the CPU, because a micro-batch is too small to fill it. "
    "A larger batch_size is faster. Set global_batch_size beside it to keep the step as it is."
)

T = TypeVar("T")
log = logging.getLogger(__name__)


class Engine(Protocol):
    """An engine is what an agent computes with: a model on one device, or on a group of them."""

    @property
    def profile(self) -> Profile: ...

    @property
    def weights(self) -> Vector: ...

    @property
    def gradients(self) -> Vector: ...

    @property
    def advice(self) -> str | None:
        """Return a better setting for this agent, if one is known."""

    def memory(self) -> list[Memory]: ...

    def begin_run(self) -> None: ...

    def perform(self, request: Request, progress: Progress) -> Output:
        """Compute one leaf, and leave `weights` unchanged. Training fills `gradients`."""


class Replica:
    """A replica computes jobs with a model, or with one rank's part of it.

    By default it has the whole model on one device.
    """

    def __init__(
        self,
        network: Network,
        recipe: Recipe,
        device: torch.device,
        threads: int,
        loss: Loss,
        strategy: Callable[[Network, torch.device], Strategy] = SingleDevice,
        base: FrozenBase | None = None,
        placement: Placement = RESIDENT,
    ) -> None:
        self.network, self.base, self._placement = network, base, placement
        self._streaming: str | None = None
        self.precision = devices.choose_precision(recipe, device)
        self.loss_scales = devices.FP16_SCALES if self.precision == "fp16" else (1.0,)
        self.limits = Limits.for_network(network, device)
        self.profile = Profile(
            hardware=devices.hardware(device),
            libraries=devices.libraries(recipe, device),
            precision=self.precision,
            threads=threads if device.type == "cpu" else 0,
        )
        self._recipe, self.loss = recipe, loss
        self._device, self._threads = device, threads
        # The model's own flag will not do: PEFT wraps a base in one mode in a module of the other.
        self._training: bool | None = None
        self._has_overflowed, self._idle_leaves = False, 0
        self._packages = KernelPackages.for_model(network.model, device)

        kernels.fuse_activations(network.model)
        kernels.fuse_adapters(network.model)
        if (device.type, self.precision) == ("cpu", "fp32") and kernels.favours_onednn():
            kernels.use_onednn(network.model)
        self.strategy = strategy(network, device)
        parameters = self.strategy.parameters
        if isinstance(parameters, FlatParameters):  # With fsdp, torch keeps the buffers.
            self.weights, self.gradients = parameters.flat_weights, parameters.flat_gradients

    @classmethod
    def build(
        cls,
        recipe: Recipe,
        base: Path | None,
        device: torch.device,
        threads: int,
        loss: Loss,
        placement: Placement = RESIDENT,
        *,
        trains: bool = True,
    ) -> Self:
        devices.use(device)
        network, frozen = loaded(recipe, base, device, placement.kept)
        if placement.is_checkpointed:
            network.checkpoint_activations()
            if device.type == "cpu":
                network.trim_heap_between_blocks()
        strategy = partial(SingleDevice, trains=trains)
        replica = cls(network, recipe, device, threads, loss, strategy, frozen, placement)
        if replica.advice:
            log.warning("%s", replica.advice)
        with replica._working(train=False):
            replica._tell_of_streaming()
        return replica

    @property
    def advice(self) -> str | None:
        is_idle = self._idle_leaves >= IDLE_LEAVES and not self._streaming
        speed = self._packages.advice or self.strategy.advice or (IDLE if is_idle else None)
        said = filter(None, (self._streaming, speed))
        return " ".join(said) or None

    def memory(self) -> list[Memory]:
        return [devices.memory_in_use(self._device)]

    def begin_run(self) -> None:
        """Forget what did not fit in an earlier run, which says nothing of this one's rows."""
        self.limits.max_sizes.clear()
        self._idle_leaves = 0
        if self.base and self._streaming and self.base.kept != self._placement.kept:
            self._streaming = None
            self.base.keep(self._placement.kept)

    def perform(self, request: Request, progress: Progress = lambda: None) -> Output:
        if self.base:
            self.base.progress = progress
        return KINDS[request.job_type].method(self)(request, progress)

    def train(self, request: Request, progress: Progress) -> Output:
        if request.inner:
            return Output(run_local_steps(self, request, request.inner, progress))
        size, seed = request.batch_size, request.seed
        return Output(self.compute(request.rows, size, seed, train=True, progress=progress))

    def evaluate(self, request: Request, progress: Progress) -> Output:
        size, seed = request.batch_size, request.seed
        return Output(self.compute(request.rows, size, seed, train=False, progress=progress))

    def log_probs(self, request: Request, progress: Progress) -> Output:
        """Return a row with the log-probabilities of each row's counted tokens."""
        rows = [row.with_arrays(number=number) for number, row in enumerate(request.rows)]
        recorder = Recorder(self.loss, request.top)
        outcome = self.compute(
            rows, request.batch_size, request.seed, train=False, progress=progress, loss=recorder
        )
        return Output(outcome, list(map(recorder.row, range(len(rows)))))

    def generate(
        self,
        request: Request,
        progress: Progress,
        on_tokens: Callable[[Tensor], None] | None = None,
    ) -> Output:
        """Return a row for each answer. `on_tokens` gets each answer's newest token."""
        sampling = request.sampling
        assert sampling
        prompts, tell = [row.tokens for row in request.rows], on_tokens or (lambda _: progress())

        def answer(size: int) -> list[TokenRow]:
            model, device = self.network.model, self._device
            with devices.autocast(self.precision, device):
                return [
                    answer
                    for part in in_parts(prompts, size)
                    for answer in generate_answers(model, part, sampling, device, tell)
                ]

        with self._working(train=False):
            size = min(request.batch_size, len(prompts) or 1)
            answers = self._within_limits(answer, "generation", size, request.seed)
        return Output(self._outcome(Counter(loss=0), 0, "generation"), answers)

    def compute(
        self,
        rows: Sequence[TokenRow],
        batch_size: int,
        seed: int,
        *,
        train: bool,
        progress: Progress = lambda: None,
        loss: Loss | None = None,
    ) -> Outcome:
        """Return the rows' summed losses. With `train`, leave their gradient in `gradients`."""
        loss = loss or self.loss
        if len(rows) % (together := loss.rows_together):
            raise ValueError(f"{len(rows)} rows do not make whole examples of {together} rows")
        batches = in_parts(in_parts(rows, together), batch_size)
        runner = PassRunner(
            self.network, self._recipe, loss, self.precision, self._device, train, progress
        )
        activity: Activity = "training" if train else "evaluation"
        with self._working(train):
            devices.seed(seed, self._device)
            unused = devices.random_state(self._device)
            losses = self._run_at_a_finite_scale(runner, batches, activity, seed)
            used_dropout = not torch.equal(unused, devices.random_state(self._device))
        if train and self._idle_leaves < IDLE_LEAVES:
            self._idle_leaves = self._idle_leaves + 1 if runner.device_waited else 0
        outcome = self._outcome(losses, counted_tokens(rows), activity)
        return outcome.replace(used_dropout=used_dropout)

    @contextmanager
    def _working(self, train: bool) -> Iterator[None]:
        if self._training != train:
            self.network.model.train(train and self.loss.dropout)
            self._training = train
        # On a CPU, each layer's dequantised weight would leave a hole between the activations.
        frugal = self._recipe.quantization != "none" and self._device.type == "cpu"
        heap = machine.keeping_no_large_blocks() if frugal else nullcontext()
        with GENERATOR, heap, torch.set_grad_enabled(train), attention.fused_kernels(self._device):
            devices.use(self._device)
            torch.set_num_threads(self._threads)
            yield

    def _outcome(self, losses: Counter[str], tokens: int, activity: Activity) -> Outcome:
        limited = self.limits.inexact(self._device, activity)
        return Outcome(
            loss=losses.pop("loss"),
            extra_losses=dict(losses),
            tokens=tokens,
            profile=self.profile,
            inexact=self.strategy.inexact or limited or self._packages.inexact,
        )

    def _run_at_a_finite_scale(
        self, runner: PassRunner, batches: Sequence[MicroBatch], activity: Activity, seed: int
    ) -> Counter[str]:
        """Run the leaf, and start again with a lower loss scale after an overflow."""

        def run(_: int) -> Counter[str]:
            runner.max_size = self.limits.max_sizes.get(activity)
            return self.strategy.run(runner, batches)

        scales = list(self.loss_scales if runner.train else [1.0])
        while scales:
            runner.scale = scales[0]
            losses = self._within_limits(run, activity, max(map(len, batches), default=1), seed)
            if not all(map(math.isfinite, losses.values())):
                raise DivergedError(f"the loss is not finite in {self.precision}")
            if not runner.train or self._unscale(scales.pop(0)):
                return losses
            if scales and not self._has_overflowed:
                self._has_overflowed = True
                log.warning(
                    "fp16 overflows, so passes are computed twice. Set precision: bf16 or fp32."
                )
        raise DivergedError(f"the gradient is not finite in {self.precision}")

    def _within_limits(
        self, work: Callable[[int], T], activity: Activity, size: int, seed: int
    ) -> T:
        """Work at a size that fits, and start again after a lack of memory or a missing kernel."""
        can_retry = self.strategy.can_retry or activity == "generation"  # There no rank waits.
        while True:
            self._begin_try(seed)
            try:
                found = work(self.limits.fitting(activity, size))
            except (RuntimeError, MemoryError) as error:
                if not (remedy := can_retry and self._remedy(error, activity, size)):
                    raise
            else:
                self._tell_of_streaming()
                return found
            # The error held the pass's tensors, and cuBLAS cannot use what is in torch's cache.
            devices.release_memory()
            remedy()

    def _remedy(self, error: Exception, activity: Activity, size: int) -> Callable[[], None] | None:
        """Return what to do before another try. Smaller passes come last, as they change bits."""
        base, lacks_memory = self.base, devices.is_out_of_memory(error)
        if lacks_memory and self.strategy.can_retry:
            if activity == "training" and not self.network.is_checkpointed:
                return self.network.checkpoint_activations
            if base and base.can_shrink:
                return base.shrink
        if not self.limits.tighten(error, activity, size):
            return None
        # Beside smaller passes, the layers may fit again.
        return partial(base.keep, self._placement.kept) if base and lacks_memory else lambda: None

    def _tell_of_streaming(self) -> None:
        if (base := self.base) and base.kept < len(base.layers) and not self._streaming:
            place = self._recipe, self._device, self._placement.tokens
            how = describe_streaming(base.layers, base.kept, *place)
            self._streaming = f"The model does not fit the {self._device.type}, so it {how}."
            log.warning("%s", self._streaming)

    def _begin_try(self, seed: int) -> None:
        torch.set_deterministic_debug_mode("error" if self.limits.deterministic else "default")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        devices.seed(seed, self._device)

    def _unscale(self, scale: float) -> bool:
        """Divide the gradient by the loss scale, and return whether it is finite on every rank."""
        buffers = self.strategy.parameters.buffers
        if scale != 1:
            for buffer in buffers:
                buffer.div_(scale)
        # A sum is the quickest check, but finite values can overflow it.
        finite = all(math.isfinite(buffer.sum()) or is_finite(buffer) for buffer in buffers)
        return not self.strategy.total(float(not finite))
