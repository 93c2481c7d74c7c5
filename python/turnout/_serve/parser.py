"""From a model's text to its content, reasoning and tool calls, through transformers' response parser."""

from collections.abc import Iterator
from typing import Any

import regex

from turnout._serve import formats
from turnout._serve.calls import Schemas, Syntax, ToolCall, from_object
from turnout._serve.vocabulary import Vocabulary

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_HARMONY_HEADERS = ("<|", "to=")
# A noncharacter. Inside a control token that the model only spells, it keeps the markers from matching.
_BREAK = "\ufdd0"


class Reasoning(str):
    """Text that is no content."""


Delta = str | Reasoning | ToolCall


def _unbroken(delta: Delta) -> Delta:
    if isinstance(delta, ToolCall):
        return ToolCall(*(part.replace(_BREAK, "") for part in delta))
    return type(delta)(delta.replace(_BREAK, ""))


def _marker(spec: dict[str, Any], key: str) -> str:
    """A response template gives each marker as a pattern, a string or a list of strings."""
    literals = spec.get(key, [])
    escaped = map(regex.escape, [literals] if isinstance(literals, str) else literals)
    return str(spec.get(f"{key}_pattern") or "|".join(escaped) or "(?!)")


def own_template(tokenizer: Any, prompt: str) -> dict[str, Any] | None:
    """The tokenizer's response template, if it has one and the prompt is in its format."""
    template = getattr(tokenizer, "response_template", None)
    if not template or not regex.search(_marker(template, "start_anchor"), prompt):
        return None
    fields = {name: dict(field) for name, field in template["fields"].items()}
    for field in fields.values():
        if field.get("open") == "<think>":
            del field["open"]
            field["open_pattern"] = formats.at_start("<think>")
    return {**template, "fields": fields}


class Parser:
    """Splits one answer as it streams. From a tool call that cannot be read onwards, all is content."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: dict[str, Any],
        prefix: str,
        schemas: Schemas,
        format: formats.Format | None,
    ) -> None:
        """`template` is that of `format`, or the tokenizer's own."""
        self._vocabulary, self._schemas = vocabulary, schemas
        self._syntaxes: dict[str, Syntax] = {
            str(index): each for index, each in enumerate(format.syntaxes if format else ())
        }
        tools = [{"name": name, "parameters": parameters} for name, parameters in schemas.items()]
        self._parser = vocabulary.tokenizer.get_response_parser(
            template, prefix=prefix, tools=None if format else tools
        )
        self._fields = template["fields"]
        self._written = ""
        self._spelled = ""
        """The end of the text since the last control token."""
        self._call_start: int | None = None
        self._follows_call = False
        # Such a template drops whatever lies outside its fields.
        self._awaits_header = all({"open", "open_pattern"} & set(field) for field in self._fields.values())
        self._headers = _HARMONY_HEADERS if format is formats.HARMONY else ("",)

    def feed(self, text: str, is_control: bool) -> list[Delta]:
        """Takes one token's text."""
        if is_control:
            self._spelled = ""
        else:
            text = self._break_markers(text)
        return list(map(_unbroken, self._feed(text)))

    def finish(self, whole: bool) -> list[Delta]:
        """Unless the answer is `whole`, a call or header still open was cut short, and is left out."""
        return list(map(_unbroken, self._finish(whole)))

    def _break_markers(self, text: str) -> str:
        """Before each one's last character, since the others may have reached the parser already."""
        done, spelled = len(self._spelled), self._spelled + text
        self._spelled = spelled[-self._vocabulary.longest_control - 1 :]
        for match in reversed(list(self._vocabulary.control_pattern.finditer(spelled))):
            if (last := match.end() - 1 - done) >= 0:
                text = text[:last] + _BREAK + text[last:]
        return text

    def _feed(self, text: str) -> list[Delta]:
        if self._parser is None:
            return [text]
        self._written += text
        if self._awaits_header and not self._may_be(self._headers):
            self._parser = None
            return [self._written]
        deltas: list[Delta] = []
        try:
            deltas.extend(self._deltas(self._parser.feed(text), whole=True))
        except (ValueError, KeyError, TypeError):
            self._parser = None
            deltas.append(self._broken_call())
        return deltas

    def _finish(self, whole: bool) -> list[Delta]:
        if self._parser is None:
            return []
        # The parser waits for more text after a pattern has matched.
        whole |= any(each.last and self._written.endswith(each.closing) for each in self._syntaxes.values())
        deltas: list[Delta] = []
        try:
            deltas.extend(self._deltas(self._parser.finalize()[1], whole))
        except (ValueError, KeyError, TypeError):
            return [*deltas, self._broken_call()] if whole else deltas
        if self._awaits_header and (whole or not self._may_be(_HARMONY_HEADERS)):
            return [self._written]
        return deltas

    def _may_be(self, headers: tuple[str, ...]) -> bool:
        start = self._written.lstrip()
        return any(header.startswith(start[: len(header)]) for header in headers)

    def _last_opening(self, field: str) -> int:
        opening = regex.compile(_marker(self._fields.get(field, {}), "open"), regex.DOTALL)
        return max((match.start() for match in opening.finditer(self._written)), default=len(self._written))

    def _broken_call(self) -> str:
        """As the model wrote it, with its marker, which may have been only a word of its prose."""
        start = self._last_opening("tool_calls") if self._call_start is None else self._call_start
        return self._written[start:]

    def _deltas(self, events: list[dict[str, Any]], whole: bool) -> Iterator[Delta]:
        for event in events:
            self._awaits_header = False
            kind, field = event["type"], event["field"]
            is_call = field == "tool_calls" or field in self._syntaxes
            if kind == "region_chunk" and field in _REASONING_FIELDS:
                yield Reasoning(event["text"])
            elif kind == "region_chunk" and (field == "content" or (is_call and not self._schemas)):
                text = event["text"].lstrip() if self._follows_call else event["text"]
                self._follows_call &= not text
                yield text
            elif kind == "region_open" and is_call:
                self._call_start = self._last_opening(field)
            elif kind == "region_close" and is_call and self._schemas and whole:
                yield from self._calls(field, event["value"])
                self._call_start, self._follows_call = None, True

    def _calls(self, field: str, value: Any) -> list[ToolCall]:
        if field not in self._syntaxes:
            return [from_object(call["function"]) for call in (value if isinstance(value, list) else [value])]
        calls = self._syntaxes[field].read(value.get("name", ""), value["content"], self._schemas)
        return [call._replace(id=value.get("id", "")) for call in calls]
