"""References of ours in vLLM's block pool.

A step zeroes and copies into its new blocks before any hook of a connector runs. So a block that
is being saved must not be handed out at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Pin:
    blocks: Sequence[Any]

    @property
    def is_last(self) -> bool:
        """Whether releasing it would free a block. Requests let go from one end or the other."""
        return 1 in (self.blocks[0].ref_cnt, self.blocks[-1].ref_cnt)


class Pins:
    def __init__(self, pool: Any, on_reset: Callable[[], None]) -> None:
        self._pool, self._on_reset = pool, on_reset
        self._pins: set[Pin] = set()
        # vLLM refuses a reset while any block is in use, and does not ask a connector first.
        self._reset_pool, pool.reset_prefix_cache = pool.reset_prefix_cache, self._reset

    def hold(self, blocks: Sequence[Any]) -> Pin:
        self._pool.touch(blocks)
        return self.adopt(blocks)

    def adopt(self, blocks: Sequence[Any]) -> Pin:
        """Count references that were taken some other way as ours, until `forget`."""
        self._pins.add(pin := Pin(blocks))
        return pin

    def forget(self, pin: Pin) -> None:
        self._pins.remove(pin)

    def release(self, pin: Pin) -> None:
        self.forget(pin)
        self._pool.free_blocks(reversed(pin.blocks))

    def _reset(self) -> bool:
        """The pool forgets our blocks' hashes with the rest, but cannot reuse them meanwhile."""
        blocks = [block for pin in self._pins for block in pin.blocks]
        self._pool.free_blocks(blocks)
        try:
            emptied = bool(self._reset_pool())
        finally:
            self._pool.touch(blocks)
        if emptied:
            self._on_reset()
        return emptied


def real_tail(blocks: Sequence[Any]) -> Sequence[Any]:
    """The blocks after the last of vLLM's null blocks, which stand before a window or a state."""
    first = len(blocks)
    while first and not blocks[first - 1].is_null:
        first -= 1
    return blocks[first:]


def allocated_ids(tables: Sequence[Sequence[Any]], group: int, positions: slice) -> list[int]:
    return [block.block_id for block in real_tail(tables[group][positions])]
