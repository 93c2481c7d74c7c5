"""Hopper's prefill on blockwise FP8, at the widths that are promoted in chunks and take output stages."""

import dataclasses

import pytest
import torch

import turnout
from ops.cases import Case
from ops.harness import Target, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]
PREFILL = Target("cuda", "prefill")
COUNTS = [96, 97, 112, 113, 120, 121, 128, 129, 136, 137, 144, 7]
BLOCKWISE = Case(
    "fp8", sum(COUNTS), len(COUNTS), top_k=1, hidden=384, intermediate=256, input_precision="fp8"
)
CASES = [
    BLOCKWISE,
    dataclasses.replace(BLOCKWISE, format="fp8_e8m0", bias=False, gate_layout="none"),
    dataclasses.replace(BLOCKWISE, format="fp8_tensor", hidden=4224, dtype="fp16"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_wide_tile_has_the_bits_of_narrow_ones(case):
    """An expert has each count of slots."""
    problem = case.build("cuda")
    problem.ids[:, 0] = torch.repeat_interleave(torch.tensor(COUNTS, device="cuda"))
    assert "144 slots" in str(PREFILL.plan(problem))
    wide = PREFILL.check(problem)
    narrow = [problem.rows(slice(first, first + 64)) for first in range(0, case.tokens, 64)]
    assert same_bits(wide, torch.cat([turnout.moe(*part, kernel="prefill") for part in narrow]))
