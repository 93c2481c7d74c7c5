"""`turnout serve` over the real engine, with random weights. tests/serve has what needs no model."""

import concurrent.futures
import contextlib
import json
import re
import signal
import subprocess
import sys
import threading

import openai
import pytest
import torch
import transformers

import turnout
from models.support import DEVICES, edited, load_stock
from serve.support import TEXT, USER, byte_tokenizer, chat, raw_request, serving, wait_until
from turnout._serve.engine import start_engine
from turnout.checkpoint.loader import Checkpoint
from turnout.cli import options as cli_options

# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

SIZES = {"attentive": True, "vocab_size": 320, "max_position_embeddings": 131072}


@contextlib.contextmanager
def serving_model(model, tokenizer, cache_tokens=1024, **limits):
    with (
        contextlib.closing(start_engine(model, tokenizer, cache_tokens)) as engine,
        serving(engine, tokenizer, model.generation_config, **limits) as site,
    ):
        yield site
        wait_until(lambda: engine.free_pages == engine.total_pages and not engine.waiting)


@pytest.fixture(scope="module", params=DEVICES)
def model(saved, request):
    return turnout.from_pretrained(saved("granitemoe", **SIZES)[0], device=request.param, dtype=torch.float16)


@pytest.fixture(scope="module")
def site(model):
    with serving_model(model, byte_tokenizer(), stall_seconds=1) as site:
        yield site


def complete(site, prompt="Once", **options):
    return site.client.completions.create(model="tiny", prompt=prompt, **options).choices


def favouring(site, text):
    return {str(token): 100 for token in site.tokenizer.encode(text)}


def test_prompts_that_overfill_the_cache_and_end_early_are_all_answered(site):
    def ask(number):
        prompt = [number] * 200
        if number % 2:
            return complete(site, prompt, stop="a" * 40, logit_bias=favouring(site, "a"))[0].finish_reason
        request = raw_request({"prompt": prompt, "stream": True, "ignore_eos": True})
        with site.connect(request) as connection, connection.makefile("rb") as lines:
            return next("dropped" for line in lines if line.startswith(b"data: "))

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == ["dropped", "stop"] * 6
    wait_until(lambda: site.engine.free_pages == site.engine.total_pages)


def test_echoed_log_probabilities_are_the_models(site, saved):
    prompts = [list(range(40, 70)), [90, 33, 51]]
    stock = load_stock(saved("granitemoe", **SIZES)[0])
    for limit in (0, 1):
        choices = complete(site, prompts, echo=True, logprobs=1, max_tokens=limit)
        for prompt, choice in zip(prompts, choices, strict=True):
            expected = stock(torch.tensor([prompt])).logits[0].log_softmax(-1)
            found, count = choice.logprobs, len(prompt)
            assert (len(found.tokens), found.token_logprobs[0], found.top_logprobs[0]) == (
                count + limit,
                None,
                None,
            )
            assert found.token_logprobs[1:count] == pytest.approx(
                expected[range(count - 1), prompt[1:]].tolist(), abs=0.05
            )
            best = [max(each.values()) for each in found.top_logprobs[1:]]
            assert best == pytest.approx(expected.amax(-1).tolist()[: len(best)], abs=0.05)
            assert choice.text.startswith("".join(found.tokens[:count]))
            assert found.text_offset[:count] == list(range(count))


def test_seeds_repeat_and_choices_differ(site):
    first, again = (
        [each.text for each in complete(site, n=2, seed=1, temperature=1, max_tokens=8)] for _ in "ab"
    )
    assert first == again
    assert first[0] != first[1]


def test_an_end_token_at_the_limit_is_a_stop(site):
    [choice] = complete(site, max_tokens=1, logit_bias=favouring(site, "<|eos|>"))
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_a_random_model_is_held_to_a_schema(site):
    schema = {
        "type": "object",
        "properties": {"x": {"enum": ["é", 2]}},
        "required": ["x"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    found = chat(site.client, True, tools=tools, tool_choice=tools[0], temperature=1)
    assert found[2] in ([("f", {"x": "é"})], [("f", {"x": 2})])
    found = chat(
        site.client, False, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )
    assert json.loads(found[1]) in ({"x": "é"}, {"x": 2})


def test_nan_logits_are_an_error(site, model):
    with model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * torch.nan):
        with pytest.raises(openai.InternalServerError, match="not finite"):
            complete(site)
        with pytest.raises(openai.APIError, match="not finite"):
            chat(site.client, True)
    assert complete(site, max_tokens=1)


def test_health_fails_while_a_step_hangs(site, model):
    released = threading.Event()
    # A step of one token would replay a CUDA graph, which calls no hook.
    with (
        model.lm_head.register_forward_hook(lambda *_: released.wait(30) and None),
        site.connect(raw_request({"prompt": "Once", "max_tokens": 1})),
    ):
        wait_until(lambda: site.send("/health")[0] == 503)
        released.set()
    assert site.send(TEXT, {"prompt": "a", "max_tokens": 1})[0] == site.send("/health")[0] == 200


def test_the_command_serves_on_loopback_and_runs_remote_code_only_when_asked(saved, tmp_path, monkeypatch):
    folder = edited(saved("granitemoe", **SIZES)[0], tmp_path, {"auto_map": {"AutoConfig": "theirs.Config"}})
    tokenizer = byte_tokenizer()
    tokenizer.init_kwargs["auto_map"] = {"AutoTokenizer": [None, "theirs.Tokenizer"]}
    tokenizer.save_pretrained(folder)
    (folder / "theirs.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Tokenizer(transformers.PreTrainedTokenizerFast): pass"
    )
    monkeypatch.setenv("TURNOUT_API_KEY", "secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = [sys.executable, "-m", "turnout", "serve", folder, "--cache-tokens", "512"]
    command += ["--served-model-name", "tiny", "--port"]
    with subprocess.Popen([*command, "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith(("Serving", "error")))
            address, port = re.search(r"(http://127\.0\.0\.1:(\d+)/v1), with a context of 512", line).groups()
            client = openai.OpenAI(base_url=address, api_key="secret")
            answer = client.chat.completions.create(model="tiny", messages=USER, max_tokens=3)
            assert answer.usage.completion_tokens == 3
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
            with pytest.raises(openai.PermissionDeniedError):
                client.models.list(extra_headers={"Host": "page.example"})
            second = subprocess.run([*command, port], capture_output=True, text=True)
            assert (second.returncode, "Address already in use" in second.stderr) == (2, True)
        finally:
            process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert not (tmp_path / "ran").exists()

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    assert type(cli_options.tokenizer(Checkpoint(folder), trust_remote_code=True)).__name__ == "Tokenizer"
    assert (tmp_path / "ran").exists()
