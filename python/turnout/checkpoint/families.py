"""The model families, as data: where their tensors are, and which keys of config.json shape their layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Layout:
    """The names of one block's tensors, under `model.layers.{layer}.{block}.`."""

    block: str
    """Empty where the router and the experts are the decoder layer's own modules."""
    router: str
    gate_up: tuple[str, ...]
    """The gate's and the up projection's modules, or one with both. `{}` stands for the expert; without it
    the experts are the first dimension."""
    down: str
    bare: bool = False
    """Parameters of the experts' module (`down_proj`, `down_proj_bias`), not modules (`down_proj.weight`)."""
    transposed: bool = False
    """Unquantised matrices are [K, N]."""
    selection_bias: str = "gate.e_score_correction_bias"
    shared: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """The shared expert's modules."""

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
    replaces_block: bool = True
    """`from_pretrained` puts a whole `MoeLayer` in the block's place. Otherwise only the experts change."""
    layers: str | None = None
    """What stands before a layer's number in the published names, if not `model.layers.`."""
    intermediate: str = "moe_intermediate_size"
    shared_intermediate: str = "shared_expert_intermediate_size"
    top_k: str = "num_experts_per_tok"
    hidden_act: str = "hidden_act"
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The optional keys that this family reads, with the values that transformers gives them when absent."""
    allowed: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    """Keys that would change the maths, with the values that Turnout applies."""
    score: str = "softmax"
    epsilon: float = 0.0
    fp32_logits: bool = False
    selection_bias: bool = False
    hash_table: str | None = None
    """In the first layers, this tensor gives the experts of each token id."""
    router_scales: tuple[str, str] | None = None
    """The scales of the router's own RMSNorm, and of each expert's gate."""
    latent_projections: tuple[str, str] | None = None
    """To the experts' width and back, if the config has a `moe_latent_size`."""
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
    selection_bias=True,
    shared="shared_experts",
    latent_attention=True,
    rope_interleave=(True, False),
)
_UNGATED = ("up_proj", "down_proj")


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
    "deepseek_v4": Family(
        (
            Layout("ffn", "gate", *_NUMBERED, selection_bias="gate.bias", shared=("w1", "w3", "w2")),
            *_USUAL,
        ),
        replaces_block=False,
        layers="layers.",
        defaults={
            "routed_scaling_factor": 1.5,
            "n_shared_experts": 1,
            "swiglu_limit": 10.0,
            "num_hash_layers": 3,
            "mlp_layer_types": [],
            "expert_dtype": None,
        },
        # transformers ignores the last two, and vLLM does not.
        allowed={
            "scoring_func": ("sqrtsoftplus",),
            "topk_method": ("noaux_tc",),
            "norm_topk_prob": (True,),
            "n_shared_experts": (1,),
        },
        score="sqrt_softplus",
        epsilon=1e-20,
        fp32_logits=True,
        selection_bias=True,
        hash_table="gate.tid2eid",
        shared="shared_experts",
        written={},
    ),
    "gemma4_text": Family(
        (Layout("", "router.proj", *_FUSED, bare=True), Layout("", "router.proj", *_SPLIT)),
        replaces_block=False,
        top_k="top_k_experts",
        hidden_act="hidden_activation",
        defaults={"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
        allowed={"enable_moe_block": (True,)},
        router_scales=("router.scale", "router.per_expert_scale"),
        written={},
    ),
    "glm4_moe": dataclasses.replace(
        _like(_V3, n_group=1, topk_group=1, routed_scaling_factor=1.0, first_k_dense_replace=1),
        latent_attention=False,
    ),
    "glm4_moe_lite": _like(
        _V3,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=1.8,
        first_k_dense_replace=1,
        mlp_layer_types=[],
        rms_norm_eps=1e-5,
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
    "minimax_m2": Family(
        tuple(
            dataclasses.replace(layout, selection_bias="e_score_correction_bias")
            for layout in (Layout("block_sparse_moe", "gate", *_NUMBERED), *_USUAL)
        ),
        replaces_block=False,
        intermediate="intermediate_size",
        allowed={"use_routing_bias": (True,), "shared_intermediate_size": (0,)},
        score="sigmoid",
        fp32_logits=True,
        selection_bias=True,
        written={},
    ),
    "mistral4": Family(
        _USUAL[::-1],
        replaces_block=False,
        defaults={
            "norm_topk_prob": True,
            "routed_scaling_factor": 1.0,
            "first_k_dense_replace": 0,
            "n_shared_experts": 1,
        },
        # It would rank a group by its best two scores, which `route` does only with a bias.
        allowed={"n_group": (1,), "topk_group": (1,)},
        epsilon=1e-20,
        shared="shared_experts",
        written={},
    ),
    "mixtral": Family(
        (Layout("block_sparse_moe", "gate", *_NUMBERED), *_USUAL),
        intermediate="intermediate_size",
    ),
    "nemotron_h": Family(
        (
            Layout("mixer", "gate", ("experts.{}.up_proj",), "experts.{}.down_proj", shared=_UNGATED),
            Layout("mixer", "gate", ("experts.up_proj",), "experts.down_proj", bare=True, shared=_UNGATED),
        ),
        block="mixer",
        replaces_block=False,
        layers="backbone.layers.",
        shared_intermediate="moe_shared_expert_intermediate_size",
        hidden_act="mlp_hidden_act",
        defaults={
            "norm_topk_prob": True,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
            "n_shared_experts": 1,
            "moe_shared_expert_intermediate_size": 7688,
            "moe_latent_size": None,
            "mlp_hidden_act": "relu2",
            "layers_block_type": None,
            "hybrid_override_pattern": None,
        },
        # transformers ignores it, and vLLM does not.
        allowed={"n_shared_experts": (1,)},
        score="sigmoid",
        epsilon=1e-20,
        fp32_logits=True,
        selection_bias=True,
        latent_projections=("fc1_latent_proj", "fc2_latent_proj"),
        gate_layout="none",
        shared="shared_experts",
        written={},
    ),
    "olmoe": Family(_USUAL, intermediate="intermediate_size", defaults={"norm_topk_prob": False}),
    "qwen2_moe": _QWEN2,
    "qwen3_5_moe_text": dataclasses.replace(
        _QWEN2,
        layouts=_USUAL[::-1],
        replaces_block=False,
        layers="model.language_model.layers.",
        defaults={"shared_expert_intermediate_size": 512},
        # transformers ignores it, and vLLM does not.
        allowed={"norm_topk_prob": (True,)},
        written={},
    ),
    "qwen3_moe": Family(_USUAL, defaults=_QWEN),
    "qwen3_next": dataclasses.replace(
        _like(_QWEN2, norm_topk_prob=True, shared_expert_intermediate_size=512), replaces_block=False
    ),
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
