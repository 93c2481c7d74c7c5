"""Fewer launches between Turnout's kernels. In decode, each costs more than the little work that it does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, SupportsIndex

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention, eager_attention_forward

from turnout._layers.joining import as_one_tensor, is_hooked, join_parameters
from turnout._layers.linear import PackedLinear, join_packed, packed_of, packed_runs
from turnout._layers.products import Linear, normalized, product
from turnout._layers.rope import rotate, rotation
from turnout._weights.weight import Weight
from turnout.integrations.transformers import private
from turnout.integrations.transformers.attention import NAME
from turnout.integrations.transformers.caches import pop_cache

QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")


class FusedNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        assert self.eps is not None
        return normalized(x, self.weight, self.eps)


class FewTokenLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias)


_DENSE = (nn.Linear, FewTokenLinear)


def speed_up_linears(model: Any) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = FewTokenLinear


def fuse_norms(model: Any) -> None:
    """One launch each, in place of eight. Those that transformers keeps in fp32 stay as they are."""
    for name, stock in list(model.named_modules()):
        if type(stock).__name__.endswith("RMSNorm") and stock.weight.dtype == model.dtype:
            norm = FusedNorm(stock.weight.shape, stock.variance_epsilon, device="meta")
            # A checkpoint's file need not align it, and the kernel would then take a copy at each call.
            with torch.inference_mode(False):
                stock.weight.data = stock.weight.detach().clone()
            norm.weight, norm.variance_epsilon = stock.weight, stock.variance_epsilon
            model.set_submodule(name, norm)


def join(layers: Sequence[Any], device: torch.device) -> None:
    """For linear layers with the same input: puts their weights in one matrix, their biases in one vector."""
    if all(type(layer) in _DENSE for layer in layers):
        join_parameters([layer.weight for layer in layers], device)
        join_parameters([layer.bias for layer in layers], device)
        return
    join_packed(layers, device)
    for run, whole in packed_runs(layers):
        if whole is not None:
            join_parameters([layer.bias for layer in run], device)


def joined(layers: Sequence[Any]) -> Linear | None:
    """The one weight and bias of these layers, if their own still lie end to end.

    Nothing is kept between calls, so no change to a parameter can be missed. A compiled graph cannot see
    addresses, and takes the layers one by one.
    """
    if torch.compiler.is_compiling() or any(type(layer) not in _DENSE for layer in layers):
        return None
    return _with_bias(_as_one_tensor([layer.weight for layer in layers]), layers)


def _with_bias(weight: Tensor | Weight | None, layers: Sequence[Any]) -> Linear | None:
    if weight is None:
        return None
    biases = [layer.bias for layer in layers]
    if all(bias is None for bias in biases):
        return weight, None
    bias = _as_one_tensor(biases)
    return None if bias is None else (weight, bias)


def matrix_of(layer: Any) -> Tensor | Weight:
    """Of a linear layer that `is_plain`."""
    matrix: Tensor | Weight = packed_of(layer) or layer.weight
    return matrix


def linears(layers: Sequence[Any]) -> list[Linear]:
    """Layers of one input, with those that are joined as one."""
    if len(layers) == 1 or torch.compiler.is_compiling():
        return [(matrix_of(layer), layer.bias) for layer in layers]
    if (whole := joined(layers)) is not None:
        return [whole]
    found: list[Linear] = []
    for run, weight in packed_runs(layers):
        whole = _with_bias(weight, run)
        found += [(matrix_of(layer), layer.bias) for layer in run] if whole is None else [whole]
    return found


def _any_joined(layers: Sequence[Any]) -> bool:
    return joined(layers) is not None or any(_with_bias(whole, run) for run, whole in packed_runs(layers))


def _as_one_tensor(parts: list[Any]) -> Tensor | None:
    return as_one_tensor(parts) if all(type(part) is nn.Parameter for part in parts) else None


def is_plain(layer: nn.Module) -> bool:
    """Whether its weights alone say what it does: it has no hook or adapter."""
    return type(layer) in (*_DENSE, PackedLinear, nn.LayerNorm, FusedNorm) and not is_hooked(layer)


class JoinedModule(nn.Module):
    """A stock module whose linear layers of one input are views of one matrix, after a move or a copy too.

    The layers keep their names and hold the only copy, so that the stock forward still works.
    """

    def _groups(self) -> list[list[Any]]:
        """The linear layers of each input."""
        raise NotImplementedError

    def fuse(self, device: torch.device) -> None:
        for layers in self._groups():
            join(layers, device)

    def _which_are_joined(self) -> list[bool]:
        return [_any_joined(layers) for layers in self._groups()]

    def _join_again(self, were_joined: list[bool]) -> None:
        """Moves and copies take one parameter at a time. Those that a user has separated stay apart."""
        for layers, was_joined in zip(self._groups(), were_joined, strict=True):
            if was_joined and not _any_joined(layers):
                join(layers, next(matrix_of(each) for each in layers if isinstance(each, nn.Linear)).device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        were_joined = self._which_are_joined()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._join_again(were_joined)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_were_joined": self._which_are_joined()}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._join_again(vars(self).pop("_were_joined"))


class JoinedStock(JoinedModule):
    """Keeps the stock forward, and only lays the weights out for the step loop."""

    stock: type[nn.Module]

    def _groups(self) -> list[list[Any]]:
        return [[self._modules[name] for name in names] for names in _joinable(self)]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _new_joined, (self.stock,), self.__getstate__()


def _joinable(module: nn.Module) -> list[tuple[str, ...]]:
    return [names for names in (QKV, GATE_UP) if set(names) <= module._modules.keys()]


@functools.cache
def _joined_class(stock: type) -> type[JoinedStock]:
    return type(stock.__name__, (JoinedStock, stock), {"stock": stock})


def _new_joined(stock: type) -> JoinedStock:
    return object.__new__(_joined_class(stock))


def join_projections(model: Any, device: torch.device) -> None:
    """Of the attention modules and dense MLPs that are still transformers' own."""
    for module in model.modules():
        if _joinable(module) and not isinstance(module, JoinedModule):
            stock: type = type(module)
            module.__class__ = _joined_class(stock)
            module.fuse(device)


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


class FusedGptOssAttention(JoinedModule, GptOssAttention):
    def _groups(self) -> list[list[Any]]:
        return [[self.q_proj, self.k_proj, self.v_proj]]

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        (layers,) = self._groups()
        name = private.attention_name(self.config)
        can_bypass = name == NAME and all(map(is_plain, layers))
        if can_bypass and len(qkv := linears(layers)) == 1:
            projected = product(hidden_states, *qkv[0])
        else:
            projected = torch.cat([layer(hidden_states) for layer in layers], -1)
        q_and_k, value = projected.unflatten(-1, (-1, self.head_dim)).split((heads + kv_heads, kv_heads), 2)
        query, key = rotate(q_and_k, *position_embeddings).transpose(1, 2).split((heads, kv_heads), 1)
        value = value.transpose(1, 2)
        if (cache := pop_cache(kwargs)) is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
        out, probabilities = attend(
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
        return self.o_proj(out.flatten(2)), probabilities
