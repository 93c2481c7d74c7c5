"""The method by which an SGLang `FusedMoE` holds and runs its experts on Turnout."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.moe.utils import RegisteredMoeRunnerBackend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.utils.common import set_weight_attrs
from sglang.srt.runtime_context import get_exec, get_model, get_parallel
from torch import Tensor

import turnout
from turnout.integrations._moe import activations
from turnout.integrations._moe.parameters import Layout
from turnout.integrations._moe.schemes import DENSE, GLOBAL_DIVISOR, MXFP4, Scheme, UnsupportedError
from turnout.integrations.sglang.schemes import scheme_of

# A model hands its experts' back end to its router. This one says that they can route by themselves.
TAKES_LOGITS = RegisteredMoeRunnerBackend("turnout")


def _activation_options(arguments: Any) -> dict[str, Any]:
    """As SGLang's Triton kernels read these arguments."""
    name, alpha, limit = arguments.activation, arguments.gemm1_alpha, arguments.gemm1_clamp_limit
    if (name, arguments.is_gated) == ("silu", True) and alpha is not None and limit is not None:
        name = "swigluoai" if arguments.gate_up_interleaved else "swigluoai_uninterleave"
        return activations.options(
            name, alpha, 1 if arguments.gemm1_beta is None else arguments.gemm1_beta, limit
        )
    if alpha is not None or limit is not None:
        raise UnsupportedError(f"its {name} has alpha {alpha} and limit {limit}")
    name = name if arguments.is_gated else f"{name}_no_mul"
    return activations.options(name, None, arguments.gemm1_beta, arguments.swiglu_limit)


def _input_precision(scheme: Scheme) -> str:
    """That of SGLang's own kernels."""
    return "fp8" if scheme.format == "fp8" and scheme.quantizes_inputs else "native"


def _routes_are_watched() -> bool:
    """Whether SGLang's router records its choices, or replaces them."""
    return bool(
        get_exec().moe.expert_distribution_recorder_mode
        or get_exec().features.enable_return_routed_experts
        or envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get()
        or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    )


class TurnoutMethod(FusedMoEMethodBase):
    """Keeps the experts as the checkpoint has them, and runs them where SGLang's loaders put them."""

    def __init__(self, layer: FusedMoE, arguments: Any) -> None:
        """`arguments` are those of the layer's constructor, which has not run yet."""
        scheme = scheme_of(arguments.quant_config, layer, arguments.prefix)
        self._options = _activation_options(arguments)
        self._options["input_precision"] = _input_precision(scheme)
        # gpt-oss's loaders pass all experts at once, in one of two formats.
        self._is_stacked = self._options["gate_layout"] == "interleaved"
        if self._is_stacked and scheme not in (DENSE, MXFP4):
            raise UnsupportedError(f"gpt-oss's loader places this {scheme.format} only for SGLang's kernels")
        if scheme.static_inputs and get_exec().moe.enable_eplb:
            raise UnsupportedError("load balancing would not move its static input scales")
        ranks = get_parallel().moe_tp_size
        self.layout = Layout.of(
            scheme,
            arguments.hidden_size,
            arguments.intermediate_size // ranks,
            ranks,
            self._options["gate_layout"],
        )
        self.layout.check_sizes(arguments.num_experts, arguments.top_k, only_tuned=True)
        self._call_options: dict[str, Any] = {
            "gate_input": arguments.apply_router_weight_on_input,
            "batch_invariant": get_exec().deterministic.enable_deterministic_inference,
        }
        self._scale = 1.0 if arguments.routed_scaling_factor is None else arguments.routed_scaling_factor
        self._has_real_weights = get_model().load_format != "dummy"
        self._experts: turnout.Experts | None = None
        self._addresses: list[int] = []

    def create_weights(
        self, layer: FusedMoE, num_experts: int, params_dtype: torch.dtype, weight_loader: Any, **_: Any
    ) -> None:
        scheme = self.layout.scheme
        if not self._is_stacked and scheme != DENSE:
            weight_loader = functools.partial(self._load, layer, weight_loader)
        for name, tensor in self.layout.allocate(num_experts, params_dtype, layer.with_bias).items():
            parameter = torch.nn.Parameter(tensor, requires_grad=False)
            scaling = "tensor" if name.partition("_")[2] == scheme.global_scale_name else scheme.scaling
            set_weight_attrs(parameter, {"weight_loader": weight_loader, "quant_method": scaling})
            layer.register_parameter(name.replace("_bias", "_weight_bias"), parameter)

    def _load(
        self,
        layer: FusedMoE,
        stock: Callable[..., None],
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
    ) -> None:
        if weight_name.endswith(self.layout.scheme.unused):
            return
        if weight_name.endswith(GLOBAL_DIVISOR):
            loaded_weight = 1 / loaded_weight.float()
        elif "input_scale" in weight_name and param.dim() == 2:
            # SGLang would let the later of the gate's and the up projection's overwrite the other.
            param = param.data[int(shard_id == "w3")]
        else:
            whole = layer.intermediate_size_per_partition * layer.moe_tp_size
            loaded_weight = self.layout.fit(weight_name, loaded_weight, shard_id == "w2", whole, param.device)
        stock(param, loaded_weight, weight_name, shard_id, expert_id)

    def create_moe_runner(self, layer: FusedMoE, moe_runner_config: Any) -> None:
        """`apply` calls Turnout itself."""

    def get_moe_runner_backend(self, layer: FusedMoE) -> RegisteredMoeRunnerBackend | None:
        """SGLang makes ids local, and adds the shared experts' slots, only after its own router."""
        is_whole = layer.moe_ep_size == 1 and not layer.num_fused_shared_experts
        return TAKES_LOGITS if is_whole and not _routes_are_watched() else None

    def process_weights_after_loading(self, layer: FusedMoE) -> None:
        if self._has_real_weights:
            first = layer.moe_ep_rank * (layer.num_local_experts - layer.num_fused_shared_experts)
            self.layout.check_scales(
                layer, ("gate_proj", "up_proj", "down_proj"), lambda local: first + local
            )
        self.layout.merge_input_scales(layer)

    def experts(self, layer: FusedMoE) -> turnout.Experts:
        # Offloading moves some or all of a layer's parameters between calls.
        addresses = [parameter.data_ptr() for parameter in layer.parameters(recurse=False)]
        if self._experts is None or addresses != self._addresses:
            self._experts = self.layout.experts(
                layer, "weight_bias" if layer.with_bias else None, **self._options
            )
            self._addresses = addresses
        return self._experts

    def apply(self, layer: FusedMoE, dispatch_output: Any) -> StandardCombineInput:
        x, routes, experts = dispatch_output.hidden_states, dispatch_output.topk_output, self.experts(layer)
        if TopKOutputChecker.format_is_bypassed(routes):
            if routes.num_token_non_padded is None and routes.expert_location_dispatch_info is None:
                router, logits = routes.topk_config, routes.router_logits
                options: dict[str, Any] = {"normalize": bool(router.renormalize), "scale": self._scale}
                options |= self._call_options
                return StandardCombineInput(
                    turnout.moe_from_logits(x, experts, logits, router.top_k, **options)
                )
            routes = routes.to_standard()
        gates = routes.topk_weights if self._scale == 1 else routes.topk_weights * self._scale
        return StandardCombineInput(turnout.moe(x, experts, routes.topk_ids, gates, **self._call_options))
