"""What a user's type checker makes of the derived signatures. mypy reads this file, and nothing runs it.

mypy reports an ignore that is not needed, so each one asserts that its call is refused.
"""

from torch import Tensor

import turnout


def results(t: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor], turnout.Plan]:
    return (
        turnout.sparse_mla(t, t, t, scale=1.0),
        turnout.sparse_mla(t, t, t, scale=1.0, return_lse=True),
        turnout.explain_sparse_mla(t, t, t, scale=1.0),
    )


def mistakes(t: Tensor) -> None:
    turnout.linear(t, t)  # type: ignore[arg-type]
    turnout.explain_linear(t, t)  # type: ignore[arg-type]
    turnout.sparse_mla(t, t, t, scale="1")  # type: ignore[call-overload]
    turnout.explain_attention(t, t, t, t, t, t)  # type: ignore[call-arg]
    turnout.explain_mla(t, t, t, t, t, scale="1")  # type: ignore[arg-type]
    turnout.explain_sparse_mla(t, t, t, scale=1.0, window=1)  # type: ignore[call-arg]
    turnout.explain_index_top_k(t, t, t, t, t, t, top_k="1")  # type: ignore[arg-type]
