"""transformers' experts, on the same weights. They are handed ids and gates: routing is not timed."""

import contextlib
import copy
import importlib.util
import math
import operator
from typing import Any

import torch
from torch import Tensor

from turnout._arguments import dtype_name
from turnout._weights.experts import Experts
from turnout._weights.weight import Weight
from turnout.bench.machine import Machine, free_bytes
from turnout.bench.peers.comparison import PeerResult
from turnout.bench.timing import Step, copies_needed, round_up, time_steps
from turnout.bench.workload import Call, Layer, timed_error

# batched_mm copies an expert's weights for every slot, so it can win only on the smallest batches.
BATCHED_MM_SLOTS = 64
_MAX_MEMORY_FRACTION = 0.8
# On the CPU, a peer's configuration that is this many times slower than its best would take minutes a call.
_MAX_SLOWDOWN = 10


class TransformersPeer:
    """transformers' own experts module, over the dequantised weights that it loads without extra kernels."""

    name = "transformers"

    @staticmethod
    def obstacle(experts: Experts) -> str | None:
        if importlib.util.find_spec("transformers") is None:
            return "it is not installed"
        if experts.expert_map is not None:
            return "the adapter takes no expert-parallel rank"
        if not (is_gpt_oss(experts) or is_plain_swiglu(experts)):
            return "the adapter takes only plain SwiGLU and gpt-oss's experts"
        return None

    @staticmethod
    def dtypes(device: torch.device, dtype: torch.dtype) -> list[torch.dtype]:
        """On a CPU without 16-bit GEMMs, PyTorch is up to tens of times faster in fp32."""
        return [dtype, torch.float32] if device.type == "cpu" else [dtype]

    @staticmethod
    def weight_bytes(experts: Experts, dtype: torch.dtype) -> int:
        """The bytes of one copy, in `dtype`."""
        parts = (experts.gate_up, experts.down, experts.gate_up_bias, experts.down_bias)
        return dtype.itemsize * sum(math.prod(part.shape) for part in parts if part is not None)

    def __init__(self, experts: Experts, dtype: torch.dtype, copies: int) -> None:
        import transformers

        self.version, self.dtype, self.copies = transformers.__version__, dtype, copies
        first = _experts_module(experts, dtype)
        self._modules = [first, *(copy.deepcopy(first) for _ in range(copies - 1))]
        self._configs = {
            variant: first.config.from_dict(first.config.to_dict(), experts_implementation=variant)
            for variant in ("grouped_mm", "batched_mm", "eager")
        }
        self._on_cpu = experts.device.type == "cpu"

    def variants(self, slots: int) -> list[str]:
        if self._on_cpu:
            return ["grouped_mm", "eager"]
        # The others read sizes on the host, which a graph cannot capture; so does grouped_mm but in bf16.
        return ["grouped_mm"] * (self.dtype == torch.bfloat16) + ["batched_mm"] * (slots <= BATCHED_MM_SLOTS)

    def __call__(self, variant: str, number: int, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        module = self._modules[number % self.copies]
        module.config = self._configs[variant]
        result: Tensor = module(x, ids, gates)
        return result


class TransformersComparison:
    """Its dtypes and implementations, timed one against another. What is left out becomes a note."""

    def __init__(self, layer: Layer, machine: Machine, dtype: torch.dtype, notes: list[str]) -> None:
        self.layer, self.machine, self.dtype, self.notes = layer, machine, dtype, notes
        self.device = layer.experts.device
        self._too_slow_from: dict[str, int] = {}
        self._peers = self._prepare()

    def _prepare(self) -> list[TransformersPeer]:
        """A peer for each dtype that may be the fastest."""
        experts, name, peers = self.layer.experts, TransformersPeer.name, []
        if obstacle := TransformersPeer.obstacle(experts):
            self.notes.append(f"{name} was not timed: {obstacle}.")
            return []
        for dtype in TransformersPeer.dtypes(self.device, self.dtype):
            size = TransformersPeer.weight_bytes(experts, dtype)
            copies = copies_needed(size / experts.count * self.layer.top_k, self.machine.cache_bytes)
            with contextlib.suppress(torch.OutOfMemoryError):
                if copies * size < _MAX_MEMORY_FRACTION * free_bytes(self.device):
                    peers.append(TransformersPeer(experts, dtype, copies))
                    continue
            self.notes.append(
                f"{name} was not timed in {dtype_name(dtype)}: its weights do not fit in memory."
            )
        return peers

    def measure(self, calls: list[Call], method: str) -> list[PeerResult]:
        """The result of its best configuration, or none if none runs."""
        tokens, timings = len(calls[0].x), {}
        for peer in self._peers:
            inputs = [
                (call.x.to(peer.dtype), call.choices[0].long(), call.choices[1].to(peer.dtype))
                for call in calls
            ]
            for variant in peer.variants(calls[0].choices[0].numel()):
                label = f"{variant} in {dtype_name(peer.dtype)}"
                if tokens >= self._too_slow_from.get(label, math.inf):
                    continue
                try:
                    step, steps = _peer_step(peer, variant, inputs), round_up(len(calls), peer.copies)
                    timings[label] = time_steps(step, steps, self.device, method=method)
                except torch.OutOfMemoryError:
                    self.notes.append(f"At {tokens} tokens, {label} of {peer.name} ran out of memory.")
        if not timings:
            return []
        best, timing = min(timings.items(), key=lambda item: item[1].median)
        peer = self._peers[0]
        for label, other in timings.items():
            if self.device.type == "cpu" and (ratio := other.median / timing.median) > _MAX_SLOWDOWN:
                self._too_slow_from[label] = tokens + 1
                self.notes.append(
                    f"At {tokens} tokens, {label} took {ratio:.0f} times as long as {best}, "
                    "so no larger batch tries it."
                )
        size = peer.weight_bytes(self.layer.experts, self.dtype)
        return [
            PeerResult(peer.name, peer.version, best, timing.median * 1e6, timed_error(calls, timing), size)
        ]


def _peer_step(peer: TransformersPeer, variant: str, inputs: list[tuple[Tensor, Tensor, Tensor]]) -> Step:
    return lambda number: peer(variant, number, *inputs[number % len(inputs)])


def is_gpt_oss(experts: Experts) -> bool:
    has_biases = experts.gate_up_bias is not None and experts.down_bias is not None
    return has_biases and (experts.activation, experts.gate_layout) == ("swiglu_oai", "interleaved")


def is_plain_swiglu(experts: Experts) -> bool:
    extras = (experts.gate_up_bias, experts.down_bias, experts.limit)
    is_swiglu = (experts.activation, experts.gate_layout) == ("silu", "separated")
    return is_swiglu and all(each is None for each in extras)


def dequantize_into(parameter: Tensor, weight: Weight) -> None:
    """One expert at a time, since a second copy of them all may not fit."""
    for expert, matrix in enumerate(parameter):
        one = weight._map(operator.itemgetter(slice(expert, expert + 1)))
        matrix.copy_(one.dequantize(dtype=matrix.dtype)[0])


def _experts_module(experts: Experts, dtype: torch.dtype) -> Any:
    import transformers
    from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
    from transformers.models.mixtral import modeling_mixtral as mixtral

    sizes: dict[str, Any] = {
        "num_local_experts": experts.count,
        "hidden_size": experts.hidden,
        "intermediate_size": experts.intermediate,
    }
    module: Any
    with torch.device("meta"):
        if is_gpt_oss(experts):
            module = gpt_oss.GptOssExperts(transformers.GptOssConfig(**sizes))
        else:
            module = mixtral.MixtralExperts(transformers.MixtralConfig(**sizes))
    module = module.requires_grad_(False).to(dtype).to_empty(device=experts.device)
    for parameter, weight in ((module.gate_up_proj, experts.gate_up), (module.down_proj, experts.down)):
        dequantize_into(parameter.mT if module.is_transposed else parameter, weight)
    if module.has_bias:
        module.gate_up_proj_bias.copy_(experts.gate_up_bias)
        module.down_proj_bias.copy_(experts.down_bias)
        module.limit = module.limit if experts.limit is None else experts.limit
        module.alpha = module.alpha if experts.alpha is None else experts.alpha
    return module
