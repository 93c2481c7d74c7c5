"""vLLM's attention modules on Turnout's back ends, rank by rank, against transformers' in float64."""

import contextlib
import copy
import itertools
import math
from unittest import mock

import pytest
import torch

import turnout
from engines.calls import assert_rows_close
from engines.ranks import each_rank, forward
from ops.attention_cases import Pages, poisoned
from ops.cases import Draw

LENGTHS = (70, 45)
# The tokens that each request has after each step: a prefill, a second chunk beside a decode, two decodes.
STEPS = ((30, 43), (69, 44), (70, 45))
# vLLM's own projections, norms and RoPE round to bf16 around the back end.
TOLERANCE = 2e-2


def give_caches(config, pages, device):
    """As vLLM's model runner does, but full of NaN. Returns a builder of batches for each layer."""
    builders = {}
    for name, layer in config.compilation_config.static_forward_context.items():
        if hasattr(layer, "get_kv_cache_config"):
            backend = layer.get_attn_backend()
            assert backend.__module__.startswith("turnout.")
            spec = backend.customize_spec(layer.get_kv_cache_config(config).spec)
            content = spec.state_content_size_bytes // spec.dtype.itemsize
            cache = poisoned((pages, spec.block_size, spec.num_heads, content), spec.dtype, device)
            layer.bind_kv_cache(cache.transpose(1, 2))
            builders[name] = backend.get_builder_cls()(spec, [name], config, device)
    return builders


def each_step(config, device):
    """Yields a step's rows of the joined requests, their positions, its batches and its table."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    block = config.cache_config.block_size
    pages = Pages([(each, each) for each in LENGTHS], block, device)
    builders, table = give_caches(config, pages.count, device), pages.batch["block_table"]
    for before, after in itertools.pairwise(((0, 0), *STEPS)):
        ranges = [torch.arange(*each, device=device) for each in zip(before, after, strict=True)]
        starts = torch.tensor([0, len(ranges[0]), len(ranges[0]) + len(ranges[1])], dtype=torch.int32)
        slots = [row[each // block] * block + each % block for row, each in zip(table, ranges, strict=True)]
        common = CommonAttentionMetadata(
            query_start_loc=starts.to(device),
            query_start_loc_cpu=starts,
            seq_lens=torch.tensor(after, dtype=torch.int32, device=device),
            num_reqs=2,
            num_actual_tokens=int(starts[-1]),
            max_query_len=int(starts.diff().max()),
            max_seq_len=max(after),
            block_table_tensor=table,
            slot_mapping=torch.cat(slots),
        )
        batches = {name: builder.build(0, common) for name, builder in builders.items()}
        yield torch.cat((ranges[0], ranges[1] + LENGTHS[0])), torch.cat(ranges), batches, table


@torch.no_grad()
def stock_attention(model, x, window=math.inf):
    """transformers' first attention module in float64, over each request whole."""
    model, outputs = copy.deepcopy(model).double(), []
    for rows in x.double().cpu().split(LENGTHS):
        positions = torch.arange(len(rows))
        behind = positions[:, None] - positions
        mask = torch.zeros_like(behind).double().masked_fill((behind < 0) | (behind >= window), -math.inf)
        angles = model.model.rotary_emb(rows, positions[None])
        module = model.model.layers[0].self_attn
        outputs.append(module(rows[None], position_embeddings=angles, attention_mask=mask[None, None])[0][0])
    return torch.cat(outputs)


def inputs(model, device):
    return Draw(device).normal(sum(LENGTHS), model.config.hidden_size).bfloat16()


@pytest.mark.parametrize("is_shared", [False, True], ids=["split", "packed"])
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_gpt_oss_with_its_window_and_sinks(platform, saved, monkeypatch, cache_dtype, is_shared):
    from turnout.integrations.vllm import backends

    monkeypatch.setattr(backends, "_cache_is_shared", lambda needs: is_shared)
    sizes = {"num_attention_heads": 16, "head_dim": 64, "sliding_window": 20}
    folder, stock = saved("gpt_oss", attentive=True, **sizes)
    x = inputs(stock, platform)
    total = torch.zeros_like(x, dtype=torch.float64)
    for model, config in each_rank(folder, platform, 2, block_size=16, kv_cache_dtype=cache_dtype):
        module = model.model.layers[0].attn
        if cache_dtype == "fp8":
            module.attn._k_scale.fill_(0.02)
            module.attn._v_scale.fill_(0.05)
        for rows, positions, batches, _ in each_step(config, platform):
            total[rows] += forward(module, config, x[rows], positions, batches=batches)
        assert module.attn.kv_cache.shape[3] == (128 if is_shared else 64)
    assert_rows_close(total, stock_attention(stock, x, 20), TOLERANCE if cache_dtype == "auto" else 0.12)


@pytest.mark.parametrize(("heads", "head_size"), [(8, 64), (4, 128)])
def test_decode_on_the_split_cache(platform, saved, heads, head_size):
    """With the KV heads of gpt-oss and of Qwen3."""
    sizes = {"num_attention_heads": 16, "num_key_value_heads": heads, "head_dim": head_size}
    folder, stock = saved("qwen3_moe", attentive=True, **sizes)
    x, attend = inputs(stock, platform), mock.Mock(wraps=turnout.attention)
    total = torch.zeros_like(x)
    for model, config in each_rank(folder, platform, block_size=16):
        with mock.patch.object(turnout, "attention", attend):
            for rows, positions, batches, _ in each_step(config, platform):
                module = model.model.layers[0].self_attn
                total[rows] = forward(module, config, positions, x[rows], batches=batches)
    assert_rows_close(total, stock_attention(stock, x), TOLERANCE)
    if platform == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        # So small a batch takes "short", but a larger one must find its KV heads side by side.
        arguments, options = attend.call_args
        del options["out"]
        assert turnout.explain_attention(*arguments, **options | {"kernel": "decode"}).kernel == "decode"


@pytest.mark.parametrize(("kind", "value"), [("k_scale", 0.0), ("v_scale", math.inf)])
def test_a_bad_cache_scale_is_refused_if_the_cache_has_scales(platform, saved, kind, value):
    folder, _ = saved("gpt_oss", attentive=True, num_attention_heads=16, head_dim=64, sliding_window=20)
    for cache_dtype in ("auto", "fp8"):
        for model, config in each_rank(folder, platform, block_size=16, kv_cache_dtype=cache_dtype):
            getattr(model.model.layers[1].attn.attn, f"_{kind}").fill_(value)
            refusal = pytest.raises(ValueError, match=rf"layers\.1\.attn\.attn\.{kind} is {value}")
            with refusal if cache_dtype == "fp8" else contextlib.nullcontext():
                give_caches(config, 4, platform)
