"""A micro-batch's rows end to end in one line, with the prefixes that they share only once.

Everything but attention treats tokens one by one. So only attention needs to know of the rows,
and it runs on each segment apart, which costs no more than the rows would alone.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cloud_agents.engine import attention, kernels
from cloud_agents.engine.batch import Batch, MicroBatch
from cloud_agents.transport.staging import is_discrete, to_device
from cloud_agents.work.rows import prefix_length

# In these, tokens meet only in attention, and know their place only from `position_ids`.
# A test compares each with its own forward pass.
PACKABLE = frozenset(
    {"llama", "mistral", "mixtral", "smollm3", "phi3", "olmo2", "granite", "cohere"}
    | {"qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox"}
)
IMPLEMENTATION = "cloud_agents_segments"
SHORTEST_PREFIX = 8  # Sharing fewer tokens saves less than one more segment costs.
SHORT_LINE = 512  # Up to here, a line's scores take less memory than its MLP.
WORTH_PACKING = 0.03  # This share of the padded tokens pays for attention in several calls.
MASK_ALIGNMENT = 16  # A GPU's kernel copies a mask whose rows are not so aligned, in every layer.


class Segment(NamedTuple):
    """A segment is a stretch of a line. It sees itself and the earlier segments in `prefixes`."""

    start: int
    length: int
    prefixes: tuple[int, ...] = ()


@dataclass
class Segments:
    """These are the segments of a batch's lines, with the masks that all layers share."""

    all: Sequence[Segment]
    attend: Any
    is_sdpa: bool
    _masks: dict[object, Tensor] = field(default_factory=dict)

    def output(
        self,
        module: nn.Module,
        segment: Segment,
        tensors: tuple[Tensor, Tensor, Tensor],
        options: dict[str, Any],
    ) -> Tensor:
        """Attend from the segment's queries to these keys and values, as the model would."""
        query, end = tensors[0], segment.start + segment.length
        window = min(options.get("sliding_window") or end, end)
        is_plain = self.is_sdpa and not options.get("dropout") and options.get("scaling")
        is_short = len(query) == 1 and segment.length >= kernels.SMALLEST_SIDE and end <= SHORT_LINE
        if is_plain and is_short and kernels.suits_onednn(query):
            return kernels.short_attention(
                *tensors, self._mask(segment, window, query), options["scaling"]
            )
        if self.is_sdpa and is_discrete(query.device):
            if segment.start and window == end:
                dropout, scale = options.get("dropout", 0.0), options.get("scaling")
                return attention.after_a_prefix(*tensors, dropout, scale)
            query = attention.as_computed(query)  # So that no layer casts the mask.
        is_causal = self.is_sdpa and not segment.start and window == end
        mask = None if is_causal else self._mask(segment, window, query)
        attended: Tensor = self.attend(module, *tensors, mask, **options)[0]
        return attended

    def _mask(self, segment: Segment, window: int, like: Tensor) -> Tensor:
        """Return what is added to the segment's scores."""
        end = segment.start + segment.length
        key = segment.start, segment.length, window, like.dtype
        if key not in self._masks:
            width = end + -end % MASK_ALIGNMENT
            hidden = like.new_full((segment.length, width), torch.finfo(like.dtype).min)
            later, too_early = hidden.triu(segment.start + 1), hidden.tril(segment.start - window)
            self._masks[key] = later.add_(too_early)[None, None, :, :end]
        return self._masks[key]


def can_pack(model: Any) -> bool:
    config = getattr(model, "config", None)
    is_builtin = type(config).__module__.startswith("transformers.models.")
    return is_builtin and getattr(config, "model_type", None) in PACKABLE


@contextmanager
def packed(config: Any, batch: MicroBatch, device: torch.device, *, share: bool) -> Iterator[Batch]:
    """Yield the rows laid out, and have the attention of the config's model follow them.

    The block spans the backward pass too, in which gradient checkpointing runs the layers again.
    """
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attention)
    usual = config._attn_implementation
    code = sys.modules[type(config).__module__.replace("configuration_", "modeling_")]
    attend = AttentionInterface()["sdpa"] if usual == "sdpa" else code.eager_attention_forward
    laid_out, segments = _lay_out(batch, device, share)
    laid_out.inputs["segments"] = Segments(segments, attend, is_sdpa=usual == "sdpa")
    config._attn_implementation = IMPLEMENTATION
    try:
        yield laid_out
    finally:
        config._attn_implementation = usual


def _lay_out(batch: MicroBatch, device: torch.device, share: bool) -> tuple[Batch, list[Segment]]:
    """Pack the rows, unless padding them costs next to nothing."""
    rows = [row for example in batch for row in example]
    tokens = [row.tokens for row in rows]
    segments, owners, paths = _segments(tokens, share)
    longest = max(map(len, tokens))
    if sum(each.length for each in segments) > (1 - WORTH_PACKING) * len(rows) * longest:
        # No token looks at the padding after it, so causal attention needs no mask for that.
        return Batch.padded(batch, device), [Segment(0, longest)]
    positions = [np.arange(each.start, each.start + each.length) for each in segments]
    line = np.concatenate([tokens[row][at] for row, at in zip(owners, positions, strict=True)])
    indices = np.split(np.arange(len(line)), np.cumsum([each.length for each in segments]))
    places = [np.concatenate([indices[number] for number in path]) for path in paths]
    both = to_device(np.stack([line, np.concatenate(positions)]).astype(np.int64), device)
    return Batch(rows, places, both[:1], {"position_ids": both[1:]}), segments


def _segments(
    rows: Sequence[NDArray[np.int32]], share: bool
) -> tuple[list[Segment], list[int], list[tuple[int, ...]]]:
    """Return the segments, a row that has each one's tokens, and each row's segments.

    With `share` they are the edges of a prefix tree, so the answers to one prompt share it, and
    all prompts share their system turn.
    """
    segments: list[Segment] = []
    owners: list[int] = []
    paths: dict[int, tuple[int, ...]] = {}
    groups = [list(range(len(rows)))] if share else [[row] for row in range(len(rows))]
    waiting: list[tuple[list[int], int, tuple[int, ...]]] = [(group, 0, ()) for group in groups]
    for group, start, path in waiting:
        end = prefix_length([rows[row] for row in group])
        if end - start >= (SHORTEST_PREFIX if group[1:] else 1):
            segments.append(Segment(start, end - start, path))
            owners.append(group[0])
            start, path = end, (*path, len(segments) - 1)
        if not group[1:]:
            paths[group[0]] = path
            continue
        branches = defaultdict(list)
        for row in group:
            branches[rows[row][end] if end < len(rows[row]) else -1 - row].append(row)
        waiting += [(branch, start, path) for branch in branches.values()]
    return segments, owners, [paths[row] for row in range(len(rows))]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _: Tensor | None,
    *,
    segments: Segments,
    **options: Any,
) -> tuple[Tensor, None]:
    """Run the model's own kind of attention on each segment, with the keys of its prefixes."""
    lengths = [each.length for each in segments.all]
    queries, keys, values = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
    outputs = []
    for number, segment in enumerate(segments.all):
        seen = (*segment.prefixes, number)
        key, value = (_joined([parts[each] for each in seen], dim=2) for parts in (keys, values))
        outputs.append(segments.output(module, segment, (queries[number], key, value), options))
    return _joined(outputs, dim=1), None


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if parts[1:] else parts[0]
