"""Whether a model can be trained, and which parts of it. None of this needs its weights."""

import shlex
from pathlib import Path
from typing import Any

from torch import nn

from cloud_agents.config import Settings
from cloud_agents.engine import architecture, nf4
from cloud_agents.engine.adapters import plain_name
from cloud_agents.engine.kernels import ADAPTER
from cloud_agents.engine.packing import can_pack
from cloud_agents.engine.trial_pass import trial_pass
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Quantization, Recipe

# Only a pass with weights would show what is wrong with these.
UNFIT = {
    "cpmant": "its tokens see those after them",
    "xlnet": "its tokens see those after them",
    "prophetnet": "it predicts several tokens at once",
    "shieldgemma2": "it is a classifier of images",
    "reformer": "it takes only rows of certain lengths, and has a backward pass of its own",
}
# transformers can turn these back into plain weights with no further library.
DEQUANTISED_BY = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
DEQUANTISE = (
    "import sys, transformers as t; _, name, to = sys.argv; "
    "kind = getattr(t, t.AutoConfig.from_pretrained(name).architectures[0]); "
    "model = kind.from_pretrained(name, quantization_config=t.{}(dequantize=True)); "
    "model.save_pretrained(to, save_original_format=False); "
    "t.AutoTokenizer.from_pretrained(name).save_pretrained(to)"
)


def quantization_of(config: Settings, stored: dict[str, Any] | None) -> Quantization:
    """Return how the base is held, which is NF4 also where its files are. Refuse what cannot be."""
    in_nf4, method = nf4.is_nf4(stored or {}), str((stored or {}).get("quant_method"))
    if stored and not (in_nf4 or (method == "mxfp4" and config.lora)):
        raise _quantised_otherwise(config.model_id, method)
    if not in_nf4 and config.quantization == "none":
        return "none"
    if not config.lora:
        raise ConfigError(
            "a base in NF4 is frozen, so only an adapter can be trained. Set lora: true"
        )
    if config.agent_parallel in ("fsdp", "pipeline"):
        raise ConfigError("a base in NF4 cannot be split over devices. Set agent_parallel: ddp")
    nf4.require_library()
    return "nf4"


def _quantised_otherwise(model_id: str, method: str) -> ConfigError:
    cause = f"model_id: {model_id} is quantised with {method}, "
    if method == "mxfp4":
        cause += "on which only an adapter can be trained. Set lora: true, or else:"
    else:
        cause += "and only NF4 can be trained over."
    if method not in DEQUANTISED_BY:
        return ConfigError(f"{cause} Name the original model, or a copy of it in NF4.")
    words = ["python", "-c", DEQUANTISE.format(DEQUANTISED_BY[method]), model_id, "bf16-copy"]
    return ConfigError(
        f"{cause} Name a copy of it in bf16. "
        f"This makes one, given 2 bytes of memory for each weight:\n{shlex.join(words)}"
    )


def left_out_of(model: Any, recipe: Recipe, folder: Path | None) -> list[str]:
    """Return the modules that a new run leaves as they are. Refuse a model that is of no use."""
    _require_causal(model)
    towers = architecture.towers(model) if folder else []
    if can_pack(model):  # Tests cover these, so they need no trial.
        return towers
    uses = trial_pass(recipe.replace(lora=None, left_out=towers), folder)
    if not recipe.lora:
        return towers
    return towers + sorted({*_read_by_kernels(model), *uses.unusual})


def _require_causal(model: Any) -> None:
    """Refuse a model whose tokens see those after them. Its loss would fall, and mean nothing."""
    kind, text = model.config.model_type, model.config.get_text_config()
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise ConfigError(f"{kind} is not a causal language model of text. Choose one that is.")
    switches = {"causal": False, "use_bidirectional_attention": True}
    switches |= {"is_decoder": False} if hasattr(text, "add_cross_attention") else {}
    wrong = [key for key, value in switches.items() if getattr(text, key, None) is value]
    looks_back = any(getattr(each, "is_causal", False) for each in model.get_decoder().modules())
    cause = UNFIT.get(kind)
    if wrong and not looks_back:
        cause = f"with {wrong[0]}: {switches[wrong[0]]}, its tokens see those after them"
    if cause:
        raise ConfigError(f"{kind} cannot be trained here: {cause}. Choose another model.")


def _read_by_kernels(model: Any) -> list[str]:
    """Return the layers whose weight Mamba's GPU kernels read. An adapter there would not count."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if "Mamba" in type(module).__name__ or path.endswith(".mamba")
        for name in ("dt_proj", "out_proj")
        if isinstance(getattr(module, name, None), nn.Linear)
    ]


def lost_by_peft(adapted: Any) -> list[str]:
    """Return the layers whose adapter would not load. PEFT renames its keys like a base's."""
    from peft import get_peft_model_state_dict
    from peft.utils import transformers_weight_conversion as conversion

    saved = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    read = conversion.convert_peft_adapter_state_dict_for_transformers(
        adapted, adapted.peft_config[ADAPTER], saved
    )
    if saved.keys().isdisjoint(read):
        raise ConfigError("lora: PEFT could not load an adapter for this model. Remove lora.")
    return sorted({plain_name(key).partition(".lora_")[0] for key in saved.keys() - read.keys()})
