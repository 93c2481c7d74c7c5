"""A model from `from_pretrained` with paged caches of its own.

Its layers form groups of one size, each with one window or none. A page holds one group's keys for some
tokens, so one pool of pages serves every group, and each group has its own block table.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout._layers.paged_batch import Batch, PagedLayer
from turnout.checkpoint.families import FAMILIES
from turnout.integrations.transformers import attention, latent, private
from turnout.integrations.transformers.decoder import FusedModel, MismatchError
from turnout.integrations.transformers.paged import PagedStep
from turnout.integrations.transformers.watch import Watch

_log = logging.getLogger("turnout")

# Their frequencies follow the longest request in the batch.
_CHANGING_ROPE = ("dynamic", "longrope")
# These give every layer the config's window, whatever its `layer_types` say.
_ONE_WINDOW = ("mixtral", "qwen3_moe")
_TRIAL_TOKENS = 8


def can_page(model: Any) -> bool:
    config = model.config
    if (
        private.attention_name(config) != attention.NAME
        or config.rope_parameters["rope_type"] in _CHANGING_ROPE
    ):
        return False
    return not FAMILIES[config.model_type].latent_attention or all(
        isinstance(layer.self_attn, latent.LatentAttention) and layer.self_attn.can_bypass()
        for layer in model.model.layers
    )


def layer_groups(config: Any) -> list[tuple[int | None, list[int]]]:
    """Each group's window and layers."""
    by_window: dict[int | None, list[int]] = {}
    for layer in range(config.num_hidden_layers):
        by_window.setdefault(_window(config, layer), []).append(layer)
    size = math.gcd(*map(len, by_window.values()))
    return [
        (window, layers[start : start + size])
        for window, layers in by_window.items()
        for start in range(0, len(layers), size)
    ]


def has_known_cache(model: Any) -> bool:
    family = FAMILIES.get(model.config.model_type)
    return family is not None and family.replaces_block


def token_bytes(model: Any) -> int:
    """Of one token's keys and values in all layers."""
    values = sum(map(math.prod, _token_shapes(model.config)))
    return int(model.config.num_hidden_layers * values * model.dtype.itemsize)


def _window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    slides = config.model_type in _ONE_WINDOW or (kinds and kinds[layer] == "sliding_attention")
    return config.sliding_window if slides else None


def _token_shapes(config: Any) -> list[tuple[int, ...]]:
    family = FAMILIES[config.model_type]
    if family.latent_attention:
        return [
            (config.kv_lora_rank + config.qk_rope_head_dim,),
            (config.index_head_dim if family.indexer else 0,),
        ]
    return [(config.num_key_value_heads, attention.head_dim(config))] * 2


class PagedModel:
    def __init__(self, model: Any, pages: int, page_size: int, context: int) -> None:
        self.model, self.page_size = model, page_size
        self._groups = layer_groups(model.config)
        self.windows = [window for window, _ in self._groups]
        size = len(self._groups[0][1])
        self.pools = [
            torch.empty(size, pages, page_size, *shape, dtype=model.dtype, device=model.device)
            for shape in _token_shapes(model.config)
        ]
        self._caches = list(zip(*self.pools, strict=True))
        # transformers hands a mask of four dimensions on as it is.
        self._no_mask = torch.empty(0, 0, 0, 0, device=model.device)
        self._fused = self._fuse(context)
        self._watch = Watch(model)

    @torch.no_grad()
    def _fuse(self, context: int) -> FusedModel | None:
        """It is tried on one short prompt, with a page of its own."""
        config, device, count = self.model.config, self.model.device, _TRIAL_TOKENS
        positions = torch.arange(count, device=device)
        tokens = (2 * positions + 1) * config.vocab_size // (2 * count)
        starts = torch.tensor([0, count], dtype=torch.int32, device=device)
        keys, values = (pool.new_empty((1, count, *pool.shape[3:])) for pool in self.pools)
        page = PagedLayer((keys, values), Batch(starts[None, :1], starts, starts[1:]), positions, None)
        paged = [page] * config.num_hidden_layers
        try:
            fused = FusedModel(self.model, max(context, count))
            fused.check(tokens, positions, paged, lambda: self._own_logits(tokens, positions, paged))
        except (MismatchError, ValueError) as reason:  # The second is for a size that an operation refuses.
            _log.warning("Each step runs the model's own forward pass, which is slower: %s", reason)
            return None
        return fused

    def is_fused(self) -> bool:
        """Whether a step now goes round the model's own forward pass."""
        return self._fused is not None and self._watch.is_unchanged()

    def logits(
        self,
        tokens: Tensor,
        positions: Tensor,
        batches: Sequence[Batch],
        slots: Sequence[Tensor],
        wanted: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Caches the tokens' keys, and returns the logits of those that are `wanted`, or of all.

        `batches` and `slots` have one entry for each group. `out` is fp32.
        """
        layers = {
            layer: PagedLayer(caches, batch, group_slots, window)
            for (window, members), batch, group_slots in zip(self._groups, batches, slots, strict=True)
            for layer, caches in zip(members, self._caches, strict=True)
        }
        paged = [layers[layer] for layer in range(len(layers))]
        if self._fused is not None and self.is_fused():
            return self._fused.logits(tokens, positions, paged, wanted, out)
        logits = self._own_logits(tokens, positions, paged, wanted)
        return logits if out is None else out.copy_(logits)

    def _own_logits(
        self, tokens: Tensor, positions: Tensor, paged: PagedStep, wanted: Tensor | None = None
    ) -> Tensor:
        logits: Tensor = self.model(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=self._no_mask,
            use_cache=False,
            output_router_logits=False,
            logits_to_keep=0 if wanted is None else wanted,
            paged_step=paged,
        ).logits
        return logits[0]
