"""A compiled graph cannot hold a Python object, so it names its Weight or Experts by key."""

import itertools
import weakref
from typing import Any

from torch.fx.experimental.sym_node import DynamicInt

BY_KEY: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_keys = itertools.count(2)


def new_key(holder: object) -> int:
    """It is dynamic, and not the 0 or 1 that the compiler specialises on, so one graph serves all layers."""
    key = next(_keys)
    BY_KEY[key] = holder
    return DynamicInt(key)
