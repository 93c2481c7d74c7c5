"""Loading holds one copy of the weights. Mapped pages of the checkpoint count as memory too."""

import ctypes
import gc
import re
import sys
from pathlib import Path

import pytest
import torch

import turnout
from models.support import make_model

SIZES = {"hidden_size": 512, "intermediate_size": 512, "num_local_experts": 48, "num_hidden_layers": 1}
WEIGHTS = 48 * 3 * 512 * 512 * 2
SLACK = 16 << 20

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


@pytest.fixture(scope="module", params=["gpt_oss", "mixtral"])
def large(request, tmp_path_factory):
    """One stacked and transposed checkpoint, and one with tensors for each expert."""
    folder = tmp_path_factory.mktemp("large")
    make_model(request.param, **SIZES).save_pretrained(folder)
    return folder


def peak_growth(load):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

    # Imports, and code that is paged in, are no part of the figure. Memory that was freed during the second
    # load, or was free and resident before it, would hide some of its growth.
    loaded = [load()]
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("this kernel cannot reset a process's peak memory")
    before = peak()
    loaded.append(load())
    return peak() - before


@on_linux
@pytest.mark.parametrize(
    ("options", "fraction"), [({}, 1), ({"tp": (1, 4)}, 1 / 4), ({"ep": (3, 4)}, 1 / 4)], ids=str
)
def test_load_layer(large, options, fraction):
    growth = peak_growth(lambda: turnout.load_layer(large, 0, **options))
    assert 0.8 * fraction * WEIGHTS < growth < fraction * WEIGHTS + SLACK


@on_linux
def test_from_pretrained(large):
    assert 0.8 * WEIGHTS < peak_growth(lambda: turnout.from_pretrained(large, device="cpu")) < WEIGHTS + SLACK


@pytest.mark.gpu
@pytest.mark.parametrize("large", ["gpt_oss"], indirect=True)
def test_load_layer_on_the_gpu(large):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    turnout.load_layer(large, 0, device="cuda")
    assert WEIGHTS <= torch.cuda.max_memory_allocated() - before < 1.06 * WEIGHTS


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")
def test_large_experts_ask_for_huge_pages(saved):
    folder, _ = saved("mixtral", intermediate_size=4096, num_hidden_layers=1)
    values = turnout.load_layer(folder, 0, device="cpu").experts.gate_up.values
    middle = values.data_ptr() + values.nbytes // 2
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = [flags for start, end, flags in areas if int(start, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()
