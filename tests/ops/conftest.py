import pytest
import torch

from ops import attention_harness, linear_harness
from ops.attention_harness import AttentionTarget
from ops.harness import GPU_KERNELS, Target
from ops.linear_harness import LinearTarget
from turnout import _native
from turnout._ops.plan import CPU

KERNELS = [Target("cpu", name) for name in _native.kernel_names(CPU)]
KERNELS += [Target("cuda", name) for name in GPU_KERNELS]
GPU_ATTENTION = [AttentionTarget("cuda", name) for name in attention_harness.GPU_KERNELS]
ATTENTION = [AttentionTarget("cpu", name) for name in _native.attention_kernel_names(CPU)]
INDEXERS = [AttentionTarget("cpu", name) for name in _native.indexer_kernel_names(CPU)]
LINEARS = [LinearTarget("cpu", name) for name in _native.kernel_names(CPU)]
LINEARS += [LinearTarget("cuda", name) for name in linear_harness.GPU_KERNELS]


def _params(targets):
    return [
        pytest.param(each, id=str(each), marks=[pytest.mark.gpu] * (each.device == "cuda"))
        for each in targets
    ]


@pytest.fixture(params=_params(KERNELS))
def target(request):
    """Every row of the kernel table, forced."""
    return request.param


@pytest.fixture(params=_params(each for each in KERNELS if each.device == "cuda"))
def gpu_target(request):
    return request.param


@pytest.fixture(params=_params([Target("cpu"), Target("cuda")]))
def auto(request):
    """Every back end, with the kernel that its plan chooses."""
    return request.param


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs a Hopper GPU")


@pytest.fixture
def device(auto):
    return auto.device


@pytest.fixture
def targets(auto):
    """One back end's own choice, then each of its rows."""
    return [auto, *(each for each in KERNELS if each.device == auto.device)]


@pytest.fixture(params=_params(ATTENTION + GPU_ATTENTION))
def attention_target(request):
    return request.param


@pytest.fixture(params=_params(INDEXERS + GPU_ATTENTION))
def indexer_target(request):
    return request.param


@pytest.fixture(params=_params(GPU_ATTENTION))
def gpu_attention_target(request):
    return request.param


@pytest.fixture
def attention_targets(auto):
    """Each of one back end's rows."""
    return [each for each in ATTENTION + GPU_ATTENTION if each.device == auto.device]


@pytest.fixture(params=_params(LINEARS))
def linear_target(request):
    return request.param


@pytest.fixture
def linear_targets(auto):
    """One back end's own choice, then each of its rows."""
    return [LinearTarget(auto.device), *(each for each in LINEARS if each.device == auto.device)]
