import enum
from collections.abc import Sequence

__version__: str
max_rank: int
max_top_k: int

class DType(enum.Enum):
    bf16 = ...
    fp16 = ...
    fp32 = ...
    fp64 = ...
    e4m3 = ...
    e8m0 = ...
    uint8 = ...
    int32 = ...
    int64 = ...

class Activation(enum.Enum):
    silu = ...
    gelu = ...
    gelu_tanh = ...
    swiglu_oai = ...
    relu2 = ...

class GateLayout(enum.Enum):
    separated = ...
    interleaved = ...
    none = ...

class InputPrecision(enum.Enum):
    native = ...
    fp8 = ...
    int8 = ...

class Score(enum.Enum):
    softmax = ...
    sigmoid = ...
    sqrt_softplus = ...

class View:
    dtype: DType
    ordinal: int
    has_dense_rows: bool
    has_aligned_rows: bool
    @staticmethod
    def described(
        address: int, dtype: DType, ordinal: int, shape: Sequence[int], strides: Sequence[int], /
    ) -> View: ...

class Reader:
    def __init__(self, tensor_type: type, /) -> None: ...
    def read(self, tensor: object, /) -> View | None: ...

class Weight:
    experts: int
    rows: int
    columns: int
    @staticmethod
    def dense(values: View, /) -> Weight: ...
    @staticmethod
    def mxfp4(blocks: View, scales: View, /) -> Weight: ...
    @staticmethod
    def fp8(values: View, scales: View, block_rows: int, block_columns: int, /) -> Weight: ...
    @staticmethod
    def nvfp4(blocks: View, scales: View, global_scale: View, /) -> Weight: ...
    @staticmethod
    def int4(packed: View, scales: View, /) -> Weight: ...

class ExpertsOptions:
    def __init__(
        self,
        activation: Activation,
        gate_layout: GateLayout,
        limit: float | None,
        alpha: float | None,
        gate_up_bias: View | None,
        down_bias: View | None,
        input_precision: InputPrecision,
        gate_up_input_scale: View | None,
        down_input_scale: View | None,
        expert_map: View | None,
    ) -> None: ...

class Experts:
    def __init__(self, gate_up: Weight, down: Weight, options: ExpertsOptions, /) -> None: ...

class RouteOptions:
    def __init__(
        self,
        score: Score,
        normalize: bool,
        epsilon: float,
        bias: View | None,
        groups: int,
        top_groups: int,
        scale: float,
    ) -> None: ...

class MoeOptions:
    def __init__(self, gate_input: bool, batch_invariant: bool, kernel: str, /) -> None: ...

class Plan:
    kernel: str
    workspace_bytes: int
    description: str

class DeviceFacts:
    def __init__(
        self, is_gpu: bool, compute_capability: int, multiprocessors: int, shared_bytes: int
    ) -> None: ...

def explain(experts: Experts, tokens: int, top_k: int, dtype: DType, options: MoeOptions, /) -> Plan: ...
def explain_on(
    device: DeviceFacts, experts: Experts, tokens: int, top_k: int, dtype: DType, options: MoeOptions, /
) -> Plan: ...
def kernel_names(device: DeviceFacts, /) -> list[str]: ...
def workspace_bytes(
    experts: Experts, tokens: int, top_k: int, dtype: DType, options: MoeOptions, /
) -> int: ...
def route(
    logits: View, top_k: int, ids: View, gates: View, options: RouteOptions, stream: int, /
) -> None: ...
def moe(
    x: View,
    experts: Experts,
    ids: View,
    gates: View,
    out: View,
    workspace: View,
    options: MoeOptions,
    stream: int,
    /,
) -> None: ...
def moe_from_logits(
    x: View,
    experts: Experts,
    logits: View,
    top_k: int,
    out: View,
    workspace: View,
    route_options: RouteOptions,
    options: MoeOptions,
    stream: int,
    /,
) -> None: ...
def reference_moe(
    x: View, experts: Experts, ids: View, gates: View, out: View, gate_input: bool, /
) -> None: ...
def reference_route(logits: View, top_k: int, ids: View, gates: View, options: RouteOptions, /) -> None: ...

class PagedBatch:
    def __init__(
        self, block_table: View, query_starts: View, kv_lens: View, page_starts: View | None, /
    ) -> None: ...

class AttentionOptions:
    def __init__(
        self,
        scale: float,
        window: int,
        softcap: float,
        sinks: View | None,
        k_scale: View | None,
        v_scale: View | None,
        kernel: str,
    ) -> None: ...

class MlaOptions:
    def __init__(
        self, scale: float, latent: int, sinks: View | None, cache_scale: View | None, kernel: str
    ) -> None: ...

class _AttentionInputs:
    def value_dim(self) -> int: ...
    def workspace_bytes(self) -> int: ...
    def explain(self) -> Plan: ...
    def explain_on(self, device: DeviceFacts, /) -> Plan: ...
    def run(self, out: View, lse: View | None, workspace: View, stream: int) -> None: ...

class PagedInputs(_AttentionInputs):
    def __init__(
        self, q: View, k_cache: View, v_cache: View, batch: PagedBatch, options: AttentionOptions, /
    ) -> None: ...

class MlaInputs(_AttentionInputs):
    def __init__(self, q: View, cache: View, batch: PagedBatch, options: MlaOptions, /) -> None: ...

class SparseMlaInputs(_AttentionInputs):
    def __init__(self, q: View, cache: View, indices: View, options: MlaOptions, /) -> None: ...

class IndexerInputs:
    def __init__(
        self,
        q: View,
        weights: View,
        cache: View,
        scales: View | None,
        batch: PagedBatch,
        positions: bool,
        kernel: str,
    ) -> None: ...
    def max_keys(self) -> int: ...
    def workspace_bytes(self, top_k: int, /) -> int: ...
    def explain(self, top_k: int, /) -> Plan: ...
    def explain_on(self, device: DeviceFacts, top_k: int, /) -> Plan: ...
    def scores(self, out: View, stream: int, /) -> None: ...
    def top_k(self, out: View, workspace: View, stream: int, /) -> None: ...

def attention_kernel_names(device: DeviceFacts, /) -> list[str]: ...
def indexer_kernel_names(device: DeviceFacts, /) -> list[str]: ...
def merge_attention(
    first: View, first_lse: View, second: View, second_lse: View, out: View, lse: View, stream: int, /
) -> None: ...
def write_kv_cache(
    k: View,
    v: View,
    k_cache: View,
    v_cache: View,
    slots: View,
    k_scale: View | None,
    v_scale: View | None,
    stream: int,
) -> None: ...
def write_mla_cache(
    latent: View, rope: View, cache: View, slots: View, cache_scale: View | None, stream: int
) -> None: ...
def write_index_cache(
    keys: View, cache: View, scales: View | None, slots: View, round_scales: bool, stream: int
) -> None: ...
