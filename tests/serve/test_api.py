"""Requests and responses, as OpenAI's specification and its client have them."""

import json
import re

import openai
import pytest
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from serve.support import CHAT, CONTEXT, TEXT, USER, byte_tokenizer, chat, events
from turnout._serve.interface import Output, Sampling

# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_models(scripted):
    client = scripted(name="some/model").client
    assert [model.id for model in client.models.list()] == ["some/model"]
    assert client.models.retrieve("some/model").id == "some/model"
    with pytest.raises(openai.NotFoundError) as refusal:
        client.models.retrieve("other")
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")


def test_stop_strings_and_limits(scripted):
    script = "añb END not ENDING more"
    client = scripted(script).client
    for options, text, reason in [
        ({}, script, "stop"),
        ({"stop": ["more", "ENDI"]}, "añb END not ", "stop"),
        ({"stop": "more?"}, script, "stop"),
        ({"stop": "END", "extra_body": {"min_tokens": 10}}, "añb END not ", "stop"),
        ({"max_tokens": 4, "stop": "b!"}, "añb", "length"),
        ({"max_tokens": 4, "stop": "b"}, "añ", "stop"),
        ({"max_tokens": 2}, "a\N{REPLACEMENT CHARACTER}", "length"),
        ({"max_tokens": 25}, script, "stop"),
        ({"max_tokens": 30, "extra_body": {"ignore_eos": True}}, script, "length"),
    ]:
        choice = client.completions.create(model="tiny", prompt="Once", **options).choices[0]
        assert (choice.text, choice.finish_reason) == (text, reason)
        chunks = list(client.completions.create(model="tiny", prompt=[[5, 6]], stream=True, **options))
        assert "".join(chunk.choices[0].text for chunk in chunks) == text
        assert (chunks[-1].choices[0].finish_reason, chunks[-1].usage.prompt_tokens) == (reason, 2)


@pytest.mark.parametrize(("path", "body"), [(TEXT, {"prompt": "Weather?"}), (CHAT, {"messages": USER})])
def test_usage_comes_in_a_last_chunk_with_no_choices(scripted, path, body):
    site = scripted("fine")

    def stream(**options):
        return events(site.send(path, body | {"stream": True, "n": 2, "stream_options": options})[1])

    *chunks, last = stream(include_usage=True)
    assert (last["choices"], last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (
        [],
        8,
        10,
    )
    assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks)
    ends = [choice["index"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]]
    assert ends == [0, 1]
    assert all(chunk["usage"] for chunk in stream(include_usage=True, continuous_usage_stats=True))
    assert all(chunk["choices"] and "usage" not in chunk for chunk in stream(include_usage=False))


def test_lists_of_prompts_and_n(scripted):
    site = scripted("fine")
    body = {"prompt": ["a", "bc"], "n": 2, "best_of": 2, "echo": True, "seed": 7}
    answer = Completion.model_validate_json(site.send(TEXT, body)[1], strict=True)
    assert [(each.index, each.text) for each in answer.choices] == list(
        enumerate(["afine"] * 2 + ["bcfine"] * 2)
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 20)
    assert [request.sampling.seed for request in site.engine.requests] == [7, 8, 7, 8]


def test_log_probabilities(scripted):
    site = scripted("añ")
    body = {"messages": USER, "logprobs": True, "top_logprobs": 2}
    whole = (
        ChatCompletion.model_validate_json(site.send(CHAT, body)[1], strict=True).choices[0].logprobs.content
    )
    assert bytes(byte for each in whole for byte in each.bytes).decode() == "añ"
    assert [(each.token, each.logprob) for each in whole[1].top_logprobs] == [
        ("bytes:\\xc3", -0.5),
        ("&", -9999),
    ]
    chunks = map(ChatCompletionChunk.model_validate, events(site.send(CHAT, body | {"stream": True})[1])[1:])
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == whole

    found = site.client.completions.create(model="tiny", prompt="x", logprobs=0).choices[0].logprobs
    assert found.tokens == ["a", "bytes:\\xc3", "bytes:\\xb1", "<|eos|>"]
    assert (found.text_offset, found.top_logprobs[0]) == ([0, 1, 1, 2], {"a": -0.5})


def test_sampling_fields_reach_the_engine_and_others_are_accepted(scripted):
    site = scripted(
        defaults=transformers.GenerationConfig(do_sample=True, temperature=0.6, top_p=0.9, top_k=40)
    )
    harmless = {"service_tier": "auto", "prompt_cache_key": "k", "store": True, "user": "u", "metadata": {}}
    neutral = {"top_k": -1, "logprobs": False, "top_logprobs": 0, "echo": False, "best_of": 1, "stop": None}
    neutral |= {"functions": [], "bad_words": [], "add_generation_prompt": True}
    for path, body in [(TEXT, {"prompt": "Weather?"}), (CHAT, {"messages": USER})]:
        assert site.send(path, body | harmless | neutral)[0] == 200
        assert site.engine.requests[-1].sampling == Sampling(CONTEXT - 8, 0.6, 0.9, 40, stop_token_ids=[])
        fields = {"max_tokens": 9, "temperature": 0, "top_p": 0.5, "top_k": 20, "min_p": 0.1, "seed": -3}
        fields |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.05}
        fields |= {"logit_bias": {7: 2.5}, "min_tokens": 2, "ignore_eos": True, "stop_token_ids": [3]}
        assert site.send(path, body | fields)[0] == 200
        assert site.engine.requests[-1].sampling == Sampling(**fields)


def test_bad_requests_get_a_reason_and_the_server_stays_up(scripted):
    site, text, talk = scripted(), {"prompt": "a"}, {"messages": USER}
    tools = [{"type": "function", "function": {"name": "now"}}]

    def turn(**fields):
        return {"messages": [{"role": "assistant", **fields}]}

    for path, body, status, param, words in [
        (TEXT, b"{", 400, None, "not a JSON object"),
        (TEXT, b"[]", 400, None, "not a JSON object"),
        (TEXT, b"[" * 100_000, 400, None, "not a JSON object"),
        (TEXT, b'{"prompt": "\xff"}', 400, None, "not a JSON object"),
        (TEXT, {"prompt": "\ud800"}, 400, None, "not a JSON object"),
        (TEXT, {}, 400, "prompt", "Field required"),
        (TEXT, {"prompt": ""}, 400, "prompt", "no tokens"),
        (TEXT, {"prompt": []}, 400, "prompt", "no tokens"),
        (TEXT, {"prompt": [1, "a"]}, 400, "prompt", "expected a text"),
        (TEXT, {"prompt": [[1], [1, 320]]}, 400, "prompt", "token 320; expected 0 to 319"),
        (TEXT, {"prompt": [-1], "echo": True}, 400, "prompt", "token -1"),
        (TEXT, {"prompt": "a" * CONTEXT}, 400, "prompt", f"has {CONTEXT} tokens; .* context of {CONTEXT}"),
        (TEXT, text | {"max_tokens": CONTEXT}, 400, "prompt", f"max_tokens is {CONTEXT}"),
        (TEXT, text | {"max_tokens": 0}, 400, "max_tokens", "at least 1"),
        (TEXT, text | {"max_tokens": 2, "min_tokens": 3}, 400, "min_tokens", "expected 0 to 2"),
        (TEXT, text | {"temperature": float("nan")}, 400, "temperature", "finite"),
        (TEXT, text | {"stop": ""}, 400, "stop.0", "at least 1"),
        (TEXT, text | {"logprobs": 21}, 400, "logprobs", "20"),
        (TEXT, text | {"logit_bias": {"320": 1}}, 400, "logit_bias", "token 320"),
        (TEXT, text | {"logit_bias": dict.fromkeys(range(1025), 0)}, 400, "logit_bias", "at most 1024"),
        (TEXT, text | {"n": 0}, 400, "n", "1"),
        (TEXT, text | {"best_of": 3}, 400, "best_of", "only 1"),
        (TEXT, text | {"suffix": "z"}, 400, "suffix", "only ''"),
        (TEXT, text | {"generation_config": "{}"}, 400, "generation_config", "not supported"),
        (TEXT, text | {"model": "other"}, 404, "model", "model is 'other'; expected 'tiny'"),
        (CHAT, {"messages": []}, 400, "messages", "at least 1"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "messages.0", "0: content is missing"),
        (CHAT, turn(content=[{"type": "image_url"}]), 400, "messages.0.content.0.type", "'text'"),
        (CHAT, turn(audio={"id": "1"}), 400, "messages.0", "audio"),
        (CHAT, turn(reasoning_details=[{"text": "Hm"}]), 400, "messages.0", "reasoning_details"),
        (
            CHAT,
            turn(function_call={"name": "f", "arguments": 7}),
            400,
            "messages.0.function_call.arguments",
            "",
        ),
        (CHAT, talk | {"tools": [{"type": "function"}]}, 400, "tools.0.function", "required"),
        (CHAT, talk | {"tool_choice": "required"}, 400, "tool_choice", "expected some tools"),
        (CHAT, talk | {"tool_choice": tools[0]}, 400, "tool_choice", "names 'now'"),
        (CHAT, talk | {"tools": tools, "tool_choice": {"type": "function"}}, 400, "tool_choice", "missing"),
        (CHAT, talk | {"response_format": {"type": "json_schema"}}, 400, "response_format", "missing"),
        (CHAT, talk | {"top_logprobs": 2}, 400, "top_logprobs", "logprobs to be true"),
        (
            CHAT,
            talk | {"chat_template_kwargs": {"chat_template": ""}},
            400,
            "chat_template_kwargs",
            "variable",
        ),
        ("/load_model", {"model": "tiny"}, 404, None, "Not Found"),
        (TEXT, None, 405, None, "Not Allowed"),
    ]:
        found, answer = site.send(path, body)
        error = json.loads(answer)["error"]
        assert (found, error["param"], error["type"]) == (status, param, "invalid_request_error"), answer
        assert error["code"]
        assert re.search(words, error["message"]), answer
    assert site.send(TEXT, text, **{"Content-Type": "text/plain"})[0] == 400
    assert not site.engine.open
    assert chat(site.client, False)[1] == "fine"


def test_a_body_may_come_from_a_file_with_a_byte_order_mark(scripted):
    assert scripted().send(TEXT, '{"prompt": "a"}\r\n'.encode("utf-8-sig"))[0] == 200


def test_a_template_that_refuses_or_is_missing(scripted):
    for template, words in [
        ("{{ raise_exception('Roles must alternate') }}", "must alternate"),
        (None, "no chat"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            chat(scripted(tokenizer=byte_tokenizer(template)).client, True)


def test_a_failure_in_mid_stream_is_an_error_event(scripted):
    site = scripted("fine")
    site.engine.holds = True
    stream = site.client.completions.create(model="tiny", prompt="a", stream=True, n=2)
    assert next(stream).choices[0].text == "f"
    site.engine.open[1](Output(None, "error", error="NaN logits"))
    with pytest.raises(openai.APIError, match="NaN logits"):
        list(stream)
    assert not site.engine.open
