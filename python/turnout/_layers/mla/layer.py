"""MlaAttention: a model's whole latent attention block, from hidden states to hidden states."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from turnout import _arguments
from turnout._layers.distributed import LAYERS, Groups
from turnout._layers.mla.forms import FORMS, GROUP_SCALE_BYTES, GROUPED_LATENT
from turnout._layers.mla.steps import MlaCache, MlaShape, MlaSteps
from turnout._layers.paged_batch import Batch
from turnout._layers.rope import rotation
from turnout._layers.state import Layer, Place, without_casts

_CACHE_FORMATS = ("native", "fp8", "fp8_groups")


class MlaAttention(Layer):
    """The projections, RoPE, cache writes, indexer and attention of one layer. `load_attention` makes one.

    A call never reads device data on the host, so a CUDA graph can capture it, and follows new lengths and
    tables. It is for inference: no gradient flows through it.
    """

    down: Tensor
    """From x to the compressed query, the latent, the rotary key, the index key and the index weights."""
    down_bias: Tensor | None
    query_norm: Tensor | None
    latent_norm: Tensor
    up: Tensor
    """From the compressed query to the heads' queries, then the indexer's."""
    key_up: Tensor
    """[heads, nope, latent]."""
    value_up: Tensor
    """[heads, value, latent]."""
    output: Tensor
    output_bias: Tensor | None
    index_norm: Tensor | None
    index_norm_bias: Tensor | None
    cache_scale: Tensor
    """fp32 [1]: what a new "fp8" cache starts with."""

    _PARTS = (*MlaSteps._fields[1:], "down_bias", "cache_scale")

    def __init__(
        self,
        shape: MlaShape,
        tensors: Mapping[str, Tensor | None],
        rope_magnitude: float = 1.0,
        groups: Groups | None = None,
        cache_scale: tuple[str, float] | None = None,
        place: Place | None = None,
    ) -> None:
        """Private. `tensors` are the buffers, and RoPE's `frequencies`. `cache_scale` is (name, value)."""
        super().__init__()
        self._shape = shape
        self._rope_magnitude = rope_magnitude
        for name in self._PARTS[:-1]:
            self.register_buffer(name, tensors[name])
        # Its name and value on the host, to check without reading the device.
        self._cache_scale = cache_scale or ("", 1.0)
        self.register_buffer("cache_scale", self.down.new_tensor(self._cache_scale[1:], dtype=torch.float32))
        frequencies = tensors["frequencies"]
        assert frequencies is not None
        self._frequencies = self._host_frequencies = frequencies
        self._move_frequencies()
        self._place = place or Place()
        self._groups = (groups or Groups()).tagged(self._place.layer, self.down)
        self._key = self._groups.key_for(self)

    @property
    def heads(self) -> int:
        """This rank's."""
        return self._shape.heads

    @property
    def top_k(self) -> int | None:
        """The most keys that a token attends to, or None for dense attention."""
        return self._shape.top_k or None

    @property
    def device(self) -> torch.device:
        return self.down.device

    @property
    def dtype(self) -> torch.dtype:
        return self.down.dtype

    def new_cache(self, pages: int, page_size: int, format: str = "native") -> MlaCache:
        """An empty cache. Either FP8 format keeps the indexer's keys in e4m3 too, with a scale for each.

        `format` is "native" for the layer's dtype; "fp8" for e4m3 under the checkpoint's `k_scale`, or 1; or
        "fp8_groups" for e4m3 with a scale for each 128 of the latent, and the rotary key in bf16.
        """
        shape = self._shape
        for name, count in (("pages", pages), ("page_size", page_size)):
            if _arguments.integer(name, count) < 1:
                raise ValueError(f"{name} is {count}; expected at least 1.")
        if format not in _CACHE_FORMATS:
            raise ValueError(f"format is {format!r}; expected one of {', '.join(map(repr, _CACHE_FORMATS))}.")
        name, scale = self._cache_scale
        if format == "fp8" and not torch.finfo(torch.float32).tiny <= scale < torch.inf:
            raise ValueError(f"{name} is {scale:g}; expected a positive, finite scale for a cache in 'fp8'.")

        def empty(dtype: torch.dtype, *row: int) -> Tensor:
            return torch.empty(pages, page_size, *row, dtype=dtype, device=self.device)

        dtype = self.dtype if format == "native" else torch.float8_e4m3fn
        if format != "fp8_groups":
            rows = empty(dtype, shape.latent + shape.rope)
        elif shape.latent == GROUPED_LATENT:
            rows = empty(torch.uint8, shape.latent + GROUP_SCALE_BYTES + 2 * shape.rope)
        else:
            raise ValueError(
                f"format is 'fp8_groups', which holds a latent of {GROUPED_LATENT}; "
                f"expected another format for this layer's {shape.latent}."
            )
        return MlaCache(
            rows,
            self.cache_scale.clone() if format == "fp8" else None,
            empty(dtype, shape.index_dim) if shape.index_heads else None,
            empty(torch.float32) if shape.index_heads and format != "native" else None,
        )

    def forward(
        self,
        x: Tensor,
        cache: MlaCache,
        block_table: Tensor,
        query_starts: Tensor,
        kv_lens: Tensor,
        *,
        indices: Tensor | None = None,
        form: str | None = None,
    ) -> Tensor:
        """Writes the new tokens to `cache`, and returns the block's output, like `x`.

        Args:
            x: [T, H] in the layer's dtype, after the layer's input norm.
            block_table, query_starts, kv_lens: as in `mla`. They also give each token's position and slot.
            indices: int32 [T, top_k], which carries the chosen keys between sparse layers. A layer with an
                indexer fills it, if given. A layer that has none reads it.
            form: "absorbed" or "expanded". By default the shapes of `x` and `block_table` choose, so a prompt
                is fastest with a table no wider than its longest request. A sparse layer is always absorbed.
        """
        batch = Batch(block_table, query_starts, kv_lens)
        if not self._groups:
            return self._run_here(x, cache, batch, indices, form)
        if is_compiling():
            result: Tensor = _on_ranks(x.detach(), *cache, *batch, indices, form, self._key)
            return result
        return self._run_on_ranks(x, cache, batch, indices, form)

    def _run_on_ranks(
        self, x: Tensor, cache: MlaCache, batch: Batch, indices: Tensor | None, form: str | None
    ) -> Tensor:
        total = self._groups.all_reduce(
            self.device, lambda: (self._run_here(x, cache, batch, indices, form), x.dtype)
        )
        return total.to(x.dtype)

    def _run_here(
        self, x: Tensor, cache: MlaCache, batch: Batch, indices: Tensor | None, form: str | None
    ) -> Tensor:
        self._check(x, cache, batch, indices, form)
        steps = self._steps()
        with torch.autocast(x.device.type, enabled=False):
            positions, slots = batch.places(len(x), cache.rows.shape[1])
            angles = positions[:, None] * self._frequencies
            cos, sin = (turn(angles) * self._rope_magnitude for turn in (torch.cos, torch.sin))
            new = steps.project(x.detach(), *rotation(cos, sin))
            steps.write(new, cache, slots)
            if self._shape.index_heads and (indices is not None or steps.must_choose(cache, batch)):
                indices = steps.choose(new, cache, batch, indices)
            return steps.attend(new.q, cache, batch, indices, form)

    def _steps(self) -> MlaSteps:
        return MlaSteps(
            self._shape,
            [(self.down, self.down_bias)],
            [(self.up, None)],
            self.query_norm,
            self.latent_norm,
            self.key_up,
            self.value_up,
            self.output,
            self.output_bias,
            self.index_norm,
            self.index_norm_bias,
        )

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._buffers.items() if tensor is not None}

    def _replace(self, tensors: Mapping[str, Tensor]) -> None:
        self._buffers.update(tensors)
        self._move_frequencies()

    def _loaded(self) -> None:
        self._groups = self._groups.tagged(self._place.layer, self.down)
        if not self.cache_scale.is_meta:
            self._cache_scale = "cache_scale", float(self.cache_scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Changes every tensor, or none if one fails."""
        self._replace(
            {
                name: without_casts(fn, self.device)(tensor) if name == "cache_scale" else fn(tensor)
                for name, tensor in self._tensors().items()
            }
        )
        return self

    def _move_frequencies(self) -> None:
        """They come from the config, so no cast, `to_empty` or state dict may change them."""
        if self._frequencies.device != self.device:
            self._frequencies = self._host_frequencies.to(self.device)

    def _check(
        self, x: Tensor, cache: MlaCache, batch: Batch, indices: Tensor | None, form: str | None
    ) -> None:
        """Refuses what PyTorch would report obscurely, or an operation only after the cache is written."""
        shape = self._shape
        if self.down.is_meta:
            raise ValueError("The layer is on meta and holds no weights; expected the CPU or a CUDA device.")
        if not isinstance(cache, MlaCache):
            raise _arguments.wrong_type("cache", cache, "an MlaCache, such as new_cache gives")
        self._expect("x", x, self.dtype, "tokens", shape.hidden)
        self._expect("cache.rows", cache.rows, None, "pages", "page_size", "row")
        self._expect("block_table", batch.block_table, torch.int32, "requests", "pages of the longest")
        self._expect("query_starts", batch.query_starts, torch.int32, len(batch.block_table) + 1)
        self._expect("kv_lens", batch.kv_lens, torch.int32, len(batch.block_table))
        if cache.rows.shape[1] == 0:
            raise ValueError(f"cache.rows has shape {list(cache.rows.shape)}; expected a page_size above 0.")
        if shape.index_heads:
            self._expect("cache.index_keys", cache.index_keys, None, *cache.rows.shape[:2], shape.index_dim)
        if form is not None and form not in FORMS:
            raise ValueError(f"form is {form!r}; expected None or one of {', '.join(map(repr, FORMS))}.")
        if form == "expanded" and (shape.top_k or not shape.sizes.can_expand):
            reason = "attention is sparse" if shape.top_k else "head sizes are not multiples of 8 up to 256"
            raise ValueError(f"form is 'expanded'; expected None or 'absorbed', since this layer's {reason}.")
        if indices is not None and not shape.top_k:
            raise ValueError("indices was given; expected None, since this layer's attention is dense.")
        if indices is not None:
            self._expect("indices", indices, torch.int32, len(x), shape.top_k)
        elif shape.top_k and not shape.index_heads:
            raise ValueError(
                "indices is None; expected those that an earlier layer filled, since this one has no indexer."
            )

    def _expect(self, name: str, given: Tensor | None, dtype: torch.dtype | None, *sizes: int | str) -> None:
        """A size that is a name may be anything."""
        if not isinstance(given, Tensor):
            raise _arguments.wrong_type(name, given, "a torch.Tensor")
        if dtype is not None and given.dtype != dtype:
            raise TypeError(f"{name} is {given.dtype}; expected {dtype}.")
        if given.dim() != len(sizes) or not all(
            isinstance(size, str) or size == found for size, found in zip(sizes, given.shape, strict=True)
        ):
            raise ValueError(
                f"{name} has shape {list(given.shape)}; expected [{', '.join(map(str, sizes))}]."
            )
        if given.device != self.device:
            raise ValueError(f"{name} is on {given.device}; expected {self.device}, where the layer is.")

    def extra_repr(self) -> str:
        shape = self._shape
        indexer = f"{shape.index_heads} index heads" if shape.index_heads else "an earlier layer's indices"
        sparse = f", top_k={shape.top_k} by {indexer}" if shape.top_k else ""
        return f"hidden={shape.hidden}, heads={shape.heads}, latent={shape.latent}+{shape.rope}{sparse}"


@torch.library.custom_op(
    "turnout::mla_attention_on_ranks", mutates_args=("rows", "index_keys", "index_scales", "indices")
)
def _on_ranks(
    x: Tensor,
    rows: Tensor,
    scale: Tensor | None,
    index_keys: Tensor | None,
    index_scales: Tensor | None,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    indices: Tensor | None,
    form: str | None,
    key: int,
) -> Tensor:
    cache = MlaCache(rows, scale, index_keys, index_scales)
    result: Tensor = LAYERS[key]._run_on_ranks(
        x, cache, Batch(block_table, query_starts, kv_lens), indices, form
    )
    return result


_on_ranks.register_fake(lambda x, *_: x.new_empty(x.shape))
