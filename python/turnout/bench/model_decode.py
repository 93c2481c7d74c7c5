"""The time of a whole model's decode step, from token ids to logits, beside its floor and transformers'."""

import contextlib
import dataclasses
import gc
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from turnout._layers.paged_batch import Batch, PagedLayer
from turnout._ops.moe import moe_from_logits
from turnout._ops.operators import intercepted, parameters_of
from turnout._ops.route import route
from turnout.bench import machine, random_model, timing
from turnout.bench.peers.transformers import BATCHED_MM_SLOTS
from turnout.integrations.transformers.caches import CACHE
from turnout.integrations.transformers.decoder import FusedModel

CONTEXT = 1024
_PAGE_SIZE = 256
# In one graph, each with tokens of its own.
_STEPS = 2
_REPLAYS = 7
# Rounding to bf16 through 24 random layers of width 576 gave 0.06 and 0.975. Unrelated logits differ by 1.4.
_MAX_DIFFERENCE = 0.2
_MIN_AGREEMENT = 0.85
_SPARE_BYTES = 4 << 30


@dataclasses.dataclass(frozen=True)
class StockResult:
    version: str
    variant: str
    microseconds: float
    difference: float
    """The worst token's relative error against transformers' logits, with the same experts chosen."""
    agreement: float
    """The fraction of those experts that transformers would have chosen itself."""

    @property
    def matches(self) -> bool:
        return self.difference < _MAX_DIFFERENCE and self.agreement > _MIN_AGREEMENT


@dataclasses.dataclass(frozen=True)
class DecodeResult:
    batch: int
    microseconds: float
    tokens_per_second: float
    floor_microseconds: float
    bytes_read: float
    """The experts touched, every other weight but the embedding, and the visible keys and values."""
    experts_touched: float
    """In the average layer."""
    accurate: bool
    """The timed logits are finite, those of an untimed pass, and near transformers' if that ran."""
    stock: StockResult | None


@dataclasses.dataclass(frozen=True)
class ModelReport:
    name: str
    weights: str
    context: int
    checkpoint_bytes: int
    peak_load_bytes: int | None
    """The most that PyTorch had reserved on a GPU while loading, beyond what it had before."""
    notes: list[str]
    results: list[DecodeResult]


@torch.no_grad()
def measure(
    name: str, batches: Sequence[int], facts: machine.Machine, device: torch.device, peers: bool
) -> ModelReport:
    config = transformers.GptOssConfig(**random_model.MODELS[name])
    stored = random_model.checkpoint_bytes(config)
    cache = (
        4 * config.num_hidden_layers * max(batches) * CONTEXT * config.num_key_value_heads * config.head_dim
    )
    if stored + cache > (free := _free_bytes(device)):
        raise ValueError(
            f"{name} at a batch of {max(batches)} needs {(stored + cache) / 1e9:.0f} GB; "
            f"expected at most the {free / 1e9:.0f} GB free on {device}."
        )
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device) if on_gpu else 0
    model = random_model.random_model(config, device)
    peak = torch.cuda.max_memory_reserved(device) - before if on_gpu else None

    stock, notes = None, []
    needed = random_model.stock_bytes(config)
    if peers and needed + 2 * cache + _SPARE_BYTES > _free_bytes(device):
        notes.append(f"transformers is left out: in bf16 it needs {needed / 1e9:.0f} GB more.")
    elif peers:
        stock = random_model.stock_copy(model, config)
    results = [_Decode(model, batch).measure(facts, stock) for batch in batches]
    return ModelReport(name, "random, MXFP4 experts", CONTEXT, stored, peak, notes, results)


def _free_bytes(device: torch.device) -> float:
    gc.collect()
    if device.type == "cpu":
        return machine.free_bytes(device)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


class _Decode:
    """Each request has `CONTEXT` keys, the new one last. The others, and their values, are random."""

    def __init__(self, model: Any, batch: int) -> None:
        config, device = model.config, model.device
        generator = torch.Generator(device).manual_seed(batch)
        self._model, self._batch, self._device = model, batch, device
        self._fused = FusedModel(model, CONTEXT)
        self._tokens = torch.randint(config.vocab_size, (_STEPS, batch), device=device, generator=generator)
        self._positions = torch.full_like(self._tokens[0], CONTEXT - 1)
        pages = batch * math.ceil(CONTEXT / _PAGE_SIZE)
        table = torch.randperm(pages, dtype=torch.int32, device=device, generator=generator).view(batch, -1)
        starts = torch.arange(batch + 1, dtype=torch.int32, device=device)
        self._requests = Batch(table, starts, torch.full_like(starts[1:], CONTEXT))
        shape = 2, config.num_hidden_layers, pages * _PAGE_SIZE, config.num_key_value_heads, config.head_dim
        self._pools = torch.randn(shape, dtype=model.dtype, device=device, generator=generator)
        self._windows = [layer.self_attn.sliding_window for layer in model.model.layers]
        self._visible = [min(window or CONTEXT, CONTEXT) for window in self._windows]

    def step(self, number: int) -> Tensor:
        """As the step loop calls the model."""
        _, slots = self._requests.places(self._batch, _PAGE_SIZE)
        paged = [
            PagedLayer((keys, values), self._requests, slots, window)
            for keys, values, window in zip(
                *self._pools.unflatten(2, (-1, _PAGE_SIZE)), self._windows, strict=True
            )
        ]
        return self._fused.logits(self._tokens[number % _STEPS], self._positions, paged)

    def measure(self, facts: machine.Machine, stock: Any) -> DecodeResult:
        timed = timing.time_steps(self.step, _STEPS, self._device, _REPLAYS)
        untimed, choices = zip(*map(self._routed_step, timed.steps[:_STEPS]), strict=True)
        touched = statistics.mean(len(ids.unique()) for layers in choices for ids in layers)
        theirs = None if stock is None else self._time_stock(stock, timed, choices[0])
        experts = self._model.model.layers[0].mlp.layer.experts
        others = (each for name, each in self._model.named_parameters() if "embed" not in name)
        read = (
            touched * len(self._visible) * experts.nbytes / experts.count
            + sum(parameter.nbytes for parameter in others)
            + self._batch * sum(self._visible) * self._pools[:, 0, 0].nbytes
        )
        repeats = timed.all_finite and _difference(timed.first_output, untimed[0]) < 1e-2
        return DecodeResult(
            batch=self._batch,
            microseconds=timed.median * 1e6,
            tokens_per_second=self._batch / timed.median,
            floor_microseconds=read / facts.bytes_per_second * 1e6,
            bytes_read=read,
            experts_touched=touched,
            accurate=repeats and (theirs is None or theirs.matches),
            stock=theirs,
        )

    def _routed_step(self, number: int) -> tuple[Tensor, list[Tensor]]:
        """The step's logits, and each layer's expert ids."""
        choices = []

        def record(operation: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
            given = dict(zip(parameters_of(operation), arguments, strict=True))
            with intercepted(None):
                if operation is moe_from_logits:
                    choices.append(route(given["logits"], given["top_k"])[0].long())
                return operation(**given)

        with intercepted(record):
            return self.step(number), choices

    def _time_stock(self, stock: Any, ours: timing.Timing, choices: list[Tensor]) -> StockResult:
        """With the fastest of its experts' implementations that a CUDA graph can hold, and no masks."""
        slots = (
            self._requests.block_table[..., None] * _PAGE_SIZE + torch.arange(_PAGE_SIZE).to(self._device)
        ).flatten(1)
        cache = _FixedCache(
            [
                self._pools[:, layer, slots[:, CONTEXT - visible : CONTEXT]].transpose(2, 3).contiguous()
                for layer, visible in enumerate(self._visible)
            ]
        )

        def step(number: int) -> Tensor:
            logits: Tensor = stock(
                self._tokens[number % _STEPS, :, None],
                attention_mask=dict.fromkeys(stock.config.layer_types),
                position_ids=self._positions[:, None],
                **{CACHE: cache},
            ).logits
            return logits[:, 0]

        is_small = self._batch * stock.config.num_experts_per_tok <= BATCHED_MM_SLOTS
        seconds = {}
        for variant in ["grouped_mm", *["batched_mm"] * is_small]:
            stock.set_experts_implementation(variant)
            seconds[variant] = timing.time_steps(step, _STEPS, self._device, _REPLAYS).median
        best = min(seconds, key=seconds.__getitem__)
        stock.set_experts_implementation(best)
        with _forcing_choices(stock, choices) as agreements:
            difference = _difference(ours.first_output, step(ours.steps[0]))
        return StockResult(
            transformers.__version__, best, seconds[best] * 1e6, difference, statistics.mean(agreements)
        )


@contextlib.contextmanager
def _forcing_choices(stock: Any, choices: list[Tensor]) -> Iterator[list[float]]:
    """Forces each layer's ids, and yields the fraction of them that the layer's router had chosen too.

    Rounding decides near ties, and with random weights one other expert carries a token far away.
    """
    agreements: list[float] = []

    def force(router: Any, arguments: Any, routed: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
        (logits, _, own), ids = routed, choices[len(agreements)]
        agreements.append(float((ids[..., None] == own[:, None]).any(-1).float().mean()))
        return logits, logits.gather(1, ids).softmax(1), ids

    with contextlib.ExitStack() as hooks:
        for layer in stock.model.layers:
            hooks.enter_context(layer.mlp.router.register_forward_hook(force))
        yield agreements


@dataclasses.dataclass(frozen=True)
class _FixedCache:
    """Just the visible keys and values. A graph cannot capture transformers' own sliding cache."""

    layers: list[Tensor]
    """[2, batch, kv_heads, keys, dim]."""

    def update(self, key: Tensor, value: Tensor, layer: int, **_: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def _difference(logits: Tensor, others: Tensor) -> float:
    differences = (logits - others).float().norm(dim=-1) / others.float().norm(dim=-1)
    return float(differences.nan_to_num(math.inf, math.inf).max())
