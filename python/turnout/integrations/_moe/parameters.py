"""A layer's expert parameters, as the engines' loaders expect to find them, and as Turnout borrows them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from turnout import Experts, Weight
from turnout._weights.codes import INT4_OFFSET, scale_values
from turnout.checkpoint.scales import all_positive, check_global_scale, check_weight_scales
from turnout.integrations._moe.schemes import GLOBAL_DIVISOR, Scheme, UnsupportedError

# MXFP4's block, and the multiple that the tuned kernels want of every format.
CHANNEL_UNIT = 32
E8M0_ONE = 127
_MAX_EXPERTS, _MAX_TOP_K = 1024, 32
_HIDDEN_UNITS = {"dense": 8, "nvfp4": 16}


@dataclasses.dataclass(frozen=True)
class Projection:
    """One of a layer's two matrices, for each expert."""

    prefix: str
    rows: int
    columns: int
    # The rows and columns that share a scale.
    block: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sizes of one rank's parameters. `intermediate` includes any channels of zeros."""

    scheme: Scheme
    gate_layout: str
    intermediate: int
    gate_up: Projection
    down: Projection

    @classmethod
    def of(cls, scheme: Scheme, hidden: int, channels: int, ranks: int, gate_layout: str) -> "Layout":
        """`channels` is a tensor-parallel rank's equal part of the intermediate."""
        intermediate = _held_channels(scheme, channels, gate_layout)
        is_placed = scheme.values_name == "weight" and scheme.format != "nvfp4" and not scheme.is_mxfp8
        if gate_layout == "interleaved" and not is_placed:
            raise UnsupportedError(
                f"gpt-oss's loader places this {scheme.format} only for the engine's kernels"
            )
        rows = intermediate if gate_layout == "none" else 2 * intermediate
        if scheme.scaling == "tensor":
            # The gate and the up projection each come with a scale, unless they come as one matrix.
            blocks = (rows if gate_layout == "interleaved" else intermediate, hidden), (hidden, intermediate)
        elif scheme.scaling == "channel":
            blocks = (1, hidden), (1, intermediate)
        elif scheme.format == "fp8":
            # A rank, or the up half, that starts inside a block takes smaller blocks with repeated scales.
            block_rows, block_columns = scheme.block
            blocks = (
                (math.gcd(block_rows, channels), block_columns),
                (block_rows, block_columns if ranks == 1 else math.gcd(block_columns, channels)),
            )
        elif scheme.format == "int4":
            # So does a rank that starts inside a group.
            blocks = (1, math.gcd(scheme.block[1], hidden)), (1, math.gcd(scheme.block[1], channels))
        else:
            blocks = scheme.block, scheme.block
        gate_up = Projection("w13", rows, hidden, blocks[0])
        return cls(
            scheme, gate_layout, intermediate, gate_up, Projection("w2", hidden, intermediate, blocks[1])
        )

    def check_sizes(self, experts: int, top_k: int, only_tuned: bool) -> None:
        if experts > _MAX_EXPERTS or top_k > _MAX_TOP_K:
            raise UnsupportedError(
                f"it chooses {top_k} of {experts} experts, and Turnout at most {_MAX_TOP_K} of {_MAX_EXPERTS}"
            )
        hidden, format = self.down.rows, self.scheme.format
        if hidden % (unit := _HIDDEN_UNITS.get(format, CHANNEL_UNIT)):
            raise UnsupportedError(f"its hidden size of {hidden} in {format} is no multiple of {unit}")
        if only_tuned and (hidden % CHANNEL_UNIT or self.intermediate % CHANNEL_UNIT):
            raise UnsupportedError(f"Turnout is not tuned for experts of {hidden} by {self.intermediate}")

    def allocate(self, experts: int, dtype: torch.dtype, has_bias: bool) -> dict[str, Tensor]:
        """Every parameter by name. Channels that no loader writes add nothing."""
        tensors = {}
        for part in (self.gate_up, self.down):
            values, scales = self._weight_tensors(part, experts, dtype)
            tensors[f"{part.prefix}_{self.scheme.values_name}"] = values
            if scales is not None:
                tensors[f"{part.prefix}_{self.scheme.scale_name}"] = scales
                if name := self.scheme.zeros_name:
                    tensors[f"{part.prefix}_{name}"] = torch.full_like(scales, INT4_OFFSET, dtype=torch.uint8)
            # The loaders give the gate and the up projection a column each.
            columns = (1 if self.gate_layout == "none" else 2,) if part is self.gate_up else ()
            if name := self.scheme.global_scale_name:
                tensors[f"{part.prefix}_{name}"] = torch.ones(experts, *columns, dtype=torch.float32)
            for name in self.scheme.unused:
                tensors[f"{part.prefix}_{name}"] = torch.zeros(experts, dtype=torch.float32)
            if has_bias or self.scheme.may_have_bias:
                tensors[f"{part.prefix}_bias"] = torch.zeros(experts, part.rows, dtype=dtype)
            if self.scheme.static_inputs:
                # One that the checkpoint lacks stays 0, which asks for dynamic scales.
                halves = (2,) if part is self.gate_up and self.gate_layout == "separated" else ()
                tensors[f"{part.prefix}_input_scale"] = torch.zeros(*halves, experts, dtype=torch.float32)
        return tensors

    def _weight_tensors(
        self, part: Projection, experts: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        if self.scheme.format == "dense":
            return torch.zeros(experts, part.rows, part.columns, dtype=dtype), None
        grid = math.ceil(part.rows / part.block[0]), math.ceil(part.columns / part.block[1])
        if self.scheme.format == "mxfp4":
            values = torch.zeros(experts, part.rows, part.columns // 2, dtype=torch.uint8)
            return values, torch.full((experts, *grid), E8M0_ONE, dtype=torch.uint8)
        if self.scheme.format == "nvfp4":
            values = torch.zeros(experts, part.rows, part.columns // 2, dtype=torch.uint8)
            return values, torch.ones(experts, *grid, dtype=torch.float8_e4m3fn)
        if self.scheme.format == "int4":
            values = torch.zeros(experts, part.rows, part.columns // 8, dtype=torch.int32)
            return values, torch.ones(experts, *grid, dtype=dtype)
        values = torch.zeros(experts, part.rows, part.columns, dtype=torch.float8_e4m3fn)
        if self.scheme.is_mxfp8:
            return values, torch.full((experts, *grid), E8M0_ONE, dtype=torch.uint8)
        if self.scheme.scaling == "block" or self.scheme.scales_are_columns:
            return values, torch.ones(experts, *grid, dtype=torch.float32)
        if self.scheme.scaling == "tensor" and part is self.down:
            return values, torch.ones(experts, dtype=torch.float32)
        return values, torch.ones(experts, grid[0], dtype=torch.float32)

    def fit(
        self, name: str, stored: Tensor, is_down: bool, whole_intermediate: int, device: torch.device
    ) -> Tensor:
        """A checkpoint's tensor in the form that the engine's loader slices into these parameters."""
        scheme = self.scheme
        if scheme.format == "int4":
            columns = whole_intermediate if is_down else self.gate_up.columns
            return self._fit_int4(name, stored, is_down, columns, device)
        if "weight_scale" not in name:
            return stored
        if scheme.format == "mxfp4" or scheme.is_mxfp8:
            # Copying an E8M0 or a float into a byte would convert its value.
            return stored.to(torch.float8_e8m0fnu).view(torch.uint8) if stored.is_floating_point() else stored
        return self._fit_fp8_scales(stored, is_down, whole_intermediate) if scheme.format == "fp8" else stored

    def _fit_int4(
        self, name: str, stored: Tensor, is_down: bool, columns: int, device: torch.device
    ) -> Tensor:
        """A model may have padded its channels, so the tensor's own shape tells its size."""
        scheme = self.scheme
        if stored.dim() == 3:  # Llama 4's loader passes all experts' at once.
            return torch.stack([self._fit_int4(name, each, is_down, columns, device) for each in stored])
        if name.endswith(scheme.values_name):
            return scheme.packing.int4_words(stored, *scheme.packing.extents(stored), device)
        if name.endswith(scheme.scale_name):
            by_group = stored.T if scheme.scales_transposed else stored
        elif scheme.zeros_name is not None and name.endswith(scheme.zeros_name):
            by_group = scheme.zero_packing.codes(stored, *scheme.zero_packing.extents(stored), stored.device)
        else:
            return stored
        group, block = scheme.block[1] or columns, (self.down if is_down else self.gate_up).block[1]
        found, expected = by_group.shape[1], math.ceil(columns / group)
        # The loaders would take missing groups for padding.
        if found > expected or (found < expected and not is_down):
            raise ValueError(f"{name} has {found} groups in a row; expected {expected} from the config.")
        return by_group.repeat_interleave(group // block, 1)[:, : columns // block]

    def _fit_fp8_scales(self, scales: Tensor, is_down: bool, whole_intermediate: int) -> Tensor:
        scales = scale_values(scales)
        if self.scheme.scaling == "channel":
            if not self.scheme.scales_are_columns:
                return scales.reshape(-1)
            # Llama 4's loader passes all experts' at once.
            return scales if scales.dim() == 3 else scales.reshape(-1, 1)
        if self.scheme.scaling == "tensor":
            return scales
        axis = 1 if is_down else 0
        block = (self.down if is_down else self.gate_up).block[axis]
        repeated = scales.repeat_interleave(self.scheme.block[axis] // block, dim=axis - 2)
        return repeated.narrow(axis - 2, 0, math.ceil(whole_intermediate / block))

    def check_scales(
        self, layer: torch.nn.Module, names: tuple[str, str, str], stored_expert: Callable[[int], int]
    ) -> None:
        """Refuses a weight scale that cannot be applied, by its name in a checkpoint.

        There the gate, up and down projections have `names`, and a local expert is `stored_expert(local)`.
        """
        fused = self.gate_layout == "interleaved"
        for part, projections in (
            (self.gate_up, ("gate_up_proj",) if fused else names[: 1 if self.gate_layout == "none" else 2]),
            (self.down, ("down_proj" if fused else names[2],)),
        ):
            weight = self._borrow(layer, part)
            factors = self._global_scales(layer, part)
            if weight.scales is None or all(
                all_positive(each) for each in (weight.scales, factors) if each is not None
            ):
                continue
            for local, tensors in enumerate(zip(weight.scales, weight.values, strict=True)):
                halves = (each.chunk(len(projections)) for each in tensors)
                for half, (projection, scales, codes) in enumerate(zip(projections, *halves, strict=True)):
                    name = f"{layer.layer_name}.{stored_expert(local)}.{projection}."
                    check_weight_scales(name + self.scheme.scale_name, scales, weight.format, codes.detach)
                    if factors is not None:
                        divides, factor = (
                            self.scheme.global_scale_name == GLOBAL_DIVISOR,
                            factors[local].view(-1)[half],
                        )
                        name += str(self.scheme.global_scale_name)
                        check_global_scale(
                            name, 1 / factor if divides else factor, divides, scales, codes.detach
                        )

    def _global_scales(self, layer: torch.nn.Module, part: Projection) -> Tensor | None:
        name = self.scheme.global_scale_name
        if name is None:
            return None
        scales: Tensor = getattr(layer, f"{part.prefix}_{name}")
        return scales.view(-1) if self.gate_layout == "none" else scales

    def merge_input_scales(self, layer: torch.nn.Module) -> None:
        """The gate and the up projection read one input, so the scale that clips neither serves both."""
        if self.scheme.static_inputs and (scales := layer.get_parameter("w13_input_scale")).dim() == 2:
            scales.data[0] = scales.nan_to_num(0, 0, 0).amax(0)

    def experts(self, layer: torch.nn.Module, bias_name: str | None, **options: Any) -> Experts:
        """They borrow the layer's parameters. `bias_name` ends its biases' names, if it has any."""

        def both(name: str) -> tuple[Tensor, Tensor]:
            return getattr(layer, f"{self.gate_up.prefix}_{name}"), getattr(
                layer, f"{self.down.prefix}_{name}"
            )

        if bias_name is not None:
            options["gate_up_bias"], options["down_bias"] = both(bias_name)
        if self.scheme.static_inputs and options["input_precision"] == "fp8":
            gate_up, down = both("input_scale")
            options["input_scales"] = torch.atleast_2d(gate_up)[0], down
        return Experts(self._borrow(layer, self.gate_up), self._borrow(layer, self.down), **options)

    def _borrow(self, layer: torch.nn.Module, part: Projection) -> Weight:
        values = getattr(layer, f"{part.prefix}_{self.scheme.values_name}")
        if self.scheme.format == "dense":
            return Weight.dense(values)
        scales = getattr(layer, f"{part.prefix}_{self.scheme.scale_name}")
        if self.scheme.format == "mxfp4":
            return Weight.mxfp4(values, scales)
        if self.scheme.format == "int4":
            name = self.scheme.zeros_name
            return Weight.int4(
                values, scales, None if name is None else getattr(layer, f"{part.prefix}_{name}")
            )
        if self.scheme.is_mxfp8:
            return Weight.fp8(values, scales.view(torch.float8_e8m0fnu), part.block)
        if (global_scales := self._global_scales(layer, part)) is not None:
            return Weight.nvfp4(values, scales, global_scales)
        while scales.dim() < 3:
            scales = scales.unsqueeze(-1)
        return Weight.fp8(values, scales, part.block)


def _held_channels(scheme: Scheme, channels: int, gate_layout: str) -> int:
    if channels % CHANNEL_UNIT == 0:
        return channels
    padded = math.ceil(channels / CHANNEL_UNIT) * CHANNEL_UNIT
    if gate_layout == "interleaved":
        # gpt-oss has loaders of its own. They shard MXFP4 in whole blocks, and allow no padding otherwise.
        if scheme.format == "mxfp4":
            return padded
        if scheme.format == "dense" and channels % 8 == 0:
            return channels
    elif scheme.format == "dense" or scheme.scaling != "block":
        return padded
    raise UnsupportedError(
        f"a rank's {channels} channels of {scheme.format} are no multiple of {CHANNEL_UNIT}"
    )
