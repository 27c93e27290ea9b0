"""Pins that end by time: those of hints, which give way, and those of operators, which do not."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvstore.core.errors import LimitError
from kvstore.core.index import Block
from kvstore.core.stats import Stats
from kvstore.core.text import format_size
from kvstore.tiers.host.tier import HostTier


@dataclass
class Hold:
    chains: list[list[Block]]
    size: int
    expiry: asyncio.TimerHandle

    @property
    def ends(self) -> list[Block]:
        """The last two of each chain, since an engine may leave the last one to compute."""
        return [block for chain in self.chains for block in chain[-2:]]


class Holds:
    """Together they pin at most `limit` bytes."""

    def __init__(self, host: HostTier, stats: Stats, limit: int) -> None:
        self._host, self._stats, self._limit = host, stats, limit
        self.hints: dict[str, Hold] = {}
        self.pins: dict[str, Hold] = {}
        self._hint_ending_in: dict[Block, str] = {}
        self._size = 0

    def add_hint(self, name: str, chains: Sequence[Sequence[Block]], seconds: float) -> None:
        """Older hints make room. Of a hint that is too large alone, the head is pinned."""
        self.drop_hint(name)
        room = self._limit - sum(pin.size for pin in self.pins.values())
        size = sum(len(chain) * chain[0].size for chain in chains if chain)
        heads = [chain[: len(chain) * room // size] for chain in chains if chain]
        if not any(heads):
            return
        expiry = asyncio.get_running_loop().call_later(seconds, self.drop_hint, name, True)
        hold = self._hold(heads, expiry)
        self.hints[name] = hold
        self._hint_ending_in.update(dict.fromkeys(hold.ends, name))

    def add_pin(self, name: str, chains: Sequence[Sequence[Block]], seconds: float) -> None:
        self.check_pin(name, sum(block.size for chain in chains for block in chain))
        self.drop_pin(name)
        expiry = asyncio.get_running_loop().call_later(seconds, self.drop_pin, name)
        self.pins[name] = self._hold(chains, expiry)

    def check_pin(self, name: str, size: int) -> None:
        pinned = sum(pin.size for other, pin in self.pins.items() if other != name)
        if pinned + size > self._limit:
            raise LimitError(
                f"pinning {format_size(size)} beside {format_size(pinned)} would pass max_pinned,"
                f" {format_size(self._limit)}: unpin something, or raise the limit"
            )

    def mark_used(self, blocks: Sequence[Block]) -> None:
        """An engine has leased these, so the hints that led to them have done their work."""
        if self._hint_ending_in:
            for name in {self._hint_ending_in.get(block) for block in blocks}:
                if name:
                    self.drop_hint(name)

    def count_hint_pins(self) -> Counter[Block]:
        chains = (chain for hold in self.hints.values() for chain in hold.chains)
        return Counter(block for chain in chains for block in chain)

    def yield_oldest_hint(self) -> bool:
        return bool(self.hints) and self.drop_hint(next(iter(self.hints)), wasted=True)

    def drop_hint(self, name: str, wasted: bool = False) -> bool:
        if hold := self.hints.pop(name, None):
            self._stats.wasted_prefetches += wasted
            for block in hold.ends:
                if self._hint_ending_in.get(block) == name:
                    del self._hint_ending_in[block]
            self._release(hold)
        return hold is not None

    def drop_pin(self, name: str) -> bool:
        if hold := self.pins.pop(name, None):
            self._release(hold)
        return hold is not None

    def drop_cleared(self) -> None:
        """End the holds whose blocks have been cleared, so that the memory comes back."""
        for holds, drop in ((self.hints, self.drop_hint), (self.pins, self.drop_pin)):
            for name, hold in list(holds.items()):
                if any(block.table is None for block in hold.ends):
                    drop(name)

    def _hold(self, chains: Sequence[Sequence[Block]], expiry: asyncio.TimerHandle) -> Hold:
        size = sum(block.size for chain in chains for block in chain)
        for chain in chains:
            self._host.index.pin(chain)
        self._size += size
        while self._size > self._limit and self.yield_oldest_hint():
            pass
        return Hold([list(chain) for chain in chains], size, expiry)

    def _release(self, hold: Hold) -> None:
        hold.expiry.cancel()
        self._size -= hold.size
        for chain in hold.chains:
            self._host.release(chain)
