"""One configuration's process for SGLang, as `launch` starts it. Its one argument is the job's folder."""

import collections
import functools
import json
import sys
from pathlib import Path
from typing import Any

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.managers.scheduler import run_scheduler_process
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.server_args import prepare_server_args
from sglang.version import __version__

from turnout.bench.engine import job, weights, witness
from turnout.bench.engine.method import Answer
from turnout.bench.engine.models import Config

_LOAD = "sglang.srt.model_loader.loader.DefaultModelLoader.load_weights"
_STATE = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"


def _run_scheduler(*args: Any, **kwargs: Any) -> None:
    """SGLang's scheduler, which holds the model: it loads random weights, and its state tells what ran."""
    counter, layers, devices = witness.CallCounter(), collections.defaultdict(list), []

    def load(loader: Any, *, model: Any, model_config: Any, device_config: Any) -> Any:
        config = json.loads(Path(model_config.model_path, "config.json").read_bytes())
        devices.append(next(model.parameters()).device)
        with set_default_torch_dtype(model_config.dtype):
            loader.load_weights_and_postprocess(model, weights.draw(config, devices[0]), devices[0])
        for name, layer in model.named_modules():
            if isinstance(layer, FusedMoE):
                method = type(layer.quant_method)
                back_end = method.__name__ if layer.runner_backend is None else layer.runner_backend.value
                layers["moe", back_end, method.__module__.startswith("turnout.")].append(name)
        return model.eval()

    def tell(answer: Any, *_: Any) -> None:
        answer.internal_state["turnout"] = witness.report(devices[0], layers, counter)

    HookRegistry.register(_LOAD, load, HookType.REPLACE)
    HookRegistry.register(_STATE, tell, HookType.AFTER)
    run_scheduler_process(*args, **kwargs)


class _Engine(Engine):
    run_scheduler_process_func = staticmethod(_run_scheduler)


def _start(config: Config, arguments: list[str]) -> job.Started:
    load_plugins()
    engine = _Engine(server_args=prepare_server_args(arguments))
    return functools.partial(_generate, engine), lambda: engine.get_server_info()["internal_states"][0][
        "turnout"
    ]


def _generate(engine: Engine, prompts: list[list[int]], new: int, greedy: bool) -> list[Answer]:
    sampling = {"max_new_tokens": new, "ignore_eos": True, "temperature": 0 if greedy else 1}
    return [
        (each["output_ids"], [row[0] for row in each["meta_info"]["output_token_logprobs"]] if greedy else [])
        for each in engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=greedy)
    ]


if __name__ == "__main__":
    job.carry_out(Path(sys.argv[1]), {"sglang": __version__}, _start)
