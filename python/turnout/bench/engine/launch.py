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
from turnout.bench.engine.results import Comparison, Run

MODEL, JOB, RESULT = "model", "job.json", "result.json"
_WORKER = ("-m", "turnout.bench.engine.worker")
_CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DG_JIT_CACHE_DIR")
_SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # FlashInfer's sampler compiles on first use, which needs a CUDA toolkit.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "PYTHONUNBUFFERED": "1",
    # No statistics leave this machine, and nothing listens beyond it.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def check_installed() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ValueError(
            "vLLM is not installed; expected it in this environment: pip install 'turnout[vllm]'"
        )
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="turnout"):
        raise ValueError(
            "vLLM cannot find Turnout's plugin; expected Turnout to be installed, not only on PYTHONPATH."
        )


def split(option: str, text: str) -> tuple[dict[str, str], list[str]]:
    """As a shell would: the variables that lead `text`, and the engine's arguments after them."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{option} is {text!r}; expected words as a shell takes them. {error}.") from None
    settings = list(itertools.takewhile(re.compile(r"[A-Za-z_]\w*=").match, words))
    arguments = words[len(settings) :]
    if arguments and not arguments[0].startswith("-"):
        raise ValueError(f"{option} is {text!r}; expected vLLM's options, such as '--moe-backend triton'.")
    return dict(each.split("=", 1) for each in settings), arguments


def _command_of(comparison: Comparison, run: Run, folder: Path) -> tuple[dict[str, str], list[str]]:
    """The process's environment and the engine's arguments. Of two settings, the later wins."""
    environment = {**os.environ, **_SETTINGS, **{name: str(folder / name.lower()) for name in _CACHES}}
    arguments = [
        f"--model={folder / MODEL}",
        f"--max-model-len={context_of(comparison.workload)}",
        f"--max-num-seqs={max(comparison.workload.batches, default=1)}",
        "--max-num-batched-tokens=8192",
        "--gpu-memory-utilization=0.95",
        "--no-enable-prefix-caching",
        "--skip-tokenizer-init",
        "--disable-log-stats",
    ]
    for text in (comparison.arguments, run.arguments):
        variables, words = split("An argument", text)
        environment |= variables
        arguments += words
    plugins = [name for name in environment.get("VLLM_PLUGINS", "").split(",") if name not in ("", "turnout")]
    environment["VLLM_PLUGINS"] = ",".join(plugins + ["turnout"] * run.turnout)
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
                    [sys.executable, *_WORKER, name],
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
