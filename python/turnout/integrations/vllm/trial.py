"""Tries the plugin on a release that it was not tested on: two small layers of vLLM's, against float64."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata

import turnout
from turnout import _reference
from turnout.integrations.vllm import release
from turnout.integrations.vllm.attention import SplitPagedBackend
from turnout.integrations.vllm.policy import logger

_TOLERANCE = 1e-2
_has_begun = False


def run_if_untested() -> None:
    """Call this while vLLM builds a model, since only then has the process a device."""
    global _has_begun
    if _has_begun or release.is_tested():
        return
    # The trial's own layers come back here.
    _has_begun = True
    try:
        for name, case in (("a small MoE layer", _moe), ("a small attention layer", _attention)):
            with release.refusing_what_moved(name):
                _check(case)
    except RuntimeError:
        _has_begun = False
        raise
    logger.info(
        "Turnout was not tested on vLLM %s, but passed a trial against its reference.", release.installed()
    )


def _check(case: Any) -> None:
    config, device = VllmConfig(), torch.device(current_platform.device_type)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, torch.bfloat16)

    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), device, torch.no_grad():
        actual, expected = case(config, normal)
    if (error := _reference.row_error(actual, expected)) > _TOLERANCE:
        raise ValueError(f"its output is {error:.2g} from the reference; expected at most {_TOLERANCE}")


def _moe(config: Any, normal: Any) -> tuple[Tensor, Tensor]:
    count, top_k, size, tokens = 4, 2, 128, 5
    layer = FusedMoEFactory(
        count, top_k, size, size, tp_size=1, dp_size=1, pcp_size=1, prefix="trial.experts"
    )
    method = layer.routed_experts.quant_method
    if not type(method).__module__.startswith("turnout."):
        raise ValueError(f"its method is {type(method).__name__}; expected Turnout's")
    parts = {part: normal(count, size, size) * size**-0.5 for part in ("gate", "up", "down")}
    stored = [(f"{e}.{part}_proj.weight", parts[part][e]) for part in parts for e in range(count)]
    list(layer.load_weights(stored))
    method.process_weights_after_loading(layer.routed_experts)
    x, logits = normal(tokens, size), normal(tokens, count)
    with set_forward_context(None, config):
        actual = layer(x.clone(), logits)
    gate_up = torch.cat((parts["gate"], parts["up"]), 1)
    experts = turnout.Experts(turnout.Weight.dense(gate_up), turnout.Weight.dense(parts["down"]))
    best, ids = logits.float().topk(top_k)
    with torch.device("cpu"):
        return actual, _reference.moe(x, experts, ids, best.softmax(1))


def _attention(config: Any, normal: Any) -> tuple[Tensor, Tensor]:
    heads, size, window, tokens, name = 2, 64, 12, 20, "trial.attention"
    options = {"cache_config": CacheConfig(cache_dtype="bfloat16"), "per_layer_sliding_window": window}
    layer = Attention(heads, size, size**-0.5, prefix=name, attn_backend=SplitPagedBackend, **options)
    spec = SplitPagedBackend.customize_spec(layer.get_kv_cache_config(config).spec)
    page, content = spec.block_size, spec.state_content_size_bytes // spec.dtype.itemsize
    layer.bind_kv_cache(normal(3, page, spec.num_heads, content).transpose(1, 2))

    positions, table = torch.arange(tokens), torch.tensor([[2, 1]], dtype=torch.int32)
    starts = torch.tensor([0, tokens], dtype=torch.int32)
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts.cpu(),
        seq_lens=starts[1:].clone(),
        num_reqs=1,
        num_actual_tokens=tokens,
        max_query_len=tokens,
        max_seq_len=tokens,
        block_table_tensor=table,
        slot_mapping=table[0, positions // page] * page + positions % page,
    )
    batch = SplitPagedBackend.get_builder_cls()(spec, [name], config, table.device).build(0, common)
    q, k, v = normal(3, tokens, heads, size)
    with set_forward_context({name: batch}, config, slot_mapping={name: common.slot_mapping}):
        actual = layer(q.flatten(1), k.flatten(1), v.flatten(1))

    behind = positions[:, None] - positions
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) * size**-0.5
    weights = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf).softmax(2)
    return actual, torch.einsum("hqk,khd->qhd", weights, v.double()).flatten(1)
