"""Sizes past the limits are refused from the config alone, and a full GPU is an error like any other."""

import contextlib
import gc
import json
import re

import pytest
import torch

import turnout
from models.support import LAYER, assert_close, block_of, run, stock_case
from ops.attention_cases import OPERATIONS
from ops.cases import Case
from ops.harness import same_bits

LIMITS = [
    ("mixtral", "num_local_experts", 1024),
    ("mixtral", "hidden_size", 131072),
    ("mixtral", "intermediate_size", 131072),
    ("mixtral", "num_hidden_layers", 4096),
    ("mixtral", "num_experts_per_tok", 32),
    ("qwen2_moe", "shared_expert_intermediate_size", 131072),
    ("deepseek_v3", "n_shared_experts", 131072 // 128),
]


def config_alone(source, folder, **changes):
    """With no tensors, nothing can have been allocated for them."""
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(("family", "key", "most"), LIMITS)
def test_a_config_past_a_limit(cli, saved, tmp_path, family, key, most):
    source, room = saved(family)[0], {"num_local_experts": 64} if family == "mixtral" else {}
    with pytest.raises(FileNotFoundError, match="has neither"):
        turnout.load_layer(config_alone(source, tmp_path, **room | {key: most}), LAYER)
    config_alone(source, tmp_path, **room | {key: most + 1})
    words = rf"config\.json: {key} is {most + 1}; expected an integer from \d to {most}\."
    for load in (turnout.from_pretrained, lambda folder: turnout.load_layer(folder, LAYER)):
        with pytest.raises(ValueError, match=words):
            load(tmp_path)
    status, _, err = cli("check", tmp_path)
    assert status == 2
    assert re.fullmatch(f"error: .*{words}\n", err)


@pytest.mark.parametrize(
    ("key", "most"),
    [("num_attention_heads", 1024), ("index_n_heads", 1024), ("kv_lora_rank", 512), ("index_head_dim", 256)],
)
def test_attention_past_a_limit(saved, tmp_path, key, most):
    config_alone(saved("deepseek_v32")[0], tmp_path, **{key: most + 8})
    with pytest.raises(ValueError, match=rf"{key} is {most + 8}; expected an integer from \d+ to {most}\."):
        turnout.load_attention(tmp_path, LAYER)


def test_the_kernels_take_what_a_config_may_hold():
    def dense(*shape):
        return turnout.Weight.dense(torch.empty(shape, dtype=torch.bfloat16, device="meta"))

    assert turnout.Experts(dense(1024, 2**18, 2**17), dense(1024, 2**17, 2**17)).intermediate == 2**17
    with pytest.raises(ValueError, match="131072"):
        dense(1, 8, 2**17 + 8)


@contextlib.contextmanager
def room_for(megabytes):
    """PyTorch's allocator gets this much more. It caches by stream, and no other test uses this one."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (megabytes << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
            yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def runs_out(call, megabytes=0):
    """And gives back all that it took."""
    with room_for(megabytes):
        before = torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError):
            call()
        gc.collect()
        assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_operations_go_on_after_the_gpu_was_full():
    problem = Case(tokens=700).build("cuda")
    calls = [(turnout.moe, problem._asdict())]
    calls += [(getattr(turnout, case.operation), case.build("cuda")) for case in OPERATIONS]
    for operation, arguments in calls:
        expected = operation(**arguments)
        runs_out(lambda: operation(**arguments))  # noqa: B023
        assert expected.any()
        assert same_bits(operation(**arguments), expected)


@pytest.mark.gpu
def test_loading_goes_on_after_the_gpu_was_full(saved):
    """The gate and up projections, of 24 MB, fit; the down projection does not."""
    folder, model = saved("mixtral", hidden_size=1024, intermediate_size=1024, num_hidden_layers=1)
    x, expected = stock_case(block_of(model, 0))
    runs_out(lambda: turnout.load_layer(folder, 0, device="cuda"), 30)
    runs_out(lambda: turnout.from_pretrained(folder, device="cuda"), 30)
    layer = turnout.load_layer(folder, 0)
    runs_out(lambda: layer.to("cuda"), 30)
    assert layer.device.type == "cpu"
    assert_close(run(layer, x), expected)
    assert_close(run(layer.to("cuda"), x), expected)
