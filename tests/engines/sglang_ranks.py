"""SGLang's own models, built and loaded by its own loader as one rank of several, all in this process."""

import contextlib
import copy
import gc
from unittest import mock

import torch

from engines.calls import as_served

_groups = {}


@contextlib.contextmanager
def _posing_as_hopper():
    """Lets the plugin act on a CPU, and has SGLang read quantisation configs as it does on a GPU."""
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS
    from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config

    stand_ins = {
        "layers.quantization.awq.awq._is_cuda": True,
        "layers.quantization.marlin_utils._check_marlin_supported": lambda *_: (True, None),
        "layers.moe.token_dispatcher.standard.get_device": lambda: "cpu",
        # RoPE is built, but never run here.
        "layers.rotary_embedding.base._is_cpu": True,
        "layers.rotary_embedding.factory.get_rope_cpu": mock.Mock(),
        "models.qwen2_moe.fused_gate_sigmoid_mul_add": (
            lambda x, gate, shared, out: out.addcmul_((x.float() @ gate.float()).sigmoid()[:, None], shared)
        ),
    }
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(f"sglang.srt.{name}", stand_in))
        stack.enter_context(mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)))
        stack.enter_context(mock.patch("turnout.integrations.sglang.eligibility.check_device"))
        stack.enter_context(mock.patch.dict(QUANTIZATION_METHODS, mxfp4=Mxfp4Config))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def one_process(folder):
    from sglang.srt.distributed import parallel_state
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    with (
        contextlib.nullcontext() if torch.cuda.is_available() else _posing_as_hopper(),
        # Sparse attention, which never runs here, needs DeepGEMM to be built.
        mock.patch("sglang.srt.models.deepseek_v2.dsa_indexer_cls", return_value=torch.nn.Identity),
    ):
        publish(ServerArgs(model_path="dummy"), role="scheduler", ranks=SpawnRanks(0, gpu_id=0))
        parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        parallel_state.initialize_model_parallel()
        _groups["own"] = get_parallel().tp_group
        gc.freeze()
        yield


def _claiming(rank, size):
    """A group that claims to have `size` ranks, and whose all-reduce leaves this one's part as it is."""
    group = copy.copy(_groups["own"])
    group.world_size, group.rank_in_group, group.all_reduce = size, rank, lambda part: part
    return group


def each_rank(folder, device, size=1, **options):
    """Yields each rank's model in turn."""
    from sglang.srt import runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.model_loader import get_model
    from sglang.srt.server_args import ServerArgs

    options = {"attention_backend": "triton", "skip_tokenizer_init": True, "context_length": 256} | options
    arguments = ServerArgs(model_path=str(folder), device=device, tp_size=size, **options)
    for rank in range(size):
        runtime_context.reset_context()
        runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank, gpu_id=0))
        ranks = runtime_context.get_parallel()
        groups = {
            f"{kind}_group": _claiming(getattr(ranks, f"{kind}_rank"), getattr(ranks, f"{kind}_size"))
            for kind in ("tp", "pp", "attn_tp", "attn_cp", "moe_ep", "moe_dp", "moe_tp")
        }
        ranks.override_permanently(world_group=_groups["own"], **groups)
        initialize_moe_config()
        with torch.no_grad():
            yield get_model(
                model_config=runtime_context.process_model_config(),
                load_config=LoadConfig(load_format=arguments.load_format),
                device_config=DeviceConfig(device),
            )


def forward(block, x):
    """On a GPU, both eagerly and from a captured graph."""
    from sglang.srt.layers.moe.topk import TopKOutputFormat

    if not x.is_cuda:
        # On a GPU the experts apply this factor, and the router may pass its logits on.
        block.routed_scaling_factor = 1.0
        if block.topk.topk_config.output_format is TopKOutputFormat.BYPASSED:
            block.topk.forward = block.topk.forward_cuda
    return as_served(lambda: block(x.clone()), x.device.type)
