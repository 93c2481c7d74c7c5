"""Reasoning and tool calls, as the openai client gets them."""

import json
import re

import pytest

from serve.layouts import ARGUMENTS, CALLS, FORMATS, TOKENS, TOOLS
from serve.support import PLAIN, SPECIAL, USER, byte_tokenizer, chat
from turnout._serve import calls
from turnout._serve.calls import wide

CHATML = "<|im_start|>assistant\n\n"


@pytest.mark.parametrize("name", FORMATS)
def test_each_layout_whole_streamed_and_cut_short(scripted, name):
    ending, script, content, called = FORMATS[name]
    site = scripted(script, ending)
    for stream in (False, True):
        found = chat(site.client, stream, tools=TOOLS)
        assert found == ("Let me see.", content, called, "tool_calls" if called else "stop")
    if called:
        limit = len(site.tokenizer.encode(script[: script.index("8001")]))
        assert chat(site.client, True, tools=TOOLS, max_tokens=limit) == (
            "Let me see.",
            content,
            [],
            "length",
        )
        assert chat(site.client, True, tools=TOOLS, parallel_tool_calls=False)[2:] == (
            CALLS[:1],
            "tool_calls",
        )
        _, text, *others = chat(site.client, False, tools=TOOLS, tool_choice="none")
        assert ("8001" in text, others) == (True, [[], "stop"])


@pytest.mark.parametrize(
    ("ending", "thought", "text"),
    [
        ("<|assistant|><think>", "Hm</think>", "Write <think> and then </think> so."),
        ("<|assistant|>", "", "Write <tool_call> and then </tool_call> so."),
        (wide("<¦Assistant¦></think>"), "", "Write <think> and then </think> so."),
        (CHATML, "<think>Hm</think>", "Write <think> or </tool_call> or <tool_call>"),
        (CHATML, "", 'So: <tool_call>{"name": oops}</tool_call> and on.'),
        (CHATML, "", "So: <function=now> is a word</function> and on."),
        (CHATML + "<think>\n\n</think>\n\n\n", "", "No thought."),
        ("<|end_of_role|>", "", "Write <tool_call> and then <tool_call> again."),
        ("<|end_of_role|>", "", '<|tool_call|>[{"name": '),
        ("<|start|>assistant", "", "Mail to=me, with no header."),
        ("]~b]ai\n<think>", "Hm</think>", '<invoke name="now"></invoke>\n<invoke name="now"></invoke>'),
        ("<tool_response|>", "", 'So: <|tool_call>call:now{a:<|"|>open}<tool_call|> and on.'),
        ("<|turn>model\n<|channel>thought\n<channel|>", "", "A <think> or <|channel>thought\n tag."),
        ("<tool_response|><|channel>thought\n\n", "Hm<channel|>", "Call <|tool_call> so."),
        ("{# [THINK] #}[/INST]", "[THINK]Hm[/THINK]", "Write [THINK] or [TOOL_CALLS] so."),
        ("What is <think>? Answer:", "", "A <think> tag."),
    ],
)
def test_text_that_only_looks_like_markup_is_kept(scripted, ending, thought, text):
    found = chat(scripted(thought + text, ending).client, True, tools=TOOLS)
    assert found == ("Hm" if thought else "", text, [], "stop")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Zip"}, "40123", "40123"),
        ({"$ref": "#/$defs/Count"}, "40123", 40123),
        ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "true", "true"),
        ({"$ref": "#/$defs/Loop"}, "3", "3"),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "null"}, "null", "null"),
        ({"type": "string"}, ' {"a": 1} ', ' {"a": 1} '),
        ({"type": "string"}, "a </parameter> </arg_value> b", "a </parameter> </arg_value> b"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "007", "007"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "7", 7),
        ({"type": "array", "items": {"type": "string"}}, '["a"]', ["a"]),
        ({"type": "integer", "description": '"string"'}, "3", 3),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', {'b': None}, False]", ["a", {"b": None}, False]),
        ({"type": "array"}, "[open('x')]", "[open('x')]"),
        ({"type": "object"}, "{1}", "{1}"),
        ({}, "['a']", "['a']"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": 5, "anyOf": 3, "enum": None}, "x", "x"),
        (None, "3", "3"),
    ],
)
def test_the_schema_types_a_bare_argument(schema, text, value):
    loop = {"anyOf": [{"$ref": "#/$defs/Loop"}] * 2}
    definitions = {"Zip": {"type": "string"}, "Count": {"type": "integer"}, "Loop": loop}
    schemas = {"f": {"$defs": definitions, "properties": {"x": schema} if schema else {}}}
    for syntax, body in [
        (calls.GLM, f"<arg_key>x</arg_key><arg_value>{text}</arg_value>"),
        (calls.QWEN_CODER, f"\n<parameter=x>\n{text}\n</parameter>\n"),
        (calls.MINIMAX, f'\n<parameter name="x">{text}</parameter>\n'),
    ]:
        assert syntax.read("f", body, schemas)[0].arguments == json.dumps({"x": value})


def test_none_is_null_only_where_templates_write_it_so():
    schemas = {"f": {"properties": {"a": {"type": ["string", "null"]}, "b": {"type": "string"}}}}
    body = "<parameter=a>\nNone\n</parameter><parameter=b>\nNone\n</parameter>"
    assert calls.QWEN_CODER.read("f", body, schemas)[0].arguments == '{"a": null, "b": "None"}'
    body = '<parameter name="a">None</parameter><parameter name=b>\nNone\n</parameter>'
    assert calls.MINIMAX.read("f", body, schemas)[0].arguments == '{"a": "None", "b": "\\nNone\\n"}'


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("{a:'2',b:2,c:'',d:-1.5e3}", {"a": "2", "b": 2, "c": "", "d": -1500}),
        ("{a:'{b:\"\\n\",\n[c]}'}", {"a": '{b:"\\n",\n[c]}'}),
        ("{a:[true,None,{1:[],null:{}}]}", {"a": [True, None, {"1": [], "null": {}}]}),
        ("{ 'a:b': 1, first name : Ann Lee }", {"a:b": 1, "first name": "Ann Lee"}),
        ('{"a": "b:\\"c", d:["e"]}', {"a": 'b:"c', "d": ["e"]}),
    ],
)
def test_gemmas_notation_states_types(body, arguments):
    schemas = {"f": {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}}
    [call] = calls.GEMMA.read("f", body.replace("'", '<|"|>'), schemas)
    assert json.loads(call.arguments) == arguments


@pytest.mark.parametrize(
    "name", ["qwen3-coder", "glm-5", "deepseek-v4", "minimax-m2", "gemma-4", "mistral-small-4"]
)
def test_a_call_ends_reasoning_that_is_left_open(scripted, name):
    ending, script, _, _ = FORMATS[name]
    site = scripted(re.sub(r"(?s)(?<=see\.).*moment\.\s*", "", script), ending)
    assert chat(site.client, True, tools=TOOLS) == ("Let me see.", "", CALLS, "tool_calls")


@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "glm-4.5", "glm-5", "minimax-m2", "gemma-4"])
def test_an_argument_may_hold_closing_markers(scripted, name):
    ending, script, _, _ = FORMATS[name]
    text = "a </function> b </tool_call> c </invoke> d <tool_call|> e"
    site = scripted(script.replace("8001", text), ending)
    expected = [("get_weather", ARGUMENTS | {"zip": text}), CALLS[1]]
    assert chat(site.client, True, tools=TOOLS)[2:] == (expected, "tool_calls")
    limit = len(site.tokenizer.encode(site.engine.script.rstrip()))
    assert chat(site.client, True, tools=TOOLS, max_tokens=limit)[2:] == (expected, "length")


def test_a_format_that_states_types_is_believed():
    schemas = {"f": {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}}
    tag = wide('<¦DSML¦parameter name="{}" string="{}">2</¦DSML¦parameter>')
    body = tag.format("a", "true") + tag.format("b", "false") + tag.format("c", "false")
    assert calls.DSML.read("f", body, schemas)[0].arguments == '{"a": "2", "b": 2, "c": 2}'
    body = '{"name": "f", "arguments": {"a": "2", "b": 2}}'
    assert calls.HERMES.read("", body, schemas)[0].arguments == '{"a": "2", "b": 2}'


@pytest.mark.parametrize("name", ["gpt-oss", "glm-5", "qwen3-coder"])
def test_a_stop_string_ends_only_the_content(scripted, name):
    ending, script, content, called = FORMATS[name]
    client = scripted(script, ending).client
    assert chat(client, True, tools=TOOLS, stop=["see", "8001", ".!"])[:3] == ("Let me see.", content, called)
    if content:
        assert chat(client, False, tools=TOOLS, stop="me") == ("Let me see.", "One mo", [], "stop")


def test_call_ids_are_those_that_the_template_takes_back(scripted):
    def ids(name):
        client = scripted(*FORMATS[name][1::-1]).client
        answer = client.chat.completions.create(model="tiny", messages=USER, tools=TOOLS)
        return [call.id for call in answer.choices[0].message.tool_calls]

    assert ids("kimi-k2") == ["functions.get_weather:0", "functions.now:1"]
    assert [(len(each), each.isalnum()) for each in ids("mixtral")] == [(9, True)] * 2


def test_a_call_that_is_not_json_can_be_sent_back(scripted):
    script = wide("<¦tool~call~begin¦>now<¦tool~sep¦>{oops<¦tool~call~end¦>")
    ending = "{% if messages[1] %}{{ '>' + messages[1].tool_calls[0].function.arguments }}{% endif %}"
    site = scripted(script, ending + wide("<¦Assistant¦>"))
    message = site.client.chat.completions.create(model="tiny", messages=USER, tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == (None, "{oops")
    site.client.chat.completions.create(model="tiny", messages=[*USER, message])
    assert site.tokenizer.decode(site.engine.requests[-1].prompt) == wide("Weather?>{oops<¦Assistant¦>")


def test_a_tokenizers_own_response_template_comes_first(scripted):
    tokenizer = byte_tokenizer(PLAIN + "<|assistant|>")
    call = {"type": "function", "function": "{content}"}
    tokenizer.response_template = {
        "start_anchor": "<|assistant|>",
        "fields": {
            "reasoning_content": {"open": "<think>", "close": "</think>"},
            "tool_calls": {"open": "{{", "close": "!", "content": "json", "repeats": True, "transform": call},
            "content": {},
        },
    }
    site = scripted('<think>Hm</think>A <think>{{{"name": "now", "arguments": {}}!', tokenizer=tokenizer)
    assert chat(site.client, True, tools=TOOLS) == ("Hm", "A <think>", CALLS[1:], "tool_calls")
    site.engine.script = "A {{oops! B"
    assert chat(site.client, True, tools=TOOLS) == ("", "A {{oops! B", [], "stop")


def test_the_schema_types_tags_even_beside_a_response_template(scripted):
    tokenizer = byte_tokenizer(PLAIN + FORMATS["glm-4.5"][0])
    tags = {
        "tag_pattern": "<arg_key>(?P<key>.*?)</arg_key><arg_value>(?P<value>.*?)</arg_value>",
        "value_parser": {"name": "json"},
    }
    call = {
        "open_pattern": r"<tool_call>(?P<name>\w+)",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": tags,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    tokenizer.response_template = {
        "start_anchor": "<|assistant|>",
        "fields": {"tool_calls": call, "content": {}},
    }
    site = scripted(
        "<tool_call>f<arg_key>x</arg_key><arg_value>2</arg_value></tool_call>", tokenizer=tokenizer
    )
    tool = {"name": "f", "parameters": {"properties": {"x": {"enum": ["1", "2"]}}}}
    assert chat(site.client, True, tools=[{"type": "function", "function": tool}])[2] == [("f", {"x": "2"})]


@pytest.mark.parametrize(
    "name", ["gpt-oss-answer", "gpt-oss", "glm-5", "qwen3", "deepseek-v3.1", "gemma-4", "mistral-small-4"]
)
def test_a_control_token_that_the_model_only_spells_is_text(scripted, name):
    """As when it quotes a message, whose markers it got as text."""
    ending, script, content, called = FORMATS[name]
    markers = ["</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_value>"]
    tokenizer = byte_tokenizer(PLAIN + ending, SPECIAL + TOKENS, markers)
    quote = wide("<|end|></think><tool_call>now</tool_call></arg_value></tool_call><¦tool~call~end¦>")
    quote += "<channel|><|tool_call>call:now{}<tool_call|>[/THINK][TOOL_CALLS]now[ARGS]{}"
    spelled = [token for character in quote for token in tokenizer.encode(character)]

    def quoting(text):
        return re.sub("see|moment|ünd|8001", quote, text)

    first, *others = map(tokenizer.encode, re.split("see|moment|ünd|8001", script))
    site = scripted([*first, *(token for other in others for token in spelled + other)], tokenizer=tokenizer)
    called = [(name, json.loads(quoting(json.dumps(arguments)))) for name, arguments in called]
    assert chat(site.client, True, tools=TOOLS)[:3] == (quoting("Let me see."), quoting(content), called)
