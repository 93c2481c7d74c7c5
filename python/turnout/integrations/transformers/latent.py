"""transformers' latent attention modules, running on Turnout unless a call needs their own forward."""

import dataclasses
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Attention
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention
from transformers.models.glm4_moe_lite.modeling_glm4_moe_lite import Glm4MoeLiteAttention
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaAttention

from turnout._layers.joining import is_hooked
from turnout._layers.mla.steps import MlaCache, MlaShape, MlaSteps
from turnout._layers.rope import rotation
from turnout.checkpoint.attention import read_shape
from turnout.checkpoint.families import FAMILIES
from turnout.checkpoint.loader import Checkpoint
from turnout.integrations.transformers import private
from turnout.integrations.transformers.attention import NAME
from turnout.integrations.transformers.caches import CACHE, pop_cache
from turnout.integrations.transformers.fusion import JoinedModule, is_plain, linears, matrix_of
from turnout.integrations.transformers.gradients import refusing_gradients
from turnout.integrations.transformers.masks import additive_mask, indexer_masks, table_mask
from turnout.integrations.transformers.paged import PagedStep

_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", CACHE, "inputs_embeds", "use_cache")
_NEEDS_STOCK = (
    "output_attentions, another attn_implementation, or a hook or adapter inside latent attention needs "
    "transformers' own forward, which cannot {}; "
    'expected the model to be loaded with attn_implementation="eager".'
)
_CANNOT_BATCH = _NEEDS_STOCK.format("batch requests continuously")


def shapes(source: Checkpoint) -> list[MlaShape]:
    """Each layer's, with RoPE's rows in the order in which transformers keeps them."""
    family = source.architecture.family
    orders = {
        "in_pairs": source.config.choice("rope_interleave", family.rope_interleave, True),
        "index_in_pairs": family.indexer is not None and family.indexer.interleaved,
    }
    layers = range(source.architecture.layers)
    return [dataclasses.replace(read_shape(source, layer)[0], **orders) for layer in layers]


def set_norm_epsilon(model: Any) -> None:
    """transformers leaves these two at 1e-6. GLM-5 was trained with the config's, which is 1e-5."""
    for layer in model.model.layers:
        for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
            if norm is not None:
                norm.variance_epsilon = model.config.rms_norm_eps


def install(model: Any, layer_shapes: list[MlaShape], device: torch.device) -> None:
    for layer, shape in zip(model.model.layers, layer_shapes, strict=True):
        module = layer.self_attn
        module.__class__ = next(each for each in _CLASSES if issubclass(each, type(module)))
        module._shape = shape
        module.fuse(device)
    model.base_model.register_forward_pre_hook(_choose_forward, with_kwargs=True)


def refuse_batching_if_altered(model: Any) -> None:
    """Now, since the manager's thread would only log it."""
    if FAMILIES[model.config.model_type].latent_attention and not _can_bypass(model.base_model):
        raise ValueError(_CANNOT_BATCH)


def _can_bypass(model: Any) -> bool:
    modules = (layer.self_attn for layer in model.layers)
    return all(isinstance(module, LatentAttention) and module.can_bypass() for module in modules)


def _choose_forward(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Once for all layers, since the two forwards differ in their caches and their indices."""
    kwargs = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    kwargs[CACHE] = cache = pop_cache(kwargs)
    first = model.layers[0].self_attn
    on_turnout = (
        private.attention_name(model.config) == NAME
        and not kwargs.get("output_attentions")
        and _can_bypass(model)
        and first.wrote(cache) is not False
    )
    if on_turnout and first.is_sparse:
        kwargs["attention_mask"] = indexer_masks(model.config, kwargs)
    return (), {**kwargs, "on_turnout": on_turnout}


class LatentAttention(JoinedModule):
    """A transformers cache holds each token's latent and rotary key as its one key, and the indexer's key as
    its value, so that beam search, cropping and offloading work as they are.
    """

    config: Any
    layer_idx: int
    _shape: MlaShape

    @property
    def is_sparse(self) -> bool:
        return hasattr(self, "indexer")

    def can_bypass(self) -> bool:
        """Not if a layer has a hook or an adapter."""
        layers = dict(self._modules)
        if (indexer := layers.pop("indexer", None)) is not None:
            if is_hooked(indexer):
                return False
            layers |= indexer._modules
        return all(is_plain(layer) for layer in layers.values() if layer is not None)

    def _groups(self) -> list[list[Any]]:
        down, up = self._down_and_up()
        return [down, up] if self._shape.query_rank else [up + down]

    def _down_and_up(self) -> tuple[list[Any], list[Any]]:
        stock: Any = self
        shape = self._shape
        down = [stock.q_a_proj, stock.kv_a_proj_with_mqa] if shape.query_rank else [stock.kv_a_proj_with_mqa]
        up = [stock.q_b_proj if shape.query_rank else stock.q_proj]
        if shape.index_heads:
            down += [stock.indexer.wk, stock.indexer.weights_proj]
            up.append(stock.indexer.wq_b)
        return down, up

    def _steps(self) -> MlaSteps:
        stock: Any = self
        shape = self._shape
        down, up = map(linears, self._down_and_up())
        key_up, value_up = stock.kv_b_proj.weight.unflatten(0, (shape.heads, -1)).split(
            (shape.nope, shape.value), 1
        )
        index_norm = stock.indexer.k_norm if shape.index_heads else None
        return MlaSteps(
            shape,
            down,
            up,
            query_norm=stock.q_a_layernorm.weight if shape.query_rank else None,
            latent_norm=stock.kv_a_layernorm.weight,
            key_up=key_up,
            value_up=value_up,
            output=matrix_of(stock.o_proj),
            output_bias=stock.o_proj.bias,
            index_norm=None if index_norm is None else index_norm.weight,
            index_norm_bias=None if index_norm is None else index_norm.bias,
        )

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Tensor | tuple[Tensor, Tensor],
        attention_mask: object = None,
        *,
        paged_step: PagedStep | None = None,
        on_turnout: bool = False,
        **kwargs: Any,
    ) -> Any:
        cache = kwargs[CACHE] = pop_cache(kwargs)
        if on_turnout:
            indices = kwargs.get("prev_topk_indices")
            with torch.no_grad():
                out, indices = self._run(
                    hidden_states, position_embeddings, attention_mask, cache, paged_step, indices
                )
            if torch.is_grad_enabled():
                out = refusing_gradients(out, hidden_states, *self.parameters())
            return (out, None, indices) if hasattr(self, "skip_topk") else (out, None)
        if paged_step is not None or getattr(attention_mask, "is_ragged", False):
            raise ValueError(_CANNOT_BATCH)
        if self.wrote(cache):
            raise ValueError(_NEEDS_STOCK.format("continue a cache that Turnout began"))
        if private.attention_name(self.config) == NAME:
            attention_mask = additive_mask(attention_mask, hidden_states.shape[:2], hidden_states.dtype)
        return super().forward(
            hidden_states=hidden_states,
            position_embeddings=position_embeddings,
            attention_mask=attention_mask,
            **kwargs,
        )

    def wrote(self, cache: Any) -> bool | None:
        """Whether this layer's cache has Turnout's layout or transformers', or None while it has neither."""
        if cache is None or self.layer_idx >= len(cache.layers):
            return None
        layer, shape = cache.layers[self.layer_idx], self._shape
        if layer.keys is None or layer.keys.dim() != 4:
            return None
        found = layer.keys.shape[1], layer.keys.shape[3], layer.values.shape[3]
        return found == (1, shape.latent + shape.rope, shape.index_dim)

    def _run(
        self,
        hidden_states: Tensor,
        position_embeddings: Tensor | tuple[Tensor, Tensor],
        attention_mask: object,
        past_key_values: transformers.Cache | None,
        paged_step: PagedStep | None,
        indices: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        steps, shape, rows = self._steps(), self._shape, hidden_states.shape[:2]
        cos_and_sin = (each.expand(*rows, -1).flatten(0, 1) for each in _cos_and_sin(position_embeddings))
        new = steps.project(hidden_states.flatten(0, 1), *rotation(*cos_and_sin))
        if paged_step is None:
            keys, index_keys = (
                each.unflatten(0, rows)[:, None].contiguous()
                for each in (torch.cat((new.latent, new.rope), -1), new.index_keys)
            )
            if past_key_values is not None:
                keys, index_keys = past_key_values.update(keys, index_keys, self.layer_idx)
            batch = table_mask(attention_mask, rows[1], keys).batch
            cache = MlaCache(keys.flatten(0, 2)[:, None], None, index_keys.flatten(0, 2)[:, None])
        else:
            (keys, index_keys), batch, slots, _ = paged_step[self.layer_idx]
            cache = MlaCache(keys, None, index_keys)
            steps.write(new, cache, slots)
        if shape.index_heads:
            indices = steps.choose(new, cache, batch) if steps.must_choose(cache, batch) else None
        return steps.attend(new.q, cache, batch, indices).unflatten(0, rows), indices


class TurnoutDeepseekV2Attention(LatentAttention, DeepseekV2Attention): ...


class TurnoutDeepseekV3Attention(LatentAttention, DeepseekV3Attention): ...


class TurnoutDeepseekV32Attention(LatentAttention, DeepseekV32Attention): ...


class TurnoutGlm4MoeLiteAttention(LatentAttention, Glm4MoeLiteAttention): ...


class TurnoutGlmMoeDsaAttention(LatentAttention, GlmMoeDsaAttention): ...


_CLASSES = LatentAttention.__subclasses__()


def _cos_and_sin(embeddings: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """One of each for every pair. DeepSeek-V2 gives complex numbers, and the others each value twice."""
    if isinstance(embeddings, Tensor):
        return embeddings.real, embeddings.imag
    cos, sin = embeddings
    return cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
