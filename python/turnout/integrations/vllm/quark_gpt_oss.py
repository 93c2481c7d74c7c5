"""Loads gpt-oss in Quark's form under expert parallelism, which vLLM's own loader cannot.

The checkpoint has tensors for each expert, which that loader takes for stacks of all experts.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.models.gpt_oss import GptOssModel
from vllm.model_executor.models.utils import is_pp_missing_parameter

_ONE_EXPERTS_TENSOR = re.compile(r"(layers\.\d+\.mlp\.experts)\.(\d+)\.(w\w+)")
_Weights = Iterable[tuple[str, Tensor]]


def _after_placing_experts(model: Any, weights: _Weights, loaded: set[str]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        match = _ONE_EXPERTS_TENSOR.fullmatch(name)
        if match is None or is_pp_missing_parameter(name, model):
            yield name, tensor
            continue
        owner, expert, parameter = f"{match[1]}.routed_experts", int(match[2]), match[3]
        layer = model.get_submodule(owner)
        local = layer.expert_map_manager.map_global_to_local(expert)
        if local >= 0:
            place = getattr(layer, parameter).data[local]
            place.copy_(tensor.reshape(place.shape))
            loaded.add(f"{owner}.{parameter}")


@functools.cache
def patch_loader() -> None:
    load = GptOssModel.load_weights

    def load_weights(model: Any, weights: _Weights) -> set[str]:
        loaded: set[str] = set()
        if model.parallel_config.enable_expert_parallel:
            weights = _after_placing_experts(model, weights, loaded)
        others: set[str] = load(model, weights)
        return loaded | others

    GptOssModel.load_weights = load_weights
