"""`PackedLinear` by itself, against the oracle's decoders."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn

import oracle
from models.support import DEVICES
from ops.cases import FORMATS, VARIANTS, Draw, random_weight
from turnout import Weight, _native
from turnout._layers.linear import PackedLinear, join_packed, packed_runs
from turnout._layers.packed_product import few_packed_tokens
from turnout._layers.state import load_checked

PACKED = [
    each for each in FORMATS + VARIANTS if random_weight(Draw("cpu"), each, (1, 8, 128)).scales is not None
]


@pytest.fixture(autouse=True)
def both_paths_on_any_cpu(monkeypatch):
    monkeypatch.setattr("turnout._layers.packed_product._CPU_TOKENS", 64)


def make(draw, format="fp8", rows=128, dtype=torch.bfloat16):
    bias = nn.Parameter(draw.normal(rows).to(dtype))
    return PackedLinear(random_weight(draw, format, (1, rows, 256)), bias, dtype)


def exact(layer, x):
    matrix = oracle.matrix(layer.packed, 0).cpu()
    return nn.functional.linear(x.detach().double().cpu(), matrix, layer.bias.detach().double().cpu())


def assert_close(actual, expected, dtype=torch.bfloat16):
    assert actual.shape == expected.shape
    rows = (each.detach().cpu().flatten(0, -2) for each in (actual, expected))
    assert oracle.row_errors(*rows).max() <= oracle.tolerance(dtype, 128, 128)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", PACKED)
@torch.no_grad()
def test_few_tokens_run_packed_and_many_dequantised(format, device):
    draw, dtype = Draw(device), (torch.bfloat16, torch.float16)[PACKED.index(format) % 2]
    layer = make(draw, format, 72, dtype)
    few = few_packed_tokens(layer.packed.device)
    for tokens in (1, few, few + 1):
        x = draw.normal(1, tokens, 256).to(dtype)
        with mock.patch.object(_native, "dequantize", wraps=_native.dequantize) as dequantize:
            assert_close(layer(x), exact(layer, x), dtype)
        assert dequantize.call_count == (tokens > few)
    assert layer(x[:, :0]).shape == (1, 0, 72)
    with pytest.raises(ValueError, match=r"x has shape \[2, 128\]; expected \[..., 256\]"):
        layer(x[0, :2, :128])


def test_gradients_hold_no_dense_matrix():
    draw, saved = Draw("cpu"), []
    layer, x = make(draw), draw.normal(2, 50, 256).bfloat16().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = layer(x)
    assert not saved
    gradient = draw.normal(2, 50, 128).bfloat16()
    out.mul_(2).backward(gradient)
    assert_close(x.grad, 2 * gradient.double() @ oracle.matrix(layer.packed, 0))
    assert_close(layer.bias.grad[None], 2 * gradient.double().sum((0, 1))[None])


@torch.no_grad()
def test_casts_leave_the_codes_alone():
    draw = Draw("cpu")
    layer, x = make(draw), draw.normal(3, 256)
    packed, expected = layer.packed, exact(layer, x)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    torch.testing.assert_close(layer.float()(x).double(), expected, rtol=1e-4, atol=1e-4)
    assert layer.half().packed is packed
    assert layer.weight.dtype == torch.float16


def test_asking_for_the_weight_unpacks_it_for_good():
    draw = Draw("cpu")
    layer, x = make(draw), draw.normal(3, 256).bfloat16()
    expected = exact(layer, x)
    with torch.inference_mode():
        assert layer.weight is layer.weight
    assert (layer.packed, list(layer.state_dict())) == (None, ["bias", "weight"])
    assert_close(layer(x), expected)
    layer.weight.zero_()
    assert torch.equal(layer(x), layer.bias.expand(3, -1))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("unpacked", ["", "source", "target", "source target"])
@torch.no_grad()
def test_either_form_of_state_loads_into_either(unpacked, assign):
    draw = Draw("cpu")
    layers, x = {"source": make(draw, "nvfp4"), "target": make(draw, "nvfp4")}, draw.normal(3, 256).bfloat16()
    expected = exact(layers["source"], x)
    for name in unpacked.split():
        layers[name].unpack()
    source, target = map(nn.Sequential, layers.values())
    assert tuple(load_checked(target, source.state_dict(), assign=assign)) == ([], [])
    assert_close(target(x), expected)
    assert (target[0].packed is None) == bool(unpacked)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: {key.replace("128x128", "1x256"): state[key] for key in state}, "another kind"),
        (lambda state: {key: value.float() for key, value in state.items()}, "values as torch.float32"),
        (lambda state: {key: state[key] for key in state if "scales" not in key}, "Missing.*scales"),
        (lambda state: {"bias": state["bias"], "weight": torch.ones(128, 32)}, "size mismatch"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, words):
    draw = Draw("cpu")
    layer, x = make(draw), draw.normal(3, 256).bfloat16()
    before = layer(x)
    with pytest.raises(RuntimeError, match=words):
        load_checked(layer, change(make(draw).state_dict()))
    assert torch.equal(layer(x), before)


def _saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _through_meta(layer):
    other = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    other.load_state_dict(layer.state_dict())
    return other


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved_and_loaded, _through_meta])
def test_copies_are_packed_and_apart(duplicate):
    draw = Draw("cpu")
    layer, x = make(draw), draw.normal(3, 256).bfloat16()
    expected, other = layer(x), duplicate(layer)
    layer.packed.scales.zero_()
    assert torch.equal(other.share_memory()(x), expected)
    assert other.packed.values.is_shared()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("gradients", [False, True])
def test_one_graph_serves_few_and_many_tokens(device, gradients):
    draw = Draw(device)
    layer = make(draw)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: layer(x) + layer.weight[:, 0], fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with torch.set_grad_enabled(gradients), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (3, 100):
            x = draw.normal(tokens, 256).bfloat16()
            assert_close(compiled(x), exact(layer, x) + oracle.matrix(layer.packed, 0)[:, 0].cpu())


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_outlives_unpacking():
    draw, graph = Draw("cuda"), torch.cuda.CUDAGraph()
    layer, x = make(draw), draw.normal(100, 256).bfloat16()
    expected = layer(x), layer(x[:3])
    with torch.cuda.graph(graph):
        results = layer(x), layer(x[:3])
    layer.unpack()
    scribbled = [torch.full((128, 256), 255, dtype=torch.uint8, device="cuda") for _ in range(8)]
    graph.replay()
    assert all(map(torch.equal, results, expected))
    del scribbled


@pytest.mark.parametrize(
    ("formats", "rows", "runs"),
    [
        (["fp8"] * 3, [256, 128, 72], [3]),
        (["fp8"] * 3, [128, 72, 128], [2, 1]),
        (["int4", "mxfp4", "mxfp4"], [8, 24, 40], [1, 2]),
        (["nvfp4"] * 3, [32, 16, 16], [1, 2]),
    ],
)
def test_joined_layers_are_views_of_one_weight(formats, rows, runs):
    draw = Draw("cpu")
    layers = [make(draw, *each) for each in zip(formats, rows, strict=True)]
    for place, layer in enumerate(layers):
        if (weight := layer.packed).format == "nvfp4":
            layer.packed = Weight.nvfp4(weight.values, weight.scales, torch.tensor([place + 0.5]))
    before = torch.cat([oracle.matrix(layer.packed, 0) for layer in layers])

    def matrices():
        return [oracle.matrix(whole or run[0].packed, 0) for run, whole in packed_runs(layers)]

    join_packed(layers)
    assert [len(run) for run, _ in packed_runs(layers)] == runs
    assert torch.equal(torch.cat(matrices()), before)
    layers[1].packed.scales.view(torch.uint8).copy_(layers[1].packed.scales.view(torch.uint8).flip(1))
    layers[1].packed.values.view(torch.uint8).bitwise_and_(0x33)
    assert torch.equal(torch.cat(matrices()), torch.cat([oracle.matrix(each.packed, 0) for each in layers]))
    layers[1].unpack()
    assert [len(run) for run, _ in packed_runs(layers)] == [1, 1, 1]
