"""What llama.cpp must be told of a Llama. Each other family changes a part of that."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cloud_agents.engine.lazy import LazyTensor

Metadata = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"
EXPERTS_IN = ("ffn_gate_exps.weight", "ffn_up_exps.weight")
EXPERTS_OUT = ("ffn_down_exps.weight",)
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# llama.cpp divides each frequency by a factor. One so large stops the rotation.
_NO_ROTATION = 1e30


class Family:
    """A family translates a text model's config and tensors into llama.cpp's."""

    name = "llama"
    activation = "silu"
    rope_types: tuple[str, ...] = ("default", "linear")
    # llama.cpp rotates a head's neighbouring values in these families, and transformers its halves.
    rotates_neighbours = False
    takes_biases = False
    takes_partial_rotation = False
    # A layer's tensors that the gguf package cannot name. With two names, each gets a half.
    renamed: Mapping[str, tuple[str, ...]] = {}

    def __init__(self, config: Any) -> None:
        self.config = config
        self.rope = config.rope_parameters.get(FULL, config.rope_parameters)

    @property
    def head_size(self) -> int:
        config = self.config
        even_share = config.hidden_size // config.num_attention_heads
        return int(getattr(config, "head_dim", None) or even_share)

    @property
    def rotated_size(self) -> int:
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))

    @property
    def context(self) -> int:
        """Return the tokens that llama.cpp follows. It ignores most families' sliding windows."""
        config = self.config
        window = getattr(config, "use_sliding_window", True) and getattr(
            config, "sliding_window", 0
        )
        return int(min(config.max_position_embeddings, window or config.max_position_embeddings))

    def followed(self) -> dict[str, bool]:
        """Say of each thing that a config may change whether llama.cpp would follow it."""
        config, rope_type = self.config, self.rope["rope_type"]
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        biases = ("attention_bias", "mlp_bias")
        return {
            f"the activation {activation}": activation == self.activation,
            f"the rope_type {rope_type}": rope_type in self.rope_types,
            "a partial_rotary_factor": self.takes_partial_rotation
            or self.rotated_size == self.head_size,
            **{name: self.takes_biases or not getattr(config, name, False) for name in biases},
        }

    def metadata(self) -> Metadata:
        """Return the values for the `add_` methods of `GGUFWriter`, by the rest of their names."""
        config, is_linear = self.config, self.rope["rope_type"] == "linear"
        return {
            "context_length": self.context,
            "block_count": config.num_hidden_layers,
            "embedding_length": config.hidden_size,
            "feed_forward_length": getattr(config, "intermediate_size", None),
            "head_count": config.num_attention_heads,
            "head_count_kv": self.key_value_heads(),
            "key_length": self.head_size,
            "value_length": self.head_size,
            "layer_norm_rms_eps": config.rms_norm_eps,
            "vocab_size": config.vocab_size,
            "rope_dimension_count": self.rotated_size,
            "rope_freq_base": self.rope["rope_theta"],
            "rope_scaling_type": "linear" if is_linear else None,
            "rope_scaling_factor": self.rope["factor"] if is_linear else None,
        }

    def ollama_metadata(self) -> dict[str, bool | float]:
        """Return the keys that only Ollama reads, which runs some families with code of its own."""
        return {}

    def key_value_heads(self) -> int | list[int]:
        return int(self.config.num_key_value_heads)

    def rope_tensors(self) -> dict[str, Tensor]:
        """Return by how much each frequency is slowed, where the file holds that as a tensor."""
        return {}

    def tensors(self, name: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
        """Yield what a tensor becomes, under llama.cpp's name or one that the gguf package maps."""
        tensor = self.converted(name, tensor)
        found = _IN_A_LAYER.fullmatch(name)
        if not (found and (names := self.renamed.get(found[2]))):
            yield name, tensor
        elif len(names) == 1:
            yield f"blk.{found[1]}.{names[0]}", tensor
        else:
            *experts, rows, columns = tensor.shape
            for index, theirs in enumerate(names):
                half = partial(torch.narrow, dim=-2, start=index * rows // 2, length=rows // 2)
                yield f"blk.{found[1]}.{theirs}", tensor.then(half, (*experts, rows // 2, columns))

    def converted(self, name: str, tensor: LazyTensor) -> LazyTensor:
        if self.rotates_neighbours and (".q_proj." in name or ".k_proj." in name):
            return tensor.then(partial(transposed_rows, sizes=(-1, 2, self.head_size // 2, 1)))
        return tensor

    def rope_factors(self, layer_type: str | None = None) -> dict[str, Tensor]:
        """Return the tensor that turns the plain frequencies into those of transformers."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS[self.rope["rope_type"]](self.config, layer_type=layer_type)[0]
        plain = self.rope["rope_theta"] ** (-torch.arange(len(scaled)) / len(scaled))
        return {"rope_freqs.weight": (plain / scaled).clamp(max=_NO_ROTATION)}


def transposed_rows(values: Tensor, sizes: tuple[int, int, int, int]) -> Tensor:
    """Reorder the rows: see them as an array of these sizes, and swap its middle two axes."""
    return torch.unflatten(values, 0, sizes).transpose(1, 2).reshape(values.shape)


def plus_one(weight: Tensor) -> Tensor:
    """Some norms multiply by one more than their weights, and llama.cpp's never do."""
    return weight.float() + 1


def decay_rate(logarithm: Tensor) -> Tensor:
    """A recurrent layer stores `A_log`, and llama.cpp wants A."""
    return -logarithm.float().exp()


def reshaped(tensor: LazyTensor, *shape: int) -> LazyTensor:
    return tensor.then(partial(torch.reshape, shape=shape), shape)
