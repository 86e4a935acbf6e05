"""Cutting a Hugging Face model into pipeline stages, without knowing its forward method.

Each stage runs the model's own code, in which the other stages' blocks have placeholders.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from cloud_agents.engine.architecture import blocks_of, weights_in
from cloud_agents.engine.layers import even_cuts
from cloud_agents.errors import ConfigError


class EndOfStage(Exception):  # noqa: N818
    """This leaves the model's forward method with the hidden states for the next stage."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class Stage:
    """A stage is one rank's share of a model. `incoming` is what the one before handed over."""

    def __init__(self, model: Any, stage: int, stages: int) -> None:
        self.blocks = blocks_of(model)
        if len(self.blocks) < stages:
            raise ConfigError(f"a model of {len(self.blocks)} layers cannot fill {stages} stages")
        costs = [weights_in(block) for block in self.blocks]
        costs[-1] += weights_in(model.get_output_embeddings())
        self._cuts = even_cuts(costs, stages)
        self.own = self._cuts[stage]
        self.incoming = torch.empty(0)
        self.blocks_return_tuples = False
        self._model = model

    def holders(self) -> dict[int, list[int]]:
        """Return the stages that need each parameter, by id. Loose ones, like a norm, go to all."""
        last, model = len(self._cuts) - 1, self._model
        parts = [(model.get_input_embeddings(), 0), (model.get_output_embeddings(), last)]
        parts += [(self.blocks[i], stage) for stage, cut in enumerate(self._cuts) for i in cut]
        found: dict[int, set[int]] = {}
        for module, stage in parts:
            for parameter in module.parameters():
                found.setdefault(id(parameter), set()).add(stage)
        return {id(p): sorted(found.get(id(p), range(last + 1))) for p in model.parameters()}

    def replace_the_others(self) -> None:
        for index, block in enumerate(self.blocks):
            if index not in self.own:
                self.blocks[index] = _PlaceholderBlock(self, block, earlier=index < self.own.start)

    def first_block_returns_a_tuple(self, tokens: Tensor) -> bool:
        """Find out how the blocks answer, since placeholders must do the same."""
        answers: list[Any] = []
        hook = self.blocks[0].register_forward_hook(lambda _, __, output: answers.append(output))
        with hook, suppress(EndOfStage):
            self._model(input_ids=tokens, use_cache=False)
        return isinstance(answers[0], tuple)

    def require_only_hidden_states(self, hidden: Tensor) -> None:
        """Refuse a model whose later blocks read the embeddings, which only stage 0 has.

        NaNs take their place, and come through if they are read.
        """
        self.incoming = hidden
        try:
            output = self._model(inputs_embeds=hidden * torch.nan, use_cache=False).logits
        except EndOfStage as end:
            output = end.hidden
        except RuntimeError as error:  # Gemma 4 looks up the tokens again for each layer.
            if "inputs_embeds" not in str(error):
                raise
            output = hidden * torch.nan
        if output.isnan().any():
            raise ConfigError("this model's later layers read the embeddings. Give --parallel fsdp")


class _PlaceholderBlock(nn.Module):
    """This replaces a block of another stage. It gives this stage its input, or ends it."""

    def __init__(self, stage: Stage, block: nn.Module, *, earlier: bool) -> None:
        super().__init__()
        self._stage, self._earlier = stage, earlier
        # A model may ask a block what kind of attention it has.
        own = {k: v for k, v in vars(block).items() if not k.startswith("_") and k != "forward"}
        vars(self).update(own)

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor | tuple[Tensor]:
        if not self._earlier:
            raise EndOfStage(hidden_states)
        return (self._stage.incoming,) if self._stage.blocks_return_tuples else self._stage.incoming
