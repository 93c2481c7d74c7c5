"""Seeded random problems on every kernel, against the oracles. `--cases` says how many."""

import contextlib
import dataclasses
import random

import pytest
import torch

import attention_oracle
import oracle
from ops.attention_cases import AttentionCase, IndexerCase
from ops.attention_harness import assert_equal
from ops.cases import ACTIVATIONS, DTYPES, FORMATS, GATE_LAYOUTS, VARIANTS, Case
from ops.harness import LAYOUTS, assert_accurate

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
    expected = case.answer(call)
    for target in _each(dice, targets):
        with contextlib.suppress(pytest.skip.Exception):
            target.check(call, expected)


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


def test_random_problems(targets, attention_targets, seeds):
    """A kernel may refuse a problem, which the harness reports as a skip. The portable ones may not."""
    failures = []
    for seed in seeds:
        dice = Dice(seed, targets[0].device)
        try:
            if seed % 5 < 2:
                _moe(dice, targets[1:])
            else:
                (_attention if seed % 5 < 4 else _indexer)(dice, attention_targets)
        except (Exception, pytest.fail.Exception) as failure:
            failures.append(f"{'; '.join(dice.story)}\n  {type(failure).__name__}: {failure}")
    assert not failures, "\n".join(failures[:5])
