"""input_precision="int8", which only the CPU has."""

import pytest
import torch

import oracle
import turnout
from ops.cases import FORMATS, Case
from turnout import _reference
from turnout._ops.moe import explain_on_h100


@pytest.mark.parametrize("format", FORMATS)
def test_follows_the_rule(format):
    """In fp16, whose rounding is far finer than that of the inputs, so that unrounded ones would not pass."""
    case = Case(format, hidden=416, intermediate=288, dtype="fp16", input_precision="int8")
    problem = case.build("cpu")
    expected = oracle.moe(*problem)
    assert (
        oracle.row_errors(expected, oracle.moe(*problem.with_experts(input_precision="native"))).median()
        > 4e-3
    )
    assert oracle.row_errors(_reference.moe(*problem), expected).max() < 1e-3
    for kernel in (None, "generic"):
        assert oracle.row_errors(turnout.moe(*problem, kernel=kernel), expected).max() < 2e-3


def test_takes_no_static_scales():
    problem = Case(input_precision="int8").build("cpu")
    with pytest.raises(ValueError, match="input_scales were given with input_precision int8; expected fp8"):
        problem.with_experts(input_scales=(torch.ones(1),) * 2)


def test_a_plan_for_a_gpu_refuses_it():
    experts = Case(input_precision="int8").build("cpu").experts
    assert "with int8 inputs" in str(turnout.explain(experts, 1, 2))
    with pytest.raises(ValueError, match="input_precision is int8, which is for the CPU only"):
        explain_on_h100(experts, 1, 2)


@pytest.mark.gpu
def test_experts_on_a_gpu_refuse_it():
    with pytest.raises(ValueError, match="Experts: input_precision is int8, which is for the CPU only"):
        Case(input_precision="int8").build("cuda")
