import gc
import os
import sys
import tomllib
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from models.conftest import quantized, saved  # noqa: F401

TESTS = Path(__file__).parents[1]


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


def _declare_turnout(site, group):
    if not entry_points(group=group, name="turnout"):  # The package is on the path, but not installed.
        project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
        _declare(site, group, "turnout", project["entry-points"][group]["turnout"])


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """vLLM with the plugin selected, here and in child processes. Import from vLLM only after this."""
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM, which `make test-vllm` installs")
    site = tmp_path_factory.mktemp("site")
    if not torch.cuda.is_available():
        _declare(site, "vllm.platform_plugins", "cpu_host", "engines.cpu_host:select")
    _declare_turnout(site, "vllm.general_plugins")
    settings = {
        "VLLM_PLUGINS": "turnout,cpu_host",
        "PYTHONPATH": os.pathsep.join([str(site), str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm")),
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        # Nothing leaves this machine.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if not torch.cuda.is_available():
        # vLLM's sampler compiles its helpers, which takes a minute on a CPU.
        settings["TORCHDYNAMO_DISABLE"] = "1"
        # Its CPU platform otherwise starts the worker in a third process.
        settings["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        for name, value in settings.items():
            patch.setenv(name, value)
        import vllm.plugins

        vllm.plugins.load_general_plugins()
        # vLLM collects garbage twice for each model that it loads, which is most of a small test's time.
        gc.freeze()
        yield vllm


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    """The device of vLLM's platform, of which a process has one."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("vLLM takes the GPU where there is one")
    request.getfixturevalue("vllm")
    return request.param


@pytest.fixture(scope="session")
def sglang(tmp_path_factory):
    """The plugin is selected, here and in child processes. Import from SGLang only after this."""
    if find_spec("sglang") is None:
        pytest.skip("needs SGLang")
    site = tmp_path_factory.mktemp("site")
    _declare_turnout(site, "sglang.srt.plugins")
    settings = {
        "SGLANG_PLUGINS": "turnout",
        "PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])]),
        # Nothing leaves this machine.
        "SGLANG_HOST_IP": "127.0.0.1",
        # A server of gpt-oss would download its vocabulary, which the tests do not need.
        "TIKTOKEN_ENCODINGS_BASE": str(site),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        for name, value in settings.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def _sglang_process(sglang, tmp_path_factory):
    from engines.sglang_ranks import one_process

    with one_process(tmp_path_factory.mktemp("ranks")):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def sglang_device(request):
    """SGLang is ready to build models for this device, of which a process has one."""
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("SGLang takes the GPU where there is one")
    request.getfixturevalue("_sglang_process")
    return request.param
