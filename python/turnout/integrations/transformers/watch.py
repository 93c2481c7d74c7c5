"""Whether a model is still what it was. It is asked at every step, so its loops all run in C."""

from collections.abc import Iterator
from itertools import chain, repeat
from operator import attrgetter, contains, is_

from torch import Tensor, nn

from turnout._layers.linear import PackedLinear
from turnout._layers.moe import MoeLayer

_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_EXPERTS = attrgetter("experts", "shared")
_PACKED = attrgetter("packed")


class Watch:
    """It sees a new hook or `forward`, and a module, parameter or buffer that was replaced or moved."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        tables = attrgetter("_forward_hooks", "_forward_pre_hooks", "_modules", "_parameters", "_buffers")
        everything = [*_GLOBAL_HOOKS, *chain.from_iterable(map(tables, modules))]
        self._empty = [table for table in everything if not table]
        self._filled = [table.values() for table in everything if table]
        self._attributes = [vars(module) for module in modules]
        self._layers = [module for module in modules if isinstance(module, MoeLayer)]
        self._linears = [module for module in modules if isinstance(module, PackedLinear)]
        self._members = list(self._current_members())
        self._tensors = [each for each in self._members if isinstance(each, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def _current_members(self) -> Iterator[object]:
        # The end shows a table that has grown or shrunk.
        weights = *map(_EXPERTS, self._layers), map(_PACKED, self._linears)
        return chain(chain.from_iterable(self._filled), *weights, (_EXPERTS,))

    def is_unchanged(self) -> bool:
        return (
            not any(self._empty)
            and all(map(is_, self._current_members(), self._members))
            and not any(map(contains, self._attributes, repeat("forward")))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)
