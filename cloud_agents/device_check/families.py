"""Tiny random models of this year's families, and whether a run's export is what it trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file

from cloud_agents.data import load_tokenizer
from cloud_agents.engine.architecture import auto_class, whole_class
from cloud_agents.engine.nf4 import is_transposed

TEXT: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 320,
}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TEXT |= {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
WINDOWED = TEXT | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
TOWER |= {"num_attention_heads": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "gemma3": {
        "text_config": WINDOWED,
        "vision_config": TOWER | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": WINDOWED
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "global_head_dim": 32, "pad_token_id": 0}
        | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16},
        "vision_config": TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16},
        "audio_config": TOWER | {"output_proj_dims": 64},
    },
    "qwen3_5": {
        "text_config": TEXT
        | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 64}
        | {"intermediate_size": 64},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "ministral3"},
        "vision_config": TOWER | {"model_type": "pixtral"},
    },
    "phi3": TEXT | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "granitemoehybrid": TEXT
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "num_experts_per_tok": 0}
    | {"shared_intermediate_size": 128, "logits_scaling": 8.0}
    | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16},
    "qwen3_moe": TEXT | EXPERTS | {"moe_intermediate_size": 64},
    "gpt_oss": WINDOWED | EXPERTS,
}
TOKENS = torch.tensor([list(b"Every row begins with these words. 7? ab")])
ROUNDING = 1e-4


class Gaps(NamedTuple):
    """An exported model's logits are at most so far from PEFT's, and from the base's."""

    from_peft: float
    from_base: float

    @property
    def is_right(self) -> bool:
        return self.from_peft <= min(ROUNDING, self.from_base / 100) and self.from_base > 0


def save_random(config: Any, folder: Path, dtype: torch.dtype = torch.float32) -> str:
    torch.manual_seed(0)
    whole_class(config).from_config(config, dtype=dtype).save_pretrained(folder)
    load_tokenizer("bytes").save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def plain_base(base: str, quantised: Sequence[str] = ()) -> Any:
    """Load the base in fp32. The `quantised` weights have been through bitsandbytes and back."""
    config = transformers.AutoConfig.from_pretrained(base)
    model = auto_class(config).from_pretrained(base, dtype="float32")
    for name in quantised:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        weight = model.get_parameter(name)
        weight = weight.T if is_transposed(model, name) else weight
        code = quantize_4bit(weight.contiguous(), compress_statistics=True, quant_type="nf4")
        weight.copy_(dequantize_4bit(*code))
    return model


@torch.no_grad()
def export_gaps(base: str, output: Path, quantised: Sequence[str] = ()) -> Gaps:
    """Load `model/` as its base loads, and `adapter/` on the base."""
    from peft import PeftModel

    config = transformers.AutoConfig.from_pretrained(output / "model")
    merged, report = whole_class(config).from_pretrained(
        output / "model", dtype="float32", output_loading_info=True
    )
    before, after = (
        load_file(Path(each, "model.safetensors")) for each in (base, output / "model")
    )
    lost = before.keys() - after.keys()
    if wrong := [*report["missing_keys"], *report["mismatched_keys"], *lost]:
        raise ValueError(f"the export lacks {min(wrong)}")
    plain = plain_base(base, quantised)
    ours, untrained = (each(input_ids=TOKENS, use_cache=False).logits for each in (merged, plain))
    theirs = PeftModel.from_pretrained(plain, output / "adapter")(input_ids=TOKENS, use_cache=False)
    return Gaps(*((ours - each).abs().max().item() for each in (theirs.logits, untrained)))
