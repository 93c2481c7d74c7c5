"""Who holds each page of the cache, and which prefix each full page has the keys of."""

import collections
import hashlib
import math
from array import array
from collections.abc import Sequence

import numpy as np


class PageTable:
    """One request's pages."""

    def __init__(self, groups: int, columns: int) -> None:
        self.pages = np.full((groups, columns), -1, np.int32)
        """A block table's row for each group of layers. It is -1 where the request holds no page."""
        self.length = 0
        """The tokens whose keys are in the cache, or will be after the steps already scheduled."""
        self.digests: list[bytes] = []
        """For each page of tokens, a hash of them and of all before."""
        self.shared = 0
        """The columns that others can find."""


class PagePool:
    """A full page stays in the cache after its last holder has gone, until its memory is needed."""

    def __init__(self, pages: int, page_size: int, windows: Sequence[int | None]) -> None:
        """`windows` has one entry for each group of layers."""
        self.page_size, self._windows = page_size, windows
        self._holders = [0] * pages
        self._free = collections.OrderedDict.fromkeys(range(pages))
        """The first is the next to be reused."""
        self._page_of: dict[tuple[int, bytes], int] = {}
        self._key_of: dict[int, tuple[int, bytes]] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def new_table(self, most_tokens: int) -> PageTable:
        return PageTable(len(self._windows), self._columns(most_tokens))

    def admit(self, table: PageTable, tokens: "array[int]", most_cached: int, chunk: int, spare: int) -> bool:
        """Starts an empty table from the longest cached prefix, if the rest will fit with pages to `spare`.

        The rest will come at most `chunk` tokens at a time.
        """
        self._hash(table, tokens, most_cached // self.page_size)
        columns = self._cached_columns(table.digests[: most_cached // self.page_size])
        length = columns * self.page_size
        found = {
            (group, column): self._page_of[group, table.digests[column]]
            for group, window in enumerate(self._windows)
            for column in range(self._first_column(window, length), columns)
        }
        rest = self._columns(len(tokens)) - columns
        needed = sum(
            rest if window is None else min(rest, self._columns(window + chunk) + 1)
            for window in self._windows
        )
        if needed + sum(page in self._free for page in found.values()) + spare > self.free:
            return False
        for place, page in found.items():
            table.pages[place] = self._hold(page)
        table.length, table.shared = length, columns
        return True

    def extend(self, table: PageTable, tokens: "array[int]", count: int) -> bool:
        """Makes room for `count` more tokens, if there is any. `tokens` may lack the last of them."""
        self._share(table, tokens)
        for row, window in zip(table.pages, self._windows, strict=True):
            column = self._first_column(window, table.length) - 1
            while column >= 0 and row[column] >= 0:
                self._drop(int(row[column]))
                row[column], column = -1, column - 1
        new = range(self._columns(table.length), self._columns(table.length + count))
        if len(new) * len(self._windows) > self.free:
            return False
        for column in new:
            table.pages[:, column] = [self._take() for _ in self._windows]
        table.length += count
        # Each layer writes all of a step's keys before it reads any, so the same step may share them.
        self._share(table, tokens)
        return True

    def release(self, table: PageTable) -> None:
        """From the end, so that a prefix outlives what follows it."""
        pages = table.pages.T[::-1]
        for page in pages[pages >= 0].tolist():
            self._drop(page)
        table.pages[:], table.length, table.shared = -1, 0, 0

    def forget_prefixes(self) -> None:
        self._page_of.clear()
        self._key_of.clear()

    def _columns(self, tokens: int) -> int:
        return math.ceil(tokens / self.page_size)

    def _first_column(self, window: int | None, position: int) -> int:
        """The first that the token at `position` sees."""
        return 0 if window is None else max(0, position - window + 1) // self.page_size

    def _hash(self, table: PageTable, tokens: "array[int]", columns: int) -> None:
        digests, size = table.digests, self.page_size
        for column in range(len(digests), columns):
            before = digests[-1] if digests else b""
            digests.append(
                hashlib.sha256(before + tokens[column * size : (column + 1) * size].tobytes()).digest()
            )

    def _cached_columns(self, digests: list[bytes]) -> int:
        """The longest prefix of which every group still has all that the next token sees."""
        longest, last_missing = 0, [-1] * len(self._windows)
        for column, digest in enumerate(digests):
            is_whole = True
            for group, window in enumerate(self._windows):
                if (group, digest) not in self._page_of:
                    last_missing[group] = column
                is_whole &= last_missing[group] < self._first_column(window, (column + 1) * self.page_size)
            if is_whole:
                longest = column + 1
        return longest

    def _share(self, table: PageTable, tokens: "array[int]") -> None:
        columns = min(table.length, len(tokens)) // self.page_size
        self._hash(table, tokens, columns)
        for column in range(table.shared, columns):
            for group, page in enumerate(table.pages[:, column].tolist()):
                if (key := (group, table.digests[column])) not in self._page_of:
                    self._page_of[key], self._key_of[page] = page, key
        table.shared = columns

    def _take(self) -> int:
        page = next(iter(self._free))
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
        return self._hold(page)

    def _hold(self, page: int) -> int:
        self._free.pop(page, None)
        self._holders[page] += 1
        return page

    def _drop(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._key_of)
