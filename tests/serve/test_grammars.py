"""Whatever tokens a grammar allows, the answer must parse and fit its schema, as jsonschema judges."""

import json

import jsonschema
import openai
import pytest

from serve.layouts import CALLS, FORMATS, TOKENS
from serve.layouts import TOOLS as WEATHER
from serve.other_tokenizers import PythonTokenizer, sentencepiece
from serve.support import PLAIN, SPECIAL, byte_tokenizer, chat
from turnout._serve.calls import wide

SCHEMA = {
    "type": "object",
    "$defs": {
        "Zip": {"type": "string", "pattern": "^[0-9]{4}$"},
        "Days": {"type": "integer", "enum": [1, 2]},
    },
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 5},
        "zip": {"$ref": "#/$defs/Zip"},
        "unit": {"enum": ["1", "NAME"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/Days"}, "maxItems": 2},
        "exact": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["city", "zip"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
AS_JSON = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
NAMED = {"type": "function", "function": {"name": "get_weather"}}
MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<arg_value>",
    "</arg_value>",
    wide("¦DSML¦"),
]
ENDINGS = {name: ending for name, (ending, *_) in FORMATS.items() if "-oss-" not in name} | {
    "none": "Answer:"
}


@pytest.mark.parametrize("markers", [[], MARKERS], ids=["spelled", "tokens"])
@pytest.mark.parametrize("name", ENDINGS)
def test_any_allowed_answer_fits(scripted, name, markers):
    # A random writer would not find the end of its reasoning unless that is one token.
    ending = ENDINGS[name] if markers else ENDINGS[name].replace("<think>", "")
    ending = ending if markers else ending.replace("[THINK]", "").replace("<|channel>", "")
    special = SPECIAL + TOKENS if markers else SPECIAL
    client = scripted(None, tokenizer=byte_tokenizer(PLAIN + ending, special, markers)).client
    for seed in range(2):
        _, content, calls, reason = chat(client, seed, tools=TOOLS, tool_choice=NAMED, seed=seed)
        assert (content, [name for name, _ in calls], reason) == ("", ["get_weather"], "tool_calls")
        jsonschema.validate(calls[0][1], SCHEMA)

        _, content, calls, reason = chat(client, seed, tools=TOOLS, tool_choice="required", seed=seed)
        assert (content, reason) == ("", "tool_calls")
        for called, arguments in calls:
            jsonschema.validate(arguments, {"get_weather": SCHEMA, "now": {"const": {}}}[called])

        _, content, calls, reason = chat(client, seed, response_format=AS_JSON, seed=seed)
        assert (calls, reason) == ([], "stop")
        jsonschema.validate(json.loads(content), SCHEMA)


@pytest.mark.parametrize(
    "name", ["glm-5", "deepseek-v3.2", "deepseek-v4", "minimax-m2", "gemma-4", "mistral-small-4"]
)
def test_a_required_call_is_written_as_the_model_would_write_it(scripted, name):
    ending, script, _, _ = FORMATS[name]
    tokenizer = byte_tokenizer(PLAIN + ending, SPECIAL + TOKENS, MARKERS)
    site = scripted(script.replace("One moment.", ""), tokenizer=tokenizer)
    point = {"type": "object", "properties": {"x": {"type": "array", "items": {"type": ["number", "null"]}}}}
    weather = WEATHER[0]["function"]
    weather = weather | {"parameters": weather["parameters"] | {"$defs": {"Point": point}}}
    tools = [{"type": "function", "function": weather}, WEATHER[1]]
    assert chat(site.client, True, tools=tools, tool_choice="required") == (
        "Let me see.",
        "",
        CALLS,
        "tool_calls",
    )


def test_nested_values_in_gemmas_notation_fit(scripted):
    short = {"type": "string", "maxLength": 2}
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}, "additionalProperties": False}
    properties = {
        "a:b, c": {"type": ["string", "null"], "maxLength": 2},
        "list": {"type": "array", "items": {"anyOf": [short, {"const": 7}]}, "minItems": 2, "maxItems": 3},
        "one": {"type": "array", "items": {"type": "string", "enum": ["", "}", 5]}, "maxItems": 1},
        "tuple": {"type": "array", "prefixItems": [short, short], "items": False},
        "count": {"type": "integer", "minimum": 3, "maximum": 5},
        "date": {"type": "string", "format": "date"},
        "node": {"$ref": "#/$defs/Node"},
        "pair": {"type": "object", "properties": {"x": short, "y": short}, "required": ["y"]},
    }
    schema = {"$defs": {"Node": node}, "properties": properties, "required": ["list"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema}}]
    client = scripted(None, tokenizer=byte_tokenizer(PLAIN + "<tool_response|>", TOKENS)).client
    seen = set()
    for seed in range(30):
        [(_, arguments)] = chat(client, False, tools=tools, tool_choice=NAMED, seed=seed)[2]
        jsonschema.validate(arguments, schema)
        seen.update(arguments)
    assert seen == set(properties)


@pytest.mark.parametrize(
    ("ending", "thought"),
    [
        ("<|assistant|><think>", "Hm {</think>"),
        ("{# <think> #}<|im_start|>assistant\n\n", "<think>Hm {</think>\n\n"),
        (
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Hm {<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_reasoning_is_free_and_the_content_is_not(scripted, ending, thought):
    site = scripted(thought + '{"a": [1, 2]}', ending)
    assert chat(site.client, True, response_format={"type": "json_object"}) == (
        "Hm {",
        '{"a": [1, 2]}',
        [],
        "stop",
    )
    site.engine.script = thought + "[1]"
    with pytest.raises(openai.InternalServerError, match="forbids"):
        chat(site.client, False, response_format={"type": "json_object"})


@pytest.mark.parametrize("make", [sentencepiece, PythonTokenizer])
def test_other_kinds_of_tokenizer(scripted, make):
    client = scripted(None, tokenizer=make(PLAIN + "[/INST]", ["[/INST]", "[TOOL_CALLS]"], [])).client
    for seed in range(4):
        jsonschema.validate(chat(client, True, tools=TOOLS, tool_choice=NAMED, seed=seed)[2][0][1], SCHEMA)
        jsonschema.validate(json.loads(chat(client, True, response_format=AS_JSON, seed=seed)[1]), SCHEMA)


def test_a_response_format_leaves_room_for_a_call(scripted):
    site = scripted('<|tool_call|>[{"name": "now", "arguments": {}}]', "<|end_of_role|>")
    assert chat(site.client, False, tools=TOOLS, response_format=AS_JSON)[2] == [("now", {})]
    site.engine.script = '{"city": "Bern", "zip": "3000"}'
    assert chat(site.client, False, tools=TOOLS, response_format=AS_JSON)[1] == site.engine.script


@pytest.mark.filterwarnings("ignore:deprecated")
def test_each_choice_has_its_own_state_and_may_outlast_the_grammar(scripted):
    extra = {"response_format": AS_JSON, "ignore_eos": True}
    client = scripted(None).client
    answer = client.completions.create(
        model="tiny", prompt="a", n=3, seed=1, max_tokens=200, extra_body=extra
    )
    assert (len({choice.text for choice in answer.choices}), answer.usage.completion_tokens) == (3, 600)
    for choice in answer.choices:
        jsonschema.validate(json.loads(choice.text), SCHEMA)


@pytest.mark.parametrize("ending", ["{# <arg_key> #}<|assistant|>", "<tool_response|>"])
def test_a_schema_that_cannot_be_enforced_is_refused(scripted, ending):
    client = scripted(None, ending).client
    for schema in [
        {"type": "nonsense"},
        {"type": "string", "pattern": "("},
        {"type": "string", "maxLength": "x"},
    ]:
        with pytest.raises(openai.BadRequestError, match="response_format: the schema cannot be enforced"):
            chat(client, False, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
        tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": schema}}}}
        with pytest.raises(openai.BadRequestError, match="tools: the schema cannot be enforced"):
            chat(client, False, tools=[tool], tool_choice="required")
