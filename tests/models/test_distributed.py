"""Real processes under torchrun, on loopback: gloo on the CPU, and NCCL on as many GPUs as there are."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import turnout
from models.support import LAYER, assert_close, block_of, stock_case
from models.test_attention import assert_near, stock
from models.test_layers_alone import layer_case, variant

WORKER = Path(__file__).with_name("distributed_worker.py")


def torchrun(processes, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = socket.if_indextoname(1)
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launcher, *address, WORKER, *arguments], env=os.environ | environment, check=True, timeout=300
    )


@pytest.mark.parametrize(
    ("device", "backend", "processes"),
    [
        ("cpu", "gloo", 2),
        pytest.param("cpu", "gloo", 4, marks=pytest.mark.slow),
        pytest.param("cuda", "nccl", None, marks=pytest.mark.gpu),
        pytest.param("cuda", "gloo", 2, marks=pytest.mark.gpu),
    ],
)
def test_processes_match_one(saved, quantized, tmp_path, device, backend, processes):
    processes = processes or min(torch.cuda.device_count(), 4)
    sources = {
        "biases": quantized("openai-mxfp4"),
        "shared": quantized("deepseek-v3-fp8"),
        "gated": saved("qwen2_moe"),
        "second call": saved("qwen2_moe", shared_expert_intermediate_size=160),
    }
    cases, for_routers = {}, {}
    for name in ("hash", "gemma4_text", "latent"):
        folder, model = variant(saved, name)
        x, for_routers[name], expected = layer_case(model)
        cases[name] = str(folder), x, expected
    torch.save(for_routers, tmp_path / "for_routers.pt")
    cases |= {name: (str(folder), *stock_case(block_of(model))) for name, (folder, model) in sources.items()}
    torch.save({name: case[:2] for name, case in cases.items()}, tmp_path / "cases.pt")
    latent, model = saved("deepseek_v3", attentive=True, num_attention_heads=4, num_key_value_heads=4)
    (tmp_path / "latent").symlink_to(latent)
    torchrun(processes, tmp_path, device, backend)

    alone = {
        name: turnout.load_layer(folder, LAYER)(x, **for_routers.get(name, {})).double()
        for name, (folder, x, _) in cases.items()
    }
    first = torch.load(tmp_path / "rank0.pt")[0]
    for rank in range(processes):
        results, errors, attended, total, failed = torch.load(tmp_path / f"rank{rank}.pt")
        assert total == 255 + processes
        assert_near(attended, stock(model, cases["second call"][1]))
        assert len(results) == len(cases) * (3 if processes == 4 else 2)
        for (name, mode), (start, stop, out) in results.items():
            assert (out.dtype, len(out)) == (torch.bfloat16, stop - start)
            if stop > start:
                assert_close(out, cases[name][2][start:stop])
                assert_close(out, alone[name][start:stop])
            if mode == "tp":
                assert torch.equal(out, first[name, mode][2])
        assert "x has 24 tokens; expected at most the layer's capacity, 7" in errors["capacity"]
        assert "capacity is None" in errors["no capacity"]
        assert f"tp is (0, 9); expected ({rank}, {processes})" in errors["place"]
        assert "no ep_group" in errors["one group"]
        if backend == "gloo":
            x = cases["gated"][1]
            expected = [turnout.load_layer(cases[name][0], LAYER)(x[:4]) for name in ("gated", "second call")]
            assert_failures_are_contained(failed, rank, expected, stock(model, x))


FAULTS = {
    "tokens": "ValueError: x .*8 tokens",
    "dtype": "TypeError: x is torch.float32",
    "out": r"ValueError: out has shape \[1, 128\]",
    "shape": r"ValueError: x has shape \[4, 127\]",
    "device": "ValueError: x is on meta",
    "type": "TypeError: x is of type NoneType",
    "other dtype": "ValueError: x is .*bfloat16 on rank . of .p_group; expected .*float16, as on rank 0",
    "router's memory": "OutOfMemoryError",
    "experts' memory": "OutOfMemoryError",
}


def assert_failures_are_contained(failed, rank, expected, attended):
    """Rank 0 fails. In the 2 x 2 mesh, rank 1 shares its tp_group and rank 2 its ep_group."""
    for mode in ("tp", "ep"):
        met, later = failed.pop(f"{mode}, skipped")
        assert "is in a call of another layer" in met
        assert "fell out of step" in later
    attention = failed.pop("attention")
    for met, _, later in (attention[:3], attention[3:]):
        assert ("Rank 0 of tp_group failed" if rank else "x is torch.float32") in met
        assert_near(later, attended)
    for mode, outcomes in failed.items():
        shares_tokens = mode.startswith("tp") or (mode == "both" and rank == 1)
        for fault, (met, later) in outcomes.items():
            assert_close(later, expected[1].double())
            if rank == 0:
                assert re.match(FAULTS[fault], met)
            elif shares_tokens or fault in ("other dtype", "experts' memory"):
                assert re.match("RuntimeError: Rank . of .p_group failed|ValueError: x is .* on rank", met)
            else:
                assert_close(met, expected[0].double())


@pytest.mark.gpu
def test_a_call_on_nccl_waits_for_nothing_and_can_be_captured(saved, monkeypatch):
    folder, model = saved("qwen2_moe")
    x, expected = stock_case(block_of(model))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", socket.if_indextoname(1))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    graph = torch.cuda.CUDAGraph()
    try:
        groups = {"tp_group": dist.group.WORLD, "ep_group": dist.group.WORLD, "capacity": len(x)}
        layer, given = turnout.load_layer(folder, LAYER, device="cuda", **groups), -x.cuda()
        with pytest.raises(TypeError, match=r"x is torch\.float32"):
            layer(given.float())
        out = layer(given)
        # Capture fails at any read of device data.
        with torch.cuda.graph(graph):
            layer(given, out=out)
        given.neg_()
        graph.replay()
        assert_close(out.cpu(), expected)
    finally:
        graph.reset()
        dist.destroy_process_group()
