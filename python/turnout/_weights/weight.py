"""Weight: one matrix per expert, borrowed as the checkpoint stores it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from turnout import _arguments, _devices, _native, _views
from turnout._weights.formats import FORMATS, Format
from turnout._weights.keys import new_key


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
        zeros: Tensor | None = None,
    ) -> None:
        """Private: use the constructor named after the format."""
        if not isinstance(format, str) or format not in FORMATS:
            makers = ", ".join(f"Weight.{name}" for name in FORMATS)
            raise TypeError(f"Weight was called directly; expected one of {makers}.")
        self._format, self._block = format, block
        self._copies: list[tuple[Tensor, Tensor]] = []
        names = FORMATS[format].tensors
        given = {names[0]: values, "scales": scales, "global_scale": global_scale, "zeros": zeros}
        names += tuple(name for name in FORMATS[format].optional if given[name] is not None)
        self._tensors = {name: self._borrow(name, given[name]) for name in names}
        handle = self._handle()
        self._shape = (handle.experts, handle.rows, handle.columns)
        if not self._takes_block:
            self._block = (1, handle.block_columns)
        self._key = new_key(self)
        self._bound: tuple[_native.Weight, _native.Borrowed] | None = None
        self._is_captured = False

    @property
    def _takes_block(self) -> bool:
        """Whether the block is an argument. Otherwise the format or the shape of the scales tells it."""
        return FORMATS[self._format].block == "block"

    def _borrow(self, name: str, given: Any) -> Tensor:
        # A detached tensor keeps the memory even if `given` is a Parameter whose data is later replaced.
        held = _arguments.tensor(name, given).detach()
        takes_any_strides = "scales" not in FORMATS[self._format].tensors
        if takes_any_strides or held.dim() < 3 or held.numel() == 0 or held[0, 0].is_contiguous():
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
            *views, *(self._block if self._takes_block else ())
        )
        return handle

    def _bound_handle(self) -> _native.Weight:
        """`_handle` for each call of `linear`, made anew only when a storage has moved."""
        if self._bound is None or self._bound[1].moved():
            self._bound = self._handle("weight's "), _native.Borrowed(tuple(self._tensors.values()))
        return self._bound[0]

    @classmethod
    def dense(cls, values: Tensor) -> Weight:
        """`values`: bf16, fp16 or fp32 [E, N, K], with any strides."""
        return cls("dense", values)

    @classmethod
    def mxfp4(cls, blocks: Tensor, scales: Tensor) -> Weight:
        """`blocks`: uint8 [E, N, K/32, 16] or [E, N, K/2]. `scales`: E8M0 bytes [E, N, K/32]."""
        return cls("mxfp4", blocks, scales)

    @classmethod
    def fp8(cls, values: Tensor, scales: Tensor, block: tuple[int, int] = (128, 128)) -> Weight:
        """`values`: e4m3 or e4m3fnuz [E, N, K]. `scales`: [E, ceil(N / block[0]), ceil(K / block[1])].

        The scales multiply. `block=(1, K)` is one scale per row, and `(N, K)` one per matrix.
        """
        return cls("fp8", values, scales, block=_arguments.integer_pair("block", block, "(rows, columns)"))

    @classmethod
    def nvfp4(cls, blocks: Tensor, scales: Tensor, global_scale: Tensor) -> Weight:
        """`blocks`: uint8 [E, N, K/2]. `scales`: e4m3 [E, N, K/16]. Both kinds of scale multiply.

        `global_scale`: fp32 [E], or [E, 2] for the gate and the up half of the rows.
        """
        return cls("nvfp4", blocks, scales, global_scale)

    @classmethod
    def int4(cls, packed: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Weight:
        """`packed`: int32 [E, N, K/8], code j in bits 4j to 4j+3. `scales`: [E, N, K/group].

        A value is (code - zero point) * scale. `zeros`: uint8 in the shape of `scales`, of which the low four
        bits are read. Without it every zero point is 8.
        """
        return cls("int4", packed, scales, zeros=zeros)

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
        return next(iter(self._tensors.values()))

    @property
    def scales(self) -> Tensor | None:
        return self._tensors.get("scales")

    @property
    def global_scale(self) -> Tensor | None:
        return self._tensors.get("global_scale")

    @property
    def zeros(self) -> Tensor | None:
        return self._tensors.get("zeros")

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

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values as [E, N, K], in new memory. Each is rounded once to `dtype`: fp32, bf16 or fp16."""
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"dtype is {dtype!r}; expected torch.float32, torch.bfloat16 or torch.float16.")
        result = torch.empty(self.shape, dtype=dtype, device=self.device)
        if result.is_meta:
            return result
        handle = self._bound_handle()
        if self.scales is None:
            return result.copy_(self.values)
        if result.is_cuda and _devices.gpu_obstacle(self.device.index) is not None:
            return result.copy_(self.to("cpu").dequantize(dtype=dtype))
        _native.dequantize(handle, result)
        return result

    def _parts(self) -> dict[str, Tensor]:
        """The tensors, named as the properties are. Each has the experts as its first dimension."""
        return dict(zip(("values", *list(self._tensors)[1:]), self._tensors.values(), strict=True))

    def _with(self, parts: Mapping[str, Tensor], block: tuple[int, int] | None = None) -> Weight:
        """The same format over other `_parts`."""
        return Weight(self._format, **parts, block=block or self._block)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Weight:
        self._handle()
        return self._with({name: change(held) for name, held in self._parts().items()})

    def __reduce__(self) -> tuple[Any, ...]:
        self._handle()
        return Weight, (self.format, self.values, self.scales, self.global_scale, self.block, self.zeros)

    def __repr__(self) -> str:
        return f"Weight({self.format}, shape={list(self.shape)}, device={self.device})"


def checked(weight: Weight) -> Weight:
    if not isinstance(weight, Weight):
        raise _arguments.wrong_type("weight", weight, "a Weight, such as Weight.dense(matrix[None])")
    if weight.values.is_meta:
        raise ValueError("weight is on meta; expected the CPU or a CUDA device.")
    return weight
