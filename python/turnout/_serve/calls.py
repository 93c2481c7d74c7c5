"""The ways in which models write a tool call, and how each is read."""

import ast
import contextlib
import dataclasses
import json
import re
from typing import Any, Literal, NamedTuple

import pydantic_core

# Bounded, since a pattern is tried at each place of a run of spaces.
SPACE = r"\s{0,8}"
# Qwen3-Coder's templates write constants as Python does, and the first of them lists and objects too.
_PYTHON = re.compile(r"True|False|None|[\[{].*", re.DOTALL)
QUOTE = '<|"|>'
"""Gemma's, on both sides of a string, in which nothing is escaped."""
# A string of Gemma's; one of JSON; or a bare word, which is a key if a colon follows.
_ATOM = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|"(?:\\.|[^"\\])*"|(?P<word>[^\s<{}\[\],:][^{}\[\],:]*)(?=(?P<colon>:?))',
    re.DOTALL,
)
_TYPES: dict[type, tuple[str, ...]] = {
    str: ("string",),
    int: ("integer", "number"),
    float: ("integer", "number"),
    bool: ("boolean",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}

Schemas = dict[str, dict[str, Any]]
"""Each tool's parameters, by its name."""


class ToolCall(NamedTuple):
    name: str
    arguments: str
    id: str = ""


def wide(text: str) -> str:
    """DeepSeek's markers have full-width bars, written ¦ here, and lower blocks, written ~."""
    return text.replace("¦", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


@dataclasses.dataclass(frozen=True)
class Syntax:
    opening: str
    """A pattern, with the tool's `name` unless that is in the body."""
    closing: tuple[str, ...]
    """With none, the call runs to the next `marker`, or to the answer's end."""
    body: Literal["calls", "arguments", "literal", "tags"]
    """JSON objects with a name and arguments; or the arguments, in JSON, Gemma's notation or tags."""
    written: tuple[str, str]
    """What a grammar puts before and after the arguments. NAME stands for the tool's name."""
    section: tuple[str, str, str] = ("", "\n", "")
    """What a grammar puts before, between and after the calls. The last two must start differently,
    since llguidance's lexer does not go back."""
    last: str = ""
    """A pattern for what precedes the closing marker. Elsewhere the marker is part of an argument."""
    filler: str | None = None
    """A pattern for the markers that lie outside the calls."""
    tag: str = ""
    """A pattern with an argument's `key` and `value`, and `string` if the tag says whether it is one."""
    written_tag: tuple[str, str, str] = ("", "", "")
    """What a grammar puts before a value, right after it, and then. KEY and IS_STRING stand for those."""
    sign: str = ""
    """What a chat template holds if it teaches this syntax and not its format's last."""
    marker: str = ""
    """A pattern for a call's start that also ends reasoning which the model has left open."""
    nulls: tuple[str, ...] = ("null",)
    """Between tags, these are null if the schema allows that, even if it allows a string too."""

    def read(self, name: str, body: str, schemas: Schemas) -> list[ToolCall]:
        """Raises ValueError if it is no call."""
        if self.body == "calls":
            calls = _json(body)
            return [from_object(call) for call in (calls if isinstance(calls, list) and calls else [calls])]
        if self.body == "arguments":
            # As in OpenAI's API, arguments that are not valid JSON reach the client as the model wrote them.
            return [ToolCall(name, body.strip().removesuffix("```").rstrip() or "{}")]
        if self.body == "literal":
            return [from_object({"name": name, "arguments": _json(_ATOM.sub(_atom_as_json, body))})]
        arguments, done = {}, 0
        pattern = re.compile(rf"\s*{self.tag}", re.DOTALL)
        while tag := pattern.match(body, done):
            key, done = tag["key"].strip(), tag.end()
            if stated := tag.groupdict().get("string"):
                arguments[key] = tag["value"] if stated == "true" else _json_or_text(tag["value"])
            else:
                arguments[key] = _typed(tag["value"], key, schemas.get(name, {}), self.nulls)
        if body[done:].strip():
            raise ValueError(f"{body[done:]!r} is no argument")
        return [from_object({"name": name, "arguments": arguments})]


def from_object(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError(f"{call!r} has no name")
    arguments = call.get("arguments", call.get("parameters")) or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(call["name"], arguments)


def _json(text: str) -> Any:
    return pydantic_core.from_json(text, allow_inf_nan=False)


def _json_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return _json(text)
    if _PYTHON.fullmatch(text.strip()):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return _json(json.dumps(ast.literal_eval(text.strip())))
    return text


def _atom_as_json(atom: re.Match[str]) -> str:
    if word := atom["word"]:
        return json.dumps(word.rstrip() if atom["colon"] else _json_or_text(word.rstrip()))
    return atom[0] if atom["string"] is None else json.dumps(atom["string"])


def _typed(text: str, key: str, parameters: dict[str, Any], nulls: tuple[str, ...]) -> Any:
    """Between tags, a string is bare and all else is JSON, so only the schema tells `2` from "2"."""
    schema = properties(parameters).get(key, parameters.get("additionalProperties"))
    if not isinstance(schema, dict):
        return text
    if not allows(schema, text, parameters):
        return _json_or_text(text)
    value = None if text in nulls else text
    with contextlib.suppress(ValueError):
        value = _json(text)
    is_markup = isinstance(value, list | dict) or text in nulls
    return value if is_markup and allows(schema, value, parameters) else text


def resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """With its `$ref` followed. One that leads nowhere, or in a circle, says nothing."""
    for _ in range(8):
        if not isinstance(schema, dict) or not isinstance(schema.get("$ref"), str):
            break
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = (
                target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else {}
            )
        own = {key: value for key, value in schema.items() if key != "$ref"}
        schema = target | own if isinstance(target, dict) else own
    return schema if isinstance(schema, dict) else {}


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def properties(parameters: dict[str, Any]) -> dict[str, Any]:
    top = resolved(parameters, parameters)
    parts = [*_listed(top, "anyOf"), *_listed(top, "oneOf"), *_listed(top, "allOf"), top]
    found = (resolved(part, parameters).get("properties") for part in parts)
    return {key: schema for each in found if isinstance(each, dict) for key, schema in each.items()}


def allows(schema: Any, value: Any, root: dict[str, Any]) -> bool:
    """Judges only the value's type, and the values that the schema lists."""
    visits = iter(range(256))  # Unions that refer to themselves would never end.

    def visit(schema: Any, depth: int = 0) -> bool:
        if next(visits, None) is None or depth > 32:
            return True
        schema = resolved(schema, root)
        if value is None and schema.get("nullable"):
            return True
        types, unions = _listed(schema, "type"), (_listed(schema, "anyOf"), _listed(schema, "oneOf"))
        return (
            (not types or any(name in types for name in _TYPES[type(value)]))
            and ("enum" not in schema or value in _listed(schema, "enum"))
            and schema.get("const", value) == value
            and all(any(visit(each, depth + 1) for each in union) for union in unions if union)
            and all(visit(each, depth + 1) for each in _listed(schema, "allOf"))
        )

    return visit(schema)


_OBJECT = '{"name": "NAME", "arguments": '
_DEEPSEEK_SECTION = wide("<¦tool~calls~begin¦>"), wide("<¦tool~calls~end¦>")

HERMES = Syntax(
    rf"{SPACE}<tool_call>(?={SPACE}\{{)",
    ("</tool_call>",),
    "calls",
    (f"<tool_call>\n{_OBJECT}", "}\n</tool_call>"),
    last=r"\}",
    sign="</tool_call>",
)
# The model sometimes leaves out the outer tag.
QWEN_CODER = Syntax(
    rf"{SPACE}(?:<tool_call>{SPACE})?<function=(?P<name>[^\s<>]+)>",
    ("</function>",),
    "tags",
    ("<tool_call>\n<function=NAME>\n", "</function>\n</tool_call>"),
    last=r"</parameter>|<function=[^\s<>]+>",
    filler=rf"(?<=</function>){SPACE}</tool_call>",
    tag=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
    written_tag=("<parameter=KEY>\n", "\n</parameter>", "\n"),
    sign="<function=",
    marker=rf"<tool_call>{SPACE}<function=",
    nulls=("null", "None"),
)
# Outside its section, an <invoke> is text.
MINIMAX = Syntax(
    rf"(?:{SPACE}<minimax:tool_call>|(?<=<minimax:tool_call>(?s:.*)</invoke>))"
    rf"""{SPACE}<invoke name=["']?(?P<name>[^\s"'<>]+)["']?>""",
    ("</invoke>",),
    "tags",
    ('<invoke name="NAME">\n', "</invoke>\n"),
    section=("<minimax:tool_call>\n", "", "</minimax:tool_call>"),
    last=r"</parameter>|<invoke name=[^\s<>]+>",
    filler=rf"(?<=</invoke>){SPACE}</minimax:tool_call>",
    tag=r"""<parameter name=["']?(?P<key>[^"'>]+)["']?>(?P<value>.*?)</parameter>"""
    r"(?=\s*(?:<parameter name=|\Z))",
    written_tag=('<parameter name="KEY">', "</parameter>", "\n"),
    marker=rf"<minimax:tool_call>{SPACE}<invoke",
)
GEMMA = Syntax(
    rf"{SPACE}<\|tool_call>(?:call)?:(?P<name>[^\s<{{]+)(?=\{{)",
    ("<tool_call|>",),
    "literal",
    ("<|tool_call>call:NAME", "<tool_call|>"),
    section=("", "", ""),
    last=r"\}",
    marker=r"<\|tool_call>",
)
GLM = Syntax(
    rf"{SPACE}<tool_call>{SPACE}(?P<name>[^\s<{{][^\s<]*)(?={SPACE}<(?:arg_key|/tool_call)>)",
    ("</tool_call>",),
    "tags",
    ("<tool_call>NAME", "</tool_call>"),
    section=("", "", ""),
    last=rf"</arg_value>|<tool_call>{SPACE}[^\s<]+",
    tag=r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
    written_tag=("<arg_key>KEY</arg_key><arg_value>", "</arg_value>", ""),
    sign="<arg_key>",
    marker=rf"<tool_call>{SPACE}[^\s<]+{SPACE}<(?:arg_key|/tool_call)>",
)
DEEPSEEK_V3 = Syntax(
    SPACE + wide(r"<¦tool~call~begin¦>function<¦tool~sep¦>(?P<name>[^\n]+)\n```json"),
    (wide("<¦tool~call~end¦>"),),
    "arguments",
    (wide("<¦tool~call~begin¦>function<¦tool~sep¦>NAME\n```json\n"), wide("\n```<¦tool~call~end¦>")),
    section=(_DEEPSEEK_SECTION[0], "\n", _DEEPSEEK_SECTION[1]),
    sign="```json",
)
DEEPSEEK_V31 = Syntax(
    SPACE + wide(r"<¦tool~call~begin¦>(?!function<)(?P<name>[^<]+)<¦tool~sep¦>"),
    (wide("<¦tool~call~end¦>"),),
    "arguments",
    (wide("<¦tool~call~begin¦>NAME<¦tool~sep¦>"), wide("<¦tool~call~end¦>")),
    section=(_DEEPSEEK_SECTION[0], "", _DEEPSEEK_SECTION[1]),
    filler=SPACE + wide("<¦tool~calls~(?:begin|end)¦>"),
)
DSML = Syntax(
    SPACE + wide(r'<¦DSML¦invoke name="(?P<name>[^"]+)">'),
    (wide("</¦DSML¦invoke>"),),
    "tags",
    (wide('<¦DSML¦invoke name="NAME">\n'), wide("</¦DSML¦invoke>\n")),
    section=(wide("<¦DSML¦function_calls>\n"), "", wide("</¦DSML¦function_calls>")),
    filler=SPACE + wide("</?¦DSML¦function_calls>"),
    tag=wide(
        r'<¦DSML¦parameter name="(?P<key>[^"]+)"(?: string="(?P<string>true|false)")?>'
        r"(?P<value>.*?)</¦DSML¦parameter>"
    ),
    written_tag=(wide('<¦DSML¦parameter name="KEY" string="IS_STRING">'), wide("</¦DSML¦parameter>"), "\n"),
    sign="DSML",
    marker=wide("<¦DSML¦(?:function|tool)_calls>"),
)
DSML_V4 = dataclasses.replace(
    DSML,
    section=(wide("<¦DSML¦tool_calls>\n"), "", wide("</¦DSML¦tool_calls>")),
    filler=SPACE + wide("</?¦DSML¦tool_calls>"),
    sign="<tool_result>",
)
# Its chat template writes each earlier call's id back, so the ids stay the model's.
KIMI = Syntax(
    rf"{SPACE}<\|tool_call_begin\|>{SPACE}(?P<id>(?:functions\.)?(?P<name>[^\s<]+?)(?::\d+)?)"
    rf"{SPACE}<\|tool_call_argument_begin\|>",
    ("<|tool_call_end|>",),
    "arguments",
    ("<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    section=("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    filler=rf"{SPACE}<\|tool_calls_section_(?:begin|end)\|>",
)
# The recipient may come before the channel or after it. The closing <|call|> is an end token.
HARMONY = Syntax(
    r"to=(?:functions\.)?(?P<name>[^\s<]+).*?<\|message\|>",
    ("<|call|>", "<|end|>"),
    "arguments",
    ("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", ""),
    section=("", "", ""),
)


def _json_list(opening: str, marker: str) -> Syntax:
    return Syntax(rf"{opening}(?={SPACE}[\[{{])", (), "calls", (_OBJECT, "}"), (f"{marker}[", ", ", "]"))


GRANITE = _json_list(rf"{SPACE}(?:<\|tool_call\|>|<tool_call>(?={SPACE}\[))", "<|tool_call|>")
MISTRAL = _json_list(rf"{SPACE}\[TOOL_CALLS\]", "[TOOL_CALLS]")
MISTRAL_ARGS = Syntax(
    rf"{SPACE}\[TOOL_CALLS\](?P<name>[^\s\[{{]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{{))",
    (),
    "arguments",
    ("[TOOL_CALLS]NAME[ARGS]", ""),
    section=("", "", ""),
    sign="[ARGS]",
    marker=r"\[TOOL_CALLS\]",
)
# What a grammar has a model write if it knows no syntax for calls.
BARE = dataclasses.replace(_json_list("", ""), opening=r"\A(?=\[\{\"name\": )")
