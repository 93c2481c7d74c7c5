"""Shuffled and plain tensors beside a stand-in for AITER that has its layouts, from their closed forms."""

import importlib

import pytest
import torch

import oracle
from engines.calls import DEVICES, as_served
from ops.cases import Case
from ops.harness import assert_accurate
from turnout.integrations import aiter as ours

_SHUFFLE = """
import torch

def weight_places(rows, width, device):
    n, b = torch.arange(rows, device=device)[:, None], torch.arange(width, device=device)
    return n // 16 * 16 * width + b // 16 * 256 + n % 16 * 16 + b % 16

def scale_places(rows, columns, device):
    r, c = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    tile = r // 32 * -(-columns // 8) + c // 8
    return tile * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2

def shuffle_weight(x, layout=(16, 16), use_int4=False, is_guinterleave=False, gate_up=False):
    rows = x.view(torch.uint8).flatten(0, -2)
    out = torch.empty_like(rows)
    out.view(-1)[weight_places(*rows.shape, x.device)] = rows
    out = out.view(x.dtype).view(x.shape)
    out.is_shuffled = True
    return out

def shuffle_scale(src, experts_cnt=None, is_guinterleave=False, gate_up=False):
    rows, columns = src.shape
    if gate_up:
        src = src.view(experts_cnt, 2, -1, 16, columns).transpose(1, 2).reshape(src.shape)
    out = src.new_zeros(rows + -rows % 256, columns + -columns % 8)
    out.view(-1)[scale_places(rows, columns, src.device)] = src
    return out

def shuffle_scale_a16w4(src, experts_cnt, gate_up):
    return shuffle_scale(src, experts_cnt, True, gate_up)

def moe_shuffle_weight(src, experts_cnt=None, is_guinterleave=False, gate_up=False, layout=(16, 16)):
    return shuffle_weight(src)

def shuffle_weight_NK(x, inst_N, inst_K):
    return shuffle_weight(x)

def interleave_gate_up_rows(w):
    return torch.stack(w.chunk(2, 1), 2).flatten(1, 2)

moe_shuffle_scale = shuffle_scale
"""
FILES = {
    "__init__.py": """
def gemm_a4w4(weight, scales):
    from aiter.ops.shuffle import scale_places, weight_places
    rows, width = weight.shape
    values = weight.view(-1)[weight_places(rows, width, "cpu")]
    return values, scales.view(-1)[scale_places(rows, width // 16, "cpu")]
def ck_moe_stage1(x, w1): return "ran"
""",
    "fused_moe.py": "def torch_moe(x, w1): return 'ran'",
    "ops/__init__.py": "",
    "ops/shuffle.py": _SHUFFLE,
    "ops/triton/__init__.py": "",
    "ops/triton/utils/__init__.py": "",
    "ops/triton/utils/shuffle.py": "from aiter.ops.shuffle import shuffle_weight",
    "ops/mega_moe.py": "def run(x, w1): ...\nclass MegaMoE:\n  def __init__(self, x, w1): ...",
    "utility/__init__.py": "",
    "utility/fp4_utils.py": """
def e8m0_shuffle(scale):
    from aiter.ops.shuffle import shuffle_scale
    return shuffle_scale(scale)
""",
}


@pytest.fixture
def stand_in(no_aiter, tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "aiter" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "aiter" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def aiter(stand_in):
    ours.install()
    return importlib.import_module("aiter")


def mxfp4(device="cpu"):
    """Neither the rows nor the columns of its scales fill AITER's tiles."""
    return Case("mxfp4", experts=3, hidden=256, intermediate=160).build(device)


def held(tensor):
    """As engines keep it, which drops AITER's mark."""
    return torch.nn.Parameter(tensor.data, requires_grad=False)


def arguments(problem, weight=lambda values: values, scale=lambda scales: scales):
    experts = problem.experts
    named = {"bias1": experts.gate_up_bias.float(), "bias2": experts.down_bias.float()}
    for name, each in (("w1", experts.gate_up), ("w2", experts.down)):
        named[name] = held(weight(each.values.flatten(2)))
        named[f"{name}_scale"] = held(scale(each.scales.flatten(0, 1)))
    routed = {"hidden_states": problem.x, "topk_weight": problem.gates, "topk_ids": problem.ids}
    return named | routed | {"quant_type": ours.QuantType.per_1x32}


def check(problem, named):
    actual = as_served(lambda: ours.fused_moe(**named), problem.x.device.type)
    assert_accurate(actual, oracle.moe(*problem), problem.experts)


def scale_shuffles(aiter, experts):
    shuffle = aiter.ops.shuffle
    return {
        "e8m0_shuffle": aiter.utility.fp4_utils.e8m0_shuffle,
        "shuffle_scale": shuffle.shuffle_scale,
        "shuffle_scale_a16w4": lambda scales: shuffle.shuffle_scale_a16w4(scales, experts, experts > 1),
        "moe_shuffle_scale": lambda scales: shuffle.moe_shuffle_scale(scales, experts, True, experts > 1),
    }


SCALE_SHUFFLES = ["e8m0_shuffle", "shuffle_scale", "shuffle_scale_a16w4", "moe_shuffle_scale"]


@pytest.mark.parametrize("name", SCALE_SHUFFLES)
def test_aiters_gemm_gets_both_a_matrix_and_its_scales_shuffled(aiter, name):
    weight = mxfp4().experts.down
    values, scales = weight.values[0].flatten(1), weight.scales[0]
    read = aiter.gemm_a4w4(aiter.ops.shuffle.shuffle_weight(values), scale_shuffles(aiter, 1)[name](scales))
    assert torch.equal(read[0], values)
    assert torch.equal(read[1], scales)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SCALE_SHUFFLES)
def test_experts_through_each_shuffle_and_then_reloaded(aiter, device, name):
    problem = mxfp4(device)
    shuffles = aiter.ops.shuffle.moe_shuffle_weight, scale_shuffles(aiter, 3)[name]
    named = arguments(problem, *shuffles)
    check(problem, named)
    problem.experts.down.scales[:, ::3] += 2
    named["w2_scale"].data.copy_(arguments(problem, *shuffles)["w2_scale"])
    check(problem, named)


def test_copies_of_plain_experts_beside_a_shuffled_linear_layer_of_their_size(aiter):
    problem, shuffle = mxfp4(), aiter.ops.shuffle.shuffle_weight
    shuffle(problem.experts.down.values[0].flatten(1).clone())
    check(problem, arguments(problem, lambda values: shuffle(values).clone()))


@pytest.mark.parametrize(
    ("name", "shuffled"),
    [
        ("w1", lambda ops, w: torch.stack([ops.shuffle.shuffle_weight(each) for each in w])),
        ("w1", lambda ops, w: ops.shuffle.shuffle_weight(w.flatten(0, 1)).view(w.shape)),
        ("w2", lambda ops, w: ops.shuffle.shuffle_weight_NK(w, 16, 64)),
        ("w2", lambda ops, w: ops.triton.utils.shuffle.shuffle_weight(w).clone()),
        ("w1_scale", lambda ops, s: torch.cat([ops.shuffle.shuffle_scale(each) for each in s.chunk(4)])),
        ("w1_scale", lambda ops, s: ops.shuffle.shuffle_scale(s).clone()),
        ("w1_scale", lambda ops, s: ops.shuffle.shuffle_scale_a16w4(s, 1, True)),
        ("bias1", lambda ops, b: ops.shuffle.interleave_gate_up_rows(b)),
    ],
)
def test_what_aiter_shuffled_is_refused(aiter, name, shuffled):
    importlib.import_module("aiter.ops.triton.utils.shuffle")
    named = arguments(Case("mxfp4", experts=4, hidden=256, intermediate=256).build("cpu"))
    with pytest.raises(ValueError, match=f"^{name} (was|may be) shuffled"):
        ours.fused_moe(**named | {name: held(shuffled(aiter.ops, named[name]))})


def test_a_shuffle_that_was_imported_before_install(stand_in):
    from aiter.ops.shuffle import shuffle_weight

    ours.install()
    problem = mxfp4()
    with pytest.raises(ValueError, match="imported before install"):
        ours.fused_moe(**arguments(problem, shuffle_weight, ours.moe_shuffle_scale))
    check(problem, arguments(problem, ours.moe_shuffle_weight, ours.moe_shuffle_scale))


def test_aiters_other_kernels_refuse_plain_experts(aiter):
    from aiter.ops import mega_moe

    w1 = aiter.ops.shuffle.shuffle_weight(torch.ones(2, 16, 32).bfloat16())
    for kernel in (aiter.ck_moe_stage1, mega_moe.run, mega_moe.MegaMoE):
        for weight in (held(w1), w1.clone()):
            with pytest.raises(ValueError, match="w1 comes from Turnout's shuffles"):
                kernel(None, w1=weight)
    assert aiter.fused_moe.torch_moe(None, w1) == "ran"


def test_a_format_that_only_aiter_runs_is_shuffled(aiter):
    plain = torch.arange(2 * 16 * 32).view(2, 16, 32).to(torch.int8)
    shuffled = aiter.ops.shuffle.shuffle_weight(plain)
    assert torch.equal(shuffled[0, 0, 16:], plain[0, 1, :16])
    assert aiter.ck_moe_stage1(None, shuffled) == "ran"
