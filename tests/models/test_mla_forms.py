"""MLA's expanded form against transformers' eager module in float64, and the choice between the forms."""

import functools

import pytest
import torch

import turnout
from models.support import DEVICES, LAYER, make_model
from models.test_attention import (
    FP8_TOLERANCE,
    REAL_HEADS,
    TOLERANCE,
    assert_matches_stock,
    assert_near,
    checkpoint,  # noqa: F401
    hidden_states,
    poisoned_cache,
    run,
    stock,
)
from turnout._layers.mla import cost, forms

V2_LITE = cost.MlaSizes(heads=16, latent=512, nope=128, rope=64, value=128)


@pytest.fixture
def load(checkpoint):  # noqa: F811
    def layer_and_model(name="deepseek-v3", **options):
        folder, model = checkpoint(name)
        return turnout.load_attention(folder, LAYER, **options), model

    return layer_and_model


@pytest.fixture
def chunks(monkeypatch):
    """The number of keys in each chunk that has been expanded."""
    seen = []

    def attention(q, k_cache, *arguments, **options):
        seen.append(k_cache.shape[0] * k_cache.shape[1])
        return turnout.attention(q, k_cache, *arguments, **options)

    monkeypatch.setattr(forms, "attention", attention)
    return seen


def limit_chunks(monkeypatch, keys):
    monkeypatch.setattr(cost.MlaSizes, "chunk_keys", keys)


def one_request(table, tokens, keys):
    ints = functools.partial(torch.tensor, dtype=torch.int32, device=table.device)
    return table[:1], ints([0, tokens]), ints([keys])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk_keys", [1000, 40, 14])
@pytest.mark.parametrize(
    ("name", "page_size"), [("deepseek-v2-lite", 64), ("deepseek-v3", 16), ("biases-and-halves", 1)]
)
def test_expanded_matches_stock(load, chunks, monkeypatch, name, page_size, chunk_keys, device):
    limit_chunks(monkeypatch, chunk_keys)
    assert_matches_stock(*load(name, device=device), page_size=page_size, form="expanded")
    assert 0 < max(chunks) <= chunk_keys


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", ["fp8", "fp8_groups"])
def test_both_forms_read_an_fp8_cache_alike(load, monkeypatch, format, dtype, device):
    limit_chunks(monkeypatch, 40)
    layer, model = load(device=device, dtype=dtype)
    layer.cache_scale.fill_(0.037)
    assert_matches_stock(layer, model, FP8_TOLERANCE, format=format, form="expanded")
    xs = hidden_states(dtype=layer.dtype)
    absorbed, expanded = (torch.cat(run(layer, xs, format=format, form=form)[0]) for form in forms.FORMS)
    assert_near(expanded, absorbed.double(), TOLERANCE if dtype == "bfloat16" else TOLERANCE / 6)


def test_expanded_ranks_sum_to_the_layer(load):
    xs, model = hidden_states(), load()[1]
    results = [run(load(tp=(rank, 3))[0], xs, form="expanded")[0] for rank in range(3)]
    for request, x in enumerate(xs):
        assert_near(sum(outputs[request].double() for outputs in results), stock(model, x))


@pytest.mark.parametrize("device", DEVICES)
def test_both_forms_skip_the_same_keys(load, monkeypatch, device):
    """Pages outside the cache, and positions past the table's end."""
    limit_chunks(monkeypatch, 8)
    layer, x = load(device=device)[0], hidden_states()[0].to(device)
    cache, table = poisoned_cache(layer, 4)
    table[0, [0, 3, 4]] = torch.tensor([-1, len(cache.rows), 2**31 - 1]).to(table)
    batch = one_request(table[:, :9], len(x), len(x))
    absorbed, expanded = (layer(x, cache, *batch, form=form).cpu() for form in forms.FORMS)
    assert not expanded[:4].any()
    assert_near(expanded, absorbed.double())


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_prompt_is_expanded_and_its_decode_is_not(load, chunks, device):
    layer, model = load("deepseek-v2-lite", device=device)
    x = torch.randn(4097, 128, generator=torch.Generator().manual_seed(3)).bfloat16()
    cache, table = layer.new_cache(65, 64), torch.arange(65, dtype=torch.int32, device=device)[None]
    out = layer(x[:-1].to(device), cache, *one_request(table, 4096, 4096)).cpu()
    assert chunks == [65 * 64]
    assert_near(out[:300], stock(model, x[:300]))
    last = layer(x[-1:].to(device), cache, *one_request(table, 1, 4097))
    assert len(chunks) == 1
    again = layer(x[-65:].to(device), cache, *one_request(table, 65, 4097), form="absorbed").cpu()
    assert_near(torch.cat((out[-64:], last.cpu())), again.double())


@pytest.mark.parametrize("device", DEVICES)
def test_transformers_expands_a_padded_batch(tmp_path, chunks, monkeypatch, device):
    original = make_model("deepseek_v3", attentive=True, **REAL_HEADS)
    original.save_pretrained(tmp_path)
    model, x = turnout.from_pretrained(tmp_path, device=device), hidden_states()[0].to(device)
    monkeypatch.setattr(forms, "prefers_expanded", lambda *_: True)
    limit_chunks(monkeypatch, 40)
    mask, seen = torch.ones(2, len(x), dtype=torch.long, device=device), []
    mask[1, :7] = 0

    def record(module, arguments, keywords, result):
        seen.extend((keywords["hidden_states"].cpu(), result[0].cpu()))

    block = model.model.layers[LAYER].self_attn
    with torch.no_grad(), block.register_forward_hook(record, with_kwargs=True):
        model(inputs_embeds=x.expand(2, -1, -1), attention_mask=mask)
    assert chunks
    for inputs, out, padding in zip(*seen, (0, 7), strict=True):
        assert_near(out[padding:], stock(original, inputs[padding:]))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_both_forms_and_any_chunks(load, chunks, monkeypatch):
    monkeypatch.setattr(forms, "prefers_expanded", lambda sizes, tokens, *_: tokens > 10)
    limit_chunks(monkeypatch, 8)
    (layer, model), x = load(), hidden_states()[0]
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, columns, expanded in ((9, 3, 0), (19, 5, 3), (41, 11, 6)):
        chunks.clear()
        table = torch.arange(columns, dtype=torch.int32).repeat(1, 1)
        out = compiled(x[:tokens].clone(), layer.new_cache(13, 4), *one_request(table, tokens, tokens))
        assert_near(out, stock(model, x[:tokens]))
        assert len(chunks) == expanded


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["native", "fp8", "fp8_groups"])
def test_a_graph_of_the_expanded_form_follows_new_lengths(load, monkeypatch, format):
    limit_chunks(monkeypatch, 16)
    layer, xs = load(device="cuda")[0], hidden_states()[0].cuda().view(5, 9, -1)
    (cache, table), (eager_cache, _) = (poisoned_cache(layer, 16, format) for _ in range(2))
    x, batch = xs[0].clone(), one_request(table, 9, 9)
    layer(x, cache, *batch, form="expanded")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, cache, *batch, form="expanded")
    for step in xs:
        x.copy_(step)
        graph.replay()
        assert_near(out.cpu(), layer(step, eager_cache, *batch, form="absorbed").cpu().double())
        batch[2].add_(9)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["native", "fp8_groups"])
def test_memory_is_bounded_over_a_long_context(tmp_path, format):
    """All at once, these keys and values would take 5 GiB."""
    heads = {"num_attention_heads": 64, "num_key_value_heads": 64}
    make_model("deepseek_v3", attentive=True, **REAL_HEADS | heads).save_pretrained(tmp_path)
    layer, keys = turnout.load_attention(tmp_path, LAYER, device="cuda"), 1 << 17
    cache, table = layer.new_cache(keys // 64, 64, format), torch.arange(keys // 64).int().cuda()[None]
    latent, rope = torch.randn(keys, 576, dtype=layer.dtype, device="cuda").tensor_split([512], 1)
    turnout.write_mla_cache(latent, rope, cache.rows, torch.arange(keys, device="cuda"))
    call = torch.randn(512, 128, dtype=layer.dtype, device="cuda"), cache, *one_request(table, 512, keys)
    absorbed = layer(*call, form="absorbed")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    expanded = layer(*call, form="expanded")
    assert torch.cuda.max_memory_allocated() - before < 700 << 20
    assert_near(expanded.cpu(), absorbed.cpu().double())


@pytest.mark.parametrize(
    ("sizes", "tokens", "requests", "max_keys", "form"),
    [
        (V2_LITE, 8192, 1, 8192, "expanded"),
        (V2_LITE, 8192, 4, 2048, "expanded"),
        (V2_LITE, 2048, 1, 131072, "expanded"),
        (V2_LITE._replace(heads=128), 2048, 1, 131072, "expanded"),
        (V2_LITE, 64, 1, 64, "absorbed"),
        (V2_LITE, 64, 1, 131072, "absorbed"),
        (V2_LITE, 512, 128, 4096, "absorbed"),
        (V2_LITE, 543, 32, 32768, "absorbed"),
        (V2_LITE, 256, 256, 4096, "absorbed"),
        (V2_LITE, 8192, 1, 0, "absorbed"),
        (V2_LITE._replace(nope=124), 8192, 1, 8192, "absorbed"),
    ],
)
def test_the_choice_needs_only_shapes(sizes, tokens, requests, max_keys, form):
    assert forms.choose_form(sizes, tokens, torch.empty(requests, max_keys // 64, device="meta"), 64) == form


def test_pairs_are_those_of_the_causal_mask():
    for queries, keys in ((1, 9), (4, 4), (3, 11), (5, 2)):
        assert cost.causal_pairs(queries, keys) == torch.ones(queries, keys).tril(keys - queries).sum()
