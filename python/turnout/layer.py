"""MoeLayer: a model's whole MoE block, from hidden states to hidden states."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from turnout import _arguments
from turnout._experts import Experts
from turnout._explain import Plan, explain, explain_on_h100
from turnout._ops import moe, moe_from_logits, route
from turnout._tuning import Tuning
from turnout.distributed import Groups

INPUT_DTYPES = (torch.bfloat16, torch.float16)


def input_dtype(given: torch.dtype | str | None, stored: object) -> torch.dtype:
    """A `dtype` argument. It defaults to the checkpoint's, or to bf16 if layers do not take that."""
    if given is None or given == "auto":
        return torch.float16 if stored in (torch.float16, "float16") else torch.bfloat16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or dtype not in INPUT_DTYPES:
        raise TypeError(f"dtype is {given!r}; expected torch.bfloat16 or torch.float16.")
    return dtype


@dataclasses.dataclass(frozen=True)
class Router:
    weight: Tensor
    """[E, H]."""
    bias: Tensor | None
    top_k: int
    options: dict[str, Any]
    """The keywords of `route`."""
    fp32_logits: bool = False

    def logits(self, x: Tensor) -> Tensor:
        """Rounded as the model rounds them, since near ties decide which experts run."""
        if self.fp32_logits and self.bias is None and x.is_cuda and x.dtype == self.weight.dtype:
            # Products of 16-bit values are exact in fp32, so the tensor cores give the same sums.
            return torch.mm(x, self.weight.T, out_dtype=torch.float32)
        dtype = torch.float32 if self.fp32_logits else x.dtype
        return linear(x.to(dtype), self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Router:
        def moved(part: Any) -> Any:
            return change(part) if isinstance(part, Tensor) else part

        options = {name: moved(option) for name, option in self.options.items()}
        return dataclasses.replace(self, weight=moved(self.weight), bias=moved(self.bias), options=options)


class MoeLayer(torch.nn.Module):
    """The router, the routed experts and the shared experts of one layer. `load_layer` makes one.

    A call never reads device data on the host, so a CUDA graph can capture it. It is for inference: no
    gradient flows through it. `to` moves it between devices, and leaves the weights in their format.
    """

    def __init__(
        self,
        router: Router,
        experts: Experts,
        *,
        shared: Experts | None = None,
        folded: int = 0,
        shared_gate: Tensor | None = None,
        groups: Groups | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """Private. The shared expert is either `shared`, or the last `folded` of `experts`."""
        super().__init__()
        self.router = router
        self.experts = experts
        self.shared = shared
        self._folded = folded
        self._shared_gate = shared_gate
        self._groups = groups or Groups()
        self._notes = tuple(notes)
        # One token's ids, and the bits of its gates, with the shared expert's slots filled in.
        shared_ids = range(experts.count - folded, experts.count) if folded else [0]
        ids = torch.tensor([-1] * router.top_k + list(shared_ids), dtype=torch.int32, device=experts.device)
        self._slots = torch.stack((ids, torch.ones_like(ids, dtype=torch.float32).view(torch.int32)))

    @property
    def device(self) -> torch.device:
        return self.experts.device

    @property
    def nbytes(self) -> int:
        """The bytes of the routed and the shared experts."""
        return self.experts.nbytes + (0 if self.shared is None else self.shared.nbytes)

    def forward(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """`x`: bf16 or fp16 [..., H]. `out`: like `x`, and may be `x`."""
        self._check(x, out)
        if torch.is_autocast_enabled(x.device.type):
            # It would round the router's logits in its own way, and so choose other experts.
            with torch.autocast(x.device.type, enabled=False):
                return self.forward(x, out=out)
        hidden = self.experts.hidden
        rows = x.detach().reshape(-1, hidden)
        in_place = out.detach().view(-1, hidden) if out is not None and out.is_contiguous() else None
        if self.shared is None and not self._groups.tp and not self._groups.ep:
            result = self._run_here(rows, in_place)
        else:
            result = self._run_in_parts(rows)
        if out is None:
            return result.to(x.dtype).view(x.shape)
        if result is not in_place:
            out.detach().copy_(result.view(x.shape))
        return out

    def _run_here(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._folded:
            return moe(x, self.experts, *self._route(x), out=out)
        router = self.router
        return moe_from_logits(x, self.experts, router.logits(x), router.top_k, out=out, **router.options)

    def _run_in_parts(self, x: Tensor) -> Tensor:
        if self._groups.ep:
            total = self._groups.exchange(
                x, *self._route(x), lambda x, ids, gates: moe(x, self.experts, ids, gates)
            )
        else:
            total = self._run_here(x)
        if self.shared is not None:
            total += moe(x, self.shared, *self._shared_slots(x))
        return self._groups.all_reduce(total)

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and gates for `experts`, with a slot for each folded part of the shared expert."""
        router = self.router
        if not self._folded:
            return route(router.logits(x), router.top_k, **router.options)
        ids, gates = self._new_slots(x, 0)
        routed = ids[:, : router.top_k], gates[:, : router.top_k]
        route(router.logits(x), router.top_k, out=routed, **router.options)
        return ids, gates

    def _shared_slots(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and gates for `shared`."""
        return self._new_slots(x, self.router.top_k)

    def _new_slots(self, x: Tensor, start: int) -> tuple[Tensor, Tensor]:
        slots = self._slots[:, None, start:].repeat(1, len(x), 1)
        ids, gates = slots[0], slots[1].view(torch.float32)
        if self._shared_gate is not None:
            gates[:, self.router.top_k - start :] = linear(x, self._shared_gate.to(x.dtype)).sigmoid()
        return ids, gates

    def _calls(self, x: Tensor) -> list[tuple[Experts, Tensor, Tensor]]:
        """The (experts, ids, gates) whose `moe` results add up to this rank's output, for checking it."""
        shared = [] if self.shared is None else [(self.shared, *self._shared_slots(x))]
        return [(self.experts, *self._route(x)), *shared]

    def _check(self, x: Tensor, out: Tensor | None) -> None:
        hidden = self.experts.hidden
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
        if _arguments.tensor("out", out).dtype != x.dtype:
            raise TypeError(f"out is {out.dtype}; expected {x.dtype}, like x.")
        if out.shape != x.shape:
            raise ValueError(f"out has shape {list(out.shape)}; expected {list(x.shape)}, like x.")
        if out.device != x.device:
            raise ValueError(f"out is on {out.device}; expected {x.device}, like x.")
        if out.numel() > 0 and any(
            size > 1 and step == 0 for size, step in zip(out.shape, out.stride(), strict=True)
        ):
            raise ValueError(f"out has strides {list(out.stride())}; expected elements that do not overlap.")

    def explain(self, tokens: int, *, dtype: torch.dtype = torch.bfloat16, kernel: str | None = None) -> Plan:
        """The routed experts' plan, with what else a call does. On meta it is the plan for an H100."""
        plan_for = explain_on_h100 if self.device.type == "meta" else explain
        groups, lines = self._groups, list(self._notes)
        rows = groups.ep.size() * groups.capacity if groups.ep and groups.capacity else tokens
        plan = plan_for(self.experts, rows, self.router.top_k + self._folded, dtype=dtype, kernel=kernel)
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
        return dataclasses.replace(plan, description="\n".join((plan.description.rstrip(), *lines)))

    def _tune(self, tuning: Tuning, dtype: torch.dtype | None = None) -> None:
        """Refuses a tuning that no call would use."""
        tuning.require(self.experts._shape(), self.router.top_k + self._folded, dtype)
        self.experts = self.experts._tuned_by(tuning)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(self._slots).device
        return self if device == self.device else self._map(lambda held: held.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Changes every tensor, or none if one fails."""
        self.experts, self.shared, self.router, self._shared_gate, self._slots = (
            self.experts._map(change),
            None if self.shared is None else self.shared._map(change),
            self.router._map(change),
            None if self._shared_gate is None else change(self._shared_gate),
            change(self._slots),
        )
        return self

    def extra_repr(self) -> str:
        shared = f", shared={self.shared}" if self.shared is not None else ""
        folded = f", shared=the last {self._folded}" if self._folded else ""
        return f"{self.experts}, top_k={self.router.top_k}{shared}{folded}"
