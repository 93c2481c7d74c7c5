"""The engines without HTTP, against transformers' own model in fp32."""

import contextlib
import functools
import math
import os
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import turnout
from models.engines import Client, at_once, eventually, running, stepped_logits
from models.support import CONFIGS, DEVICES, load_stock
from models.test_generation import KINDS, OPTIONS, PROMPTS, TOKENS, assert_greedy
from turnout._serve.engine import start_engine
from turnout._serve.fallback import GenerateQueue
from turnout._serve.interface import ParameterError, Sampling
from turnout._serve.loop import StepLoop
from turnout.integrations.transformers.paged_model import PagedModel

MODES = ["plain", "ahead", "queue"]
NO_TOKENIZER = types.SimpleNamespace(eos_token_id=None, get_vocab=dict)


@pytest.fixture(scope="module")
def load(saved):
    """load(family, device) -> (the model on Turnout, the stock one in fp32 on the CPU)."""

    @functools.cache
    def both(family, device="cpu", attention=None, **config):
        folder, _ = saved(family, attentive=True, **OPTIONS.get(family, {}) | config)
        exact = load_stock(folder, torch.float32, attn_implementation="eager").requires_grad_(False)
        return turnout.from_pretrained(folder, device=device, attn_implementation=attention), exact

    return both


@torch.no_grad()
def assert_logprobs(exact, clients, share=0.8):
    """This share of the logprobs is near the fp32 model's: a near tie changes an expert or a chosen key."""
    errors = []
    for client in clients:
        tokens = client.prompt + [token for token in client.tokens if token is not None]
        expected = exact(torch.tensor([tokens])).logits[0].float().log_softmax(1)
        given = client.outputs[0].prompt_logprobs
        given = [None] * (len(client.prompt) - 1) if given is None else given
        given = given + [output.logprobs for output in client.outputs if output.token is not None]
        for row, token, logprobs in zip(expected[:-1], tokens[1:], given, strict=True):
            if logprobs is not None:
                ids, values = map(torch.tensor, zip((token, logprobs.logprob), *logprobs.top, strict=True))
                best = (values[1:] - row.topk(len(logprobs.top)).values).abs().sum()
                errors.append(((values - row[ids]).abs().mean() + best / len(values)) / row.std())
    assert torch.stack(errors).isfinite().all()
    assert torch.stack(errors).quantile(share) < 0.08


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "mode"), [*((each, "ahead") for each in CONFIGS), *((each, "plain") for each in KINDS)]
)
def test_answers_through_chunks_and_preemption(load, family, mode, device):
    model, exact = load(family, device)
    # Short prompts let all in, and their answers then outgrow the cache.
    prompts = [prompt[:6] for prompt in PROMPTS[1:]] + PROMPTS[::2]
    with running(model, mode, cache_tokens=56) as engine:
        engine._pool.release = release = mock.Mock(wraps=engine._pool.release)
        with at_once(engine):
            clients = [Client(engine, prompt, 18, logprobs=3) for prompt in prompts]
        answers = [client.tokens for client in clients]
    assert release.call_count > len(clients), "none was preempted"
    assert_greedy(exact, prompts, answers, 18)
    assert_logprobs(exact, clients)


@pytest.mark.parametrize("device", DEVICES)
def test_unequal_numbers_of_windowed_and_full_layers(load, device):
    config = {"use_sliding_window": True, "sliding_window": 5, "num_hidden_layers": 3}
    model, exact = load("qwen2_moe", device, **config)
    with running(model, "ahead") as engine:
        assert engine._model.windows == [5, 5, None]
        assert_logprobs(exact, [Client(engine, prompt, logprobs=2) for prompt in PROMPTS])


def test_layer_types_count_only_where_the_model_reads_them(load):
    model, exact = load("mixtral", layer_types=("full_attention",) * 2, sliding_window=5)
    with running(model) as engine:
        assert_logprobs(exact, [Client(engine, PROMPTS[0], logprobs=2)])


@pytest.mark.parametrize("mode", ["plain", "queue"])
def test_the_openmp_team_of_the_thread_that_starts_an_engine_ends(load, mode):
    model, _ = load("mixtral")

    def start():
        torch.set_num_threads(2)
        others = set(os.listdir("/proc/self/task"))
        torch.ones(1 << 20)
        (member,) = set(os.listdir("/proc/self/task")) - others
        with running(model, mode):
            eventually(lambda: member not in os.listdir("/proc/self/task"))
        assert torch.get_num_threads() == 2
        assert torch.ones(1 << 20).sum() == 1 << 20

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(start).result()
    finally:
        torch.set_num_threads(threads)


def test_windowed_layers_hold_only_their_window(load):
    held = []
    with running(load("gpt_oss")[0], cache_tokens=256) as engine:
        engine.submit([5], Sampling(101), lambda _: held.append(engine.total_pages - engine.free_pages))
        eventually(lambda: len(held) == 101)
    # In pages of 4: 100 keys, and a window of 9.
    assert held[-2:] == [25 + 3, 0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", KINDS)
def test_prefixes_are_shared_within_a_step_and_after_it(load, family, device):
    model, exact = load(family, device)
    prompt, other = TOKENS[0].tolist(), TOKENS[1].tolist()
    with running(model, "ahead", cache_tokens=256, step_tokens=64) as engine:
        with at_once(engine):
            clients = [Client(engine, prompt, logprobs=2) for _ in range(3)]
        later = [prompt + clients[0].tokens + [7], prompt[:22] + other[:9], other[:4] + prompt[4:]]
        clients += [Client(engine, each, logprobs=2).wait() for each in later]
        assert [client.wait().outputs[0].cached_tokens for client in clients] == [0, 36, 36, 48, 20, 0]
    for client in clients:
        assert_logprobs(exact, [client], share=0.5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_prompt_logprobs(load, monkeypatch, mode, device):
    for module in ("scheduler", "fallback"):
        monkeypatch.setattr(f"turnout._serve.{module}.MAX_SCORED_TOKENS", 7)
    model, exact = load("granitemoe", device, logits_scaling=0.5)
    with running(model, mode) as engine:
        Client(engine, PROMPTS[0]).wait()
        with at_once(engine):
            growing = Client(engine, [9] * 14, 30, logprobs=0)
            clients = [Client(engine, each, n % 3, prompt_logprobs=n) for n, each in enumerate(PROMPTS)]
        assert_logprobs(exact, [growing, *clients])
    for count, client in enumerate(clients):
        first, *others = client.outputs
        assert [len(each.top) for each in first.prompt_logprobs] == [count] * (len(client.prompt) - 1)
        assert all(output.prompt_logprobs is None for output in others)
    assert [(output.token, output.finish_reason) for output in clients[0].outputs] == [(None, "length")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_how_a_request_ends(load, mode, device):
    def ending(count, **options):
        client = Client(engine, [5, 6], count, **options)
        return client.tokens, client.outputs[-1].finish_reason

    with running(load("mixtral", device)[0], mode, end_tokens=[3]) as engine:
        assert ending(4, logit_bias={3: 100}) == ([3], "stop")
        assert ending(1, logit_bias={3: 100}) == ([3], "stop")
        assert ending(3, logit_bias={3: 100}, ignore_eos=True) == ([3, 3, 3], "length")
        assert ending(3, logit_bias={3: 100, 8: 50}, min_tokens=2) == ([8, 8, 3], "stop")
        assert ending(5, logit_bias={9: 100, 8: 50}, min_tokens=1, stop_token_ids=[9]) == ([8, 9], "stop")
        assert ending(62, logit_bias={8: 100}) == ([8] * 62, "length")


class Counting:
    """Allows only the token after the last, and fails at `breaks_at`."""

    def __init__(self, first, breaks_at=None):
        self._next, self._breaks_at = first, breaks_at

    def mask(self):
        if self._next == self._breaks_at:
            raise ValueError("too deep")
        return torch.tensor(
            [1 << self._next - 32 * n if self._next // 32 == n else 0 for n in range(2)]
        ).int()

    def accept(self, token):
        self._next = token + 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_grammars_and_penalties_see_every_token(load, mode, device):
    with running(load("mixtral", device)[0], mode, end_tokens=[36]) as engine:
        with at_once(engine):
            counting = Client(engine, [5], grammar=Counting(29), temperature=1.0, top_k=2, min_tokens=12)
            broken = Client(engine, [5], grammar=Counting(7, breaks_at=9))
            fresh = Client(engine, [5], 20, repetition_penalty=1000, presence_penalty=2, ignore_eos=True)
        assert counting.tokens == list(range(29, 37))
        assert [output.token for output in broken.wait().outputs] == [7, 8, None]
        assert "too deep" in broken.outputs[-1].error
        assert len(set(fresh.tokens)) == 20


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_gives_the_same_tokens_in_any_company(load, device):
    # So hot that the logits' last bits decide nothing.
    model, hot = load("gpt_oss", device)[0], {"temperature": 1000.0}
    with running(model, "queue") as engine:
        alone = Client(engine, [5, 6], 30, seed=1, **hot).tokens
    with running(model, "ahead", cache_tokens=32) as engine:
        clients = [Client(engine, [5, 6], 30, seed=seed, **hot) for seed in (None, None, -(2**70), 1, 1)]
        *others, first, second = (client.tokens for client in clients)
    assert first == second == alone
    assert len({tuple(each) for each in (*others, alone)}) == 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_nan_fails_only_its_own_request(load, mode, device):
    model, exact = load("gpt_oss", device)
    embedding = model.get_input_embeddings().weight.data
    prompts, kept = [prompt for prompt in PROMPTS if 1 not in prompt], embedding[1].clone()
    embedding[1] = torch.nan
    try:
        with running(model, mode, cache_tokens=256) as engine:
            with at_once(engine):
                bad = [Client(engine, [4, 1]), Client(engine, [1, 4], 0, prompt_logprobs=1)]
                good = [Client(engine, prompt, logprobs=1, logit_bias={1: -100}) for prompt in prompts]
            assert_logprobs(exact, good)
            for client in bad:
                (output,) = client.wait().outputs
                assert (output.token, output.finish_reason) == (None, "error")
                assert "not finite" in output.error
    finally:
        embedding[1] = kept


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt_oss", "glm_moe_dsa"])
def test_a_soak_with_shared_prefixes_and_cancellations(load, family, device):
    model, exact = load(family, device)
    draw, kept = random.Random(0), []
    with running(model, "ahead", cache_tokens=48) as engine:
        for _ in range(8):
            prompts = [TOKENS[draw.randrange(2), : draw.randint(1, 28)].tolist() for _ in range(5)]
            options = [{"logprobs": 1, "prompt_logprobs": draw.choice([None, None, 1])} for _ in prompts]
            clients = [
                Client(engine, a, draw.randint(2, 20), **b) for a, b in zip(prompts, options, strict=True)
            ]
            engine.cancel(clients.pop().id)
            dropped = clients.pop(draw.randrange(4))
            dropped.next()
            engine.cancel(dropped.id)
            kept += clients
        assert_logprobs(exact, kept)
    if device == "cpu":
        # A request that runs alone rounds alike, and so breaks near ties alike.
        alone = PagedModel(model, pages=2, page_size=48, context=48)
        assert_logprobs(
            lambda ids: types.SimpleNamespace(logits=stepped_logits(alone, ids[0], 8)[None]), kept, share=0.97
        )


@pytest.mark.gpu
@pytest.mark.parametrize("family", KINDS)
def test_a_step_waits_only_for_the_last_steps_tokens(load, family):
    options = {"temperature": 1.0, "top_p": 0.9, "min_p": 0.1, "seed": 1, "logit_bias": {3: 1}}
    options |= {"repetition_penalty": 1.1, "presence_penalty": 1, "logprobs": 2, "prompt_logprobs": 2}
    with running(load(family, "cuda")[0], "ahead") as engine:
        assert sorted(engine._runner._graphs) == [1, 2, 4, 6]
        torch.cuda.set_sync_debug_mode("error")
        try:
            clients = [Client(engine, prompt, grammar=Counting(3), **options) for prompt in PROMPTS]
            assert [client.tokens for client in clients] == [list(range(3, 15))] * len(PROMPTS)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("mode", MODES)
def test_a_failed_step_costs_only_its_requests_and_caches_nothing(load, mode):
    model, exact = load("gpt_oss")
    with running(model, mode) as engine:
        with model.model.layers[0].register_forward_pre_hook(mock.Mock(side_effect=MemoryError("full"))):
            assert "MemoryError: full" in Client(engine, PROMPTS[2]).wait().outputs[0].error
        engine.submit([5], Sampling(60), mock.Mock(side_effect=OSError))
        assert_logprobs(exact, [Client(engine, PROMPTS[2], logprobs=1)])


@pytest.mark.parametrize("mode", ["plain", "queue"])
def test_a_stall_shows_and_closing_answers_everyone(load, mode):
    model, entered, resume = load("mixtral")[0], threading.Event(), threading.Event()

    def stall(*_):
        entered.set()
        resume.wait(30)

    engine = (
        StepLoop(model, frozenset(), 64, 64, 1) if mode == "plain" else GenerateQueue(model, frozenset(), 64)
    )
    assert engine.stalled_seconds == 0
    with model.model.layers[0].register_forward_pre_hook(stall):
        clients = [Client(engine, [5], 60) for _ in range(3)]
        assert entered.wait(30)
        eventually(lambda: engine.stalled_seconds > 0.05)
        assert engine.waiting == 2
        engine.cancel(clients.pop().id)
        assert engine.waiting == 1
        threading.Timer(0.05, resume.set).start()
        engine.close()
    assert [client.wait().outputs[-1].error for client in clients] == ["The engine has stopped."] * 2
    assert (engine.stalled_seconds, engine.free_pages) == (math.inf, engine.total_pages)
    with pytest.raises(RuntimeError, match="has stopped"):
        Client(engine, [5])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "attention", "kind"),
    [("gpt_oss", None, StepLoop), ("deepseek_v3", None, StepLoop), ("gpt_oss", "eager", GenerateQueue)],
)
def test_start_engine_ignores_the_checkpoints_own_sampling(
    load, monkeypatch, family, attention, kind, device
):
    model, exact = load(family, device, attention)
    monkeypatch.setattr(model.generation_config, "suppress_tokens", list(range(60)))
    monkeypatch.setattr(model.generation_config, "eos_token_id", [*range(62), 64])
    with contextlib.closing(start_engine(model, NO_TOKENIZER, 1000)) as engine:
        assert (type(engine), engine.context, engine.end_tokens) == (kind, 1000, set(range(62)))
        clients = [Client(engine, prompt, ignore_eos=True) for prompt in PROMPTS]
        assert_greedy(exact, PROMPTS, [client.tokens for client in clients], 12)


def test_what_cannot_use_pages_is_queued(load, monkeypatch):
    def kind(model):
        with contextlib.closing(start_engine(model, NO_TOKENIZER, 64)) as engine:
            assert len(Client(engine, [5], 3).tokens) == 3
        return type(engine)

    latent, plain = load("deepseek_v3")[0], load("mixtral")[0]
    with latent.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *_: None):
        assert kind(latent) is GenerateQueue
    monkeypatch.setitem(plain.config.rope_parameters, "rope_type", "dynamic")
    assert kind(plain) is GenerateQueue


@pytest.mark.parametrize(
    ("param", "value"),
    [
        *(("prompt", each) for each in ([], [64], [-1], [2**40], [5] * 65)),
        *(("max_tokens", each) for each in (0, -1, 64)),
        *(("temperature", each) for each in (-1, math.nan, math.inf)),
        *(("logit_bias", each) for each in ({64: 1}, {3: 101}, {3: math.nan})),
        ("min_tokens", 13),
        ("top_p", 1.5),
        ("top_k", -1),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("repetition_penalty", 0),
        ("stop_token_ids", [64]),
        ("logprobs", 21),
        ("prompt_logprobs", -1),
    ],
    ids=lambda each: str(each)[:18],
)
def test_refusals_name_the_parameter(load, param, value):
    with (
        running(load("mixtral")[0]) as engine,
        pytest.raises(ParameterError, match=f"^{param} .*expected") as caught,
    ):
        Client(engine, **{"prompt": [5], param: value})
    assert caught.value.param == param
