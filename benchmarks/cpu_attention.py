"""Times attention on the CPU beside PyTorch's, on the same random inputs and threads.

    python benchmarks/cpu_attention.py [--threads N] [names of rows]

Turnout reads bf16 from shuffled pages of 64. PyTorch gets the keys gathered beforehand, each head's side by
side, in bf16 and in fp32. With one query it also runs with each group's heads folded into rows of queries.
"""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable

import torch
from clock import timed
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import turnout
from turnout._reference import row_error

PAGE_SIZE = 64
REPEATS = 7
TOLERANCE = 1e-2


@dataclasses.dataclass(frozen=True)
class Row:
    requests: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    latent: int | None = None


ROWS = {
    "decode-d64": Row(16, 1, 4096, 64, 8, 64),
    "decode-d128": Row(8, 1, 4096, 32, 8, 128),
    "decode-ungrouped": Row(4, 1, 4096, 16, 16, 128),
    "decode-32k": Row(1, 1, 32768, 32, 8, 128),
    "prefill-d64": Row(1, 1024, 1024, 64, 8, 64),
    "prefill-d128": Row(1, 1024, 1024, 32, 8, 128),
    "mla-h16": Row(16, 1, 4096, 16, 1, 576, 512),
    "mla-h128": Row(2, 1, 4096, 128, 1, 576, 512),
}


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, how: str) -> Tensor:
    """On [requests, heads, tokens, dim]."""
    if how == "SDPA":
        out = scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)
    folded = q.view(len(q), k.shape[1], -1, q.shape[-1])
    if how == "SDPA, folded":
        return scaled_dot_product_attention(folded, k, v, scale=scale).flatten(1, 2)
    return ((folded * scale @ k.mT).softmax(-1) @ v).flatten(1, 2)


def calls_of(row: Row) -> dict[str, Callable[[], Tensor]]:
    pages = row.requests * row.keys // PAGE_SIZE
    q = torch.randn(row.requests * row.queries, row.heads, row.dim).bfloat16()
    k = torch.randn(pages, PAGE_SIZE, row.kv_heads, row.dim).bfloat16()
    v = k[..., : row.latent] if row.latent else torch.randn_like(k)
    table = torch.randperm(pages).int().view(row.requests, -1)
    batch = table, torch.arange(0, len(q) + 1, row.queries).int(), torch.full((row.requests,), row.keys).int()
    scale = row.dim**-0.5
    if row.latent:
        calls = {"Turnout": lambda: turnout.mla(q, k[:, :, 0], *batch, scale=scale, latent=row.latent)}
    else:
        calls = {"Turnout": lambda: turnout.attention(q, k, v, *batch, scale=scale)}
    unpaged = [q.unflatten(0, (row.requests, -1)), k[table].flatten(1, 2), v[table].flatten(1, 2)]
    # SDPA's fused kernel needs keys and values of one size, and its plain one repeats them for each head.
    ways = ["matmul"] if row.latent else ["SDPA"]
    if row.queries == 1:
        ways += ["SDPA, folded"] if row.latent else ["SDPA, folded", "matmul"]
    for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        inputs = [each.transpose(1, 2).to(dtype).contiguous() for each in unpaged]
        if row.latent:
            inputs[2] = inputs[1][..., : row.latent]
        calls |= {
            f"{how} in {name}": functools.partial(pytorch_attention, *inputs, scale, how) for how in ways
        }
    return calls


def report(name: str, row: Row) -> None:
    calls = calls_of(row)
    seconds = {side: [timed(call)] for side, call in calls.items()}
    too_slow = 3 * min(times[0] for side, times in seconds.items() if side != "Turnout")
    for _ in range(REPEATS - 1):
        for side, call in calls.items():
            if seconds[side][0] < too_slow or side == "Turnout":
                seconds[side].append(timed(call))
    error = row_error(calls["Turnout"]().flatten(0, 1), calls[[*calls][-1]]().double().flatten(0, 1))
    if not error <= TOLERANCE:
        raise SystemExit(f"{name}: Turnout is {error:.1e} from PyTorch in fp32.")
    print(f"{name}, error {error:.1e}")
    for side, times in seconds.items():
        print(
            f"  {side:<22}median {1e3 * statistics.median(times):8.1f} ms, least {1e3 * min(times):8.1f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[""], help=f"what they begin with: {', '.join(ROWS)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    for name, row in ROWS.items():
        if name.startswith(tuple(arguments.rows)):
            report(name, row)


if __name__ == "__main__":
    main()
