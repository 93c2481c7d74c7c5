"""Attention, the indexer and the cache formats in float64 PyTorch, on the tensors' own device.

It shares no code with Turnout. Each function takes the arguments of the operation of the same name.
"""

import itertools
import math

import torch

from oracle import E4M3, SCALED_AMAX, floats, nearest_e4m3, rms_norm

# Bounds the scores that are held at once.
SCORES_AT_ONCE = 2**26
GROUPED_LATENT, GROUP, GROUPED_ROPE = 512, 128, 528
E8M0_ROW, E8M0_CODES, E8M0_GROUP, E8M0_DATA = 584, 448, 64, 576


def raw(cache):
    """PyTorch indexes integers of every width, but not every kind of float."""
    return cache.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[cache.itemsize])


def _stored(cache, slots):
    if cache.numel() == 0:
        return cache.new_zeros(*slots.shape, *cache.shape[2:])
    safe = slots.clamp(min=0)
    return raw(cache)[safe // cache.shape[1], safe % cache.shape[1]].view(cache.dtype)


def e8m0_parts(cache):
    """Of DeepSeek-V4's cache: views of its rows, [pages, page_size, 576], and of their scales."""
    page_size = cache.shape[1]
    rows, scales = cache.flatten(1).tensor_split([page_size * E8M0_DATA], 1)
    return rows.unflatten(1, (page_size, E8M0_DATA)), scales.unflatten(1, (page_size, 8))


def _e8m0_values(cache, slots):
    rows, scales = (_stored(each, slots) * (slots >= 0)[..., None] for each in e8m0_parts(cache))
    codes, rest = rows.tensor_split([E8M0_CODES], -1)
    factors = (scales[..., :-1].double() - 127).exp2().where(scales[..., :-1] < 255, math.nan)
    quantized = floats(codes.view(torch.float8_e4m3fn)) * factors.repeat_interleave(E8M0_GROUP, -1)
    return torch.cat((quantized, rest.contiguous().view(torch.bfloat16).double()), -1)


def stored_rows(cache, slots, scale=None):
    """The values in these slots. A slot of -1 gives zeros."""
    if cache.dtype == torch.uint8 and cache.shape[-1] == E8M0_ROW:
        return _e8m0_values(cache, slots)
    stored = _stored(cache, slots)
    if cache.dtype == torch.uint8:
        codes = floats(stored[..., :GROUPED_LATENT].view(torch.float8_e4m3fn))
        scales = stored[..., GROUPED_LATENT:GROUPED_ROPE].contiguous().view(torch.float32).double()
        rope = stored.contiguous().view(torch.bfloat16)[..., GROUPED_ROPE // 2 :].double()
        values = torch.cat((codes * scales.repeat_interleave(GROUP, -1), rope), -1)
    else:
        values = floats(stored) * (1 if scale is None else scale.double().reshape(-1, 1))
    return values.where((slots >= 0).reshape(*slots.shape, *[1] * (cache.dim() - 2)), 0)


def requests(cache, block_table, query_starts, kv_lens, window=None, causal=True, tokens_per_key=1):
    """For each request with queries: its tokens, each position's slot or -1, and what each token sees."""
    pages, page_size = cache.shape[:2]
    bounds = itertools.pairwise(query_starts.tolist())
    for table, (first, end), length in zip(block_table, bounds, kv_lens.tolist(), strict=True):
        keys = min(length // tokens_per_key, len(table) * page_size)
        if end > first and keys > 0:
            positions = torch.arange(keys, device=cache.device)
            page = table[positions // page_size].long()
            last_tokens = (positions + 1) * tokens_per_key - 1
            behind = torch.arange(length - (end - first), length, device=cache.device)[:, None] - last_tokens
            unmasked = (behind >= 0) & (behind < (window or math.inf)) | (not causal)
            visible = (page >= 0) & (page < pages) & unmasked
            yield (
                slice(first, end),
                (page * page_size + positions % page_size).where(visible.any(0), -1),
                visible,
            )


def _softmax(scores, visible, sinks):
    """Of scores [tokens, heads, keys]: the probabilities, and the log-sum-exps."""
    scores = scores.where(visible[:, None], -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double())
    return (scores - lse[..., None]).exp().where(visible[:, None], 0), lse


def _nothing_seen(q, value_dim, sinks):
    out = torch.zeros(*q.shape[:2], value_dim, dtype=torch.float64, device=q.device)
    lse = torch.full_like(out[..., 0], -math.inf)
    return out, lse if sinks is None else lse.copy_(sinks)


def _chunks(tokens, size_of_one):
    step = max(1, SCORES_AT_ONCE // max(1, size_of_one))
    return (slice(first, first + step) for first in range(0, tokens, step))


def _attend(q, keys, values, visible, scale, sinks, softcap, out, lse):
    for rows in _chunks(len(q), q.shape[1] * len(keys)):
        grouped = q[rows].double().unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("tkgd,skd->tkgs", grouped, keys).flatten(1, 2) * scale
        if softcap is not None:
            scores = softcap * (scores / softcap).tanh()
        shares, lse[rows] = _softmax(scores, visible[rows], sinks)
        shares = shares.unflatten(1, (keys.shape[1], -1))
        out[rows] = torch.einsum("tkgs,skd->tkgd", shares, values).flatten(1, 2)


def attention(
    q,
    k_cache,
    v_cache,
    block_table,
    query_starts,
    kv_lens,
    scale,
    window=None,
    sinks=None,
    softcap=None,
    k_scale=None,
    v_scale=None,
    causal=True,
):
    out, lse = _nothing_seen(q, v_cache.shape[-1], sinks)
    for tokens, slots, visible in requests(k_cache, block_table, query_starts, kv_lens, window, causal):
        keys, values = stored_rows(k_cache, slots, k_scale), stored_rows(v_cache, slots, v_scale)
        _attend(q[tokens], keys, values, visible, scale, sinks, softcap, out[tokens], lse[tokens])
    return out, lse


def rope(heads, cos_sin, positions=None, interleaved=False, norm=None, epsilon=1e-6):
    """[tokens, heads, dim], normalised and rotated. Each pair is a complex number."""
    values = heads.double() if norm is None else rms_norm(heads, norm, epsilon)[0]
    rows = torch.arange(len(heads), device=heads.device) if positions is None else positions.long()
    table = torch.nn.functional.pad(cos_sin.double(), (0, 0, 0, 1), value=math.nan)
    angles = table[rows.where((rows >= 0) & (rows < len(cos_sin)), -1), None]
    dim = cos_sin.shape[1]
    first, second = (
        (slice(0, dim, 2), slice(1, dim, 2)) if interleaved else (slice(dim // 2), slice(dim // 2, dim))
    )
    turned = torch.complex(values[..., first], values[..., second]) * torch.complex(
        *angles.tensor_split(2, -1)
    )
    values[..., first], values[..., second] = turned.real, turned.imag
    return values


def mla(q, cache, block_table, query_starts, kv_lens, scale, latent=512, sinks=None, cache_scale=None):
    out, lse = _nothing_seen(q, latent, sinks)
    for tokens, slots, visible in requests(cache, block_table, query_starts, kv_lens):
        keys = stored_rows(cache, slots, cache_scale)[:, None]
        _attend(q[tokens], keys, keys[..., :latent], visible, scale, sinks, None, out[tokens], lse[tokens])
    return out, lse


def _chosen(cache, indices, lengths):
    """The indices that count, with -1 for the others."""
    counts = (indices >= 0) & (indices < cache.shape[0] * cache.shape[1])
    if lengths is not None:
        counts &= torch.arange(indices.shape[1], device=indices.device) < lengths[:, None]
    return indices.long().where(counts, -1)


def sparse_mla(
    q,
    cache,
    indices,
    scale,
    latent=512,
    sinks=None,
    cache_scale=None,
    lengths=None,
    extra_cache=None,
    extra_indices=None,
    extra_lengths=None,
):
    out, lse = _nothing_seen(q, latent, sinks)
    lists = [(cache, indices, lengths), (extra_cache, extra_indices, extra_lengths)]
    lists = [(each[0], _chosen(*each)) for each in lists if each[0] is not None and each[1].numel()]
    visible = torch.cat([slots >= 0 for _, slots in lists] or [indices >= 0], 1)
    for rows in _chunks(len(q) if lists else 0, visible.shape[1] * q.shape[2]):
        keys = torch.cat([stored_rows(each, slots[rows], cache_scale) for each, slots in lists], 1)
        shares, lse[rows] = _softmax(q[rows].double() @ keys.mT * scale, visible[rows], sinks)
        out[rows] = shares @ keys[..., :latent]
    return out, lse


def merge_attention(first, second):
    lse = torch.logaddexp(first[1].double(), second[1].double())
    parts = (
        (values.double() * (own - lse).exp()[..., None]).where(own[..., None] != -math.inf, 0)
        for values, own in (first, second)
    )
    return sum(parts), lse


def index_scores(q, weights, cache, block_table, query_starts, kv_lens, scales=None, tokens_per_key=1):
    shape = len(q), block_table.shape[1] * cache.shape[1]
    out = torch.full(shape, -math.inf, dtype=torch.float64, device=q.device)
    for tokens, slots, visible in requests(
        cache, block_table, query_starts, kv_lens, tokens_per_key=tokens_per_key
    ):
        keys, factors = stored_rows(cache, slots), 1 if scales is None else stored_rows(scales, slots)
        for rows in _chunks(len(visible), q.shape[1] * len(keys)):
            products = (floats(q[tokens][rows]) @ keys.T).clamp(min=0)
            scores = (weights[tokens][rows].double()[:, None] @ products)[:, 0] * factors
            out[tokens][rows, : len(keys)] = scores.where(visible[rows], -math.inf)
    return out


def best_positions(scores, top_k):
    """Each row's best, the earlier of equals first; then in order, and padded with -1."""
    # Adding 0 turns -0 into 0, which it equals but which a radix sort would put ahead of it.
    scores = torch.nn.functional.pad(
        scores.where(~scores.isnan(), -math.inf) + 0.0, (0, top_k), value=-math.inf
    )
    ranked, places = scores.sort(descending=True, stable=True)
    places = places[:, :top_k].where(ranked[:, :top_k] > -math.inf, scores.shape[1]).sort().values
    return places.where(places < scores.shape[1], -1).int()


def slots_at(positions, block_table, query_starts, page_size):
    tokens = torch.arange(len(positions), device=positions.device)
    owners = (torch.searchsorted(query_starts.contiguous(), tokens, right=True) - 1).clamp(
        0, len(block_table) - 1
    )
    pages = block_table[owners[:, None], positions.clamp(min=0) // page_size]
    return (pages * page_size + positions % page_size).where(positions >= 0, -1)


def e4m3(values, scale, dtype=E4M3):
    """The quotient is taken in fp32."""
    quotient = (values.double() / scale.double()).float()
    return nearest_e4m3(quotient, dtype).float().to(dtype)


def _scale_of(values, least, dtype=E4M3):
    return (
        values.float().abs().amax(-1, keepdim=True).clamp(min=least).double() / SCALED_AMAX[dtype]
    ).float()


def _next_power_of_two(scales):
    fraction, _ = scales.frexp()
    return scales.where(fraction == 0.5, scales / fraction)


def grouped_rows(latent, rope, unrounded=None):
    """MLA's uint8 rows: 512 codes, four scales, then the rope values. `unrounded` marks the scales that are
    not raised to a power of two."""
    groups = latent.unflatten(1, (-1, GROUP))
    exact = _scale_of(groups, 1e-30)
    scales = _next_power_of_two(exact)
    if unrounded is not None:
        scales = exact.where(unrounded[..., None], scales)
    parts = e4m3(groups, scales).flatten(1), scales.flatten(1), rope.bfloat16()
    return torch.cat([each.contiguous().view(torch.uint8) for each in parts if each.shape[1]], 1)


def e8m0_rows(values):
    """DeepSeek-V4's rows, of 448 codes and 64 values in bf16; and their seven scales, then a zero."""
    groups = values[:, :E8M0_CODES].unflatten(1, (-1, E8M0_GROUP))
    scales = _next_power_of_two(_scale_of(groups, 1e-4))
    parts = e4m3(groups, scales).flatten(1), values[:, E8M0_CODES:].bfloat16()
    codes = (scales.flatten(1).frexp().exponent + 126).to(torch.uint8)
    rows = torch.cat([each.contiguous().view(torch.uint8) for each in parts], 1)
    return rows, torch.nn.functional.pad(codes, (0, 1))


def index_rows(keys, round_scales, dtype=E4M3):
    """The indexer's codes, and each key's scale."""
    scales = _scale_of(keys, 1e-4, dtype)
    if round_scales:
        scales = _next_power_of_two(scales)
    return e4m3(keys, scales, dtype), scales[:, 0]
