"""A GPU that PyTorch sees, but that this build or this card's kernels cannot use."""

import pytest
import torch

from turnout import _devices
from turnout.cli import options

# No build runs here: one without CUDA refuses every GPU, and one with it has no such card.
ORDINAL = 63


@pytest.fixture
def unusable_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: ORDINAL + 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: ORDINAL)


def test_the_default_is_then_the_cpu(unusable_gpu, capsys):
    with pytest.warns(UserWarning, match="Using the CPU, since Turnout cannot run on cuda:63"):
        assert _devices.usable(None) == torch.device("cpu")
    assert options.real_device(None) == torch.device("cpu")
    assert capsys.readouterr().err.startswith("note: Using the CPU")


def test_asking_for_it_is_refused(unusable_gpu):
    with pytest.raises(ValueError, match="device is 'cuda', where Turnout cannot run"):
        _devices.usable("cuda")


def test_the_probe_passes_where_kernels_run(device):
    assert _devices.gpu_obstacle(torch.empty(1, device=device).get_device()) is None
