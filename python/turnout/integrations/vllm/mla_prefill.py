"""Turnout's `attention` as vLLM's back end for MLA's prefill in the expanded form."""

import itertools
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill import get_mla_prefill_backend
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

import turnout
from turnout.integrations.vllm.policy import logger


def choose_backend(config: Any) -> None:
    """vLLM's layer looks the choice up after it has made the `impl`. The user's own choice stands."""
    if config.attention_config.mla_prefill_backend is not None:
        return
    # Turnout's only ties with FlashAttention-3 on these heads, and takes a call for each request.
    if current_platform.is_cuda_alike():
        try:
            name = get_mla_prefill_backend(config).get_name()
        except ValueError:  # vLLM's own take only a few head sizes.
            pass
        else:
            logger.info_once("Turnout leaves MLA's expanded prefill to vLLM's %s.", name)
            return
    config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM


class _Requests:
    """Requests whose queries and keys each lie end to end.

    No one page size divides such keys, and the kernels are slower on pages of one key. So each request is a
    call of its own over one page. Only long requests are expanded, so there are few calls.
    """

    def __init__(
        self, query_lens: list[int], key_lens: list[int], query_starts: Tensor, key_starts: Tensor
    ) -> None:
        self._queries = list(itertools.pairwise(itertools.accumulate(query_lens, initial=0)))
        self._keys = list(itertools.pairwise(itertools.accumulate(key_lens, initial=0)))
        lengths = query_starts.diff()
        rows = torch.stack((torch.zeros_like(lengths), lengths, key_starts.diff()), dim=1)
        self._batches = [(row[None, :1], row[:2], row[2:]) for row in rows]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, which is [tokens, heads]."""
        if out is None:
            out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        for (first, last), (begin, end), batch in zip(self._queries, self._keys, self._batches, strict=True):
            if first < last:
                results = out[first:last], lse[first:last]
                pages = k[None, begin:end], v[None, begin:end]
                turnout.attention(q[first:last], *pages, *batch, out=results, return_lse=True, **options)
        return out, lse


@register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM)
class PrefillBackend(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        lengths, starts = prefill_metadata.query_lens_cpu.tolist(), prefill_metadata.query_start_loc
        self._new_tokens = _Requests(lengths, lengths, starts, starts)
        context = prefill_metadata.chunked_context
        self._chunks = [
            _Requests(
                lengths[each.request_slice], each.seq_lens.tolist(), each.query_start_loc, each.cu_seq_lens
            )
            for each in (context.chunks if context else ())
        ]

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise ValueError("output_scale is given; Turnout's attention does not quantise its output.")
        out, lse = self._new_tokens.attend(q, k, v, out, scale=self.scale)
        return (out, lse.T.contiguous()) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        out, lse = self._chunks[chunk.index].attend(q, k, v, out, scale=self.scale, causal=False)
        return out, lse.T.contiguous()
