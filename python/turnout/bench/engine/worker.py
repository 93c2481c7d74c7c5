"""One configuration's process for vLLM, as `launch` starts it. Its one argument is the job's folder."""

import functools
import sys
from pathlib import Path
from typing import Any

import vllm
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

from turnout.bench.engine import extension, job
from turnout.bench.engine.method import Answer
from turnout.bench.engine.models import Config


def _start(config: Config, arguments: list[str]) -> job.Started:
    load_general_plugins()
    parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm"))
    parser.set_defaults(
        load_format=extension.LOAD_FORMAT, worker_extension_cls=f"{extension.__name__}.Extension"
    )
    parsed = parser.parse_args(arguments)
    # vLLM inspects a class that it has not imported in a further process, which imports everything again.
    registry, architecture = vllm.ModelRegistry, config["architectures"][0]
    registry.register_model(architecture, registry.models[architecture].load_model_cls())
    llm = vllm.LLM.from_engine_args(vllm.EngineArgs.from_cli_args(parsed))
    return functools.partial(_generate, llm), lambda: llm.collective_rpc("turnout_report")[0]


def _generate(llm: Any, prompts: list[list[int]], new: int, greedy: bool) -> list[Answer]:
    options = {"temperature": 0, "logprobs": 0} if greedy else {}
    sampling = vllm.SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False, **options)
    answers = []
    for request in llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False):
        tokens, rows = list(request.outputs[0].token_ids), request.outputs[0].logprobs
        logprobs = [row[token].logprob for token, row in zip(tokens, rows, strict=True)] if greedy else []
        answers.append((tokens, logprobs))
    return answers


def main(folder: Path) -> None:
    job.carry_out(folder, {"vllm": vllm.__version__}, _start)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
