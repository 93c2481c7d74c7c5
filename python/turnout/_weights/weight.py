"""Weight: one matrix per expert, borrowed as the checkpoint stores it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.types import Device

from turnout import _arguments, _devices, _native, _views
from turnout._weights import codes as _codes

Format = Literal["dense", "mxfp4", "fp8", "nvfp4", "int4"]

_VALUES_NAME = {"dense": "values", "mxfp4": "blocks", "fp8": "values", "nvfp4": "blocks", "int4": "packed"}


class Weight:
    """One [N, K] matrix for each of E experts. Make one with `dense`, `mxfp4`, `fp8`, `nvfp4` or `int4`.

    A Weight borrows its tensors and keeps them alive. It copies only a packed tensor, or scales, whose rows
    are not contiguous.
    """

    def __init__(
        self,
        format: Format,
        values: Tensor | None = None,
        scales: Tensor | None = None,
        global_scale: Tensor | None = None,
        block: tuple[int, int] = (1, 1),
    ) -> None:
        """Private: use the constructor named after the format."""
        if not isinstance(format, str) or format not in _VALUES_NAME:
            makers = ", ".join(f"Weight.{name}" for name in _VALUES_NAME)
            raise TypeError(f"Weight was called directly; expected one of {makers}.")
        self._format = format
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._block = block
        given = {_VALUES_NAME[format]: values, "scales": scales, "global_scale": global_scale}
        names = list(given)[: {"dense": 1, "nvfp4": 3}.get(format, 2)]
        self._tensors = {name: self._borrow(name, given[name]) for name in names}
        handle = self._handle()
        self._shape = (handle.experts, handle.rows, handle.columns)

    def _borrow(self, name: str, given: Any) -> Tensor:
        # A detached tensor keeps the memory even if `given` is a Parameter whose data is later replaced.
        held = _arguments.tensor(name, given).detach()
        if self._format == "dense" or held.dim() < 3 or held.numel() == 0 or held[0, 0].is_contiguous():
            return held
        _views.check_readable(name, held)
        with torch.inference_mode(False):
            self._copies.append((held.contiguous(), held))
        return self._copies[-1][0]

    def _handle(self, owner: str = "") -> _native.Weight:
        """For the tensors where they lie now. It refuses one whose storage was freed."""
        view = _views.meta_view if self.values.is_meta else _views.view
        views = (view(owner + name, held) for name, held in self._tensors.items())
        handle: _native.Weight = getattr(_native.Weight, self._format)(
            *views, *(self._block if self._format == "fp8" else ())
        )
        return handle

    @classmethod
    def dense(cls, values: Tensor) -> Weight:
        """`values`: bf16, fp16 or fp32 [E, N, K], with any strides."""
        return cls("dense", values)

    @classmethod
    def mxfp4(cls, blocks: Tensor, scales: Tensor) -> Weight:
        """`blocks`: uint8 [E, N, K/32, 16] or [E, N, K/2]. `scales`: E8M0 bytes [E, N, K/32]."""
        return cls("mxfp4", blocks, scales, block=(1, _codes.MXFP4_BLOCK))

    @classmethod
    def fp8(cls, values: Tensor, scales: Tensor, block: tuple[int, int] = (128, 128)) -> Weight:
        """`values`: e4m3 [E, N, K]. `scales`: [E, ceil(N / block[0]), ceil(K / block[1])], which multiply.

        `block=(1, K)` is one scale per row, and `(N, K)` one per matrix.
        """
        return cls("fp8", values, scales, block=_arguments.integer_pair("block", block, "(rows, columns)"))

    @classmethod
    def nvfp4(cls, blocks: Tensor, scales: Tensor, global_scale: Tensor) -> Weight:
        """`blocks`: uint8 [E, N, K/2]. `scales`: e4m3 [E, N, K/16]. Both kinds of scale multiply.

        `global_scale`: fp32 [E], or [E, 2] for the gate and the up half of the rows.
        """
        return cls("nvfp4", blocks, scales, global_scale, block=(1, _codes.NVFP4_BLOCK))

    @classmethod
    def int4(cls, packed: Tensor, scales: Tensor) -> Weight:
        """`packed`: int32 [E, N, K/8], value j in bits 4j to 4j+3 as q + 8. `scales`: [E, N, K/group]."""
        weight = cls("int4", packed, scales)
        weight._block = (1, weight.shape[2] // scales.shape[2] if scales.shape[2] else 32)
        return weight

    @property
    def format(self) -> Format:
        return self._format

    @property
    def shape(self) -> tuple[int, int, int]:
        """The logical (E, N, K), however the values are packed."""
        return self._shape

    @property
    def values(self) -> Tensor:
        """The dense values, or the packed codes."""
        return self._tensors[_VALUES_NAME[self._format]]

    @property
    def scales(self) -> Tensor | None:
        return self._tensors.get("scales")

    @property
    def global_scale(self) -> Tensor | None:
        return self._tensors.get("global_scale")

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share one of `scales`."""
        return self._block

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return sum(held.nbytes for held in self._tensors.values())

    def refresh(self) -> None:
        """Call after overwriting the borrowed tensors. Graphs captured earlier follow the new values."""
        self._handle()
        for copy, borrowed in self._copies:
            _views.check_readable("a borrowed tensor", borrowed)
            copy.copy_(borrowed)

    def to(self, device: Device) -> Weight:
        """This weight on `device`. Tensors that are there already are not copied."""
        target = _devices.named(device)
        return self if target == self.device else self._map(lambda held: held.to(target))

    def dequantize(self) -> Tensor:
        """The values as fp32 [E, N, K], in new memory."""
        self._handle()
        result = torch.empty(self.shape, dtype=torch.float32, device=self.device)
        if result.numel() > 0:
            for expert in range(self.shape[0]):
                result[expert] = self._dequantize_expert(expert)
        return result

    def _dequantize_expert(self, expert: int) -> Tensor:
        values = self.values[expert]
        if self.scales is None:
            return values
        if self.format == "fp8":
            values = values.float()
        elif self.format == "int4":
            values = _codes.unpack_nibbles(values).float() - _codes.INT4_OFFSET
        else:
            values = _codes.e2m1_values(_codes.unpack_nibbles(values))
        values *= _codes.spread(_codes.scale_values(self.scales[expert]), self.block, self.shape[1:])
        if self.global_scale is not None:
            halves = self.global_scale[expert].reshape(-1).expand(2)
            middle = (self.shape[1] + 1) // 2
            values[:middle] *= halves[0]
            values[middle:] *= halves[1]
        return values

    def _map(self, change: Callable[[Tensor], Tensor]) -> Weight:
        """The same format over changed tensors, each of which has the experts as its first dimension."""
        self._handle()
        scales, global_scale = (
            None if held is None else change(held) for held in (self.scales, self.global_scale)
        )
        return Weight(self.format, change(self.values), scales, global_scale, self.block)

    def __reduce__(self) -> tuple[Any, ...]:
        self._handle()
        return Weight, (self.format, self.values, self.scales, self.global_scale, self.block)

    def __repr__(self) -> str:
        return f"Weight({self.format}, shape={list(self.shape)}, device={self.device})"
