"""Reading the logits over pieces of the tokens, so that they never exist whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# A GPU needs larger products to stay busy.
LOGITS_AT_ONCE = {"cpu": 2**23, "mps": 2**25, "cuda": 2**26}
# By these keys a config says what its model does to the logits. A scale's has its exponent.
SCALES = {"logit_scale": 1, "lm_head_multiplier": 1, "logits_scaling": -1}
CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
PROBE = 60.0

# A readout gets the logits and the targets of some counted tokens, and their place among all.
# For each token it gives one value in fp32, which has a gradient, and details, which have none.
Readout = Callable[[Tensor, Tensor, slice], tuple[Tensor, Tensor]]
Pieces = Iterator[tuple[slice, Tensor, Tensor, Tensor]]


class WholeLogitsError(RuntimeError):
    """The model changes its logits in a way of its own, so the job starts again without pieces."""


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def log_probs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return -functional.cross_entropy(tempered(logits, temperature), targets, reduction="none")


class OutputLayer:
    """This is a model's output layer, together with what the model does to the logits after it.

    Its pieces suit the device that it is on, unless it is told of another.
    """

    def __init__(self, model: Any, device: torch.device | None = None) -> None:
        config = model.config.get_text_config()
        self.module = model.get_output_embeddings()
        self._vocabulary, self._device = config.vocab_size, device
        self._scale = 1.0
        for key, exponent in SCALES.items():
            self._scale *= (getattr(config, key, None) or 1.0) ** exponent
        self._cap = next(filter(None, (getattr(config, key, None) for key in CAPS)), None)
        self._is_as_configured: bool | None = None

    def needs_pieces(self, tokens: int) -> bool:
        return tokens > self._piece and self._is_as_configured is not False

    @contextmanager
    def probing(self, wanted: bool) -> Iterator[Callable[[Tensor], None]]:
        """Yield a check that the model treats logits as its config says. It runs only once.

        For that, known values take the place of the layer's output in this block.
        """
        if not wanted or self._is_as_configured:
            yield lambda _: None
            return
        known: list[Tensor] = []

        def replace(_: Any, __: Any, output: Tensor) -> Tensor:
            known.append(torch.linspace(-PROBE, PROBE, output.shape[-1], device=output.device))
            return known[0].clone().view(output.shape)

        def check(logits: Tensor) -> None:
            ours, theirs = self._finish(known[0]), logits.flatten().float()
            self._is_as_configured = ours.shape == theirs.shape and ours.allclose(
                theirs, 1e-4, 1e-5
            )
            if not self._is_as_configured:
                raise WholeLogitsError

        with self.module.register_forward_hook(replace):
            yield check

    def read(
        self, hidden: Tensor, targets: Tensor, scale: float, readout: Readout
    ) -> tuple[Tensor, Tensor]:
        """Return the readout of all the logits. `scale` keeps fp16 gradients from vanishing."""
        trained = [weight for weight in self.module.parameters() if weight.requires_grad]
        pieces = partial(self._pieces, targets, readout)
        values, details = _InPieces.apply(pieces, scale or 1.0, hidden, *trained)  # type: ignore[no-untyped-call]
        return values, details

    def _pieces(self, targets: Tensor, readout: Readout, hidden: Tensor) -> Pieces:
        """Yield each piece's place, its hidden states as a leaf, and its readout."""
        for start in range(0, len(targets), self._piece):
            place = slice(start, start + self._piece)
            leaf = hidden[place].detach().requires_grad_()
            yield place, leaf, *readout(self._finish(self.module(leaf)), targets[place], place)

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits if self._scale == 1 else logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    @property
    def _piece(self) -> int:
        device = (self._device or next(self.module.parameters()).device).type
        return max(1, LOGITS_AT_ONCE.get(device, LOGITS_AT_ONCE["cpu"]) // int(self._vocabulary))


class _InPieces(torch.autograd.Function):
    """Nothing of a piece outlasts it, so that the next one can have its memory.

    A frozen layer keeps each token's own gradient, which the backward pass only multiplies by a
    number, whatever the loss. A trained layer computes its pieces again.
    """

    @staticmethod
    def forward(
        context: Any,
        pieces: Callable[[Tensor], Pieces],
        scale: float,
        hidden: Tensor,
        *trained: Tensor,
    ) -> tuple[Tensor, Tensor]:
        with_slopes = hidden.requires_grad and not trained
        found, details = hidden.new_empty(len(hidden), dtype=torch.float32), None
        slopes = torch.empty_like(hidden, dtype=torch.float32) if with_slopes else hidden
        with torch.set_grad_enabled(with_slopes):
            for place, leaf, piece, more in pieces(hidden):
                if details is None:
                    details = more.new_empty(len(hidden), more.shape[1])
                found[place], details[place] = piece.detach(), more.detach()
                if with_slopes:
                    slopes[place] = (
                        torch.autograd.grad(piece.sum() * scale, leaf)[0].float() / scale
                    )
        device = hidden.device.type
        context.autocast = (
            device,
            torch.get_autocast_dtype(device),
            torch.is_autocast_enabled(device),
        )
        context.pieces, context.trained = pieces, trained
        assert details is not None
        context.save_for_backward(slopes)
        context.mark_non_differentiable(details)
        return found, details

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (kept,) = context.saved_tensors
        if not context.trained:
            return None, None, kept * gradient[:, None]
        of_hidden, *of_trained = (torch.zeros_like(each) for each in (kept, *context.trained))
        with torch.enable_grad(), torch.autocast(*context.autocast):
            for place, leaf, piece, _ in context.pieces(kept):
                of_hidden[place], *parts = torch.autograd.grad(
                    piece, (leaf, *context.trained), gradient[place]
                )
                for total in of_trained:
                    total.add_(parts.pop(0))
        return None, None, of_hidden, *of_trained
