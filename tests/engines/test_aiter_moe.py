"""AITER's MoE calls. Arguments go by position or by name as vLLM passes them."""

import dataclasses
import enum
import gc
import math
import weakref

import pytest
import torch
from torch.nn.functional import pad

import oracle
from engines.calls import DEVICES, as_served, zero_padded
from ops.cases import Case, Draw
from ops.harness import assert_accurate
from turnout import Weight
from turnout.integrations import aiter
from turnout.integrations.aiter import ActivationType, QuantType
from turnout.integrations.aiter._experts import experts_at

pytestmark = pytest.mark.parametrize("device", DEVICES)

SIZES = {"hidden": 256, "intermediate": 128}
QUANT_TYPES = {
    "dense": QuantType.No,
    "mxfp4": QuantType.per_1x32,
    "fp8": QuantType.per_128x128,
    "fp8_row": QuantType.per_Token,
    "fp8_tensor": QuantType.per_Tensor,
}
ACTIVATIONS = {
    "silu": ActivationType.Silu,
    "gelu": ActivationType.Gelu,
    "swiglu_oai": ActivationType.Swiglu,
    "situ": ActivationType.Situv2,
    "gelu_tanh": ActivationType.GeluTanh,
    "relu2": ActivationType.Relu2,
}
E4M3, E8M0, FNUZ = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float8_e4m3fnuz


def build(device, format="dense", **options):
    precision = "fp8" if format.startswith("fp8") else "native"
    return Case(format, input_precision=precision, **SIZES | options).build(device)


def arguments(problem, format="dense"):
    experts = problem.experts
    named = {"hidden_states": problem.x, "topk_weight": problem.gates, "topk_ids": problem.ids}
    for name, weight in (("w1", experts.gate_up), ("w2", experts.down)):
        values, scales = weight.values, weight.scales
        if weight.format == "mxfp4":
            values = values.flatten(2).view(torch.float4_e2m1fn_x2)
            scales = aiter.shuffle_scale_a16w4(scales.flatten(0, 1), experts.count, name == "w1")
        named[name] = aiter.shuffle_weight(values)
        named[name].is_shuffled = True
        named[f"{name}_scale"] = scales.flatten() if format == "fp8_tensor" else scales
    return named | {
        "activation": ACTIVATIONS[experts.activation],
        "quant_type": QUANT_TYPES[format],
        "bias1": None if experts.gate_up_bias is None else experts.gate_up_bias.float(),
        "bias2": None if experts.down_bias is None else experts.down_bias.float(),
        "swiglu_limit": 0.0 if experts.activation == "situ" else experts.limit or 0.0,
    }


def check(problem, named, expected=None):
    actual = as_served(lambda: aiter.fused_moe(**named), problem.x.device.type)
    assert_accurate(
        actual, oracle.moe(*problem) if expected is None else expected, problem.experts, problem.x.dtype
    )
    return actual


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("format", QUANT_TYPES)
def test_each_quant_type_and_activation(device, format, activation):
    problem = build(device, format, activation=activation)
    check(problem, arguments(problem, format))


@pytest.mark.parametrize("activation", ["silu", "swiglu_oai"])
def test_the_limit_clamps(device, activation):
    problem = build(device, activation=activation, limit=0.5)
    check(problem, arguments(problem))


def test_swiglu_clamps_at_7_unless_the_limit_is_infinite(device):
    problem = build(device, activation="swiglu_oai")
    problem = problem._replace(x=problem.x * 8)
    check(problem, arguments(problem) | {"swiglu_limit": 0.0})
    check(problem.with_experts(limit=math.inf), arguments(problem) | {"swiglu_limit": math.inf})


def test_situs_betas(device):
    problem = build(device, activation="situ").with_experts(alpha=0.5, limit=1.5)
    check(problem, arguments(problem) | {"beta": 0.5, "linear_beta": 1.5})


def test_activations_go_by_name_in_another_enum(device):
    problem = build(device, activation="relu2")
    check(problem, arguments(problem) | {"activation": enum.Enum("Theirs", {"Relu2": 4}).Relu2})


@pytest.mark.parametrize("activation", ["gelu", "relu2"])
def test_no_gate(device, activation):
    problem = build(device, gate_layout="none", activation=activation)
    check(problem, arguments(problem))
    with pytest.raises(ValueError, match="swiglu_limit is set"):
        aiter.fused_moe(**arguments(problem) | {"swiglu_limit": 3.0})


def test_hints_and_gate_modes_keep_the_bits(device):
    problem = build(device, "mxfp4", activation="swiglu_oai")
    named = arguments(problem, "mxfp4")
    hints = {"block_size_M": 64, "splitk": 4, "moe_sorting_dispatch_policy": 2, "gate_mode": "interleave"}
    assert torch.equal(aiter.fused_moe(**named, **hints), check(problem, named))


@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("precision", ["native", "fp8"])
def test_what_lies_in_the_inputs_padding_reaches_no_result(device, precision, junk):
    problem = Case("mxfp4", hidden=160, intermediate=96, bias=False, input_precision=precision).build(device)
    named = arguments(problem, "mxfp4") | {"quant_dtype_a": E4M3 if precision == "fp8" else None}
    named["w1"], named["w1_scale"] = zero_padded(problem.experts.gate_up, 128, 256, halves=2)
    named["w2"], named["w2_scale"] = zero_padded(problem.experts.down, 256, 128)
    named["hidden_states"] = x = pad(problem.x, (0, 96), value=junk)
    # vLLM may double intermediate_pad.
    actual = as_served(lambda: aiter.fused_moe(**named, hidden_pad=96, intermediate_pad=64), device)
    assert_accurate(actual[:, :160], oracle.moe(*problem), problem.experts)
    assert (actual[:, 160:] == 0).all()
    assert (x[:, 160:] != 0).all()


def test_a_shuffle_pads_rows_with_zeros(device):
    weight = Draw(device).normal(2, 16, 96).bfloat16()
    assert torch.equal(aiter.shuffle_weight(weight, pad_k_to=64), pad(weight, (0, 32)))
    assert aiter.shuffle_weight(weight, pad_k_to=32) is weight


def with_mxfp8_weights(problem):
    draw, experts = Draw(problem.x.device.type), problem.experts
    weights = {
        name: Weight.fp8(
            draw.normal(*shape).to(E4M3), draw.e8m0(1 / 16, *shape[:2], shape[2] // 32).view(E8M0), (1, 32)
        )
        for name, shape in (("gate_up", experts.gate_up.shape), ("down", experts.down.shape))
    }
    return problem.with_experts(**weights)


def test_mxfp8_weights(device):
    problem = with_mxfp8_weights(build(device))
    named = arguments(problem) | {"quant_type": QuantType.per_1x32}
    check(problem, named | {name: named[name].view(torch.uint8) for name in ("w1_scale", "w2_scale")})


@pytest.mark.parametrize("clamp_shared", [True, False])
def test_a_shared_expert_with_tensors_of_its_own(device, clamp_shared):
    problem = build(device, "mxfp4", bias=False, limit=0.5)
    shared = with_mxfp8_weights(
        build(device, experts=1, top_k=1, bias=False, limit=0.5 if clamp_shared else None)
    )
    routed, shared = problem._replace(ids=Draw(device).ids(19, 3, 2)), shared._replace(x=problem.x)
    ids, gates = torch.cat((routed.ids, shared.ids + 3), 1), torch.cat((routed.gates, shared.gates), 1)
    named = arguments(problem._replace(ids=ids, gates=gates), "mxfp4")
    named |= {"shared_expert_id": 3, "clamp_shared": clamp_shared}
    for name, weight in (("shared_w1", shared.experts.gate_up), ("shared_w2", shared.experts.down)):
        # vLLM fills a row of scales to a multiple of 8.
        scales = pad(weight.scales.view(torch.uint8)[0], (0, -weight.scales.shape[2] % 8), value=127)
        named |= {name: weight.values, f"{name}_scale": scales.view(E8M0)}
    check(problem, named, oracle.moe(*routed) + oracle.moe(*shared))
    for name, value in (("shared_expert_id", 4), ("expert_mask", ids.new_ones(4))):
        with pytest.raises(ValueError, match=f"{name} is"):
            aiter.fused_moe(**named | {name: value})


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_tensor_fnuz"])
def test_static_input_scales(device, format):
    # So small that most inputs saturate: dynamic scales would not pass for them.
    scales = tuple(torch.tensor(each, device=device) for each in (1 / 448, 0.5 / 448))
    problem = build(device, format).with_experts(input_scales=scales)
    check(problem, arguments(problem, "fp8_tensor") | {"a1_scale": scales[0], "a2_scale": scales[1]})


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("format", ["fp8", "fp8_fnuz"])
def test_rows_that_arrive_quantised(device, format, groups):
    problem = build(device, format)
    codes = (problem.x * 32).to(problem.experts.down.values.dtype)
    scales = 2.0 ** Draw(device).bytes(len(codes), groups, high=3) / 128
    problem = problem._replace(x=(codes.float() * scales.repeat_interleave(256 // groups, 1)).bfloat16())
    sent = {"hidden_states": codes, "a1_scale": scales, "dtype": torch.bfloat16}
    check(problem, arguments(problem, "fp8") | sent)


def test_rows_that_arrive_in_mxfp8(device):
    problem = build(device, "mxfp4")
    codes, scales = (problem.x * 64).to(E4M3), Draw(device).bytes(len(problem.x), 8, high=3) + 120
    problem = problem._replace(
        x=(codes.float() * 2 ** (scales.float() - 127).repeat_interleave(32, 1)).bfloat16()
    )
    sent = {"hidden_states": codes, "a1_scale": scales.view(E8M0), "dtype": torch.bfloat16}
    check(problem, arguments(problem, "mxfp4") | sent)
    with pytest.raises(ValueError, match="a1_scale has shape"):
        aiter.fused_moe(**arguments(problem, "mxfp4") | sent | {"a1_scale": scales[:, :3]})


@pytest.mark.parametrize(("format", "dtype"), [("mxfp4", E4M3), ("mxfp4", FNUZ), ("fp8", torch.bfloat16)])
def test_quant_dtype_a_sets_the_inputs_precision(device, format, dtype):
    problem = build(device, format).with_experts(input_precision="fp8" if dtype.itemsize == 1 else "native")
    named = arguments(problem, format)
    actual = check(problem, named | {"quant_dtype_a": dtype, "quant_dtype_a2": dtype})
    assert not torch.equal(actual, aiter.fused_moe(**named))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_callers_output(device, dtype):
    problem = build(device)
    output = torch.full_like(problem.x, math.nan, dtype=dtype)
    assert check(problem, arguments(problem) | {"output": output, "dtype": dtype}) is output


def test_deterministic_rows_do_not_depend_on_the_batch(device):
    problem = build(device, "mxfp4", tokens=300)
    whole, first = (
        arguments(each, "mxfp4") | {"deterministic": True} for each in (problem, problem.rows([0]))
    )
    assert torch.equal(check(problem, whole)[:1], aiter.fused_moe(**first))


def test_rows_in_another_fp8_than_their_static_scale_are_refused(device):
    problem = build(device, "fp8_tensor")
    scales = dict.fromkeys(("a1_scale", "a2_scale"), torch.ones(1, device=device))
    sent = {"hidden_states": problem.x.to(FNUZ), "dtype": torch.bfloat16}
    with pytest.raises(TypeError, match="float8_e4m3fnuz; expected w1's dtype"):
        aiter.fused_moe(**arguments(problem, "fp8_tensor") | scales | sent)


def test_another_output_dtype(device):
    problem = build(device)
    assert check(problem, arguments(problem) | {"dtype": torch.float16}).dtype == torch.float16


def test_the_routing_weight_on_the_input(device):
    problem = build(device, "fp8_row", top_k=1, bias=False)
    named = arguments(problem, "fp8_row")
    actual = check(problem, named | {"doweight_stage1": True}, oracle.moe(*problem, gate_input=True))
    routed = (named[name] for name in ("hidden_states", "w1", "w2", "topk_weight", "topk_ids"))
    scales = {"fc1_scale": named["w1_scale"], "fc2_scale": named["w2_scale"]}
    assert torch.equal(aiter.asm_moe_tkw1(*routed, **scales, a16=False), actual)


def test_expert_mask_and_spare_rows(device):
    problem = build(device, experts=3, tokens=24)
    mask = torch.tensor([0, 1, 0, 0, 1, 1, 0], dtype=torch.int32, device=device)
    places = torch.tensor([-1, 0, -1, -1, 1, 2, -1], dtype=torch.int32, device=device)
    problem = problem.with_experts(expert_map=places)._replace(ids=Draw(device).ids(24, 7, 2))
    expected = oracle.moe(*problem)
    expected[20:], problem.x[20:] = 0, math.nan
    count = torch.tensor([20], dtype=torch.int32, device=device)
    check(problem, arguments(problem) | {"expert_mask": mask, "num_local_tokens": count}, expected)


def test_experts_are_built_once_follow_new_values_and_hold_no_memory(device):
    problem = build(device, "mxfp4")
    named = arguments(problem, "mxfp4")
    check(problem, named)
    built = experts_at.cache_info().misses
    problem.experts.down.scales.add_(2)
    check(
        problem, named | {"w1": named["w1"].data, "w2": named["w2"].view(torch.uint8).view(named["w2"].dtype)}
    )
    assert experts_at.cache_info().misses == built

    storage = weakref.ref(named["w1"].untyped_storage())
    del problem, named
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("name", ["w1", "w2_scale", "bias2"])
@pytest.mark.parametrize("kept", [0, 64])
def test_a_storage_that_was_freed_is_refused(device, name, kept):
    problem = build(device, "mxfp4")
    named = arguments(problem, "mxfp4")
    check(problem, named)
    named[name].untyped_storage().resize_(kept)
    with pytest.raises(ValueError, match=f"{name} has a storage of {kept} bytes"):
        aiter.fused_moe(**named)


@pytest.mark.parametrize("value", [0, math.nan])
def test_a_static_scale_that_stops_being_usable(device, value):
    problem = build(device, "fp8_tensor")
    scales = {name: torch.full((1,), 1 / 448, device=device) for name in ("a1_scale", "a2_scale")}
    named = arguments(problem, "fp8_tensor") | scales
    aiter.fused_moe(**named)
    for scale in scales.values():
        scale.fill_(value)
    check(problem, named)


def test_a_weight_that_aiter_shuffled_is_refused(device):
    named = arguments(build(device))
    named["w2"] = named["w2"].clone()
    named["w2"].is_shuffled = True
    with pytest.raises(ValueError, match="w2 is marked is_shuffled"):
        aiter.fused_moe(**named)
    with pytest.raises(ValueError, match="x is marked is_shuffled"):
        aiter.shuffle_weight(named["w2"])


@pytest.mark.parametrize(
    ("format", "changes", "words"),
    [
        ("dense", {"activation": ActivationType.No}, "activation is"),
        ("dense", {"gate_mode": "gate_only"}, "gate_mode is"),
        ("dense", {"beta": 2.0}, "beta is 2.0; expected None with Silu"),
        ("dense", {"activation": ActivationType.Situv2, "linear_beta": 0.0}, "linear_beta is 0.0"),
        ("dense", {"activation": ActivationType.Situv2, "swiglu_limit": 3.0}, "swiglu_limit is 3.0"),
        ("dense", {"swiglu_limit": math.nan}, "swiglu_limit is nan"),
        ("dense", {"hidden_pad": 256}, "hidden_pad is 256"),
        ("dense", {"hidden_pad": -1}, "hidden_pad is -1"),
        ("dense", {"output": "topk_weight"}, "output is torch.float32"),
        ("dense", {"output": "w2"}, "output has shape"),
        ("dense", {"stage2_scatter": "w1"}, "stage2_scatter is set"),
        ("dense", {"quant_type_a": QuantType.per_Token}, "quant_type_a is set"),
        ("dense", {"herd_topk": 1}, "herd_topk is set"),
        ("dense", {"herd_routed_scaling_factor": 2.5}, "herd_routed_scaling_factor is set"),
        ("dense", {"w1_global_scale": "w1"}, "w1_global_scale is set"),
        ("dense", {"w2_global_scale": "w1"}, "w2_global_scale is set"),
        ("dense", {"clamp_shared": False}, "clamp_shared is False"),
        ("mxfp4", {"shared_expert_id": 3}, "shared_w1 is None"),
        ("mxfp4", {"hidden_states": "w1"}, "hidden_states is torch.float4"),
        ("mxfp4", {"quant_dtype_a": torch.float4_e2m1fn_x2}, "quant_dtype_a is"),
        ("mxfp4", {"quant_dtype_a2": E4M3}, "quant_dtype_a2 is"),
        ("dense", {"dtype": torch.float32}, "dtype is torch.float32"),
        ("dense", {"w1_scale": "w1"}, "w1_scale is given"),
        ("dense", {"a1_scale": "topk_weight"}, "a1_scale or a2_scale is given"),
        ("fp8", {"quant_type": QuantType.per_256x128}, "quant_type is"),
        ("fp8", {"quant_type": QuantType.per_Token}, "w1_scale has shape"),
        ("fp8", {"w2_scale": None}, "w2_scale is None"),
        ("fp8_tensor", {"a2_scale": "w2_scale"}, "expected both or neither"),
        ("mxfp4", {"quant_type": QuantType.per_Token}, "expected torch.float8_e4m3fn"),
    ],
)
def test_what_is_not_applied_raises(device, format, changes, words):
    named = arguments(build(device, format), format)
    changes = {name: named.get(value, value) for name, value in changes.items()}
    with pytest.raises((ValueError, TypeError), match=words):
        aiter.fused_moe(**named | changes)


@pytest.mark.parametrize(("masked", "real_tokens"), [(False, None), (True, None), (True, 30)])
def test_sorting(device, masked, real_tokens):
    draw, (tokens, experts, top_k, block) = Draw(device), (41, 9, 3, 16)
    ids, weights = draw.ids(tokens, experts - 1, top_k), draw.uniform(0.1, 1, tokens, top_k)
    mask = (torch.arange(experts, device=device) % 3 != 1).int() if masked else None
    count = None if real_tokens is None else torch.tensor([real_tokens], dtype=torch.int32, device=device)
    sorted_ids, sorted_weights, blocks, counts, moe_buf = as_served(
        lambda: aiter.moe_sorting(ids, weights, experts, 64, torch.float16, block, mask, count), device
    )

    entries, owners = [], []
    for local, expert in enumerate(each for each in range(experts) if mask is None or mask[each]):
        slots = [place << 24 | token for token, place in (ids[:real_tokens] == expert).nonzero().tolist()]
        entries += slots + [top_k << 24 | tokens] * (-len(slots) % block)
        owners += [local] * math.ceil(len(slots) / block)
    assert len(sorted_ids) == len(sorted_weights) == tokens * top_k + experts * block - top_k
    assert sorted_ids[: len(entries)].tolist() == entries
    assert blocks[: len(owners)].tolist() == owners
    assert counts.tolist() == [len(entries), real_tokens or tokens]
    real = sorted_ids % 2**24 < tokens
    assert torch.equal(sorted_weights[real], weights[sorted_ids[real] % 2**24, sorted_ids[real] >> 24])
    assert torch.equal(moe_buf, torch.zeros(tokens, 64, dtype=torch.float16, device=device))
    assert {each.dtype for each in (sorted_ids, blocks, counts)} == {torch.int32}


@pytest.mark.parametrize("option", ["return_local_topk_ids", "flat", "output_aux", "output"])
def test_sorting_refuses(device, option):
    ids = Draw(device).ids(4, 8, 2)
    with pytest.raises(ValueError, match=f"{option} is set"):
        aiter.moe_sorting(ids, ids.float(), 8, 64, torch.float16, **{option: True})


@dataclasses.dataclass
class Routed:
    """Outputs that are the first columns of wider buffers, as where vLLM appends shared experts."""

    device: str

    def __post_init__(self):
        self.logits = Draw(self.device).normal(33, 32)
        self.bias = Draw(self.device, 1).normal(32).bfloat16() / 4
        self.all_weights = torch.full((33, 6), 7.0, device=self.device)
        self.all_ids = torch.full((33, 6), 32, dtype=torch.int32, device=self.device)
        self.weights, self.ids = self.all_weights[:, :4], self.all_ids[:, :4]

    def check(self, call, logits=None, **options):
        as_served(lambda: (call(), self.weights, self.ids), self.device)
        ids, weights, clear = oracle.route(self.logits if logits is None else logits, 4, **options)
        assert clear.sum() > 30
        assert torch.equal(self.ids[clear].long(), ids[clear])
        torch.testing.assert_close(self.weights[clear].double(), weights[clear], rtol=1e-5, atol=0)
        assert (self.all_ids[:, 4:] == 32).all()
        assert (self.all_weights[:, 5] == 7).all()


@pytest.mark.parametrize("renormalize", [False, True])
def test_routers(device, renormalize):
    r, groups = Routed(device), {"groups": 8, "top_groups": 3, "scale": 2.5, "normalize": renormalize}
    rows = torch.empty(33, 4, dtype=torch.int32, device=device)
    r.check(
        lambda: aiter.topk_softmax(r.weights, r.ids, rows, r.logits, renormalize, 0, ""),
        normalize=renormalize,
    )
    assert rows[5].tolist() == [5, 38, 71, 104]
    r.check(lambda: aiter.topk_sigmoid(r.weights, r.ids, r.logits), score="sigmoid", normalize=False)
    chosen = r.weights, r.ids, 8, 3, renormalize
    r.check(lambda: aiter.grouped_topk(r.logits, *chosen, True, 2.5), **groups)
    r.check(lambda: aiter.grouped_topk(r.logits, *chosen, False, 2.5), score="sigmoid", **groups)
    biased = groups | {"score": "sigmoid", "bias": r.bias}
    r.check(lambda: aiter.biased_grouped_topk(r.logits, r.bias, *chosen, 2.5), **biased)

    weights, ids = as_served(lambda: aiter.fused_topk(r.logits, r.logits, 4, renormalize), device)
    expected_ids, expected_weights, _ = oracle.route(r.logits, 4, normalize=renormalize)
    assert torch.equal(ids.long(), expected_ids)
    torch.testing.assert_close(weights.double(), expected_weights, rtol=1e-5, atol=0)


@pytest.mark.parametrize("score", ["sqrt_softplus", "sigmoid", "softmax"])
def test_topk_gating(device, score):
    r, name = Routed(device), score.replace("_", "")
    r.check(
        lambda: aiter.topk_gating(r.weights, r.ids, r.logits, r.bias, False, 2.5, score_func=name),
        score=score,
        bias=r.bias,
        normalize=False,
        scale=2.5,
    )
    shared = {"routed_scaling_factor": 2.5, "score_func": name, "num_shared_experts": 1}
    r.check(
        lambda: aiter.topk_gating(r.all_weights, r.ids, r.logits, r.bias[:0], **shared),
        r.logits[:, :-1],
        score=score,
        scale=2.5,
    )
    torch.testing.assert_close(r.all_weights[:, 4], r.logits[:, -1].sigmoid())
    with pytest.raises(ValueError, match="num_shared_experts is 1"):
        aiter.topk_gating(r.weights, r.ids, r.logits, **shared)


def test_softmax_with_a_shared_expert_scored_last(device):
    r, rows = Routed(device), torch.empty(33, 4, dtype=torch.int32, device=device)
    r.check(
        lambda: aiter.topk_softmax(r.all_weights, r.ids, rows, r.logits, True, 1, "sigmoid"), r.logits[:, :-1]
    )
    torch.testing.assert_close(r.all_weights[:, 4], r.logits[:, -1].sigmoid())
