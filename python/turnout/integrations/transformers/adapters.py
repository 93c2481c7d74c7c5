"""peft's adapters. One that would change a MoE block is refused by name, before the model is touched.

peft looks for its targets among a model's modules and passes over those that it does not find, as it would
over Turnout's experts. It has no hook for a model to object, so `BaseTuner.inject_adapter`, by which every
adapter enters, is wrapped. Models with no `TurnoutBlock` or `PackedExperts` pass straight through.
"""

import contextlib
import copy
import functools
import importlib.util
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from turnout._layers.linear import PackedLinear
from turnout.checkpoint.files import CONFIG, Files
from turnout.integrations.transformers import private
from turnout.integrations.transformers.blocks import TurnoutBlock
from turnout.integrations.transformers.packed import PackedExperts

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"


def refuse_lone_adapter(checkpoint: object) -> None:
    if isinstance(checkpoint, str | os.PathLike):
        folder = Path(checkpoint).expanduser()
        if os.path.isfile(folder / _CONFIG) and not os.path.lexists(folder / CONFIG):
            raise FileNotFoundError(
                f"{checkpoint} holds a peft adapter and no {CONFIG}; expected its base model. "
                "Load that, then call model.load_adapter with this folder."
            )


def has_adapter(files: Files) -> bool:
    """Whether the checkpoint has an adapter beside its own weights."""
    if files.path(_CONFIG) is None:
        return False
    if importlib.util.find_spec("peft") is None:
        raise ValueError(f"{files.name} has an {_CONFIG}; applying that needs peft: pip install peft.")
    if files.path(_WEIGHTS) is None:
        raise ValueError(f"{files.name} has an {_CONFIG}; expected an {_WEIGHTS} beside it.")
    return True


@contextlib.contextmanager
def without_adapter(files: Files) -> Iterator[str]:
    """A folder of links to all but the adapter, which transformers would load before the model is whole."""
    with tempfile.TemporaryDirectory() as folder:
        for path in files.folder.absolute().iterdir():
            if path.name != _CONFIG:
                Path(folder, path.name).symlink_to(path)
        yield folder


def load(model: Any, files: Files) -> None:
    report = model.load_adapter(os.fspath(files.folder))
    if odd := sorted({*report.unexpected_keys, *report.missing_keys}):
        raise ValueError(
            f"{files.name}: {_WEIGHTS} and its {_CONFIG} disagree on {odd[0]}; "
            "expected an adapter of this model."
        )


def _checking(inject: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(inject)
    def inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **options: Any) -> None:
        blocks = [
            name for name, module in model.named_modules() if isinstance(module, TurnoutBlock | PackedExperts)
        ]
        config = tuner.peft_config[adapter_name]
        if blocks and (
            target := next(_targets(tuner, model, blocks, config, options.get("state_dict")), None)
        ):
            # peft and transformers have already noted the adapter, and would trip over it at the next.
            del tuner.peft_config[adapter_name]
            if not getattr(model, "peft_config", None):
                private.forget_adapters(model)
            raise ValueError(
                f"The adapter {adapter_name!r} targets {target}; expected targets outside the MoE blocks, "
                "such as attention's. Merge it into the stock model, save that, and load the result."
            )
        _unpack_unseen_targets(model, config)
        inject(tuner, model, adapter_name, *args, **options)

    return inject_adapter


def _unpack_unseen_targets(model: nn.Module, config: Any) -> None:
    """peft finds these among the parameters. Of any other target it asks for `weight`, which unpacks it."""
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear) and (
            _ends_with(f"{name}.weight", getattr(config, "target_parameters", None))
            or any(f"{each}." in f"{name}." for each in getattr(config, "modules_to_save", None) or ())
        ):
            module.unpack()


def _targets(
    tuner: Any, model: nn.Module, blocks: list[str], config: Any, state_dict: Mapping[str, Any] | None
) -> Iterator[str]:
    """What the adapter would change in these blocks: in the stock model's, and then in Turnout's."""
    inside = tuple(name and f"{name}." for name in blocks)
    yield from (key for key in state_dict or () if key.startswith(inside))
    stock = _with_stock_blocks(model)
    config = private.settled_adapter_config(tuner, copy.deepcopy(config), stock)
    for tree in (stock, model):
        for name, _ in tree.named_parameters():
            if name.startswith(inside) and _ends_with(name, getattr(config, "target_parameters", None)):
                yield name
        for name, _ in tree.named_modules():
            is_inside = f"{name}.".startswith(inside)
            if is_inside and state_dict is None and private.is_adapter_target(tuner, config, name):
                yield name
            holds_a_block = any(block.startswith(f"{name}.") for block in blocks)
            if (is_inside or holds_a_block) and _ends_with(name, getattr(config, "modules_to_save", None)):
                yield name


def _ends_with(name: str, targets: Collection[str] | None) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets or ())


def _with_stock_blocks(module: nn.Module) -> Any:
    """A tree that is only to be looked at: it shares all else with the model."""
    if isinstance(module, TurnoutBlock | PackedExperts):
        return module.stock()
    children = {
        name: None if each is None else _with_stock_blocks(each) for name, each in module._modules.items()
    }
    shallow = object.__new__(type(module))
    vars(shallow).update(vars(module), _modules=children)
    return shallow


with contextlib.suppress(ImportError):
    from peft.tuners.tuners_utils import BaseTuner

    BaseTuner.inject_adapter = _checking(BaseTuner.inject_adapter)  # type: ignore[method-assign]
