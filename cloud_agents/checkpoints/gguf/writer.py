"""Writing `model.gguf`, one tensor at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import closing

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from cloud_agents.checkpoints.export import Export
from cloud_agents.checkpoints.gguf.families import family_of, refused
from cloud_agents.checkpoints.gguf.family import Family
from cloud_agents.checkpoints.gguf.modelfile import modelfile
from cloud_agents.checkpoints.gguf.vocabulary import Vocabulary
from cloud_agents.engine.lazy import LazyTensor
from cloud_agents.errors import ConfigError
from cloud_agents.system import machine
from cloud_agents.system.files import atomic_large_file
from cloud_agents.system.ownership import OwnFiles

MODEL, MODELFILE = "model.gguf", "Modelfile"
VALUES_AT_ONCE = 2**21
SUFFIXES = (".weight", ".bias")
TABLES = re.compile(r"(token_embd|output|per_layer_token_embd|per_layer_model_proj)\.weight")
# These are small and sensitive: the routers, and a recurrent layer's own few weights.
IN_FP32 = re.compile(r"blk\.\d+\.(ffn_gate_inp|ssm_(a|d|alpha|beta|conv1d|norm))\b")
# For a model with such a name, llama.cpp changes the tokenizer to Phi-3's, or fails to load it.
PHI_3 = re.compile(r"(?<=phi)-?(?=3)", re.IGNORECASE)


def write_gguf(export: Export, kind: str, name: str, own: OwnFiles) -> None:
    """Write it and a Modelfile. What llama.cpp could not run is refused before any file is made."""
    family, wanted = family_of(export.config, export.tokenizer), Type[kind.upper()]
    vocabulary = Vocabulary(export, family.config.vocab_size)
    tensors = dict(_tensors(export, family))
    text = modelfile(export.encoder, family, vocabulary.start_token())
    with (
        own.writing(own.root / MODEL) as written,
        atomic_large_file(written) as path,
        closing(gguf.GGUFWriter(path, family.name)) as writer,
    ):
        writer.add_name(PHI_3.sub("_", name))
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{wanted.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_sampling_temp(0)  # A run's evaluations are greedy.
        _describe(writer, family)
        vocabulary.describe(writer)
        _write(writer, tensors, wanted)
    own.write(own.root / MODELFILE, text.encode())


def _describe(writer: gguf.GGUFWriter, family: Family) -> None:
    for key, value in family.metadata().items():
        if value is not None:
            typed = gguf.RopeScalingType(value) if key == "rope_scaling_type" else value
            getattr(writer, f"add_{key}")(typed)
    for key, value in family.ollama_metadata().items():
        kind = gguf.GGUFValueType["BOOL" if isinstance(value, bool) else "FLOAT32"]
        writer.add_key_value(f"{family.name}.{key}", value, kind)


def _tensors(export: Export, family: Family) -> Iterator[tuple[str, LazyTensor]]:
    architecture = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == family.name)
    names = gguf.get_tensor_name_map(architecture, family.config.num_hidden_layers)
    for name, factors in family.rope_tensors().items():
        yield name, LazyTensor.from_tensor(factors)
    for stored, whole in export.text_tensors().items():
        for name, tensor in family.tensors(stored, whole):
            theirs = name if name.startswith("blk.") else names.get_name(name, SUFFIXES)
            if theirs is None:
                raise refused(f"--gguf does not know the tensor {stored}.")
            yield theirs, tensor


def _write(writer: gguf.GGUFWriter, tensors: dict[str, LazyTensor], wanted: Type) -> None:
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


def _type_of(name: str, tensor: LazyTensor, wanted: Type) -> Type:
    """Vectors stay in fp32, and the tables of tokens in at least 8 bits, as in llama.cpp's."""
    if len(tensor.shape) == 1 or IN_FP32.match(name):
        return Type.F32
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    return Type.Q8_0 if TABLES.fullmatch(name) and wanted == Type.Q4_0 else wanted


def _coded(name: str, tensor: LazyTensor, kind: Type) -> np.ndarray:
    rows = tensor.read().reshape(-1, tensor.shape[-1])
    coded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(1, VALUES_AT_ONCE // rows.shape[1])
    for start in range(0, len(rows), step):
        part = rows[start : start + step].float().contiguous()
        if kind == Type.F16 and part.abs().max() > torch.finfo(torch.float16).max:
            raise ConfigError(f"{name} has values that are too large for f16. Use --gguf q8_0.")
        coded[start : start + step] = gguf.quantize(part.numpy(), kind).view(np.uint8)
    return coded
