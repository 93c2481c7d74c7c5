"""Runs one layer across processes, by TP and then by EP, and compares each with the whole layer.

torchrun --standalone --nproc-per-node 2 examples/parallel_layer.py CHECKPOINT LAYER
"""

import os
import sys

import torch
import torch.distributed as dist

import turnout

TOKENS = 16


def main(checkpoint: str, index: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.group.WORLD

    whole = turnout.load_layer(checkpoint, index, device=device)
    tp = turnout.load_layer(checkpoint, index, device=device, tp_group=world)
    ep = turnout.load_layer(checkpoint, index, device=device, ep_group=world, capacity=TOKENS)

    # TP ranks pass the same tokens, and EP ranks their own.
    for name, layer, seed in (("TP", tp, 0), ("EP", ep, rank)):
        torch.manual_seed(seed)
        x = torch.randn(TOKENS, whole.experts.hidden).to(device, torch.bfloat16)
        expected = whole(x).float()
        difference = (layer(x) - expected).norm() / expected.norm()
        print(f"rank {rank}, {name}: holds {layer.nbytes / 1e6:.1f} MB, differs by {difference:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
