"""From a chat request to the messages, tools and variables that chat templates expect."""

import contextlib
import itertools
import json
import re
from typing import Any, NamedTuple

import pydantic_core

from turnout._serve.errors import invalid
from turnout._serve.requests import Chat, Message

_INLINE_REASONING = re.compile(r"\s*<think>\n*(.*?)\n*</think>\n*(.*)", re.DOTALL)
_HARMONY_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def _is_harmony(template: str) -> bool:
    return "<|channel|>" in template


class Dialect(NamedTuple):
    """What a chat template needs, if it is to write tools and their calls."""

    whole_tools: bool = False
    """gpt-oss's fails on a tool with no description, and Qwen3-Coder's first on one with no parameters."""
    arguments_as_text: bool = False
    """DeepSeek's add a call's arguments to a string. Most take a mapping."""


def find_dialect(tokenizer: Any) -> Dialect:
    """The first in which the template writes a sample call. Some templates write none."""
    call = {"id": "abcdefghi", "function": {"name": "f", "arguments": {"x": "sample value"}}}
    turns: list[dict[str, Any]] = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "b"},
    ]
    sample = Chat.model_validate(
        {"messages": turns, "tools": [{"type": "function", "function": {"name": "f"}}]}
    )
    for dialect in itertools.starmap(Dialect, itertools.product((False, True), repeat=len(Dialect._fields))):
        # A template may raise anything at messages that it cannot lay out.
        with contextlib.suppress(Exception):
            chat, shown = messages(sample, "", dialect), declared(sample.tools, dialect)
            if "sample value" in tokenizer.apply_chat_template(chat, tools=shown, tokenize=False):
                return dialect
    return Dialect()


def messages(request: Chat, template: str, dialect: Dialect) -> list[dict[str, Any]]:
    return [_message(message, template, dialect.arguments_as_text) for message in request.messages]


def _message(message: Message, template: str, arguments_as_text: bool) -> dict[str, Any]:
    parts = [getattr(part, part.type) for part in message.content or () if part.type != "thinking"]
    content = "\n".join([*parts, message.refusal] if message.refusal else parts)
    thoughts = message.thoughts()
    # Such a template would take the content apart itself, but it does not get to see the markers.
    inline = message.role == "assistant" and "</think>" in template and _INLINE_REASONING.fullmatch(content)
    if inline and not thoughts:
        thoughts, content = inline.groups()
    calls = [call.model_dump() for call in message.tool_calls]
    if message.function_call and not calls:
        calls = [{"id": "", "type": "function", "function": message.function_call.model_dump()}]
    for call in calls:
        call["function"]["arguments"] = _arguments(call["function"]["arguments"], arguments_as_text)
    if calls and thoughts and content and _is_harmony(template):
        # It writes either of them as the reasoning, and refuses both.
        thoughts, content = f"{thoughts}\n{content}", ""

    # Templates that do not know the developer's role drop the message, and gpt-oss's treats the two alike.
    role = "system" if message.role == "developer" else message.role
    optional = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    optional |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thoughts)
    given = {name: value for name, value in optional.items() if value}
    return {"role": role, "content": content, **given, **(message.model_extra or {})}


def _arguments(arguments: str | dict[str, Any], as_text: bool) -> str | dict[str, Any]:
    """Any but a JSON object stay as they are: the server itself passes on whatever the model wrote."""
    if isinstance(arguments, dict):
        return json.dumps(arguments, ensure_ascii=False) if as_text else arguments
    with contextlib.suppress(ValueError):
        if not as_text and isinstance(parsed := pydantic_core.from_json(arguments or "{}"), dict):
            return parsed
    return arguments or "{}"


def tools(request: Chat) -> list[dict[str, Any]]:
    """Those that the model is shown."""
    offered = [tool["function"]["name"] for tool in request.tools]
    names = request.tool_choice.names()
    if unknown := set(names or ()).difference(offered):
        message = f"tool_choice names {min(unknown)!r}; expected one of the tools."
        raise invalid("tool_choice", message)
    allowed = set(offered if names is None or request.tool_choice.type == "function" else names)
    if request.tool_choice.requires_call() and not allowed:
        raise invalid("tool_choice", "tool_choice requires a call; expected some tools.")
    return [tool for tool in request.tools if tool["function"]["name"] in allowed]


def declared(tools: list[dict[str, Any]], dialect: Dialect) -> list[dict[str, Any]]:
    """The tools as the template takes them."""
    if not dialect.whole_tools:
        return tools
    blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": blanks | tool["function"]} for tool in tools]


def variables(request: Chat, template: str) -> dict[str, Any]:
    named: dict[str, Any] = {"verbosity": request.verbosity} if request.verbosity else {}
    if effort := request.reasoning_effort:
        # Qwen's and GLM's templates have the first switch, and DeepSeek's the second.
        named |= dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        named["reasoning_effort"] = _HARMONY_EFFORT.get(effort, effort) if _is_harmony(template) else effort
    return named | request.chat_template_kwargs
