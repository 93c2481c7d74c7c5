"""Checks the HIP build in the given folder: it holds gfx942's code, runs on the CPU, and finds no GPU."""

import sys
from pathlib import Path

import oracle
import turnout
from ops.cases import Case
from turnout import _devices, _native

module = Path(_native.__file__)
assert module.is_relative_to(sys.argv[1]), module
assert b"amdgcn-amd-amdhsa--gfx942" in module.read_bytes()
problem = Case().build("cpu")
error = oracle.row_errors(turnout.moe(*problem), oracle.moe(*problem)).max()
assert error < oracle.tolerance(problem.x.dtype, problem.experts.hidden, problem.experts.intermediate), error
obstacle = _devices.gpu_obstacle(0)
assert obstacle is not None
assert "no ROCm-capable device" in obstacle, obstacle
print(f"The gfx942 build has an error of {error:.1e} on the CPU. Of GPUs it says: {obstacle}")
