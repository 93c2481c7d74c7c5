"""The ways in which libraries pack integer codes into words, and the re-layout of int4 into Turnout's."""

import dataclasses
import math

import torch
from torch import Tensor

from turnout._weights import codes as _codes

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_WORD_BITS = {"I32": 32, "U8": 8, "I8": 8}


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a logical [rows, columns] matrix of codes is stored. The default is `Weight.int4`'s own."""

    bits: int = 4
    dtype: str = "I32"
    along_rows: bool = False
    """A word holds neighbouring rows, not neighbouring columns."""
    transposed: bool = False
    """The matrix of words is stored with the columns first."""
    order: tuple[int, ...] = ()
    """Which of the neighbours each field of a word holds, lowest field first. Empty means in turn."""
    signed: bool = False
    """Two's complement. Otherwise the middle code stands for 0."""
    less_one: bool = False
    """As GPTQ's first version stores zero points."""

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def _per_word(self) -> int:
        return _WORD_BITS[self.dtype] // self.bits

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        if self.along_rows:
            rows = math.ceil(rows / self._per_word)
        else:
            columns = math.ceil(columns / self._per_word)
        return (columns, rows) if self.transposed else (rows, columns)

    def extents(self, stored: Tensor) -> tuple[range, range]:
        """All the rows and columns that these words hold."""
        rows, columns = stored.shape[:: -1 if self.transposed else 1]
        if self.along_rows:
            return range(rows * self._per_word), range(columns)
        return range(rows), range(columns * self._per_word)

    def codes(self, stored: Tensor, rows: range, columns: range, device: torch.device) -> Tensor:
        """These rows and columns as uint8 on `device`, unsigned. Only their words are read."""
        packed, plain = (rows, columns) if self.along_rows else (columns, rows)
        first, last = packed.start // self._per_word, math.ceil(packed.stop / self._per_word)
        words = stored if self.along_rows == self.transposed else stored.T
        words = (
            words[plain.start : plain.stop, first:last]
            .to(device)
            .clone(memory_format=torch.contiguous_format)
        )
        if self.less_one:
            # GPTQModel subtracts from the whole word, so a zero point of 0 has borrowed from its neighbour.
            words += sum(1 << shift for shift in range(0, 32, self.bits))
        codes = words.view(torch.uint8)
        codes = _codes.unpack_nibbles(codes) if self.bits == 4 else codes
        codes = codes.view(len(plain), last - first, self._per_word)
        if self.order:
            codes = torch.stack([codes[..., self.order.index(each)] for each in range(self._per_word)], -1)
        codes = codes.flatten(1).narrow(1, packed.start % self._per_word, len(packed))
        codes = codes ^ self.middle if self.signed else codes
        return codes.T if self.along_rows else codes

    def int4_words(self, stored: Tensor, rows: range, columns: range, device: torch.device) -> Tensor:
        """These rows and columns as `Weight.int4` takes them. The columns are whole words."""
        if dataclasses.replace(self, transposed=False) != Packing():
            return (
                _codes.pack_nibbles(self.codes(stored, rows, columns, device)).contiguous().view(torch.int32)
            )
        words = stored.T if self.transposed else stored
        return words[rows.start : rows.stop, columns.start // 8 : columns.stop // 8]
