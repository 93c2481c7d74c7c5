"""A linear layer over a packed Weight, for any number of tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from turnout import _devices
from turnout._ops.linear import linear
from turnout._ops.operators import is_tracing, operator, trace
from turnout._weights.weight import Weight

# Above this, the matrix is dequantised for PyTorch's GEMM. That moves about five times the bytes of one pass
# of `linear` over FP8, which takes 16 tokens on any GPU.
_TOKENS = 64
# On an H200, dequantising first catches up at 128 to 192 tokens for FP8, and at about 300 for 4-bit formats.
_HOPPER_TOKENS = 128
# With AVX2, PyTorch's bf16 GEMM never catches up: 256 tokens by 1024 x 2048 take it 112 ms, and `linear` 20.
_CPU_TOKENS = 1 << 28 if torch.backends.cpu.get_cpu_capability() == "AVX2" else _TOKENS
_DTYPES = (torch.bfloat16, torch.float16)


def few_packed_tokens(device: torch.device) -> int:
    """The most tokens for which a packed matrix goes to `linear`."""
    if device.type == "cpu":
        return _CPU_TOKENS
    return _HOPPER_TOKENS if _devices.is_hopper(device) else _TOKENS


def packed_product(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, under autocast and autograd too."""
    if x.shape[-1:] != weight.shape[2:]:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., {weight.shape[2]}].")
    if torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu"):
        x = x.to(torch.get_autocast_dtype(kind))
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        result: Tensor = _Differentiable.apply(x, weight, bias)  # type: ignore[no-untyped-call]
        return result
    return packed_linear(x, weight, bias)


@operator(lambda x, weight, **_: x.new_empty((*x.shape[:-1], weight[2])))
def packed_linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """One operator, so that a compiled graph serves any number of tokens."""
    if is_tracing():
        return trace(packed_linear, x, weight, bias)
    _, rows, columns = weight.shape
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        weight._is_captured = True
    if x.dtype not in _DTYPES or x.is_meta or x.numel() > few_packed_tokens(x.device) * columns:
        return nn.functional.linear(x, dequantized(x, weight), None if bias is None else bias.to(x.dtype))
    out = x.new_empty((*x.shape[:-1], rows))
    linear(x.reshape(-1, columns), weight, bias=bias, out=out.view(-1, rows))
    return out


@operator(lambda like, weight: like.new_empty(weight[2:]))
def dequantized(like: Tensor, weight: Weight) -> Tensor:
    """The one matrix, in new memory of `like`'s dtype."""
    if is_tracing():
        return trace(dequantized, like, weight)
    dtype = like.dtype if like.dtype in _DTYPES else torch.float32
    return weight.dequantize(dtype=dtype)[0].to(like.dtype)


class _Differentiable(torch.autograd.Function):
    """Autograd would keep the dequantised matrix for as long as the result lives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        # A view that is returned could not be changed in place.
        return packed_linear(x.detach(), weight, None if bias is None else bias.detach()).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return gradient @ dequantized(gradient, ctx.weight), None, of_bias
