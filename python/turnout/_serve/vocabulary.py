"""What each token spells, and which of them steer the model and are no text."""

import codecs
import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

# Qwen's, GLM's and DeepSeek's tokenizers add such markers without calling them special.
_MARKUP = re.compile(r"<[|\uff5c].*[|\uff5c]>|\uff5cDSML\uff5c|</?(?:think|tool_\w+|arg_\w+)>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def _any_of(words: Iterable[str]) -> str:
    """A pattern shaped as a trie, because a tokenizer may have thousands of control tokens."""
    ordered = sorted(words)
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in itertools.groupby(filter(None, ordered), lambda word: word[0])
    ]
    if "" in ordered:
        return f"(?:{'|'.join(branches)})?" if branches else ""
    return f"(?:{'|'.join(branches) or '(?!)'})"


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        templates = tokenizer.chat_template or ""
        self.template: str = "".join(templates.values()) if isinstance(templates, dict) else templates
        """The chat template's source."""
        added = tokenizer.added_tokens_decoder
        self.special = {number for number, token in added.items() if token.special}
        self.special.update(tokenizer.all_special_ids)
        self.control: dict[str, int] = {
            token.content: number
            for number, token in added.items()
            if number in self.special
            or _MARKUP.fullmatch(token.content)
            or (token.content in self.template and re.search(r"[^\w\s]", token.content))
        }
        self.control_pattern = re.compile(f"({_any_of(self.control)})")
        self.control_ids = frozenset(self.control.values())
        self.longest_control = max(map(len, self.control), default=0)
        self.size = max(tokenizer.get_vocab().values()) + 1
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._lead_length = len(self.decode(self._lead))
        self.bytes_of = functools.cache(self._bytes_of)

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _bytes_of(self, token: int) -> bytes:
        """In the middle of a text. A model's vocabulary may be padded beyond its tokenizer's."""
        if token >= self.size:
            return b""
        text = self.decode([*self._lead, token])[self._lead_length :]
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        # Part of a character, as SentencePiece or byte-level BPE names it.
        name = self.tokenizer.convert_ids_to_tokens(token)
        if re.fullmatch("<0x..>", name):
            return bytes.fromhex(name[3:5])
        return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else text.encode()

    def label(self, token: int) -> str:
        """The token's name in log probabilities."""
        spelling = self.bytes_of(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class TextStream:
    """Decodes token by token, and holds back a character until it is whole."""

    def __init__(self, vocabulary: Vocabulary, continues: bool = False, keep_special: bool = False) -> None:
        """With `continues`, the text follows another, so SentencePiece's leading space is part of it."""
        self._vocabulary, self._continues = vocabulary, continues
        self._skipped = () if keep_special else vocabulary.special
        self._decoder = _Utf8Decoder("replace")

    def step(self, token: int) -> str:
        if token in self._skipped:
            return ""
        spelling = self._vocabulary.bytes_of(token)
        if not self._continues and spelling.startswith(b" "):
            spelling = spelling[not self._vocabulary.decode([token]).startswith(" ") :]
        self._continues = True
        return self._decoder.decode(spelling)

    def rest(self) -> str:
        return self._decoder.decode(b"", final=True)
