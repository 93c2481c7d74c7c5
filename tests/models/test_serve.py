"""`turnout serve` on loopback, through the real openai client.

The models have random weights. Where an answer's text matters, a hook scripts which token wins.
"""

import concurrent.futures
import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import types
import urllib.error
import urllib.request

import pytest
import tokenizers
import transformers

import turnout
from models.support import edited
from turnout.checkpoint.loader import Checkpoint
from turnout.cli import options as cli_options

openai = pytest.importorskip("openai")
uvicorn = pytest.importorskip("uvicorn")
# The client marks /v1/completions as such.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

from turnout._serve.engine import Engine  # noqa: E402
from turnout._serve.server import build_app  # noqa: E402

CONTEXT = 4000
SIZES = {"attentive": True, "vocab_size": 320, "max_position_embeddings": 131072}
USER = [{"role": "user", "content": "Weather?"}]
ARGUMENTS = {"city": "Zürich <1>", "zip": "8001", "days": 3, "where": {"x": [1.5, None]}}
PROPERTIES = {
    "city": {"type": "string"},
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "where": {"$ref": "#/$defs/Point"},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [("get_weather", ARGUMENTS), ("now", {})]
AS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)


def wide(text):
    return text.replace("¦", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


def tagged(form):
    return "".join(
        form.format(
            key, value if isinstance(value, str) else json.dumps(value), json.dumps(type(value) is str)
        )
        for key, value in ARGUMENTS.items()
    )


ANALYSIS = "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant"
# name: (family, how its chat template ends, what the model writes, the content and the calls to be found)
FORMATS = {
    "gpt-oss": (
        "gpt_oss",
        "<|start|>assistant",
        f"{ANALYSIS}<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
        f"{AS_JSON}<|call|>made up",
        "",
        CALLS[:1],
    ),
    "gpt-oss-recipient-first": (
        "gpt_oss",
        "<|start|>assistant",
        f"{ANALYSIS}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        f" to=functions.get_weather<|channel|>commentary json<|message|>{AS_JSON}<|call|>",
        "One moment.",
        CALLS[:1],
    ),
    "gpt-oss-answer": (
        "gpt_oss",
        "<|start|>assistant",
        f"{ANALYSIS}<|channel|>final<|message|>Mail to=me, ünd so on.",
        "Mail to=me, ünd so on.",
        [],
    ),
    "glm-5": (
        "glm_moe_dsa",
        "<|assistant|><think>",
        "Let me see.</think>One moment.<tool_call>get_weather"
        + tagged("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
        + "</tool_call><tool_call>now</tool_call>",
        "One moment.",
        CALLS,
    ),
    "glm-4.5": (
        "glm_moe_dsa",
        "<|assistant|>",
        "\n<think>Let me see.</think>\n<tool_call>get_weather\n"
        + tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>\n<tool_call>now\n</tool_call>",
        "",
        CALLS,
    ),
    "deepseek-r1": (
        "deepseek_v3",
        wide("<¦Assistant¦><think>"),
        wide(
            "Let me see.</think>\n\nOne moment.<¦tool~calls~begin¦>"
            f"<¦tool~call~begin¦>function<¦tool~sep¦>get_weather\n```json\n{AS_JSON}\n```<¦tool~call~end¦>\n"
            "<¦tool~call~begin¦>function<¦tool~sep¦>now\n```json\n{}\n```<¦tool~call~end¦><¦tool~calls~end¦>"
        ),
        "One moment.",
        CALLS,
    ),
    "deepseek-v3.1": (
        "deepseek_v3",
        wide("<¦Assistant¦><think>"),
        wide(
            "Let me see.</think><¦tool~calls~begin¦>"
            f"<¦tool~call~begin¦>get_weather<¦tool~sep¦>{AS_JSON}<¦tool~call~end¦>"
            "<¦tool~call~begin¦>now<¦tool~sep¦>{}<¦tool~call~end¦><¦tool~calls~end¦>"
        ),
        "",
        CALLS,
    ),
    "deepseek-v3.2": (
        "deepseek_v32",
        "</function_results>\n\n<think>",
        wide(
            'Let me see.</think>One moment.\n\n<¦DSML¦function_calls>\n<¦DSML¦invoke name="get_weather">\n'
            + tagged('<¦DSML¦parameter name="{0}" string="{2}">{1}</¦DSML¦parameter>\n')
            + '</¦DSML¦invoke>\n<¦DSML¦invoke name="now">\n</¦DSML¦invoke>\n</¦DSML¦function_calls>'
        ),
        "One moment.",
        CALLS,
    ),
}
SPECIAL = [
    *(f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call", "assistant")),
    *(wide(f"<¦tool~{name}¦>") for name in ("calls~begin", "calls~end", "call~begin", "call~end", "sep")),
]


def byte_tokenizer(ending=""):
    """A token for each byte, so that characters and most markers arrive in pieces."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<|eos|>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}" + ending
    return tokenizer


@contextlib.contextmanager
def serving(model, tokenizer):
    """Set `script` to the text that the model is to write next, or None for its own."""
    site = types.SimpleNamespace(model=model, tokenizer=tokenizer, script=None, rows=[])

    def follow_script(module, arguments, keywords, output):
        site.rows.append(output.logits.shape[1])
        if site.script is not None:
            if keywords["input_ids"].shape[1] > 1:
                site.tokens = iter(tokenizer.encode(site.script))
            output.logits[..., next(site.tokens, tokenizer.eos_token_id)] = 1000

    with (
        model.register_forward_hook(follow_script, with_kwargs=True),
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(Engine(model, tokenizer, CONTEXT)) as site.engine,
    ):
        site.port = listener.getsockname()[1]
        site.client = openai.OpenAI(base_url=f"http://127.0.0.1:{site.port}/v1", api_key="-", max_retries=0)
        server = uvicorn.Server(uvicorn.Config(build_app(site.engine, "tiny"), log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield site
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def sites(saved):
    running = {}
    with contextlib.ExitStack() as stack:

        def site_of(family, script=None, ending=""):
            if family not in running:
                model = turnout.from_pretrained(saved(family, **SIZES)[0], device="cpu")
                running[family] = stack.enter_context(serving(model, byte_tokenizer()))
            site = running[family]
            site.script, site.tokenizer.chat_template = script, byte_tokenizer(ending).chat_template
            return site

        yield site_of


def chat(client, stream, **options):
    """The reasoning, the content, the calls and the finish reason."""
    options = {"model": "tiny", "messages": USER, **options}
    if stream:
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(stream=True, **options)]
        parts, reason = [chunk.delta for chunk in chunks], chunks[-1].finish_reason
        assert not any(chunk.finish_reason for chunk in chunks[:-1])
    else:
        choice = client.chat.completions.create(**options).choices[0]
        parts, reason = [choice.message], choice.finish_reason
    calls = [call for part in parts for call in part.tool_calls or ()]
    assert len({call.id for call in calls}) == len(calls)
    return (
        "".join(getattr(part, "reasoning_content", None) or "" for part in parts),
        "".join(part.content or "" for part in parts),
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        reason,
    )


def complete(client, prompt="Once", **options):
    return client.completions.create(model="tiny", prompt=prompt, **options).choices[0]


def post(site, path, body):
    """The status and the text, for bodies that the client would not send."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{site.port}{path}", data, {"Content-Type": "application/json"}
    )
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("name", "stream"), [*((name, True) for name in FORMATS), ("gpt-oss-recipient-first", False)]
)
def test_a_scripted_models_tool_calls(sites, name, stream):
    family, ending, script, content, calls = FORMATS[name]
    found = chat(sites(family, script, ending).client, stream, tools=TOOLS)
    assert found == ("Let me see.", content, calls, "tool_calls" if calls else "stop")


def test_a_call_that_is_cut_short_or_broken_is_no_call(sites):
    client = sites("glm_moe_dsa", "Hm<tool_call>get_weather<arg_key>city</arg_key>", "<|assistant|>").client
    assert chat(client, True, tools=TOOLS, max_tokens=30) == ("", "Hm", [], "length")
    client = sites("granitemoe", '<|tool_call|>[{"name": "now", "arguments": {}}]', "<|end_of_role|>").client
    assert chat(client, False, tools=TOOLS) == ("", "", CALLS[1:], "tool_calls")
    client = sites("granitemoe", '<|tool_call|>[{"name": ', "<|end_of_role|>").client
    assert chat(client, False, tools=TOOLS) == ("", '<|tool_call|>[{"name": ', [], "stop")


@pytest.mark.parametrize(
    ("family", "ending", "thought", "text"),
    [
        ("glm_moe_dsa", "<|assistant|><think>", "Hm</think>", "Write <think> and then </think> so."),
        ("deepseek_v3", wide("<¦Assistant¦></think>"), "", "Write <think> and then </think> so."),
        ("qwen3_moe", "<|im_start|>assistant\n\n", "<think>Hm</think>", "Write <think> or <tool_call>"),
        ("granitemoe", "<|end_of_role|>", "", "Write <tool_call> and then <tool_call> again."),
        ("gpt_oss", "<|start|>assistant", "", "Mail to=me, with no header."),
        # The prompt is in another format, and its tag is no part of the answer.
        ("deepseek_v3", "What is <think>?<|im_assistant|>", "", "A tag."),
    ],
)
def test_text_that_only_looks_like_markup_is_kept(sites, family, ending, thought, text):
    client = sites(family, thought + text, ending).client
    assert chat(client, True) == ("Hm" if thought else "", text, [], "stop")


def test_a_call_that_is_not_json_can_be_sent_back(sites):
    script = wide("<¦tool~call~begin¦>now<¦tool~sep¦>{oops<¦tool~call~end¦>")
    site = sites("deepseek_v3", script, wide("<¦Assistant¦>"))
    message = site.client.chat.completions.create(model="tiny", messages=USER, tools=TOOLS).choices[0].message
    assert message.tool_calls[0].function.arguments == "{oops"
    site.tokenizer.chat_template = "{{ '>' + messages[1].tool_calls[0].function.arguments }}"
    answer = site.client.chat.completions.create(model="tiny", messages=[*USER, message], max_tokens=1)
    assert answer.usage.prompt_tokens == len(">{oops")


def test_values_that_change_nothing_pass(sites):
    client = sites("granitemoe", "fine").client
    neutral = {"repetition_penalty": 1.0, "top_logprobs": 0, "metadata": {}, "top_k": -1, "min_p": 0}
    assert chat(client, False, extra_body=neutral) == ("", "fine", [], "stop")
    for name, value in {"repetition_penalty": 1.1, "top_logprobs": 1, "top_k": 5, "min_p": 0.1}.items():
        with pytest.raises(openai.BadRequestError, match=f"{name}: "):
            chat(client, False, extra_body={name: value})


def test_a_tools_answer_goes_back_into_the_prompt(sites):
    site = sites("deepseek_v3", "ok")
    site.tokenizer.chat_template = (
        "{% set call = messages[1].tool_calls[0].function %}{{ '>' + call.arguments }}{{ call.arguments.a }}"
        "{{ messages[2].content }}{{ tools[1].function.name }}{{ reasoning_effort }}{{ extra }}"
    )
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": '{"a": 7}'}}
    messages = [
        *USER,
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "noon"}]},
    ]
    variables = {"reasoning_effort": "low", "extra_body": {"chat_template_kwargs": {"extra": "!"}}}
    usage = site.client.chat.completions.create(
        model="tiny", messages=messages, tools=TOOLS, **variables
    ).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len('>{"a": 7}7noonnowlow!'), 3)


def test_stop_strings_and_limits(sites):
    site = sites("granitemoe", "añb END not ENDING more")
    client = site.client
    assert [model.id for model in client.models.list()] == ["tiny"]
    for options, text, reason in [
        ({}, site.script, "stop"),
        ({"stop": ["more", "ENDI"]}, "añb END not ", "stop"),
        ({"stop": "more?"}, site.script, "stop"),
        ({"max_tokens": 4, "stop": "b!"}, "añb", "length"),
    ]:
        choice = complete(client, **options)
        assert (choice.text, choice.finish_reason) == (text, reason)
        chunks = list(client.completions.create(model="tiny", prompt=[[5, 6]], stream=True, **options))
        assert "".join(chunk.choices[0].text for chunk in chunks) == text
        assert (chunks[-1].choices[0].finish_reason, chunks[-1].usage.prompt_tokens) == (reason, 2)
    assert post(site, "/v1/completions", {"prompt": "Once", "stream": True})[1].endswith("data: [DONE]\n\n")


def test_concurrent_requests_keep_their_own_sampling(sites):
    site = sites("granitemoe")
    settings = [
        {"temperature": 0},
        {"temperature": 2, "top_p": 0},
        *({"temperature": 1, "seed": seed} for seed in (1, 1, 2)),
    ]
    site.rows.clear()
    with concurrent.futures.ThreadPoolExecutor(len(settings)) as pool:
        texts = list(pool.map(lambda each: complete(site.client, max_tokens=30, **each).text, settings))
    assert max(site.rows) > 1

    assert texts[0][:8] == texts[1][:8] != texts[2][:8]
    assert texts[2][:8] == texts[3][:8] != texts[4][:8]


@pytest.mark.parametrize("stream", [True, False])
def test_a_dropped_client_frees_its_work(sites, stream):
    site = sites("granitemoe", "a" * 3900)
    processor = site.engine.manager.batch_processor
    body = json.dumps({"prompt": "Once", "stream": stream})
    site.rows.clear()
    with socket.create_connection(("127.0.0.1", site.port)) as connection:
        headers = f"Host: here\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        wait_until(lambda: len(site.rows) > 3)
    wait_until(lambda: processor.cache.get_num_free_blocks() == processor.cache.num_blocks)
    assert len(site.rows) < 2000
    assert not site.engine.manager.output_router.result_handlers
    assert complete(site.client, max_tokens=2).text == "aa"


def test_bad_requests_get_a_reason_and_the_server_stays_up(sites):
    site, text, talk = sites("granitemoe", "fine"), "/v1/completions", "/v1/chat/completions"
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    broken_call = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": 7}}]}
    for path, body, status, words in [
        (text, b"{", 400, "not a JSON object"),
        (text, b"[]", 400, "not a JSON object"),
        (text, b'{"prompt": "\xff"}', 400, "body"),
        (text, {}, 400, "prompt: Field required"),
        (text, {"prompt": ""}, 400, "no tokens"),
        (text, {"prompt": "\ud800"}, 400, "prompt|tokenizer"),
        (text, {"prompt": [1, 320]}, 400, "token 320; expected 0 to 319"),
        (text, {"prompt": ["a", "b"]}, 400, "2 prompts"),
        (text, {"prompt": "a" * CONTEXT}, 400, f"has {CONTEXT} tokens; .* context of {CONTEXT}"),
        (text, {"prompt": "a", "max_tokens": CONTEXT}, 400, f"max_tokens is {CONTEXT}"),
        (text, {"prompt": "a" * ((1 << 20) + 32 * CONTEXT)}, 413, "body is over"),
        (text, {"prompt": "a", "max_tokens": 0}, 400, "max_tokens: "),
        (text, {"prompt": "a", "temperature": float("nan")}, 400, "temperature: "),
        (text, {"prompt": "a", "stop": ""}, 400, "stop.0: "),
        (text, {"prompt": "a", "echo": True}, 400, "echo: "),
        (text, {"prompt": "a", "logprobs": 1}, 400, "logprobs: "),
        (text, {"prompt": "a", "n": 2}, 400, "n: "),
        (text, {"prompt": "a", "frequency_penalty": 0.5}, 400, "frequency_penalty: "),
        (text, {"prompt": "a", "generation_config": "{}"}, 400, "generation_config: "),
        (text, {"prompt": "a", "model": "other"}, 404, "model is 'other'; expected 'tiny'"),
        (talk, {"messages": []}, 400, "messages: "),
        (talk, {"messages": [{"role": "user"}]}, 400, "messages.0: .*content is missing"),
        (talk, {"messages": image}, 400, "messages.0.content.0.type: "),
        (talk, {"messages": [broken_call]}, 400, "arguments: .*valid string"),
        (talk, {"messages": USER, "tools": [{"type": "function"}]}, 400, "tools.0.function: "),
        (talk, {"messages": USER, "tool_choice": "required"}, 400, "tool_choice: "),
        (talk, {"messages": USER, "chat_template_kwargs": {"chat_template": ""}}, 400, "not a variable"),
        ("/load_model", {"model": "tiny"}, 404, "Not Found"),
        ("/reset", {}, 404, "Not Found"),
    ]:
        found, answer = post(site, path, body)
        assert found == status, answer
        assert re.search(words, json.loads(answer)["error"]["message"]), answer
    site.tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(openai.BadRequestError, match="Roles must alternate"):
        chat(site.client, True)
    assert complete(site.client).text == "fine"


def test_the_command_serves_on_loopback_and_runs_remote_code_only_when_asked(saved, tmp_path, monkeypatch):
    folder = edited(saved("granitemoe", **SIZES)[0], tmp_path, {"auto_map": {"AutoConfig": "theirs.Config"}})
    tokenizer = byte_tokenizer()
    tokenizer.init_kwargs["auto_map"] = {"AutoTokenizer": [None, "theirs.Tokenizer"]}
    tokenizer.save_pretrained(folder)
    (folder / "theirs.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Tokenizer(transformers.PreTrainedTokenizerFast): pass"
    )
    command = [sys.executable, "-m", "turnout", "serve", folder, "--cache-tokens", "512", "--port"]
    with subprocess.Popen([*command, "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith(("Serving", "error")))
            address, port = re.search(r"(http://127\.0\.0\.1:(\d+)/v1), with a context of 512", line).groups()
            client = openai.OpenAI(base_url=address, api_key="-")
            answer = client.chat.completions.create(model=str(folder), messages=USER, max_tokens=3)
            assert answer.usage.completion_tokens == 3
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
