"""The arithmetic of an MLA block, which `MlaAttention` and the transformers integration share."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from turnout._layers.mla.cost import MlaSizes
from turnout._layers.mla.forms import mla_heads
from turnout._layers.paged_batch import Batch
from turnout._layers.products import Linear, normalized, product
from turnout._layers.rope import rotate, rotate_in_place
from turnout._ops.cache import write_index_cache, write_mla_cache
from turnout._ops.indexer import index_top_k
from turnout._weights.weight import Weight

# DeepSeek's code and GLM-5's training code fix this one, whatever `rms_norm_eps` says.
_INDEX_NORM_EPSILON = 1e-6


class MlaCache(NamedTuple):
    """One layer's paged cache. `MlaAttention.new_cache` makes one."""

    rows: Tensor
    """The `cache` of `mla`, in any of its formats."""
    scale: Tensor | None = None
    """Its `cache_scale`."""
    index_keys: Tensor | None = None
    """The `cache` of `index_top_k`, for a layer with an indexer."""
    index_scales: Tensor | None = None
    """Its `scales`."""


@dataclasses.dataclass(frozen=True)
class MlaShape:
    hidden: int
    heads: int
    query_rank: int
    """0 where the queries come straight from the hidden states."""
    latent: int
    nope: int
    rope: int
    value: int
    scale: float
    norm_epsilon: float
    """Of the compressed query's norm and the latent's."""
    top_k: int = 0
    """0 for dense attention."""
    index_heads: int = 0
    """0 for a dense layer, and for a sparse one that reuses an earlier layer's choice."""
    index_dim: int = 0
    in_pairs: bool = False
    """Whether RoPE is interleaved: it rotates neighbouring channels together, not one from each half."""
    index_in_pairs: bool = False

    @property
    def sizes(self) -> MlaSizes:
        return MlaSizes(self.heads, self.latent, self.nope, self.rope, self.value)


class Projections(NamedTuple):
    """What attention and the indexer take of the new tokens."""

    q: Tensor
    """[T, heads, nope + rope], rotated."""
    latent: Tensor
    rope: Tensor
    index_q: Tensor
    index_keys: Tensor
    index_weights: Tensor


class MlaSteps(NamedTuple):
    """The steps of a call, over the weights as they are at that call. `MlaAttention` describes them."""

    shape: MlaShape
    down: Sequence[Linear]
    up: Sequence[Linear]
    query_norm: Tensor | None
    latent_norm: Tensor
    key_up: Tensor
    value_up: Tensor
    output: Tensor | Weight
    output_bias: Tensor | None
    index_norm: Tensor | None
    index_norm_bias: Tensor | None

    def project(self, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Projections:
        shape = self.shape
        query, latent, rope, index_keys, index_weights = _linears(x, self.down).split(
            (shape.query_rank, shape.latent, shape.rope, shape.index_dim, shape.index_heads), -1
        )
        query = x if self.query_norm is None else normalized(query, self.query_norm, shape.norm_epsilon)
        q, index_q = _linears(query, self.up).tensor_split((shape.heads * (shape.nope + shape.rope),), -1)
        q = q.unflatten(-1, (shape.heads, -1))
        rotate_in_place(q[..., shape.nope :], cos, signed_sin, shape.in_pairs)
        if shape.index_heads:
            index_q = self.index_queries(index_q, cos, signed_sin)
            index_keys = self.index_keys(index_keys, cos, signed_sin, x.dtype)
        return Projections(
            q,
            normalized(latent, self.latent_norm, shape.norm_epsilon),
            rotate(rope[:, None], cos, signed_sin, shape.in_pairs)[:, 0],
            index_q,
            index_keys,
            # The model scales these by a positive constant, which changes no choice.
            index_weights,
        )

    def index_queries(self, q: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        return self._rotate_start(q.unflatten(-1, (self.shape.index_heads, -1)), cos, signed_sin)

    def index_keys(self, keys: Tensor, cos: Tensor, signed_sin: Tensor, dtype: torch.dtype) -> Tensor:
        keys = layer_norm(keys, keys.shape[-1:], self.index_norm, self.index_norm_bias, _INDEX_NORM_EPSILON)
        return self._rotate_start(keys[:, None].to(dtype), cos, signed_sin)[:, 0]

    def _rotate_start(self, heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        start, rest = heads.tensor_split((self.shape.rope,), -1)
        return torch.cat((rotate(start, cos, signed_sin, self.shape.index_in_pairs), rest), -1)

    def write(self, new: Projections, cache: MlaCache, slots: Tensor) -> None:
        write_mla_cache(new.latent, new.rope, cache.rows, slots, cache_scale=cache.scale)
        if self.shape.index_heads and cache.index_keys is not None:
            write_index_cache(new.index_keys, cache.index_keys, slots, scales=cache.index_scales)

    def must_choose(self, cache: MlaCache, batch: Batch) -> bool:
        """Where no request can hold more than top_k keys, all are chosen, and dense attention is quicker."""
        return batch.block_table.shape[1] * cache.rows.shape[1] > self.shape.top_k

    def choose(self, new: Projections, cache: MlaCache, batch: Batch, out: Tensor | None = None) -> Tensor:
        assert cache.index_keys is not None
        return index_top_k(
            new.index_q,
            new.index_weights,
            cache.index_keys,
            *batch,
            top_k=self.shape.top_k,
            scales=cache.index_scales,
            out=out,
        )

    def attend(
        self, q: Tensor, cache: MlaCache, batch: Batch, indices: Tensor | None, form: str | None = None
    ) -> Tensor:
        form = "absorbed" if self.shape.top_k else form
        values = mla_heads(
            q, self.key_up, self.value_up, cache.rows, cache.scale, *batch, indices, self.shape.scale, form
        )
        return product(values.flatten(1), self.output, self.output_bias)


def _linears(x: Tensor, parts: Sequence[Linear]) -> Tensor:
    """Linear layers of one input, with their outputs concatenated."""
    if len(parts) == 1:
        return product(x, *parts[0])
    # transformers may keep one of them in fp32.
    cast = [(matrix.to(x.dtype) if isinstance(matrix, Tensor) else matrix, bias) for matrix, bias in parts]
    return torch.cat([product(x, *each) for each in cast], -1)
