"""Fewer launches between Turnout's kernels. In decode, each costs more than the little work that it does."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention, eager_attention_forward

from turnout.integrations.transformers.attention import NAMES
from turnout.mla_attention import rotate, rotation


class FusedNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Autocast widens a norm's result, and the model's own norms keep x's dtype.
        return super().forward(x).to(x.dtype)


def fuse_norms(model: Any) -> None:
    """One launch each, in place of eight. Those that transformers keeps in fp32 stay as they are."""
    for name, stock in list(model.named_modules()):
        if type(stock).__name__.endswith("RMSNorm") and stock.weight.dtype == model.dtype:
            norm = FusedNorm(stock.weight.shape, stock.variance_epsilon, device="meta")
            norm.weight, norm.variance_epsilon = stock.weight, stock.variance_epsilon
            model.set_submodule(name, norm)


def join(parts: Sequence[Any], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """One weight and bias for linear layers of one input. Their own become views of these."""
    first, rows = parts[0].weight, [len(part.weight) for part in parts]
    weight = torch.empty(sum(rows), first.shape[1], dtype=first.dtype, device=device)
    bias = weight.new_zeros(sum(rows)) if any(part.bias is not None for part in parts) else None
    for name, whole in (("weight", weight), ("bias", bias)):
        for part, view in zip(parts, whole.split(rows), strict=True) if whole is not None else ():
            if (parameter := getattr(part, name)) is not None:
                parameter.data = view.copy_(parameter.detach())
    return weight, bias


class FusedAttention(nn.Module):
    """A stock attention module with a quicker forward, which reads its layers' weights without calling them.

    The layers keep their names and hold the only copy, so that the stock forward still works.
    """

    _held: list[Tensor]
    _addresses: list[int]

    def _bypassed(self) -> list[nn.Module]:
        raise NotImplementedError

    def _join(self, device: torch.device) -> None:
        raise NotImplementedError

    def fuse(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._join(device)
        self._held = _parameters(self._bypassed())
        self._addresses = [each.data_ptr() for each in self._held]

    def can_bypass(self) -> bool:
        """Not if a layer has a hook or an adapter. Weights that have moved are joined again."""
        layers = self._bypassed()
        for layer in layers:
            is_hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in layer.__dict__
            if is_hooked or type(layer) not in (nn.Linear, nn.LayerNorm, FusedNorm):
                return False
        now = _parameters(layers)
        if torch.compiler.is_compiling():
            return len(now) == len(self._held) and all(a is b for a, b in zip(now, self._held, strict=True))
        if [each.data_ptr() for each in now] != self._addresses:
            self.fuse(now[0].device)
        return True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.can_bypass()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.can_bypass()


def _parameters(layers: list[nn.Module]) -> list[Tensor]:
    return [each for layer in layers for each in layer._parameters.values() if each is not None]


def fuse_gpt_oss_attention(model: Any, device: torch.device) -> None:
    """One projection in place of three, and three launches for RoPE in place of fourteen."""
    for layer in model.model.layers:
        layer.self_attn.__class__ = FusedGptOssAttention
        layer.self_attn.fuse(device)
    model.model.rotary_emb.register_forward_hook(_as_rotation)


def _as_rotation(
    module: nn.Module, arguments: Any, cos_and_sin: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    return rotation(*cos_and_sin)


class FusedGptOssAttention(FusedAttention, GptOssAttention):
    def _bypassed(self) -> list[nn.Module]:
        return [self.q_proj, self.k_proj, self.v_proj]

    def _join(self, device: torch.device) -> None:
        self._qkv = join(self._bypassed(), device)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        if self.config._attn_implementation in NAMES and self.can_bypass():
            projected = nn.functional.linear(hidden_states, *self._qkv)
        else:
            projected = torch.cat([layer(hidden_states) for layer in self._bypassed()], -1)
        turning, value = projected.unflatten(-1, (-1, self.head_dim)).split((heads + kv_heads, kv_heads), 2)
        query, key = rotate(turning, *position_embeddings).transpose(1, 2).split((heads, kv_heads), 1)
        value = value.transpose(1, 2)
        if past_key_values is not None:
            key, value = past_key_values.update(key, value, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        out, weights = attend(
            self,
            query,
            key,
            value,
            attention_mask,
            dropout=self.attention_dropout if self.training else 0.0,
            scaling=self.scaling,
            sliding_window=self.sliding_window,
            s_aux=self.sinks,
            **kwargs,
        )
        return self.o_proj(out.flatten(2)), weights
