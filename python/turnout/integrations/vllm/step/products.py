"""vLLM's norms and linear layers, as the arguments of `turnout.linear`.

They hold the modules and not their tensors, which a reload may replace.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel

import turnout
from turnout._layers.joining import as_one_tensor, is_hooked
from turnout._layers.products import COLUMN_MULTIPLE, HOPPER_TOKENS
from turnout.integrations._moe.schemes import UnsupportedError

# vLLM's FP8 GEMM overtakes `linear` sooner than cuBLAS does.
_FP8_TOKENS = 16
_DTYPES = (torch.bfloat16, torch.float16)

# The residual stream between layers: whole, or as `rms_norm`'s `residual` and `pending`.
Residual = Tensor | dict[str, Tensor]


def terms_of(residual: Residual) -> dict[str, Tensor]:
    return {"residual": residual} if isinstance(residual, Tensor) else residual


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(otherwise)


def expect_class(module: nn.Module, *names: str) -> None:
    """Turnout does what these classes' own forwards do, and does not call them."""
    kind = type(module)
    expect(kind.__name__ in names and kind.__module__.startswith("vllm."), f"it has a {kind.__name__}")
    expect(not is_hooked(module), f"its {kind.__name__} has a hook")


def ready_linear(x: Tensor, weight: turnout.Weight, **options: Any) -> Tensor:
    """A step starts with vLLM's own launches, and writes no weights."""
    return turnout.linear(x, weight, weight_ready=True, batch_invariant=envs.VLLM_BATCH_INVARIANT, **options)


def token_limit(fastest_up_to: int) -> int:
    """In vLLM's batch-invariant mode no other kernel may take over, since its bits would differ."""
    return sys.maxsize if envs.VLLM_BATCH_INVARIANT else fastest_up_to


class Norm:
    def __init__(self, module: Any) -> None:
        expect_class(module, "RMSNorm")
        expect(module.has_weight and module.variance_size_override is None, "a norm is not a plain RMSNorm")
        expect(module.weight.dtype in _DTYPES, f"a norm is in {module.weight.dtype}")
        self.module = module

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.module.weight
        return weight

    @property
    def epsilon(self) -> float:
        return float(self.module.variance_epsilon)

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        return turnout.rms_norm(x, self.weight, epsilon=self.epsilon, **options)

    def forward(self, x: Tensor, residual: Residual) -> tuple[Tensor, None]:
        """Of the model's last norm, whose sum nothing reads."""
        return self(x, **terms_of(residual)), None


def is_dense(layer: Any) -> bool:
    return type(layer.quant_method).__name__ == "UnquantizedLinearMethod"


def _is_in_fp8_blocks(layer: Any) -> bool:
    """Whether vLLM's kernel has left the checkpoint's layout as it is."""
    if type(layer.quant_method).__name__ != "Fp8LinearMethod" or not layer.quant_method.block_quant:
        return False
    if not isinstance(layer.quant_method.fp8_linear, Fp8BlockLinearKernel):
        return False
    values, scales, block = layer.weight, layer.weight_scale_inv, layer.quant_method.weight_block_size
    shape = sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)
    return (
        (values.dtype, values.shape, values.is_contiguous()) == (torch.float8_e4m3fn, shape, True)
        and (scales.dtype, scales.is_contiguous()) == (torch.float32, True)
        and list(scales.shape) == [math.ceil(size / step) for size, step in zip(shape, block, strict=True)]
        and block[1] % 32 == shape[1] % 32 == 0
    )


class Product:
    """One linear layer, or several with one input, whose outputs then lie side by side."""

    def __init__(self, *layers: Any) -> None:
        self._layers = layers
        self.is_dense = all(map(is_dense, layers))
        for layer in layers:
            expect(
                type(layer).__module__.startswith("vllm.") and not is_hooked(layer),
                "a linear layer is wrapped",
            )
            expect(not layer.skip_bias_add, "a linear layer leaves its bias to the model")
            expect(layer.bias is None or len(layers) == 1, "a projection of its MLA has a bias")
            if self.is_dense:
                weight = layer.weight
                expect(weight.dtype in _DTYPES and weight.dim() == 2, f"a linear layer is in {weight.dtype}")
                expect(weight.shape[1] % COLUMN_MULTIPLE == 0, f"a linear layer has {weight.shape[1]} inputs")
            else:
                expect(_is_in_fp8_blocks(layer), f"its linear layers use {type(layer.quant_method).__name__}")
        self.max_tokens = token_limit(HOPPER_TOKENS if self.is_dense else _FP8_TOKENS)

    def weights(self) -> list[turnout.Weight]:
        if not self.is_dense:
            return [
                turnout.Weight.fp8(
                    each.weight.data[None],
                    each.weight_scale_inv.data[None],
                    tuple(each.quant_method.weight_block_size),
                )
                for each in self._layers
            ]
        return [turnout.Weight.dense(each[None]) for each in self._matrices()]

    def _matrices(self) -> list[Tensor]:
        matrices = [each.weight.data for each in self._layers]
        whole = as_one_tensor(matrices) if len(matrices) > 1 else None
        return matrices if whole is None else [whole]

    def _by_gemm(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Of dense layers. A bias for each token is overwritten with the result."""
        first, *others = self._matrices()
        if others:
            return torch.cat([x @ each.T for each in (first, *others)], 1)
        if bias is not None and bias.dim() == 2:
            return bias.addmm_(x, first.T)
        return nn.functional.linear(x, first, bias)

    def __call__(self, x: Tensor, norm: Norm | None = None, **options: Any) -> Tensor:
        """A row-parallel layer's result is not yet reduced.

        The options are those of `turnout.linear`. Past `max_tokens` they are only the bias and the residuals.
        """
        layer = self._layers[0]
        # vLLM gives each rank a row-parallel layer's whole bias.
        if layer.bias is not None and not (hasattr(layer, "reduce_results") and layer.tp_rank > 0):
            options["bias"] = layer.bias
        if len(x) > self.max_tokens:
            bias = options.pop("bias", None)
            return self._by_gemm(x if norm is None else norm(x, **options), bias)
        first, *others = self.weights()
        if norm is not None:
            options |= {"norm": norm.weight, "epsilon": norm.epsilon}
        if not others:
            return ready_linear(x, first, **options)
        widths = [each.shape[1] for each in (first, *others)]
        out, normed = x.new_empty((len(x), sum(widths))), torch.empty_like(x)
        parts = out.split_with_sizes(widths, 1)
        ready_linear(x, first, normed=normed, out=parts[0], **options)
        for weight, part in zip(others, parts[1:], strict=True):
            ready_linear(normed, weight, out=part)
        return out

    def reduce(self, out: Tensor) -> Tensor:
        """A row-parallel layer's result."""
        layer = self._layers[0]
        return tensor_model_parallel_all_reduce(out) if layer.reduce_results and layer.tp_size > 1 else out
