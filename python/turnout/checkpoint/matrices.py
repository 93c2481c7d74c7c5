"""Stored matrices to Weights: each is copied once, from its file into its final place."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turnout._weights import sharding as _sharding
from turnout._weights.weight import Weight
from turnout.checkpoint.encodings import DENSE, FLOATS, SCALE_SUFFIXES, SHORT_SCALE, WHOLE, Encoding
from turnout.checkpoint.files import CONFIG, Files
from turnout.checkpoint.scales import all_positive, check_global_scale, check_weight_scales
from turnout.checkpoint.schemes import Scheme

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "I8": torch.uint8,  # Only ever pairs of 4-bit codes.
    "U8": torch.uint8,
}
_MXFP4_BLOCK_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A logical [rows, columns] matrix of a checkpoint. `bare` and `transposed` are as in `Layout`."""

    module: str
    rows: int
    columns: int
    stack: tuple[int, int] | None = None
    """(expert, experts), where the tensors have the experts as their first dimension."""
    bare: bool = False
    transposed: bool = False

    def tensor(self, suffix: str) -> str:
        if self.bare:
            return self.module + f"_{suffix}".removeprefix("_weight")
        return f"{self.module}.{suffix}"


class Slice(NamedTuple):
    """Part of a matrix. One expert's projection is one or more slices, stacked along the rows."""

    matrix: Matrix
    rows: range
    columns: range


class Storage(NamedTuple):
    """Matrices can share a Weight if these are equal."""

    encoding: Encoding
    value_dtype: torch.dtype
    scale_dtype: torch.dtype | None

    def __str__(self) -> str:
        dtypes = (str(dtype).removeprefix("torch.") for dtype in self[1:] if dtype is not None)
        return f"{self.encoding.format} ({', '.join(dtypes)})"


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads onto `device`. On meta it checks the headers and reads nothing."""

    files: Files
    scheme: Scheme
    device: torch.device
    dtype: torch.dtype | None = None
    """What dense matrices are cast to."""

    def encoding(self, matrix: Matrix) -> Encoding:
        """Decided by the tensors' names alone, so that no file is fetched."""
        names = self.files.weight_map
        if any(matrix.tensor(suffix) in names for suffix in (*SCALE_SUFFIXES, SHORT_SCALE)):
            for encoding in self.scheme.encodings(matrix.module):
                if matrix.tensor(encoding.scales or "") in names:
                    return encoding
            raise ValueError(
                f"{self.files.name}: {matrix.module} has scales that {CONFIG} does not account for; "
                f"its quantisation is {self.scheme.method or 'none'}."
            )
        return DENSE

    def storage(self, matrix: Matrix) -> Storage:
        """Checks the matrix's tensors against the config."""
        encoding = self.encoding(matrix)
        value_dtype = self._check(
            matrix, encoding.values, encoding.value_dtypes, *_value_shapes(matrix, encoding)
        )
        if encoding.scales is None:
            return Storage(encoding, self.dtype or value_dtype, None)
        scale_dtype = self._check(
            matrix, encoding.scales, encoding.scale_dtypes, _scale_shape(matrix, encoding)
        )
        return Storage(encoding, value_dtype, scale_dtype)

    def _check(
        self, matrix: Matrix, suffix: str, dtypes: Sequence[str], *shapes: tuple[int, ...]
    ) -> torch.dtype:
        name = matrix.tensor(suffix)
        header = self.files.header(name)
        if header.dtype not in dtypes:
            raise ValueError(
                f"{self.files.name}: {name} is {header.dtype}; expected {' or '.join(dtypes)} "
                f"from {CONFIG} and the scales beside it."
            )
        expected = [shape if matrix.stack is None else (matrix.stack[1], *shape) for shape in shapes]
        # Libraries disagree on whether one scale is [] or [1], and a column of them [N] or [N, 1].
        if _squeezed(header.shape) not in map(_squeezed, expected):
            raise ValueError(
                f"{self.files.name}: {name} has shape {list(header.shape)}; "
                f"expected {list(expected[0])} from {CONFIG}."
            )
        return _DTYPES[header.dtype]

    def _mapped(self, matrix: Matrix, suffix: str, shape: tuple[int, ...]) -> Tensor:
        if self.device.type == "meta":
            dtype = _DTYPES[self.files.header(matrix.tensor(suffix)).dtype]
            return torch.empty(shape, dtype=dtype, device="meta")
        expert, experts = matrix.stack or (0, 1)
        return self.files.mapped(matrix.tensor(suffix), expert if experts > 1 else None).view(shape)

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def weight(self, storage: Storage, shape: tuple[int, int], experts: Sequence[Sequence[Slice]]) -> Weight:
        """The [E, *shape] Weight of these slices, which `storage` has checked."""
        encoding = storage.encoding
        values = self._empty(storage.value_dtype, len(experts), shape[0], shape[1] // encoding.packing)
        scales = global_scale = None
        block = _common_block(encoding, shape, experts)
        if storage.scale_dtype is not None:
            grid = (math.ceil(extent / step) for extent, step in zip(shape, block, strict=True))
            scales = self._empty(storage.scale_dtype, len(experts), *grid)
        if encoding.global_scale is not None:
            # A gate and an up projection have one each.
            halves = (2,) if experts and len(experts[0]) == 2 else ()
            global_scale = self._empty(torch.float32, len(experts), *halves)

        for expert, slices in enumerate(experts if self.device.type != "meta" else ()):
            for part, offset in zip(slices, _offsets(slices), strict=True):
                if part.rows and part.columns:
                    values[expert, offset : offset + len(part.rows)] = self._values(part, encoding)
                    if scales is not None:
                        own = self._scales(part, encoding, block)
                        scales[expert, offset // block[0] :][: len(own)] = own
            if global_scale is not None and encoding.global_scale is not None:
                stored = self.scalars([part.matrix for part in slices], encoding.global_scale).squeeze(0)
                global_scale[expert] = 1 / stored if encoding.global_scale_divides else stored

        if not all(all_positive(each) for each in (scales, global_scale) if each is not None):
            for part in itertools.chain(*experts):
                self._check_scales(part.matrix, encoding)
        if encoding.format == "fp8" and scales is not None and scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        return Weight(encoding.format, values, scales, global_scale, block)

    def _check_scales(self, matrix: Matrix, encoding: Encoding) -> None:
        """Matrix by matrix, so as to name the tensor."""

        def name(suffix: str) -> str:
            return f"{self.files.name}: {matrix.tensor(suffix)}" + (
                f"[{matrix.stack[0]}]" if matrix.stack else ""
            )

        def codes() -> Tensor:
            return self._mapped(matrix, encoding.values, _value_shapes(matrix, encoding)[0])

        scales = self._mapped(matrix, encoding.scales or "", _scale_shape(matrix, encoding))
        check_weight_scales(name(encoding.scales or ""), scales, encoding.format, codes)
        if (suffix := encoding.global_scale) is not None:
            stored = self.scalars([matrix], suffix)
            check_global_scale(name(suffix), stored, encoding.global_scale_divides, scales, codes)

    def _values(self, part: Slice, encoding: Encoding) -> Tensor:
        matrix, rows, columns = part
        stored = self._mapped(matrix, encoding.values, _value_shapes(matrix, encoding)[0])
        if matrix.transposed and encoding == DENSE:
            stored = stored.T
        packing = encoding.packing
        return stored[rows.start : rows.stop, columns.start // packing : columns.stop // packing]

    def _scales(self, part: Slice, encoding: Encoding, block: tuple[int, int]) -> Tensor:
        """The slice's scales, one for each `block`: where that is finer than stored, they repeat."""
        scales = self._mapped(part.matrix, encoding.scales or "", _scale_shape(part.matrix, encoding))
        for dim, indices in enumerate((part.rows, part.columns)):
            stored = encoding.block[dim]
            if stored == block[dim]:
                scales = scales.narrow(dim, indices.start // stored, math.ceil(len(indices) / stored))
            else:
                places = [0 if stored == WHOLE else place // stored for place in indices[:: block[dim]]]
                scales = _sharding.take(scales, dim, places)
        return scales

    def scalars(self, matrices: Sequence[Matrix], suffix: str) -> Tensor:
        """fp32 [matrices], on the host."""
        for matrix in matrices:
            self._check(matrix, suffix, FLOATS, ())
        if self.device.type == "meta":
            return self._empty(torch.float32, len(matrices))
        values = [float(self._mapped(matrix, suffix, ())) for matrix in matrices]
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def bias(self, slices: Sequence[Slice], suffix: str = "bias") -> Tensor:
        """One value for each row of the slices, in memory of its own."""
        parts = []
        for matrix, rows, _ in slices:
            self._check(matrix, suffix, FLOATS, (matrix.rows,))
            parts.append(self._mapped(matrix, suffix, (matrix.rows,))[rows.start : rows.stop])
        return torch.cat(parts).to(self.device)

    def dense(self, matrix: Matrix, rows: range | None = None, columns: range | None = None) -> Tensor:
        """A matrix, or these rows and columns of it, as floats, however it is stored."""
        part = Slice(matrix, rows or range(matrix.rows), columns or range(matrix.columns))
        shape = len(part.rows), len(part.columns)
        weight = self.weight(self.storage(matrix), shape, [[part]])
        if weight.format == "dense":
            return weight.values[0]
        if self.device.type == "meta":
            return self._empty(self.dtype or torch.float32, *shape)
        values = weight.dequantize()[0].to(self.dtype or torch.float32)
        if not all(each.isfinite() for each in values.aminmax()):
            raise ValueError(
                f"{self.files.name}: {matrix.tensor(self.encoding(matrix).scales or '')} and its weight give "
                f"NaN or infinity in {values.dtype}; expected finite values."
            )
        return values


def whole(matrix: Matrix) -> Slice:
    return Slice(matrix, range(matrix.rows), range(matrix.columns))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(extent for extent in shape if extent != 1)


def _value_shapes(matrix: Matrix, encoding: Encoding) -> list[tuple[int, ...]]:
    if matrix.transposed and encoding == DENSE:
        return [(matrix.columns, matrix.rows)]
    items = matrix.columns // encoding.packing
    if encoding.format == "mxfp4":
        return [(matrix.rows, items), (matrix.rows, items // _MXFP4_BLOCK_BYTES, _MXFP4_BLOCK_BYTES)]
    return [(matrix.rows, items)]


def _scale_shape(matrix: Matrix, encoding: Encoding) -> tuple[int, ...]:
    extents = zip((matrix.rows, matrix.columns), encoding.block, strict=True)
    return tuple(1 if step == WHOLE else math.ceil(extent / step) for extent, step in extents)


def _offsets(slices: Sequence[Slice]) -> list[int]:
    return [0, *itertools.accumulate(len(part.rows) for part in slices[:-1])]


def _common_block(
    encoding: Encoding, shape: tuple[int, int], experts: Sequence[Sequence[Slice]]
) -> tuple[int, int]:
    """The largest block that straddles neither two stored blocks nor two slices."""
    rows, columns = encoding.block
    row_edges, column_edges = {rows or shape[0]}, {columns or shape[1]}
    for slices in experts:
        row_edges.update(_offsets(slices))
        row_edges.update(part.rows.start for part in slices if rows != WHOLE)
        column_edges.update(part.columns.start for part in slices if columns != WHOLE)
    if encoding.format == "int4":
        column_edges.add(shape[1])
    return math.gcd(*row_edges) or 1, math.gcd(*column_edges) or _sharding.CHANNEL_UNIT
