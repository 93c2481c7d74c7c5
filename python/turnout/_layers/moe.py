"""MoeLayer: a model's whole MoE block, from hidden states to hidden states."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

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


def input_dtype(given: torch.dtype | str | None, stored: object) -> torch.dtype:
    """A `dtype` argument. It defaults to the checkpoint's, or to bf16 if layers do not take that."""
    if given is None or given == "auto":
        return torch.float16 if stored in (torch.float16, "float16") else torch.bfloat16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or dtype not in INPUT_DTYPES:
        raise TypeError(f"dtype is {given!r}; expected torch.bfloat16 or torch.float16.")
    return dtype


class MoeLayer(Layer):
    """The router, the routed experts and the shared experts of one layer. `load_layer` makes one.

    A call never reads device data on the host, so a CUDA graph can capture it. It is for inference: no
    gradient flows through it. `to` moves it between devices, and leaves the weights in their format.
    """

    _PARTS = ("router", "experts", "shared", "shared_gate")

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
        place: Place | None = None,
    ) -> None:
        """Private. The shared expert is either `shared`, or the last `folded` of `experts`."""
        super().__init__()
        self.router = router
        self.experts = experts
        self.shared = shared
        self._folded = folded
        self._shared_gate = shared_gate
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
    def nbytes(self) -> int:
        """The bytes of the routed and the shared experts."""
        return self.experts.nbytes + (0 if self.shared is None else self.shared.nbytes)

    def forward(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        """`x`: bf16 or fp16 [..., H]. `out`: like `x`, and may be `x`."""
        result: Tensor
        in_place = None
        if not self._groups:
            rows = self._rows(x, out)
            if out is not None and out.is_contiguous() and self.shared is None:
                in_place = out.detach().view(rows.shape)
            result = self._add_shared(self._run_here(rows, in_place), rows)
        elif is_compiling():
            result = _on_ranks(x.detach(), None if out is None else out.detach(), self._key)
        else:
            result = self._run_on_ranks(x, out)
        if out is None:
            return result.view(x.shape)
        if result is not in_place:
            out.detach().copy_(result.view(out.shape))
        return out

    def _rows(self, x: Tensor, out: Tensor | None) -> Tensor:
        self._check(x, out)
        return x.detach().reshape(-1, self.experts.hidden)

    def _run_here(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._folded:
            return moe(x, self.experts, *self._route(x), out=out)
        router = self.router
        return moe_from_logits(x, self.experts, router.logits(x), router.top_k, out=out, **router.options)

    def _add_shared(self, total: Tensor, x: Tensor) -> Tensor:
        return total if self.shared is None else total.add_(moe(x, self.shared, *self._shared_slots(x)))

    def _run_chosen(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        """With these choices, [T, k] each, in place of the router's."""
        rows, top_k = self._rows(x, None), self.router.top_k
        if self._folded:
            shared_ids, shared_gates = self._new_slots(rows, top_k)
            ids, gates = torch.cat((ids, shared_ids), 1), torch.cat((gates, shared_gates), 1)
        return self._add_shared(moe(rows, self.experts, ids, gates), rows).view(x.shape)

    def _run_on_ranks(self, x: Tensor, out: Tensor | None) -> Tensor:
        """All that can fail, the checks too, runs where the groups can tell the other ranks."""
        groups, experts = self._groups, self.experts

        def routed() -> tuple[Tensor, Tensor, Tensor]:
            rows = self._rows(x, out)
            return rows, *self._route(rows)

        def run(x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
            return moe(x, experts, ids, gates)

        def part() -> tuple[Tensor, torch.dtype]:
            if groups.ep is None:
                total = self._run_here(self._rows(x, out))
            else:
                total = groups.exchange(self.device, experts.hidden, self.router.top_k, routed, run)
            return self._add_shared(total, x.detach().reshape(-1, experts.hidden)), x.dtype

        return groups.all_reduce(self.device, part).to(x.dtype).view(x.shape)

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
            gates[:, self.router.top_k - start :] = project(x, self._shared_gate).sigmoid()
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
        if self.shared is not None:
            tensors |= experts_tensors(self.shared, "shared.")
        return tensors if self._shared_gate is None else tensors | {"shared_gate": self._shared_gate}

    def _replace(self, tensors: Mapping[str, Tensor]) -> None:
        experts = experts_with(self.experts, tensors, "experts.")
        shared = None if self.shared is None else experts_with(self.shared, tensors, "shared.")
        if experts.device != self.device:
            self._slots = self._slot_template(experts.device)
        self.experts, self.shared, self._shared_gate = experts, shared, tensors.get("shared_gate")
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


@torch.library.custom_op("turnout::moe_layer_on_ranks", mutates_args=())
def _on_ranks(x: Tensor, out: Tensor | None, key: int) -> Tensor:
    """`out` is only checked."""
    result: Tensor = LAYERS[key]._run_on_ranks(x, out)
    return result


_on_ranks.register_fake(lambda x, out, key: x.new_empty((x if out is None else out).shape))
