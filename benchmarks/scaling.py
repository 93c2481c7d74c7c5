"""Shows how time and memory grow with the batch, on random weights and inputs.

    python benchmarks/scaling.py [--device cuda] [--shape gpt-oss-20b]

The time is the least of a few eager calls. The memory is the peak that one call adds: its output and its
workspace. Attention runs prompts of 1,024 tokens, and more of them as the batch grows.
"""

import argparse
import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from clock import timed
from torch import Tensor

import turnout
from turnout.bench.shapes import SHAPES, Shape

TOKENS = (8192, 81920)
REPEATS = 3
SMALL = Shape(experts=16, top_k=4, hidden=256, intermediate=256, format="mxfp4")
PROMPT, PAGE_SIZE, HEADS, KV_HEADS, DIM = 1024, 64, 8, 2, 64

Call = Callable[[], Tensor]


def moe_call(shape: Shape, tokens: int, device: torch.device) -> Call:
    layer = shape.layer("", device, torch.bfloat16)
    x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16, device=device)
    logits = torch.randn(tokens, shape.global_experts or shape.experts, device=device)
    return lambda: turnout.moe_from_logits(x, layer.experts, logits, layer.top_k, **layer.routing)


def attention_call(tokens: int, device: torch.device) -> Call:
    q = torch.randn(tokens, HEADS, DIM, dtype=torch.bfloat16, device=device)
    keys, values = q.new_empty(2, tokens // PAGE_SIZE, PAGE_SIZE, KV_HEADS, DIM).normal_()
    table = torch.randperm(len(keys), dtype=torch.int32, device=device).view(tokens // PROMPT, -1)
    starts = torch.arange(0, tokens + 1, PROMPT, dtype=torch.int32, device=device)
    lengths = starts.diff()
    return lambda: turnout.attention(q, keys, values, table, starts, lengths, scale=DIM**-0.5)


def peak_bytes(call: Call, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        peak = torch.cuda.max_memory_allocated
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        peak = resident_peak
    before = peak()
    call()
    return peak() - before


def resident_peak() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--shape", choices=SHAPES, help="the MoE layer; a small one by default")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    moe = functools.partial(moe_call, SHAPES.get(arguments.shape, SMALL))
    for name, prepare in (("moe", moe), ("attention", attention_call)):
        for tokens in TOKENS:
            call = prepare(tokens, device)
            least = min(timed(call, device.type) for _ in range(REPEATS))
            print(
                f"{name:9} {tokens:6} tokens {1e3 * least:9.2f} ms {peak_bytes(call, device) / 1e6:8.1f} MB"
            )


if __name__ == "__main__":
    main()
