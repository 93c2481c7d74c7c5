"""From a chat request to the messages, tools and variables that chat templates expect."""

import contextlib
import hashlib
import itertools
import json
import re
from typing import Any, Literal, NamedTuple

import pydantic_core

from turnout._serve import formats
from turnout._serve.errors import invalid
from turnout._serve.requests import Chat, Message

_INLINE_REASONING = re.compile(r"\s*<think>\n*(.*?)\n*</think>\n*(.*)", re.DOTALL)
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def _is_harmony(template: str) -> bool:
    return "<|channel|>" in template


class Dialect(NamedTuple):
    """What a chat template needs, if it is to write tools and their calls."""

    whole_tools: bool = False
    """gpt-oss's fails on a tool with no description, and Qwen3-Coder's first on one with no parameters."""
    arguments_as_text: bool = False
    """DeepSeek's add a call's arguments to a string. Most take a mapping."""
    short_ids: bool = False
    """Mistral's older ones refuse a call's id unless it has nine letters and digits."""
    preambles: Literal["kept", "past", "never"] = "kept"
    """Where content may stand beside a call. In the current turn it makes Gemma's end that turn."""
    efforts: tuple[str, ...] = _EFFORTS
    """The values of `reasoning_effort` that it knows."""


def find_dialect(tokenizer: Any, template: str) -> Dialect:
    """The first in which the template writes a sample call, and then starts an answer. Some write none."""

    def rendered(request: Chat, dialect: Dialect) -> str | None:
        # A template may raise anything at messages that it cannot lay out.
        with contextlib.suppress(Exception):
            options = {"tools": declared(request.tools, dialect) or None, **variables(request, dialect)}
            chat = messages(request, template, dialect)
            return str(
                tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options)
            )
        return None

    call = {"id": "call_0", "function": {"name": "f", "arguments": {"x": "sample value"}}}
    turns: list[dict[str, Any]] = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "c"},
    ]
    efforts: tuple[str, ...] = ("low", "medium", "high")
    if not _is_harmony(template):
        asking = (Chat.model_validate({"messages": turns[:1], "reasoning_effort": each}) for each in _EFFORTS)
        efforts = tuple(str(each.reasoning_effort) for each in asking if rendered(each, Dialect()))
    sample = Chat.model_validate(
        {
            "messages": [*turns, {"role": "assistant", "content": "d"}, *turns],
            "tools": [{"type": "function", "function": {"name": "f"}}],
        }
    )
    flags, writing = (False, True), []
    for needs in itertools.product(flags, flags, flags, ("kept", "past", "never")):
        dialect = Dialect._make((*needs, efforts))
        if "sample value" in (prompt := rendered(sample, dialect) or ""):
            if formats.find(prompt, template)[0]:
                return dialect
            writing.append(dialect)
    return writing[0] if writing else Dialect(efforts=efforts)


def messages(request: Chat, template: str, dialect: Dialect) -> list[dict[str, Any]]:
    asked = max((index for index, each in enumerate(request.messages) if each.role == "user"), default=0)
    return [_message(each, template, dialect, index < asked) for index, each in enumerate(request.messages)]


def _message(message: Message, template: str, dialect: Dialect, is_past: bool) -> dict[str, Any]:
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
        call["id"] = _call_id(call["id"], dialect)
        call["function"]["arguments"] = _arguments(call["function"]["arguments"], dialect.arguments_as_text)
    has_preamble = dialect.preambles == "kept" or (dialect.preambles == "past" and is_past)
    # gpt-oss's writes either of them as the reasoning, and refuses both.
    if calls and content and (not has_preamble or (thoughts and _is_harmony(template))):
        thoughts, content = f"{thoughts}\n{content}" if thoughts else content, ""

    # Templates that do not know the developer's role drop the message, and gpt-oss's treats the two alike.
    role = "system" if message.role == "developer" else message.role
    answered = _call_id(message.tool_call_id or "", dialect) if role == "tool" else message.tool_call_id
    optional: dict[str, Any] = {"name": message.name, "tool_calls": calls, "tool_call_id": answered}
    if thoughts and role == "assistant" and "[THINK]" in template:
        # All of Mistral's read it as a part. Those that also read a field refuse to get both.
        text = [{"type": "text", "text": content}] if content else []
        optional["content"] = [{"type": "thinking", "thinking": thoughts}, *text]
    else:
        optional |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thoughts)
    given = {name: value for name, value in optional.items() if value}
    return {"role": role, "content": content, **given, **(message.model_extra or {})}


def _call_id(given: str, dialect: Dialect) -> str:
    """A hash keeps a call paired with its result, and the prompt the same from request to request."""
    if not dialect.short_ids or re.fullmatch("[a-zA-Z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:9]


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


def _nearest(effort: str, known: tuple[str, ...]) -> str:
    """Of two that are as near, the higher. A little reasoning does not become none."""
    others = [each for each in reversed(known) if each != "none" or effort == "none"]
    return min(others, key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort)), default=effort)


def variables(request: Chat, dialect: Dialect) -> dict[str, Any]:
    named: dict[str, Any] = {"verbosity": request.verbosity} if request.verbosity else {}
    if effort := request.reasoning_effort:
        # Qwen's and GLM's templates have the first switch, and DeepSeek's the second.
        named |= dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        named["reasoning_effort"] = _nearest(effort, dialect.efforts)
    return named | request.chat_template_kwargs
