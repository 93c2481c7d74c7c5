"""Whether a model is still what it was. It is asked at every step, so its loops all run in C."""

from collections.abc import Iterator
from itertools import chain, repeat
from operator import attrgetter, contains, is_

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from turnout._layers.linear import PackedLinear
from turnout._layers.moe import MoeLayer

_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_EXPERTS = attrgetter("experts", "shared")
_PACKED = attrgetter("packed")


class Watch:
    """It sees a new hook or `forward`, and a module, parameter or buffer that was replaced or moved."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        hooks = chain.from_iterable(map(attrgetter("_forward_hooks", "_forward_pre_hooks"), modules))
        self._hooks = [*_GLOBAL_HOOKS, *hooks]
        self._hook_ids, self._next_ids = list(map(list, self._hooks)), (-1, -1)
        tables = chain.from_iterable(map(attrgetter("_modules", "_parameters", "_buffers"), modules))
        self._tables = [table.values() for table in tables if table]
        self._attributes = [vars(module) for module in modules]
        self._layers = [module for module in modules if isinstance(module, MoeLayer)]
        self._linears = [module for module in modules if isinstance(module, PackedLinear)]
        self._members = list(self._current_members())
        self._tensors = [each for each in self._members if isinstance(each, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def _current_members(self) -> Iterator[object]:
        # The end shows a table that has grown or shrunk.
        weights = *map(_EXPERTS, self._layers), map(_PACKED, self._linears)
        return chain(chain.from_iterable(self._tables), *weights, (_EXPERTS,))

    def is_unchanged(self) -> bool:
        # Each new hook takes an id. Two calls look, since another thread may not have stored its hook yet.
        if (next_id := RemovableHandle.next_id) != self._next_ids[0]:
            if list(map(list, self._hooks)) != self._hook_ids:
                return False
            self._next_ids = self._next_ids[1], next_id
        return (
            all(map(is_, self._current_members(), self._members))
            and not any(map(contains, self._attributes, repeat("forward")))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)
