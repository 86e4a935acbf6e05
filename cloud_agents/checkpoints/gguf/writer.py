"""Writing `model.gguf`, one tensor at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from cloud_agents.checkpoints.export import Export
from cloud_agents.checkpoints.gguf.families import Family, unknown
from cloud_agents.checkpoints.gguf.modelfile import modelfile
from cloud_agents.checkpoints.gguf.vocabulary import Vocabulary
from cloud_agents.engine.lazy import Lazy
from cloud_agents.errors import ConfigError
from cloud_agents.system import machine
from cloud_agents.system.files import atomic_large_file
from cloud_agents.system.ownership import OwnFiles

MODEL, MODELFILE = "model.gguf", "Modelfile"
VALUES_AT_ONCE = 2**21
OLLAMA_CONTEXT = 4096
# The files of Gemma 3 with vision have the text model under a name of its own.
NOT_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.|.*\.inv_freq")
SUFFIXES = (".weight", ".bias")
TABLES = ("token_embd.weight", "output.weight")


def write_gguf(export: Export, kind: str, name: str, own: OwnFiles) -> None:
    """Write it and a Modelfile. What llama.cpp could not run is refused before any file is made."""
    config, wanted = export.config.get_text_config(), Type[kind.upper()]
    family, vocabulary = Family(config), Vocabulary(export, config.vocab_size)
    tensors = dict(_tensors(export, family, config))
    context = min(OLLAMA_CONTEXT, config.max_position_embeddings)
    text = modelfile(export.encoder, vocabulary.start_token(), context)
    with (
        own.writing(own.root / MODEL) as written,
        atomic_large_file(written) as path,
        closing(gguf.GGUFWriter(path, family.name)) as writer,
    ):
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{wanted.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        family.describe(writer)
        vocabulary.describe(writer)
        _write(writer, tensors, wanted)
    own.write(own.root / MODELFILE, text.encode())


def _tensors(export: Export, family: Family, config: Any) -> Iterator[tuple[str, Lazy]]:
    architecture = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == family.name)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    if (factors := family.rope_factors()) is not None:
        yield "rope_freqs.weight", Lazy.from_tensor(factors)
    for stored, tensor in export.text_tensors().items():
        name = stored.replace("language_model.", "")
        if NOT_TEXT.match(name) or (name == "lm_head.weight" and config.tie_word_embeddings):
            continue
        theirs = names.get_name(name, SUFFIXES) or names.get_name(f"model.{name}", SUFFIXES)
        if theirs is None:
            raise unknown(f"the tensor {stored}")
        yield theirs, tensor.then(partial(family.converted, name))


def _write(writer: gguf.GGUFWriter, tensors: dict[str, Lazy], wanted: Type) -> None:
    """Write all that the writer has been told, and then the tensors."""
    for name, tensor in tensors.items():
        kind = _type_of(name, tensor, wanted)
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    machine.release_freed_memory()
    with machine.keeping_no_large_blocks():
        for name, tensor in tensors.items():
            writer.write_tensor_data(_coded(name, tensor, _type_of(name, tensor, wanted)))


def _type_of(name: str, tensor: Lazy, wanted: Type) -> Type:
    """Vectors stay in fp32, and the tables of tokens in at least 8 bits, as in llama.cpp's."""
    if len(tensor.shape) == 1:
        return Type.F32
    if tensor.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    return Type.Q8_0 if name in TABLES and wanted == Type.Q4_0 else wanted


def _coded(name: str, tensor: Lazy, kind: Type) -> np.ndarray:
    values = tensor.read()
    parts = []
    for part in values.split(max(1, VALUES_AT_ONCE // values[0].numel())):
        if kind == Type.F16 and part.abs().max() > torch.finfo(torch.float16).max:
            raise ConfigError(f"{name} has values that are too large for f16. Use --gguf q8_0.")
        parts.append(gguf.quantize(part.float().numpy(), kind))
    return np.concatenate(parts)
