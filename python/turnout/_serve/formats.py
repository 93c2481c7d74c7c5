"""How models lay out an answer. The prompt's last turn marker says which layout to expect."""

import dataclasses
import re
from typing import Any

from turnout._serve import calls
from turnout._serve.calls import SPACE, Syntax

# These tags count only at the start of an answer. Later they are its text.
THINK = rf"\A{SPACE}<think>"
_THINKING = {"open_pattern": THINK, "close_pattern": rf"</think>{SPACE}"}
_NO_THINKING = rf"\A{SPACE}</think>{SPACE}"
_HARMONY_CONTENT = r"<\|channel\|>(?:final|commentary)(?: ?(?:<\|constrain\|>)?\w+)?<\|message\|>"
# What a template may write of the answer itself.
_PREFILL = r"\s*(?:<think>\s*)?(?:</think>\s*)?"


@dataclasses.dataclass(frozen=True)
class Format:
    anchor: str
    """A pattern for what starts the assistant's turn."""
    syntaxes: tuple[Syntax, ...]
    """All are read. A grammar has the first written whose sign is in the chat template, or else the last."""
    reasoning: tuple[str, str] = ("<think>", "</think>")
    answer: str = ""
    """What a grammar puts before the content."""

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
            fillers = [_NO_THINKING, *(each.filler for each in syntaxes if each.filler)]
            fields |= {"thinking": _THINKING, "content": {"close_pattern": "|".join(fillers)}}
        return {"start_anchor_pattern": r"\A", "fields": fields}


def _call_field(syntax: Syntax) -> dict[str, Any]:
    names = [*re.compile(syntax.opening).groupindex, "content"]
    closing: dict[str, Any] = {"close": list(syntax.closing)} if syntax.closing else {}
    if syntax.last:
        closing = {"close_pattern": f"(?<=(?:{syntax.last}){SPACE}){re.escape(syntax.closing[0])}"}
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
_FORMATS = (
    HARMONY,
    Format(r"<\|im_start\|>assistant\n?", (calls.QWEN_CODER, calls.HERMES)),
    Format(r"<\|assistant\|>", (calls.GLM, calls.HERMES)),
    Format(
        calls.wide("<¦Assistant¦>|<¦tool~outputs?~end¦>|</function_results>"),
        (calls.DSML, calls.DEEPSEEK_V3, calls.DEEPSEEK_V31),
    ),
    Format(r"<\|im_assistant\|>(?:assistant<\|im_middle\|>)?", (calls.KIMI,)),
    Format(r"<\|end_of_role\|>", (calls.HERMES, calls.GRANITE)),
    Format(r"\[/INST\]|\[/TOOL_RESULTS\]", (calls.MISTRAL,)),
)


def find(prompt: str) -> tuple[Format | None, str]:
    """The prompt's format, and what the prompt has already written of the answer."""
    for each in _FORMATS:
        if match := re.search(rf"(?:{each.anchor})({_PREFILL})\Z", prompt[-256:]):
            return each, match[1]
    return None, ""
