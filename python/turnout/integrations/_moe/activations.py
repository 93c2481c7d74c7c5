"""An engine's activation as the keywords of `Experts`."""

import math
from typing import Any

from turnout.integrations._moe.schemes import UnsupportedError

# By vLLM's names, which also tell how the gate's and the up projection's rows lie.
_ACTIVATIONS = {
    "silu": ("silu", "separated"),
    "gelu": ("gelu", "separated"),
    "gelu_tanh": ("gelu_tanh", "separated"),
    "relu2": ("relu2", "separated"),
    "swigluoai": ("swiglu_oai", "interleaved"),
    "swigluoai_uninterleave": ("swiglu_oai", "separated"),
    "swiglustep": ("swiglu_step", "separated"),
    "situ": ("situ", "separated"),
    "silu_no_mul": ("silu", "none"),
    "gelu_no_mul": ("gelu", "none"),
    "gelu_tanh_no_mul": ("gelu_tanh", "none"),
    "relu2_no_mul": ("relu2", "none"),
}


def options(
    name: str,
    alpha: float | None,
    beta: float | None,
    limit: float | None,
    situ: tuple[float | None, float | None] = (None, None),
) -> dict[str, Any]:
    """`alpha` scales the sigmoid's input, `beta` is added to the up projection, and `situ` caps the two."""
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"its activation is {name}")
    activation, gate_layout = _ACTIVATIONS[name]
    if activation == "swiglu_oai":
        # Without a beta, gpt-oss's form adds 1 and the other nothing.
        is_known = beta == 1 or (beta is None and gate_layout == "interleaved")
    else:
        is_known = alpha in (None, 1) and not beta
    if not is_known:
        raise UnsupportedError(f"its {name} has alpha {alpha} and beta {beta}")
    limit = limit or None
    if activation == "situ":
        alpha, cap = situ
        if limit is not None or alpha is None or not alpha > 0:
            raise UnsupportedError(f"its situ has a beta of {alpha} and a limit of {limit}")
        limit = cap if cap is not None and cap > 0 else math.inf
    elif activation != "swiglu_oai":
        alpha = None
    elif alpha is None and gate_layout == "separated":
        alpha = 1.0
    return {"activation": activation, "gate_layout": gate_layout, "limit": limit, "alpha": alpha}
