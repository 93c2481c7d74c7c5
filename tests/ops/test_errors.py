"""Bad input gets an error that names the argument, what came and what was expected."""

import dataclasses
import math
import re

import pytest
import torch

import turnout
from ops.cases import Case
from ops.harness import POISON
from turnout import Experts, Weight, quantize


def _refused(error, message):
    return pytest.raises(error, match=re.escape(message) + ".*expected")


def _bytes(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


E4M3 = torch.float8_e4m3fn

# (argument, its wrong value from the right one, error, message)
MOE = [
    ("x", lambda x: x[None], ValueError, "x has 3 dimensions [1, 19, 160]"),
    ("x", lambda x: x[0], ValueError, "x has 1 dimension [160]"),
    ("x", lambda x: x[0, 0], ValueError, "x has 0 dimensions"),
    ("x", lambda x: x[None, None, None], ValueError, "x has 5 dimensions"),
    ("x", lambda x: x[:, :128], ValueError, "x has shape [19, 128]"),
    ("x", lambda x: x[:, :3], ValueError, "x has shape [19, 3]"),
    ("x", lambda x: x.float(), TypeError, "x has dtype float32"),
    ("x", lambda x: x.bool(), TypeError, "x is torch.bool"),
    ("x", lambda x: x.tolist(), TypeError, "x is of type list"),
    ("x", lambda x: x.to("meta"), ValueError, "x is on meta"),
    ("x", lambda x: x.to_sparse(), ValueError, "x has layout torch.sparse_coo"),
    ("experts", lambda experts: experts.down, TypeError, "experts is of type Weight"),
    ("experts", lambda experts: experts.to("meta"), ValueError, "experts is on meta"),
    ("ids", lambda ids: ids.float(), TypeError, "ids has dtype float32"),
    ("ids", lambda ids: ids[:5], ValueError, "ids has shape [5, 2]"),
    ("ids", lambda ids: ids[:, 0], ValueError, "ids has 1 dimension"),
    ("gates", lambda gates: gates[:, :1], ValueError, "gates has shape [19, 1]"),
    ("gates", lambda gates: gates.double(), TypeError, "gates has dtype float64"),
    ("out", lambda out: out.half(), TypeError, "out has dtype float16"),
    ("out", lambda out: out[:5], ValueError, "out has shape [5, 160]"),
    ("out", lambda out: out[:1].expand(19, 160), ValueError, "out has shape [19, 160] and strides [0, 1]"),
    ("workspace", lambda workspace: workspace[:-1], ValueError, "workspace has"),
    ("workspace", lambda workspace: workspace[:0], ValueError, "workspace has 0 bytes"),
    ("workspace", lambda workspace: workspace.int(), TypeError, "workspace has dtype int32"),
    ("workspace", lambda workspace: workspace.repeat(2)[1:], ValueError, "workspace starts 1 bytes past"),
    ("workspace", lambda workspace: workspace.repeat(2)[::2], ValueError, "workspace has strides [2]"),
    ("kernel", lambda _: "fastest", ValueError, 'kernel is "fastest"'),
    ("kernel", lambda _: 1, TypeError, "kernel is of type int"),
    ("kernel", lambda _: "\ud800", ValueError, r'kernel is "\ud800"'),
]


def _arguments(auto):
    problem = Case().build(auto.device)
    workspace = torch.full(
        (auto.plan(problem).workspace_bytes,), POISON, dtype=torch.uint8, device=auto.device
    )
    return problem._asdict() | {"out": torch.full_like(problem.x, 7), "workspace": workspace, "kernel": None}


@pytest.mark.parametrize(("name", "spoil", "error", "message"), MOE, ids=[each[3] for each in MOE])
def test_moe(auto, name, spoil, error, message):
    arguments = _arguments(auto)
    spoiled = arguments | {name: spoil(arguments[name])}
    with _refused(error, message):
        turnout.moe(**spoiled)
    assert (arguments["out"] == 7).all()
    if name not in ("out", "workspace"):
        with _refused(error, message):
            turnout.moe(**spoiled | {"out": None, "workspace": None})


@pytest.mark.parametrize("name", ["x", "out"])
def test_a_workspace_over_another_argument(auto, name):
    arguments = _arguments(auto)
    size = arguments[name].nbytes
    arguments["workspace"] = arguments["workspace"].repeat(2)
    arguments[name] = arguments["workspace"][256 : 256 + size].view(torch.bfloat16).view(19, 160)
    with _refused(ValueError, f"workspace overlaps {name}"):
        turnout.moe(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "experts", "ids", "gates", "out", "workspace"])
def test_one_argument_on_another_device(name):
    problem = Case().build("cuda")
    arguments = problem._asdict() | {"out": problem.x.clone(), "workspace": _bytes(2**24).cuda()}
    with _refused(ValueError, "x is on cuda:0" if name == "experts" else f"{name} is on cpu"):
        turnout.moe(**arguments | {name: arguments[name].to("cpu")})


ROUTE = [
    ({"top_k": 0}, ValueError, "top_k is 0"),
    ({"top_k": -1}, ValueError, "top_k is -1"),
    ({"top_k": 5}, ValueError, "top_k is 5"),
    ({"top_k": 10**9}, ValueError, "top_k is 1000000000"),
    ({"top_k": 2**40}, ValueError, "top_k is 1099511627776"),
    ({"top_k": 2.0}, TypeError, "top_k is of type float"),
    ({"logits": torch.zeros(4)}, ValueError, "logits has 1 dimension"),
    ({"logits": torch.zeros(19, 4).long()}, TypeError, "logits has dtype int64"),
    ({"score": "tanh"}, ValueError, "score is 'tanh'"),
    ({"normalize": "false"}, TypeError, "normalize is of type str"),
    ({"epsilon": -1}, ValueError, "epsilon is -1"),
    ({"scale": math.nan}, ValueError, "scale is nan"),
    ({"scale": "2"}, TypeError, "scale is of type str"),
    ({"scale": [2.0]}, TypeError, "scale is of type list"),
    ({"groups": 1.0}, TypeError, "groups is of type float"),
    ({"bias": [0.0] * 4}, TypeError, "bias is of type list"),
    ({"bias": torch.zeros(5)}, ValueError, "bias has shape [5]"),
    ({"bias": torch.zeros(4).bfloat16()}, TypeError, "bias has dtype bfloat16"),
    ({"groups": 3}, ValueError, "groups is 3"),
    ({"groups": 2, "top_groups": 3}, ValueError, "top_groups is 3"),
    ({"groups": 4, "top_groups": 1}, ValueError, "top_k is 2"),
]


@pytest.mark.parametrize(("wrong", "error", "message"), ROUTE, ids=[each[2] for each in ROUTE])
def test_routing(wrong, error, message):
    arguments = {"logits": torch.zeros(19, 4), "top_k": 2} | wrong
    with _refused(error, message):
        turnout.route(**arguments)
    with _refused(error, message):
        turnout.moe_from_logits(*Case().build("cpu")[:2], **arguments)


EXPERTS = [
    ({"gate_up": torch.zeros(4, 384, 160)}, TypeError, "gate_up is of type Tensor"),
    ({"down": Weight.dense(torch.zeros(4, 192, 160))}, ValueError, "down has shape [4, 192, 160]"),
    ({"down": Weight.dense(torch.zeros(4, 160, 192, device="meta"))}, ValueError, "down is on meta"),
    ({"gate_layout": "none"}, ValueError, "down has shape [4, 160, 192]"),
    ({"gate_layout": None}, ValueError, "gate_layout is None"),
    ({"activation": "swish"}, ValueError, "activation is 'swish'"),
    ({"alpha": 1.5}, ValueError, "alpha is 1.5"),
    ({"activation": "situ", "alpha": 0.0}, ValueError, "alpha is 0"),
    ({"limit": 0}, ValueError, "limit is 0"),
    ({"down_bias": torch.zeros(160)}, ValueError, "down_bias has 1 dimension"),
    ({"gate_up_bias": 0.0}, TypeError, "gate_up_bias is of type float"),
    ({"input_precision": "fp4"}, ValueError, "input_precision is 'fp4'"),
    (
        {"input_scales": (torch.ones(1),) * 2},
        ValueError,
        "input_scales were given with input_precision native",
    ),
    ({"input_precision": "fp8", "input_scales": torch.ones(2)}, TypeError, "input_scales is of type Tensor"),
    (
        {"input_precision": "fp8", "input_scales": (torch.ones(3),) * 2},
        ValueError,
        "input_scales[0] has shape [3]",
    ),
    ({"expert_map": torch.arange(4)}, TypeError, "expert_map has dtype int64"),
]


@pytest.mark.parametrize(("wrong", "error", "message"), EXPERTS, ids=[each[2] for each in EXPERTS])
def test_experts(wrong, error, message):
    with _refused(error, message):
        dataclasses.replace(Case().build("cpu").experts, **wrong)


def _dense_experts():
    return Experts(Weight.dense(torch.zeros(2, 64, 32)), Weight.dense(torch.zeros(2, 32, 32)))


OTHERS = [
    (lambda: Weight(torch.zeros(1, 8, 8)), TypeError, "Weight was called directly"),
    (lambda: Weight.dense(None), TypeError, "values is of type NoneType"),
    (lambda: Weight.dense(torch.zeros(8, 8)), ValueError, "values has 2 dimensions"),
    (lambda: Weight.dense(torch.zeros(1, 8, 12)), ValueError, "rows of 12 values"),
    (lambda: Weight.dense(_bytes(1, 8, 8)), TypeError, "values has dtype uint8"),
    (lambda: Weight.dense(torch.zeros(1025, 1, 8)), ValueError, "1025 experts"),
    (lambda: Weight.mxfp4(_bytes(1, 8, 32), _bytes(1, 8, 1)), ValueError, "scales has shape [1, 8, 1]"),
    (lambda: Weight.mxfp4(_bytes(1, 8, 16), torch.ones(1, 8, 1)), TypeError, "scales has dtype float32"),
    (lambda: Weight.mxfp4(_bytes(1, 8, 16), None), TypeError, "scales is of type NoneType"),
    (lambda: Weight.mxfp4(_bytes(1, 8, 16).to("meta"), _bytes(1, 8, 1)), ValueError, "scales is on cpu"),
    (lambda: Weight.fp8(_bytes(1, 8, 32, dtype=E4M3), torch.ones(1, 1, 1), 128), TypeError, "block is 128"),
    (
        lambda: Weight.fp8(_bytes(1, 8, 32, dtype=E4M3), torch.ones(1, 8, 2), (1, 16)),
        ValueError,
        "block is (1, 16)",
    ),
    (
        lambda: Weight.nvfp4(_bytes(1, 8, 8), _bytes(1, 8, 1, dtype=E4M3), torch.ones(3)),
        ValueError,
        "global_scale has",
    ),
    (
        lambda: Weight.int4(_bytes(1, 8, 8, dtype=torch.int32), torch.ones(1, 8, 4)),
        ValueError,
        "scales has 4 groups",
    ),
    (
        lambda: Weight.int4(_bytes(1, 8, 8, dtype=torch.int32), torch.ones(1, 8, 2), _bytes(1, 8, 1)),
        ValueError,
        "zeros has shape [1, 8, 1]",
    ),
    (
        lambda: Weight.int4(_bytes(1, 8, 8, dtype=torch.int32), torch.ones(1, 8, 2), torch.ones(1, 8, 2)),
        TypeError,
        "zeros has dtype float32",
    ),
    (lambda: quantize(torch.zeros(1, 8, 32), "int8"), ValueError, "format is 'int8'"),
    (lambda: quantize(torch.zeros(8, 32), "fp8"), ValueError, "quantize: values has 2 dimensions"),
    (lambda: quantize(torch.zeros(1, 8, 48), "mxfp4"), ValueError, "values has 48 columns"),
    (
        lambda: quantize(torch.full((1, 8, 32), math.inf), "mxfp4"),
        ValueError,
        "values[0] holds NaN or infinity",
    ),
    (lambda: quantize(torch.zeros(1, 8, 32), "mxfp4", group=32), ValueError, "group is 32"),
    (lambda: quantize(torch.zeros(1, 8, 96), "int4", group=64), ValueError, "group is 64"),
    (lambda: quantize(torch.zeros(1, 8, 32), "fp8", block=(0, 32)), ValueError, "block is (0, 32)"),
    (lambda: _dense_experts().to(torch.float16), ValueError, "device is torch.float16"),
    (lambda: _dense_experts().down.to("gpu"), ValueError, "device is 'gpu'"),
    (lambda: _dense_experts().shard(tp=(2, 2)), ValueError, "tp is (2, 2)"),
    (lambda: _dense_experts().shard(ep=(0, 0)), ValueError, "ep is (0, 0)"),
    (lambda: _dense_experts().shard(tp=2), TypeError, "tp is 2"),
    (lambda: turnout.explain(_dense_experts(), -1, 1), ValueError, "tokens is -1"),
    (lambda: turnout.explain(_dense_experts(), 2**30, 1), ValueError, "tokens is 1073741824"),
    (lambda: turnout.explain(_dense_experts(), 1, 33), ValueError, "top_k is 33"),
    (lambda: turnout.explain(_dense_experts(), 1, 1, dtype=torch.float32), TypeError, "dtype is float32"),
    (lambda: turnout.explain(_dense_experts(), 1, 1, dtype="bf16"), TypeError, "dtype is of type str"),
    (
        lambda: turnout.explain(_dense_experts(), 1, 1, gate_input="no"),
        TypeError,
        "gate_input is of type str",
    ),
    (lambda: turnout.route(torch.zeros(1, 1025), 1), ValueError, "experts in logits is 1025"),
    (
        lambda: turnout.route(torch.zeros(1, 4), 1, out=torch.zeros(2, 1, 1)),
        TypeError,
        "out is of type Tensor",
    ),
    (
        lambda: turnout.route(torch.zeros(1, 4), 1, out=(torch.zeros(1, 1),) * 2),
        TypeError,
        "ids has dtype float32",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), OTHERS, ids=[each[2] for each in OTHERS])
def test_other_calls(call, error, message):
    with _refused(error, message):
        call()
