"""How a MoeLayer is called."""

import copy

import pytest
import torch

import turnout
from models.support import DEVICES, LAYER, assert_close, block_of, run, stock_case

# No shared expert; a folded one; a folded and gated one; one that needs a second call.
KINDS = {
    "plain": ("gpt_oss", {}),
    "folded": ("deepseek_v3", {}),
    "gated": ("qwen2_moe", {}),
    "second call": ("qwen2_moe", {"shared_expert_intermediate_size": 160}),
}


@pytest.fixture(params=KINDS)
def case(request, saved):
    family, overrides = KINDS[request.param]
    folder, model = saved(family, **overrides)
    return turnout.load_layer(folder, LAYER), *stock_case(block_of(model))


@pytest.mark.parametrize("device", DEVICES)
def test_any_leading_shape_and_strides(case, device):
    layer, x, expected = case
    layer, x = layer.to(device), x.to(device)
    assert_close(layer(x.view(2, 3, 4, -1)).flatten(0, 2).cpu(), expected)
    assert_close(layer(x[5])[None].cpu(), expected[5:6])
    assert layer(x[:0].view(3, 0, x.shape[1])).shape == (3, 0, x.shape[1])

    crossed = x.view(4, 6, -1).transpose(0, 1).contiguous().transpose(0, 1)
    wide = torch.full((4, 6, 2 * x.shape[1]), torch.nan, dtype=x.dtype, device=device)
    layer(crossed, out=wide[..., ::2])
    assert_close(wide[..., ::2].flatten(0, 1).cpu(), expected)
    assert wide[..., 1::2].isnan().all()

    assert layer(x, out=x) is x
    assert_close(x.cpu(), expected)


def test_nan_in_a_padded_row_stays_there(case):
    layer, x, _ = case
    clean = layer(x)
    x[3] = torch.nan
    others = torch.arange(len(x)) != 3
    assert torch.equal(layer(x)[others], clean[others])


def test_copies_and_casts_keep_the_layer(case):
    layer, x, expected = case
    assert_close(run(copy.deepcopy(layer).half().float(), x.requires_grad_()), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_no_bits(case, dtype):
    layer, x, _ = case
    with torch.autocast("cpu", dtype=dtype):
        inside = layer(x)
    assert torch.equal(inside, layer(x))


def test_compiles_into_one_graph(case):
    layer, x, _ = case
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.gpu
def test_graph_replays_with_new_routing(case):
    layer, x, expected = case
    layer = layer.cuda()
    given, out = x[:8].cuda(), torch.empty_like(x[:8], device="cuda")
    layer(given, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer(given, out=out)
    for start in (8, 16):
        given.copy_(x[start : start + 8])
        out.fill_(torch.nan)
        graph.replay()
        assert_close(out.cpu(), expected[start : start + 8])


@pytest.mark.parametrize(
    ("kind", "experts", "words"),
    [("folded", 13, "same launches"), ("gated", 8, "in 2 of the slots"), ("second call", 6, "second call")],
)
def test_shared_experts_fold_where_they_can(saved, kind, experts, words):
    family, overrides = KINDS[kind]
    layer = turnout.load_layer(saved(family, **overrides)[0], LAYER)
    assert layer.experts.count == experts
    assert (layer.shared is None) == (kind != "second call")
    assert words in str(layer.explain(1))


def test_bad_arguments_are_named(saved):
    layer = turnout.load_layer(saved("mixtral")[0], LAYER)
    x = torch.zeros(2, 128, dtype=torch.bfloat16)
    for call, error, words in [
        (lambda: layer([1.0]), TypeError, "x is of type list"),
        (lambda: layer(x.float()), TypeError, "x is torch.float32; expected torch.bfloat16"),
        (lambda: layer(x.view(4, 64)), ValueError, r"x has shape \[4, 64\]; expected \[..., 128\]"),
        (lambda: layer(x[0, 0]), ValueError, r"x has shape \[\]"),
        (lambda: layer(x.to("meta")), ValueError, "x is on meta; expected cpu"),
        (lambda: layer(x, out=x[:1]), ValueError, r"out has shape \[1, 128\]"),
        (lambda: layer(x, out=x.half()), TypeError, "out is torch.float16"),
        (lambda: layer(x, out=x.to("meta")), ValueError, "out is on meta"),
        (lambda: layer(x, out=x[:1].expand(2, 128)), ValueError, r"out has strides \[0, 1\]"),
        (lambda: copy.deepcopy(layer).to("meta")(x.to("meta")), ValueError, "The layer is on meta"),
    ]:
        with pytest.raises(error, match=words):
            call()
