"""The model families, as data: where their tensors are, and which keys of config.json shape their layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Layout:
    """The names of one block's tensors, under `model.layers.{layer}.{block}.`."""

    block: str
    router: str
    gate_up: tuple[str, ...]
    """The gate's and the up projection's modules, or one with both. `{}` stands for the expert; without it
    the experts are the first dimension."""
    down: str
    bare: bool = False
    """Parameters of the experts' module (`down_proj`, `down_proj_bias`), not modules (`down_proj.weight`)."""
    transposed: bool = False
    """Unquantised matrices are [K, N]."""

    @property
    def stacked(self) -> bool:
        return "{}" not in self.down


@dataclasses.dataclass(frozen=True)
class Indexer:
    interleaved: bool
    """Its RoPE rotates neighbouring pairs, not the two halves."""
    shared: bool = False
    """A layer may reuse the choice of an earlier one."""


@dataclasses.dataclass(frozen=True)
class Family:
    layouts: tuple[Layout, ...]
    """The published layout first, then others that transformers or a quantiser saves."""
    block: str = "mlp"
    """The block's name in a transformers model."""
    intermediate: str = "moe_intermediate_size"
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The optional keys that this family reads, with the values that transformers gives them when absent."""
    allowed: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    """Keys that would change the maths, with the values that Turnout applies."""
    score: str = "softmax"
    epsilon: float = 0.0
    fp32_logits: bool = False
    selection_bias: str | None = None
    activation: str | None = None
    """Overrides `hidden_act`."""
    gate_layout: str = "separated"
    biased: bool = False
    """The router and both projections have biases."""
    shared: str | None = None
    shared_gate: str | None = None
    returns_scores: bool = False
    """The block in transformers returns a pair."""
    runs_as: str | None = None
    """The `model_type` whose classes run it, where transformers has none of its own."""
    written: Mapping[str, int] = dataclasses.field(default_factory=lambda: {"mxfp4": 0, "fp8": 0})
    """The formats that `turnout quantize` writes, each with the index of its layout."""
    transformers_reads_written: bool = True
    latent_attention: bool = False
    rope_interleave: tuple[bool, ...] = (True,)
    """The values of that key that the family's latent attention applies."""
    indexer: Indexer | None = None


SHARED_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

_SPLIT = ("experts.{}.gate_proj", "experts.{}.up_proj"), "experts.{}.down_proj"
_FUSED = ("experts.gate_up_proj",), "experts.down_proj"
_NUMBERED = ("experts.{}.w1", "experts.{}.w3"), "experts.{}.w2"
_USUAL = (Layout("mlp", "gate", *_SPLIT), Layout("mlp", "gate", *_FUSED, bare=True))

_QWEN = {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": []}
_QWEN2 = Family(
    _USUAL,
    defaults={**_QWEN, "shared_expert_intermediate_size": 5632},
    shared="shared_expert",
    shared_gate="shared_expert_gate",
)
_V3 = Family(
    _USUAL,
    defaults={
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
    },
    allowed={"topk_method": ("noaux_tc",)},
    score="sigmoid",
    epsilon=1e-20,
    fp32_logits=True,
    selection_bias="e_score_correction_bias",
    shared="shared_experts",
    latent_attention=True,
    rope_interleave=(True, False),
)


def _like(family: Family, **defaults: Any) -> Family:
    return dataclasses.replace(family, defaults={**family.defaults, **defaults})


def _sparse(family: Family, indexer: Indexer) -> Family:
    return dataclasses.replace(_like(family, mlp_layer_types=[]), rope_interleave=(True,), indexer=indexer)


FAMILIES: Mapping[str, Family] = {
    "deepseek_v2": Family(
        _USUAL,
        defaults={
            "norm_topk_prob": False,
            "topk_method": "greedy",
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
            "first_k_dense_replace": 0,
            "n_shared_experts": 2,
        },
        # transformers ignores norm_topk_prob here, and DeepSeek's own code does not.
        allowed={"topk_method": ("greedy", "group_limited_greedy"), "norm_topk_prob": (False,)},
        fp32_logits=True,
        shared="shared_experts",
        latent_attention=True,
    ),
    "deepseek_v3": _V3,
    "deepseek_v32": _sparse(_V3, Indexer(interleaved=False)),
    "glm4_moe": dataclasses.replace(
        _like(_V3, n_group=1, topk_group=1, routed_scaling_factor=1.0, first_k_dense_replace=1),
        latent_attention=False,
    ),
    "glm_moe_dsa": _sparse(
        _like(_V3, n_group=1, topk_group=1, rms_norm_eps=1e-5), Indexer(interleaved=True, shared=True)
    ),
    "gpt_oss": Family(
        (
            Layout("mlp", "router", *_FUSED, bare=True, transposed=True),
            Layout("mlp", "router", ("experts.{}.gate_up_proj",), "experts.{}.down_proj"),
        ),
        intermediate="intermediate_size",
        defaults={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        activation="swiglu_oai",
        gate_layout="interleaved",
        biased=True,
        returns_scores=True,
        written={"mxfp4": 0},
    ),
    "granitemoe": Family(
        (
            Layout("block_sparse_moe", "router.layer", ("input_linear",), "output_linear"),
            Layout("block_sparse_moe", "router", *_FUSED, bare=True),
            Layout("block_sparse_moe", "router.layer", *_SPLIT),
            Layout("block_sparse_moe", "router.layer", *_NUMBERED),
        ),
        block="block_sparse_moe",
        intermediate="intermediate_size",
        # vLLM reads this family's scales in the third layout, and transformers in none.
        written={"mxfp4": 2, "fp8": 2},
        transformers_reads_written=False,
    ),
    "kimi_k2": dataclasses.replace(_V3, runs_as="deepseek_v3"),
    "mixtral": Family(
        (Layout("block_sparse_moe", "gate", *_NUMBERED), *_USUAL),
        intermediate="intermediate_size",
    ),
    "olmoe": Family(_USUAL, intermediate="intermediate_size", defaults={"norm_topk_prob": False}),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": Family(_USUAL, defaults=_QWEN),
}

# transformers' names for `hidden_act`.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
