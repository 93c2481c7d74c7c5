"""transformers' continuous batching, with attention on Turnout.

Its manager takes only transformers' own attention, and has no cache for an indexer. So it is given a small
model that wraps the real one and has neither. Its cache gathers each layer's keys, request after request, and
Turnout reads those as pages of one key.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from turnout._layers.paged_batch import Batch
from turnout.checkpoint.families import FAMILIES
from turnout.integrations.transformers import attention, latent, private
from turnout.integrations.transformers.caches import CACHE
from turnout.integrations.transformers.masks import TableMask

_WRAPPER = "_batching_wrapper"
_KIND = "full_attention"
_READ_BY_MANAGER = (
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_size",
    "vocab_size",
    "max_position_embeddings",
    "eos_token_id",
)


def install(model: Any, check: Callable[[], None]) -> None:
    """`check` is called before each manager is made."""
    model.init_continuous_batching = functools.partial(_init_manager, model, check)
    model.destroy_cached_continuous_batching_manager = functools.partial(_destroy_manager, model)


def _init_manager(
    model: Any,
    check: Callable[[], None],
    generation_config: transformers.GenerationConfig | None = None,
    continuous_batching_config: transformers.ContinuousBatchingConfig | None = None,
    workload_hints: Any = None,
) -> Any:
    generation = generation_config or model.generation_config
    if private.attention_name(model.config) != attention.NAME:
        return type(model).init_continuous_batching(
            model, generation, continuous_batching_config, workload_hints
        )
    latent.refuse_batching_if_altered(model)
    check()
    config = copy.copy(
        continuous_batching_config
        or getattr(generation, "continuous_batching_config", None)
        or transformers.ContinuousBatchingConfig()
    )
    if config.use_cuda_graph is None:
        config.use_cuda_graph = model.device.type == "cuda"
    # It holds the manager that outlives a call. As an attribute it would become one of the model's modules.
    wrapper = vars(model).setdefault(_WRAPPER, _Wrapper(model))
    return wrapper.init_continuous_batching(generation, config, workload_hints)


def _destroy_manager(model: Any) -> None:
    type(model).destroy_cached_continuous_batching_manager(model)
    if (wrapper := vars(model).pop(_WRAPPER, None)) is not None:
        wrapper.destroy_cached_continuous_batching_manager()


class _Wrapper(private.SdpaModel):
    """Every layer keeps all its keys, and the kernel applies any window. So requests can share prefixes."""

    def __init__(self, model: Any) -> None:
        config, family = model.config, FAMILIES[model.config.model_type]
        heads, dim = config.num_key_value_heads, attention.head_dim(config)
        if family.latent_attention:
            index_dim = config.index_head_dim if family.indexer else 0
            heads, dim = 1, math.ceil((config.kv_lora_rank + config.qk_rope_head_dim + index_dim) / 2)
        sizes = transformers.PreTrainedConfig()
        sizes.update({key: getattr(config, key) for key in _READ_BY_MANAGER})
        sizes.update({"num_key_value_heads": heads, "head_dim": dim})
        super().__init__(sizes)
        self.wrapped = model

    def get_output_embeddings(self) -> Any:
        return self.wrapped.get_output_embeddings()

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        cache: Any,
        logits_to_keep: int | Tensor = 0,
        **step: Any,
    ) -> Any:
        # The manager learns the cache's shape from a pass over one request, with no lengths.
        mask = _ragged_mask(step) if "cu_seq_lens_q" in step else None
        return self.wrapped(
            input_ids,
            attention_mask=mask,
            position_ids=position_ids,
            use_cache=False,
            logits_to_keep=logits_to_keep,
            **{CACHE: _GatheringCache(cache, step, self.config.head_dim)},
        )


def _ragged_mask(step: dict[str, Any]) -> TableMask:
    starts, longest = step["cu_seq_lens_k"][_KIND], step["max_length_k"][_KIND]
    table = starts[:-1, None] + torch.arange(longest, dtype=torch.int32, device=starts.device)
    return TableMask(Batch(table, step["cu_seq_lens_q"], starts.diff()), None, is_ragged=True)


class _GatheringCache(transformers.Cache):
    """The manager's cache for one step. It holds latent attention's rows as two equal halves."""

    def __init__(self, paged: Any, step: dict[str, Any], dim: int) -> None:
        super().__init__(layers=[])
        self._paged, self._step, self._dim = paged, step, dim

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        # It overwrites the step's entries with the layer's.
        update = functools.partial(self._paged.update, layer_idx=layer_idx, kwargs=dict(self._step))
        widths = [key_states.shape[-1], value_states.shape[-1]]
        if widths != [self._dim] * 2:
            spare = key_states.new_zeros(*key_states.shape[:-1], 2 * self._dim - sum(widths))
            halves = update(*torch.cat((key_states, value_states, spare), -1).chunk(2, -1))
            keys, values, _ = torch.cat(halves, -1).split([*widths, spare.shape[-1]], -1)
        else:
            keys, values = update(key_states, value_states)
        return keys, values
