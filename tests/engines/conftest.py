import contextlib
import os
import sys
import tomllib
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

from heap import kept_from_the_collector
from models.conftest import quantized, saved  # noqa: F401

TESTS = Path(__file__).parents[1]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Nothing leaves this machine.
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@pytest.fixture
def no_aiter():
    """Undoes `install`."""
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]


def _declare(site, group, name, target):
    package = site / f"{name}_plugin-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}_plugin\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")


@contextlib.contextmanager
def _with_plugin(site, group, variables):
    """Here and in child processes, the engine finds the plugins that `site` declares, and Turnout's."""
    if not entry_points(group=group, name="turnout"):  # The package is on the path, but not installed.
        project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
        _declare(site, group, "turnout", project["entry-points"][group]["turnout"])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", f"{site}{os.pathsep}{TESTS}", prepend=os.pathsep)
        for name, value in (LOOPBACK | variables).items():
            patch.setenv(name, value)
        yield


def _device_of(request, engine):
    """An engine has one device in each process."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("the engine takes the GPU where there is one")
    request.getfixturevalue(engine)
    return request.param


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """vLLM with the plugin selected, here and in child processes. Import from vLLM only after this."""
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM, which `make test-vllm` installs")
    site = tmp_path_factory.mktemp("site")
    variables = {
        "VLLM_PLUGINS": "turnout,cpu_host",
        "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm")),
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if not torch.cuda.is_available():
        _declare(site, "vllm.platform_plugins", "cpu_host", "engines.cpu_host:select")
        # vLLM's sampler compiles its helpers, which takes a minute on a CPU.
        variables["TORCHDYNAMO_DISABLE"] = "1"
        # Its CPU platform otherwise starts the worker in a third process.
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with _with_plugin(site, "vllm.general_plugins", variables):
        with kept_from_the_collector():
            import vllm.entrypoints.llm
            import vllm.plugins

            vllm.plugins.load_general_plugins()
        # vLLM collects garbage several times for each model, and an engine that ends would thaw all that.
        with mock.patch("gc.freeze"), mock.patch("gc.unfreeze"):
            yield vllm


@pytest.fixture(params=DEVICES)
def platform(request):
    """The device of vLLM's platform."""
    return _device_of(request, "vllm")


@pytest.fixture(scope="session")
def sglang(tmp_path_factory):
    """The plugin is selected, here and in child processes. Import from SGLang only after this."""
    if find_spec("sglang") is None:
        pytest.skip("needs SGLang")
    site = tmp_path_factory.mktemp("site")
    # A server of gpt-oss would download its vocabulary, which the tests do not need.
    variables = {"SGLANG_PLUGINS": "turnout", "TIKTOKEN_ENCODINGS_BASE": str(site)}
    with _with_plugin(site, "sglang.srt.plugins", variables):
        yield


@pytest.fixture(scope="session")
def _sglang_process(sglang, tmp_path_factory):
    from engines.sglang_ranks import one_process

    with one_process(tmp_path_factory.mktemp("ranks")):
        yield


@pytest.fixture(params=DEVICES)
def sglang_device(request):
    """SGLang is ready to build models for this device."""
    return _device_of(request, "_sglang_process")
