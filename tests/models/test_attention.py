"""Attention blocks against transformers' eager ones in float64, through prefill and then decode."""

import copy
import functools
import itertools
import types

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.masking_utils import create_masks_for_generate

import oracle
import turnout
from models.support import DEVICES, LAYER, as_indices, assert_close, block_of, edited, make_model

# Of a whole block, which rounds to bf16 about eight times on the way. Stock bf16 is no closer.
TOLERANCE = 2e-2
# e4m3 keeps three bits of each cached value.
FP8_TOLERANCE = 8e-2
LENGTHS = (45, 23)
# Each request's new tokens in each call: a prefill in two chunks, then decode beside prefill, then decode.
STEPS = ((30, 0), (11, 20), (1, 1), (2, 1), (1, 1))
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 40.0,
    "original_max_position_embeddings": 64,
    "mscale": 0.7,
    "mscale_all_dim": 1.0,
}
REAL_HEADS = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
SPARSE = {"index_topk": 16, "index_n_heads": 32, "index_head_dim": 128}
STRETCHED = {"rope_parameters": YARN, "max_position_embeddings": 64 * 40}
MODELS = {
    "deepseek-v2-lite": ("deepseek_v2", {**REAL_HEADS, **STRETCHED, "q_lora_rank": None}),
    "deepseek-v3": ("deepseek_v3", {**REAL_HEADS, **STRETCHED}),
    "biases-and-halves": ("deepseek_v3", {"attention_bias": True, "rope_interleave": False}),
    "deepseek-v32": ("deepseek_v32", {**REAL_HEADS, **SPARSE, **STRETCHED, "attention_bias": True}),
    "glm-5": ("glm_moe_dsa", {**REAL_HEADS, **SPARSE, "qk_nope_head_dim": 192, "v_head_dim": 256}),
    "glm-4.7-flash": (
        "glm4_moe_lite",
        {**REAL_HEADS, "qk_nope_head_dim": 192, "v_head_dim": 256}
        | dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 20),
    ),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(name):
        family, options = MODELS[name]
        model, folder = (
            make_model(family, attentive=True, **copy.deepcopy(options)),
            tmp_path_factory.mktemp(name),
        )
        model.save_pretrained(folder)
        return folder, model

    return save


def hidden_states(hidden=128, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(length, hidden, generator=generator).to(dtype) for length in LENGTHS]


def poisoned_cache(layer, page_size, format="native"):
    """A cache of NaN, and a table of shuffled pages."""
    columns = -(-max(LENGTHS) // page_size)
    cache = layer.new_cache(2 * columns + 3, page_size, format)
    for part in (cache.rows, cache.index_keys, cache.index_scales):
        if part is not None:
            part.view(torch.uint8).fill_(0xFF)
    pages = torch.randperm(2 * columns + 3, generator=torch.Generator().manual_seed(2))
    return cache, pages[: 2 * columns].view(2, columns).int().to(layer.device)


def calls(xs, device):
    """For each step: x, query_starts and kv_lens."""
    done = [0, 0]
    for counts in STEPS:
        x = torch.cat(
            [each[start : start + count] for each, start, count in zip(xs, done, counts, strict=True)]
        )
        done = [start + count for start, count in zip(done, counts, strict=True)]
        starts, lengths = torch.tensor([0, *itertools.accumulate(counts)]), torch.tensor(done)
        yield x.to(device), starts.int().to(device), lengths.int().to(device)


def by_request(results):
    parts = [each.cpu().split(counts) for each, counts in zip(results, STEPS, strict=True)]
    return [torch.cat(request) for request in zip(*parts, strict=True)]


def run(layer, xs, page_size=16, format="native", form=None):
    """Each request's outputs, and the positions that each of its tokens chose, or None."""
    cache, table = poisoned_cache(layer, page_size, format)
    outputs, chosen = [], []
    for x, starts, lengths in calls(xs, layer.device):
        indices = layer.top_k and torch.full((len(x), layer.top_k), 2**30, dtype=torch.int32, device=x.device)
        outputs.append(layer(x, cache, table, starts, lengths, indices=indices, form=form))
        chosen.append(indices)
    if layer.top_k is None:
        return by_request(outputs), [None] * len(xs)
    slots = (table.cpu()[..., None] * page_size + torch.arange(page_size)).flatten(1)
    positions = []
    for indices, own in zip(by_request(chosen), slots, strict=True):
        found = indices[..., None] == own
        assert torch.equal(found.any(-1), indices >= 0)
        positions.append(found.any(1)[:, : len(indices)])
    return by_request(outputs), positions


@torch.no_grad()
def stock(model, x, chosen=None, agreement=0.97, window=None, layer=LAYER):
    """One request at once. Near ties fall either way, so the choice is checked first and then imposed."""
    block = copy.deepcopy(model.model.layers[layer].self_attn).double()
    block.config._attn_implementation = "eager"
    x, length = x.double()[None], len(x)
    embeddings = model.model.rotary_emb(x, torch.arange(length)[None])
    causal = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    mask = torch.zeros(1, 1, length, length, dtype=torch.float64).masked_fill(~causal, -torch.inf)
    if hasattr(block, "indexer"):
        (mask,) = create_masks_for_generate(block.config, x, None, None).values()
    if chosen is None:
        return block(x, position_embeddings=embeddings, attention_mask=mask)[0][0]

    def impose(module, arguments, indices):
        own = torch.zeros_like(causal).scatter(1, indices[0].long().clamp(min=0), True) & causal
        assert torch.equal(chosen.sum(1), own.sum(1))
        choosing = causal.sum(1) > indices.shape[-1]
        assert (chosen & own)[choosing].sum() / own[choosing].sum() >= agreement
        return as_indices(chosen, indices.shape[-1])[None]

    with block.indexer.register_forward_hook(impose):
        return block(x, position_embeddings=embeddings, attention_mask=mask)[0][0]


def assert_near(actual, expected, tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    assert oracle.row_errors(actual, expected).max() <= tolerance


def assert_matches_stock(layer, model, tolerance=TOLERANCE, agreement=0.97, **options):
    xs = hidden_states(dtype=layer.dtype)
    for x, out, chosen in zip(xs, *run(layer, xs, **options), strict=True):
        assert out.dtype == layer.dtype
        assert_near(out, stock(model, x, chosen, agreement), tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "page_size"), list(zip(MODELS, (64, 16, 3, 64, 1, 16), strict=True)))
def test_latent_attention_matches_stock(checkpoint, name, page_size, device):
    folder, model = checkpoint(name)
    assert_matches_stock(turnout.load_attention(folder, LAYER, device=device), model, page_size=page_size)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["fp8", "fp8_groups"])
@pytest.mark.parametrize("name", ["deepseek-v3", "glm-5"])
def test_fp8_caches(checkpoint, name, format, device):
    folder, model = checkpoint(name)
    layer = turnout.load_attention(folder, LAYER, device=device)
    assert layer.new_cache(1, 1, format).rows.nbytes == {"fp8": 576, "fp8_groups": 656}[format]
    assert_matches_stock(layer, model, FP8_TOLERANCE, agreement=0.9, format=format)


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_and_moving(checkpoint, device):
    folder, model = checkpoint("deepseek-v32")
    assert turnout.load_attention(folder, LAYER, dtype="float16").dtype == torch.float16
    assert_matches_stock(turnout.load_attention(folder, LAYER).to(device).half(), model, TOLERANCE / 6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", [0, 1], ids=["window", "full"])
def test_gpt_oss_attention_matches_stock(saved, layer, device):
    options = {"head_dim": 64, "num_attention_heads": 16, "sliding_window": 9}
    folder, original = saved("gpt_oss", attentive=True, **options)
    model, x = turnout.from_pretrained(folder, device=device), hidden_states()[0].to(device)
    block, inputs, outputs = model.model.layers[layer].self_attn, [], []

    def record(module, arguments, keywords, result):
        inputs.append(keywords["hidden_states"][0].cpu())
        outputs.append(result[0][0].cpu())

    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad(), block.register_forward_hook(record, with_kwargs=True):
        for chunk in x.split([counts[0] for counts in STEPS]):
            model(inputs_embeds=chunk[None], past_key_values=cache)
    expected = stock(original, torch.cat(inputs), window=None if layer else 9, layer=layer)
    assert_near(torch.cat(outputs), expected)


def fp8_twins(checkpoint, name, folder):
    """Every linear of the attention in FP8 blocks, and a model that holds those values."""
    source, model = checkpoint(name)
    model, settings = copy.deepcopy(model).double(), transformers.FineGrainedFP8Config()
    quantizer = types.SimpleNamespace(quantization_config=settings)

    def pack(tensors):
        for key in [key for key in tensors if "self_attn" in key and "weights_proj" not in key]:
            if tensors[key].dim() == 2:
                # transformers' quantiser takes whole blocks only, but kv_a_proj ends in a partial one.
                rows = len(tensors[key])
                whole = torch.nn.functional.pad(tensors[key], (0, 0, 0, -rows % 128))
                packed = Fp8Quantize(quantizer).convert({key: whole})
                values = Fp8Dequantize(quantizer)._dequantize_one(packed[key], packed[f"{key}_scale_inv"])
                tensors.update(packed | {key: packed[key][:rows].clone()})
                model.get_parameter(key).data = values[:rows].double()

    return edited(source, folder, {"quantization_config": settings.to_dict()}, pack), model


@pytest.mark.parametrize(("name", "size"), [("glm-5", 3), ("deepseek-v32", 2)])
def test_ranks_of_an_fp8_checkpoint_sum_to_the_layer(checkpoint, tmp_path, name, size):
    """GLM-5's 448 rows a head cut FP8 blocks, and DeepSeek's output bias here must count once."""
    folder, model = fp8_twins(checkpoint, name, tmp_path)
    ranks = [turnout.load_attention(folder, LAYER, tp=(rank, size)) for rank in range(size)]
    assert [rank.heads for rank in ranks] == {3: [2, 1, 1], 2: [2, 2]}[size]
    xs = hidden_states()
    results = [run(rank, xs) for rank in ranks]
    for request, x in enumerate(xs):
        chosen = results[0][1][request]
        assert all(torch.equal(each[request], chosen) for _, each in results)
        assert_near(sum(outputs[request].double() for outputs, _ in results), stock(model, x, chosen))


def test_a_layer_without_an_indexer_takes_the_choice_of_an_earlier_one(saved):
    folder, model = saved("glm_moe_dsa", attentive=True, index_topk=8, index_topk_pattern="FS")
    first, second = (turnout.load_attention(folder, layer) for layer in range(2))
    x = hidden_states()[0]
    batch = torch.arange(len(x))[None].int(), torch.tensor([0, len(x)]).int(), torch.tensor([len(x)]).int()
    indices = torch.empty(len(x), 8, dtype=torch.int32)
    first(x, first.new_cache(len(x), 1), *batch, indices=indices)
    cache = second.new_cache(len(x), 1)
    assert cache.index_keys is None
    with pytest.raises(ValueError, match="indices is None; expected those that an earlier layer filled"):
        second(x, cache, *batch)

    block = copy.deepcopy(model.model.layers[1].self_attn).double()
    block.config._attn_implementation = "eager"
    embeddings = model.model.rotary_emb(x.double(), torch.arange(len(x))[None])
    mask = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1).double()
    expected = block(x.double()[None], embeddings, mask, prev_topk_indices=indices.clamp(min=0)[None])[0]
    assert_near(second(x, cache, *batch, indices=indices), expected[0].detach())


def test_a_short_table_gives_what_choosing_every_key_gives(saved):
    folder, model = saved("deepseek_v32", attentive=True)
    layer, x = turnout.load_attention(folder, LAYER), hidden_states()[0]
    batch = torch.tensor([[0]]).int(), torch.tensor([0, len(x)]).int(), torch.tensor([len(x)]).int()
    for indices in (None, torch.empty(len(x), layer.top_k, dtype=torch.int32)):
        assert_near(layer(x, layer.new_cache(1, 64), *batch, indices=indices), stock(model, x))


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
def test_padding_rows_write_nothing(checkpoint, form):
    folder, model = checkpoint("deepseek-v3")
    layer, x = turnout.load_attention(folder, LAYER), hidden_states()[1]
    cache, table = poisoned_cache(layer, 16)
    layer = functools.partial(layer, form=form)
    padded = torch.cat((torch.full_like(x[:2], torch.nan), x, torch.full_like(x[:3], torch.nan)))
    out = layer(padded, cache, table, torch.tensor([2, 2, 2 + len(x)]).int(), torch.tensor([0, len(x)]).int())
    assert_near(out[2:-3], stock(model, x))
    assert not out[:2].any()
    assert not out[-3:].any()
    assert cache.rows.isfinite().all(-1).sum() == len(x)
    assert layer(x[:0], cache, table[:0], torch.zeros(1).int(), torch.zeros(0).int()).shape == (0, 128)


def test_tokens_past_the_table_overwrite_nothing(checkpoint):
    layer, x = turnout.load_attention(checkpoint("deepseek-v3")[0], LAYER), hidden_states()[0]

    def cached(tokens):
        cache, table = poisoned_cache(layer, 4)
        layer(x[:tokens], cache, table[:1, :2], torch.tensor([0, tokens]).int(), torch.tensor([tokens]).int())
        return cache.rows[table[0, :2]].flatten(0, 1)

    assert_near(cached(11), cached(8).double())


def test_compiles_to_one_graph(checkpoint):
    layer, x = turnout.load_attention(checkpoint("glm-5")[0], LAYER), hidden_states()[0]
    (cache, table), (eager_cache, _) = (poisoned_cache(layer, 16) for _ in range(2))
    batch = table[:1], torch.tensor([0, len(x)]).int(), torch.tensor([len(x)]).int()
    out = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, cache, *batch)
    assert_near(out, layer(x, eager_cache, *batch).double(), 1e-2)
    assert cache.rows.isfinite().all(-1).sum() == cache.index_keys.isfinite().all(-1).sum() == len(x)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "format"), [("deepseek-v3", "native"), ("glm-5", "fp8_groups")])
def test_a_graph_follows_new_lengths(checkpoint, name, format):
    layer = turnout.load_attention(checkpoint(name)[0], LAYER, device="cuda")
    xs = torch.stack([x[: min(LENGTHS)] for x in hidden_states()], 1).cuda()
    (cache, table), (eager_cache, _) = (poisoned_cache(layer, 4, format) for _ in range(2))
    x, starts, lengths = xs[0].clone(), torch.arange(3).int().cuda(), torch.ones(2).int().cuda()
    layer(x, cache, table, starts, lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, cache, table, starts, lengths)
    for step in xs:
        x.copy_(step)
        graph.replay()
        assert_near(out.cpu(), layer(step, eager_cache, table, starts, lengths).cpu().double(), 5e-3)
        lengths += 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_glm_5_rank_at_tp8_from_attention_to_moe(tmp_path, device):
    """Rank 0 of 8 has 8 of the 64 heads. The others hold zeros, so its output is the whole layer's."""
    sizes = {"hidden_size": 6144, "q_lora_rank": 64, "moe_intermediate_size": 32, "intermediate_size": 32}
    heads = {**MODELS["glm-5"][1], "num_attention_heads": 8, "num_key_value_heads": 8}
    experts = {"n_routed_experts": 4, "first_k_dense_replace": 0, "num_hidden_layers": 1, "vocab_size": 2}
    model = make_model("glm_moe_dsa", attentive=True, **heads | sizes | experts)
    model.save_pretrained(tmp_path / "rank")

    def add_heads(tensors):
        for module, dim in (("q_b_proj", 0), ("kv_b_proj", 0), ("o_proj", 1)):
            key = f"model.layers.0.self_attn.{module}.weight"
            tensors[key] = torch.cat((tensors[key], *[torch.zeros_like(tensors[key])] * 7), dim)

    all_heads = {"num_attention_heads": 64, "num_key_value_heads": 64}
    folder = edited(tmp_path / "rank", tmp_path / "whole", all_heads, add_heads)
    attention = turnout.load_attention(folder, 0, device=device, tp=(0, 8))
    moe = turnout.load_layer(folder, 0, device=device, tp=(0, 8))
    assert (attention.heads, attention.top_k) == (8, 16)

    xs = hidden_states(6144)
    for x, out, chosen in zip(xs, *run(attention, xs, page_size=1), strict=True):
        assert_near(out, stock(model, x, chosen, layer=0))
        expected = copy.deepcopy(block_of(model, 0)).double()(out.double()[None])[0].detach()
        assert_close(moe(out.to(device)).cpu(), expected, narrowest=32)


def test_bad_calls_are_refused_before_anything_is_written(checkpoint):
    layer, x = turnout.load_attention(checkpoint("glm-5")[0], LAYER), hidden_states()[0][:4]
    cache, table = poisoned_cache(layer, 16)
    good = {
        "x": x,
        "cache": cache,
        "block_table": table,
        "query_starts": torch.tensor([0, 2, 4]).int(),
        "kv_lens": torch.tensor([2, 2]).int(),
    }
    for change, error, words in [
        ({"x": x[None]}, ValueError, r"x has shape \[1, 4, 128\]; expected \[tokens, 128\]"),
        ({"x": x.float()}, TypeError, "x is torch.float32; expected torch.bfloat16"),
        ({"cache": cache.rows}, TypeError, "cache is of type Tensor; expected an MlaCache"),
        ({"cache": turnout.MlaCache(cache.rows)}, TypeError, r"cache\.index_keys is of type NoneType"),
        ({"block_table": table.long()}, TypeError, "block_table is torch.int64; expected torch.int32"),
        ({"kv_lens": torch.tensor([4]).int()}, ValueError, r"kv_lens has shape \[1\]; expected \[2\]"),
        ({"form": "wide"}, ValueError, "form is 'wide'; expected None or one of 'absorbed', 'expanded'"),
        (
            {"form": "expanded"},
            ValueError,
            "expected None or 'absorbed', since this layer's attention is sparse",
        ),
        ({"indices": torch.zeros(4, 8).int()}, ValueError, r"indices has shape \[4, 8\]; expected \[4, 16\]"),
    ]:
        with pytest.raises(error, match=words):
            layer(**good | change)
    assert cache.rows.isnan().all()
    with pytest.raises(ValueError, match="format is 'int8'; expected one of"):
        layer.new_cache(1, 1, "int8")


@pytest.mark.parametrize(
    ("config", "tensor", "options", "words"),
    [
        ({}, None, {"layer": 2}, "layer is 2; expected 0 to 1"),
        ({}, None, {"tp": (0, 4)}, "at most one rank for each of the 2 heads"),
        ({"model_type": "glm4_moe"}, None, {}, "model_type is 'glm4_moe'; expected a family with latent"),
        ({"rope_scaling": {"type": "dynamic"}}, None, {}, "rope_scaling.type is 'dynamic'"),
        ({"v_head_dim": 64}, None, {}, r"kv_b_proj.weight has shape \[128, 32\]; expected \[192, 32\]"),
        ({}, "sinks", {}, "self_attn.sinks, which Turnout does not apply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_applied_is_refused(saved, tmp_path, config, tensor, options, words):
    extra = {f"model.layers.{LAYER}.self_attn.{tensor}": torch.zeros(2)} if tensor else {}
    folder = edited(saved("deepseek_v3")[0], tmp_path, config, lambda tensors: tensors.update(extra))
    with pytest.raises(ValueError, match=words):
        turnout.load_attention(folder, **{"layer": LAYER} | options)
