"""vLLM's own MoE layer on one of its back ends, so that vLLM pads, repacks and launches as when it serves."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from turnout._weights.experts import Experts
from turnout.bench.timing import Step, round_up
from turnout.bench.workload import Call

FUSED_MOE = "vllm.model_executor.layers.fused_moe"
QUANTIZATION = "vllm.model_executor.layers.quantization"
_ONE_RANK = SimpleNamespace(world_size=1, rank_in_group=0)


class VllmLayers:
    """A layer for each copy of the weights. `backend` is a value of vLLM's `--moe-backend`.

    The hidden and intermediate sizes are first padded to a `multiple`, for a back end that vLLM does not pad.
    """

    def __init__(self, copies: list[Experts], top_k: int, backend: str, multiple: int = 1) -> None:
        settings, workspace = import_module("vllm.config"), import_module("vllm.v1.worker.workspace")
        self._device = copies[0].device
        self._config = settings.VllmConfig(kernel_config=settings.KernelConfig(moe_backend=backend))
        self._config.device_config.device = self._device
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(self._device)
        # Its FP8 method asks for the size of a process group, which would need sockets to make.
        alone = mock.patch("vllm.distributed.parallel_state.get_tp_group", return_value=_ONE_RANK)
        with settings.set_current_vllm_config(self._config), alone, self._device, torch.no_grad():
            self.layers = [
                _layer(each, top_k, f"model.layers.{number}.mlp.experts", multiple)
                for number, each in enumerate(copies)
            ]

    @contextlib.contextmanager
    def running(self, calls: list[Call]) -> Iterator[Step]:
        """The steps work only inside this. The padding of x is not timed."""
        hidden = calls[0].x.shape[1]
        padding = self.layers[0].hidden_size - hidden
        inputs = [torch.nn.functional.pad(call.x, (0, padding)) if padding else call.x for call in calls]

        def step(number: int) -> Tensor:
            ids, gates = calls[number].choices
            out: Tensor = self.layers[number % len(self.layers)].forward_modular(inputs[number], gates, ids)
            return out[:, :hidden]

        with (
            import_module("vllm.config").set_current_vllm_config(self._config),
            import_module("vllm.forward_context").set_forward_context(None, self._config),
        ):
            yield step


def _layer(experts: Experts, top_k: int, name: str, multiple: int) -> Any:
    is_gpt_oss = experts.activation == "swiglu_oai"
    layer = (
        import_module(f"{FUSED_MOE}.layer")
        .FusedMoEFactory(
            experts.count,
            top_k,
            round_up(experts.hidden, multiple),
            round_up(experts.intermediate, multiple),
            params_dtype=torch.bfloat16,
            quant_config=_quantization(experts, is_gpt_oss),
            prefix=name,
            activation="swigluoai" if is_gpt_oss else "silu",
            swiglu_limit=None if is_gpt_oss else experts.limit,
            has_bias=is_gpt_oss,
            **dict.fromkeys(("tp_size", "dp_size", "pcp_size"), 1),
        )
        .routed_experts
    )
    scale = "weight_scale_inv" if experts.down.format == "fp8" else "weight_scale"
    for prefix, weight, bias, halves in (
        ("w13", experts.gate_up, experts.gate_up_bias, 2 if experts.gate_layout == "separated" else 1),
        ("w2", experts.down, experts.down_bias, 1),
    ):
        for suffix, tensor in (("weight", weight.values.flatten(2)), (scale, weight.scales), ("bias", bias)):
            if tensor is not None:
                _fill(getattr(layer, f"{prefix}_{suffix}").data, tensor, halves)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def _quantization(experts: Experts, is_gpt_oss: bool) -> Any:
    if experts.down.format == "fp8":
        return import_module(f"{QUANTIZATION}.fp8").Fp8Config(weight_block_size=list(experts.down.block))
    if experts.down.format == "mxfp4":
        mxfp4 = import_module(f"{QUANTIZATION}.mxfp4")
        return mxfp4.GptOssMxfp4Config() if is_gpt_oss else mxfp4.Mxfp4Config()
    return None


def _fill(parameter: Tensor, tensor: Tensor, halves: int) -> None:
    """The parameter may be padded. Where gate and up are `halves` of the rows, each has its own padding."""
    stored = tensor.view(torch.uint8) if parameter.dtype == torch.uint8 else tensor
    source, target = (each.unflatten(1, (halves, -1)) for each in (stored, parameter.zero_()))
    target[tuple(map(slice, source.shape))] = source
