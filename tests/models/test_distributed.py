"""Real processes under torchrun, on loopback: gloo on the CPU, and NCCL on as many GPUs as there are."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import turnout
from models.support import LAYER, assert_close, block_of, stock_case
from models.test_attention import assert_near, stock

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
    ("device", "processes"), [("cpu", 2), ("cpu", 4), pytest.param("cuda", None, marks=pytest.mark.gpu)]
)
def test_processes_match_one(saved, quantized, tmp_path, device, processes):
    processes = processes or min(torch.cuda.device_count(), 4)
    sources = {
        "biases": quantized("openai-mxfp4"),
        "shared": quantized("deepseek-v3-fp8"),
        "gated": saved("qwen2_moe"),
        "second call": saved("qwen2_moe", shared_expert_intermediate_size=160),
    }
    cases = {name: (str(folder), *stock_case(block_of(model))) for name, (folder, model) in sources.items()}
    torch.save({name: case[:2] for name, case in cases.items()}, tmp_path / "cases.pt")
    latent, model = saved("deepseek_v3", attentive=True, num_attention_heads=4, num_key_value_heads=4)
    (tmp_path / "latent").symlink_to(latent)
    torchrun(processes, tmp_path, device)

    alone = {name: turnout.load_layer(folder, LAYER)(x).double() for name, (folder, x, _) in cases.items()}
    first = torch.load(tmp_path / "rank0.pt")[0]
    for rank in range(processes):
        results, errors, attended, total = torch.load(tmp_path / f"rank{rank}.pt")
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
