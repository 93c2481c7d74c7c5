"""From text and chats to tokens. In a chat, only the template can write a control token.

Before the template runs, each character of the client's that could be part of a control token is masked. The
control tokens in the template's output are then its own, and all else is encoded as text. transformers'
`sanitize_control_tokens` misses those in a tool's property names, and those that a template puts together.
"""

import dataclasses
import functools
import math
import re
import secrets
from collections.abc import Callable
from typing import Any

import tokenizers

from turnout._serve.vocabulary import Vocabulary

# Templates look these up and compare with them, and some make their role markers of them.
_STRUCTURE = frozenset(
    (
        *("system", "user", "assistant", "tool", "role", "content", "name", "id", "text", "title"),
        *("thinking", "reasoning", "tool_calls", "function", "arguments", "description", "parameters"),
        *("type", "properties", "required", "items", "enum", "object", "array", "string", "number"),
    )
)
_BRACKETS = "<>[]|/\N{FULLWIDTH VERTICAL LINE}"
# A tokenizer takes some 300 bytes for each character, so a longer text is first counted in slices.
_SLICE = 1 << 16
# What a control token typically spells.
_MARKER_CHARACTERS = 8

Check = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    text: str
    """With the client's control tokens masked."""


class _Mask:
    """Writes a character in digits, which pass unchanged through a template's filters, after a secret."""

    def __init__(self, room: float) -> None:
        self.secret = str(10**19 + secrets.randbelow(9 * 10**19))
        self._room = room

    def spend(self, characters: int) -> None:
        """Masking, and a template that indents JSON, make far more text than a request's body had."""
        self._room -= characters
        if self._room < 0:
            raise ValueError("The input has too many markers or nested values for the context.")

    def hide(self, character: str) -> str:
        return f"{self.secret}{ord(character):07}"

    def pieces(self, text: str) -> list[str]:
        """The text as it was, cut on both sides of each masked character."""
        first, *others = text.split(self.secret)
        return [first, *(piece for other in others for piece in (chr(int(other[:7])), other[7:]))]

    def reveal(self, text: str) -> str:
        return "".join(self.pieces(text))


class Prompts:
    """Its methods raise ValueError. One thread at a time may use it."""

    def __init__(self, vocabulary: Vocabulary, max_characters: float = math.inf) -> None:
        self._max_characters = max_characters
        self._vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        control = vocabulary.control
        self._control_ids = vocabulary.control_ids - {self._tokenizer.unk_token_id}
        self._start = re.compile(f"(?={vocabulary.control_pattern.pattern}).", re.DOTALL)
        self._heads = {token[:cut] for token in control for cut in range(1, len(token))}
        self._tails = {token[cut:] for token in control for cut in range(1, len(token))}
        self._names = {token.strip(_BRACKETS) for token in control}
        self._alias = secrets.token_hex(16)

    def exceeds(self, text: str, tokens: int) -> bool:
        """Whether a long text is sure to have more tokens than that."""
        if len(text) <= _SLICE:
            return False
        count = 0
        for start in range(0, len(text), _SLICE):
            # A cut may add a few tokens.
            count += len(self._encode(text[start : start + _SLICE])) - 16
            if count > tokens:
                return True
        return False

    def chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        check: Check = lambda text: None,
    ) -> ChatPrompt:
        """`check` gets the text before it is encoded, and may raise."""
        mask = _Mask(self._max_characters)
        masked = self._render(messages, tools, variables or {}, mask)
        text = mask.reveal(masked)
        check(text)
        parts = self._vocabulary.control_pattern.split(masked)
        own = self._control_in([self._vocabulary.control[token] for token in parts[1::2]])
        tokens = self._encode(text)
        if self._control_in(tokens) != own:
            tokens = self._encode_as_text(parts, mask)
        if self._control_in(tokens) != own:
            raise ValueError("The messages spell a control token that the tokenizer cannot encode as text.")
        return ChatPrompt(tokens, masked)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _control_in(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token in self._control_ids]

    def _render(self, messages: Any, tools: Any, variables: dict[str, Any], mask: _Mask) -> str:
        messages, tools = self._masked(messages, mask), self._masked(tools, mask)
        variables = {name: self._masked(value, mask) for name, value in variables.items()}
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **variables
                )
            )
        # A template may raise anything at messages that it cannot lay out.
        except Exception as error:
            raise ValueError(f"The chat template refused the input: {mask.reveal(str(error))}") from error

    def _masked(self, value: Any, mask: _Mask, depth: int = 0) -> Any:
        mask.spend(depth)
        if isinstance(value, dict):
            return {
                self._masked(key, mask): self._masked(item, mask, depth + 1) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._masked(item, mask, depth + 1) for item in value]
        if not isinstance(value, str) or value in _STRUCTURE or not value.strip():
            return value
        # A template may trim the text, and may put more text or brackets right beside it.
        text = value.strip()
        start = len(value) - len(value.lstrip())
        hidden = set()
        for match in self._start.finditer(value):
            mask.spend(_MARKER_CHARACTERS)
            hidden.add(match.start())
        cuts = range(1, min(self._vocabulary.longest_control, len(text) + 1))
        if any(text[:cut] in self._tails for cut in cuts):
            hidden.add(start)
        if any(text[-cut:] in self._heads for cut in cuts) or text.strip(_BRACKETS) in self._names:
            hidden.add(start + len(text) - 1)
        pieces, done = [], 0
        for place in sorted(hidden):
            pieces += [value[done:place], mask.hide(value[place])]
            done = place + 1
        return "".join(pieces) + value[done:]

    def _encode_as_text(self, parts: list[str], mask: _Mask) -> list[int]:
        """Every other part is a control token."""
        if not self._tokenizer.is_fast:
            return [token for piece in mask.pieces("".join(parts)) for token in self._encode(piece)]
        twin, original = self._twin
        text = "".join(
            self._alias + part if index % 2 else mask.reveal(part) for index, part in enumerate(parts)
        )
        [encoding] = twin.encode_batch_fast([text], add_special_tokens=False)
        return [original.get(token, token) for token in encoding.ids]

    @functools.cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[Any, int]]:
        """A tokenizer that knows the control tokens only by secret names, and its added tokens' real ids."""
        backend = self._tokenizer.backend_tokenizer
        twin = tokenizers.Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        for token in added.values():
            if token.content in self._vocabulary.control:
                token.content = self._alias + token.content
        twin.add_tokens(list(added.values()))
        return twin, {twin.token_to_id(token.content): number for number, token in added.items()}
