from importlib.util import find_spec

import pytest
import torch

from heap import kept_from_the_collector
from turnout import _devices
from turnout.bench import machine

# vLLM's environment has none, and its tests need none.
if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=100, help="random cases for each back end")
    parser.addoption("--replays", type=int, default=1000, help="graph replays on each of two streams")
    parser.addoption("--stock-dtype", default="float32", help="of the model that sets the perplexity to keep")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with kept_from_the_collector():
        return (yield)


def pytest_collection_modifyitems(items):
    obstacle = _devices.gpu_obstacle(0) if torch.cuda.is_available() else "needs a GPU"
    if obstacle is not None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=obstacle))


@pytest.fixture
def made_up_ceilings(monkeypatch):
    """Spares `turnout bench` and `turnout tune` their measurement of the machine."""
    monkeypatch.setattr(
        machine, "describe", lambda _: machine.Machine("test", 1000, "stated", 1e9, 1e11, 2e11)
    )
