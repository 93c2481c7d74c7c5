"""Holds an answer to a JSON schema or to tool calls, through llguidance."""

import functools
import json
import re
from typing import Any

import llguidance
import torch
from torch import Tensor

from turnout._serve import calls
from turnout._serve.formats import HARMONY, Format
from turnout._serve.interface import Engine
from turnout._serve.vocabulary import Vocabulary

# Free spacing would let a model write spaces until max_tokens.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}
# Each tagged argument repeats its tool's definitions.
_MAX_CHARACTERS = 1 << 22
_ANY_TEXT = "/(?s:.*)/"
_ANNOTATIONS = {"title", "description", "default", "examples", "strict", "$schema", "$defs", "definitions"}
# What is enforced in Gemma's notation. A value with another keyword, or nested deeper, is written in JSON.
_LITERAL_KEYWORDS = {
    *("type", "minLength", "maxLength", "pattern"),
    *("items", "minItems", "maxItems", "properties", "required", "additionalProperties"),
}
_LITERAL_DEPTH = 8


class Lark:
    """Writes a grammar. Each method returns an expression of it, or raises ValueError."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules: list[str] = []
        self._size = 0

    def source(self, start: str) -> str:
        # The model picks the tokens of fixed text too, as it would unconstrained.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        self._size += len(body)
        if self._size > _MAX_CHARACTERS:
            raise ValueError(f"its grammar has over {_MAX_CHARACTERS} characters")
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def markup(self, text: str, **values: str) -> str:
        """`values` are expressions, each for the word in the text that is its name."""
        expressions = []
        for piece in re.split(f"({'|'.join(values)})", text) if values else [text]:
            if piece in values:
                expressions.append(values[piece])
                continue
            for index, part in enumerate(self._vocabulary.control_pattern.split(piece)):
                if part:
                    expressions.append(
                        f"<[{self._vocabulary.control[part]}]>" if index % 2 else _quoted(part)
                    )
        return " ".join(expressions)

    def _until(self, end: str, text: str = _ANY_TEXT) -> str:
        """Text, and then the markup `end`."""
        spelled = self._vocabulary.control_pattern.split(end)[0]
        if spelled == end:
            return self._rule(f"({text}) {_quoted(end)}", "[lazy]")
        self._rules.append(f"TEXT_{len(self._rules)}: ({text}) {_quoted(spelled) if spelled else ''}")
        return f"TEXT_{len(self._rules) - 1} {self.markup(end[len(spelled) :])}"

    def json(self, schema: dict[str, Any]) -> str:
        return self._rule("%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}))

    def reasoning(self, format: Format, prefill: str) -> str:
        """What may come before the answer. The model thinks freely, if it is one that thinks."""
        opening, closing = format.reasoning
        space = "" if format is HARMONY else r"/\n{1,3}/?"
        if closing in prefill:
            return space
        if not (format is HARMONY or opening.rstrip() in self._vocabulary.template):
            return ""
        thought = f"{self._until(closing)} {space}"
        return thought if opening in prefill else f"({space} {self.markup(opening)} {thought})?"

    def tool_calls(self, syntax: calls.Syntax, schemas: calls.Schemas, several: bool) -> str:
        call = self._rule(" | ".join(self._call(syntax, *tool) for tool in schemas.items()))
        before, between, after = map(self.markup, syntax.section)
        more = f"({between} {call})*" if several and syntax is not calls.HARMONY else ""
        return f"{before} {call} {more} {after}"

    def _call(self, syntax: calls.Syntax, name: str, parameters: dict[str, Any]) -> str:
        if re.search(r'[\s<>\[{"\'\\]', name):
            raise ValueError(f"the name {name!r} has a space, a bracket, a quote or a backslash")
        schema = {"type": "object"} | (parameters or {"additionalProperties": False})
        if syntax.body == "tags":
            arguments = self._tags(syntax, parameters)
        elif syntax.body == "literal":
            arguments = self._literal(schema, schema)
        else:
            arguments = self.json(schema)
        before, after = syntax.written
        opening = self.markup(before, NAME=_quoted(name), NUMBER="/[0-9]{1,4}/")
        return f"{opening} {arguments} {self.markup(after)}"

    def _tags(self, syntax: calls.Syntax, parameters: dict[str, Any]) -> str:
        before, end, after = syntax.written_tag
        definitions = _definitions(parameters)
        required = calls.resolved(parameters, parameters).get("required")
        tags = []
        for key, declared in calls.properties(parameters).items():
            schema = calls.resolved(declared, parameters)
            branches = schema.get("anyOf") or schema.get("oneOf")
            options = []
            for branch in branches if isinstance(branches, list) else [schema]:
                for is_string, value in self._values(calls.resolved(branch, parameters), definitions, end):
                    opening = self.markup(before, KEY=_quoted(key), IS_STRING=f'"{str(is_string).lower()}"')
                    options.append(f"{opening} {value} {self.markup(after)}")
            is_required = isinstance(required, list) and key in required
            tags.append(f"({' | '.join(options)}){'' if is_required else '?'}")
        return " ".join(tags)

    def _values(
        self, schema: dict[str, Any], definitions: dict[str, Any], end: str
    ) -> list[tuple[bool, str]]:
        """The ways to write a value and its `end`, each with whether it is a string. Strings are bare."""
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(listed, list) and listed:
            spelled = ((isinstance(each, str), each) for each in listed)
            return [
                (bare, f"{_quoted(each if bare else json.dumps(each))} {self.markup(end)}")
                for bare, each in spelled
            ]
        if not calls.allows(schema, "", definitions):
            return [(False, f"{self.json(definitions | schema)} {self.markup(end)}")]
        return [(True, self._until(end, _text(schema)))]

    def _literal(self, declared: Any, root: dict[str, Any], depth: int = 0) -> str:
        """A value in Gemma's notation."""
        schema = calls.resolved(declared, root)
        keywords, kind = schema.keys() - _ANNOTATIONS, schema.get("type")
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        branches = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(kind, list):
            branches = [schema | {"type": each} for each in kind]
        elif len(keywords) > 1:
            branches = None
        options = []
        if keywords <= {"type", "enum", "const"} and isinstance(listed, list):
            options = [self._constant(each) for each in listed if calls.allows(schema, each, root)]
        elif depth < _LITERAL_DEPTH and isinstance(branches, list):
            options = [self._literal(each, root, depth + 1) for each in branches]
        elif depth < _LITERAL_DEPTH and keywords <= _LITERAL_KEYWORDS:
            if kind == "string":
                options = [f"{self.markup(calls.QUOTE)} {self._until(calls.QUOTE, _text(schema))}"]
            elif kind == "array":
                options = self._array(schema, root, depth + 1)
            elif kind == "object":
                options = self._object(schema, root, depth + 1)
        return self._rule(" | ".join(options)) if options else self.json(_definitions(root) | schema)

    def _constant(self, value: Any) -> str:
        if not isinstance(value, str):
            return _quoted(json.dumps(value))
        return f"{self.markup(calls.QUOTE)} {_quoted(value)} {self.markup(calls.QUOTE)}"

    def _array(self, schema: dict[str, Any], root: dict[str, Any], depth: int) -> list[str]:
        least, most = schema.get("minItems", 0), schema.get("maxItems", _MAX_CHARACTERS)
        if not (isinstance(least, int) and isinstance(most, int) and most > 0):
            return []
        if not isinstance(schema.get("items"), dict):
            return []
        item = self._literal(schema["items"], root, depth)
        count = f"{{{max(least - 1, 0)},{most - 1 if 'maxItems' in schema else ''}}}"
        more = f'("," {item}){count}' if most > 1 else ""
        return [f'"[" ({item} {more}){"" if least else "?"} "]"']

    def _object(self, schema: dict[str, Any], root: dict[str, Any], depth: int) -> list[str]:
        fields, required = calls.properties(schema), schema.get("required", [])
        if not isinstance(required, list) or not all(str(key) in fields for key in required):
            return []
        if not fields and schema.get("additionalProperties") is not False:
            return []
        # The fields from here on, with no comma before them and with one. Gemma's template sorts them.
        first = later = '""'
        for key in sorted(fields, key=str.lower, reverse=True):
            name = _quoted(key) if re.fullmatch(r"[\w.$-]+", key) else self._constant(key)
            field = self._rule(f'{name} ":" {self._literal(fields[key], root, depth)} {later}')
            first = field if key in required else self._rule(f"{field} | {first}")
            later = self._rule(f'"," {field}' + ("" if key in required else f" | {later}"))
        return [f'"{{" {first} "}}"']


def _definitions(parameters: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in parameters.items() if key in ("$defs", "definitions")}


def _text(schema: dict[str, Any]) -> str:
    """A string with no quotes and no escapes."""
    text = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if pattern := str(schema.get("pattern", "")):
        inner = llguidance.regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
        head, tail = ("" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$"))
        text += f" & /{head}(?:{inner}){tail}/"
    return text


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Matcher:
    """The engine's `Grammar`."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def mask(self) -> Tensor:
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise RuntimeError(f"The grammar failed: {self._matcher.get_error().splitlines()[0]}")
        return torch.frombuffer(bytearray(bits), dtype=torch.int32)

    def accept(self, token: int) -> None:
        # Under ignore_eos, end tokens keep coming.
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)


class _Tokens:
    """A vocabulary as llguidance takes it. Its own reader refuses a tokenizer written in Python."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, engine: Engine) -> None:
        self._tokenizer = vocabulary.tokenizer
        self.tokens = [vocabulary.bytes_of(token) for token in range(engine.vocab_size)]
        self.eos_token_id = min(engine.end_tokens)
        control = {*vocabulary.control.values(), *engine.end_tokens}
        self.special_token_ids = [token for token in control if token < engine.vocab_size]

    def __call__(self, text: bytes) -> list[int]:
        return list(self._tokenizer.encode(text.decode(), add_special_tokens=False))


class Grammars:
    def __init__(self, vocabulary: Vocabulary, engine: Engine) -> None:
        self._vocabulary, self._engine = vocabulary, engine

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        tokens = llguidance.TokenizerWrapper(_Tokens(self._vocabulary, self._engine))
        return llguidance.LLTokenizer(tokens, eos_token=sorted(self._engine.end_tokens))

    def compile(self, source: str) -> Matcher:
        """Raises ValueError."""
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error().splitlines()[0])
        return Matcher(matcher)
