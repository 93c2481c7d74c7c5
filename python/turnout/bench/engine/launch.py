"""Starts one configuration in a process of its own, and collects what it leaves."""

import dataclasses
import importlib.metadata
import importlib.util
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from turnout.bench.engine.method import context_of
from turnout.bench.engine.models import Config
from turnout.bench.engine.results import ENGINES, Comparison, Run, Workload

MODEL, JOB, RESULT = "model", "job.json", "result.json"
_WORKER = ("-m", "turnout.bench.engine.worker")
_CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DG_JIT_CACHE_DIR")
_SETTINGS = {
    "PYTHONUNBUFFERED": "1",
    # With each engine's own settings, no statistics leave this machine, and nothing listens beyond it.
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_SGLANG_WORKER = ("-m", "turnout.bench.engine.sglang_worker")
_PLUGIN_GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
# SGLang refuses a prompt that comes within a few tokens of its context.
_SPARE_CONTEXT = {"vllm": 0, "sglang": 256}


def check_installed(engine: str) -> None:
    name = ENGINES[engine]
    if importlib.util.find_spec(engine) is None:
        raise ValueError(f"{name} is not installed; expected it in this environment: pip install {engine}")
    if not importlib.metadata.entry_points(group=_PLUGIN_GROUPS[engine], name="turnout"):
        raise ValueError(
            f"{name} cannot find Turnout's plugin; expected Turnout to be installed, not only on PYTHONPATH."
        )


def context_in(engine: str, workload: Workload) -> int:
    return context_of(workload) + _SPARE_CONTEXT[engine]


def split(option: str, text: str) -> tuple[dict[str, str], list[str]]:
    """As a shell would: the variables that lead `text`, and the engine's arguments after them."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{option} is {text!r}; expected words as a shell takes them. {error}.") from None
    settings = list(itertools.takewhile(re.compile(r"[A-Za-z_]\w*=").match, words))
    arguments = words[len(settings) :]
    if arguments and not arguments[0].startswith("-"):
        raise ValueError(f"{option} is {text!r}; expected the engine's options, such as '--dtype float16'.")
    return dict(each.split("=", 1) for each in settings), arguments


def _vllm_defaults(workload: Workload, folder: Path) -> tuple[dict[str, str], list[str]]:
    settings = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # FlashInfer's sampler compiles on first use, which needs a CUDA toolkit.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    return settings, [
        f"--model={folder / MODEL}",
        f"--max-model-len={context_in('vllm', workload)}",
        f"--max-num-seqs={max(workload.batches, default=1)}",
        "--max-num-batched-tokens=8192",
        "--gpu-memory-utilization=0.95",
        "--no-enable-prefix-caching",
        "--skip-tokenizer-init",
        "--disable-log-stats",
    ]


def _sglang_defaults(workload: Workload, folder: Path) -> tuple[dict[str, str], list[str]]:
    settings = {
        "SGLANG_CACHE_DIR": str(folder / "sglang"),
        "SGLANG_JIT_CACHE_DIR": str(folder / "sglang_jit"),
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "ranks").as_uri(),
    }
    batch = max(workload.batches, default=1)
    return settings, [
        f"--model-path={folder / MODEL}",
        f"--context-length={context_in('sglang', workload)}",
        f"--max-running-requests={batch}",
        f"--cuda-graph-max-bs-decode={batch}",
        "--chunked-prefill-size=8192",
        "--mem-fraction-static=0.92",
        "--disable-radix-cache",
        "--skip-tokenizer-init",
    ]


def _command_of(comparison: Comparison, run: Run, folder: Path) -> tuple[dict[str, str], list[str]]:
    """The process's environment and the engine's arguments. Of two settings, the later wins."""
    defaults = _vllm_defaults if comparison.engine == "vllm" else _sglang_defaults
    settings, arguments = defaults(comparison.workload, folder)
    environment = {
        **os.environ,
        **_SETTINGS,
        **settings,
        **{name: str(folder / name.lower()) for name in _CACHES},
    }
    for text in (comparison.arguments, run.arguments):
        variables, words = split("An argument", text)
        environment |= variables
        arguments += words
    switch = f"{comparison.engine.upper()}_PLUGINS"
    plugins = [name for name in environment.get(switch, "").split(",") if name.strip() not in ("", "turnout")]
    environment[switch] = ",".join(plugins + ["turnout"] * run.turnout)
    return environment, arguments


def measure(comparison: Comparison, config: Config, run: Run, log: Path, timeout: float) -> None:
    """Adds the run to `comparison`, with whatever it finished if it fails or is interrupted."""
    with tempfile.TemporaryDirectory(prefix="turnout-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        environment, arguments = _command_of(comparison, run, folder)
        (folder / MODEL).mkdir()
        (folder / MODEL / "config.json").write_text(json.dumps(config))
        job = {"run": run, "workload": comparison.workload, "arguments": arguments}
        (folder / JOB).write_text(json.dumps(job, default=dataclasses.asdict))
        unfinished, ending = run.error, "It was interrupted."
        try:
            with log.open("wb") as output:
                status = subprocess.run(
                    [sys.executable, *(_WORKER if comparison.engine == "vllm" else _SGLANG_WORKER), name],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=timeout,
                ).returncode
            ending = f"Its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}."
        except subprocess.TimeoutExpired:
            ending = f"It was stopped after --timeout, {timeout:g} s."
        finally:
            if (folder / RESULT).exists():
                run = Run.of(json.loads((folder / RESULT).read_bytes()))
            if run.error == unfinished:
                run.error = ending
            comparison.runs = [*(each for each in comparison.runs if each.name != run.name), run]
