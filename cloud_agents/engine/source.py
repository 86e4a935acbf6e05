"""From the settings to where a run's model comes from and how it is built."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel
from transformers import PreTrainedConfig

from cloud_agents.config import Settings
from cloud_agents.engine import architecture, files, nf4
from cloud_agents.engine.adapters import TOKENS, Adapter, adapter_sha256
from cloud_agents.engine.initial import initial_weights
from cloud_agents.engine.layers import layer_of_each
from cloud_agents.engine.loading import RESIDENT, Placement
from cloud_agents.engine.loss import Loss
from cloud_agents.engine.network import GENERATOR, Network, base_reader
from cloud_agents.engine.packing import can_pack
from cloud_agents.engine.pretrained import (
    UNREAD,
    Pretrained,
    fetch_weights,
    read_config,
    require_all_weights,
)
from cloud_agents.engine.replica import Replica
from cloud_agents.engine.scratch import scratch_config
from cloud_agents.engine.trainable import left_out_of, lost_by_peft, quantization_of
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Base, Layout, Recipe
from cloud_agents.tensor_ops import Flat, layout_of

TIED = "tie_word_embeddings"


class ModelSource(BaseModel):
    """A source says how a run's model is built, and what its first weights are.

    `base` and `folder` are the pretrained model, which agents may or may not need.
    `chat_template` is the text of one that the settings gave, since its file may go.
    `stored_weights` are all that the base's files have, with any towers, and `stored_bytes` is
    about the size of those files. `teacher` is a second model, which this one learns from.
    """

    recipe: Recipe
    layout: Layout
    layer_of: dict[str, int] = {}
    base: Base | None = None
    folder: Path | None = None
    adapter: Path | None = None
    adapter_sha256: str | None = None
    chat_template: str | None = None
    vocab_size: int
    frozen_weights: int
    quantised_weights: int = 0
    stored_weights: int = 0
    stored_bytes: int = 0
    teacher: "ModelSource | None" = None

    @property
    def with_its_teacher(self) -> list["ModelSource"]:
        return [self, self.teacher] if self.teacher else [self]

    @property
    def unread(self) -> list["ModelSource"]:
        """Return those of it and its teacher whose weights have yet to be fetched and hashed."""
        return [each for each in self.with_its_teacher if each.base and each.base.sha256 == UNREAD]

    @property
    def sha256(self) -> str:
        """Return a short hash of the weights that it starts from."""
        parts = [self.base and self.base.sha256, self.adapter_sha256]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @property
    def folders(self) -> tuple[Path, ...]:
        return tuple(each.folder for each in self.with_its_teacher if each.folder)

    @property
    def trained_weights(self) -> int:
        return sum(map(math.prod, self.layout.values()))

    @property
    def exported_weights(self) -> int:
        return self.stored_weights or self.trained_weights + self.frozen_weights

    @property
    def download_bytes(self) -> int:
        """Return what the Hub has yet to give."""
        is_of_the_hub = self.base and self.base.hub_id
        return files.missing_bytes(self.folder, self.stored_bytes) if is_of_the_hub else 0

    def with_weights(self, config: Settings, earlier: Recipe | None = None) -> Self:
        """Download the pretrained weights, and return a source that has their hash.

        Like transformers, it unties tables that the files hold apart, unless `earlier` did not.
        """
        if self.base is None or self.folder is None:
            return self
        base, folder = fetch_weights(self.base, self.folder, self.recipe)
        recipe = self.recipe.replace(base=self.recipe.base and base)
        reader = require_all_weights(recipe, folder, config.model_id)
        stored = sum(math.prod(each.shape) for each in reader.files_with(reader.tensors).values())
        found = {"base": base, "folder": folder, "stored_weights": stored}
        found["adapter_sha256"] = self.adapter and adapter_sha256(self.adapter)
        found["stored_bytes"] = sum(path.stat().st_size for path in files.weight_files(folder))
        if reader.has_tables_apart() and not (earlier and earlier.architecture.get(TIED)):
            recipe = recipe.replace(architecture=_untied(recipe.architecture))
            found |= _tensors_of(recipe, folder)
        if reader.in_nf4 and not (earlier and earlier.quantised):  # The files know best.
            experts = set(recipe.quantised) - set(nf4.linear_weights(reader.model, []))
            recipe = recipe.replace(quantised=sorted(reader.in_nf4 | experts))
            found["quantised_weights"] = _count(reader.model, recipe.quantised)
        return self.model_copy(update=found | {"recipe": recipe})

    def with_quantised_names(self) -> Self:
        """Return a source whose recipe names its weights in NF4, as those of format 1 do not."""
        if self.recipe.quantization == "none" or self.recipe.quantised or self.folder is None:
            return self
        names = base_reader(self.recipe, self.folder).names_in_nf4(self.recipe)
        return self.model_copy(update={"recipe": self.recipe.replace(quantised=names)})

    def initial_weights(self) -> Flat:
        return initial_weights(self.recipe, self.layout, self.folder, self.adapter)

    def replica(
        self,
        device: torch.device,
        threads: int,
        loss: Loss,
        placement: Placement = RESIDENT,
        *,
        trains: bool = True,
    ) -> Replica:
        """Build the model in this process, as an agent does. Its weights are not yet filled."""
        base = self.folder if self.recipe.base else None
        return Replica.build(self.recipe, base, device, threads, loss, placement, trains=trains)

    def locate(self) -> Path | None:
        """Return the pretrained model's folder, also if the checkpoint has changed machines."""
        if self.base is None or self.folder is None:
            return None
        code = self.recipe.remote_code
        if self.folder.is_dir() and files.folder_sha256(self.folder, code) == self.base.sha256:
            return self.folder
        if self.base.hub_id:
            return files.download(self.base.hub_id, self.base.commit, code)
        raise ConfigError(f"the base model is no longer in {self.folder}. Put it back there.")


def describe(
    config: Settings,
    tokenizer: Any,
    pretrained: Pretrained | None,
    tokens: Sequence[int] = (),
    earlier: Recipe | None = None,
) -> ModelSource:
    """Describe the model, or refuse it. This needs its config, and none of its weights.

    It has a row for each of the `tokens`, which are trained in any case.
    A run that is resumed leaves out the modules that its `earlier` recipe did.
    """
    base, folder, adapter = pretrained or (None, None, None)
    if folder:
        whole = read_config(folder, config)
    else:
        whole = scratch_config(config.architecture or {}, config.max_length, tokenizer)
    text = whole.get_text_config()
    context = architecture.context_of(whole)
    if context and context < config.max_length:
        raise ConfigError(
            f"max_length is {config.max_length}, and the model reads at most {context} tokens. "
            f"Set max_length: {context}"
        )
    more = dict(adapter.more) if adapter else {}
    if adapter:
        adapter.require_trains({id: tokenizer.convert_ids_to_tokens(id) for id in tokens})
    elif tokens:
        more[TOKENS] = list(tokens)
    own_vocabulary = text.vocab_size
    if folder and (tokens or TOKENS in more):
        architecture.set_vocabulary(whole, max(own_vocabulary, len(tokenizer)))
    recipe = _recipe(config, whole, base).replace(
        lora=config.lora and config.lora.stated() | more,
        base_vocabulary=own_vocabulary if text.vocab_size > own_vocabulary else 0,
    )
    with GENERATOR, _building("model_id" if folder else "architecture"):
        plain = architecture.skeleton(recipe, folder)
        recipe = recipe.replace(router_aux_loss_coef=_router_weight(config, plain))
        if earlier and earlier.architecture["model_type"] == whole.model_type:
            modules = dict(plain.named_modules())
            recipe = recipe.replace(left_out=[path for path in earlier.left_out if path in modules])
        else:
            recipe = _with_left_out(recipe, plain, folder, adapter)
    recipe = recipe.replace(quantised=_quantised(recipe, plain, earlier))
    tensors = _tensors_of(recipe, folder)
    needs_base = tensors["frozen_weights"] or recipe.remote_code
    return ModelSource(
        recipe=recipe if needs_base else recipe.replace(base=None),
        base=base,
        folder=folder,
        adapter=adapter.folder if adapter else None,
        vocab_size=text.vocab_size,
        quantised_weights=_count(plain, recipe.quantised),
        stored_bytes=_stored_bytes(whole, plain, recipe) if folder else 0,
        **tensors,
    )


def _tensors_of(recipe: Recipe, folder: Path | None) -> dict[str, Any]:
    network = _skeleton(recipe, folder)
    return {
        "layout": layout_of(network.trained()),
        "layer_of": layer_of_each(network),
        "frozen_weights": sum(tensor.numel() for tensor in network.frozen().values()),
    }


def _count(model: Any, names: Sequence[str]) -> int:
    return sum(model.get_parameter(name).numel() for name in names)


def _stored_bytes(config: Any, plain: Any, recipe: Recipe) -> int:
    """Return the size of the base's files, as far as its config tells."""
    stored, small = getattr(config, architecture.QUANTIZATION, None) or {}, 0
    if stored:
        find = nf4.linear_weights if nf4.is_nf4(stored) else nf4.expert_weights
        small = _count(plain, find(plain, recipe.left_out))
    each = (config.dtype or config.get_text_config().dtype or torch.float32).itemsize
    return int(nf4.BYTES * small + each * (architecture.weights_in(plain) - small))


def _quantised(recipe: Recipe, plain: Any, earlier: Recipe | None) -> list[str]:
    """Return the weights to hold in NF4. A resumed run keeps its own: at first, no experts."""
    if not (recipe.lora and recipe.quantization == "nf4"):
        return []
    weights = nf4.linear_weights(plain, recipe.left_out)
    if not (earlier and earlier.quantization == "nf4"):
        weights += nf4.expert_weights(plain, recipe.left_out)
    elif earlier.quantised:
        names = dict(plain.named_parameters())
        weights = [name for name in earlier.quantised if name in names]
    for name in recipe.lora.get("modules_to_save", ()):
        if any(f"{name}." in weight for weight in weights):
            raise ConfigError(
                f"lora.modules_to_save: {name} is held in NF4, so it cannot be trained in full. "
                "Name it in lora.target_modules instead."
            )
    return sorted(weights)


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    text = {"text_config": _untied(config["text_config"])} if config.get("text_config") else {}
    return config | text | {TIED: False}


def _with_left_out(
    recipe: Recipe, plain: Any, folder: Path | None, adapter: Adapter | None
) -> Recipe:
    paths = left_out_of(plain, recipe, folder)
    if adapter:
        return recipe.replace(left_out=[path for path in paths if not adapter.adapts(path)])
    if recipe.lora and not can_pack(plain):
        paths += lost_by_peft(_skeleton(recipe.replace(left_out=paths), folder).model)
    return recipe.replace(left_out=paths)


def _skeleton(recipe: Recipe, folder: Path | None) -> Network:
    with _building("lora" if recipe.lora else "model_id"), torch.device("meta"):
        return Network.build(recipe, folder, pretrained=False)


@contextmanager
def _building(key: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # Each model checks itself with errors of its own choice.
        raise ConfigError(
            f"{key}: cannot build the model: {' '.join(str(error).split())}"
        ) from None


def _recipe(config: Settings, whole: PreTrainedConfig, base: Base | None) -> Recipe:
    prediction = config.multi_token_prediction
    described = json.loads(whole.to_json_string(use_diff=False))
    quantization = quantization_of(config, described.pop(architecture.QUANTIZATION, None))
    return Recipe(
        architecture=described,
        quantization=quantization,
        base=base,
        remote_code=bool(base and config.trust_remote_code and hasattr(whole, "auto_map")),
        mtp_heads=prediction.heads if prediction else 0,
        mtp_loss_weight=prediction.loss_weight if prediction else 0.0,
        precision=config.precision,
        gradient_checkpointing=config.gradient_checkpointing,
        seed=config.seed,
    )


def _router_weight(config: Settings, model: Any) -> float:
    """Return the weight of the router's loss. A dense model's config may name one all the same."""
    has_experts = any("expert" in name or "moe" in name for name, _ in model.named_parameters())
    text = model.config.get_text_config()
    own = getattr(text, "router_aux_loss_coef", None) if has_experts else None
    if config.router_aux_loss_coef and own is None:
        raise ConfigError(
            f"router_aux_loss_coef: {model.config.model_type} has no auxiliary loss. Remove it."
        )
    wanted = config.router_aux_loss_coef if config.objective_settings.is_cross_entropy else 0.0
    return (own or 0.0) if wanted is None else wanted
