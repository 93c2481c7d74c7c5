"""Stored matrices to Weights: each is copied once, from its file into its final place."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turnout import _devices
from turnout._weights import codes as _codes
from turnout._weights import sharding as _sharding
from turnout._weights.weight import Weight
from turnout.checkpoint.encodings import DENSE, FLOATS, SCALE_SUFFIXES, SHORT_SCALE, WHOLE, Encoding
from turnout.checkpoint.files import CONFIG, Files
from turnout.checkpoint.scales import (
    all_positive,
    check_global_scale,
    check_group_index,
    check_symmetric,
    check_weight_scales,
)
from turnout.checkpoint.schemes import Scheme

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "I64": torch.int64,
    "I8": torch.uint8,  # Codes are held as bytes.
    "U8": torch.uint8,
}
_MXFP4_BLOCK_BYTES = 16
_NVFP4_GROUP = 16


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
            return self.module + {"weight": "", "weight_scale_inv": "_scale_inv"}.get(suffix, f"_{suffix}")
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
    dequantized_since: str | None = None
    """Why quantised matrices are held as floats."""

    def __str__(self) -> str:
        dtypes = (str(dtype).removeprefix("torch.") for dtype in self[1:3] if dtype is not None)
        return f"{self.encoding.format} ({', '.join(dtypes)})"


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads onto `device`. On meta it checks the headers and reads nothing."""

    files: Files
    scheme: Scheme
    device: torch.device
    dtype: torch.dtype | None = None
    """What dense matrices are cast to."""
    model_dtype: torch.dtype = torch.bfloat16
    """Without a `dtype`, what `widening` gives quantised matrices."""

    @property
    def widening(self) -> "Reader":
        """For a quantised matrix that is kept as floats, which no call should have to cast."""
        return self if self.dtype else dataclasses.replace(self, dtype=self.model_dtype)

    def encoding(self, matrix: Matrix) -> Encoding:
        """Decided by the tensors' names alone, so that no file is fetched."""
        names = self.files.weight_map
        if any(matrix.tensor(suffix) in names for suffix in (*SCALE_SUFFIXES, SHORT_SCALE)):
            for encoding in self.scheme.encodings(matrix.module):
                if matrix.tensor(encoding.scales or "") in names:
                    is_plain = encoding.column_scale and not self._has(matrix, encoding.column_scale)
                    return dataclasses.replace(encoding, column_scale=None) if is_plain else encoding
            raise ValueError(
                f"{self.files.name}: {matrix.module} has scales that {CONFIG} does not account for; "
                f"its quantisation is {self.scheme.method or 'none'}."
            )
        return DENSE

    def storage(self, matrix: Matrix) -> Storage:
        """Checks the matrix's tensors against the config."""
        encoding = self.encoding(matrix)
        if matrix.transposed and encoding.groups_outputs:
            matrix = _flipped(matrix)
        value_dtype = self._check(
            matrix, encoding.values, encoding.value_dtypes, *_value_shapes(matrix, encoding)
        )
        if encoding.scales is None:
            return Storage(encoding, self.dtype or value_dtype, None)
        scale_dtype = self._check(
            matrix, encoding.scales, encoding.scale_dtypes, _scale_shape(matrix, encoding)
        )
        if encoding.zeros is not None and self._has_zeros(matrix, encoding):
            self._check(matrix, encoding.zeros, (encoding.zero_packing.dtype,), _zero_shape(matrix, encoding))
        if encoding.is_widened:
            return Storage(encoding, torch.float32, None)
        return Storage(encoding, torch.int32 if encoding.format == "int4" else value_dtype, scale_dtype)

    def common_storage(self, matrices: Sequence[Matrix]) -> Storage:
        """That of one Weight for all of them. What no kernel reads is dequantised."""
        storages = [self.storage(matrix) for matrix in matrices]
        for matrix, storage in zip(matrices, storages, strict=True):
            encoding, reason = storage.encoding, None
            if encoding.is_widened:
                reason = f"{matrix.module} is int8"
            elif encoding.column_scale is not None:
                reason = f"{matrix.module} has a {encoding.column_scale}"
            elif matrix.transposed and encoding.groups_outputs:
                reason = f"{matrix.module} has its groups along its outputs"
            elif storage != storages[0]:
                reason = f"{matrix.module} is not quantised as {matrices[0].module} is"
                if all(each.encoding == DENSE for each in storages):
                    raise ValueError(
                        f"{self.files.name}: {matrix.module} is {storage}; expected the dtype of "
                        f"{matrices[0].module}, which is {storages[0]}."
                    )
            if reason is not None:
                return Storage(DENSE, self.dtype or self.model_dtype, None, reason)
        return storages[0]

    def _has(self, matrix: Matrix, suffix: str | None) -> bool:
        return suffix is not None and matrix.tensor(suffix) in self.files.weight_map

    def _has_zeros(self, matrix: Matrix, encoding: Encoding) -> bool:
        return not encoding.symmetric or self._has(matrix, encoding.zeros)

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
        if not _squeezed(shapes[0]):
            expected.append(())  # One scale may serve a whole stack.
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
        is_stack = experts > 1 and _squeezed(self.files.header(matrix.tensor(suffix)).shape)
        return self.files.mapped(matrix.tensor(suffix), expert if is_stack else None).view(shape)

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return _devices.empty_weights(shape, dtype, self.device)

    def weight(self, storage: Storage, shape: tuple[int, int], experts: Sequence[Sequence[Slice]]) -> Weight:
        """The [E, *shape] Weight of these slices, whose `common_storage` is `storage`."""
        if storage.dequantized_since is None:
            return self._weight(storage, shape, experts)
        values = self._empty(storage.value_dtype, len(experts), *shape)
        for expert, slices in enumerate(experts if self.device.type != "meta" else ()):
            for part, offset in zip(slices, _offsets(slices), strict=True):
                if part.rows and part.columns:
                    values[expert, offset : offset + len(part.rows)] = self.widening.dense(*part)
        return Weight.dense(values)

    def _weight(self, storage: Storage, shape: tuple[int, int], experts: Sequence[Sequence[Slice]]) -> Weight:
        encoding = storage.encoding
        values = self._empty(storage.value_dtype, len(experts), shape[0], shape[1] // encoding.packing)
        scales = zeros = global_scale = None
        block = _common_block(encoding, shape, experts)
        if storage.scale_dtype is not None:
            grid = (math.ceil(extent / step) for extent, step in zip(shape, block, strict=True))
            scales = self._empty(storage.scale_dtype, len(experts), *grid)
            zeros = None if encoding.symmetric else self._empty(torch.uint8, *scales.shape)
        if encoding.global_scale is not None:
            # A gate and an up projection have one each.
            halves = (2,) if experts and len(experts[0]) == 2 else ()
            global_scale = self._empty(torch.float32, len(experts), *halves)

        for expert, slices in enumerate(experts if self.device.type != "meta" else ()):
            for part, offset in zip(slices, _offsets(slices), strict=True):
                if part.rows and part.columns:
                    self._check_groups(part.matrix, encoding)
                    values[expert, offset : offset + len(part.rows)] = self._values(part, encoding)
                    for held, read in ((scales, self._scales), (zeros, self._zeros)):
                        if held is not None:
                            own = _regrouped(read(part.matrix, encoding), part, encoding, block)
                            held[expert, offset // block[0] :][: len(own)] = own
            if global_scale is not None and encoding.global_scale is not None:
                stored = self.scalars([part.matrix for part in slices], encoding.global_scale).squeeze(0)
                global_scale[expert] = 1 / stored if encoding.global_scale_divides else stored

        if not all(all_positive(each) for each in (scales, global_scale) if each is not None):
            for part in itertools.chain(*experts):
                self._check_scales(part.matrix, encoding)
        if encoding.format == "fp8" and scales is not None and scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        return Weight(
            encoding.format, values, scales, global_scale, block if scales is not None else (1, 1), zeros
        )

    def _check_groups(self, matrix: Matrix, encoding: Encoding) -> None:
        """Refuses what the config denies: columns in activation order, and zero points off the middle."""
        if (suffix := encoding.group_index) and self._has(matrix, suffix):
            self._check(matrix, suffix, ("I32", "I64"), (matrix.columns,))
            name = f"{self.files.name}: {matrix.tensor(suffix)}"
            check_group_index(name, self._mapped(matrix, suffix, (matrix.columns,)), encoding.block[1])
        if encoding.symmetric and self._has(matrix, encoding.zeros):
            name = f"{self.files.name}: {matrix.tensor(encoding.zeros or '')}"
            check_symmetric(name, self._zeros(matrix, encoding), encoding.zero_packing.middle)

    def refuse_biases(self, *matrices: Matrix | None) -> None:
        """For matrices that have none in their model, where the encoding allows one of zeros."""
        for matrix in filter(None, matrices if self.device.type != "meta" else ()):
            is_spare = self._has(matrix, "bias") and "bias" in self.encoding(matrix).unused
            if is_spare and self.bias([whole(matrix)]).any():
                raise self.files.unaccounted(matrix.tensor("bias"))

    def _check_scales(self, matrix: Matrix, encoding: Encoding) -> None:
        """Matrix by matrix, so as to name the tensor."""

        def name(suffix: str) -> str:
            return f"{self.files.name}: {matrix.tensor(suffix)}" + (
                f"[{matrix.stack[0]}]" if matrix.stack else ""
            )

        def codes() -> Tensor:
            return self._mapped(matrix, encoding.values, _value_shapes(matrix, encoding)[0])

        scales = self._mapped(matrix, encoding.scales or "", _scale_shape(matrix, encoding))
        format = encoding.format if encoding.integers is None else "int4"
        check_weight_scales(name(encoding.scales or ""), scales, format, codes)
        if (suffix := encoding.global_scale) is not None:
            stored = self.scalars([matrix], suffix)
            check_global_scale(name(suffix), stored, encoding.global_scale_divides, scales, codes)

    def _values(self, part: Slice, encoding: Encoding) -> Tensor:
        matrix, rows, columns = part
        stored = self._mapped(matrix, encoding.values, _value_shapes(matrix, encoding)[0])
        if encoding.integers is not None:
            if encoding.is_widened:
                codes = encoding.integers.codes(stored, rows, columns, self.device)
                return self._widened(part, encoding, codes.float() - encoding.integers.middle)
            return encoding.integers.int4_words(stored, rows, columns, self.device)
        if _is_transposed(matrix, encoding):
            stored = stored.T
        packing = encoding.packing
        return stored[rows.start : rows.stop, columns.start // packing : columns.stop // packing]

    def _widened(self, part: Slice, encoding: Encoding, steps: Tensor) -> Tensor:
        """fp32 values from their distances to the middle code."""
        matrix = part.matrix

        def spread(grid: Tensor) -> Tensor:
            return _regrouped(grid.to(self.device), part, encoding, (1, 1))

        scales = _codes.scale_values(self._scales(matrix, encoding))
        if not all_positive(scales):
            self._check_scales(matrix, encoding)
        if not encoding.symmetric:
            steps -= spread(self._zeros(matrix, encoding).float() - encoding.zero_packing.middle)
        return steps * spread(scales)

    def _scales(self, matrix: Matrix, encoding: Encoding) -> Tensor:
        scales = self._mapped(matrix, encoding.scales or "", _scale_shape(matrix, encoding))
        return scales.T if _has_transposed_scales(matrix, encoding) else scales

    def _zeros(self, matrix: Matrix, encoding: Encoding) -> Tensor:
        stored = self._mapped(matrix, encoding.zeros or "", _zero_shape(matrix, encoding))
        rows, columns = map(range, _grid(matrix, encoding))
        return encoding.zero_packing.codes(stored, rows, columns, stored.device)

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
        storage = self.storage(matrix)
        encoding = storage.encoding
        if matrix.transposed and encoding.groups_outputs:
            return self.dense(_flipped(matrix), part.columns, part.rows).T
        weight = self._weight(storage, shape, [[part]])
        if encoding.scales is None:
            return weight.values[0]
        if self.device.type == "meta":
            return self._empty(self.dtype or torch.float32, *shape)
        values = weight.dequantize()[0]
        if (suffix := encoding.column_scale) is not None:
            self._check(matrix, suffix, FLOATS, (matrix.columns,))
            factors = self._mapped(matrix, suffix, (matrix.columns,))
            values *= factors[part.columns.start : part.columns.stop].to(self.device)
        return self._finite(values.to(self.dtype or torch.float32), matrix)

    def packed(self, matrix: Matrix) -> Weight:
        """A linear layer's matrix as it is stored, if it `can_pack`."""
        weight = self._weight(self.storage(matrix), (matrix.rows, matrix.columns), [[whole(matrix)]])
        self._finite(weight.dequantize(dtype=self.dtype or self.model_dtype), matrix)
        if weight.scales is None or weight.block[0] == 1 or weight.scales.numel() > 1:
            return weight
        # With its one scale on each row, it can be joined to other matrices.
        scales = weight.scales.expand(1, matrix.rows, 1).contiguous()
        return weight._with(weight._parts() | {"scales": scales}, (1, weight.block[1]))

    def can_pack(self, matrix: Matrix) -> bool:
        """Whether it is quantised in a way that a kernel reads."""
        encoding = self.encoding(matrix)
        return encoding.format != "dense" and encoding.column_scale is None and not matrix.transposed

    def _finite(self, values: Tensor, matrix: Matrix) -> Tensor:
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


def _flipped(matrix: Matrix) -> Matrix:
    return dataclasses.replace(matrix, rows=matrix.columns, columns=matrix.rows, transposed=False)


def _is_transposed(matrix: Matrix, encoding: Encoding) -> bool:
    return matrix.transposed and encoding.keeps_orientation


def _value_shapes(matrix: Matrix, encoding: Encoding) -> list[tuple[int, ...]]:
    if encoding.integers is not None:
        return [encoding.integers.shape(matrix.rows, matrix.columns)]
    items = matrix.columns // encoding.packing
    if _is_transposed(matrix, encoding):
        return [(items, matrix.rows)]
    if encoding.format == "mxfp4":
        return [(matrix.rows, items), (matrix.rows, items // _MXFP4_BLOCK_BYTES, _MXFP4_BLOCK_BYTES)]
    return [(matrix.rows, items)]


def _grid(matrix: Matrix, encoding: Encoding) -> tuple[int, ...]:
    """The number of blocks down and across."""
    extents = zip((matrix.rows, matrix.columns), encoding.block, strict=True)
    return tuple(1 if step == WHOLE else math.ceil(extent / step) for extent, step in extents)


def _has_transposed_scales(matrix: Matrix, encoding: Encoding) -> bool:
    return encoding.scales_transposed or _is_transposed(matrix, encoding)


def _scale_shape(matrix: Matrix, encoding: Encoding) -> tuple[int, ...]:
    return _grid(matrix, encoding)[:: -1 if _has_transposed_scales(matrix, encoding) else 1]


def _zero_shape(matrix: Matrix, encoding: Encoding) -> tuple[int, ...]:
    return encoding.zero_packing.shape(*_grid(matrix, encoding))


def _regrouped(grid: Tensor, part: Slice, encoding: Encoding, block: tuple[int, int]) -> Tensor:
    """The slice's scales or zero points, one for each `block`. They repeat if that is finer than stored."""
    for dim, indices in enumerate((part.rows, part.columns)):
        stored = encoding.block[dim]
        if stored == block[dim]:
            grid = grid.narrow(dim, indices.start // stored, math.ceil(len(indices) / stored))
        else:
            places = [0 if stored == WHOLE else place // stored for place in indices[:: block[dim]]]
            grid = _sharding.take(grid, dim, places)
    return grid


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
    if encoding.format == "nvfp4":
        column_edges.add(_NVFP4_GROUP)
    return math.gcd(*row_edges) or 1, math.gcd(*column_edges) or _sharding.CHANNEL_UNIT
