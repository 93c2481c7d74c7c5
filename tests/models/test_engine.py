"""The server's engine without HTTP. On a GPU its steps are CUDA graphs, and overlap with the scheduler."""

import asyncio
import contextlib
import types

import pytest
import tokenizers
import torch
import transformers

import turnout
from models.support import DEVICES, load_stock
from models.test_generation import OPTIONS, PROMPTS, assert_greedy
from turnout._serve import engine


def test_tokens_are_drawn_by_their_probabilities():
    sampler, count = engine._sampler(transformers.GenerationConfig()), 4000
    options = [{"temperature": 0.5, "top_p": 0.9, "seed": 1}] * count
    states = (
        types.SimpleNamespace(logit_processor_kwargs=each, position_offset=n)
        for n, each in enumerate(options)
    )
    requests = [types.SimpleNamespace(state=state, has_new_token=True) for state in states]
    arguments = sampler.prepare_tensor_args(requests, torch.zeros(3, count, dtype=torch.int32))
    logits = torch.tensor([0.04, 0.6, 0.11, 0.25]).log() / 2
    frequencies = sampler(None, logits.repeat(count, 1), arguments).argmax(1).bincount(minlength=4) / count
    assert frequencies[0] == 0
    assert torch.allclose(frequencies, torch.tensor([0, 0.6, 0.11, 0.25]) / 0.96, atol=0.025)


@pytest.mark.parametrize("device", DEVICES)
def test_requests_keep_their_own_sampling_while_others_are_dropped(saved, device):
    folder, _ = saved("gpt_oss", attentive=True, **OPTIONS["gpt_oss"])
    numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=numbers)

    def start(prompt, count=12, temperature=0.0, top_p=1.0, seed=0):
        return engine.Generation(
            running, prompt, engine.Sampling(count, temperature, top_p, seed, ()), None, False
        )

    async def tokens_of(generation):
        text = ""
        while (delta := await generation.queue.get()) is not None:
            text += delta
        return [int(word) for word in text.split()]

    async def dropped(length):
        """Some go just as a step in flight fills their page."""
        generation = start([7] * length, 200)
        await generation.queue.get()
        generation.cancel()

    async def everything():
        greedy = [start(prompt) for prompt in PROMPTS] + [start(PROMPTS[0], temperature=2.0, top_p=0.0)]
        sampled = [start(PROMPTS[1], temperature=1.0, seed=seed) for seed in (1, 1, 2)]
        await asyncio.gather(*map(dropped, range(252, 257)))
        return await asyncio.gather(*map(tokens_of, greedy + sampled))

    model = turnout.from_pretrained(folder, device=device)
    with contextlib.closing(engine.Engine(model, tokenizer, 8192)) as running:
        *greedy, first, again, other = asyncio.run(asyncio.wait_for(everything(), 120))
        assert running.is_alive()
        assert bool(running.manager.batch_processor.use_async_batching) == (device == "cuda")
    with torch.no_grad():
        assert_greedy(load_stock(folder, torch.float32), [*PROMPTS, PROMPTS[0]], greedy, 12)
    assert first[:4] == again[:4] != other[:4]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ending", "attention"), [("stop", None), ("drop", None), ("stop", "eager")])
def test_evicted_requests_resume_though_none_finishes_by_itself(saved, device, ending, attention):
    folder, _ = saved("mixtral", attentive=True)
    numbers = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=numbers)
    # Each outgrows its first page, and six cannot all have a second.
    prompts = torch.randint(2, 64, (6, 250), generator=torch.Generator().manual_seed(0)).tolist()
    count = 12

    async def answer(prompt):
        generation = engine.Generation(running, prompt, engine.Sampling(700, 0, 1, 0, ()), None, False)
        text = ""
        while len(text.split()) < count:
            text += await generation.queue.get()
        if ending == "drop":
            generation.cancel()
        else:
            generation.sampling = engine.Sampling(700, 0, 1, 0, [" "])
            while await generation.queue.get() is not None:
                pass
        return [int(word) for word in text.split()[:count]]

    async def everything():
        return await asyncio.gather(*map(answer, prompts))

    model = turnout.from_pretrained(folder, device=device, attn_implementation=attention)
    with contextlib.closing(engine.Engine(model, tokenizer, 1024)) as running:
        answers = asyncio.run(asyncio.wait_for(everything(), 60))
    with torch.no_grad():
        assert_greedy(load_stock(folder, torch.float32), prompts, answers, count)
