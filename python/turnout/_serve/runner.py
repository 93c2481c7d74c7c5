"""A step's forward pass: its inputs as tensors, and the graphs or recordings that run decode."""

import functools
import gc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from turnout._layers.paged_batch import Batch
from turnout._ops.recording import Recording
from turnout._serve.request_state import Request
from turnout._serve.scheduler import Chunk
from turnout._serve.transfer import staged, upload
from turnout.integrations.transformers.paged_model import PagedModel

# A graph's padding rows are all alike, and so read one token's experts. That matters only in a small batch.
_GRAPH_BATCHES = (*range(1, 9), 12, 16, 24, 32, 48, 64, 80, 96, 112, 128)
# A recording serves one batch size and one width of the block tables, which grow by this many pages at once.
_RECORDED_PAGES = 8
_RECORDINGS = 8
# In a larger batch Python hardly counts, and a recording would keep PyTorch's intermediates alive.
_RECORDED_REQUESTS = 16


class _Graph(NamedTuple):
    inputs: Tensor
    replay: Callable[[], object]


class _Recorded(NamedTuple):
    inputs: np.ndarray
    tables: np.ndarray
    recording: Recording


class Runner:
    def __init__(self, model: PagedModel, context: int, max_requests: int) -> None:
        self._model, self._groups = model, len(model.windows)
        self._device: torch.device = model.model.device
        self._vocab_size: int = model.model.config.vocab_size
        # A step's tokens are indices into this: a token's own id, or a place among the tokens last drawn.
        self._tokens = torch.arange(self._vocab_size + max_requests, device=self._device)
        self._logits = torch.empty(max_requests, self._vocab_size, dtype=torch.float32, device=self._device)
        self._graphs: dict[int, _Graph] = {}
        self._recorded: dict[tuple[int, ...], _Recorded] = {}
        if (capture := _capturer(self._device)) is not None:
            shape = self._groups, max_requests, math.ceil(context / model.page_size)
            self._tables = torch.full(shape, -1, dtype=torch.int32, device=self._device)
            # The largest first, so that the others fit in its memory.
            for batch in sorted({min(batch, max_requests) for batch in _GRAPH_BATCHES}, reverse=True):
                inputs = upload(self._pack([], {}, batch, batch)[0], torch.int32, self._device)
                self._graphs[batch] = _Graph(inputs, capture(functools.partial(self._decode, inputs, batch)))

    def keep_drawn(self, tokens: Tensor) -> None:
        """For the next step, which is launched before the host has them."""
        self._tokens[self._vocab_size : self._vocab_size + len(tokens)].copy_(tokens)

    def run(self, chunks: Sequence[Chunk], drawn: Mapping[Request, int]) -> tuple[Tensor, Sequence[Tensor]]:
        """The fp32 logits of the chunks that draw, valid until the next run; and those of each scored range.

        `drawn` has the place in `keep_drawn` of each token that the host lacks.
        """
        count, draws = len(chunks), sum(chunk.draws for chunk in chunks)
        tokens = sum(len(chunk.positions) for chunk in chunks)
        if self._graphs and tokens == draws:
            batch = min(batch for batch in self._graphs if batch >= count)
            graph, (inputs, tables) = self._graphs[batch], self._pack(chunks, drawn, batch, batch)
            graph.inputs.copy_(staged(inputs, torch.int32, self._device), non_blocking=True)
            self._tables[:, :batch, : tables.shape[2]].copy_(upload(tables, torch.int32, self._device))
            graph.replay()
            return self._logits[:draws], ()

        if tokens == draws <= _RECORDED_REQUESTS and self._model.is_fused():
            logits = self._logits[:draws]
            self._decode_on_cpu(*self._pack(chunks, drawn, tokens, count, _RECORDED_PAGES), logits)
            return logits, ()

        last, scored, end = [], list[int](), 0
        for chunk in chunks:
            end += len(chunk.positions)
            last += [end - 1] * chunk.draws
            scored += (end - chunk.positions.stop + position for position in chunk.scored)
        parts = *self._pack(chunks, drawn, tokens, count), last + scored
        logits = self._forward(*(upload(part, torch.int32, self._device) for part in parts))
        sizes = [len(chunk.scored) for chunk in chunks if chunk.scored]
        return self._logits[:draws].copy_(logits[:draws]), logits[draws:].split(sizes) if sizes else ()

    def _decode_on_cpu(self, inputs: np.ndarray, tables: np.ndarray, out: Tensor) -> None:
        recorded = self._recorded.pop(tables.shape, None)
        if recorded is not None and recorded.recording.is_valid():
            recorded.inputs[:], recorded.tables[:] = inputs, tables
            recorded.recording.replay()
        else:
            step = functools.partial(
                self._forward, torch.from_numpy(inputs), torch.from_numpy(tables), out=out
            )
            recorded = _Recorded(inputs, tables, Recording(step))
        self._recorded[tables.shape] = recorded
        if len(self._recorded) > _RECORDINGS:
            del self._recorded[next(iter(self._recorded))]

    def _pack(
        self,
        chunks: Sequence[Chunk],
        drawn: Mapping[Request, int],
        tokens: int,
        requests: int,
        pages: int = 1,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The inputs end to end, and the block tables, padded to these numbers of tokens and requests.

        The tables' width is a multiple of `pages`.
        """
        page_size = self._model.page_size
        lengths, counts = np.zeros((2, requests), np.int32)
        ids: list[int] = []
        width = pages * math.ceil(
            max((chunk.positions.stop for chunk in chunks), default=0) / page_size / pages
        )
        tables = np.full((self._groups, requests, width), -1, np.int32)
        for row, (request, table, span, _, _) in enumerate(chunks):
            lengths[row], counts[row] = span.stop, len(span)
            tables[:, row, : table.pages.shape[1]] = table.pages[:, :width]
            ids += request.tokens[span.start : span.stop]
            if span.stop > len(request.tokens):
                ids.append(self._vocab_size + drawn[request])
        ends, rows = counts.cumsum(), np.arange(requests).repeat(counts)
        positions = np.arange(len(ids)) + (lengths - ends)[rows]
        per_token = np.zeros((2 + self._groups, tokens), np.int32)
        per_token[:2, : len(ids)] = ids, positions
        per_token[2:, : len(ids)] = (
            tables[:, rows, positions // page_size] * page_size + positions % page_size
        )
        per_token[2:, len(ids) :] = -1
        return np.concatenate((per_token.ravel(), [0], ends, lengths), dtype=np.int32), tables

    def _forward(
        self, inputs: Tensor, tables: Tensor, wanted: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        requests = tables.shape[1]
        per_token, starts, lengths = inputs.tensor_split((-2 * requests - 1, -requests))
        ids, positions, *slots = per_token.view(2 + self._groups, -1)
        batches = [Batch(table, starts, lengths) for table in tables]
        return self._model.logits(self._tokens.index_select(0, ids), positions, batches, slots, wanted, out)

    def _decode(self, inputs: Tensor, batch: int) -> None:
        self._forward(inputs, self._tables[:, :batch], out=self._logits[:batch])


def _capturer(device: torch.device) -> Callable[[Callable[[], None]], Callable[[], object]] | None:
    """Makes graphs that share their memory, if the device has graphs."""
    if device.type != "cuda":
        return None
    # If the collector destroyed an older graph during a capture, that capture would fail.
    gc.collect()
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(launch: Callable[[], None]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            # cuBLAS sets itself up in its first call on a stream, which a graph cannot hold.
            launch()
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                launch()
        return graph.replay

    return capture
