"""One configuration's process: `python -m turnout.bench.engine.worker FOLDER`, as `launch` starts it."""

import dataclasses
import functools
import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from turnout import _native
from turnout.bench.engine import extension, launch
from turnout.bench.engine.method import Answer, Method
from turnout.bench.engine.results import Figure, Layers, Run, Workload
from turnout.bench.files import write_whole


def _start(architecture: str, arguments: list[str]) -> Any:
    load_general_plugins()
    parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm"))
    parser.set_defaults(
        load_format=extension.LOAD_FORMAT, worker_extension_cls=f"{extension.__name__}.Extension"
    )
    parsed = parser.parse_args(arguments)
    # vLLM inspects a class that it has not imported in a further process, which imports everything again.
    registry = vllm.ModelRegistry
    registry.register_model(architecture, registry.models[architecture].load_model_cls())
    return vllm.LLM.from_engine_args(vllm.EngineArgs.from_cli_args(parsed))


def _generate(llm: Any, prompts: list[list[int]], new: int, greedy: bool) -> list[Answer]:
    options = {"temperature": 0, "logprobs": 0} if greedy else {}
    sampling = vllm.SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False, **options)
    answers = []
    for request in llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False):
        tokens, rows = list(request.outputs[0].token_ids), request.outputs[0].logprobs
        logprobs = [row[token].logprob for token, row in zip(tokens, rows, strict=True)] if greedy else []
        answers.append((tokens, logprobs))
    return answers


def _measure(folder: Path, job: dict[str, Any], run: Run) -> None:
    config = json.loads((folder / launch.MODEL / "config.json").read_bytes())
    start = time.perf_counter()
    llm = _start(config["architectures"][0], job["arguments"])
    start_up = Figure("Start-up", "s", time.perf_counter() - start)

    method = Method(functools.partial(_generate, llm), config["vocab_size"], Workload(**job["workload"]), run)
    method.check()
    report = llm.collective_rpc("turnout_report")[0]
    run.device, run.card, run.calls = report["device"], report["card"], report["calls"]
    run.layers = [Layers(*each) for each in report["layers"]]
    run.check_dispatch()
    run.figures.append(start_up)
    _save(folder, run)
    for figure in method.figures():
        run.figures.insert(-1, figure)
        _save(folder, run)


def _save(folder: Path, run: Run) -> None:
    write_whole(folder / launch.RESULT, json.dumps(dataclasses.asdict(run)).encode())


def main(folder: Path) -> None:
    job = json.loads((folder / launch.JOB).read_bytes())
    run = Run.of(job["run"])
    run.versions = {"vllm": vllm.__version__, "torch": torch.__version__, "turnout": _native.__version__}
    try:
        _measure(folder, job, run)
        run.error = None
    except Exception as error:
        traceback.print_exc()
        run.error = f"{type(error).__name__}: {error}".splitlines()[0]
    _save(folder, run)
    sys.stdout.flush()
    sys.stderr.flush()
    # The engine's teardown is slow, and can hang after an error.
    os._exit(run.error is not None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
