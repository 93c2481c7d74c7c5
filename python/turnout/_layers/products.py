"""Linear layers and RMSNorm as PyTorch spells them, on Turnout's kernels wherever those are the faster."""

import functools
import sys

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from turnout import _devices, _native, _views
from turnout._layers.packed_product import packed_product
from turnout._ops.norm import rms_norm
from turnout._weights.weight import Weight

Linear = tuple[Tensor | Weight, Tensor | None]
"""A dense or a packed matrix [N, K], and its bias."""

# Above these, a dense matrix goes to PyTorch's GEMM. The first is an estimate, for a CPU on which that is
# oneDNN's. On an EPYC with only AVX2 it is not, and takes 1.8 times as long at 1 token, and 7 times at 512.
_CPU_TOKENS = 32
HOPPER_TOKENS = 64
_DTYPES = (torch.bfloat16, torch.float16)
COLUMN_MULTIPLE = 8
_PLAIN = (Tensor, nn.Parameter)


@functools.cache
def few_tokens(device: torch.device) -> int:
    """The most tokens for which a dense matrix goes to `linear`."""
    if device.type == "cpu":
        return _CPU_TOKENS if _has_onednn_gemm() else sys.maxsize
    return HOPPER_TOKENS if _has_kernels(device) and _devices.is_hopper(device) else 0


def _has_onednn_gemm() -> bool:
    return bool(torch._C._has_mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and _devices.gpu_obstacle(device.index) is None)


def product(x: Tensor, matrix: Tensor | Weight, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if isinstance(matrix, Weight):
        return packed_product(x, matrix, bias)
    if not is_few(x, matrix, bias):
        return nn.functional.linear(x, matrix, bias)
    return dense_product(x.reshape(-1, x.shape[-1]), matrix[None], bias).view(*x.shape[:-1], len(matrix))


def is_few(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> bool:
    """Whether `dense_product` should take a linear layer. What is amiss is left for PyTorch to report."""
    return (
        _can_take(x, matrix)
        and matrix.dim() == 2
        and matrix.stride(1) == 1
        and 0 < x.numel() <= few_tokens(x.device) * matrix.shape[1]
        and (bias is None or (_is_like(bias, x) and bias.shape == matrix.shape[:1]))
    )


def dense_product(x: Tensor, matrices: Tensor, bias: Tensor | None = None, fp32_out: bool = False) -> Tensor:
    """`linear` of `Weight.dense(matrices)`. No `Weight` is kept, which would outlive a replaced parameter."""
    weight = _native.Weight.dense(_views.view("weight", matrices))
    steps = bias, None, 0.0, None, None, None, None, None
    return _native.linear(x, weight, *steps, fp32_out, None, None, False, False, None)


def normalized(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm of x's last dimension, in x's dtype under autocast too."""
    if _can_take(x, weight) and weight.dim() == 1:
        return rms_norm(x.reshape(-1, len(weight)), weight, epsilon=epsilon).view(x.shape)
    return nn.functional.rms_norm(x, weight.shape, weight, epsilon).to(x.dtype)


def _can_take(x: Tensor, weight: Tensor) -> bool:
    """The compiler fuses PyTorch's own operations, and only those can be cast, traced or differentiated."""
    return (
        not (is_compiling() or _is_recorded())
        and _is_like(x, x)
        and _is_like(weight, x)
        and x.dtype in _DTYPES
        and x.shape[-1:] == weight.shape[-1:]
        and weight.numel() > 1
        and weight.shape[-1] % COLUMN_MULTIPLE == 0
        and _has_kernels(device := x.device)
        and not torch.is_autocast_enabled(device.type)
    )


def _is_like(tensor: Tensor, x: Tensor) -> bool:
    return (
        type(tensor) in _PLAIN
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and tensor.dtype == x.dtype
        and tensor.device == x.device
        and tensor.layout is torch.strided
    )


def _is_recorded() -> bool:
    """By `torch.jit.trace`, a dispatch mode such as `make_fx`'s, `torch.func`, or forward-mode AD."""
    return (
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
