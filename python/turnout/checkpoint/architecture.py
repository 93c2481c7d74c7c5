"""config.json, read by its family's row: the sizes and options of the model's MoE layers."""

import dataclasses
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


@dataclasses.dataclass(frozen=True)
class Architecture:
    model_type: str
    family: Family
    layers: int
    moe_layers: tuple[int, ...]
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    shared_intermediate: int
    activation: str
    limit: float | None
    alpha: float | None
    routing: dict[str, Any]
    """The keywords of `route`, but for its bias."""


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
    layers = given.integer("num_hidden_layers", high=_MAX_LAYERS)
    shared = intermediate * optional.integer("n_shared_experts", 0, low=0, high=_MAX_CHANNELS // intermediate)
    return Architecture(
        model_type=model_type,
        family=family,
        layers=layers,
        moe_layers=_moe_layers(optional, layers),
        experts=experts,
        top_k=given.integer("num_experts_per_tok", high=min(experts, _native.max_top_k)),
        hidden=given.integer("hidden_size", high=_MAX_CHANNELS),
        intermediate=intermediate,
        shared_intermediate=optional.integer(
            "shared_expert_intermediate_size", shared, low=0, high=_MAX_CHANNELS
        ),
        activation=family.activation or ACTIVATIONS[given.choice("hidden_act", ACTIVATIONS, "silu")],
        limit=optional.number("swiglu_limit", 0) if "swiglu_limit" in optional else None,
        alpha=optional.number("swiglu_alpha", 0) if "swiglu_alpha" in optional else None,
        routing=_routing(family, optional, experts),
    )


def _moe_layers(optional: Settings, layers: int) -> tuple[int, ...]:
    if kinds := optional.items("mlp_layer_types", str):
        if len(kinds) != layers:
            raise optional.error("mlp_layer_types", f"one entry for each of the {layers} layers")
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "sparse")
    first = optional.integer("first_k_dense_replace", 0, low=0)
    step = optional.integer("decoder_sparse_step", 1)
    dense = optional.items("mlp_only_layers", int)
    return tuple(layer for layer in range(first, layers) if (layer + 1) % step == 0 and layer not in dense)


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
