"""MoeLayer: a model's whole MoE block, from hidden states to hidden states."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from turnout import _arguments
from turnout._layers.distributed import LAYERS, Groups
from turnout._layers.router import Router as Router
from turnout._layers.router import project
from turnout._layers.state import Layer, Place, experts_tensors, experts_with, without_casts
from turnout._ops.moe import explain, explain_on_h100, moe, moe_from_logits
from turnout._ops.plan import Plan
from turnout._ops.route import route
from turnout._tuning.file import Tuning
from turnout._weights.experts import Experts

INPUT_DTYPES = (torch.bfloat16, torch.float16)
_LATENT_NAMES = ("latent.down", "latent.up")
_WHY_NEEDED = {
    "token_ids": "each token's id, by which this layer chooses its experts",
    "router_input": "the residual stream, which this layer's router reads in place of x",
}


def input_dtype(given: torch.dtype | str | None, stored: object) -> torch.dtype:
    """A `dtype` argument. It defaults to the checkpoint's, or to bf16 if layers do not take that."""
    if given is None or given == "auto":
        return torch.float16 if stored in (torch.float16, "float16") else torch.bfloat16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or dtype not in INPUT_DTYPES:
        raise TypeError(f"dtype is {given!r}; expected torch.bfloat16 or torch.float16.")
    return dtype


class _Tokens(NamedTuple):
    """A call's inputs, with one row for each token."""

    x: Tensor
    router_input: Tensor
    ids: Tensor | None


class MoeLayer(Layer):
    """The router, the routed experts and the shared experts of one layer. `load_layer` makes one.

    A call never reads device data on the host, so a CUDA graph can capture it. It is for inference: no
    gradient flows through it. `to` moves it between devices, and leaves the weights in their format.
    """

    _PARTS = ("router", "experts", "shared", "shared_gate", "latent")
    _latent: tuple[Tensor, ...] = ()

    def __init__(
        self,
        router: Router,
        experts: Experts,
        *,
        shared: Experts | None = None,
        folded: int = 0,
        shared_gate: Tensor | None = None,
        latent: Sequence[Tensor] = (),
        groups: Groups | None = None,
        notes: Sequence[str] = (),
        place: Place | None = None,
    ) -> None:
        """Private. The shared expert is either `shared`, or the last `folded` of `experts`.

        `latent` has the matrices that take x to the width of `experts`, and their sum back.
        """
        super().__init__()
        self.router = router
        self.experts = experts
        self.shared = shared
        self._folded = folded
        self._shared_gate = shared_gate
        self._latent = tuple(latent)
        self._place = place or Place()
        self._groups = (groups or Groups()).tagged(self._place.layer, router.weight)
        self._key = self._groups.key_for(self)
        self._notes = tuple(notes)
        self._slots = self._slot_template(experts.device)

    def _slot_template(self, device: torch.device) -> Tensor:
        """One token's ids, and the bits of its gates, with the shared expert's slots filled in."""
        count = self.experts.count
        shared_ids = range(count - self._folded, count) if self._folded else [0]
        ids = torch.tensor([-1] * self.router.top_k + list(shared_ids), dtype=torch.int32, device=device)
        return torch.stack((ids, torch.ones_like(ids, dtype=torch.float32).view(torch.int32)))

    @property
    def device(self) -> torch.device:
        return self.experts.device

    @property
    def hidden(self) -> int:
        """The width of `x`. Between latent projections, the routed experts have another."""
        return self._latent[0].shape[1] if self._latent else self.experts.hidden

    @property
    def nbytes(self) -> int:
        """The bytes of the routed and the shared experts."""
        return self.experts.nbytes + (0 if self.shared is None else self.shared.nbytes)

    def forward(
        self,
        x: Tensor,
        *,
        out: Tensor | None = None,
        token_ids: Tensor | None = None,
        router_input: Tensor | None = None,
    ) -> Tensor:
        """Runs the layer on `x`, which is bf16 or fp16 [..., H].

        Args:
            out: like `x`, and may be `x`.
            token_ids: int32 or int64 [...]. DeepSeek-V4's first layers need them, to choose their experts.
            router_input: like `x`, and what the router reads in its place. Gemma 4's layers need it.
        """
        result: Tensor
        in_place = None
        if not self._groups:
            tokens = self._tokens(x, out, token_ids, router_input)
            if out is not None and out.is_contiguous() and self.shared is None and not self._latent:
                in_place = out.detach().view(tokens.x.shape)
            result = self._finish(self._run_here(tokens, in_place), tokens.x)
        elif is_compiling():
            others = (None if each is None else each.detach() for each in (out, token_ids, router_input))
            result = _on_ranks(x.detach(), *others, self._key)
        else:
            result = self._run_on_ranks(x, out, token_ids, router_input)
        if out is None:
            return result.view(x.shape)
        if result is not in_place:
            out.detach().copy_(result.view(out.shape))
        return out

    def _tokens(
        self, x: Tensor, out: Tensor | None, token_ids: Tensor | None, router_input: Tensor | None
    ) -> _Tokens:
        self._check(x, out)
        if self.router.needs or token_ids is not None or router_input is not None:
            self._check_for_router(x, token_ids, router_input)
        rows = self._rows(x)
        return _Tokens(
            rows,
            rows if router_input is None else self._rows(router_input),
            None if token_ids is None else token_ids.reshape(-1),
        )

    def _rows(self, x: Tensor) -> Tensor:
        return x.detach().reshape(-1, x.shape[-1])

    def _experts_input(self, x: Tensor) -> Tensor:
        return project(x, self._latent[0]) if self._latent else x

    def _run_here(self, tokens: _Tokens, out: Tensor | None = None) -> Tensor:
        router, x = self.router, self._experts_input(tokens.x)
        if self._folded or router.needs:
            return moe(x, self.experts, *self._route(*tokens), out=out)
        logits = router.logits(tokens.router_input)
        return moe_from_logits(x, self.experts, logits, router.top_k, out=out, **router.options)

    def _finish(self, total: Tensor, x: Tensor) -> Tensor:
        """From the routed experts' sum to the layer's. It is linear, so each rank can finish its own part."""
        if self._latent:
            total = project(total.to(x.dtype), self._latent[1])
        return total if self.shared is None else total.add_(moe(x, self.shared, *self._shared_slots(x)))

    def _run_chosen(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        """With these choices, [T, k] each, in place of the router's."""
        self._check(x, None)
        rows = self._rows(x)
        total = moe(self._experts_input(rows), self.experts, *self._with_folded(rows, ids, gates))
        return self._finish(total, rows).view(x.shape)

    def _run_on_ranks(
        self, x: Tensor, out: Tensor | None, token_ids: Tensor | None, router_input: Tensor | None
    ) -> Tensor:
        """All that can fail, the checks too, runs where the groups can tell the other ranks."""
        groups, experts = self._groups, self.experts

        def routed() -> tuple[Tensor, Tensor, Tensor]:
            tokens = self._tokens(x, out, token_ids, router_input)
            return self._experts_input(tokens.x), *self._route(*tokens)

        def run(x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
            return moe(x, experts, ids, gates)

        def part() -> tuple[Tensor, torch.dtype]:
            if groups.ep is None:
                total = self._run_here(self._tokens(x, out, token_ids, router_input))
            else:
                total = groups.exchange(self.device, experts.hidden, self.router.top_k, routed, run)
            return self._finish(total, self._rows(x)), x.dtype

        return groups.all_reduce(self.device, part).to(x.dtype).view(x.shape)

    def _route(
        self, x: Tensor, router_input: Tensor | None = None, token_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ids and gates for `experts`, with a slot for each folded part of the shared expert."""
        router, router_input = self.router, x if router_input is None else router_input
        if router.needs or not self._folded:
            return self._with_folded(x, *router.choose(router_input, token_ids))
        ids, gates = self._new_slots(x, 0)
        routed = ids[:, : router.top_k], gates[:, : router.top_k]
        route(router.logits(router_input), router.top_k, out=routed, **router.options)
        return ids, gates

    def _with_folded(self, x: Tensor, ids: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        if not self._folded:
            return ids, gates
        shared_ids, shared_gates = self._shared_slots(x)
        return torch.cat((ids, shared_ids), 1), torch.cat((gates, shared_gates), 1)

    def _shared_slots(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and gates of the shared expert, folded or not."""
        return self._new_slots(x, self.router.top_k)

    def _blank_slots(self, tokens: int, start: int = 0) -> tuple[Tensor, Tensor]:
        slots = self._slots[:, None, start:].repeat(1, tokens, 1)
        return slots[0], slots[1].view(torch.float32)

    def _new_slots(self, x: Tensor, start: int) -> tuple[Tensor, Tensor]:
        ids, gates = self._blank_slots(len(x), start)
        if self._shared_gate is not None:
            gates[:, self.router.top_k - start :] = project(x, self._shared_gate).sigmoid()
        return ids, gates

    def _calls(self, x: Tensor, **for_router: Tensor) -> list[tuple[Experts, Tensor, Tensor]]:
        """The (experts, ids, gates) of this rank's calls of `moe`, the routed first, for checking them."""
        shared = [] if self.shared is None else [(self.shared, *self._shared_slots(x))]
        return [(self.experts, *self._route(x, **for_router)), *shared]

    def _check(self, x: Tensor, out: Tensor | None) -> None:
        hidden = self.hidden
        if _arguments.tensor("x", x).dtype not in INPUT_DTYPES:
            raise TypeError(f"x is {x.dtype}; expected torch.bfloat16 or torch.float16.")
        if x.shape[-1:] != (hidden,):
            raise ValueError(f"x has shape {list(x.shape)}; expected [..., {hidden}].")
        if x.device != self.device:
            raise ValueError(f"x is on {x.device}; expected {self.device}, where the layer is.")
        if x.is_meta:
            raise ValueError("The layer is on meta and holds no weights; expected the CPU or a CUDA device.")
        if out is None:
            return
        _check_like_x("out", out, x)
        if out.numel() > 0 and any(
            size > 1 and step == 0 for size, step in zip(out.shape, out.stride(), strict=True)
        ):
            raise ValueError(f"out has strides {list(out.stride())}; expected elements that do not overlap.")

    def _check_for_router(self, x: Tensor, token_ids: Tensor | None, router_input: Tensor | None) -> None:
        needed = self.router.needs
        if needed and (token_ids if needed == "token_ids" else router_input) is None:
            raise TypeError(f"{needed} is missing; expected {_WHY_NEEDED[needed]}.")
        if router_input is not None:
            _check_like_x("router_input", router_input, x)
        if token_ids is None:
            return
        if _arguments.tensor("token_ids", token_ids).dtype not in (torch.int32, torch.int64):
            raise TypeError(f"token_ids is {token_ids.dtype}; expected torch.int32 or torch.int64.")
        if token_ids.shape != x.shape[:-1]:
            raise ValueError(
                f"token_ids has shape {list(token_ids.shape)}; expected {list(x.shape[:-1])}, "
                "one for each token of x."
            )
        if token_ids.device != x.device:
            raise ValueError(f"token_ids is on {token_ids.device}; expected {x.device}, like x.")

    def explain(self, tokens: int, *, dtype: torch.dtype = torch.bfloat16, kernel: str | None = None) -> Plan:
        """The routed experts' plan, with what else a call does. On meta it is the plan for an H100."""
        plan_for = explain_on_h100 if self.device.type == "meta" else explain
        groups, lines = self._groups, list(self._notes)
        rows = groups.ep.size() * groups.capacity if groups.ep and groups.capacity else tokens
        plan = plan_for(self.experts, rows, self.router.top_k + self._folded, dtype=dtype, kernel=kernel)
        if needed := self.router.needs:
            lines.append(f"A call needs {needed}: {_WHY_NEEDED[needed]}.")
        if self._latent:
            lines.append(
                f"PyTorch projects x from {self.hidden} to {self.experts.hidden} for the routed experts, "
                "and their sum back."
            )
        if self._folded:
            lines.append(f"The shared expert runs in the same launches, in {self._folded} of the slots.")
        if self.shared is not None:
            second = plan_for(self.shared, tokens, 1, dtype=dtype)
            lines.append(f"The shared expert runs in a second call, on the kernel {second.kernel!r}.")
        if groups.ep:
            lines.append(
                f"Two all-to-alls of {rows} rows dispatch and combine over {groups.ep.size()} ranks."
            )
        if groups.tp:
            lines.append(f"One fp32 all-reduce sums over {groups.tp.size()} ranks.")
        if groups:
            lines.append(
                "Before each collective, an all-gather of 8 bytes a rank checks that the ranks agree."
            )
        return dataclasses.replace(plan, description="\n".join((plan.description.rstrip(), *lines)))

    def _tune(self, tuning: Tuning, dtype: torch.dtype | None = None) -> None:
        """Refuses a tuning that no call would use."""
        tuning.require(self.experts._shape(), self.router.top_k + self._folded, dtype)
        self.experts = self.experts._tuned_by(tuning)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = experts_tensors(self.experts, "experts.") | self.router.tensors("router.")
        tensors |= dict(zip(_LATENT_NAMES, self._latent, strict=False))
        if self.shared is not None:
            tensors |= experts_tensors(self.shared, "shared.")
        return tensors if self._shared_gate is None else tensors | {"shared_gate": self._shared_gate}

    def _replace(self, tensors: Mapping[str, Tensor]) -> None:
        experts = experts_with(self.experts, tensors, "experts.")
        shared = None if self.shared is None else experts_with(self.shared, tensors, "shared.")
        if experts.device != self.device:
            self._slots = self._slot_template(experts.device)
        self.experts, self.shared, self._shared_gate = experts, shared, tensors.get("shared_gate")
        self._latent = tuple(tensors[name] for name in _LATENT_NAMES if name in tensors)
        self.router.replace(tensors, "router.")

    def _loaded(self) -> None:
        for experts in filter(None, (self.experts, self.shared)):
            experts.gate_up.refresh()
            experts.down.refresh()
        self._groups = self._groups.tagged(self._place.layer, self.router.weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self._map(without_casts(fn, self.device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Changes every tensor, or none if one fails."""
        held = self._tensors()
        before = [(tensor.device, tensor.data_ptr()) for tensor in held.values()]
        changed = {name: change(tensor) for name, tensor in held.items()}
        if before != [(tensor.device, tensor.data_ptr()) for tensor in changed.values()]:
            self._replace(changed)
        return self

    def extra_repr(self) -> str:
        shared = f", shared={self.shared}" if self.shared is not None else ""
        folded = f", shared=the last {self._folded}" if self._folded else ""
        return f"{self.experts}, top_k={self.router.top_k}{shared}{folded}"


def _check_like_x(name: str, given: Tensor, x: Tensor) -> None:
    if _arguments.tensor(name, given).dtype != x.dtype:
        raise TypeError(f"{name} is {given.dtype}; expected {x.dtype}, like x.")
    if given.shape != x.shape:
        raise ValueError(f"{name} has shape {list(given.shape)}; expected {list(x.shape)}, like x.")
    if given.device != x.device:
        raise ValueError(f"{name} is on {given.device}; expected {x.device}, like x.")


@torch.library.custom_op("turnout::moe_layer_on_ranks", mutates_args=())
def _on_ranks(
    x: Tensor, out: Tensor | None, token_ids: Tensor | None, router_input: Tensor | None, key: int
) -> Tensor:
    """`out` is only checked."""
    result: Tensor = LAYERS[key]._run_on_ranks(x, out, token_ids, router_input)
    return result


_on_ranks.register_fake(lambda x, out, *_: x.new_empty((x if out is None else out).shape))
