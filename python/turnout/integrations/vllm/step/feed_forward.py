"""vLLM's MoE blocks and dense MLPs on Turnout's fused calls, from the norm before them on."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce

import turnout
from turnout._layers.joining import is_hooked
from turnout._layers.products import HOPPER_TOKENS
from turnout._layers.routed_token import try_routed_token
from turnout.integrations.vllm.moe import TurnoutMethod
from turnout.integrations.vllm.step.products import Norm, Product, expect, expect_class, token_limit


class Mlp:
    """Two launches."""

    def __init__(self, module: Any) -> None:
        expect_class(module, "DeepseekV2MLP", "Qwen3MoeMLP", "Glm4MoeLiteMLP", "Glm4MoeMLP")
        expect(getattr(module, "expert_gate", None) is None, "its shared expert has a gate")
        expect(module.down_proj.bias is None, "an MLP has a bias")
        self.gate_up, self.down = Product(module.gate_up_proj), Product(module.down_proj)
        self._activation = module.act_fn
        self.max_tokens = min(self.gate_up.max_tokens, self.down.max_tokens)

    def __call__(self, x: Tensor, norm: Norm, **residuals: Tensor) -> Tensor:
        return self.down.reduce(self.finish(self.gate_up(x, norm, **residuals)))

    def as_expert(self) -> turnout.Experts | None:
        """If it is dense."""
        if not (self.gate_up.is_dense and self.down.is_dense):
            return None
        return turnout.Experts(*self.gate_up.weights(), *self.down.weights())

    def finish(self, gate_up: Tensor, **options: Any) -> Tensor:
        if len(gate_up) <= self.down.max_tokens:
            return self.down(gate_up, activation="silu", **options)
        # Its plain forward is PyTorch's, which is meant to be compiled.
        activate = self._activation.forward_cuda if gate_up.is_cuda else self._activation
        return self.down(activate(gate_up), **options)


class Moe:
    """Three launches, or two for one token. A shared expert takes two more, but not for one token in bf16."""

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
        self._has_fp32_logits = self._gate.out_dtype == torch.float32
        shared = getattr(module, "shared_experts", None) or getattr(module, "shared_expert", None)
        self._shared = None if shared is None else Mlp(shared)
        self.max_tokens = min(
            (each.max_tokens for each in (self._router, self._shared) if each),
            default=token_limit(HOPPER_TOKENS),
        )

    def _logits(self, x: Tensor, norm: Norm, normed: Tensor, residuals: dict[str, Tensor]) -> Tensor:
        if self._router is not None and len(x) <= self._router.max_tokens:
            return self._router(x, norm, normed=normed, fp32_out=self._has_fp32_logits, **residuals)
        norm(x, out=normed, **residuals)
        logits: Tensor = self._gate(normed)[0] if self._gate.return_bias else self._gate(normed)
        return logits

    def _single_token(
        self, x: Tensor, norm: Norm, residual: Tensor, summed: Tensor | None = None
    ) -> Tensor | None:
        if len(x) != 1:
            return None
        gate, method, layer = self._gate, self._method, self._runner.routed_experts
        logits = x.new_empty((1, len(gate.weight)), dtype=torch.float32 if self._has_fp32_logits else x.dtype)
        normed, out, shared = torch.empty_like(x), torch.empty_like(x), self._shared
        inputs = x, (norm.weight, norm.epsilon), (residual, summed), (gate.weight, gate.bias)
        options = method.options_of(layer, 1, self._runner.routed_scaling_factor)
        attempt = partial(
            try_routed_token, *inputs, method.experts(layer), layer.top_k, (normed, logits, out)
        )
        gate_up: list[Tensor] = []
        if shared is not None:
            if (expert := shared.as_expert()) is not None and attempt(shared=expert, **options):
                return out
            options["after_router"] = lambda: gate_up.append(shared.gate_up(normed))
        if not attempt(**options):
            return None
        return out if shared is None else shared.finish(*gate_up, bias=out)

    def _call_by_call(self, x: Tensor, norm: Norm, residuals: dict[str, Tensor]) -> Tensor:
        runner, shared, normed = self._runner, self._shared, torch.empty_like(x)
        logits = self._logits(x, norm, normed, residuals)
        # Here, the shared expert's first weights load while the router runs. A large batch saves the memory.
        gate_up = shared.gate_up(normed) if shared is not None and len(x) <= self.max_tokens else None
        out: Tensor = self._method.route_and_run(
            runner.routed_experts, normed, logits, runner.routed_scaling_factor
        )
        if shared is None:
            return out
        return shared.finish(shared.gate_up(normed) if gate_up is None else gate_up, bias=out)

    def __call__(self, x: Tensor, norm: Norm, **residuals: Tensor) -> Tensor:
        out = self._single_token(x, norm, **residuals)
        if out is None:
            out = self._call_by_call(x, norm, residuals)
        config = self._runner.moe_config
        if (config.tp_size > 1 or config.ep_size > 1) and not config.skip_final_all_reduce:
            out = tensor_model_parallel_all_reduce(out)
        return out
