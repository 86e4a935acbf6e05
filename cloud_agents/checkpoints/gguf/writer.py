"""Writing `model.gguf`, one tensor at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from cloud_agents.checkpoints.export import Export
from cloud_agents.checkpoints.gguf.families import Family, unknown
from cloud_agents.checkpoints.gguf.modelfile import modelfile
from cloud_agents.checkpoints.gguf.vocabulary import Vocabulary
from cloud_agents.data.conversation import USER, Conversation, Turn
from cloud_agents.engine.generation import ends_of
from cloud_agents.engine.loading import Lazy
from cloud_agents.errors import ConfigError
from cloud_agents.system import machine
from cloud_agents.system.files import atomic_large_file

MODEL, MODELFILE = "model.gguf", "Modelfile"
VALUES_AT_ONCE = 2**21
OLLAMA_CONTEXT = 4096
# The files of Gemma 3 with vision have the text model under a name of its own.
NOT_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.inv_freq")
SUFFIXES = (".weight", ".bias")
TABLES = ("token_embd.weight", "output.weight")
ASKED = Conversation([Turn(USER, "a")])


class GgufExport:
    """Making one refuses whatever llama.cpp could not run, before any file is touched."""

    def __init__(self, export: Export, kind: str, name: str) -> None:
        self._export, self._type, self._name = export, Type[kind.upper()], name
        self._config = export.config.get_text_config()
        self._family = Family(self._config)
        self._vocabulary = Vocabulary(export.tokenizer, self._config.vocab_size)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors, start = dict(self._tensors()), self._start_token()
        context = min(OLLAMA_CONTEXT, self._config.max_position_embeddings)
        with (
            atomic_large_file(folder / MODELFILE) as text,
            atomic_large_file(folder / MODEL) as path,
        ):
            text.write_text(modelfile(self._export.encoder, start, context), "utf-8")
            with closing(gguf.GGUFWriter(path, self._family.name)) as writer:
                self._describe(writer, tensors, adds_start=bool(start))
                machine.release_freed_memory()
                with machine.keeping_no_large_blocks():
                    for name, tensor in tensors.items():
                        writer.write_tensor_data(_coded(name, tensor, self._type_of(name, tensor)))

    def _describe(
        self, writer: gguf.GGUFWriter, tensors: dict[str, Lazy], *, adds_start: bool
    ) -> None:
        export = self._export
        writer.add_name(self._name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{self._type.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._family.describe(writer)
        ends = [*export.encoder.end_tokens(), *ends_of(export.generation_config())]
        prompt = export.encoder.request(ASKED) if export.encoder.has_template else ""
        self._vocabulary.describe(writer, list(dict.fromkeys(ends)), prompt, adds_start=adds_start)
        if export.encoder.has_template:
            writer.add_chat_template(export.tokenizer.get_chat_template())
        for name, tensor in tensors.items():
            kind = self._type_of(name, tensor)
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def _start_token(self) -> str:
        """Return it if the tokenizer adds one, and training had it."""
        tokenizer, encoder = self._export.tokenizer, self._export.encoder
        firsts = tokenizer("a")["input_ids"][0], encoder.prompt(ASKED)[0]
        return str(tokenizer.bos_token) if set(firsts) == {tokenizer.bos_token_id} else ""

    def _tensors(self) -> Iterator[tuple[str, Lazy]]:
        config, family = self._config, self._family
        architecture = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == family.name)
        names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        if (factors := family.rope_factors()) is not None:
            yield "rope_freqs.weight", Lazy.from_tensor(factors)
        for stored, tensor in self._export.tensors().items():
            name = stored.replace("language_model.", "")
            if NOT_TEXT.match(name) or (name == "lm_head.weight" and config.tie_word_embeddings):
                continue
            theirs = names.get_name(name, SUFFIXES) or names.get_name(f"model.{name}", SUFFIXES)
            if theirs is None:
                raise unknown(f"the tensor {stored}")
            yield theirs, tensor.then(partial(family.converted, name))

    def _type_of(self, name: str, tensor: Lazy) -> Type:
        """Vectors stay in fp32, and the tables of tokens in at least 8 bits, as in llama.cpp's."""
        if len(tensor.shape) == 1:
            return Type.F32
        if tensor.shape[1] % gguf.GGML_QUANT_SIZES[self._type][0]:
            return Type.F16
        return Type.Q8_0 if name in TABLES and self._type == Type.Q4_0 else self._type


def _coded(name: str, tensor: Lazy, kind: Type) -> np.ndarray:
    values = tensor.read()
    parts = []
    for part in values.split(max(1, VALUES_AT_ONCE // values[0].numel())):
        if kind == Type.F16 and part.abs().max() > torch.finfo(torch.float16).max:
            raise ConfigError(f"{name} has values that are too large for f16. Use --gguf q8_0.")
        parts.append(gguf.quantize(part.float().numpy(), kind))
    return np.concatenate(parts)
