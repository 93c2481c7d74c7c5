"""Reads a transformers model as a `Decoder`, which shares its weights and does not call its modules."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from turnout._layers.decoder.attention import GroupedAttention, LatentAttention
from turnout._layers.decoder.feed_forward import AnyBlock, Mlp, Moe
from turnout._layers.decoder.projection import Norm, Projection
from turnout._layers.decoder.stack import Decoder, Sublayer
from turnout._layers.paged_batch import PagedLayer
from turnout.checkpoint.families import ACTIVATIONS, FAMILIES
from turnout.integrations.transformers import latent, private
from turnout.integrations.transformers.blocks import TurnoutBlock
from turnout.integrations.transformers.fusion import (
    GATE_UP,
    QKV,
    FusedGptOssAttention,
    FusedNorm,
    JoinedStock,
    is_plain,
    linears,
)
from turnout.integrations.transformers.watch import has_global_hooks

_ROTARY_MULTIPLE = 16
# Bounds the memory that the model's own RoPE takes on the way.
_POSITIONS_AT_ONCE = 16384
# Of what a part changes, and of the bf16 stream that it is added to.
_TOLERANCE, _ROUNDING = 0.06, 0.01


class MismatchError(Exception):
    """Only the model's own forward computes what it does."""


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise MismatchError(f"{otherwise}.")


class FusedModel:
    def __init__(self, model: Any, context: int) -> None:
        """For positions below `context`. Raises `MismatchError`."""
        config, base = model.config, model.model
        _check_modules(model)
        self._layers = base.layers
        self._embed, self._dtype, self._block = (
            base.embed_tokens,
            model.dtype,
            FAMILIES[config.model_type].block,
        )
        embedding, multiplier, self._logits_divisor = 1.0, 1.0, 1.0
        if config.model_type == "granitemoe":
            embedding, self._logits_divisor = base.embedding_multiplier, config.logits_scaling
            multiplier, *others = {layer.residual_multiplier for layer in base.layers}
            _expect(not others, "its layers' residual multipliers differ")
        # RMSNorm ignores its input's scale. So a stream that is divided by the multiplier takes each update
        # as it is. In fp16 it could overflow.
        self._stream_scale = 1 / multiplier if multiplier > 0 and self._dtype == torch.bfloat16 else 1.0
        self._embedding_scale = embedding * self._stream_scale
        self._decoder = Decoder(
            [self._layer(layer) for layer in base.layers],
            self._projection([model.lm_head], self._stream_norm(base.norm)),
            _cos_sin(base.rotary_emb, context, model.device),
            multiplier if self._stream_scale == 1 else 1.0,
        )

    def logits(
        self,
        tokens: Tensor,
        positions: Tensor,
        paged: Sequence[PagedLayer],
        wanted: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        x, residual = self._decoder.run(self._embedded(tokens), positions, paged)
        if wanted is not None:
            x, residual = x.index_select(0, wanted), residual.index_select(0, wanted)
        return self._head(x, residual, out)

    def check(
        self, tokens: Tensor, positions: Tensor, paged: Sequence[PagedLayer], own: Callable[[], Tensor]
    ) -> None:
        """Compares both ends, and the first layer of each kind, with what they give during `own`.

        Each gets the input that it has there, since errors and other choices of experts grow along a model.
        """
        inputs, outputs = [], []

        def record(_layer: nn.Module, arguments: tuple[Tensor], result: Tensor | tuple[Tensor, ...]) -> None:
            inputs.append(arguments[0][0] * self._stream_scale)
            outputs.append((result if isinstance(result, Tensor) else result[0])[0] * self._stream_scale)

        with contextlib.ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(record))
            logits = own()
        _expect(len(inputs) == len(self._layers), "it does not call each layer once")
        _expect_close(self._embedded(tokens), inputs[0], inputs[0], "its embedding")
        _expect_close(self._head(outputs[-1]), logits, logits, "its head")
        kinds = [(first.sizes, second.sizes) for first, second in self._decoder.layers]
        for layer in map(kinds.index, dict.fromkeys(kinds)):
            x, residual = self._decoder.run(inputs[layer].clone(), positions, paged, slice(layer, layer + 1))
            _expect_close(x + residual, outputs[layer], outputs[layer] - inputs[layer], f"its layer {layer}")

    def _embedded(self, tokens: Tensor) -> Tensor:
        x: Tensor = self._embed(tokens)
        return x if self._embedding_scale == 1 else x.mul_(self._embedding_scale)

    def _head(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        logits = self._decoder.head(x, residual, out)
        return logits if self._logits_divisor == 1 else logits.div_(self._logits_divisor)

    def _layer(self, layer: Any) -> tuple[Sublayer, Sublayer]:
        _expect_parts(layer, "input_layernorm", "self_attn", "post_attention_layernorm", self._block)
        first, second = map(self._stream_norm, (layer.input_layernorm, layer.post_attention_layernorm))
        is_latent = isinstance(layer.self_attn, latent.LatentAttention)
        attention = (self._latent if is_latent else self._grouped)(first, layer.self_attn)
        return attention, self._feed_forward(second, getattr(layer, self._block))

    def _grouped(self, norm: Norm, module: Any) -> Sublayer:
        head_norms = ("q_norm", "k_norm") if hasattr(module, "q_norm") else ()
        _expect_parts(module, *QKV, "o_proj", *head_norms)
        _expect(getattr(module.config, "clip_qkv", None) is None, "it sets clip_qkv")
        norms = (self._norm(module.q_norm), self._norm(module.k_norm)) if head_norms else None
        _expect(norms is None or norms[0].epsilon == norms[1].epsilon, "its heads' norms differ in epsilon")
        return GroupedAttention(
            self._projection([getattr(module, name) for name in QKV], norm),
            self._projection([module.o_proj]),
            module.config.num_attention_heads,
            module.head_dim,
            module.scaling,
            getattr(module, "sinks", None),
            norms,
        )

    def _latent(self, norm: Norm, module: latent.LatentAttention) -> Sublayer:
        _expect(module.can_bypass(), "its latent attention has a hook or an adapter")
        steps, (down, *up) = module._steps(), module._groups()
        _expect(steps.latent_norm.dtype == self._dtype, "a norm has another dtype than the model")
        query_norm = None if steps.query_norm is None else Norm(steps.query_norm, steps.shape.norm_epsilon)
        return LatentAttention(
            self._projection(down, norm),
            self._projection(up[0], query_norm) if up else None,
            Projection([(steps.output, steps.output_bias)]),
            steps,
        )

    def _feed_forward(self, norm: Norm, block: Any) -> Sublayer:
        if isinstance(block, TurnoutBlock):
            _expect(not block._is_router_altered(), "a router was replaced")
            layer = block.layer
            return Moe(norm, layer) if Moe.fits(layer, self._dtype) else AnyBlock(norm, layer)
        _expect_parts(block, *GATE_UP, "down_proj", "act_fn")
        gate_up = self._projection([block.gate_proj, block.up_proj], norm)
        _expect(is_plain(block.down_proj), "a linear layer has an adapter")
        is_silu = ACTIVATIONS.get(block.config.hidden_act) == "silu" and "SiLU" in type(block.act_fn).__name__
        return Mlp(gate_up, *linears([block.down_proj])) if is_silu else AnyBlock(norm, block)

    def _projection(self, layers: list[Any], norm: Norm | None = None) -> Projection:
        _expect(all(map(is_plain, layers)), "a linear layer has an adapter")
        return Projection(linears(layers), norm)

    def _norm(self, module: Any) -> Norm:
        _expect(type(module) is FusedNorm, "a norm is not Turnout's")
        _expect(module.weight.dtype == self._dtype, "a norm has another dtype than the model")
        return Norm(module.weight, module.eps)

    def _stream_norm(self, module: Any) -> Norm:
        weight, epsilon = self._norm(module)
        return Norm(weight, epsilon * self._stream_scale**2)


def _expect_close(actual: Tensor, expected: Tensor, change: Tensor, part: str) -> None:
    """For one token in three: a near tie may send the others to other experts."""
    error, size, changed = (each.float().norm(dim=1) for each in (actual - expected, expected, change))
    is_close = (error <= _TOLERANCE * changed + _ROUNDING * size) | ~size.isfinite()
    _expect(3 * int(is_close.sum()) >= len(is_close), f"{part} gives other values than Turnout's")


def _check_modules(model: Any) -> None:
    _expect(not has_global_hooks(), "every module has a hook")
    for name, module in model.named_modules():
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        is_hooked = not all(private.is_recorder(hook) or _is_ours(hook) for hook in hooks)
        _expect(not is_hooked and "forward" not in vars(module), f"{name or 'the model'} has a hook")
        _expect(not module.training, "it is in training mode")
    _expect_parts(model, "model", "lm_head")
    _expect_parts(model.model, "embed_tokens", "layers", "norm", "rotary_emb")
    _expect_parts(model.model.rotary_emb)
    _expect(type(model.model.embed_tokens) is nn.Embedding, "its embedding has an adapter")


def _is_ours(hook: object) -> bool:
    return str(getattr(hook, "__module__", None)).startswith("turnout.")


def _expect_parts(module: nn.Module, *names: str) -> None:
    """It is one of transformers' own, with these children and no other."""
    kind: Any = module.stock if type(module).__base__ is JoinedStock else type(module)
    is_stock = kind.__module__.startswith("transformers.models.") or kind is FusedGptOssAttention
    _expect(is_stock and set(module._modules) == set(names), f"its {kind.__name__} is of an unknown form")


def _cos_sin(rotary: Any, context: int, device: torch.device) -> Tensor:
    """The values of the model's own RoPE, in fp32."""
    pairs = len(rotary.inv_freq)
    _expect(2 * pairs % _ROTARY_MULTIPLE == 0, f"its RoPE turns {2 * pairs} channels")
    table = torch.empty(context, 2 * pairs, dtype=torch.float32, device=device)
    positions = torch.arange(context, device=device)
    for rows, part in zip(table.split(_POSITIONS_AT_ONCE), positions.split(_POSITIONS_AT_ONCE), strict=True):
        found = rotary.forward(table, part[None])
        halves = (found.real, found.imag) if isinstance(found, Tensor) else found
        torch.cat([half[0, :, :pairs] for half in halves], 1, out=rows)
    return table
