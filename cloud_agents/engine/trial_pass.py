"""A few tokens through a model without weights, to learn what its config does not tell."""

import traceback
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cloud_agents.engine import devices
from cloud_agents.engine.loading import weightless
from cloud_agents.engine.network import CPU, GENERATOR
from cloud_agents.engine.trace import Trace
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Recipe

TOKENS = 4


class LayerUses(TorchFunctionMode):
    """This notes how a pass uses the model's linear layers.

    An `unusual` one cannot have an adapter: it does more than multiply, or its weight is used
    elsewhere too.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        layers: dict[str, Any] = {
            path: layer
            for path, layer in model.named_modules()
            if isinstance(layer, nn.Linear) and layer is not model.get_output_embeddings()
        }
        owners = Counter(id(layer.weight) for layer in layers.values())
        self.unusual = {path for path, layer in layers.items() if owners[id(layer.weight)] > 1}
        self._paths = {id(layer.weight): path for path, layer in layers.items()}
        self._in_a_layer = False
        for path, layer in layers.items():
            layer.forward = partial(self._run, path, layer, layer.forward)

    def _run(self, path: str, layer: nn.Linear, forward: Any, *given: Any, **more: Any) -> Any:
        self._in_a_layer = True
        output = forward(*given, **more)
        self._in_a_layer = False
        widths = [getattr(each, "shape", ())[-1:] for each in (*given, output)]
        if more or widths != [(layer.in_features,), (layer.out_features,)]:
            self.unusual.add(path)
        return output

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **kwargs or {})
        if isinstance(result, Tensor) and not self._in_a_layer:
            self.unusual.update(self._paths[id(each)] for each in args if id(each) in self._paths)
        return result


def trial_pass(recipe: Recipe, folder: Path | None) -> LayerUses:
    """Refuse a model that asks for more than text. Other errors may be for lack of weights."""
    model = weightless(recipe, folder, torch.float32).model
    tokens = torch.ones(1, TOKENS, dtype=torch.long)
    with GENERATOR, devices.keeping_torch_state(CPU), torch.no_grad(), Trace() as trace:
        torch.set_deterministic_debug_mode("default")
        trace.replace_weights(model)
        uses = LayerUses(model)
        try:
            for is_training in (True, False):
                with uses:
                    model.train(is_training)(
                        input_ids=tokens, attention_mask=tokens, use_cache=False
                    )
        except Exception as error:
            place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            if isinstance(error, ValueError | TypeError) and "transformers" in place.parts:
                raise ConfigError(
                    f"{model.config.model_type} cannot be trained on text alone: {error}\n"
                    "Choose another model."
                ) from None
    return uses
