"""Trained weights as folders that plain transformers and PEFT load."""

import copy
import json
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor

from cloud_agents.checkpoints.checkpoint import PagedTensors
from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.merging import MergedModel
from cloud_agents.checkpoints.portable import save_config, save_tokenizer
from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.checkpoints.tensor_file import write_tensors
from cloud_agents.config import Settings
from cloud_agents.data import Encoder
from cloud_agents.data.tokenizer import make_default
from cloud_agents.engine import files
from cloud_agents.engine.architecture import auto_class, config_of
from cloud_agents.engine.devices import DTYPES
from cloud_agents.engine.end_tokens import generation_config
from cloud_agents.engine.kernels import ADAPTER
from cloud_agents.engine.lazy import LazyTensor
from cloud_agents.engine.loading import trained_network
from cloud_agents.engine.source import ModelSource
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Precision, Recipe
from cloud_agents.system.files import PROCESSORS
from cloud_agents.tensor_ops import Flat, TensorOps

ASKING = {
    "prompt_template": "Put your text in `prompt_template`, and send that as the user's turn.",
    "system_prompt": "It was taught with `system_prompt`.",
    "labels": "It was taught to answer with one of `labels`.",
}


def export_run(
    config: Settings,
    fingerprint: RunFingerprint,
    tokenizer: Any,
    weights: Flat,
    state: RunState,
    folder: TermFolder,
) -> None:
    """Write a finished run's `model/`. Its `adapter/` comes first, since that needs little."""
    source = fingerprint.source
    export = Export(config, fingerprint, state, weights.named, tokenizer)
    if source.recipe.lora:
        folder.require_space(weights.values.nbytes)
        with folder.writing("adapter") as target:
            export.write_adapter(target)
    if "model" in config.exports:
        dtype = export_dtype(source.recipe, config.export_dtype)
        folder.require_space(dtype.itemsize * source.exported_weights)
        with folder.writing("model") as target:
            export.write_model(target, dtype)
    else:  # A shorter run may have left one, which would pass for this step's.
        for path in folder.files.under(folder.root / "model"):
            folder.remove(path)
        with suppress(OSError):
            (folder.root / "model").rmdir()


def export_dtype(recipe: Recipe, wanted: Precision | None) -> torch.dtype:
    """Return the type of the exported weights. Over a quantised base, it is the base's own."""
    if wanted or recipe.quantization == "none":
        return DTYPES[wanted or "fp32"]
    own = f"torch.{recipe.architecture.get('dtype') or recipe.text_architecture.get('dtype')}"
    return next((dtype for dtype in DTYPES.values() if str(dtype) == own), torch.float32)


def require_exportable(config: Settings, source: ModelSource, tokenizer: Any) -> None:
    """Write the configs as the export will, so that they cannot fail after training."""
    ends = Encoder(tokenizer, config).end_tokens()
    with tempfile.TemporaryDirectory() as folder:
        try:
            _write_configs(source.recipe, source.folder, ends, torch.float32, Path(folder))
        except Exception as error:  # Each model checks itself with errors of its own choice.
            cause = " ".join(str(error).split())
            raise ConfigError(f"this model's config could not be exported: {cause}") from None


def _write_configs(
    recipe: Recipe, base: Path | None, ends: list[int], dtype: torch.dtype, folder: Path
) -> None:
    config = config_of(recipe, base)
    generation, text = generation_config(config, base, ends), config.get_text_config()
    _set_dtype(config, dtype)
    if not (base and (recipe.lora or text is not config)):  # Otherwise the base's class holds.
        config.architectures = [auto_class(config)._model_mapping[type(config)].__name__]
    if ends and ends[0] != getattr(text, "eos_token_id", None):
        text.eos_token_id = ends[0]
        with suppress(StrictDataclassError):  # Some configs take no list.
            text.eos_token_id = generation.eos_token_id
    save_config(config, folder)
    # `save_pretrained` refuses what many models come with, such as a temperature unused.
    generation.to_json_file(folder / "generation_config.json")


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _set_dtype(part, dtype)


class Export:
    """Writes a model with its trained weights, and without any multi-token prediction heads."""

    def __init__(
        self,
        config: Settings,
        fingerprint: RunFingerprint,
        state: RunState,
        weights: Mapping[str, Tensor],
        tokenizer: Any,
    ) -> None:
        self._fingerprint, self._state, self.asked = fingerprint, state, config.for_prompts
        self.settings = config
        self.tokenizer = tokenizer = copy.copy(tokenizer)
        if (system := self.asked.system_prompt) and system != config.system_prompt:
            make_default(tokenizer, system)
        self.sha256, self.recipe = TensorOps.sha256(weights), fingerprint.source.recipe
        self._is_mapped = isinstance(weights, PagedTensors)
        self.encoder = Encoder(tokenizer, self.asked)
        self._ends = self.encoder.end_tokens()
        code = self._base if self.recipe.remote_code else None
        self._network = trained_network(self.recipe, weights, code)
        self.config = config_of(self.recipe, code)

    def text_tensors(self) -> dict[str, LazyTensor]:
        return self._merged.text()

    def generation_config(self) -> Any:
        return generation_config(self.config, self._base, self._ends)

    def write_adapter(self, folder: Path) -> None:
        source, model = self._fingerprint.source, self._network.model
        config = model.peft_config[ADAPTER]
        config.base_model_name_or_path = str(source.folder)
        if source.base and source.base.hub_id:
            config.base_model_name_or_path, config.revision = source.base.hub_id, source.base.commit
        try:
            model.save_pretrained(folder, save_embedding_layers=False)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        self._describe(folder, "peft")
        for path in folder.glob("*.safetensors"):  # Their library ignores the user's umask.
            shutil.copymode(folder / "README.md", path)

    def write_model(self, folder: Path, dtype: torch.dtype) -> None:
        _write_configs(self.recipe, self._base, self._ends, dtype, folder)
        for path in self._base.iterdir() if self._base else ():
            is_code = self.recipe.remote_code and files.CODE.fullmatch(path.name)
            if is_code or path.name in PROCESSORS:
                shutil.copyfile(path, folder / path.name)
        write_tensors(folder / "model.safetensors", self._merged.files(), dtype)
        self._describe(folder, "transformers")

    @cached_property
    def _merged(self) -> MergedModel:
        return MergedModel(self._network, self.recipe, self._base, paged=self._is_mapped)

    @cached_property
    def _base(self) -> Path | None:
        return self._fingerprint.source.locate()

    def _describe(self, folder: Path, library: str) -> None:
        save_tokenizer(self.tokenizer, folder, self._fingerprint.source.folder)
        self._card(library).save(folder / "README.md")

    def _card(self, library: str) -> ModelCard:
        base, state = self._fingerprint.source.base, self._state
        hub_id = base.hub_id if base else None
        data = ModelCardData(
            base_model=hub_id,
            library_name=library,
            pipeline_tag="text-generation",
            tags=["cloud-agents"],
        )
        facts = {
            "steps": state.step,
            "examples": state.examples,
            "tokens": state.tokens,
            "eval_loss": state.eval_loss if state.evaluated_at == state.step else None,
            "weights_sha256": self.sha256,
            **self._fingerprint.settings,
        }
        known = {name: value for name, value in facts.items() if value is not None}
        start = f"from {hub_id or 'a local model'}" if base else "from scratch"
        return ModelCard(
            f"---\n{data.to_yaml()}\n---\n\n# A language model trained with Cloud Agents\n\n"
            f"It was trained {start}.\n\n```json\n{json.dumps(known, indent=2)}\n```\n"
            + self._how_to_ask()
        )

    def _how_to_ask(self) -> str:
        if not (asking := self.asked.model_dump(include=set(ASKING), exclude_none=True)):
            return ""
        advice = " ".join(text for name, text in ASKING.items() if name in asking)
        listing = json.dumps(asking, indent=2, ensure_ascii=False)
        return f"\n## How to ask it\n\n{advice}\n\n```json\n{listing}\n```\n"
