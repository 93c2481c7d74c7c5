"""From a model's text to its answer, reasoning and tool calls, by transformers' response templates."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from transformers.cli.serving.utils import ReasoningText, ToolCall, get_response_template
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

Delta = str | ReasoningText | ToolCall

_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# As in OpenAI's API, arguments that are not valid JSON reach the client as the model wrote them.
_JSON_CALL = {
    "repeats": True,
    "content": "json",
    "content_args": {"allow_non_json": True},
    "transform": _CALL,
}
# These tags count only at the start of an answer. Later they are its text.
_THINKING = {"open_pattern": r"\A\s*<think>", "close_pattern": r"</think>\s*"}
_NO_THINKING = r"\A\s*</think>\s*"


def _tagged_call(opening: str, closing: str, argument: str) -> dict[str, Any]:
    return {
        "open_pattern": opening,
        "close": closing,
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": _CALL,
    }


_HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        # The recipient may come before the channel or after it.
        "tool_calls": {
            "open_pattern": r"to=(?:functions\.)?(?P<name>[^\s<]+).*?<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
            **_JSON_CALL,
        },
        "content": {
            "open_pattern": r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
            "close": ["<|end|>", "<|return|>"],
        },
    },
}

_GLM = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": _THINKING,
        "tool_calls": _tagged_call(
            r"\s*<tool_call>\s*(?P<name>[^\s<]+)(?=[\s<])",
            "</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        "content": {"close_pattern": _NO_THINKING},
    },
}


def _full_width(text: str) -> str:
    """DeepSeek's markers have full-width bars, written ¦ here, and lower blocks, written ~."""
    return text.replace("¦", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


# V3 and R1 put the type first and fence the arguments; V3.1 does neither.
_DEEPSEEK_V3 = {
    "start_anchor_pattern": _full_width("<¦Assistant¦>|<¦tool~outputs?~end¦>"),
    "fields": {
        "thinking": _THINKING,
        "tool_calls": {
            "open_pattern": _full_width(
                r"\s*<¦tool~call~begin¦>(?:function<¦tool~sep¦>(?P<name>[^\n]+)\n```json"
                r"|(?!function<)(?P<name>[^<]+)<¦tool~sep¦>)"
            ),
            "close_pattern": _full_width(r"(?:\s*```)?\s*<¦tool~call~end¦>"),
            **_JSON_CALL,
        },
        "content": {"close_pattern": _NO_THINKING + _full_width(r"|\s*<¦tool~calls~(?:begin|end)¦>")},
    },
}

_DEEPSEEK_V32 = {
    "start_anchor": [_full_width("<¦Assistant¦>"), "</function_results>"],
    "fields": {
        "thinking": _THINKING,
        "tool_calls": _tagged_call(
            _full_width(r'\s*<¦DSML¦invoke name="(?P<name>[^"]+)">'),
            _full_width("</¦DSML¦invoke>"),
            _full_width(r'<¦DSML¦parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</¦DSML¦parameter>'),
        ),
        "content": {"close_pattern": _NO_THINKING + _full_width(r"|\s*</?¦DSML¦function_calls>")},
    },
}

_GRANITE = {
    "start_anchor": "<|end_of_role|>",
    "fields": {
        "tool_calls": {
            "open": ["<|tool_call|>", "<tool_call>"],
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
            "transform_each": True,
        },
        "content": {},
    },
}

_TEMPLATES = {
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V32,
    "glm4_moe": _GLM,
    "glm_moe_dsa": _GLM,
    "gpt_oss": _HARMONY,
    "granitemoe": _GRANITE,
}


def parser_for(tokenizer: Any, model: Any, prompt: str, tools: list[dict[str, Any]]) -> "Parser | None":
    """By the tokenizer's own template, else transformers', else Turnout's, if the prompt is in its format."""
    template: Any = get_response_template(tokenizer, model) or _TEMPLATES.get(model.config.model_type)
    if template is None:
        return None
    thinking = dict(template["fields"].get("thinking", {}))
    if thinking.pop("open", None) == "<think>":
        thinking["open_pattern"] = _THINKING["open_pattern"]
        template = {**template, "fields": {**template["fields"], "thinking": thinking}}
    loaded = load_response_template(template)
    return Parser(loaded, prompt, tools) if loaded.start_anchor_re.search(prompt) else None


class Parser:
    """Splits one answer as it streams. From a tool call that cannot be read onwards, all is plain text."""

    def __init__(self, template: ResponseTemplate, prompt: str, tools: list[dict[str, Any]]) -> None:
        self._parser: ResponseParser | None = ResponseParser(template, prefix=prompt, tools=list(tools))
        self._calls = template.fields.get("tool_calls")
        self._tagged = self._calls is not None and self._calls.content == "xml-inline"
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        self._written = ""
        self._call_start: int | None = None
        # Such a template drops whatever lies outside its fields.
        self._awaits_header = template.implicit is None

    def feed(self, text: str) -> list[Delta]:
        if self._parser is None:
            return [text]
        self._written += text
        try:
            return list(self._deltas(self._parser.feed(text)))
        except (ValueError, KeyError, TypeError):
            self._parser = None
            return [self._broken_call()]

    def finish(self, whole: bool) -> list[Delta]:
        """Unless the answer is `whole`, a call or header still open was cut short, and is left out."""
        if self._parser is None:
            return []
        try:
            deltas = list(self._deltas(self._parser.finalize()[1]))
        except (ValueError, KeyError, TypeError):
            return [self._broken_call()]
        if self._awaits_header and (whole or not self._written.lstrip().startswith(("<|", "to="))):
            return [self._written]
        return [delta for delta in deltas if whole or not isinstance(delta, ToolCall)]

    def _last_opening(self) -> int:
        opening = self._calls and self._calls.open_re
        starts = [match.start() for match in opening.finditer(self._written)] if opening else []
        return max(starts, default=len(self._written))

    def _broken_call(self) -> str:
        """As the model wrote it, with its marker, which may have been only a word of its prose."""
        return self._written[self._last_opening() if self._call_start is None else self._call_start :]

    def _deltas(self, events: list[dict[str, Any]]) -> Iterator[Delta]:
        for event in events:
            self._awaits_header = False
            match event["type"], event["field"]:
                case "region_chunk", "content":
                    yield event["text"]
                case "region_chunk", "thinking":
                    yield ReasoningText(event["text"])
                case "region_open", "tool_calls":
                    self._call_start = self._last_opening()
                case "region_close", "tool_calls":
                    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    yield from (self._call(**call["function"]) for call in calls)
                    self._call_start = None

    def _call(self, name: str, arguments: Any) -> ToolCall:
        if not isinstance(name, str):
            raise TypeError(name)
        if self._tagged:
            # Between tags, all but strings are JSON. transformers reads only those whose type is declared.
            declared = self._schemas.get(name, {}).get("properties", {})
            for key, value in arguments.items():
                if isinstance(value, str) and key in declared and '"string"' not in json.dumps(declared[key]):
                    with contextlib.suppress(ValueError):
                        arguments[key] = json.loads(value)
        return ToolCall(
            name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
