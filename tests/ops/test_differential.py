"""Seeded random problems on every kernel, against the oracles. `--cases` says how many."""

import contextlib
import dataclasses
import functools
import random

import pytest
import torch

import attention_oracle
import oracle
from ops import test_routed_token, test_short_mla
from ops.attention_cases import AttentionCase, IndexerCase
from ops.attention_harness import assert_attends, assert_equal
from ops.cases import ACTIVATIONS, DTYPES, FORMATS, GATE_LAYOUTS, VARIANTS, Case
from ops.harness import LAYOUTS, assert_accurate
from ops.linear_harness import STEPS, LinearCase, LinearTarget
from ops.rope_harness import Rope, check_rope_attention, check_rope_write_mla

SEEDS_PER_TEST = 25


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("cases")
    runs = [range(first, min(first + SEEDS_PER_TEST, count)) for first in range(0, count, SEEDS_PER_TEST)]
    metafunc.parametrize("seeds", runs, ids=lambda seeds: f"from{seeds.start}")


class Dice(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        self.number, self.device, self.story = seed, device, [f"seed {seed}"]

    def pick(self, *choices):
        return self.choice(choices)

    def size(self, on_cpu, on_gpu, least=1):
        """Small more often than large, and often beside a power of two."""
        most = on_gpu if self.device == "cuda" else on_cpu
        size = round(most ** self.random())
        if self.random() < 0.3:
            size = (1 << size.bit_length() - 1) + self.pick(-1, 0, 1)
        return min(max(size, least), most)

    def input_precision(self):
        draw = self.random()
        if draw > 0.8 and self.device == "cpu":
            return "int8"
        return "fp8" if draw < 0.2 else "native"

    def laid_out(self, name, values, layouts=tuple(LAYOUTS)):
        if not torch.is_tensor(values) or values.numel() == 0 or self.random() < 0.7:
            return values
        layout = self.choice(layouts)
        self.story.append(f"{name} {layout}")
        return LAYOUTS[layout](values)

    def spoil(self, name, values, *bad):
        if values.numel() and self.random() < 0.3:
            self.story.append(f"bad {name}")
            for _ in range(1 + values.numel() // 20 % 8):
                values.view(-1)[self.randrange(values.numel())] = self.choice(bad)


def _moe(dice, targets):
    format, experts = dice.choice(FORMATS * 3 + VARIANTS), dice.size(12, 300)
    step = {"dense": 8, "nvfp4": 16}.get(format, 32) if dice.random() < 0.2 else 32
    activation = dice.choice(ACTIVATIONS)
    case = Case(
        format,
        tokens=dice.size(40, 1500),
        experts=experts,
        top_k=min(dice.size(4, 10), experts),
        hidden=32 + step * dice.size(8, 40),
        intermediate=32 + step * dice.size(8, 24),
        dtype=dice.pick(*DTYPES),
        activation=activation,
        gate_layout=dice.choice(GATE_LAYOUTS[: 2 if activation == "swiglu_oai" else 3]),
        bias=dice.pick(False, True),
        limit=dice.pick(None, None, 1.5),
        input_precision=dice.input_precision(),
    )
    problem = case.build(dice.device, dice.number)
    dice.spoil("ids", problem.ids, -1, experts, 2**31 - 1)
    cuts = {
        name: (dice.randrange(size), size) for name in ("tp", "ep") if (size := dice.pick(1, 1, 1, 2, 3)) > 1
    }
    options = {"gate_input": dice.random() < 0.2, "batch_invariant": dice.random() < 0.1}
    dice.story += [str(case), str(cuts), str(options)]
    problem = problem._replace(
        x=dice.laid_out("x", problem.x),
        experts=problem.experts.shard(**cuts) if cuts else problem.experts,
        ids=dice.laid_out("ids", problem.ids.to(dice.pick(torch.int32, torch.int64))),
        gates=dice.laid_out("gates", problem.gates.to(dice.pick(torch.float32, problem.x.dtype))),
    )
    expected = oracle.moe(*problem, gate_input=options["gate_input"])
    for target in _each(dice, targets):
        with contextlib.suppress(pytest.skip.Exception):
            actual = target.run(problem, **options)
            if expected.any():
                assert_accurate(actual, expected, problem.experts)
            else:
                assert (actual == 0).all()


def _each(dice, targets):
    for target in targets:
        dice.story.append(f"on {target}")
        yield target
        dice.story.pop()


def _batch(dice):
    """The fields that attention's cases and the indexer's share."""
    max_queries, longest = dice.pick(1, 1, 4, dice.size(20, 300)), dice.size(200, 6000)
    queries = [dice.randint(dice.random() > 0.1, max_queries) for _ in range(dice.size(4, 12))]
    return {
        "requests": tuple((each, max(0, each + dice.randint(-1, longest))) for each in queries),
        "page_size": dice.pick(1, 16, 64, dice.size(100, 300)),
        "padding": (dice.pick(0, 0, 1), dice.pick(0, 1, 5)),
    }


def _disturbed(dice, call):
    caches = call.keys() & {"k_cache", "v_cache", "cache"}
    pages, page_size = call[min(caches)].shape[:2]
    name, end = ("indices", pages * page_size) if "indices" in call else ("block_table", pages)
    dice.spoil(name, call[name], -1, end, 2**31 - 1)
    cache_layouts = ("padded", "every_other", "swapped")
    return {
        name: dice.laid_out(name, value, cache_layouts) if name in caches else dice.laid_out(name, value)
        for name, value in call.items()
    }


def _attention(dice, targets):
    operation = dice.pick("attention", "attention", "mla", "sparse_mla")
    shared = {"dtype": dice.pick(*DTYPES), "sinks": dice.pick(False, True), **_batch(dice)}
    if operation == "attention":
        kv_heads, odd = dice.size(3, 8), 16 * dice.randint(1, 16)
        dims = dice.pick((64, 64), (128, 128), (192, 128), (256, 256), (odd, odd))
        case = AttentionCase(
            operation,
            heads=kv_heads * dice.size(5, 20),
            kv_heads=kv_heads,
            key_dim=dims[0],
            value_dim=dims[1],
            format=dice.pick("plain", "plain", "e4m3", "e4m3_heads"),
            window=dice.pick(None, dice.size(200, 6000)),
            softcap=dice.pick(None, None, 3.0),
            spread=dice.pick(1.0, 4.0),
            **shared,
        )
        if dice.random() < 0.3:
            requests = tuple(
                (queries, dice.pick(keys, keys, queries // 2)) for queries, keys in case.requests
            )
            case = case.but(causal=False, window=None, requests=requests)
    else:
        latent = dice.pick(512, 512, 256)
        case = AttentionCase(
            operation,
            heads=dice.size(8, 130),
            kv_heads=1,
            key_dim=latent + dice.pick(64, 64, 0),
            value_dim=latent,
            format=dice.pick("plain", "e4m3", "grouped" if latent == 512 else "plain"),
            top_k=dice.size(100, 2100),
            **shared,
        )
    dice.story.append(str(case))
    call = _disturbed(dice, case.build(dice.device, dice.number))
    expected, is_invariant = case.answer(call), dice.random() < 0.3
    for target in _each(dice, targets):
        with contextlib.suppress(pytest.skip.Exception):
            target.check(call, expected)
            if is_invariant:
                assert_attends(target.run(call | {"batch_invariant": True}), expected, call)


def _indexer(dice, targets):
    half = dice.pick(*DTYPES)
    q_dtype, key_dtype = dice.pick((half, half), (half, "e4m3"), ("e4m3", "e4m3"))
    case = IndexerCase(q_dtype=q_dtype, key_dtype=key_dtype, **_batch(dice))
    case = dataclasses.replace(case, heads=dice.pick(32, 64, dice.size(8, 70)), dim=dice.pick(128, 128, 48))
    top_k = dice.size(100, 2100)
    dice.story += [str(case), f"top_k={top_k}"]
    call = _disturbed(dice, case.build(dice.device, dice.number))
    scores = case.answer(call)
    positions = attention_oracle.best_positions(scores, top_k)
    for target in _each(dice, targets):
        with contextlib.suppress(pytest.skip.Exception):
            assert_equal(target.scores(call), scores, call, "scores")
            assert_equal(target.top_k(call, top_k, positions=True), positions, call, "positions")


def _linear(dice, targets, many_tokens=False):
    format = dice.choice((*FORMATS, "dense", "transposed") * 3 + VARIANTS)
    unit = {"dense": 8, "transposed": 8, "nvfp4": 16}.get(format, 32) if dice.random() < 0.2 else 32
    case = LinearCase(
        format,
        tokens=dice.size(20, 200),
        rows=dice.size(100, 7000),
        columns=unit * dice.size(12, 140),
        dtype=dice.pick(*DTYPES),
        fp32_out=dice.random() < 0.2,
    )
    if many_tokens:
        case = case.but(format="dense", tokens=dice.randint(600, 2000), rows=dice.randint(2800, 5000))
    if dice.random() < 0.2:
        case = case.but(matrices=dice.size(4, 20), rows=min(case.rows, 300))
    else:
        case = case.but(bias=dice.pick(False, True), step=dice.choice(STEPS))
    names = {"norm": ["normed"], "add_norm": ["summed", "normed"], "add_two_norm": ["summed"]}.get(
        case.step, []
    )
    outputs = [name for name in names if dice.random() < 0.5]
    options = {"batch_invariant": dice.random() < 0.1}
    dice.story += [str(case), str(outputs), str(options)]
    call = {name: dice.laid_out(name, value) for name, value in case.build(dice.device, dice.number).items()}
    expected = oracle.linear(**call)
    for target in _each(dice, targets):
        written = {name: dice.laid_out(name, torch.full_like(call["x"], torch.nan)) for name in outputs}
        with contextlib.suppress(pytest.skip.Exception):
            target.check(call | options | written, expected)


def _rope(dice, dim):
    return Rope(
        rotary_dim=dice.pick(dim, 16 * dice.randint(1, dim // 16)),
        interleaved=dice.pick(False, True),
        table=dice.pick(torch.float32, *DTYPES.values()),
        positions=dice.pick(None, torch.int32, torch.int64),
        norms=dice.pick("", "q", "k", "qk"),
    )


def _rope_attention(dice, targets):
    """Most are calls of a few tokens, and run without the rotation too."""
    kv_heads, dim, batch = (
        dice.size(3, 8),
        dice.pick(64, 64, 128, 128, 16 * dice.randint(1, 16)),
        _batch(dice),
    )
    if dice.random() < 0.7:
        batch["requests"] = tuple((min(queries, 2), keys) for queries, keys in batch["requests"][:3])
        batch["padding"] = dice.pick((0, 0), (1, 1))
    case = AttentionCase(
        heads=kv_heads * dice.size(5, 40),
        kv_heads=kv_heads,
        key_dim=dim,
        value_dim=dim,
        dtype=dice.pick(*DTYPES),
        format=dice.pick(*["plain"] * 4, "e4m3", "e4m3_heads"),
        window=dice.pick(None, dice.size(200, 6000)),
        sinks=dice.pick(False, True),
        **batch,
    )
    rope = _rope(dice, dim)
    dice.story += [str(case), str(rope)]
    call = rope.attention(case, dice.device, dice.number)
    dice.spoil("slots", call["slots"], -1, len(call["k_cache"]) * case.page_size, 2**31 - 1)
    call, plain = _disturbed(dice, call), _disturbed(dice, case.build(dice.device, dice.number))
    expected = case.answer(plain)
    for target in _each(dice, targets):
        with contextlib.suppress(pytest.skip.Exception):
            target.check(plain, expected)
            check_rope_attention(target, call)


def _rope_write_mla(dice):
    format = dice.pick("plain", "e4m3", "grouped")
    sizes = {"tokens": dice.size(20, 300), "heads": dice.size(8, 130)}
    if format != "grouped":
        sizes |= {"latent": 16 * dice.randint(1, 28), "rope": 16 * dice.randint(1, 8)}
    rope, dtype = _rope(dice, sizes.get("rope", 64)), dice.pick(*DTYPES)
    dice.story += [f"{format}, {dtype}, {sizes}", str(rope)]
    call = rope.mla(dice.device, format, dtype, **sizes, seed=dice.number)
    check_rope_write_mla(
        {name: each if name == "cache" else dice.laid_out(name, each) for name, each in call.items()}
    )


def _short_mla(dice):
    lengths = [dice.size(1, 7000) for _ in range(dice.randint(1, 4))]
    lengths.insert(dice.randint(0, len(lengths)), None)
    rope = Rope(interleaved=dice.pick(False, True), norms="k", positions=dice.pick(torch.int32, torch.int64))
    options = {"heads": dice.size(1, 16), "page_size": dice.size(1, 300), "dtype": dice.pick(*DTYPES)}
    dice.story.append(f"{lengths}, {options}, {rope}")
    test_short_mla.check(test_short_mla.build(lengths, rope=rope, **options))


def _routed_token(dice):
    experts = dice.size(1, 128)
    sizes = {"experts": experts, "top_k": min(dice.size(1, 16), experts), "hidden": 32 * dice.size(1, 96)}
    case = Case(dice.choice(FORMATS), tokens=1, intermediate=64, dtype=dice.pick(*DTYPES), **sizes)
    options = {name: dice.pick(False, True) for name in ("has_residual", "has_bias", "normalize")}
    if dice.pick(False, True):
        case = dataclasses.replace(case, format="dense", dtype="bf16")
        options["shared"] = dataclasses.replace(case, experts=1, top_k=1, intermediate=32 * dice.size(1, 100))
    dice.story.append(f"{case}, {options}")
    assert test_routed_token.attempt(case, **options)


def _try_each(seeds, device, *problems):
    """A kernel may refuse a problem, which the harness reports as a skip. The portable ones may not."""
    failures = []
    for seed in seeds:
        dice = Dice(seed, device)
        try:
            problems[seed % len(problems)](dice)
        except (Exception, pytest.fail.Exception) as failure:
            failures.append(f"{'; '.join(dice.story)}\n  {type(failure).__name__}: {failure}")
    assert not failures, "\n".join(failures[:5])


def test_random_problems(device, targets, attention_targets, seeds):
    moe = functools.partial(_moe, targets=targets[1:])
    attention, indexer = (
        functools.partial(each, targets=attention_targets) for each in (_attention, _indexer)
    )
    _try_each(seeds, device, moe, moe, attention, attention, indexer)


def test_random_linear_layers_and_rotations(device, linear_targets, attention_targets, seeds):
    linear = functools.partial(_linear, targets=linear_targets[1:])
    rope = functools.partial(_rope_attention, targets=attention_targets)
    _try_each(seeds, device, linear, linear, linear, linear, rope, rope, rope, _rope_write_mla)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_random_short_steps(seeds):
    _try_each(seeds, "cuda", _short_mla, _routed_token)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_random_linear_layers_of_many_tokens(seeds):
    _try_each(seeds, "cuda", functools.partial(_linear, targets=[LinearTarget("cuda")], many_tokens=True))
