"""Trained weights as folders that plain transformers and PEFT load."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard, ModelCardData
from safetensors import SafetensorError
from torch import Tensor

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.state import RunFingerprint, RunState
from cloud_agents.engine.network import Network
from cloud_agents.tensor_ops import Flat, TensorOps


def export_run(
    fingerprint: RunFingerprint, tokenizer: Any, weights: Flat, state: RunState, folder: TermFolder
) -> None:
    """Write a finished run's `model/`, and its `adapter/` if it has one."""
    folder.require_space(2 * weights.values.nbytes + 4 * fingerprint.source.frozen_weights)
    export = Export(fingerprint, state, weights.named, tokenizer)
    if export.has_adapter:
        with folder.writing("adapter") as partial:
            export.write_adapter(partial)
    with folder.writing("model") as partial:
        export.write_model(partial)


class Export:
    """Writes a model with its trained weights, and without any multi-token prediction heads."""

    def __init__(
        self,
        fingerprint: RunFingerprint,
        state: RunState,
        weights: Mapping[str, Tensor],
        tokenizer: Any,
    ) -> None:
        self._fingerprint, self._state, self._tokenizer = fingerprint, state, tokenizer
        self._sha256 = TensorOps.sha256(weights)
        source = fingerprint.source
        self._folder = source.locate()
        network = Network.build(source.recipe.but(gradient_checkpointing=False), self._folder)
        with torch.no_grad():
            for name, parameter in network.trained().items():
                parameter.copy_(weights[name])
        self.model = network.model
        self.has_adapter = source.recipe.lora is not None
        self._stop_at_the_end_token()

    def write_adapter(self, folder: Path) -> None:
        base = self._fingerprint.source.base
        config = self.model.peft_config["default"]
        if base and base.hub_id:
            config.base_model_name_or_path, config.revision = base.hub_id, base.commit
        self._write(folder, "peft", save_embedding_layers=False)

    def write_model(self, folder: Path) -> None:
        """Write the whole model. This merges any adapter for good, so it comes last."""
        if self.has_adapter:
            self.model, self.has_adapter = self.model.merge_and_unload(), False
        self._write(folder, "transformers")

    def _stop_at_the_end_token(self) -> None:
        """Training taught the tokenizer's end token, which the model's config may not name."""
        generation, end = self.model.generation_config, self._tokenizer.eos_token_id
        ends = generation.eos_token_id
        ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
        if end is not None and end not in ends:
            generation.eos_token_id = [*ends, end]
        if generation.pad_token_id is None:
            generation.pad_token_id = end

    def _write(self, folder: Path, library: str, **options: Any) -> None:
        try:
            self.model.save_pretrained(folder, **options)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        self._tokenizer.save_pretrained(folder)
        self._card(library).save(folder / "README.md")
        for path in folder.glob("*.safetensors"):  # Their library ignores the user's umask.
            shutil.copymode(folder / "README.md", path)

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
            "weights_sha256": self._sha256,
            **self._fingerprint.settings,
        }
        known = {name: value for name, value in facts.items() if value is not None}
        start = f"from {hub_id or 'a local model'}" if base else "from scratch"
        return ModelCard(
            f"---\n{data.to_yaml()}\n---\n\n# A language model trained with Cloud Agents\n\n"
            f"It was trained {start}.\n\n```json\n{json.dumps(known, indent=2)}\n```\n"
        )
