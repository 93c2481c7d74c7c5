"""Attention over paged caches. It is for inference: no gradient flows through it."""

from typing import Literal, overload

from torch import Tensor
from torch.compiler import is_compiling

from turnout import _attention_custom_ops as custom_ops
from turnout import _attention_launch as launch
from turnout._arguments import flag, tensor_pair, wrong_type
from turnout._attention_launch import Partial
from turnout._custom_ops import deliver
from turnout._ops.plan import Plan, public


def _outputs(out: Tensor | Partial | None, return_lse: bool) -> tuple[Tensor | None, Tensor | None]:
    if flag("return_lse", return_lse) and isinstance(out, (tuple, list)):
        return tensor_pair("out", out, "(out, lse)")
    if out is not None and not isinstance(out, Tensor):
        raise wrong_type("out", out, "a torch.Tensor, or with return_lse=True a pair (out, lse)")
    return out, None


def _delivered(result: Partial, out: Tensor | None, lse: Tensor | None, return_lse: bool) -> Tensor | Partial:
    values = deliver(result[0], out)
    return (values, deliver(result[1], lse)) if return_lse else values


@overload
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    return_lse: Literal[False] = False,
    kernel: str | None = None,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    out: Tensor | Partial | None = None,
    workspace: Tensor | None = None,
    return_lse: Literal[True],
    kernel: str | None = None,
) -> Partial: ...
def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    out: Tensor | Partial | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
) -> Tensor | Partial:
    """Causal attention over a paged cache, for any mix of prefill and decode: [T, heads, value_dim].

    Args:
        q: bf16 or fp16 [T, heads, key_dim].
        k_cache, v_cache: q's dtype or e4m3 [pages, page_size, kv_heads, key_dim or value_dim].
        block_table: int32 [B, pages of the longest request]. A page id outside the cache is skipped.
        query_starts: int32 [B + 1], ascending. A token outside every request gives zeros.
        kv_lens: int32 [B], the new tokens included.
        scale: multiplies q . k.
        window: a query sees this many keys, its own the last.
        sinks: floating [heads], one more logit in each head's denominator.
        softcap: a scaled score s becomes softcap * tanh(s / softcap).
        k_scale, v_scale: fp32, one value or [kv_heads], which multiply an e4m3 cache's codes.
        page_starts: int32 [B]. `block_table` is then one flat list, where each request's pages begin here.
        out: where to write; with `return_lse` it may be a pair (out, lse).
        workspace: uint8, at least `explain_attention(...).workspace_bytes` long, holding anything.
        return_lse: also returns fp32 [T, heads], the natural logarithm of each softmax's denominator.
        kernel: forces the kernel of this name. One that does not apply is refused.
    """
    tensors = q, k_cache, v_cache, block_table, query_starts, kv_lens
    arguments = *tensors, scale, window, sinks, softcap, k_scale, v_scale, page_starts, kernel
    values, lse = _outputs(out, return_lse)
    if is_compiling():
        result = custom_ops.attention(*custom_ops.detached(*arguments))
        return _delivered(result, values, lse, return_lse)
    copies: list[Tensor] = []
    inputs = launch.paged_inputs(*arguments, copies)
    return launch.attend(inputs, q, values, lse, workspace, return_lse)


@overload
def mla(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    return_lse: Literal[False] = False,
    kernel: str | None = None,
) -> Tensor: ...
@overload
def mla(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    out: Tensor | Partial | None = None,
    workspace: Tensor | None = None,
    return_lse: Literal[True],
    kernel: str | None = None,
) -> Partial: ...
def mla(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    out: Tensor | Partial | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
) -> Tensor | Partial:
    """Absorbed latent attention: [T, heads, latent]. The other arguments are those of `attention`.

    Args:
        q: bf16 or fp16 [T, heads, latent + rope].
        cache: q's dtype or e4m3 [pages, page_size, latent + rope]; or uint8 rows of 512 e4m3 codes, four
            fp32 scales and the rope values in bf16.
        latent: a row's first `latent` values are its value. The whole row is its key.
        cache_scale: fp32, one value, which multiplies an e4m3 cache's codes.
    """
    tensors = q, cache, block_table, query_starts, kv_lens
    arguments = *tensors, scale, latent, sinks, cache_scale, page_starts, kernel
    values, lse = _outputs(out, return_lse)
    if is_compiling():
        result = custom_ops.mla(*custom_ops.detached(*arguments))
        return _delivered(result, values, lse, return_lse)
    copies: list[Tensor] = []
    inputs = launch.mla_inputs(*arguments, copies)
    return launch.attend(inputs, q, values, lse, workspace, return_lse)


@overload
def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    return_lse: Literal[False] = False,
    kernel: str | None = None,
) -> Tensor: ...
@overload
def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    out: Tensor | Partial | None = None,
    workspace: Tensor | None = None,
    return_lse: Literal[True],
    kernel: str | None = None,
) -> Partial: ...
def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    out: Tensor | Partial | None = None,
    workspace: Tensor | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
) -> Tensor | Partial:
    """`mla` over chosen keys.

    Args:
        indices: int32 [T, top_k] of page * page_size + offset. One outside the cache is skipped, and a
            repeated one counts each time.
    """
    arguments = q, cache, indices, scale, latent, sinks, cache_scale, kernel
    values, lse = _outputs(out, return_lse)
    if is_compiling():
        result = custom_ops.sparse_mla(*custom_ops.detached(*arguments))
        return _delivered(result, values, lse, return_lse)
    copies: list[Tensor] = []
    inputs = launch.sparse_mla_inputs(*arguments, copies)
    return launch.attend(inputs, q, values, lse, workspace, return_lse)


def explain_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    kernel: str | None = None,
) -> Plan:
    """The plan of `attention` with these arguments. It reads no tensor's data, and nothing runs."""
    tensors = q, k_cache, v_cache, block_table, query_starts, kv_lens
    arguments = *tensors, scale, window, sinks, softcap, k_scale, v_scale, page_starts, kernel
    return public(launch.paged_inputs(*arguments, []).explain())


def explain_mla(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    page_starts: Tensor | None = None,
    kernel: str | None = None,
) -> Plan:
    """The plan of `mla` with these arguments. It reads no tensor's data, and nothing runs."""
    tensors = q, cache, block_table, query_starts, kv_lens
    arguments = *tensors, scale, latent, sinks, cache_scale, page_starts, kernel
    return public(launch.mla_inputs(*arguments, []).explain())


def explain_sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    latent: int = 512,
    sinks: Tensor | None = None,
    cache_scale: Tensor | None = None,
    kernel: str | None = None,
) -> Plan:
    """The plan of `sparse_mla` with these arguments. It reads no tensor's data, and nothing runs."""
    arguments = q, cache, indices, scale, latent, sinks, cache_scale, kernel
    return public(launch.sparse_mla_inputs(*arguments, []).explain())


def merge_attention(first: Partial, second: Partial, *, out: Partial | None = None) -> Partial:
    """Joins two results (out, lse) of attention over disjoint keys into the result over all of them.

    `out` may be either part. The values of a part whose lse is minus infinity are ignored.
    """
    first, second = tensor_pair("first", first, "(out, lse)"), tensor_pair("second", second, "(out, lse)")
    if out is not None:
        out = tensor_pair("out", out, "(out, lse)")
    if is_compiling():
        values, lse = custom_ops.merge_attention(*custom_ops.detached(*first, *second))
        return (values, lse) if out is None else (deliver(values, out[0]), deliver(lse, out[1]))
    return launch.merge(first, second, out)
