"""One process under torchrun: runs each case of FOLDER/cases.pt on its groups, and saves what it got."""

import datetime
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import turnout
from turnout._layers.distributed import Groups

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


def outcome(call):
    """Its result, or its error as text."""
    try:
        return call().cpu()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def out_of_memory(name):
    return mock.patch(name, side_effect=torch.OutOfMemoryError("no memory"))


def with_faults(first, second, x, is_faulty, compiled=False):
    """{fault: (what a call of `first` gave, what the next call, of `second`, gave)}."""
    good, call = x[:4], torch.compile(first, fullgraph=True, backend="aot_eager") if compiled else first

    def under(patch):
        with patch:
            return call(good)

    faults = {
        "tokens": lambda: call(x[: CAPACITY + 1]),
        "dtype": lambda: call(good.float()),
        "out": lambda: call(good, out=good[:1].clone()),
    }
    if not compiled:
        faults |= {
            "shape": lambda: call(good[:, 1:]),
            "device": lambda: call(good.to("meta")),
            "type": lambda: call(None),
            "other dtype": lambda: call(good.half()),
            "router's memory": lambda: under(out_of_memory("turnout._layers.moe.Router.logits")),
            "experts' memory": lambda: under(out_of_memory("turnout._layers.moe.moe")),
        }
    return {
        name: (outcome(fault if is_faulty else lambda: call(good)), outcome(lambda: second(good)))
        for name, fault in faults.items()
    }


def failures(folder, cases, modes, device):
    """Rank 0 meets an error, catches it and goes on."""
    results, is_faulty = {}, dist.get_rank() == 0
    (first, x), (second, _) = cases["gated"], cases["second call"]
    x = x.to(device)
    for mode, groups in modes.items():
        layers = [turnout.load_layer(each, 1, device=device, **groups) for each in (first, second)]
        results[mode] = with_faults(*layers, x, is_faulty)
        if dist.get_world_size() == 2:
            results[f"{mode}, compiled"] = with_faults(*layers, x, is_faulty, compiled=True)

    attention = turnout.load_attention(folder / "latent", 1, device=device, tp_group=dist.group.WORLD)
    batch = [torch.tensor(each, device=device).int() for each in ([[0]], [0, len(x)], [len(x)])]
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    results["attention"] = [
        outcome(lambda: call(given, attention.new_cache(1, len(x)), *batch))  # noqa: B023
        for call in (attention, compiled if dist.get_world_size() == 2 else attention)
        for given in (x.float() if is_faulty else x, -x, x)
    ]

    # It skips a layer, as after an error in its own code.
    for mode in ("tp", "ep"):
        groups = modes[mode] | {f"{mode}_group": dist.new_group()}
        layers = [turnout.load_layer(each, 1, device=device, **groups) for each in (first, second)]
        results[f"{mode}, skipped"] = [outcome(lambda: layers[n](x[:4])) for n in (is_faulty, 1)]  # noqa: B023
    return results


def main(folder, device, backend):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=120))
    world, size = dist.group.WORLD, dist.get_world_size()
    modes = {"tp": {"tp_group": world}, "ep": {"ep_group": world, "capacity": CAPACITY}}
    if size == 4:
        mesh = init_device_mesh(device, (2, 2))
        modes["both"] = {"tp_group": mesh.get_group(1), "ep_group": mesh.get_group(0), "capacity": CAPACITY}

    results, cases = {}, torch.load(folder / "cases.pt")
    for_routers = torch.load(folder / "for_routers.pt", map_location=device)
    for name, (checkpoint, x) in cases.items():
        x = x.to(device)
        for mode, groups in modes.items():
            layer = turnout.load_layer(checkpoint, 1, device=device, **groups)
            rows = own_rows(groups["ep_group"].rank()) if "ep_group" in groups else slice(0, len(x))
            for_router = {key: each[rows] for key, each in for_routers.get(name, {}).items()}
            out = layer(x[rows], out=torch.full_like(x[rows], torch.nan), **for_router)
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
    part = x.new_full((1,), 1 if dist.get_rank() else 256)
    total = Groups(world).all_reduce(x.device, lambda: (part, x.dtype)).item()
    # On NCCL most of these end the other processes.
    failed = failures(folder, cases, modes, device) if backend == "gloo" else {}
    torch.save((results, errors, attended, total, failed), folder / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
