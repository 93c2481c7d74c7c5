"""vLLM's Triton kernel, tuned for the very layer, batch size and card."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch

from turnout._weights.experts import Experts
from turnout.bench.peers.block_fp8 import BLOCK
from turnout.bench.peers.comparison import Prepared, Variants
from turnout.bench.peers.vllm_layer import FUSED_MOE, VllmLayers
from turnout.bench.timing import Step, round_up, time_steps
from turnout.bench.workload import Call

Tiling = dict[str, int]
"""An entry of vLLM's tuned files. An empty one leaves the choice to vLLM."""

_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
# vLLM has tuned files for few shapes on each card, so those of the other Hopper cards are tried too.
_TUNED_CARDS = ("H200", "H20")
# The columns and depths that prevail in those files for bf16, under few rows and under many.
_SHORT_TILES = ((32, 64), (32, 128), (64, 64), (64, 128), (64, 256), (128, 64), (128, 128), (256, 128))
_TALL_TILES = ((128, 64), (128, 128), (256, 64))
_MAX_SHARED_BYTES = 227 * 1024
# A trial replays a quarter of the calls twice. The best two tilings are then timed as any peer is.
_TRIAL_FRACTION, _TRIAL_REPLAYS, _FINALISTS = 4, 2, 2


def grid(slots_per_expert: float, is_fp8: bool) -> Iterator[Tiling]:
    """The part of vLLM's own search, of 1920 tilings, that suits so many slots."""
    holds_mean = next((rows for rows in (16, 32) if slots_per_expert <= rows), 64)
    heights = [holds_mean] if 4 * slots_per_expert <= holds_mean else [holds_mean, 2 * holds_mean]
    for rows in heights:
        if rows < 64:
            # With few experts at work, only a deep pipeline keeps enough loads in flight.
            depths = (3, 4, 5) if slots_per_expert < 0.5 else (2, 3, 4)
            choices = itertools.product(_SHORT_TILES, (1,), (4,), depths)
        else:
            choices = itertools.product(_TALL_TILES, (1, 16), (4, 8), (3, 4))
        sizes = ((columns, BLOCK if is_fp8 else depth, *rest) for (columns, depth), *rest in choices)
        for columns, depth, group, warps, stages in dict.fromkeys(sizes):
            # Block FP8 keeps a second set of sums, for the block that it has yet to scale.
            sums_per_thread = rows * columns * (1 + is_fp8) // (32 * warps)
            shared_bytes = stages * (rows + columns) * depth * (1 if is_fp8 else 2)
            if sums_per_thread <= 128 and shared_bytes <= _MAX_SHARED_BYTES:
                yield dict(zip(_KEYS, (rows, columns, depth, group, warps, stages), strict=True))


def prepare(copies: list[Experts], top_k: int) -> Prepared:
    layers, experts = VllmLayers(copies, top_k, "triton"), copies[0]
    is_fp8 = experts.down.format == "fp8"

    def variants(calls: list[Call]) -> Variants:
        tokens = len(calls[0].x)
        tilings = {"its own tiles": {}, **_tuned_elsewhere(experts, tokens)}
        for each in grid(tokens * top_k / experts.count, is_fp8):
            tilings["{} x {} x {} in groups of {}, {} warps, {} stages".format(*each.values())] = each
        steps = round_up(math.ceil(len(calls) / _TRIAL_FRACTION), len(copies))
        with layers.running(calls) as step:
            _compile(step, tilings.values())
            trial = functools.partial(_trial, step, steps, experts.device)
            seconds = {(name, False): trial(tiling, False) for name, tiling in tilings.items()}
            if is_fp8:
                best, _ = min(seconds, key=seconds.__getitem__)
                seconds[best, True] = trial(tilings[best], True)
            for name, fused in sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]:
                with _configured(tilings[name], fused):
                    yield name + ", fused activation" * fused, step

    return variants


@contextlib.contextmanager
def _configured(tiling: Tiling, fused: bool = False) -> Iterator[None]:
    """`fused` activates and quantises in one kernel, as vLLM does under VLLM_USE_DEEP_GEMM_E8M0=0."""
    with contextlib.ExitStack() as stack:
        # What its `override_config` sets. That one would leave the tiling in force after an exception.
        stack.enter_context(mock.patch(f"{FUSED_MOE}._config", tiling))
        if fused:
            uses_e8m0 = f"{FUSED_MOE}.experts.triton_moe.is_deep_gemm_e8m0_used"
            stack.enter_context(mock.patch(uses_e8m0, return_value=False))
        yield


def _tuned_elsewhere(experts: Experts, tokens: int) -> dict[str, Tiling]:
    folder, tilings = Path(import_module(FUSED_MOE).__path__[0], "configs"), {}
    dtype = f",dtype=fp8_w8a8,block_shape=[{BLOCK},{BLOCK}]" * (experts.down.format == "fp8")
    for card in _TUNED_CARDS:
        path = folder / f"E={experts.count},N={experts.intermediate},device_name=NVIDIA_{card}{dtype}.json"
        if path.exists():
            tuned = json.loads(path.read_text())
            nearest = min(filter(str.isdecimal, tuned), key=lambda key: abs(int(key) - tokens))
            tilings[f"the {card}'s tiles"] = tuned[nearest]
    return tilings


def _compile(step: Step, tilings: Iterable[Tiling]) -> None:
    """All at once: each launch of the kernel only starts its compilation. Triton caches them on disk."""
    kernel = import_module(f"{FUSED_MOE}.fused_moe").fused_moe_kernel
    launch = kernel.run

    def warm_up(*arguments: object, **keywords: object) -> None:
        launch(*arguments, **keywords | {"warmup": True})

    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        import_module("triton").AsyncCompileMode(pool, ignore_errors=True),
        mock.patch.object(kernel, "run", warm_up),
    ):
        for tiling in tilings:
            with _configured(tiling), contextlib.suppress(Exception):
                step(0)


def _trial(step: Step, steps: int, device: torch.device, tiling: Tiling, fused: bool) -> float:
    """A tiling that does not fit the card comes last. If all fail, the finalists' notes say why."""
    with _configured(tiling, fused), contextlib.suppress(Exception):
        return min(time_steps(step, steps, device, _TRIAL_REPLAYS).seconds)
    return math.inf
