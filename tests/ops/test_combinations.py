"""Every mix of options has a kernel on every back end, and every option is applied."""

import dataclasses
import itertools
import math

import pytest
import torch

import oracle
from ops import linear_harness
from ops.cases import ACTIVATIONS, DTYPES, FORMATS, GATE_LAYOUTS, VARIANTS, Case, Draw, solved
from ops.harness import GPU_KERNELS, inside_poison
from turnout import Weight, _native, _reference
from turnout._ops.plan import H100


def test_every_gpu_kernel_is_tested():
    # "serial" takes only batch-invariant calls, and test_invariant_moe.py holds it to prefill's bits.
    assert set(_native.kernel_names(H100)) <= {*GPU_KERNELS, "serial"}
    assert set(_native.linear_kernel_names(H100)) <= set(linear_harness.GPU_KERNELS)


@pytest.mark.parametrize("gate_layout", GATE_LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_whole_product(target, format, dtype, gate_layout):
    for activation, bias in itertools.product(ACTIVATIONS, (False, True)):
        target.check_case(
            Case(format, experts=3, dtype=dtype, activation=activation, gate_layout=gate_layout, bias=bias)
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", VARIANTS)
def test_format_variants(target, format, dtype):
    for gate_layout in GATE_LAYOUTS:
        target.check_case(Case(format, hidden=384, intermediate=256, dtype=dtype, gate_layout=gate_layout))


@pytest.mark.parametrize(("first", "second"), list(itertools.pairwise((*FORMATS, FORMATS[0]))))
def test_projections_in_different_formats(target, first, second):
    target.check_case(Case(first, down_format=second))


@pytest.mark.parametrize("gate_layout", GATE_LAYOUTS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_limit_clamps(target, activation, gate_layout):
    target.check_case(Case(activation=activation, gate_layout=gate_layout, limit=0.75))


def test_one_preactivation_above_a_limit_of_ten(target):
    problem = Case(limit=10.0).build(target.device)
    problem.experts.gate_up_bias[:, 5] = 60
    problem.experts.gate_up_bias[:, problem.experts.intermediate + 5] = -3
    clamped = target.check(problem)
    assert oracle.row_errors(clamped, oracle.moe(*problem.with_experts(limit=None))).max() > 0.5


@pytest.mark.parametrize("activation", ["swiglu_oai", "swiglu_step", "situ"])
def test_defaults_and_overrides_of_an_activation(target, activation):
    problem = Case(activation=activation).build(target.device)
    problem.x.mul_(10)
    target.check(problem)
    target.check(problem.with_experts(limit=math.inf))
    target.check(problem.with_experts(alpha=None if activation == "swiglu_step" else 0.5, limit=3.0))


def test_situ_keeps_small_values(target):
    problem = Case(activation="situ", bias=False).build(target.device)
    problem.x.mul_(2**-20)
    target.check(problem)


def test_gelu_is_not_its_tanh_approximation(target):
    """They differ by less than the tolerance, except in the negative tail."""
    problem = Case("dense", activation="gelu", gate_layout="none").build(target.device)
    problem.x.mul_(0.05)
    problem = problem.with_experts(
        gate_up_bias=torch.full_like(problem.experts.gate_up_bias, -3), down_bias=None
    )
    exact = target.check(problem)
    approximate = target.check(problem.with_experts(activation="gelu_tanh"))
    assert oracle.row_errors(approximate, exact.double()).max() > 0.05


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_large_preactivations(target, activation):
    problem = Case(activation=activation).build(target.device)
    problem.x.mul_(300)
    target.check(problem)


@pytest.mark.parametrize("gate_layout", GATE_LAYOUTS)
@pytest.mark.parametrize("format", FORMATS)
def test_gate_input(target, format, gate_layout):
    target.check(Case(format, gate_layout=gate_layout).build(target.device), gate_input=True)


@pytest.mark.parametrize("which", ["gate_up_bias", "down_bias"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_one_bias_of_another_dtype(target, which, dtype):
    problem, _ = solved(Case(), target.device)
    biases = {"gate_up_bias": None, "down_bias": None, which: getattr(problem.experts, which).to(dtype)}
    target.check(problem.with_experts(**biases))


def test_nvfp4_gelu_tanh_top_8_of_128(target):
    target.check_case(
        Case("nvfp4", tokens=4, experts=128, top_k=8, hidden=128, intermediate=704, activation="gelu_tanh")
    )


def test_nvfp4_gate_and_up_keep_their_own_global_scales(target):
    problem = Case("nvfp4").build(target.device)
    weight = problem.experts.gate_up
    both = torch.stack((weight.global_scale, weight.global_scale * 10), dim=1)
    target.check(problem.with_experts(gate_up=Weight.nvfp4(weight.values, weight.scales, both)))


@pytest.mark.parametrize("gate_layout", GATE_LAYOUTS)
@pytest.mark.parametrize("format", [*FORMATS, "fp8_row", "fp8_e8m0", "fp8_fnuz"])
def test_dynamic_fp8_inputs(target, format, gate_layout):
    for dtype in DTYPES:
        case = Case(
            format, hidden=416, intermediate=288, dtype=dtype, gate_layout=gate_layout, input_precision="fp8"
        )
        target.check_case(case)


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_fp8_input_groups_have_their_own_scales(target, format):
    """One scale for a whole row would flush the small channels, and only their weights are not zero."""
    problem = Case(format, hidden=384, intermediate=256, input_precision="fp8").build(target.device)
    problem.x[:, 128:256] *= 2.0**20
    problem.experts.gate_up.values.view(torch.uint8).flatten(2).unflatten(2, (3, -1))[:, :, 1] = 0
    target.check(problem)
    target.check(problem, gate_input=True)


@pytest.mark.parametrize("scales", [1, 4], ids=["shared", "per_expert"])
@pytest.mark.parametrize("format", ["mxfp4", "fp8", "fp8_tensor", "fp8_tensor_fnuz"])
def test_static_fp8_inputs(target, format, scales):
    """The scales are small enough to saturate some inputs, so dynamic ones would not pass."""
    problem, dynamic = solved(
        Case(format, hidden=416, intermediate=288, input_precision="fp8"), target.device
    )
    draw = Draw(target.device)
    input_scales = (draw.uniform(1, 2, scales) / 448, draw.uniform(0.5, 2, scales) / 448)
    static = target.check(problem.with_experts(input_scales=input_scales))
    assert oracle.row_errors(static, dynamic).max() > 0.1


@pytest.mark.parametrize("path", ["tensor_cores", "scalar", "fp16_range"])
@pytest.mark.parametrize(("first", "second"), [("fp8_fnuz", "fp8"), ("fp8", "fp8_fnuz")])
def test_static_scales_are_those_of_each_weights_own_fp8(target, first, second, path):
    """Many inputs saturate, at 240 or at 448."""
    problem = Case(first, down_format=second, dtype="fp16", input_precision="fp8").build(target.device)
    scales = torch.tensor([[1 / 448], [0.25 / 448]], device=target.device)
    problem = problem.with_experts(input_scales=tuple(scales))
    down = problem.experts.down
    if path == "scalar":
        misaligned = inside_poison(down.values.view(torch.uint8), 1, 2)[0].view(down.values.dtype)
        problem = problem.with_experts(down=Weight.fp8(misaligned, down.scales))
    elif path == "fp16_range":
        down.scales.mul_(2.0**22)
        down.refresh()
        problem.gates.mul_(2.0**-22)
    target.check(problem)
    assert oracle.row_errors(_reference.moe(*problem), oracle.moe(*problem).cpu()).max() < 1e-3


@pytest.mark.parametrize("input_precision", ["native", "fp8"])
@pytest.mark.parametrize("format", [*FORMATS, "fp8_tensor", "fp8_fnuz"])
def test_cpp_reference_agrees_with_the_oracle(device, format, input_precision):
    options = zip(ACTIVATIONS, itertools.cycle(GATE_LAYOUTS), itertools.cycle((False, True)))
    for activation, gate_layout, gate_input in options:
        case = Case(format, tokens=2, experts=8, activation=activation, gate_layout=gate_layout, limit=1.5)
        problem = dataclasses.replace(case, input_precision=input_precision).build(device)
        expected = oracle.moe(*problem, gate_input=gate_input).cpu()
        # The reference holds alpha in fp32, which can move an FP8 input to the next code.
        limit = 1e-6 if input_precision == "native" else 1e-3
        assert oracle.row_errors(_reference.moe(*problem, gate_input=gate_input), expected).max() < limit
