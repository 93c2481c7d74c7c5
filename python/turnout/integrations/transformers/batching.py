"""transformers' continuous batching, with Turnout's kernels reading and writing its pages in place."""

import copy
import dataclasses
import functools
import math
import types
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager, RequestStatus

from turnout._layers.mla.steps import MlaCache
from turnout._layers.paged_batch import Batch
from turnout.checkpoint.families import FAMILIES


class PagedStep(NamedTuple):
    """What every layer of one forward pass needs. It reaches them as the keyword `paged_step`."""

    batch: Batch
    slots: Tensor
    page_size: int
    pools: tuple[list[Tensor], list[Tensor]]
    """The keys' and the values' [slots, kv_heads, dim]."""

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = (pool[layer].unflatten(0, (-1, self.page_size)) for pool in self.pools)
        return keys, values

    def latent_cache(self, layer: int, width: int) -> MlaCache:
        """Even layers use the keys' pool and odd ones the values'. The indexer's key ends each row."""
        rows = self.pools[layer % 2][layer // 2].flatten(1).unflatten(0, (-1, self.page_size))
        return MlaCache(rows[..., :width], None, rows[..., width:])


def install(model: Any, attention_on_turnout: bool) -> None:
    model.init_continuous_batching = functools.partial(_init_manager, model)
    if attention_on_turnout:
        model.base_model.register_forward_pre_hook(_add_step, with_kwargs=True)


def _add_step(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    cache = kwargs.get("cache")
    if cache is None or model.config._attn_implementation != "paged|turnout":
        return None
    key_starts, page_size = kwargs["cu_seq_lens_k"], cache.block_size
    if kwargs["block_table"] is not None:
        table = kwargs["block_table"][0]
    else:
        # Each request's slots, end to end. Where no request has a past, only the new ones are listed.
        listed = kwargs["read_index" if kwargs["read_index"][0].numel() else "write_index"][0]
        offsets = torch.arange(0, kwargs["max_seqlen_k"], page_size, device=listed.device)
        firsts = (key_starts[:-1, None] + offsets).clamp(max=len(listed) - 1)
        table = (listed[firsts] // page_size).int()
    batch = Batch(table, kwargs["cu_seq_lens_q"], key_starts.diff())
    _, slots = batch.places(kwargs["input_ids"].shape[1], page_size)
    step = PagedStep(batch, slots, page_size, (cache.key_cache, cache.value_cache))
    return args, {**kwargs, "paged_step": step}


def _init_manager(
    model: Any,
    generation_config: transformers.GenerationConfig | None = None,
    continuous_batching_config: transformers.ContinuousBatchingConfig | None = None,
    workload_hints: Any = None,
) -> Any:
    """transformers keeps its best settings for FlashAttention, by name. Turnout's kernels can use them."""
    stock = functools.partial(type(model).init_continuous_batching, model, generation_config)
    if getattr(model, "_cached_continuous_batching_manager", None) is not None:
        return stock(continuous_batching_config, workload_hints)
    if not model.config._attn_implementation.endswith("turnout"):
        stock_manager = stock(continuous_batching_config, workload_hints)
        stock_manager.__class__ = _CancellingManager
        return stock_manager
    generation = generation_config or model.generation_config
    given = (
        continuous_batching_config
        or getattr(generation, "continuous_batching_config", None)
        or transformers.ContinuousBatchingConfig()
    )
    graphs = model.device.type == "cuda" if given.use_cuda_graph is None else given.use_cuda_graph
    if generation.eos_token_id is None:
        generation.eos_token_id = -1
    resolving = dataclasses.replace(given, max_blocks_per_request=0, decode_compile_config=None)
    resolving.use_cuda_graph = graphs
    manager = _Manager(model, generation, resolving, workload_hints)

    resolved = manager.continuous_batching_config
    resolved.decode_compile_config = given.decode_compile_config or resolved.decode_compile_config
    if given.use_async_batching is None:
        resolved.use_async_batching = any(resolved.cuda_graph_booleans)
    resolved.max_blocks_per_request = given.max_blocks_per_request
    if given.max_blocks_per_request is None:
        longest = model.config.max_position_embeddings
        if workload_hints is not None and workload_hints.max_generated_length:
            longest = workload_hints.max_prompt_length + workload_hints.max_generated_length
        resolved.max_blocks_per_request = math.ceil(longest / resolved.block_size)
    return manager


class _CancellingManager(ContinuousBatchingManager):
    """A cancelled request ends as a finished one does, whichever attention runs."""

    def _create_batch_processor(self) -> Any:
        processor = super()._create_batch_processor()
        scheduler: Any = processor.scheduler
        scheduler.clear_cancelled_requests = functools.partial(_clear_cancelled, scheduler)
        return processor


class _Manager(_CancellingManager):
    _original_attn_impl: Any

    def switch_to_cb_friendly_attn(self, model: Any) -> None:
        """The stock one would switch to FlashAttention wherever that is installed."""
        if model.config._attn_implementation == "turnout":
            model.set_attn_implementation("paged|turnout")
            self._original_attn_impl = "turnout"

    def _create_batch_processor(self) -> Any:
        """The stock one sizes its cache from the model's config, so it is shown the config of that cache."""
        sizing: Any = copy.copy(self)
        model: Any = self.model
        sizing.model = types.SimpleNamespace(
            config=_cache_config(model.config), device=model.device, dtype=model.dtype
        )
        processor = _CancellingManager._create_batch_processor(sizing)
        # It clears its buffers on this stream, and uses them on others that do not wait for it.
        if model.device.type == "cuda":
            torch.cuda.current_stream(model.device).synchronize()
        return processor


def _clear_cancelled(scheduler: Any) -> list[Any]:
    states: list[Any] = type(scheduler).clear_cancelled_requests(scheduler)
    for state in states:
        # A step in flight may hold it. Unless it is finished, that step's update looks up its freed pages.
        state.status = RequestStatus.FINISHED
        # After an eviction the scheduler admits nothing until a request ends.
        scheduler.block_new_requests = False
    return states


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _cache_config(config: Any) -> Any:
    """Every layer keeps all its keys, and the kernel applies any window: one table serves the model."""
    family, layers = FAMILIES[config.model_type], config.num_hidden_layers
    heads = config.num_key_value_heads
    if family.latent_attention:
        heads, layers = 1, math.ceil(layers / 2)
        dim = config.kv_lora_rank + config.qk_rope_head_dim + (config.index_head_dim if family.indexer else 0)
    else:
        dim = head_dim(config)
    sized = transformers.PreTrainedConfig()
    sized.update({"num_hidden_layers": layers, "num_key_value_heads": heads, "head_dim": dim})
    sized.update({key: getattr(config, key) for key in ("num_attention_heads", "hidden_size", "vocab_size")})
    # Under any other name it sets memory aside for masks that are never made.
    sized._attn_implementation = "paged|flash"
    return sized
