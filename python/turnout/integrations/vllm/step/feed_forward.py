"""vLLM's MoE blocks and dense MLPs on Turnout's fused calls, from the norm before them on."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce

import turnout
from turnout._layers.joining import is_hooked
from turnout._layers.products import HOPPER_TOKENS
from turnout.integrations.vllm.moe import TurnoutMethod
from turnout.integrations.vllm.step.products import Norm, Product, expect, expect_class


class Mlp:
    """Two launches."""

    def __init__(self, module: Any) -> None:
        expect_class(module, "DeepseekV2MLP", "Qwen3MoeMLP", "Glm4MoeLiteMLP", "Glm4MoeMLP")
        expect(getattr(module, "expert_gate", None) is None, "its shared expert has a gate")
        expect(module.down_proj.bias is None, "an MLP has a bias")
        self.gate_up, self.down = Product(module.gate_up_proj), Product(module.down_proj)
        self.max_tokens = min(self.gate_up.max_tokens, self.down.max_tokens)

    def __call__(self, x: Tensor, norm: Norm, **residuals: Tensor) -> Tensor:
        return self.down.reduced(self.gate_up(x, norm, **residuals), activation="silu")


class Moe:
    """Three launches, and two more for a shared expert."""

    def __init__(self, module: Any) -> None:
        self._runner = runner = module.experts
        self._method = method = runner.routed_experts.quant_method
        expect(
            isinstance(method, TurnoutMethod) and method.is_monolithic, "Turnout does not route its tokens"
        )
        expect(not (is_hooked(runner) or is_hooked(runner.routed_experts)), "its experts have a hook")
        self._gate = module.gate if hasattr(module, "gate") else module.router
        expect(self._gate.is_unquantized, "its router is quantised")
        self._router = None if self._gate.weight.dtype == torch.float32 else Product(self._gate)
        shared = getattr(module, "shared_experts", None) or getattr(module, "shared_expert", None)
        self._shared = None if shared is None else Mlp(shared)
        self.max_tokens = min(
            (each.max_tokens for each in (self._router, self._shared) if each), default=HOPPER_TOKENS
        )

    def _logits(self, x: Tensor, norm: Norm, normed: Tensor, residuals: dict[str, Tensor]) -> Tensor:
        if self._router is not None:
            is_fp32 = self._gate.out_dtype == torch.float32
            return self._router(x, norm, normed=normed, fp32_out=is_fp32, **residuals)
        turnout.rms_norm(x, norm.weight, epsilon=norm.epsilon, out=normed, **residuals)
        logits: Tensor = self._gate(normed)[0]
        return logits

    def __call__(self, x: Tensor, norm: Norm, **residuals: Tensor) -> Tensor:
        runner, shared, normed = self._runner, self._shared, torch.empty_like(x)
        logits = self._logits(x, norm, normed, residuals)
        # Here, the shared expert's first weights load while the router runs.
        gate_up = None if shared is None else shared.gate_up(normed)
        out: Tensor = self._method.route_and_run(
            runner.routed_experts, normed, logits, runner.routed_scaling_factor
        )
        if shared is not None and gate_up is not None:
            out = shared.down(gate_up, activation="silu", bias=out)
        config = runner.moe_config
        is_partial = (config.tp_size > 1 or config.ep_size > 1) and not config.skip_final_all_reduce
        if is_partial:
            out = tensor_model_parallel_all_reduce(out)
        return out
