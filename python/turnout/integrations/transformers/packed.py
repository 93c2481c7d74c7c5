"""A stock experts module's stand-in, whose matrices stay as the checkpoint stores them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from turnout._layers.state import Layer, Place, experts_tensors, experts_with, foreign_key, without_casts
from turnout._ops.moe import moe
from turnout._weights.experts import Experts
from turnout._weights.weight import Weight
from turnout.checkpoint.builder import Projections
from turnout.checkpoint.files import CONFIG
from turnout.checkpoint.matrices import Matrix, Reader, Slice, whole
from turnout.integrations.transformers import probe
from turnout.integrations.transformers.conversions import Target, shaped
from turnout.integrations.transformers.experts import active_transform
from turnout.integrations.transformers.gradients import refusing_gradients

Stored = list[tuple[Matrix, Target]]
"""The matrices that make one parameter."""
_FOLLOWED = ((), ("deinterleave",), ("transpose to fit",))


class PackedExperts(Layer):
    _PARTS = ()

    def __init__(self, experts: Experts, stock: Any) -> None:
        super().__init__()
        self.experts = experts
        self.num_experts = experts.count
        self._place = Place()
        self._stock = [stock]  # As an attribute it would become one of the model's modules.

    def stock(self) -> Any:
        """The module that this one replaces, on meta."""
        return self._stock[0]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if transform := active_transform(hidden_states, top_k_weights):
            raise RuntimeError(
                f"{transform} cannot follow packed experts; expected a plain call or torch.compile."
            )
        out = moe(hidden_states.detach(), self.experts, top_k_index, top_k_weights.detach())
        return refusing_gradients(out, hidden_states, top_k_weights)

    def _check_state(self, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> None:
        """Refuses the keys of the stock module, or of an adapter on it, with `strict=False` too."""
        held = self.state_dict(prefix=prefix)
        for key in state_dict:
            if key.startswith(prefix) and key not in held:
                raise foreign_key(key, held, state_dict)
        super()._check_state(state_dict, prefix, assign)

    def _tensors(self) -> dict[str, Tensor]:
        return experts_tensors(self.experts, "")

    def _replace(self, tensors: Mapping[str, Tensor]) -> None:
        self.experts = experts_with(self.experts, tensors, "")

    def _loaded(self) -> None:
        self.experts.gate_up.refresh()
        self.experts.down.refresh()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        change = without_casts(fn, self.experts.device)
        held = self._tensors()
        changed = {name: change(tensor) for name, tensor in held.items()}
        if any(changed[name] is not tensor for name, tensor in held.items()):
            self._replace(changed)
        return self

    def extra_repr(self) -> str:
        return repr(self.experts)


def can_read(form: probe.Form, gate_up: Stored, down: Stored) -> bool:
    """Whether Turnout can follow all that transformers would do to these matrices."""
    targets = [target for _, target in (*gate_up, *down)]
    is_rearranged = any(target.parts > 1 or target.steps == ("deinterleave",) for target in targets)
    return (
        all(target.steps in _FOLLOWED for target in targets)
        and all(target.steps != ("deinterleave",) for _, target in down)
        and not (
            is_rearranged and form != dataclasses.replace(form, gate_layout="separated", transposed=False)
        )
    )


def read_experts(
    reader: Reader, name: str, module: Any, form: probe.Form, stored: tuple[Stored, Stored], precision: str
) -> Experts:
    """Without the biases, which transformers loads. `module` is on meta, and gives the shapes."""
    projections = Projections(reader, precision)
    sides = [
        _slices(reader, f"{name}.{parameter}", getattr(module, parameter), form.transposed, matrices)
        for parameter, matrices in zip(probe.tensor_names(module), stored, strict=False)
    ]
    (gate_up, _), (down, _) = sides
    if not module.has_bias:
        reader.refuse_biases(*(part.matrix for slices in (*gate_up, *down) for part in slices))
    storages = projections.storage(gate_up), projections.storage(down)
    weights = []
    for storage, (experts, is_flipped) in zip(storages, sides, strict=True):
        weight = projections.weight(storage, experts[0], experts)
        weights.append(_transposed(weight) if is_flipped else weight)
    if stored[0][0][1].steps == ("deinterleave",):
        form = dataclasses.replace(form, gate_layout="interleaved")
    scales = projections.input_scales(storages, gate_up, down)
    return form.experts(*weights, input_precision=precision, input_scales=scales)


def _slices(
    reader: Reader, name: str, parameter: Tensor, transposed: bool, stored: Stored
) -> tuple[list[list[Slice]], bool]:
    """Each expert's slices, and whether they are [K, N]."""
    files = reader.files
    count, rows, columns = (parameter.mT if transposed else parameter).shape
    if not stored:
        raise ValueError(f"{files.name} has no tensor for {name}, which its model needs.")
    first, (_, steps, expert, _, parts, _) = stored[0]
    is_stacked, encoding = expert is None, reader.encoding(first)
    # Packed codes always lie along K.
    may_flip = is_stacked and encoding.packing == 1 and encoding.integers is None
    is_flipped = may_flip and transposed
    if may_flip and steps == ("transpose to fit",):
        is_flipped ^= files.header(first.tensor(encoding.values)).shape != parameter.shape
    shape = (columns, rows // parts) if is_flipped else (rows // parts, columns)

    places = {(target.expert, target.part): matrix for matrix, target in stored}
    wanted = [(each, part) for each in ([None] if is_stacked else range(count)) for part in range(parts)]
    if len(stored) != len(wanted) or set(places) != set(wanted):
        raise ValueError(
            f"{files.name} has {len(stored)} matrices for {name}, such as {first.module}; "
            f"expected {len(wanted)}, for the experts 0 to {count - 1} of its {CONFIG}."
        )

    def matrix(expert: int, part: int) -> Matrix:
        if is_stacked:
            return shaped(places[None, part], *shape, (expert, count))
        return shaped(places[expert, part], *shape)

    return [[whole(matrix(expert, part)) for part in range(parts)] for expert in range(count)], is_flipped


def _transposed(weight: Weight) -> Weight:
    """In place of [E, K, N], and an expert at a time, since the tuned kernels read along K."""
    values = weight.values.view(len(weight.values), *weight.shape[:0:-1])
    for expert, matrix in enumerate(() if values.is_meta else weight.values):
        values[expert] = matrix.mT.clone(memory_format=torch.contiguous_format)
    if weight.scales is None:
        return Weight.dense(values)
    return Weight.fp8(values, weight.scales.mT.contiguous(), (weight.block[1], weight.block[0]))
