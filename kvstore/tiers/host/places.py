"""The arena's blocks by offset, in rows of one size, at a tenth of the memory of a dict."""

from collections import defaultdict
from collections.abc import Iterable

from kvstore.core.index import Block

Row = list[Block | None]

_ROW = 256


class Places:
    def __init__(self) -> None:
        self._rows_of_size: defaultdict[int, defaultdict[int, Row]] = defaultdict(
            lambda: defaultdict(lambda: [None] * _ROW)
        )

    def add(self, blocks: Iterable[Block], size: int) -> None:
        """Each replaces any block of this size that had its slot."""
        rows = self._rows_of_size[size]
        for block in blocks:
            number = block.slot // size
            rows[number // _ROW][number % _ROW] = block

    def remove(self, offsets: Iterable[int], size: int) -> None:
        rows = self._rows_of_size[size]
        for offset in offsets:
            number = offset // size
            rows[number // _ROW][number % _ROW] = None

    def starting_at(self, offset: int) -> Block | None:
        for size, rows in self._rows_of_size.items():
            row, column = divmod(offset // size, _ROW)
            if row in rows and (block := rows[row][column]) and block.slot == offset:
                return block
        return None

    def rows(self) -> list[Row]:
        """A block stays in its row until it is freed."""
        return [row for rows in self._rows_of_size.values() for row in rows.values()]
