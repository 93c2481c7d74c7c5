"""One rank's heads of one layer's latent attention, from a checkpoint."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from turnout import _arguments, _devices
from turnout._layers.distributed import Groups
from turnout._layers.mla.layer import MlaAttention
from turnout._layers.mla.steps import MlaShape
from turnout._layers.moe import input_dtype
from turnout._layers.state import Place
from turnout._weights import sharding as _sharding
from turnout.checkpoint.architecture import norm_epsilon
from turnout.checkpoint.encodings import KV_SCALES
from turnout.checkpoint.families import FAMILIES
from turnout.checkpoint.loader import Checkpoint
from turnout.checkpoint.matrices import Matrix, Reader, whole
from turnout.checkpoint.rope import Rope, read_rope
from turnout.checkpoint.scales import latent_cache_scale
from turnout.checkpoint.settings import Settings

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_MAX_HEADS = 1024


def load_attention(
    checkpoint: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | str | None = None,
    tp: tuple[int, int] = (0, 1),
    tp_group: ProcessGroup | None = None,
    revision: str | None = None,
) -> MlaAttention:
    """Loads one layer's latent attention, or one rank's heads of it. Quantised matrices become `dtype`.

    Args:
        checkpoint, layer, revision: as in `load_layer`.
        dtype: bf16 or fp16. Defaults to the checkpoint's, or bf16 if that is neither.
        tp: (rank, size). Each rank has a range of the heads, and the whole indexer and cache. Without a
            group, the ranks' outputs sum to the layer's.
        tp_group: ranks that hold the same tokens. The layer all-reduces over them. It sets `tp`.
    """
    groups = Groups(tp_group)
    tp, _ = groups.places(tp, (0, 1))
    device = _devices.usable(device)
    source = Checkpoint(checkpoint, headers_only=device.type == "meta", revision=revision)
    dtype = input_dtype(dtype, source.stored_dtype)
    model, config = source.architecture, source.config
    if not model.family.latent_attention:
        latent = (name for name, family in FAMILIES.items() if family.latent_attention)
        raise config.error(
            "model_type", f"a family with latent attention that Turnout runs: {', '.join(latent)}"
        )
    if not 0 <= _arguments.integer("layer", layer) < model.layers:
        raise ValueError(f"layer is {layer}; expected 0 to {model.layers - 1} for {source.files.name}.")
    shape, rope = read_shape(source, layer)
    heads = _sharding.head_range(shape.heads, tp)
    reader = Reader(source.files, source.scheme, device, dtype)
    try:
        prefix = f"{source.text.layers}{layer}.self_attn."
        tensors = _Tensors(reader, prefix, dtype).read(source, shape, heads)
        cache_scale = None if device.type == "meta" else latent_cache_scale(source.files, prefix)
    finally:
        source.files.unmap()
    tensors["frequencies"] = rope.frequencies
    own = dataclasses.replace(shape, heads=len(heads))
    return MlaAttention(own, tensors, rope.magnitude, groups, cache_scale, Place(layer, tp))


def read_shape(source: Checkpoint, layer: int) -> tuple[MlaShape, Rope]:
    model, config = source.architecture, source.config
    nope, rotary = config.integer("qk_nope_head_dim"), _width(config, "qk_rope_head_dim", 64)
    rope = read_rope(config, rotary)
    shape = MlaShape(
        hidden=model.hidden,
        heads=config.integer("num_attention_heads", high=_MAX_HEADS),
        query_rank=config.integer("q_lora_rank", 0, low=0),
        latent=_width(config, "kv_lora_rank", 512),
        nope=nope,
        rope=rotary,
        value=config.integer("v_head_dim"),
        scale=(nope + rotary) ** -0.5 * rope.score_gain,
        norm_epsilon=norm_epsilon(model.family, config),
    )
    if model.family.indexer is None:
        return shape, rope
    shape = dataclasses.replace(shape, top_k=config.integer("index_topk", 2048))
    if model.family.indexer.shared and _reuses_indices(config, layer, model.layers):
        return shape, rope
    index_heads = config.integer("index_n_heads", high=_MAX_HEADS)
    index_dim = _width(config, "index_head_dim", 256, low=rotary)
    return dataclasses.replace(shape, index_heads=index_heads, index_dim=index_dim), rope


def _width(config: Settings, key: str, high: int, low: int = 8) -> int:
    if (width := config.integer(key, low=low, high=high)) % 8 != 0:
        raise config.error(key, "a multiple of 8")
    return width


def _reuses_indices(config: Settings, layer: int, layers: int) -> bool:
    for key in ("indexer_types", "index_topk_pattern"):
        if key in config:
            kinds = config.values[key]
            known = ("F", "S") if isinstance(kinds, str) else ("full", "shared")
            if not isinstance(kinds, str | list) or len(kinds) != layers or kinds[layer] not in known:
                raise config.error(key, f"{known[0]!r} or {known[1]!r} for each of the {layers} layers")
            return bool(kinds[layer] == known[1])
    period = max(config.integer("index_topk_freq", 1, low=0), 1)
    return max(layer - config.integer("index_skip_topk_offset", 2, low=0) + 1, 0) % period != 0


@dataclasses.dataclass
class _Tensors:
    """Reads the tensors under `prefix`, and keeps their names so as to refuse any other."""

    reader: Reader
    prefix: str
    dtype: torch.dtype
    known: set[str] = dataclasses.field(default_factory=set)
    unbiased: dict[str, Matrix] = dataclasses.field(default_factory=dict)

    def read(self, source: Checkpoint, shape: MlaShape, heads: range) -> dict[str, Tensor | None]:
        """The buffers of `MlaAttention`."""
        family, config = source.architecture.family, source.config
        in_pairs = config.choice("rope_interleave", family.rope_interleave, True)
        biased = config.choice("attention_bias", (True, False), False)
        rank, head, row = shape.query_rank, shape.nope + shape.rope, shape.latent + shape.rope

        def of_heads(width: int) -> range:
            return range(heads.start * width, heads.stop * width)

        def permute(rows: Tensor, width: int, start: int, in_pairs: bool = in_pairs) -> Tensor:
            return _halves_for_pairs(rows, width, start, shape.rope) if in_pairs else rows

        down = [permute(self.matrix("kv_a_proj_with_mqa", row, shape.hidden), row, shape.latent)]
        biases = (
            [permute(self.vector("kv_a_proj_with_mqa", row, "bias"), row, shape.latent)] if biased else []
        )
        if rank:
            down.insert(0, self.matrix("q_a_proj", rank, shape.hidden))
            biases[:0] = [self.vector("q_a_proj", rank, "bias")] if biased else []
        queries = self.matrix(
            "q_b_proj" if rank else "q_proj", shape.heads * head, rank or shape.hidden, rows=of_heads(head)
        )
        up = [permute(queries, head, shape.nope)]
        index_norm = index_norm_bias = None
        if family.indexer is not None and shape.index_heads:
            count, dim, index_pairs = shape.index_heads, shape.index_dim, family.indexer.interleaved
            config.choice("indexer_rope_interleave", (index_pairs,), index_pairs)
            queries = self.matrix("indexer.wq_b", count * dim, config.integer("q_lora_rank"))
            up.append(permute(queries, dim, 0, index_pairs))
            down.append(permute(self.matrix("indexer.wk", dim, shape.hidden), dim, 0, index_pairs))
            down.append(self.matrix("indexer.weights_proj", count, shape.hidden))
            biases += [down[0].new_zeros(dim + count)] if biased else []
            index_norm, index_norm_bias = (
                permute(self.vector("indexer.k_norm", dim, suffix), dim, 0, index_pairs)
                for suffix in ("weight", "bias")
            )
        expanded = shape.nope + shape.value
        key_up, value_up = (
            self.matrix("kv_b_proj", shape.heads * expanded, shape.latent, rows=of_heads(expanded))
            .unflatten(0, (len(heads), expanded))
            .split((shape.nope, shape.value), 1)
        )
        output = self.matrix("o_proj", shape.hidden, shape.heads * shape.value, columns=of_heads(shape.value))
        output_bias = self.vector("o_proj", shape.hidden, "bias") if biased else None
        tensors = {
            "down": torch.cat(down),
            "down_bias": torch.cat(biases) if biased else None,
            "query_norm": self.vector("q_a_layernorm", rank) if rank else None,
            "latent_norm": self.vector("kv_a_layernorm", shape.latent),
            "up": torch.cat(up),
            "key_up": key_up.contiguous(),
            "value_up": value_up.contiguous(),
            "output": output,
            "output_bias": output_bias if heads.start == 0 else None,
            "index_norm": index_norm,
            "index_norm_bias": index_norm_bias,
        }
        # A layer that reuses indices may have been saved with an indexer that the model never runs.
        self.refuse_others("indexer." if shape.top_k and not shape.index_heads else "rotary_emb.")
        return tensors

    def matrix(
        self, module: str, height: int, width: int, rows: range | None = None, columns: range | None = None
    ) -> Tensor:
        matrix = Matrix(self.prefix + module, height, width)
        self.known.update(map(matrix.tensor, self.reader.encoding(matrix).suffixes()))
        self.unbiased[module] = matrix
        return self.reader.dense(matrix, rows, columns)

    def vector(self, module: str, size: int, suffix: str = "weight") -> Tensor:
        matrix = Matrix(self.prefix + module, size, 1)
        self.known.add(matrix.tensor(suffix))
        self.unbiased.pop(module, None)
        return self.reader.bias([whole(matrix)], suffix).to(self.dtype)

    def refuse_others(self, unused: str) -> None:
        files = self.reader.files
        self.reader.refuse_biases(*self.unbiased.values())
        for name in files.weight_map:
            is_unknown = name.startswith(self.prefix) and name not in self.known
            if is_unknown and not name.startswith(self.prefix + unused) and not re.search(KV_SCALES, name):
                raise files.unaccounted(name)


def _halves_for_pairs(rows: Tensor, width: int, start: int, count: int) -> Tensor:
    """In each group of `width` rows, puts the even ones of `count` from `start` before the odd ones.

    Queries and keys move alike, so no score changes, and one form of RoPE serves every model.
    """
    end = start + count
    order = [*range(start), *range(start, end, 2), *range(start + 1, end, 2), *range(end, width)]
    return _sharding.take(rows.unflatten(0, (-1, width)), 1, order).flatten(0, 1)
