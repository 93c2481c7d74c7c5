"""Runs a model's layers as one chain of Turnout's kernels. Importing this installs that.

vLLM's model, its weights and its compiled forward stay as they are. Each decoder layer has another forward
while vLLM captures a whole CUDA graph for few tokens or runs them with no compiler, and while it runs a batch
that is too large for any graph. In vLLM's batch-invariant mode it has that for every batch, or for none.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode, get_current_vllm_config
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from turnout.integrations._moe.schemes import UnsupportedError
from turnout.integrations.vllm import policy, release
from turnout.integrations.vllm.policy import logger
from turnout.integrations.vllm.step.attention import join_latent_projections
from turnout.integrations.vllm.step.head import take_head
from turnout.integrations.vllm.step.layer import FAMILIES, FusedLayer
from turnout.integrations.vllm.step.products import Norm, expect

# As many as vLLM's graphs take by default. The host's time for each call matters to a smaller batch.
_MANY_TOKENS = 512


def _check_deployment(config: Any) -> None:
    parallel, offload = config.parallel_config, config.offload_config
    expect(release.is_tested(), f"it was not tested on vLLM {release.installed()}")
    if reason := policy.device_obstacle() or policy.device_objection():
        raise UnsupportedError(reason.rstrip("."))
    expect(config.lora_config is None, "LoRA is enabled")
    expect(config.kv_transfer_config is None, "a KV connector watches each layer")
    expect(not (parallel.use_ubatching or parallel.use_sequence_parallel_moe), "its batches are divided")
    expect(
        not (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size), "its weights are offloaded"
    )
    expect(
        config.compilation_config.mode != CompilationMode.STOCK_TORCH_COMPILE,
        "the whole model is compiled as one",
    )


def _runs_uncompiled(model: Any) -> bool:
    """Else the lookup would start PyTorch's compiler, which cannot run while a graph is captured."""
    embeddings = (each for each in model.children() if isinstance(each, VocabParallelEmbedding))
    return all(each.tp_size == 1 or each.use_fused_embedding for each in embeddings)


def _decline(reason: UnsupportedError) -> None:
    logger.warning_once("The rest of a decode step stays on vLLM's kernels, not Turnout's: %s.", str(reason))


class FusedStep:
    """Hooks on the module around `model`, whose own call vLLM has replaced."""

    def __init__(self, model: Any, owner: nn.Module) -> None:
        self._model = model
        self._last_norm: Norm | None = None
        self._max_tokens = 0
        self._takes_many = False
        self._takes_all = envs.VLLM_BATCH_INVARIANT
        self._compilation = get_current_vllm_config().compilation_config
        self._replaced: list[nn.Module] = []
        self._skipped_before = False
        owner.register_forward_pre_hook(self._enter, with_kwargs=True)
        owner.register_forward_hook(self._leave, always_call=True)

    @functools.cached_property
    def _layers(self) -> list[FusedLayer]:
        """Once the weights have loaded. It reads no data, since a graph may be capturing."""
        model = self._model
        modules = model.layers[model.start_layer : model.end_layer]
        try:
            expect(
                getattr(model.config, "llama_4_scaling", None) is None, "it scales its queries by position"
            )
            expect(
                model.do_not_compile or not self._takes_all,
                "in batch-invariant mode it must take every batch, and vLLM's compiler has some",
            )
            expect(model.do_not_compile or _runs_uncompiled(model), "its embedding needs the compiler")
            self._last_norm = Norm(model.norm) if hasattr(model.norm, "weight") else None
            # The stream goes on to the pipeline's next rank, or to a draft model.
            is_watched = self._last_norm is None or bool(getattr(model, "aux_hidden_state_layers", ()))
            layers = [FusedLayer(each, FAMILIES[type(model).__name__], is_watched) for each in modules]
        except UnsupportedError as reason:
            _decline(reason)
            return []
        self._max_tokens = min((each.max_tokens for each in layers), default=0)
        if self._takes_all:
            logger.info_once("Turnout runs the whole step of every batch.")
            return layers
        self._takes_many = bool(layers) and all(each.takes_many_tokens for each in layers)
        logger.info_once("Turnout runs the whole decode step of up to %d tokens.", self._max_tokens)
        if self._takes_many:
            logger.info_once("Turnout runs the whole step of batches that are too large for a graph.")
        return layers

    def _largest_compiled_graph(self) -> int:
        """A size that has one runs without it first, to warm the compiled forward up."""
        config = self._compilation
        sizes = config.max_cudagraph_capture_size or 0, *(config.prefill_cudagraph_capture_token_sizes or ())
        return 0 if self._model.do_not_compile else int(max(sizes))

    def _layers_for(self, context: Any, tokens: int) -> list[FusedLayer]:
        """Empty if this batch is left to vLLM."""
        mode = context.cudagraph_runtime_mode
        has_no_graph = mode == CUDAGraphMode.NONE
        is_many = has_no_graph and tokens > max(_MANY_TOKENS, self._largest_compiled_graph())
        if not (is_many or mode == CUDAGraphMode.FULL or (has_no_graph and self._model.do_not_compile)):
            return []
        layers = self._layers
        fits = self._takes_many if is_many else 0 < tokens <= self._max_tokens
        return layers if fits and all(each.can_take(context, tokens) for each in layers) else []

    def _every_batchs_layers(self, context: Any, tokens: int) -> list[FusedLayer]:
        if not all(each.can_take(context, tokens) for each in self._layers):
            raise RuntimeError(
                "Turnout's step cannot take this batch, and vLLM's would give other bits. "
                """Pass --additional-config '{"turnout": {"fused_step": false}}'."""
            )
        return self._layers

    def _enter(self, owner: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not is_forward_context_available():
            return
        context = get_forward_context()
        if context.attn_metadata is None:
            return
        tokens = (keywords["positions"] if "positions" in keywords else arguments[1]).shape[-1]
        layers = (
            self._every_batchs_layers(context, tokens)
            if self._takes_all
            else self._layers_for(context, tokens)
        )
        if not layers:
            return
        # Not with a large batch, which may be the step's first long after vLLM's warm-up.
        if self._last_norm is not None and tokens <= self._max_tokens:
            take_head(owner, self._last_norm.weight.dtype)
        self._skipped_before, context.skip_compiled = context.skip_compiled, True
        parts: list[FusedLayer | Norm] = [*layers, *filter(None, [self._last_norm])]
        for each in parts:
            each.module.forward = each.forward
            self._replaced.append(each.module)

    def _leave(self, *_: Any) -> None:
        if self._replaced:
            get_forward_context().skip_compiled = self._skipped_before
        while self._replaced:
            del self._replaced.pop().forward


def _on_new_submodule(owner: nn.Module, _name: str, module: nn.Module | None) -> None:
    kind = type(module)
    if (
        kind.__name__ not in FAMILIES
        or not kind.__module__.startswith("vllm.")
        or "turnout_step" in vars(module)
        or not hasattr(module, "start_layer")  # EAGLE's draft for DeepSeek has a class of the same name.
    ):
        return
    if not policy.settings().get("fused_step", True):
        return
    try:
        _check_deployment(get_current_vllm_config())
    except UnsupportedError as reason:
        _decline(reason)
        return
    join_latent_projections(module)
    vars(module)["turnout_step"] = FusedStep(module, owner)


register_module_module_registration_hook(_on_new_submodule)
