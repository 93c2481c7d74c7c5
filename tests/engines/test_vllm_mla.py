"""vLLM's MLA and sparse MLA on Turnout, against transformers: layers rank by rank, and the engine.

On a GPU, GLM-5 is vLLM's fused class for CUDA. On the CPU it is the generic one.
"""

import collections
import copy
import itertools
from unittest import mock

import pytest
import torch

import turnout
from engines.batches import steps_to
from engines.calls import assert_rows_close
from engines.generation import assert_generates
from engines.ranks import as_released, each_rank
from ops.attention_cases import Pages, poisoned
from ops.cases import Draw
from turnout._layers.mla import cost

# The tokens that each request has after each step: a short prefill beside a long one; long chunks over a
# little, much and no context; a decode beside short extends; decodes.
STEPS = ((3, 420, 0), (410, 830, 400), (411, 898, 403), (412, 899, 404))
LENGTHS = STEPS[-1]
# Rows of context that are expanded at once, so that 420 take three chunks.
CHUNK = 192
# vLLM's own projections, norms and RoPE round to bf16 around the back end.
TOLERANCE = {"auto": 2e-2, "fp8": 0.12, "fp8_ds_mla": 0.12}
TOP_K = 512

DEEPSEEK = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
GLM_5 = DEEPSEEK | {
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": TOP_K,
    "q_lora_rank": 128,
}


@pytest.fixture
def calls(platform, monkeypatch):
    """Counts the query tokens that Turnout's operations get. These small batches are expanded as if long."""
    monkeypatch.setattr(cost, "expanded_us", lambda *_: 0)
    counts = collections.Counter()

    def counted(name, operation):
        def call(q, *arguments, **options):
            key = "context" if options.get("causal") is False else name
            counts[key] += len(q)
            return operation(q, *arguments, **options)

        return call

    for name in ("attention", "mla", "sparse_mla", "index_top_k"):
        monkeypatch.setattr(turnout, name, counted(name, getattr(turnout, name)))
    return counts


def needs_vllms_indexer(platform):
    from vllm.utils.deep_gemm import is_deep_gemm_supported

    if platform == "cpu" or not is_deep_gemm_supported():
        pytest.skip("vLLM's indexer needs a GPU, DeepGEMM and nvcc")


def give_caches(config, pages, device):
    """Full of NaN, with a gap after each page, as where layers interleave. Returns each layer's builder."""
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    builders = {}
    for name, layer in config.compilation_config.static_forward_context.items():
        if hasattr(layer, "get_kv_cache_config"):
            backend = layer.get_attn_backend()
            spec = backend.customize_spec(layer.get_kv_cache_config(config).spec)
            content = spec.state_content_size_bytes // spec.dtype.itemsize
            # vLLM gathers context on the CPU only from a contiguous cache.
            gap = int(device == "cuda" or hasattr(config.model_config.hf_config, "index_topk"))
            cache = poisoned((pages.count, 1 + gap, spec.block_size, content), spec.dtype, device)
            layer.bind_kv_cache(cache[:, :1])
            builder, options = backend.get_builder_cls(), {}
            if builder.requires_block_table_width:
                options["block_table_width"] = pages.batch["block_table"].shape[1]
            chunk = mock.patch.object(
                MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", return_value=CHUNK
            )
            with chunk:
                builders[name] = builder(spec, [name], config, pages.seen.device, **options)
    return builders


def each_step(config, device):
    """Yields a step's rows of the joined requests and their positions, inside its forward context."""
    from vllm.forward_context import set_forward_context

    block = config.cache_config.block_size
    pages = Pages([(each, each) for each in LENGTHS], block, device)
    builders, table = give_caches(config, pages, device), pages.batch["block_table"]
    offsets = torch.tensor([0, *itertools.accumulate(LENGTHS)], device=device)
    for step in steps_to(STEPS, device):
        requests, positions = step.requests, step.positions
        slots = table[requests, positions // block] * block + positions % block
        common = step.metadata(table, slots)
        batches = {name: builder.build(0, common) for name, builder in builders.items()}
        with set_forward_context(batches, config, slot_mapping=dict.fromkeys(batches, slots)):
            yield offsets[requests] + positions, positions


def each_attention(folder, device, size, **options):
    """Yields (the first attention module, its `MLAAttention`, the config) for each rank."""
    from vllm.model_executor.layers.attention import MLAAttention

    options = {"max_model_len": 1024, "max_num_batched_tokens": 2048, "max_num_seqs": 4} | options
    for model, config in each_rank(folder, device, size, **options):
        module = model.model.layers[0].self_attn
        (layer,) = (each for each in module.modules() if isinstance(each, MLAAttention))
        if options.get("kv_cache_dtype") == "fp8":
            layer._k_scale.fill_(0.02)
            layer._k_scale_float = 0.02
        yield module, layer, config


@torch.no_grad()
def stock_attention(model, x):
    """transformers' first attention module in float64, over each request whole."""
    model, outputs = copy.deepcopy(model).double().model, []
    model.layers[0].input_layernorm = torch.nn.Identity()
    model.layers[0].self_attn.register_forward_hook(lambda module, _, result: outputs.append(result[0][0]))
    for rows in x.double().cpu().split(LENGTHS):
        model(inputs_embeds=rows[None], use_cache=False)
    return torch.cat(outputs)


def inputs(model, device):
    return Draw(device).normal(sum(LENGTHS), model.config.hidden_size).bfloat16()


def run_deepseek(folder, stock, device, **options):
    x = inputs(stock, device)
    total = torch.zeros_like(x, dtype=torch.float64)
    for module, layer, config in each_attention(folder, device, 2, **options):
        layer.impl.forward_mqa = absorbed = mock.Mock(wraps=layer.impl.forward_mqa)
        for rows, positions in each_step(config, device):
            total[rows] += module(positions, x[rows], None)
        assert isinstance(absorbed.call_args.args[0], tuple), "vLLM joined the query's parts"
    assert_rows_close(total, stock_attention(stock, x), TOLERANCE[options.get("kv_cache_dtype", "auto")])


@pytest.mark.parametrize(
    ("block", "cache_dtype", "prefill"),
    [(1, "auto", "CUSTOM"), (64, "auto", None), (16, "fp8", None), (64, "fp8_ds_mla", "CUSTOM")],
)
def test_deepseek_v3(platform, calls, saved, tmp_path, block, cache_dtype, prefill):
    folder, stock = saved("deepseek_v3", attentive=True, **DEEPSEEK)
    options = {"block_size": block, "kv_cache_dtype": cache_dtype}
    options["attention_config"] = {"mla_prefill_backend": prefill} if prefill else {}
    run_deepseek(as_released(folder, tmp_path), stock, platform, **options)

    long = 0 if platform == "cpu" and cache_dtype != "auto" else 420 + 407 + 410 + 400
    assert calls["mla"] == 2 * (sum(LENGTHS) - long)
    if prefill or platform == "cpu":
        assert calls["attention"] == 2 * long
        assert calls["context"] >= 2 * (407 + 3 * 410) * bool(long)


def test_a_latent_that_vllm_cannot_gather_stays_absorbed(platform, calls, saved, tmp_path):
    folder, stock = saved("deepseek_v3", attentive=True, kv_lora_rank=128)
    run_deepseek(as_released(folder, tmp_path), stock, platform, block_size=16)
    assert calls == {"mla": 2 * sum(LENGTHS)}


def test_a_batch_is_split_by_cost(platform, saved, tmp_path):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    folder, _ = saved("deepseek_v3", attentive=True, **DEEPSEEK)
    # Each request's new tokens and keys, and how many requests are absorbed.
    cases = {
        ((1, 5000), (4, 5000)): 2,
        ((600, 600),): 1,
        ((8192, 8192),): 0,
        ((1024, 1024),) * 8: 0,
        ((1, 900), (300, 60000), (7000, 30000)): 2,
        ((1, 900), (2000, 60000), (6000, 30000)): 1,
    }
    for _, layer, config in each_attention(as_released(folder, tmp_path), platform, 1, block_size=64):
        spec = layer.get_kv_cache_config(config).spec
        builder = layer.get_attn_backend().get_builder_cls()(spec, [layer.layer_name], config, platform)
        builder.chunked_prefill_workspace_size = 65536
        for requests, absorbed in cases.items():
            queries, keys = torch.tensor(requests, dtype=torch.int32).T.contiguous()
            starts = torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int()
            common = CommonAttentionMetadata(
                query_start_loc=starts.to(platform),
                query_start_loc_cpu=starts,
                seq_lens=keys.to(platform),
                seq_lens_cpu_upper_bound=keys,
                num_reqs=len(requests),
                num_actual_tokens=int(starts[-1]),
                max_query_len=int(queries.max()),
                max_seq_len=int(keys.max()),
                block_table_tensor=torch.zeros(len(requests), 1024, dtype=torch.int32, device=platform),
                slot_mapping=None,
            )
            assert builder.build(0, common).num_decodes == absorbed, requests


def test_a_bad_cache_scale_is_refused(platform, saved, tmp_path):
    folder, _ = saved("deepseek_v3", attentive=True, **DEEPSEEK)
    for _, layer, config in each_attention(as_released(folder, tmp_path), platform, 1, kv_cache_dtype="fp8"):
        layer._k_scale.zero_()
        with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.attn\.k_scale is 0"):
            next(each_step(config, platform))


@pytest.mark.parametrize(
    ("ranks", "block", "cache_dtype", "indexer"),
    [
        (8, 1, "auto", "turnout"),
        (1, 32, "fp8", "turnout"),
        (1, 32, "fp8_ds_mla", "turnout"),
        (1, 64, "auto", "vllm"),
    ],
)
def test_glm_5(platform, calls, saved, tmp_path, ranks, block, cache_dtype, indexer):
    if indexer == "vllm":
        from vllm.v1.worker.workspace import init_workspace_manager

        needs_vllms_indexer(platform)
        init_workspace_manager(torch.device("cuda", 0))
    folder, stock = saved(
        "glm_moe_dsa", attentive=True, num_hidden_layers=1, first_k_dense_replace=0, **GLM_5
    )
    x = inputs(stock, platform)
    total = torch.zeros_like(x, dtype=torch.float64)
    chosen = torch.empty(ranks, len(x), TOP_K, dtype=torch.int64, device=platform)
    options = {"block_size": block, "kv_cache_dtype": cache_dtype}
    attentions = each_attention(as_released(folder, tmp_path), platform, ranks, **options)
    for rank, (module, layer, config) in enumerate(attentions):
        assert (module is layer) == (platform == "cuda")
        for rows, positions in each_step(config, platform):
            total[rows] += module(positions, x[rows], *([] if module is layer else [None]))
            # An early token sees every key, whatever the indexer did.
            every = torch.arange(TOP_K, device=platform).minimum(positions[:, None])
            chosen[rank, rows] = every.where(
                positions[:, None] < TOP_K, layer.impl.topk_indices_buffer[: len(rows)]
            )
    assert (chosen == chosen[0]).all()
    expanded = 0 if platform == "cpu" and cache_dtype != "auto" else 420
    assert calls["sparse_mla"] == ranks * (len(x) - expanded)
    assert calls["index_top_k"] == (ranks * len(x) if indexer == "turnout" else 0)

    # vLLM's indexer works in FP8, and so may choose otherwise among near ties.
    kind, choices = type(stock.model.layers[0].self_attn.indexer), iter(chosen[0].cpu().split(LENGTHS))
    choose, agreements = kind.forward, []

    def choose_as_vllm(*arguments, **options):
        theirs, ours = choose(*arguments, **options)[0], next(choices)
        agreements.extend(
            torch.isin(*pair).double().mean() for pair in zip(ours[TOP_K:], theirs[TOP_K:], strict=True)
        )
        return ours[None]

    with mock.patch.object(kind, "forward", choose_as_vllm):
        assert_rows_close(total, stock_attention(stock, x), TOLERANCE[cache_dtype])
    assert min(agreements) > 0.96


@pytest.mark.parametrize(
    ("family", "block", "indexer"),
    [("deepseek_v3", 16, None), ("glm_moe_dsa", 16, "turnout"), ("glm_moe_dsa", 64, "vllm")],
)
def test_the_engine_generates_as_transformers_does(
    platform, calls, saved, tmp_path, monkeypatch, family, block, indexer
):
    if indexer == "vllm":
        needs_vllms_indexer(platform)
    # GLM's second layer has no indexer, and reads what the first chose.
    sizes = GLM_5 | {"index_topk_pattern": "FS"} if indexer else DEEPSEEK
    folder, stock = saved(family, attentive=True, **sizes)
    options = {
        "block_size": block,
        "max_model_len": 1024,
        # The longest prompt comes in chunks, beside other requests' decodes.
        "max_num_batched_tokens": 480,
    }
    released = as_released(folder, tmp_path)
    assert_generates(platform, released, stock, monkeypatch, (3, 900, 33), lambda _: calls.clear(), **options)
    assert 0 < calls["sparse_mla" if indexer else "mla"] < 2 * 900
    assert bool(calls["index_top_k"]) == (indexer == "turnout")


def test_keys_are_joined_in_the_models_dtype(vllm):
    """vLLM gathers an `fp8_ds_mla` cache's context in bf16, and converts only its latent."""
    from turnout.integrations.vllm.mla import MlaImpl

    nope, rope = Draw("cpu").normal(3, 2, 8).half(), Draw("cpu", 1).normal(3, 1, 4).bfloat16()
    assert torch.equal(MlaImpl.join_keys(nope, rope), torch.cat((nope, rope.half().expand(3, 2, 4)), 2))
