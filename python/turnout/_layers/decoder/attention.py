"""Grouped-query and latent attention, as sublayers of a `Decoder`."""

from typing import Any, NamedTuple

from torch import Tensor

from turnout._layers.decoder.projection import Norm, Projection
from turnout._layers.decoder.stack import Step
from turnout._layers.mla.forms import choose_form, mla_heads
from turnout._layers.mla.short import try_short_mla
from turnout._layers.mla.steps import MlaCache, MlaSteps
from turnout._layers.products import few_tokens
from turnout._ops.attention import mla, rope_attention, sparse_mla
from turnout._ops.cache import rope_write_mla, write_index_cache
from turnout._ops.indexer import index_top_k
from turnout._ops.linear import linear
from turnout._weights.weight import Weight


class GroupedAttention:
    """Three launches: QKV, `rope_attention` and the output."""

    def __init__(
        self,
        qkv: Projection,
        output: Projection,
        heads: int,
        head_dim: int,
        scale: float,
        sinks: Tensor | None,
        norms: tuple[Norm, Norm] | None,
    ) -> None:
        """`norms` are the queries' and the keys', of each head or of all together. They have one epsilon."""
        self._qkv, self._output, self._scale, self._sinks = qkv, output, scale, sinks
        self.sizes = heads, (qkv.width // head_dim - heads) // 2, head_dim
        self._wide_norms: tuple[Norm, Norm] | None = None
        self._head_norms: tuple[Tensor | None, Tensor | None, float] = None, None, 0.0
        if norms is not None and len(norms[0].weight) == head_dim:
            self._head_norms = norms[0].weight, norms[1].weight, norms[0].epsilon
        else:
            self._wide_norms = norms

    def buffers(self, x: Tensor) -> tuple[Tensor, ...]:
        heads, kv_heads, dim = self.sizes
        qkv, values = x.new_empty((len(x), heads + 2 * kv_heads, dim)), x.new_empty((len(x), heads, dim))
        return (
            qkv.flatten(1),
            *qkv.split_with_sizes((heads, kv_heads, kv_heads), 1),
            values,
            values.flatten(1),
        )

    def __call__(self, step: Step, x: Tensor, residual: Tensor | None, summed: Tensor | None) -> Tensor:
        qkv, q, k, v, values, flat_values = step.buffers[self.sizes]
        caches, batch, slots, window = step.paged
        q_norm, k_norm, epsilon = self._head_norms
        self._qkv(x, qkv, residual, summed)
        if self._wide_norms:
            for norm, rows in zip(self._wide_norms, (q.flatten(1), k.flatten(1)), strict=True):
                norm(rows, rows)
        rope_attention(
            q,
            k,
            v,
            *caches,
            slots,
            *batch,
            step.cos_sin,
            scale=self._scale,
            positions=step.positions,
            q_norm=q_norm,
            k_norm=k_norm,
            epsilon=epsilon,
            window=window,
            sinks=self._sinks,
            out=values,
        )
        return self._output(flat_values, step.update)


class _LatentBuffers(NamedTuple):
    down: Tensor
    query: Tensor
    latent: Tensor
    rope: Tensor
    index_keys: Tensor
    index_weights: Tensor
    up: Tensor
    q: Tensor
    q_nope: Tensor
    q_rope: Tensor
    index_q: Tensor
    rotated: Tensor


class LatentAttention:
    """The projections, and three to five launches between them. An indexer's rotations are PyTorch's."""

    def __init__(self, down: Projection, up: Projection | None, output: Projection, steps: MlaSteps) -> None:
        """Without `up`, the first columns of `down` are the queries themselves."""
        self._down, self._up, self._output, self._steps = down, up, output, steps
        self._key_up, self._value_up = Weight.dense(steps.key_up.mT), Weight.dense(steps.value_up)
        self._shape, self._few_tokens = steps.shape, few_tokens(steps.key_up.device)
        self.sizes = repr(steps.shape)  # A string keeps its hash.

    def buffers(self, x: Tensor) -> _LatentBuffers:
        shape, tokens = self._shape, len(x)
        queries = shape.heads * (shape.nope + shape.rope)
        down = x.new_empty((tokens, self._down.width))
        query, latent, rope, keys, weights = down.split_with_sizes(
            (shape.query_rank or queries, shape.latent, shape.rope, shape.index_dim, shape.index_heads), 1
        )
        up = query if self._up is None else x.new_empty((tokens, self._up.width))
        q = up[:, :queries].unflatten(1, (shape.heads, -1))
        q_nope, q_rope = q.split_with_sizes((shape.nope, shape.rope), 2)
        index_q, rotated = up[:, queries:], x.new_empty(q_rope.shape)
        return _LatentBuffers(
            down, query, latent, rope, keys, weights, up, q, q_nope, q_rope, index_q, rotated
        )

    def __call__(self, step: Step, x: Tensor, residual: Tensor | None, summed: Tensor | None) -> Tensor:
        new: _LatentBuffers = step.buffers[self.sizes]
        (rows, _), batch, slots, _ = step.paged
        shape, steps = self._shape, self._steps
        self._down(x, new.down, residual, summed)
        if self._up is not None:
            self._up(new.query, new.up)
        options: dict[str, Any] = {
            "cos_sin": step.cos_sin,
            "positions": step.positions,
            "interleaved": shape.in_pairs,
            "norm": steps.latent_norm,
            "epsilon": shape.norm_epsilon,
        }
        if not shape.top_k:
            inputs = (new.q_nope, new.q_rope), (new.latent, new.rope), rows, slots, batch
            values = try_short_mla(*inputs, steps.key_up, steps.value_up, scale=shape.scale, **options)
            if values is not None:
                return self._output(values.flatten(1), step.update)
        rope_write_mla(new.q_rope, new.latent, new.rope, rows, slots, out=new.rotated, **options)
        if shape.index_heads:
            step.indices = self._choose(step, new)
        return self._output(self._attend(step, new).flatten(1), step.update)

    def _choose(self, step: Step, new: _LatentBuffers) -> Tensor | None:
        (rows, keys), batch, slots, _ = step.paged
        steps = self._steps
        write_index_cache(steps.index_keys(new.index_keys, *step.rotation, keys.dtype), keys, slots)
        if not steps.must_choose(MlaCache(rows), batch):
            return None
        q = steps.index_queries(new.index_q, *step.rotation)
        return index_top_k(q, new.index_weights, keys, *batch, top_k=self._shape.top_k)

    def _attend(self, step: Step, new: _LatentBuffers) -> Tensor:
        (rows, _), batch, _, _ = step.paged
        shape, steps, indices = self._shape, self._steps, step.indices
        form = "absorbed"
        if not shape.top_k:
            form = choose_form(shape.sizes, step.tokens, batch.block_table, rows.shape[1])
        if form != "absorbed" or step.tokens > self._few_tokens:
            new.q_rope.copy_(new.rotated)
            weights = steps.key_up, steps.value_up
            return mla_heads(new.q, *weights, rows, None, *batch, indices, shape.scale, form)
        q, scale, latent = linear(new.q_nope, self._key_up, weight_ready=True), shape.scale, shape.latent
        if indices is None:
            mixed = mla(q, rows, *batch, scale=scale, latent=latent, q_rope=new.rotated)
        else:
            mixed = sparse_mla(q, rows, indices, scale=scale, latent=latent, q_rope=new.rotated)
        return linear(mixed, self._value_up, weight_ready=True)
