"""Bad input to `linear`, `rms_norm` or a call with RoPE is refused by name, before anything is written."""

import math
import re

import pytest
import torch

import turnout
from ops.attention_cases import ATTENTION
from ops.harness import same_bits
from ops.linear_harness import LinearCase
from ops.rope_harness import Rope
from turnout import Weight

WRITTEN = ("out", "summed", "normed", "k_cache", "v_cache", "cache")


def _linear(device="cpu"):
    call = LinearCase(rows=32, columns=32, step="add_norm", bias=True).build(device)
    return call | {name: torch.full_like(call["x"], 7) for name in ("summed", "normed", "out")}


def _rms_norm(device="cpu"):
    call = _linear(device)
    return {name: call[name] for name in ("x", "residual", "summed", "out")} | {"weight": call["norm"]}


def _rope_attention(device="cpu"):
    call = Rope(norms="qk").attention(ATTENTION.but(requests=((2, 20), (1, 5))), device)
    return call | {"out": torch.full_like(call["q"], 7)}


def _rope_write_mla(device="cpu"):
    call = Rope(norms="k").mla(device, tokens=3, latent=64)
    return call | {"out": torch.full_like(call["q_rope"], 7)}


CALLS = {
    "linear": _linear,
    "rms_norm": _rms_norm,
    "rope_attention": _rope_attention,
    "rope_write_mla": _rope_write_mla,
}


def _change(name, spoil):
    return lambda call: {name: spoil(call[name]) if callable(spoil) else spoil}


def _over(name, other):
    """`name` in the memory of `other`, which moves to a buffer that holds both."""

    def change(call):
        memory = torch.zeros(max(call[name].nbytes, call[other].nbytes) + 16, dtype=torch.uint8)
        return {
            each: memory[start : start + call[each].nbytes].view(call[each].dtype).view(call[each].shape)
            for each, start in ((name, 0), (other, 16))
        }

    return change


def _fewer(tensor):
    return tensor[:2]


def _narrower(tensor):
    return tensor[..., :16]


NO_NORM = {"norm": None, "residual": None, "summed": None, "normed": None}
NORM = [
    (_change("x", torch.Tensor.float), TypeError, "x has dtype float32"),
    (_change("x", lambda x: x[0]), ValueError, "x has 1 dimension"),
    (_change("x", lambda x: x[None]), ValueError, "Flatten the batch"),
    (_change("x", torch.Tensor.tolist), TypeError, "x is of type list"),
    (_change("x", lambda x: x.to("meta")), ValueError, "x is on meta"),
    (_change("epsilon", -1.0), ValueError, "epsilon is -1"),
    (_change("epsilon", math.nan), ValueError, "epsilon is nan"),
    (_change("epsilon", math.inf), ValueError, "epsilon is inf"),
    (_change("epsilon", "1"), TypeError, "epsilon is of type str"),
    (_change("residual", torch.Tensor.half), TypeError, "residual has dtype float16"),
    (_change("residual", _fewer), ValueError, "residual has shape [2, 32]"),
    (_change("residual", None), ValueError, "summed was given without residual"),
    (
        lambda call: {"pending": call["x"], "residual": None, "summed": None},
        ValueError,
        "pending was given without residual",
    ),
    (lambda call: {"pending": call["x"].float()}, TypeError, "pending has dtype float32"),
    (_change("summed", torch.Tensor.float), TypeError, "summed has dtype float32"),
    (_change("summed", _narrower), ValueError, "summed has shape [3, 16]"),
    (_change("summed", lambda rows: rows[:1].expand(3, -1)), ValueError, "whose elements do not overlap"),
    (_change("out", torch.Tensor.half), TypeError, "out has dtype float16"),
    (_change("out", _fewer), ValueError, "out has shape [2, 32]"),
    (_change("out", lambda rows: rows[:1].expand(3, -1)), ValueError, "whose elements do not overlap"),
    (_over("summed", "x"), ValueError, "summed overlaps x in part"),
    (_over("summed", "residual"), ValueError, "summed overlaps residual in part"),
    (_over("out", "x"), ValueError, "out overlaps x"),
    (_over("out", "residual"), ValueError, "out overlaps residual"),
    (lambda call: {"summed": call["out"]}, ValueError, "out overlaps summed"),
]
ROPE = [
    (_change("cos_sin", torch.Tensor.double), TypeError, "cos_sin has dtype float64"),
    (_change("cos_sin", lambda table: table[0]), ValueError, "cos_sin has 1 dimension"),
    (_change("cos_sin", lambda table: table[:, :24]), ValueError, "the last size of cos_sin, is 24"),
    (_change("cos_sin", lambda table: table[:, :0]), ValueError, "the last size of cos_sin, is 0"),
    (_change("cos_sin", lambda table: table.repeat(1, 2)), ValueError, "the last size of cos_sin, is 128"),
    (_change("positions", None), ValueError, "cos_sin has shape [97, 64]; expected [3, rotary_dim]"),
    (_change("positions", torch.Tensor.float), TypeError, "positions has dtype float32"),
    (_change("positions", _fewer), ValueError, "positions has shape [2]"),
    (_change("slots", torch.Tensor.float), TypeError, "slots has dtype float32"),
    (_change("slots", _fewer), ValueError, "slots has shape [2]"),
    (_change("interleaved", "yes"), TypeError, "interleaved is of type str"),
    (_change("epsilon", -1.0), ValueError, "epsilon is -1"),
    (_change("out", torch.Tensor.half), TypeError, "out has dtype float16"),
    (_change("out", _fewer), ValueError, "out has shape [2,"),
    *((_over("out", name), ValueError, f"out overlaps {name}") for name in ("cos_sin", "positions", "slots")),
]
FAULTS = {
    "linear": [
        *NORM,
        (_change("x", _narrower), ValueError, "x has shape [3, 16]; expected [tokens, 32]"),
        (_change("weight", lambda weight: weight.values[0]), TypeError, "weight is of type Tensor"),
        (_change("weight", lambda weight: weight.to("meta")), ValueError, "weight is on meta"),
        (
            _change("weight", lambda each: Weight.dense(each.values.expand(2, -1, -1))),
            ValueError,
            "[tokens, 2, 32]",
        ),
        (_change("x", lambda x: x[:, None]), ValueError, "bias was given with an x of 3 dimensions"),
        (_change("bias", _fewer), ValueError, "bias has shape [2]"),
        (_change("bias", lambda bias: bias.expand(2, -1)), ValueError, "bias has shape [2, 32]"),
        (_change("bias", torch.Tensor.int), TypeError, "bias has dtype int32"),
        (_change("norm", torch.Tensor.float), TypeError, "norm has dtype float32"),
        (_change("norm", _narrower), ValueError, "norm has shape [16]"),
        (_change("norm", None), ValueError, "residual was given without norm"),
        (lambda call: NO_NORM | {"normed": call["normed"]}, ValueError, "normed was given without norm"),
        (_change("normed", _fewer), ValueError, "normed has shape [2, 32]"),
        (_change("activation", "gelu"), ValueError, 'activation is "gelu"'),
        (lambda _: NO_NORM | {"activation": "silu"}, ValueError, "expected [tokens, 64]"),
        (lambda call: {"x": call["x"].repeat(1, 2), "activation": "silu"}, ValueError, "both given"),
        (_change("fp32_out", True), TypeError, "out has dtype bfloat16"),
        (_change("out", torch.Tensor.float), TypeError, "out has dtype float32"),
        (_change("batch_invariant", "no"), TypeError, "batch_invariant is of type str"),
        (_change("kernel", "cublas"), ValueError, 'kernel is "cublas"'),
        (_change("workspace", torch.ones(2**16)), TypeError, "workspace has dtype float32"),
        (_change("workspace", torch.ones(16).byte()), ValueError, "workspace has 16 bytes"),
        (lambda call: {"out": call["x"]}, ValueError, "out overlaps x"),
        (lambda call: {"normed": call["summed"]}, ValueError, "normed overlaps summed"),
        (lambda call: {"bias": call["summed"]}, ValueError, "summed overlaps bias"),
        (lambda call: {"bias": call["out"][0]}, ValueError, "out overlaps bias in part"),
        (_over("normed", "x"), ValueError, "normed overlaps x in part"),
        *((_over(name, "norm"), ValueError, f"{name} overlaps norm") for name in WRITTEN[:3]),
        *(
            (
                lambda call, name=name: {name: call["weight"].values[0, :3]},
                ValueError,
                f"{name} overlaps weight",
            )
            for name in WRITTEN[:3]
        ),
    ],
    "rms_norm": [
        *NORM,
        (_change("x", lambda x: x[:, :12]), ValueError, "x has 12 columns; expected a multiple of 8"),
        (_change("x", lambda x: x.new_zeros(1, 2**17 + 8)), ValueError, "up to 131072"),
        (_change("weight", torch.Tensor.float), TypeError, "weight has dtype float32"),
        (_change("weight", _narrower), ValueError, "weight has shape [16]"),
        (_over("out", "weight"), ValueError, "out overlaps weight"),
    ],
    "rope_attention": [
        *ROPE,
        (_change("k", torch.Tensor.half), TypeError, "k has dtype float16"),
        (_change("k", _fewer), ValueError, "k has shape [2, 2, 64]"),
        (_change("v", lambda v: v[:, :1]), ValueError, "v has shape [3, 1, 64]"),
        (_change("q_norm", torch.Tensor.float), TypeError, "q_norm has dtype float32"),
        (_change("k_norm", _narrower), ValueError, "k_norm has shape [16]"),
        (_change("kv_lens", torch.Tensor.long), TypeError, "kv_lens has dtype int64"),
        (_change("window", 0), ValueError, "window is 0"),
        (_change("kernel", "flash"), ValueError, "flash"),
        (_change("workspace", torch.ones(16).byte()), ValueError, "explain_rope_attention"),
        (lambda call: {"v_cache": call["k_cache"]}, ValueError, "k_cache overlaps v_cache"),
        *(
            (_over("out", name), ValueError, f"out overlaps {name}")
            for name in ("q", "k", "v", "q_norm", "k_norm", "v_cache")
        ),
        *(
            (_over("k_cache", name), ValueError, f"k_cache overlaps {name}")
            for name in ("q", "k", "cos_sin", "block_table", "kv_lens", "k_norm")
        ),
    ],
    "rope_write_mla": [
        *ROPE,
        (_change("q_rope", torch.Tensor.half), TypeError, "q_rope has dtype float16"),
        (_change("q_rope", _narrower), ValueError, "q_rope has shape [3, 5, 16]"),
        (_change("q_rope", lambda q: q[0, 0]), ValueError, "q_rope has 1 dimension"),
        (_change("norm", _narrower), ValueError, "norm has shape [16]"),
        (_change("cache", _narrower), ValueError, "cache has shape"),
        *((_over("out", name), ValueError, f"out overlaps {name}") for name in ("q_rope", "latent", "cache")),
        *(
            (_over("cache", name), ValueError, f"cache overlaps {name}")
            for name in ("q_rope", "cos_sin", "norm")
        ),
    ],
}


@pytest.mark.parametrize(
    ("operation", "change", "error", "message"),
    [pytest.param(name, *each, id=f"{name}-{each[2]}") for name in FAULTS for each in FAULTS[name]],
)
def test_a_fault_is_named(operation, change, error, message):
    call = CALLS[operation]()
    call |= change(call)
    before = {name: call[name].clone() for name in WRITTEN if call.get(name) is not None}
    with pytest.raises(error, match=re.escape(message)):
        getattr(turnout, operation)(**call)
    assert [name for name, kept in before.items() if not same_bits(call[name], kept)] == []


@pytest.mark.parametrize("operation", CALLS)
def test_every_write_moves_the_version_counter(device, operation):
    call = {
        name: each.clone() if name in WRITTEN else each for name, each in CALLS[operation](device).items()
    }
    before = {name: each._version for name, each in call.items() if torch.is_tensor(each)}
    getattr(turnout, operation)(**call)
    assert {
        name for name, version in before.items() if call[name]._version > version
    } == call.keys() & WRITTEN


@pytest.mark.parametrize("operation", CALLS)
def test_an_argument_whose_storage_was_freed_is_refused(device, operation):
    call = CALLS[operation](device)
    for name in (name for name, each in call.items() if torch.is_tensor(each)):
        freed = call[name].clone()
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match=f"{name} has a storage of 0 bytes"):
            getattr(turnout, operation)(**call | {name: freed})


@pytest.mark.gpu
@pytest.mark.parametrize("operation", CALLS)
def test_one_argument_on_another_device(operation):
    call = CALLS[operation]("cuda")
    for name in (name for name, each in call.items() if isinstance(each, torch.Tensor | Weight)):
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            getattr(turnout, operation)(**call | {name: call[name].to("cpu")})
