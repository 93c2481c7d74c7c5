"""config.json, read by its family's row: the sizes and options of the model's MoE layers."""

import dataclasses
import math
from typing import Any

from turnout import _native
from turnout.checkpoint.families import ACTIVATIONS, FAMILIES, Family
from turnout.checkpoint.settings import Settings

MAX_EXPERTS = 1024
_MAX_CHANNELS = 1 << 17
_MAX_LAYERS = 4096
# transformers renames this key from one version to the next.
_EXPERT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
# Keys that change the layer in families that read them. In any other family their meaning is unknown.
_FOREIGN_KEYS = ("swiglu_limit", "swiglu_alpha", "expert_dtype", "n_shared_experts", "mlp_bias")
# Nemotron's kinds of layer: its pattern's letters, and transformers' present and earlier names.
_HYBRID_KINDS = {
    "hybrid_override_pattern": ("E", "M", "*", "-"),
    "layers_block_type": ("moe", "linear_attention", "full_attention", "mlp", "mamba", "attention"),
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    model_type: str
    family: Family
    layers: int
    moe_layers: tuple[int, ...]
    hash_layers: tuple[int, ...]
    """Those that choose their experts by token id."""
    vocabulary: int
    """0 unless there are such layers."""
    experts: int
    top_k: int
    hidden: int
    latent: int | None
    """The routed experts' width, if they work between latent projections."""
    intermediate: int
    shared_intermediate: int
    activation: str
    limit: float | None
    alpha: float | None
    routing: dict[str, Any]
    """The keywords of `route`, but for its bias."""
    norm_epsilon: float
    """Of a router that has a norm of its own."""


def read_architecture(config: dict[str, Any], where: str) -> Architecture:
    given = Settings(config, where)
    model_type = given.choice("model_type", FAMILIES)
    family = FAMILIES[model_type]
    given.refuse(*(key for key in _FOREIGN_KEYS if key not in family.defaults))
    for key, values in {"scoring_func": (family.score,), "moe_layer_freq": (1,), **family.allowed}.items():
        given.choice(key, values, values[0])
    # A null stays, to mean "none" as it does to the models' own code: no shared experts, no normalising.
    optional = Settings({key: config.get(key, value) for key, value in family.defaults.items()}, where)

    experts_key = next((key for key in _EXPERT_KEYS if key in given), _EXPERT_KEYS[1])
    experts = given.integer(experts_key, high=MAX_EXPERTS)
    intermediate = given.integer(family.intermediate, high=_MAX_CHANNELS)
    if "layers_block_type" in family.defaults:
        layers, moe_layers = _hybrid_layers(optional)
    else:
        layers = given.integer("num_hidden_layers", high=_MAX_LAYERS)
        moe_layers = tuple(range(layers)) if family.hash_table else _moe_layers(optional, layers)
    hash_layers = _hash_layers(optional, layers) if family.hash_table else ()
    shared = intermediate * optional.integer("n_shared_experts", 0, low=0, high=_MAX_CHANNELS // intermediate)
    return Architecture(
        model_type=model_type,
        family=family,
        layers=layers,
        moe_layers=moe_layers,
        hash_layers=hash_layers,
        vocabulary=given.integer("vocab_size") if hash_layers else 0,
        experts=experts,
        top_k=given.integer(family.top_k, high=min(experts, _native.max_top_k)),
        hidden=given.integer("hidden_size", high=_MAX_CHANNELS),
        latent=given.integer("moe_latent_size", high=_MAX_CHANNELS)
        if "moe_latent_size" in optional
        else None,
        intermediate=intermediate,
        shared_intermediate=optional.integer(family.shared_intermediate, shared, low=0, high=_MAX_CHANNELS),
        activation=family.activation or _activation(family, given),
        limit=optional.number("swiglu_limit", 0) if "swiglu_limit" in optional else None,
        alpha=optional.number("swiglu_alpha", 0) if "swiglu_alpha" in optional else None,
        routing=_routing(family, optional, experts),
        norm_epsilon=norm_epsilon(family, given) if family.router_scales else 0.0,
    )


def _activation(family: Family, given: Settings) -> str:
    key = family.hidden_act
    return ACTIVATIONS[given.choice(key, ACTIVATIONS, family.defaults.get(key, "silu"))]


def norm_epsilon(family: Family, given: Settings) -> float:
    epsilon = given.number("rms_norm_eps", family.defaults.get("rms_norm_eps", 1e-6))
    if not 0 <= epsilon < math.inf:
        raise given.error("rms_norm_eps", "a finite number of at least 0")
    return epsilon


def _moe_layers(optional: Settings, layers: int) -> tuple[int, ...]:
    if kinds := optional.items("mlp_layer_types", str):
        if len(kinds) != layers:
            raise optional.error("mlp_layer_types", f"one entry for each of the {layers} layers")
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "sparse")
    first = optional.integer("first_k_dense_replace", 0, low=0)
    step = optional.integer("decoder_sparse_step", 1)
    dense = optional.items("mlp_only_layers", int)
    return tuple(layer for layer in range(first, layers) if (layer + 1) % step == 0 and layer not in dense)


def _hash_layers(optional: Settings, layers: int) -> tuple[int, ...]:
    kinds = optional.items("mlp_layer_types", str)[:layers]
    if not kinds:
        return tuple(range(min(optional.integer("num_hash_layers", 3, low=0), layers)))
    if len(kinds) != layers or not {"hash_moe", "moe"}.issuperset(kinds):
        raise optional.error("mlp_layer_types", f"'hash_moe' or 'moe' for each of the {layers} layers")
    return tuple(layer for layer, kind in enumerate(kinds) if kind == "hash_moe")


def _hybrid_layers(optional: Settings) -> tuple[int, tuple[int, ...]]:
    """The number of layers, and those with experts, where each layer is of only one kind."""
    key = "layers_block_type" if "layers_block_type" in optional else "hybrid_override_pattern"
    kinds, known = optional.values.get(key), _HYBRID_KINDS[key]
    if (
        not isinstance(kinds, str | list)
        or len(kinds) > _MAX_LAYERS
        or any(each not in known for each in kinds)
    ):
        raise optional.error(
            key, f"one of {', '.join(map(repr, known))} for each of up to {_MAX_LAYERS} layers"
        )
    return len(kinds), tuple(layer for layer, kind in enumerate(kinds) if kind == known[0])


def _routing(family: Family, optional: Settings, experts: int) -> dict[str, Any]:
    groups = top_groups = 1
    if optional.values.get("topk_method") != "greedy":
        groups = optional.integer("n_group", 1)
        if experts % groups != 0:
            raise optional.error("n_group", f"a divisor of the {experts} experts")
        top_groups = optional.integer("topk_group", 1, high=groups)
    always_normalizes = "norm_topk_prob" not in family.defaults
    return {
        "score": family.score,
        "normalize": optional.choice("norm_topk_prob", (True, False), always_normalizes),
        "epsilon": family.epsilon,
        "groups": groups,
        "top_groups": top_groups,
        "scale": optional.number("routed_scaling_factor", 1.0),
    }
