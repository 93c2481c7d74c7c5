"""The start of a text file, as the windows of tokens that a model is to predict."""

import dataclasses
import io
import json
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

# A tokenizer takes some 300 bytes for each character, so the text is read in slices.
_SLICE = 1 << 16
# Tokenizers split there anyway: between a letter and a space.
_LAST_WORD_END = re.compile(r".*[^\W\d_](?= )", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Tokens:
    start: list[int]
    """What the tokenizer puts before any text, such as a BOS token."""
    ids: "array[int]"
    is_whole: bool
    """Whether the text ends here."""

    def windows(self, size: int) -> list[range]:
        """The places of the tokens that each call predicts. Only the text's first is never predicted."""
        places, step = range(1, len(self.ids)), size - len(self.start)
        return [places[first : first + step] for first in range(0, len(places), step)]

    def inputs(self, window: range) -> Tensor:
        return torch.tensor([*self.start, *self.ids[window.start - 1 : window.stop - 1]])

    def targets(self) -> Tensor:
        return torch.frombuffer(self.ids, dtype=torch.int32)[1:]


def read_tokens(path: Path, tokenizers: Sequence[tuple[str, Any]], limit: int) -> Tokens:
    """At most `limit` tokens, and no more of the file than they need. Both named tokenizers must agree."""
    (name, first), (other_name, other) = tokenizers
    if difference := _difference(first, other):
        raise _different(name, other_name, difference)
    ids, text = array("i"), ""
    for number, text in enumerate(_read_slices(path)):
        encoded = _encode(first, text, is_first=number == 0)
        if _encode(other, text, is_first=number == 0) != encoded:
            raise _different(name, other_name, f"they split {path} into different tokens")
        ids.extend(encoded)
        if len(ids) > limit:
            break
    if len(ids) < 2:
        found = "gives too few tokens" if text else "is empty"
        raise ValueError(f"TEXT_FILE {path} {found}; expected text of at least two tokens.")
    return Tokens(_start(first), ids[:limit], len(ids) <= limit)


def _different(name: str, other_name: str, difference: str) -> ValueError:
    return ValueError(
        f"{name} and {other_name} have different tokenizers: {difference}; "
        "expected the same one, since their predictions are compared token by token."
    )


def _difference(first: Any, second: Any) -> str | None:
    ours, theirs = first.get_vocab(), second.get_vocab()
    if unshared := ours.items() ^ theirs.items():
        token, _ = min(unshared, key=lambda item: item[::-1])
        places = (f"token {each[token]}" if token in each else "missing" for each in (ours, theirs))
        return "{!r} is {} in the first and {} in the second".format(token, *places)
    if _start(first) != _start(second):
        return f"a text starts with the tokens {_start(first)} and {_start(second)}"
    return None


def _start(tokenizer: Any) -> list[int]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return list(encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)])


def _encode(tokenizer: Any, text: str, is_first: bool) -> list[int]:
    """A control token that the text spells stays text."""

    def encode(text: str) -> list[int]:
        return list(
            tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        )

    # After another word, or some tokenizers would add the space that they put before a whole text.
    return encode(text) if is_first or text[0] != " " else encode(f"a{text}")[len(encode("a")) :]


def _read_slices(path: Path) -> Iterator[str]:
    expected = "expected plain text, saved as UTF-8 or UTF-16"
    with path.open("rb") as stream:
        encoding = json.detect_encoding(stream.peek(4)[:4])
        try:
            for text in _slices(io.TextIOWrapper(stream, encoding)):
                if "\0" in text:
                    raise ValueError(f"TEXT_FILE {path} is binary, since it holds a NUL; {expected}.")
                yield text
        except UnicodeDecodeError as error:
            found = error.object[error.start : error.end].hex(" ")
            raise ValueError(
                f"TEXT_FILE {path} is binary or in another encoding, since it holds the bytes {found}; "
                f"{expected}."
            ) from None


def _slices(stream: TextIO) -> Iterator[str]:
    text = stream.read(_SLICE)
    while more := stream.read(_SLICE):
        cut = word.end() if (word := _LAST_WORD_END.match(text, len(text) // 2)) else len(text)
        yield text[:cut]
        text = text[cut:] + more
    if text:
        yield text
