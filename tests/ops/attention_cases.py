"""Random calls of attention and the indexer. All that no query sees holds NaN."""

import dataclasses
import functools
import itertools
import math
import random

import torch

import attention_oracle
from attention_oracle import raw
from ops.cases import DTYPES, Draw
from ops.harness import POISON, Guarded
from oracle import FNUZ, FP8


def _ragged(count, max_queries, longest):
    draw = random.Random(count)
    queries = [draw.randint(0, max_queries) if draw.random() < 0.3 else 1 for _ in range(count)]
    return tuple((each, each + int(longest * draw.random() ** 3)) for each in queries)


# Each request's (queries, keys): on the CPU, then on a GPU, where the keys must be enough to split.
BATCHES = {
    "mixed": (
        ((1, 150), (19, 19), (0, 5), (3, 70), (1, 1), (6, 33)),
        ((1, 3000), (200, 200), (0, 17), (4, 1111), (1, 1), (70, 900), (2, 64), (0, 0), (1, 65), (8, 130)),
    ),
    "short": (((1, 70), (5, 5), (0, 3), (2, 33)), ((1, 700), (67, 67), (0, 3), (3, 129), (1, 1))),
    "decode": (
        ((1, 130), (1, 1), (1, 64)),
        tuple((1, keys) for keys in (4096, 1, 63, 64, 65, 2500, 128, 777)),
    ),
    "speculative": (((4, 90), (2, 65), (4, 4)), ((4, 2050), (2, 65), (4, 4), (3, 4097), (8, 1030))),
    "one_long": (((1, 1500),), ((1, 33_000),)),
    "prefill": (((70, 70),), ((2100, 2100),)),
    "chunked": (((33, 200), (9, 80)), ((513, 3000), (129, 1000))),
    "many": (_ragged(24, 3, 40), _ragged(300, 5, 1500)),
}


def poisoned(shape, dtype, device):
    return Guarded(shape, dtype, device, 0x80 if dtype == FNUZ else POISON).tensor


def fill(cache, slots, rows):
    raw(cache)[slots // cache.shape[1], slots % cache.shape[1]] = raw(rows)
    return cache


def e8m0_cache(pages, page_size, device, poison=0xFF):
    """DeepSeek-V4's, with padding after each page. Returns it, and all the memory that it lies in."""
    size = page_size * attention_oracle.E8M0_ROW
    memory = Guarded((pages, size // 16 * 16 + 32), torch.uint8, device, poison)
    return memory.tensor[:, :size].unflatten(1, (page_size, -1)), memory


def fill_e8m0(cache, slots, values):
    for part, rows in zip(
        attention_oracle.e8m0_parts(cache), attention_oracle.e8m0_rows(values), strict=True
    ):
        fill(part, slots, rows)
    return cache


class Pages:
    """Requests over shuffled pages. Page 0 is never in use, and pads the table."""

    def __init__(self, requests, page_size, device, window=None, padding=(0, 0), seed=0):
        requests = BATCHES[requests][device == "cuda"] if isinstance(requests, str) else requests
        counts = [math.ceil(keys / page_size) for _, keys in requests]
        self.count = sum(counts) + 1
        order = torch.randperm(self.count - 1, generator=torch.Generator().manual_seed(seed)) + 1
        table = torch.zeros(len(requests), max(counts, default=0) + 1, dtype=torch.int32)
        seen = [torch.zeros(0, dtype=torch.int64)]
        for row, pages, (queries, keys) in zip(
            table, order.split(counts) if counts else (), requests, strict=True
        ):
            row[: len(pages)] = pages
            positions = torch.arange(max(0, keys - queries + 1 - window) if window else 0, keys)
            seen += [pages[positions // page_size] * page_size + positions % page_size] * (queries > 0)
        starts = list(itertools.accumulate((queries for queries, _ in requests), initial=padding[0]))
        self.real, self.tokens = slice(starts[0], starts[-1]), starts[-1] + padding[1]
        self.seen = torch.cat(seen).to(device)
        self.batch = {
            "block_table": table.to(device),
            "query_starts": torch.tensor(starts, dtype=torch.int32, device=device),
            "kv_lens": torch.tensor([keys for _, keys in requests], dtype=torch.int32, device=device),
        }
        ends = [end for queries, keys in requests for end in range(keys - queries + 1, keys + 1)]
        self.visible_counts = torch.tensor([0] * padding[0] + ends + [0] * padding[1], device=device).long()

    def queries(self, values):
        q = poisoned(values.shape, values.dtype, values.device)
        q[self.real] = values[self.real]
        return q


class Described:
    def __str__(self):
        changed = [each.name for each in dataclasses.fields(self) if getattr(self, each.name) != each.default]
        return ",".join(f"{name}={getattr(self, name)}" for name in changed).replace(" ", "") or "default"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class AttentionCase(Described):
    operation: str = "attention"
    requests: str | tuple = "mixed"
    heads: int = 8
    kv_heads: int = 2
    key_dim: int = 64
    value_dim: int = 64
    dtype: str = "bf16"
    format: str = "plain"
    """Or "e4m3"; "e4m3_heads", with a scale for each; "e4m3_unscaled"; or MLA's "grouped" or "e8m0". Or any
    of the first three with "e4m3fnuz"."""
    unrounded: float = 0.005
    """The share of "grouped" scales that are no power of two. By default, some tiles have none."""
    page_size: int = 16
    causal: bool = True
    window: int | None = None
    sinks: bool = False
    softcap: float | None = None
    top_k: int | None = None
    spread: float = 1.0
    """The scores' standard deviation."""
    padding: tuple = (0, 0)
    """Tokens before the first request and after the last."""

    def _stored(self, draw, slots, shape):
        """A cache with values of unit size in these slots, and its scale."""
        dtype, values, scale = DTYPES[self.dtype], draw.normal(len(slots), *shape[2:]), None
        if self.format == "e8m0":
            sizes = (2 ** draw.uniform(-3, 1, len(slots), 8)).repeat_interleave(64, 1)
            return fill_e8m0(e8m0_cache(*shape[:2], slots.device)[0], slots, values * sizes), None
        if self.format == "grouped":
            latent, rope = values.tensor_split([512], 1)
            sizes = draw.uniform(0.3, 1.5, len(slots), 4).repeat_interleave(128, 1)
            unrounded = draw.uniform(0, 1, len(slots), 4) < self.unrounded
            rows = attention_oracle.grouped_rows(latent * sizes, rope, unrounded)
        elif self.format == "plain":
            rows = values.to(dtype)
        else:
            name, _, scaling = self.format.partition("_")
            if scaling != "unscaled":
                scale = draw.uniform(0.01, 0.03, self.kv_heads if scaling == "heads" else 1)
                values = values / scale[:, None]
            largest = torch.finfo(FP8[name]).max
            rows = values.clamp(-largest, largest).to(FP8[name])
        return fill(poisoned((*shape[:2], *rows.shape[1:]), rows.dtype, slots.device), slots, rows), scale

    def _indices(self, draw, pages, device):
        """Some of what each token sees, with -1 anywhere among them."""
        table = pages.batch["block_table"]
        top_k = self.top_k if self.top_k is not None else 2048 if device == "cuda" else 40
        ranks = draw.uniform(0, 1, pages.tokens, max(top_k, table.shape[1] * self.page_size))
        positions = ranks.topk(top_k).indices
        longer = pages.visible_counts[:, None] > 0
        # The first stays, so that a short request has a key too.
        positions[:, :1] %= pages.visible_counts[:, None].clamp(min=1)
        positions = positions.where((positions < pages.visible_counts[:, None]) & longer, -1)
        slots = attention_oracle.slots_at(positions, table, pages.batch["query_starts"], self.page_size)
        return slots.roll(top_k // 3, 1).int()

    def build(self, device, seed=0):
        """The operation's keyword arguments."""
        draw = Draw(device, seed)
        pages = Pages(self.requests, self.page_size, device, self.window, self.padding, seed)
        q = pages.queries(draw.normal(pages.tokens, self.heads, self.key_dim).to(DTYPES[self.dtype]))
        call = {"q": q, "scale": self.spread / math.sqrt(self.key_dim)}
        call["sinks"] = draw.uniform(-1, 7, self.heads).to(q.dtype) if self.sinks else None
        size = pages.count, self.page_size
        if self.operation == "attention":
            for name, dim in (("k", self.key_dim), ("v", self.value_dim)):
                stored = self._stored(draw, pages.seen, (*size, self.kv_heads, dim))
                call[f"{name}_cache"], call[f"{name}_scale"] = stored
            mask = {} if self.causal else {"causal": False}
            return call | pages.batch | {"window": self.window, "softcap": self.softcap} | mask
        if self.operation == "mla":
            slots, chosen = pages.seen, pages.batch
        else:
            indices = self._indices(draw, pages, device)
            slots, chosen = indices[indices >= 0].unique().long(), {"indices": indices}
        call["cache"], call["cache_scale"] = self._stored(draw, slots, (*size, self.key_dim))
        return call | chosen | {"latent": self.value_dim}

    def answer(self, call):
        return getattr(attention_oracle, self.operation)(**call)


@dataclasses.dataclass(frozen=True)
class TwoCacheCase(AttentionCase):
    """`sparse_mla` as DeepSeek-V4 calls it. Past its length, a list names rows that hold NaN."""

    operation: str = "sparse_mla"
    tokens: int = 5
    key_dim: int = 512
    value_dim: int = 512
    format: str = "e8m0"
    sinks: bool = True
    lists: tuple = ((128, 64), (150, 2))
    """Each one's top_k and page size."""
    lengths: tuple = (True, True)
    """Whether each list has any."""

    def build(self, device, seed=0):
        draw = Draw(device, seed)
        q = draw.normal(self.tokens, self.heads, self.key_dim).to(DTYPES[self.dtype])
        call = {"q": q, "scale": self.spread / math.sqrt(self.key_dim), "latent": self.value_dim}
        call["sinks"] = draw.uniform(-1, 5, self.heads) if self.sinks else None
        for prefix, (top_k, page_size), has_lengths in zip(
            ("", "extra_"), self.lists, self.lengths, strict=False
        ):
            pages = math.ceil(min(top_k, 500) / page_size) + 2
            used = torch.arange(1, pages * page_size, device=device)
            call[f"{prefix}cache"], scale = self._stored(draw, used, (pages, page_size, self.key_dim))
            call.setdefault("cache_scale", scale)
            indices = used[draw.uniform(0, len(used) - 0.01, self.tokens, top_k).long()]
            indices = indices.where(draw.uniform(0, 1, *indices.shape) > 0.03, -1)
            if has_lengths:
                lengths = draw.uniform(-0.1, 1.4, self.tokens).mul(top_k).int()
                lengths[0] = top_k
                indices *= torch.arange(top_k, device=device) < lengths[:, None]
                call[f"{prefix}lengths"] = lengths
            call[f"{prefix}indices"] = indices.int()
        return call


TWO_CACHES = TwoCacheCase()
ATTENTION = AttentionCase()
MLA = AttentionCase("mla", kv_heads=1, key_dim=576, value_dim=512)
SPARSE_MLA = MLA.but(operation="sparse_mla")
OPERATIONS = (ATTENTION, MLA, SPARSE_MLA)


@functools.lru_cache(maxsize=512)
def _solved_on_cpu(case):
    call = case.build("cpu")
    return call, case.answer(call)


def solved(case, device):
    """A call and its answer. The CPU's kernels share them: do not write to them."""
    if device == "cpu":
        return _solved_on_cpu(case)
    call = case.build(device)
    return call, case.answer(call)


@dataclasses.dataclass(frozen=True)
class IndexerCase(Described):
    requests: str | tuple = "mixed"
    heads: int = 32
    dim: int = 128
    q_dtype: str = "bf16"
    key_dtype: str = "bf16"
    page_size: int = 16
    padding: tuple = (0, 0)
    exact: bool = True
    """Small whole numbers: every sum is exact in any order, and many scores are equal."""

    def build(self, device, seed=0):
        draw, dtypes = Draw(device, seed), DTYPES | FP8
        pages = Pages(self.requests, self.page_size, device, None, self.padding, seed)

        def numbers(*shape):
            return (draw.normal(*shape) * 0.6).round().clamp(-2, 2) if self.exact else draw.normal(*shape)

        keys = numbers(len(pages.seen), self.dim).to(dtypes[self.key_dtype])
        size = pages.count, self.page_size
        call = pages.batch | {
            "q": pages.queries(numbers(pages.tokens, self.heads, self.dim).to(dtypes[self.q_dtype])),
            "weights": pages.queries(numbers(pages.tokens, self.heads) + 0.25),
            "cache": fill(poisoned((*size, self.dim), keys.dtype, device), pages.seen, keys),
            "scales": None,
        }
        if self.key_dtype in FP8:
            scales = (
                0.5 * (1 + draw.bytes(len(keys), high=2)) if self.exact else draw.uniform(0.5, 2, len(keys))
            )
            call["scales"] = fill(poisoned(size, torch.float32, device), pages.seen, scales)
        return call

    def answer(self, call):
        return attention_oracle.index_scores(**call)
