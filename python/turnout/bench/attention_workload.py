"""Calls of attention and the indexer by name, over random caches, and what each should give."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import turnout
from turnout import _native, _reference
from turnout._ops.plan import CPU, H100
from turnout.bench.workload import checked_rows

PAGE_SIZE = 64
LATENT = 512
_GROUPED_ROW_BYTES, _GROUP, _GROUPED_ROPE = 656, 128, 528
_E8M0_ROW_BYTES, _E8M0_CODES, _E8M0_GROUP, _E8M0_DATA = 584, 448, 64, 576
_PACKED_ROW_BYTES = {"grouped": _GROUPED_ROW_BYTES, "e8m0": _E8M0_ROW_BYTES}
_E4M3 = torch.float8_e4m3fn
_ROWS_DRAWN_AT_ONCE = 2**17
_TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3}
# In standard deviations of the scores. FP8 tensor cores accumulate with about 14 bits.
_INDEX_TOLERANCE = 5e-3

Arguments = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Work:
    """Equal requests, each of `queries` new tokens at the end of `keys`."""

    operation: str
    requests: int
    queries: int
    keys: int
    heads: int
    kv_heads: int = 1
    key_dim: int = 576
    value_dim: int = LATENT
    cache: str = "plain"
    """Or "e4m3"; "grouped", MLA's rows of 656 bytes; or "e8m0", DeepSeek-V4's of 584."""
    top_k: int | None = None
    window: int = 0
    """As in DeepSeek-V4, each token also has sinks, and this many keys in a cache of their own."""
    batch_invariant: bool = False

    @property
    def tokens(self) -> int:
        return self.requests * self.queries

    @property
    def is_indexer(self) -> bool:
        return self.operation == "index_top_k"

    @property
    def function(self) -> Callable[..., Tensor]:
        return functools.partial(getattr(turnout, self.operation), **self._options)

    @property
    def _options(self) -> Arguments:
        return {"batch_invariant": True} if self.batch_invariant else {}

    def plan(self, call: Arguments, kernel: str | None) -> turnout.Plan:
        plan: turnout.Plan = getattr(turnout, f"explain_{self.operation}")(
            **call, **self._options, kernel=kernel
        )
        return plan

    def kernel_names(self, device: torch.device) -> list[str]:
        names = _native.indexer_kernel_names if self.is_indexer else _native.attention_kernel_names
        return names(CPU if device.type == "cpu" else H100)  # Every GPU has the same table.

    @property
    def key_bytes(self) -> int:
        """All that the caches hold for one token."""
        if self.cache in _PACKED_ROW_BYTES:
            return _PACKED_ROW_BYTES[self.cache]
        values = self.kv_heads * (self.key_dim + self.value_dim * (self.operation == "attention"))
        return values + 4 * self.is_indexer if self.cache == "e4m3" else 2 * values

    def cache_bytes(self, call: Arguments) -> int:
        """The bytes of the distinct keys that the call reads."""
        chosen = sum(len(call[f"{prefix}indices"].unique()) for prefix in _lists(call))
        return (chosen or self.requests * self.keys) * self.key_bytes

    @property
    def flops(self) -> int:
        """Masked pairs of a query and a key do not count."""
        pairs = self.requests * (self.queries * self.keys - math.comb(self.queries, 2))
        if self.operation == "sparse_mla":
            pairs = self.tokens * ((self.top_k or 0) + self.window)
        return 2 * pairs * self.heads * (self.key_dim + self.value_dim)

    def tolerance(self, dtype: torch.dtype) -> float:
        return _INDEX_TOLERANCE if self.is_indexer else _TOLERANCE[dtype]

    def new_output(self, call: Arguments) -> Tensor:
        q: Tensor = call["q"]
        if self.is_indexer:
            return q.new_empty((self.tokens, call["top_k"]), dtype=torch.int32)
        return q.new_empty((self.tokens, self.heads, self.value_dim))

    def random_call(self, device: torch.device, dtype: torch.dtype, seed: int) -> Arguments:
        """The operation's keyword arguments, with caches of their own whose pages are shuffled."""
        draw = _RandomInputs(self, device, dtype, seed)
        q = draw.normal(self.tokens, self.heads, self.key_dim)
        batch = {
            "block_table": draw.table,
            "query_starts": torch.arange(self.requests + 1, dtype=torch.int32, device=device) * self.queries,
            "kv_lens": torch.full((self.requests,), self.keys, dtype=torch.int32, device=device),
        }
        if self.is_indexer:
            call = {"q": q.to(_E4M3), "weights": draw.normal(self.tokens, self.heads).float()}
            scales = draw.normal(*draw.pool).float().mul(0.2).exp()
            return call | batch | {"cache": draw.cache(self.key_dim), "scales": scales, "top_k": self.top_k}
        shared = {"q": q, "scale": self.key_dim**-0.5}
        if self.operation == "attention":
            k_cache, v_cache = (draw.cache(self.kv_heads, dim) for dim in (self.key_dim, self.value_dim))
            return shared | batch | {"k_cache": k_cache, "v_cache": v_cache}
        if self.window:
            return shared | draw.two_lists() | {"sinks": draw.normal(self.heads).float()}
        chosen = batch if self.operation == "mla" else {"indices": draw.indices()}
        return shared | chosen | {"cache": draw.cache(self.key_dim)}

    def error(self, call: Arguments, out: Tensor) -> float:
        """The worst error of a few tokens, against float64 on the device."""
        tokens = checked_rows(self.tokens)
        if self.is_indexer:
            return max(self._choice_error(call, token, out[token]) for token in tokens)
        return max(_reference.row_error(out[token], self._attended(call, token)) for token in tokens)

    def _slots(self, call: Arguments, token: int) -> Tensor:
        request, query = divmod(token, self.queries)
        return _slots_of(call["block_table"][request])[: self.keys - self.queries + query + 1]

    def _attended(self, call: Arguments, token: int) -> Tensor:
        if self.operation == "sparse_mla":
            lists = [_gathered(call[f"{each}cache"], call[f"{each}indices"][token]) for each in _lists(call)]
            keys = values = torch.cat(lists)[None]
        else:
            names = ("k_cache", "v_cache") if self.operation == "attention" else ("cache", "cache")
            keys, values = (_gathered(call[name], self._slots(call, token)) for name in names)
            keys, values = (
                each.view(len(each), self.kv_heads, -1).transpose(0, 1) for each in (keys, values)
            )
        q: Tensor = call["q"][token].double().unflatten(0, (self.kv_heads, -1))
        scores = q @ keys.mT * call["scale"]
        if "sinks" in call:
            scores = torch.cat((scores, call["sinks"].view(self.kv_heads, -1, 1)), -1)
        probabilities: Tensor = scores.softmax(-1)[..., : keys.shape[1]]
        return (probabilities @ values[..., : self.value_dim]).flatten(0, 1)

    def _choice_error(self, call: Arguments, token: int, chosen: Tensor) -> float:
        """How far the best key that was left out is above the worst that was chosen."""
        slots = self._slots(call, token)
        dots = (call["q"][token].double() @ _gathered(call["cache"], slots).T).relu()
        scores = call["weights"][token].double() @ dots * call["scales"].flatten()[slots]
        taken = torch.isin(slots, chosen)
        if not taken.sum() == (chosen >= 0).sum() == min(len(chosen), len(slots)):
            return math.inf
        if taken.all():
            return 0.0
        return max(0.0, float((scores[~taken].max() - scores[taken].min()) / scores.std()))


def _lists(call: Arguments) -> list[str]:
    """The prefixes of `sparse_mla`'s arguments for each cache."""
    return [prefix for prefix in ("", "extra_") if f"{prefix}indices" in call]


def _slots_of(pages: Tensor) -> Tensor:
    offsets = torch.arange(PAGE_SIZE, dtype=torch.int32, device=pages.device)
    return (pages[..., None] * PAGE_SIZE + offsets).flatten(-2)


def _gathered_e8m0(cache: Tensor, slots: Tensor) -> Tensor:
    parts = cache.flatten(1).tensor_split([PAGE_SIZE * _E8M0_DATA], 1)
    rows, scales = (
        each.unflatten(1, (PAGE_SIZE, -1))[slots // PAGE_SIZE, slots % PAGE_SIZE] for each in parts
    )
    codes, rest = rows.tensor_split([_E8M0_CODES], 1)
    factors = (scales[:, :-1].double() - 127).exp2().repeat_interleave(_E8M0_GROUP, 1)
    return torch.cat((codes.view(_E4M3).double() * factors, rest.view(torch.bfloat16).double()), 1)


def _gathered(cache: Tensor, slots: Tensor) -> Tensor:
    if cache.dtype == torch.uint8 and cache.shape[-1] == _E8M0_ROW_BYTES:
        return _gathered_e8m0(cache, slots)
    rows = cache.view(torch.uint8).flatten(0, 1)[slots]
    if cache.dtype != torch.uint8:
        return rows.view(cache.dtype).double()
    codes, scales, rope = rows.tensor_split([LATENT, _GROUPED_ROPE], 1)
    latent = codes.view(_E4M3).double() * scales.view(torch.float32).repeat_interleave(_GROUP, 1)
    return torch.cat((latent, rope.view(torch.bfloat16).double()), 1)


class _RandomInputs:
    def __init__(self, work: Work, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self.work, self.device, self.dtype = work, device, dtype
        self.generator = torch.Generator(device).manual_seed(seed)
        self.pool = work.requests * math.ceil(work.keys / PAGE_SIZE), PAGE_SIZE
        order = torch.randperm(self.pool[0], dtype=torch.int32, device=device, generator=self.generator)
        self.table = order.view(work.requests, -1)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device, generator=self.generator)

    def cache(self, *row: int) -> Tensor:
        if self.work.cache not in _PACKED_ROW_BYTES:
            return self.normal(*self.pool, *row).to(_E4M3 if self.work.cache == "e4m3" else self.dtype)
        # vLLM pads DeepSeek-V4's pages to whole rows of data, and FlashMLA expects that.
        page_bytes = PAGE_SIZE * self.work.key_bytes
        padding = -page_bytes % _E8M0_DATA if self.work.cache == "e8m0" else 0
        pages = torch.empty(self.pool[0], page_bytes + padding, dtype=torch.uint8, device=self.device)
        cache = torch.unflatten(pages[:, :page_bytes], 1, (PAGE_SIZE, -1))
        for slots in torch.arange(math.prod(self.pool), device=self.device).split(_ROWS_DRAWN_AT_ONCE):
            latent, rope = self.normal(len(slots), *row).tensor_split([LATENT], 1)
            turnout.write_mla_cache(latent, rope, cache, slots)
        return cache

    def indices(self) -> Tensor:
        """For each token, distinct keys from anywhere in its request, in random order."""
        work = self.work
        ranks = torch.rand(
            work.requests, work.queries * work.keys, device=self.device, generator=self.generator
        )
        positions = ranks.view(work.tokens, -1).topk(work.top_k or 0).indices.view(work.requests, -1)
        return _slots_of(self.table).gather(1, positions).view(work.tokens, -1)

    def two_lists(self) -> Arguments:
        """Each token's window, then the keys that it chose."""
        work = self.work
        recent = dataclasses.replace(work, keys=work.window + work.queries - 1)
        draw = _RandomInputs(recent, self.device, self.dtype, self.generator.initial_seed() + 2**32)
        windows = _slots_of(draw.table).unfold(1, work.window, 1)[:, : work.queries].flatten(0, 1)
        call = {}
        for prefix, inputs, indices in (("", draw, windows.contiguous()), ("extra_", self, self.indices())):
            call[f"{prefix}cache"], call[f"{prefix}indices"] = inputs.cache(work.key_dim), indices
            call[f"{prefix}lengths"] = torch.full_like(indices[:, 0], indices.shape[1]).contiguous()
        return call


def _v4_decode(heads: int, requests: int) -> Work:
    """A layer of DeepSeek-V4 that has an indexer, at a context of 16k tokens."""
    return Work("sparse_mla", requests, 1, 4096, heads, key_dim=LATENT, cache="e8m0", top_k=512, window=128)


def _paged(requests: int, queries: int, keys: int, heads: int, dim: int, cache: str = "plain") -> Work:
    return Work("attention", requests, queries, keys, heads, 8, dim, dim, cache)


def _indexer(requests: int, queries: int, keys: int) -> Work:
    return Work("index_top_k", requests, queries, keys, 64, 1, 128, 0, "e4m3", 2048)


WORKS = {
    **{
        f"mla-h{heads}-{requests}x{context}k": Work("mla", requests, 1, 1024 * context, heads)
        for heads in (16, 128)
        for requests, context in ((1, 4), (1, 32), (8, 4), (32, 4), (128, 4))
    },
    "sparse-decode-h128": Work("sparse_mla", 128, 2, 32768, 128, cache="grouped", top_k=2048),
    "sparse-decode-h8": Work("sparse_mla", 128, 1, 32768, 8, cache="grouped", top_k=2048),
    "sparse-prefill-h128": Work("sparse_mla", 1, 4096, 32768, 128, top_k=2048),
    **{
        f"v4-decode-h{heads}-{requests}": _v4_decode(heads, requests)
        for heads in (8, 16, 64, 128)
        for requests in (1, 32, 128)
    },
    # vLLM gathers a prefill's keys from both caches into one, in bf16.
    **{
        f"v4-prefill-h{heads}": Work("sparse_mla", 1, 4096, 8192, heads, key_dim=LATENT, top_k=640)
        for heads in (8, 16, 64, 128)
    },
    "paged-decode-d64": _paged(32, 1, 4096, 64, 64),
    "paged-decode-d128": _paged(32, 1, 4096, 32, 128),
    "paged-decode-fp8": _paged(32, 1, 4096, 32, 128, "e4m3"),
    "paged-prefill-d64": _paged(1, 8192, 8192, 64, 64),
    "paged-prefill-d128": _paged(1, 8192, 8192, 32, 128),
    "indexer-decode-1x128k": _indexer(1, 1, 131072),
    "indexer-decode-64x32k": _indexer(64, 1, 32768),
    "indexer-prefill": _indexer(1, 2048, 32768),
}


def works_named(name: str) -> list[str]:
    """All of them for "attention"; else those whose names begin with these words."""
    return [each for each in WORKS if name == "attention" or f"{each}-".startswith(f"{name}-")]
