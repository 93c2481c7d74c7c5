"""One process under torchrun: runs each case of FOLDER/cases.pt on its groups, and saves what it got."""

import datetime
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import turnout
from turnout.distributed import Groups

CAPACITY = 7


def own_rows(ep_rank):
    """Unequal: a full buffer, a part of one, and on the third rank no tokens at all."""
    return slice(CAPACITY * ep_rank, CAPACITY * ep_rank + (CAPACITY, 3, 0, 1)[ep_rank])


def error_of(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return None


def main(folder, device):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=datetime.timedelta(seconds=120))
    world, size = dist.group.WORLD, dist.get_world_size()
    modes = {"tp": {"tp_group": world}, "ep": {"ep_group": world, "capacity": CAPACITY}}
    if size == 4:
        mesh = init_device_mesh(device, (2, 2))
        modes["both"] = {"tp_group": mesh.get_group(1), "ep_group": mesh.get_group(0), "capacity": CAPACITY}

    results = {}
    for name, (checkpoint, x) in torch.load(folder / "cases.pt").items():
        x = x.to(device)
        for mode, groups in modes.items():
            layer = turnout.load_layer(checkpoint, 1, device=device, **groups)
            rows = own_rows(groups["ep_group"].rank()) if "ep_group" in groups else slice(0, len(x))
            out = layer(x[rows], out=torch.full_like(x[rows], torch.nan))
            results[name, mode] = (rows.start, rows.stop, out.cpu())
    attention = turnout.load_attention(folder / "latent", 1, device=device, tp_group=world)
    batch = (torch.tensor(each, device=device).int() for each in ([[0]], [0, len(x)], [len(x)]))
    attended = attention(x, attention.new_cache(1, len(x)), *batch).cpu()
    errors = {
        "capacity": error_of(lambda: turnout.load_layer(checkpoint, 1, device=device, **modes["ep"])(x)),
        "no capacity": error_of(lambda: turnout.load_layer(checkpoint, 1, ep_group=world)),
        "place": error_of(lambda: turnout.load_layer(checkpoint, 1, tp=(0, 9), tp_group=world)),
        "one group": error_of(lambda: turnout.load_layer(checkpoint, 1, ep=(0, 2), tp_group=world)),
    }
    # bf16 cannot hold 257, or 259.
    total = Groups(world).all_reduce(x.new_full((1,), 1 if dist.get_rank() else 256)).item()
    torch.save((results, errors, attended, total), folder / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
