"""vLLM's MoE layers on Turnout. Importing this replaces `RoutedExperts` and `MoERunner`."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.moe_output import UnfinalizedMoEOutput
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.utils import set_weight_attrs
from vllm.platforms import current_platform

import turnout
from turnout.integrations._moe import activations
from turnout.integrations._moe.parameters import Layout
from turnout.integrations._moe.schemes import GLOBAL_DIVISOR, Scheme, UnsupportedError
from turnout.integrations.vllm import eligibility, modular, policy, private, trial
from turnout.integrations.vllm.policy import logger
from turnout.integrations.vllm.schemes import scheme_of


def _activation_options(config: FusedMoEConfig) -> dict[str, Any]:
    situ = config.activation_situ_beta, config.activation_situ_linear_beta
    return activations.options(
        config.activation.value, config.swiglu_alpha, config.swiglu_beta, config.swiglu_limit, situ
    )


def _usual_precision(scheme: Scheme) -> str:
    """That of vLLM's own kernels on Hopper, which are the faster in prefill with FP8 on both sides."""
    is_w8a8 = scheme.format == "fp8" and scheme.quantizes_inputs
    return "fp8" if is_w8a8 and current_platform.is_cuda_alike() else "native"


def _stored_expert(layer: RoutedExperts, local: int) -> int:
    expert: int = local if layer.expert_map is None else layer.expert_map.tolist().index(local)
    # Load balancing's redundant experts start as copies of the first ones.
    return expert % int(layer.moe_config.num_logical_experts)


class TurnoutMethod(FusedMoEMethodBase):
    """Keeps the experts as the checkpoint has them, and runs them where vLLM's loaders put them."""

    def __init__(self, layer: RoutedExperts) -> None:
        config = layer.moe_config
        super().__init__(config)
        eligibility.check_deployment(layer)
        scheme = scheme_of(layer)
        eligibility.check_scheme(config, scheme)
        modular.check(config)
        self._options = _activation_options(config)
        asked = policy.settings().get("input_precision")
        precision = asked or _usual_precision(scheme)
        self._options["input_precision"] = "native" if scheme.format == "dense" else precision
        has_static_inputs = scheme.static_inputs and self._options["input_precision"] == "fp8"
        # Tokens that travel in FP8 may be rounded twice, so the user must ask for that.
        self._takes_fp8 = asked == self._options["input_precision"] == "fp8" and not has_static_inputs
        if has_static_inputs and config.moe_parallel_config.enable_eplb:
            raise UnsupportedError("load balancing would not move its static input scales")
        self.layout = Layout.of(
            scheme,
            config.hidden_dim,
            config.intermediate_size_per_partition,
            config.tp_size,
            self._options["gate_layout"],
        )
        eligibility.check_sizes(config, self.layout)
        # gpt-oss's Quark loader shards by this name.
        self.weight_dtype = scheme.format
        # The keywords of `turnout.route`, if it routes as the layer's router does.
        self.routing: dict[str, Any] | None = None
        self._call_options = {
            "gate_input": layer.apply_router_weight_on_input,
            "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        }
        self._has_real_weights = get_current_vllm_config().load_config.load_format != "dummy"
        self._has_bias = config.has_bias
        self._experts: turnout.Experts | None = None
        self._addresses: list[int] = []
        self.moe_kernel: Any = None

    @property
    def is_monolithic(self) -> bool:
        return self.routing is not None

    @property
    def supports_eplb(self) -> bool:
        """Load balancing overwrites the parameters in place, and Turnout keeps nothing derived from them."""
        return True

    def maybe_roundup_sizes(self, *sizes: Any) -> tuple[int, int]:
        """An all-to-all back end may need wider rows than the weights have."""
        return super().maybe_roundup_sizes(*sizes)[0], self.layout.intermediate

    def create_weights(
        self, layer: RoutedExperts, num_experts: int, params_dtype: torch.dtype, weight_loader: Any, **_: Any
    ) -> None:
        for name, tensor in self.layout.allocate(num_experts, params_dtype, self.moe.has_bias).items():
            parameter = torch.nn.Parameter(tensor, requires_grad=False)
            scheme = self.layout.scheme
            scaling = "tensor" if name.partition("_")[2] == scheme.global_scale_name else scheme.scaling
            set_weight_attrs(parameter, {"weight_loader": weight_loader, "quant_method": scaling})
            layer.register_parameter(name, parameter)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        # Borrowing waits for the first call: during a reload these parameters are temporary.
        self._experts = None
        if self._has_real_weights:
            names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            self.layout.check_scales(layer, names, functools.partial(_stored_expert, layer))
            if self.layout.scheme.may_have_bias:
                self._has_bias |= bool(layer.w13_bias.any() or layer.w2_bias.any())
        self.layout.merge_input_scales(layer)
        if self.moe_kernel is None and modular.is_needed(self.moe):
            self.moe_kernel = modular.kernel(layer, functools.partial(self.experts, layer), self._takes_fp8)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """That describes a layer to vLLM's own kernels."""

    def experts(self, layer: RoutedExperts) -> turnout.Experts:
        # Offloading moves some or all of a layer's parameters between calls.
        addresses = [parameter.data_ptr() for parameter in layer.parameters(recurse=False)]
        if (expert_map := layer.expert_map) is not None:
            addresses.append(expert_map.data_ptr())
        if self._experts is None or addresses != self._addresses:
            bias_name = "bias" if self._has_bias else None
            self._experts = self.layout.experts(layer, bias_name, expert_map=expert_map, **self._options)
            self._addresses = addresses
        return self._experts

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor | UnfinalizedMoEOutput:
        """The runner computes the shared experts, unless a back end can do so while tokens travel."""
        experts = self.experts(layer)
        if self.moe_kernel is not None:
            return self.moe_kernel.apply(
                x,
                experts.gate_up.values,
                experts.down.values,
                topk_weights,
                topk_ids,
                layer.activation,
                layer.global_num_experts,
                layer.expert_map,
                layer.apply_router_weight_on_input,
                **shared,
            )
        run = modular.uncombined if self.moe.should_defer_moe_finalize(x.shape[0]) else turnout.moe
        return run(x, experts, topk_ids, topk_weights, **self._call_options)

    def apply_monolithic(
        self, layer: RoutedExperts, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor | UnfinalizedMoEOutput:
        if self.moe.should_defer_moe_finalize(x.shape[0]):
            ids, gates = turnout.route(router_logits, layer.top_k, **self._routing_of(layer, len(x)))
            # vLLM expects gates in x's dtype from experts that route.
            return self.apply(layer, x, gates.to(x.dtype), ids)
        return self.route_and_run(layer, x, router_logits)

    def route_and_run(self, layer: RoutedExperts, x: Tensor, logits: Tensor, scale: float = 1.0) -> Tensor:
        """`scale` multiplies the gates."""
        options = self.options_of(layer, len(x), scale)
        return turnout.moe_from_logits(x, self.experts(layer), logits, layer.top_k, **options)

    def options_of(self, layer: RoutedExperts, tokens: int, scale: float) -> dict[str, Any]:
        """The keywords of `moe_from_logits`."""
        routing = self._routing_of(layer, tokens)
        return routing | {"scale": routing["scale"] * scale} | self._call_options

    def _routing_of(self, layer: RoutedExperts, tokens: int) -> dict[str, Any]:
        assert self.routing is not None
        bias = layer.e_score_correction_bias
        return self.routing | {
            "bias": None if bias is None else bias.float(),
            # A graph's spare rows would each have experts read for them.
            "padding": get_moe_padding_mask(tokens),
        }


def _method_for(layer: RoutedExperts) -> TurnoutMethod | None:
    trial.run_if_untested()
    try:
        method = TurnoutMethod(layer)
    except UnsupportedError as reason:
        logger.warning_once("A MoE layer stays on vLLM's kernels, not Turnout's: %s.", str(reason))
        return None
    is_quark = layer.quant_config is not None and layer.quant_config.get_name() == "quark"
    if is_quark and layer.use_ep and layer.activation.value == "swigluoai":
        # Imported late, to spare every other model the import of gpt-oss.
        from turnout.integrations.vllm import quark_gpt_oss

        quark_gpt_oss.patch_loader()
    logger.info_once("Turnout runs the %s experts.", method.layout.scheme.format)
    return method


private.choose_moe_method_first(_method_for)


@RoutedExperts.register_oot
class TurnoutRoutedExperts(RoutedExperts):
    def weight_loader(
        self,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> Any:
        method = self.quant_method
        if isinstance(method, TurnoutMethod):
            if weight_name.endswith(method.layout.scheme.unused):
                return True if return_success else None
            if weight_name.endswith(GLOBAL_DIVISOR):
                loaded_weight = 1 / loaded_weight.float()
            elif "input_scale" in weight_name and param.dim() == 2:
                # vLLM would let the later of the gate's and the up projection's overwrite the other.
                param = param.data[int(shard_id == "w3")]
            elif method.weight_dtype != "int4" or self.expert_map_manager.map_global_to_local(expert_id) >= 0:
                whole = self.moe_config.intermediate_size
                loaded_weight = method.layout.fit(
                    weight_name, loaded_weight, shard_id == "w2", whole, param.device
                )
        return super().weight_loader(param, loaded_weight, weight_name, shard_id, expert_id, return_success)

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]


def _route_options(router: Any) -> dict[str, Any] | None:
    """None for a router that does something `turnout.route` does not, or whose choices vLLM records."""
    kind = type(router)
    if (
        kind not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter)
        or router.eplb_state is not None
        or private.routes_by_token_id(router)
        or get_current_vllm_config().aux_output_config.enable_return_routed_experts
    ):
        return None
    options = {
        "score": router.scoring_func.replace("sqrtsoftplus", "sqrt_softplus"),
        "normalize": router.renormalize,
        "scale": getattr(router, "routed_scaling_factor", 1.0),
    }
    if kind is GroupedTopKRouter:
        experts, groups = router.global_num_experts, router.num_expert_group
        if experts <= groups or experts % groups:
            return None
        # As in DeepSeek's own router.
        options |= {"groups": groups, "top_groups": router.topk_group, "epsilon": 1e-20}
    return options


@MoERunner.register_oot
class TurnoutRunner(MoERunner):
    """Only the runner sees both the router and the experts, which Turnout can run in one launch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        method = self.routed_experts.quant_method
        bias = getattr(self.router, "e_score_correction_bias", None)
        # Tokens that travel are routed first.
        can_fuse = isinstance(method, TurnoutMethod) and not modular.is_needed(self.moe_config)
        if can_fuse and bias is self.routed_experts.e_score_correction_bias:
            method.routing = _route_options(self.router)
