"""How models lay out an answer. The prompt's last turn marker says which layout to expect."""

import dataclasses
import re
from typing import Any

import regex

from turnout._serve import calls
from turnout._serve.calls import SPACE, Syntax

_HARMONY_CONTENT = r"<\|channel\|>(?:final|commentary)(?: ?(?:<\|constrain\|>)?\w+)?<\|message\|>"


def at_start(tag: str) -> str:
    """Reasoning's tags count only at the start of an answer. Later they are its text."""
    return rf"\A{SPACE}{re.escape(tag)}"


@dataclasses.dataclass(frozen=True)
class Format:
    anchor: str
    """A pattern for what starts the assistant's turn."""
    syntaxes: tuple[Syntax, ...]
    """All are read. A grammar has the first written whose sign is in the chat template, or else the last."""
    reasoning: tuple[str, str] = ("<think>", "</think>")
    answer: str = ""
    """What a grammar puts before the content."""
    sign: str = ""
    """What a chat template holds if this is its format, and not a later one with the same anchor."""

    def syntax(self, chat_template: str) -> Syntax:
        taught = (each for each in self.syntaxes if each.sign and each.sign in chat_template)
        return next(taught, self.syntaxes[-1])

    def response_template(self, with_calls: bool) -> dict[str, Any]:
        """For transformers' parser, which finds the regions. A call's field is its syntax's index."""
        syntaxes = self.syntaxes if with_calls or self is HARMONY else ()
        fields: dict[str, Any] = {str(index): _call_field(each) for index, each in enumerate(syntaxes)}
        if self is HARMONY:
            fields["thinking"] = {"open": self.reasoning[0], "close": "<|end|>"}
            fields["content"] = {"open_pattern": _HARMONY_CONTENT, "close": ["<|end|>", "<|return|>"]}
        else:
            opening, closing = self.reasoning
            ends = [re.escape(closing) + SPACE, *(f"(?={each.marker})" for each in syntaxes if each.marker)]
            fillers = [at_start(closing) + SPACE, *(each.filler for each in syntaxes if each.filler)]
            fields["thinking"] = {"open_pattern": at_start(opening), "close_pattern": "|".join(ends)}
            fields["content"] = {"close_pattern": "|".join(fillers)}
        return {"start_anchor_pattern": r"\A", "fields": fields}


def _call_field(syntax: Syntax) -> dict[str, Any]:
    names = [*regex.compile(syntax.opening).groupindex, "content"]
    closing: dict[str, Any] = {"close": list(syntax.closing)} if syntax.closing else {}
    if syntax.last:
        closing = {"close_pattern": f"(?<=(?:{syntax.last}){SPACE}){re.escape(syntax.closing[0])}"}
    elif syntax.marker and not syntax.closing:
        closing = {"close_pattern": f"(?={syntax.marker})"}
    return {
        "open_pattern": syntax.opening,
        **closing,
        "content_args": {"strip": False},
        "transform": {name: f"{{{name}}}" for name in names},
    }


HARMONY = Format(
    r"<\|start\|>assistant",
    (calls.HARMONY,),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "<|channel|>final<|message|>",
)
BARE = Format("", (calls.BARE,))
_MISTRAL = Format(r"\[/(?:INST|TOOL_RESULTS|SYSTEM_PROMPT)\]", (calls.MISTRAL_ARGS, calls.MISTRAL))
_FORMATS = (
    HARMONY,
    Format(r"<\|im_start\|>assistant\n?", (calls.QWEN_CODER, calls.HERMES)),
    Format(r"<\|assistant\|>", (calls.GLM, calls.HERMES)),
    Format(
        calls.wide("<¦Assistant¦>|<¦tool~outputs?~end¦>|</function_results>"),
        (calls.DSML_V4, calls.DSML, calls.DEEPSEEK_V3, calls.DEEPSEEK_V31),
    ),
    Format(r"<\|im_assistant\|>(?:assistant<\|im_middle\|>)?", (calls.KIMI,)),
    Format(r"<\|end_of_role\|>", (calls.HERMES, calls.GRANITE)),
    Format(r"\]~b\]ai\n?", (calls.MINIMAX,)),
    # A tool's result lies inside the model's turn, which then goes on.
    Format(r"<\|turn>model\n?|<tool_response\|>", (calls.GEMMA,), ("<|channel>thought\n", "<channel|>")),
    dataclasses.replace(_MISTRAL, reasoning=("[THINK]", "[/THINK]"), sign="[THINK]"),
    _MISTRAL,
)


def find(prompt: str, chat_template: str) -> tuple[Format | None, str]:
    """The prompt's format, and what the prompt has already written of the answer."""
    for each in _FORMATS:
        prefill = "".join(rf"(?:{re.escape(tag)}\s*)?" for tag in each.reasoning)
        match = re.search(rf"(?:{each.anchor})(\s*{prefill})\Z", prompt[-256:])
        if match and each.sign in chat_template:
            return each, match[1]
    return None, ""
