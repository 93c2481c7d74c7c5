"""Runs attention or the indexer on one kernel, in poisoned memory of the planned size, and judges it."""

import dataclasses
import math

import pytest
import torch

import attention_oracle
import turnout
from ops.attention_cases import solved
from ops.harness import POISON, Guarded, on_hopper, runs
from oracle import FNUZ

GPU_KERNELS = ("hopper", "portable")
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3}
# fp16's least value. Beside a far larger sink, the fp32 factor of a bf16 row underflows before the row does.
UNDERFLOW = {torch.bfloat16: 2.0**-110, torch.float16: 2.0**-24}


def operation_of(call):
    if "cos_sin" in call:
        return "rope_attention"
    return "attention" if "k_cache" in call else "sparse_mla" if "indices" in call else "mla"


def output_shape(call):
    return *call["q"].shape[:2], call["v_cache"].shape[-1] if "v_cache" in call else call["latent"]


def is_short(call):
    """Whether Hopper's "short" kernel must accept the call."""
    return (
        "k_cache" in call
        and call["k_cache"].itemsize == 2
        and call["k_cache"].shape[3] == call["v_cache"].shape[3] in (64, 128)
        and call.get("softcap") is None
        and len(call["q"]) <= 8
        and len(call["kv_lens"]) <= 32
    )


def hopper_rows(call):
    """The kernels that must accept the call on a Hopper card. The plan must choose the first, or "short"."""
    if call.get("k_cache", call.get("cache")).dtype == FNUZ:
        return []
    if call.get("batch_invariant"):
        is_bf16, widest = call["q"].dtype == torch.bfloat16, max(call["q"].shape[2], output_shape(call)[2])
        is_built = {"paged": is_bf16 or widest <= 128, "mla": is_bf16 and call.get("latent") == 512}
        return [row for row in _long_rows(call) if is_built.get(row)]
    return _long_rows(call) + ["short"] * is_short(call)


def _deepseek_v4_rows(call, has_e8m0):
    (tokens, heads, _), keys = call["q"].shape, call["indices"].shape[1]
    if "extra_indices" in call:
        keys = math.ceil(keys / 64) * 64 + call["extra_indices"].shape[1]
    sms = torch.cuda.get_device_properties().multi_processor_count
    has_few_tiles = tokens * math.ceil(heads / 16) <= (sms if keys <= 256 else 32)
    rows = ["decode", "mla"] if has_few_tiles or (heads <= 16 and tokens <= 2 * sms) else ["mla", "decode"]
    if heads > 16 or has_e8m0:
        return rows
    return ["gather", *rows] if tokens > 3 * sms // 2 else [*rows, "gather"]


def _long_rows(call):
    tokens, heads, key_dim = call["q"].shape
    if "k_cache" in call:
        caches = call["k_cache"], call["v_cache"]
        kv_heads, value_dim = caches[1].shape[2:]
        if max(key_dim, value_dim) > 256:
            return []
        wide = "paged"
        decodes = (
            key_dim == value_dim in (64, 128)
            and math.gcd(kv_heads, 8) * key_dim * caches[0].element_size() >= 512
            and all(each.stride(2) == key_dim for each in caches)
        )
    else:
        key_dim += call["q_rope"].shape[2] if "q_rope" in call else 0
        latent, kv_heads, wide = call["latent"], 1, "mla"
        has_group_scales = call["cache"].shape[-1] != key_dim
        has_e8m0 = call["cache"].shape[-1] == attention_oracle.E8M0_ROW
        is_deepseek_v4 = (
            "indices" in call
            and call["q"].dtype == torch.bfloat16
            and key_dim == latent == 512
            and (has_e8m0 or call["cache"].itemsize == 2)
        )
        if (
            ((has_e8m0 or "extra_cache" in call) and not is_deepseek_v4)
            or latent not in (256, 512)
            or key_dim - latent > 64
            or (has_group_scales and call["q"].dtype != torch.bfloat16)
        ):
            return []
        decodes = latent == 512
    requests = tokens if "indices" in call else len(call["kv_lens"])
    if not decodes or ("indices" not in call and requests * tokens * heads >= 2**32):
        return [wide]
    is_first = tokens * heads // kv_heads <= 16 * requests
    if wide == "mla" and is_deepseek_v4:
        return _deepseek_v4_rows(call, has_e8m0)
    return ["decode", wide] if is_first else [wide, "decode"]


@dataclasses.dataclass(frozen=True)
class AttentionTarget:
    """A row of the kernel tables, "hopper" for all of Hopper's, or with no kernel the plan's own choice."""

    device: str
    kernel: str | None = None

    def __str__(self):
        return f"{self.device}-{self.kernel or 'auto'}"

    @property
    def _on_hopper(self):
        return on_hopper(self.device)

    def _planned(self, explain, call, must_accept):
        """Skips the test if the kernel refuses, and fails it if the kernel had to accept."""
        try:
            return explain(**call, kernel=self.kernel)
        except ValueError as error:
            if (
                "does not apply" not in str(error)
                or must_accept
                or self.kernel in (None, "generic", "portable")
            ):
                raise
            pytest.skip(str(error))

    def plan(self, call):
        """Also checks which kernel the plan names."""
        rows = hopper_rows(call) if self._on_hopper else []
        explain = getattr(turnout, f"explain_{operation_of(call)}")
        plan = self._planned(explain, call, self.kernel in rows or (self.kernel == "hopper" and rows))
        if self.kernel not in (None, "hopper"):
            assert plan.kernel == self.kernel
        elif self.device == "cuda":
            assert plan.kernel == [*rows, "portable"][0] or plan.kernel == "short" in rows
        return plan

    def others(self, call):
        """For "hopper", each of its rows that must accept the call and that the plan passes over."""
        if self.kernel != "hopper":
            return []
        chosen = self.plan(call).kernel
        return [AttentionTarget(self.device, row) for row in hopper_rows(call) if row != chosen]

    def run(self, call, poison=POISON):
        workspace = Guarded((self.plan(call).workspace_bytes,), torch.uint8, self.device, poison)
        out = Guarded(output_shape(call), call["q"].dtype, self.device)
        lse = Guarded(call["q"].shape[:2], torch.float32, self.device)
        options = {"out": (out.tensor, lse.tensor), "workspace": workspace.tensor, "kernel": self.kernel}
        result = getattr(turnout, operation_of(call))(**call, **options, return_lse=True)
        assert result[0] is out.tensor
        assert result[1] is lse.tensor
        for name, each in (("the workspace", workspace), ("out", out), ("lse", lse)):
            each.assert_intact(name)
        return result

    def check(self, call, expected=None, label=""):
        actual = self.run(call)
        if expected is None:
            expected = getattr(attention_oracle, operation_of(call))(**call)
        assert_attends(actual, expected, call, f"{label} on {self.plan(call).kernel}")
        for other in self.others(call):
            other.check(call, expected, label)
        return actual

    def check_case(self, case):
        call, expected = solved(case, self.device)
        assert expected[0].any(), "an answer of all zeros would prove nothing"
        return self.check(call, expected, str(case))

    def index_plan(self, call, top_k=1):
        heads, dim = call["q"].shape[1:]
        must_accept = self._on_hopper and heads in (32, 64) and dim <= 128 and call["cache"].dtype != FNUZ
        plan = self._planned(turnout.explain_index_top_k, call | {"top_k": top_k}, must_accept)
        assert self.kernel in (None, plan.kernel)
        return plan

    def scores(self, call, columns=None):
        self.index_plan(call)
        columns = call["block_table"].shape[1] * call["cache"].shape[1] if columns is None else columns
        out = Guarded((len(call["q"]), columns), torch.float32, self.device)
        assert turnout.index_scores(**call, out=out.tensor, kernel=self.kernel) is out.tensor
        out.assert_intact("out")
        return out.tensor

    def top_k(self, call, top_k, positions=False, poison=POISON):
        workspace = Guarded((self.index_plan(call, top_k).workspace_bytes,), torch.uint8, self.device, poison)
        # The usual poison is -1, which is a right answer here.
        out = Guarded((len(call["q"]), top_k), torch.int32, self.device, poison=0x7F)
        options = {"out": out.tensor, "workspace": workspace.tensor, "kernel": self.kernel}
        assert turnout.index_top_k(**call, top_k=top_k, positions=positions, **options) is out.tensor
        workspace.assert_intact("the workspace")
        out.assert_intact("out")
        return out.tensor


def _whose(token, call):
    if "query_starts" in call:
        starts, lengths = call["query_starts"].tolist(), call["kv_lens"].tolist()
        for request, length in enumerate(lengths):
            first, end = starts[request : request + 2]
            if first <= token < end:
                return f"token {token} (request {request}: {token - first} of {end - first}, {length} keys)"
        return f"token {token} (of no request)"
    return f"token {token}"


def _report(what, wrong, actual, expected, call, axis="heads"):
    token, column = wrong.nonzero()[0].tolist()
    got, want = (each[token, column].flatten()[:4].tolist() for each in (actual, expected))
    return (
        f"{what} in {int(wrong.sum())} of {list(wrong.shape)}: tokens {runs(wrong.any(1))}; {axis} "
        f"{runs(wrong.any(0))}; {int(actual.isnan().sum())} NaN. First, {_whose(token, call)} at {column}: "
        f"{[f'{each:.5g}' for each in got]} for {[f'{each:.5g}' for each in want]}"
    )


def assert_attends(actual, expected, call, label=""):
    """Stricter than the promise: each head of each token is held to its own norm, so zeros must be zeros."""
    (out, lse), (expected_out, expected_lse) = actual, expected
    assert out.shape == expected_out.shape
    limit, faults = TOLERANCE[out.dtype], []
    difference, norms = out.double() - expected_out, expected_out.norm(dim=-1)
    underflow = UNDERFLOW[out.dtype] * math.sqrt(out.shape[-1])
    errors = difference.norm(dim=-1)
    wrong = ~(errors <= limit * norms + underflow * (norms > 0))
    if wrong.any():
        worst = (errors / norms)[wrong].nan_to_num(0, math.inf).max()
        columns = ~(difference.abs() <= 4 * limit * norms[..., None] / math.sqrt(out.shape[-1]))
        faults.append(_report(f"out is off by up to {worst:.3g}", wrong, out, expected_out, call))
        faults.append(f"columns {runs(columns[wrong].any(0))}")
    if lse is not None:
        wrong = ~torch.isclose(lse.double(), expected_lse, rtol=1e-5, atol=limit)
        faults += [_report("lse is off", wrong, lse, expected_lse, call)] if wrong.any() else []
    if faults:
        pytest.fail("\n".join([label, *faults]).strip(), pytrace=False)


def assert_equal(actual, expected, call, what):
    assert actual.shape == expected.shape
    wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if wrong.any():
        pytest.fail(_report(f"{what} differ", wrong, actual, expected, call, "columns"), pytrace=False)
