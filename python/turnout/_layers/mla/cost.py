"""The choice between MLA's two forms, from sizes that the host knows.

The absorbed form attends to the cached rows themselves, so each query-key pair is wide. The expanded form
first makes every head's keys and values from those rows, and each pair is then about a third as wide.
"""

from typing import NamedTuple

# An H100's, from docs/reference/benchmarks.md: `sparse-prefill-h128`, which runs on the absorbed kernel, and
# `paged-prefill-d128`.
_ABSORBED_FLOPS_PER_US = 633e6
_EXPANDED_FLOPS_PER_US = 682e6
# The up-projections are taken to run as fast as the expanded attention, and copies at `mla-h16-32x4k`'s rate.
_GEMM_FLOPS_PER_US = _EXPANDED_FLOPS_PER_US
_BYTES_PER_US = 2524e3
# An estimate: a chunk takes about a dozen small launches.
_CHUNK_OVERHEAD_US = 60.0

_CHUNK_BYTES = 512 << 20
_VALUE_BYTES = 2
# `attention` takes multiples of 8, and past 256 Hopper has only the portable kernel for it.
_DIM_MULTIPLE = 8
_MAX_FAST_DIM = 256


class MlaSizes(NamedTuple):
    heads: int
    """This rank's."""
    latent: int
    nope: int
    rope: int
    value: int

    @property
    def can_expand(self) -> bool:
        dims = self.nope + self.rope, self.value
        return all(dim % _DIM_MULTIPLE == 0 and dim <= _MAX_FAST_DIM for dim in dims)

    @property
    def key_bytes(self) -> int:
        """Of one key while it is expanded: its gathered row, and each head's key and value."""
        return _VALUE_BYTES * (self.latent + self.rope + self.heads * (self.nope + self.rope + self.value))

    @property
    def chunk_keys(self) -> int:
        """The most keys to expand at once."""
        return max(1, _CHUNK_BYTES // self.key_bytes)


def causal_pairs(queries: int, keys: int) -> int:
    """The query-key pairs of one request. `keys` includes the new tokens."""
    queries = min(queries, keys)
    return queries * (2 * keys - queries + 1) // 2


def absorbed_us(sizes: MlaSizes, tokens: int, pairs: int) -> float:
    """Each token's query goes up to the latent's width, and its output comes back."""
    attention = 2 * sizes.heads * pairs * (2 * sizes.latent + sizes.rope) / _ABSORBED_FLOPS_PER_US
    moved = tokens * sizes.heads * (2 * sizes.latent + sizes.nope + sizes.value) * _VALUE_BYTES
    return attention + max(_up_projection_us(sizes, tokens), moved / _BYTES_PER_US)


def expanded_us(sizes: MlaSizes, tokens: int, pairs: int, keys: int, chunks: int) -> float:
    """`keys` are expanded in `chunks` parts, whose results are merged."""
    attention = 2 * sizes.heads * pairs * (sizes.nope + sizes.rope + sizes.value) / _EXPANDED_FLOPS_PER_US
    # Writing the keys counts, but attention hides their reading. A merge reads two results and writes one.
    moved = keys * sizes.key_bytes + 3 * (chunks - 1) * tokens * sizes.heads * sizes.value * _VALUE_BYTES
    return attention + _up_projection_us(sizes, keys) + moved / _BYTES_PER_US + chunks * _CHUNK_OVERHEAD_US


def prefers_expanded(sizes: MlaSizes, tokens: int, pairs: int, keys: int, chunks: int) -> bool:
    """Whether the expanded form should be the faster for `tokens` queries.

    `pairs` is the sum of `causal_pairs` over their requests, and `keys` the number that would be expanded,
    the new tokens included.
    """
    if not sizes.can_expand or keys == 0:
        return False
    return expanded_us(sizes, tokens, pairs, keys, chunks) < absorbed_us(sizes, tokens, pairs)


def _up_projection_us(sizes: MlaSizes, rows: int) -> float:
    return 2 * rows * sizes.heads * sizes.latent * (sizes.nope + sizes.value) / _GEMM_FLOPS_PER_US
