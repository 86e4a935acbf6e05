"""Reading a base model's files one tensor at a time, and going back to their names and layout.

Files often have older names than the model's modules, or an expert in tensors of its own.
transformers knows each family's conversions, and here they run only for what is read.
"""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cloud_agents.engine import nf4
from cloud_agents.engine.adapters import plain_name
from cloud_agents.engine.lazy import Conversions, LazyTensor, tensors_in
from cloud_agents.jobs import Recipe


@dataclass
class TensorGroup:
    """These keys of the files make some of the model's tensors together.

    `keys` has the pattern by which the converter takes each. Without one, a key is only renamed.
    """

    converter: Any
    keys: dict[str, str | None] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)


class BaseReader:
    """A reader has the files' `tensors` by the names in `model`, which needs no weights.

    Those that are saved in NF4 or MXFP4 are read as plain values, and `in_nf4` names the former.
    Tables that have `base_vocabulary` rows get those of the added tokens.
    """

    def __init__(self, model: Any, folder: Path, base_vocabulary: int = 0) -> None:
        self.model, self._own = model, model.state_dict(keep_vars=True)
        self._codes = nf4.saved_codes(stored := tensors_in(folder))
        self.files = _without_mxfp4(_without_nf4(stored, self._codes))
        self._groups, conversions = self._grouped(), Conversions()
        self.tensors: dict[str, LazyTensor] = {}
        self.in_nf4: set[str] = set()
        for first, group in self._groups.items():
            found = {key: self.files[key] for key in group.keys}
            if group.converter:
                found = conversions.apply(partial(self._convert, first, group), found)
            else:
                found = {first: next(iter(found.values()))}
            group.names = list(found)
            self.tensors |= found
            if self._codes.keys() & group.keys.keys():
                self.in_nf4.update(found)
        for name in filter(partial(nf4.is_transposed, model), self.in_nf4):
            self.tensors[name] = self.tensors[name].then(Tensor.t, self._own[name].shape)
        self._grown = [
            name
            for name, each in self.tensors.items()
            if each.shape[:1] == (base_vocabulary,) and len(self._own[name]) > base_vocabulary
        ]
        for name in self._grown:
            shape = self._own[name].shape
            self.tensors[name] = self.tensors[name].then(partial(grown, rows=shape[0]), shape)
        self._aliases = defaultdict(list)
        for name, tensor in self._own.items():
            self._aliases[id(tensor)].append(name)

    @property
    def unused(self) -> list[str]:
        """Return the files' keys that the model has no place for."""
        return sorted(self.files.keys() - {k for each in self._groups.values() for k in each.keys})

    def stored_as(self, name: str) -> list[str]:
        """Return the names under which the files have a tensor. A tied one may have several."""
        aliases = self._aliases[id(self._own[plain_name(name)])]
        return [each for each in aliases if each in self.tensors]

    def has(self, name: str) -> bool:
        return name in self._own and bool(self.stored_as(name))

    def has_tables_apart(self) -> bool:
        """Say whether the files hold two different copies of tables that the config ties."""
        tied = self._aliases[id(self.model.get_input_embeddings().weight)]
        copies = [self.tensors[name] for name in tied if name in self.tensors]
        return any(not torch.equal(copies[0].read(), other.read()) for other in copies[1:])

    def find(self, name: str) -> LazyTensor:
        return self.tensors[self.stored_as(name)[0]]

    def names_in_nf4(self, recipe: Recipe) -> list[str]:
        """Return the weights that a run holds in NF4. A checkpoint of format 1 names none."""
        if recipe.quantised or recipe.quantization == "none":
            return recipe.quantised
        return sorted(self.in_nf4) or nf4.linear_weights(self.model, recipe.left_out)

    def code(self, name: str) -> nf4.Code:
        """Return a weight in NF4: as the files have it, or else quantised now."""
        group = self._groups.get(name)
        if group and not group.converter and name in self.in_nf4:
            return self._codes[next(iter(group.keys))].read()
        values = self.find(name).read()
        return nf4.quantise(values.T if nf4.is_transposed(self.model, name) else values)

    def as_trained_on(self, name: str) -> LazyTensor:
        """Return the fp32 values that a weight has once it is in NF4."""
        shape = self.find(name).shape

        def read() -> Tensor:
            if nf4.is_transposed(self.model, name):
                return nf4.dequantise(self.code(name), shape[::-1]).T
            return nf4.dequantise(self.code(name), shape)

        return LazyTensor(shape, torch.float32, read)

    def fill(self, name: str, part: Tensor, first_row: int = 0) -> None:
        """Read some rows of a tensor. One that the model can do without stays as it is."""
        if self.stored_as(name):
            values = self.find(name).read()
            part.detach().copy_(values[first_row : first_row + len(part)] if part.ndim else values)

    def files_with(self, changed: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Return all that the files hold, with these tensors in place of the model's own."""
        new = {stored: each for name, each in changed.items() for stored in self.stored_as(name)}
        tensors, conversions = dict(self.files), Conversions()
        unlike_the_files = {*new, *self.in_nf4, *self._grown}
        for group in self._groups.values():
            if unlike_the_files.isdisjoint(group.names):
                continue
            values = {name: new.get(name, self.tensors[name]) for name in group.names}
            if group.converter:
                for key in group.keys:
                    del tensors[key]
                tensors |= conversions.apply(partial(in_saved_form, self.model), values)
            else:
                tensors |= dict.fromkeys(group.keys, *values.values())
        return tensors | {name: each for name, each in changed.items() if not self.stored_as(name)}

    def _grouped(self) -> dict[str, TensorGroup]:
        """Sort the keys as `from_pretrained` does. Those that the model lacks are in no group."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms = get_model_conversion_mapping(self.model)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        place = self.model.base_model_prefix, self._own
        groups: dict[str, TensorGroup] = {}
        for key in sorted(self.files, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, *place)
            if name not in self._own and key in self._own:
                name, pattern = key, None
            if name in self._own:
                group = groups.setdefault(name, TensorGroup(pattern and by_pattern[pattern]))
                group.keys[key] = pattern
        # By this, transformers reverts only what these files needed.
        self.model._weight_conversions = [each for each in transforms if each.was_used()]
        return groups

    def _convert(
        self, first: str, group: TensorGroup, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        converter = copy.deepcopy(group.converter)
        for key, tensor in tensors.items():
            converter.add_tensor(first, key, group.keys[key], tensor)
        made = converter.convert(first, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _without_nf4(
    stored: dict[str, LazyTensor], codes: Mapping[str, nf4.SavedCode]
) -> dict[str, LazyTensor]:
    parts = {key for code in codes.values() for key in code.keys}
    plain = {key: each for key, each in stored.items() if key not in parts}
    return plain | {key: code.values for key, code in codes.items()}


def _without_mxfp4(stored: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """gpt-oss has the experts of a layer as blocks of 4-bit values, and a scale for each block."""

    def read(blocks: LazyTensor, scales: LazyTensor) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors as convert

        experts = zip(blocks.read().split(1), scales.read().split(1), strict=True)
        return torch.cat([convert(*each) for each in experts])

    plain = dict(stored)
    for key in [key.removesuffix("_blocks") for key in stored if key.endswith("_proj_blocks")]:
        blocks, scales = plain.pop(f"{key}_blocks"), plain.pop(f"{key}_scales")
        experts, outputs, count, size = blocks.shape
        shape = experts, 2 * count * size, outputs
        plain[key] = LazyTensor(shape, torch.bfloat16, partial(read, blocks, scales))
    return plain


def grown(table: Tensor, rows: int) -> Tensor:
    """Add rows at the mean of the others, so that a new token is at first an unlikely one."""
    mean = table.mean(0, keepdim=True, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *table.shape[1:])])


def in_saved_form(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and split tensors as `save_pretrained` would, to the form that all tools read."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))
