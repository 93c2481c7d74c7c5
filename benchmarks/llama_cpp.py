"""Times a layer of experts on the CPU beside llama.cpp's, on the same weights, inputs, routing and threads.

    python benchmarks/llama_cpp.py path/to/libggml-cpu.so gpt-oss-20b --tokens 1 8 512

The library comes from a llama.cpp that was built for this processor. Its graph is the one that llama.cpp's
models use: three `ggml_mul_mat_id`, SwiGLU, the gates, and a sum. Both sides run plain SwiGLU with no biases.
"""

import argparse
import ctypes
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p

import torch
from clock import timed
from torch import Tensor

import turnout
from turnout import _reference
from turnout.bench.shapes import SHAPES
from turnout.bench.workload import Call, checked_rows, random_calls

Step = Callable[[Call], tuple[float, Tensor]]
"""Runs a call, and returns its seconds and its output."""

# From ggml.h.
F32, I32, BF16, MXFP4 = 0, 26, 30, 39
# llama.cpp quantises inputs by a rule of its own, so all sides are held to the unquantised result.
TOLERANCE = 3e-2


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """`ggml.name(...)` calls `ggml_name`. Plain integers are passed in 64 bits, and a pointer comes back."""

    def __init__(self, library: str, threads: int) -> None:
        self._library = ctypes.CDLL(library)
        self.backend = self.backend_cpu_init()
        self.backend_cpu_set_n_threads(self.backend, c_int(threads))

    def __getattr__(self, name: str) -> Callable[..., c_void_p]:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return lambda *args: c_void_p(function(*(c_int64(a) if isinstance(a, int) else a for a in args)))

    def context(self) -> c_void_p:
        return self.init(InitParams(1 << 20, None, True))

    def fill(self, tensor: c_void_p, values: Tensor) -> None:
        values = values.contiguous()
        self.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)

    def repacking_buffer_type(self) -> c_void_p:
        """Where llama.cpp keeps quantised weights by default, interleaved for its fastest kernels."""
        registry = self.backend_cpu_reg()
        address = self.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
        kinds = ctypes.cast(address, ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p))
        for kind in kinds(self.backend_reg_dev_get(registry, 0)):
            if kind is None:
                break
            if ctypes.string_at(self.backend_buft_name(c_void_p(kind))) == b"CPU_REPACK":
                return c_void_p(kind)
        raise SystemExit("This ggml was built without GGML_CPU_REPACK.")


def in_ggml_layout(weight: turnout.Weight, rows: slice) -> Tensor:
    """An MXFP4 block there is its scale, then columns j and j + 16 in each byte."""
    if weight.format == "dense":
        return weight.values[:, rows]
    assert weight.scales is not None
    scales = weight.scales[:, rows].view(torch.uint8)
    pairs = weight.values[:, rows].reshape(*scales.shape, 2, 8)
    early, late = pairs.unbind(-2)
    codes = torch.stack((early & 15 | late << 4, early >> 4 | late & 240), -1).flatten(-2)
    return torch.cat((scales[..., None], codes), -1)


class GgmlLayer:
    def __init__(self, ggml: Ggml, experts: turnout.Experts, top_k: int, buffer_type: c_void_p) -> None:
        self.ggml, self.hidden, self.top_k = ggml, experts.hidden, top_k
        half = experts.intermediate
        parts = [(experts.gate_up, slice(0, half)), (experts.gate_up, slice(half, 2 * half))]
        parts.append((experts.down, slice(0, experts.hidden)))
        context = ggml.context()
        kind = BF16 if experts.down.format == "dense" else MXFP4
        self.weights = [
            ggml.new_tensor_3d(context, kind, weight.shape[2], rows.stop - rows.start, experts.count)
            for weight, rows in parts
        ]
        ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        for tensor, part in zip(self.weights, parts, strict=True):
            ggml.fill(tensor, in_ggml_layout(*part))

    def step_for(self, tokens: int) -> Step:
        ggml, hidden, top_k = self.ggml, self.hidden, self.top_k
        context = ggml.context()
        x = ggml.new_tensor_3d(context, F32, hidden, 1, tokens)
        ids = ggml.new_tensor_2d(context, I32, top_k, tokens)
        gates = ggml.new_tensor_3d(context, F32, 1, top_k, tokens)
        gate, up = (ggml.mul_mat_id(context, weight, x, ids) for weight in self.weights[:2])
        down = ggml.mul_mat_id(context, self.weights[2], ggml.swiglu_split(context, gate, up), ids)
        slots = ggml.mul(context, down, gates)
        row = 4 * hidden
        views = [ggml.view_2d(context, slots, hidden, tokens, top_k * row, j * row) for j in range(top_k)]
        result = functools.reduce(functools.partial(ggml.add, context), views)
        graph = ggml.new_graph(context)
        ggml.build_forward_expand(graph, result)
        ggml.backend_alloc_ctx_tensors(context, ggml.backend)
        out = torch.empty(tokens, hidden)

        def step(call: Call) -> tuple[float, Tensor]:
            for tensor, values in zip((x, ids, gates), (call.x.float(), *call.choices), strict=True):
                ggml.fill(tensor, values)
            seconds = timed(lambda: ggml.backend_graph_compute(ggml.backend, graph))
            ggml.backend_tensor_get(result, out.data_ptr(), 0, out.nbytes)
            return seconds, out

        return step


def turnout_step_for(experts: turnout.Experts, top_k: int, tokens: int) -> Step:
    out = torch.empty(tokens, experts.hidden, dtype=torch.bfloat16)
    workspace = torch.empty(turnout.explain(experts, tokens, top_k).workspace_bytes, dtype=torch.uint8)

    def step(call: Call) -> tuple[float, Tensor]:
        choices = call.choices
        return timed(lambda: turnout.moe(call.x, experts, *choices, out=out, workspace=workspace)), out

    return step


def sides(ggml: Ggml, experts: turnout.Experts, top_k: int) -> Iterator[tuple[str, Callable[[int], Step]]]:
    yield "Turnout", functools.partial(turnout_step_for, experts, top_k)
    yield "llama.cpp", GgmlLayer(ggml, experts, top_k, ggml.backend_cpu_buffer_type()).step_for
    if experts.down.format == "mxfp4":
        int8 = dataclasses.replace(experts, input_precision="int8")
        yield "Turnout, int8 inputs", functools.partial(turnout_step_for, int8, top_k)
        yield "llama.cpp, repacked", GgmlLayer(ggml, experts, top_k, ggml.repacking_buffer_type()).step_for


def errors_of(call: Call, outputs: dict[str, Tensor]) -> dict[str, float]:
    rows = checked_rows(len(call.x))
    ids, gates = call.choices
    expected = _reference.moe(call.x[rows], call.layer.experts, ids[rows], gates[rows])
    return {name: _reference.row_error(out[rows], expected) for name, out in sorted(outputs.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", help="libggml-cpu.so")
    parser.add_argument("shape", choices=[n for n, s in SHAPES.items() if s.format in ("dense", "mxfp4")])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 512])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    shape = dataclasses.replace(SHAPES[arguments.shape], gpt_oss=False)
    layer = shape.layer(arguments.shape, torch.device("cpu"), torch.bfloat16)
    makers = dict(sides(Ggml(arguments.library, arguments.threads), layer.experts, layer.top_k))
    for tokens in arguments.tokens:
        steps = {name: make(tokens) for name, make in makers.items()}
        calls = random_calls(layer, tokens, 21 if tokens <= 64 else 3, torch.bfloat16, "uniform")
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        outputs = {}
        # Sides take turns, each at another place in the calls, so that none finds its experts in the cache.
        for turn in range(len(calls)):
            for place, (name, step) in enumerate(steps.items()):
                number = (turn + place) % len(calls)
                elapsed, out = step(calls[number])
                seconds[name].append(elapsed)
                if number == 0:
                    outputs[name] = out.clone()
        for name, error in errors_of(calls[0], outputs).items():
            median, least = 1e3 * statistics.median(seconds[name]), 1e3 * min(seconds[name])
            print(
                f"T = {tokens:<5}{name:<22}median {median:8.2f} ms, least {least:8.2f} ms, error {error:.1e}"
            )
            if not error <= TOLERANCE:
                raise SystemExit(f"{name} gave a wrong result.")


if __name__ == "__main__":
    main()
