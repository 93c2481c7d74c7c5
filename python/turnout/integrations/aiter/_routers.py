"""The routers. Most write to the caller's tensors, which may be columns of wider ones."""

import torch
from torch import Tensor

import turnout

_SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid", "softmax": "softmax"}


def topk_gating(
    topk_weights: Tensor,
    topk_indices: Tensor,
    gating_output: Tensor,
    correction_bias: Tensor | None = None,
    need_renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    score_func: str = "sqrtsoftplus",
    num_shared_experts: int = 0,
) -> None:
    """The last `num_shared_experts` logits are not routed. Their sigmoids follow the routed weights."""
    if score_func not in _SCORES:
        raise ValueError(f"topk_gating: score_func is {score_func!r}; expected one of {list(_SCORES)}.")
    top_k, routed = topk_indices.shape[1], gating_output.shape[1] - num_shared_experts
    if num_shared_experts and not 0 < num_shared_experts <= topk_weights.shape[1] - top_k:
        raise ValueError(
            f"num_shared_experts is {num_shared_experts}; expected at most the "
            f"{topk_weights.shape[1] - top_k} columns that topk_weights has beyond those of topk_indices."
        )
    turnout.route(
        gating_output[:, :routed],
        top_k,
        score=_SCORES[score_func],
        normalize=need_renorm,
        # AITER takes an empty bias for none.
        bias=None if correction_bias is None or not correction_bias.numel() else correction_bias.float(),
        scale=routed_scaling_factor,
        out=(topk_indices, topk_weights[:, :top_k]),
    )
    if num_shared_experts:
        topk_weights[:, top_k : top_k + num_shared_experts] = gating_output[:, routed:].float().sigmoid()


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    """The last `num_shared_experts` logits are not routed. Their sigmoids may follow the routed weights."""
    if shared_expert_scoring_func not in ("", "sigmoid"):
        raise ValueError(
            f"topk_softmax: shared_expert_scoring_func is {shared_expert_scoring_func!r}; "
            "expected 'sigmoid' or ''."
        )
    tokens, top_k = topk_indices.shape
    if shared_expert_scoring_func:
        gating = topk_weights, topk_indices, gating_output
        topk_gating(*gating, None, need_renorm, 1.0, "softmax", num_shared_experts)
    else:
        routed = gating_output[:, : gating_output.shape[1] - num_shared_experts]
        topk_gating(topk_weights, topk_indices, routed, None, need_renorm, 1.0, "softmax")
    slots = torch.arange(top_k * tokens, dtype=torch.int32, device=gating_output.device)
    token_expert_indices.copy_(slots.view(top_k, tokens).T)


def topk_sigmoid(topk_weights: Tensor, topk_indices: Tensor, gating_output: Tensor) -> None:
    out = topk_indices, topk_weights
    turnout.route(gating_output, topk_indices.shape[1], score="sigmoid", normalize=False, out=out)


def grouped_topk(
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    if isinstance(is_softmax, str):  # It was once a name, and "sigmoid" is true.
        raise TypeError(f"grouped_topk: is_softmax is {is_softmax!r}; expected a bool.")
    turnout.route(
        gating_output,
        topk_ids.shape[1],
        score="softmax" if is_softmax else "sigmoid",
        normalize=need_renorm,
        groups=num_expert_group,
        top_groups=topk_group,
        scale=routed_scaling_factor,
        out=(topk_ids, topk_weights),
    )


def biased_grouped_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    turnout.route(
        gating_output,
        topk_ids.shape[1],
        score="sigmoid",
        normalize=need_renorm,
        bias=correction_bias.float(),
        groups=num_expert_group,
        top_groups=topk_group,
        scale=routed_scaling_factor,
        out=(topk_ids, topk_weights),
    )


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (weights, ids)."""
    tokens = len(gating_output)
    if topk_ids is None:
        topk_ids = gating_output.new_empty((tokens, topk), dtype=torch.int32)
    if topk_weights is None:
        topk_weights = gating_output.new_empty((tokens, topk), dtype=torch.float32)
    out = topk_ids[:tokens], topk_weights[:tokens]
    ids, weights = turnout.route(gating_output, topk, normalize=renormalize, out=out)
    return weights, ids
