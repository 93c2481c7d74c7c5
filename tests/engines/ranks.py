"""vLLM's own models, built and loaded by its own loader as one rank of several, all in this process."""

import contextlib
import importlib
import json
import tempfile
from unittest import mock

import torch

from engines.calls import as_served
from models.support import edited

# Tests hold 16-bit inputs to a tighter bound than FP8 ones.
NATIVE_INPUTS = {"turnout": {"input_precision": "native"}}
ARCHITECTURES = {
    "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v2",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite",
    "GlmMoeDsaForCausalLM": "deepseek_v32",
    "GptOssForCausalLM": "gpt_oss",
    "GraniteMoeForCausalLM": "granitemoe",
    "MixtralForCausalLM": "mixtral",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}


def as_released(folder, copy):
    """vLLM reads keys that DeepSeek's and GLM's own configs have, and transformers' leave out."""
    keys = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "indexer_rope_interleave": True}
    return edited(folder, copy, keys)


def engine_options(folder, device, **options):
    """Also names the model's class to vLLM, which would otherwise start a process to inspect it."""
    from vllm import ModelRegistry

    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    # GLM-5's class depends on the platform.
    package = "vllm.models" if name == "GlmMoeDsaForCausalLM" else "vllm.model_executor.models"
    module = importlib.import_module(f"{package}.{ARCHITECTURES[name]}")
    ModelRegistry.register_model(name, getattr(module, name))
    defaults = {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "max_model_len": 256,
        "enforce_eager": True,
    }
    if device == "cpu":
        defaults["compilation_config"] = {"custom_ops": ["none"]}
    return defaults | options


@contextlib.contextmanager
def one_process(config):
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        try:
            yield
        finally:
            # vLLM's loader leaves the model's dtype as the default if it fails.
            torch.set_default_dtype(torch.float32)
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def claiming(group, rank, size, **collectives):
    """The group claims to have `size` ranks, and its all-reduce leaves this one's part as it is."""
    claims = {"world_size": size, "rank_in_group": rank, "all_reduce": lambda part: part}
    return mock.patch.multiple(group, **claims, **collectives)


@contextlib.contextmanager
def as_tensor_parallel_rank(config, rank, size):
    from vllm import distributed

    config.parallel_config.tensor_parallel_size = size
    with claiming(distributed.get_tp_group(), rank, size), claiming(distributed.get_ep_group(), rank, size):
        yield


def each_rank(folder, device, size=1, as_rank=as_tensor_parallel_rank, **options):
    """Yields (model, config) for each rank in turn."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    options = {"attention_backend": "CUSTOM", "additional_config": NATIVE_INPUTS} | options
    config = EngineArgs(**engine_options(folder, device, **options)).create_engine_config()
    # The routers of a GPU, which Turnout fuses, in place of the CPU's one.
    routers = "vllm.model_executor.layers.fused_moe.router.router_factory.current_platform"
    with one_process(config), torch.no_grad(), mock.patch(routers, mock.Mock(is_cpu=lambda: False)):
        for rank in range(size):
            config.compilation_config.static_forward_context.clear()
            config.compilation_config.static_all_moe_layers.clear()
            with as_rank(config, rank, size):
                yield get_model(vllm_config=config), config


def in_forward(module, config, *arguments, batches=None):
    """Any other data-parallel ranks have as many tokens as this one."""
    from vllm.forward_context import set_forward_context

    slots = {name: batch.slot_mapping for name, batch in (batches or {}).items()}
    peers = {}
    if (size := config.parallel_config.data_parallel_size) > 1:
        tokens = len(arguments[0])
        peers = {"num_tokens": tokens, "num_tokens_across_dp": torch.full((size,), tokens)}
    with set_forward_context(batches, config, slot_mapping=slots, **peers):
        return module(*arguments)


def forward(module, config, *arguments, batches=None):
    """On a GPU, both eagerly and from a captured graph."""
    return as_served(
        lambda: in_forward(module, config, *arguments, batches=batches), arguments[0].device.type
    )
