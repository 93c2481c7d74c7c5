"""Random calls of `rope_attention` and `rope_write_mla`, and the checks of all that they write."""

import dataclasses
import math

import torch

import attention_oracle
import oracle
import turnout
from attention_oracle import raw, stored_rows
from ops.attention_cases import ATTENTION, Described, Pages, fill, poisoned
from ops.attention_harness import assert_attends
from ops.cases import DTYPES, Draw
from ops.harness import POISON, Guarded, assert_rounded_once, assert_same, runs
from ops.linear_harness import among_nan
from oracle import FP8

HEAD_AXES = ("tokens", "heads", "channels")
TABLE_ROWS = 97
ROTATION = ("cos_sin", "positions", "interleaved")


@dataclasses.dataclass(frozen=True)
class Rope(Described):
    rotary_dim: int | None = None
    interleaved: bool = False
    table: torch.dtype = torch.float32
    positions: torch.dtype | None = torch.int64
    norms: str = ""
    """Which of "q" and "k" have one. MLA's latent counts as "k"."""

    def arguments(self, draw, tokens, dim):
        rows = TABLE_ROWS if self.positions else tokens
        angles = draw.uniform(0, 2 * math.pi, rows, (self.rotary_dim or dim) // 2)
        return {
            "cos_sin": among_nan(torch.cat((angles.cos(), angles.sin()), 1).to(self.table)),
            "positions": self.positions and draw.bytes(tokens, high=rows).to(self.positions),
            "interleaved": self.interleaved,
            "epsilon": 0.05,
        }

    def attention(self, case=ATTENTION, device="cpu", seed=0):
        """The arguments of `rope_attention`. q, k and v are slices of one projection's output."""
        call, draw = case.build(device, seed), Draw(device, seed + 1)
        pages, dtype = Pages(case.requests, case.page_size, device, None, case.padding, seed), call["q"].dtype
        widths = case.heads * case.key_dim, case.kv_heads * case.key_dim, case.kv_heads * case.value_dim
        parts = among_nan(draw.normal(pages.tokens, sum(widths)).to(dtype)).split(widths, 1)
        for name, part in zip("qkv", parts, strict=True):
            call[name] = part.unflatten(1, (case.heads if name == "q" else case.kv_heads, -1))
        places = pages.visible_counts[:, None] - 1
        slots = attention_oracle.slots_at(places, call["block_table"], call["query_starts"], case.page_size)
        call["slots"] = slots[:, 0].to(self.positions or torch.int32)
        for name in self.norms:
            call[f"{name}_norm"] = among_nan(draw.uniform(0.5, 1.5, case.key_dim).to(dtype))
        return call | self.arguments(draw, pages.tokens, case.key_dim)

    def mla(self, device, format="plain", dtype="bf16", tokens=7, heads=5, latent=512, rope=64, seed=0):
        """The arguments of `rope_write_mla`."""
        draw, dtype = Draw(device, seed), DTYPES[dtype]
        both = among_nan(draw.normal(tokens, latent + rope).to(dtype))
        row = {name: (latent + rope, each) for name, each in (FP8 | {"plain": dtype}).items()}
        width, stored = row.get(format, (attention_oracle.GROUPED_ROPE + 2 * rope, torch.uint8))
        slots = draw.uniform(0, 1, (tokens + 1) * 3).argsort()[:tokens]
        slots[2::5] = -1
        return self.arguments(draw, tokens, rope) | {
            "q_rope": among_nan(draw.normal(tokens, heads, 16 + rope).to(dtype))[..., 16:],
            "latent": both[:, :latent],
            "rope": both[:, latent:],
            "cache": poisoned((tokens + 1, 3, width), stored, device),
            "slots": slots,
            "norm": among_nan(draw.uniform(0.5, 1.5, latent).to(dtype)) if self.norms else None,
            "cache_scale": draw.uniform(0.01, 0.03, 1) if format in FP8 else None,
        }


def rotated(call, name, norm=None):
    heads = call[name] if call[name].dim() == 3 else call[name][:, None]
    rotation = {each: call[each] for each in ROTATION}
    return attention_oracle.rope(heads, **rotation, norm=call.get(norm), epsilon=call["epsilon"])


def _memory(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Written:
    """The caches' slots that a call writes. They get NaN first, so that a stale read shows."""

    def __init__(self, call, *names):
        self.caches = {name: call[name] for name in names}
        pages, page_size = call[names[0]].shape[:2]
        self.kept = (call["slots"] >= 0) & (call["slots"] < pages * page_size)
        self.slots = call["slots"].long().where(self.kept, -1)
        self._blank()
        self.before = {name: _memory(cache).clone() for name, cache in self.caches.items()}

    def _blank(self):
        for cache in self.caches.values():
            fill(cache, self.slots[self.kept], poisoned(cache.shape[2:], cache.dtype, cache.device))

    def assert_holds(self, label, name, exact, dtype, scale=None):
        cache = self.caches[name]

        def convert(values):
            if cache.dtype == torch.uint8:
                rows = attention_oracle.grouped_rows(*values.tensor_split([512], 1))
            elif cache.dtype in FP8.values():
                rows = attention_oracle.e4m3(
                    values, torch.ones(()) if scale is None else scale[:, None], cache.dtype
                )
            else:
                rows = values
            every = torch.arange(len(rows), device=rows.device).where(self.kept, -1)
            return stored_rows(rows[:, None], every, scale)

        exact = exact.double().where(self.kept.reshape(-1, *[1] * (exact.dim() - 1)), 0)
        axes = HEAD_AXES if exact.dim() == 3 else HEAD_AXES[::2]
        assert_rounded_once(label + name, stored_rows(cache, self.slots, scale), exact, dtype, axes, convert)

    def assert_nothing_else_changed(self, label):
        self._blank()
        for name, cache in self.caches.items():
            changed = _memory(cache) != self.before[name]
            assert not changed.any(), (
                f"{label}bytes {runs(changed)} of {name}'s memory changed. It starts at byte "
                f"{cache.storage_offset() * cache.itemsize}, with strides of {cache.stride()} elements."
            )


def attended(call):
    """The answer over the caches as they are now, so the new tokens must have been written."""
    q = rotated(call, "q", "q_norm").to(call["q"].dtype)
    names = "k_cache v_cache block_table query_starts kv_lens scale window sinks softcap k_scale v_scale"
    return attention_oracle.attention(q, **{name: call[name] for name in names.split()})


def check_rope_attention(target, call, label="", poison=POISON):
    """Returns the result, and the answer. It leaves NaN in the written slots."""
    for each in (*target.others(call), target):
        named, dtype = f"{label} on {each.plan(call).kernel}: ", call["q"].dtype
        written, inputs = Written(call, "k_cache", "v_cache"), {name: call[name].clone() for name in "qkv"}
        actual = each.run(call, poison)
        for name, before in inputs.items():
            assert_same(f"{named}the input {name}", raw(call[name]), raw(before), HEAD_AXES)
        written.assert_holds(named, "k_cache", rotated(call, "k", "k_norm"), dtype, call["k_scale"])
        written.assert_holds(named, "v_cache", call["v"], dtype, call["v_scale"])
        expected = attended(call)
        written.assert_nothing_else_changed(named)
        is_nan = expected[0].isnan().any(-1)
        assert actual[0][is_nan].isnan().all(), f"{named}tokens {runs(is_nan.any(1))} should be NaN"
        rest = ((out.where(~is_nan[..., None], 0), lse.where(~is_nan, 0)) for out, lse in (actual, expected))
        assert_attends(*rest, call, named)
    return actual, expected


def new_mla_rows(call):
    latent = call["latent"].double()
    if call["norm"] is not None:
        latent = oracle.rms_norm(call["latent"], call["norm"], call["epsilon"])[0]
    return torch.cat((latent, rotated(call, "rope")[:, 0]), 1)


def check_rope_write_mla(call, label=""):
    q, written = call["q_rope"], Written(call, "cache")
    out = Guarded(q.shape, q.dtype, q.device)
    assert turnout.rope_write_mla(**call, out=out.tensor) is out.tensor
    out.assert_intact("out")
    assert_rounded_once(f"{label}out", out.tensor, rotated(call, "q_rope"), q.dtype, HEAD_AXES)
    written.assert_holds(label, "cache", new_mla_rows(call), q.dtype, call["cache_scale"])
    written.assert_nothing_else_changed(label)
    return out.tensor
