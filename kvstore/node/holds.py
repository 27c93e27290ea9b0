"""Pins that end by time: those of hints, which give way, and those of operators, which do not."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvstore.core.errors import LimitError
from kvstore.core.index import Block
from kvstore.core.kept_hints import KeptHints
from kvstore.core.stats import Stats
from kvstore.core.text import format_size
from kvstore.core.tiers import HostMemory

Chains = Sequence[Sequence[Block]]


@dataclass(frozen=True)
class PinTerms:
    # In time.time(), since a fleet's pin ends at one time on every node.
    until: float
    label: str
    total_blocks: int
    fleet: bool = False


@dataclass
class Pin:
    chains: Chains
    size: int
    expiry: asyncio.TimerHandle
    terms: PinTerms

    @property
    def num_blocks(self) -> int:
        return max(map(len, self.chains))


class Holds:
    """Together they pin at most `limit` bytes."""

    def __init__(self, host: HostMemory, stats: Stats, limit: int) -> None:
        self._host, self._stats, self._limit = host, stats, limit
        self._after = asyncio.get_running_loop().call_later
        self.hints = KeptHints(self._after, self._count_hint)
        self._hinted: dict[str, Chains] = {}
        self.pins: dict[str, Pin] = {}
        # Those that this node should hold, whether or not it does yet.
        self.fleet_pins: dict[str, PinTerms] = {}
        self._size = 0

    def add_hint(self, name: str, chains: Chains, seconds: float) -> None:
        """Older hints make room. Of a hint that is too large alone, the head is pinned."""
        room, size = self._limit - sum(pin.size for pin in self.pins.values()), _size_of(chains)
        heads = [chain[: len(chain) * room // size] for chain in chains if chain]
        if any(heads):
            self._hold(heads)
            self._hinted[name] = heads
            keys = [block.key for chain in heads for block in chain[-2:]]
            self.hints.keep(name, keys, seconds, lambda: self._release(self._hinted.pop(name)))

    def add_pin(self, name: str, chains: Chains, terms: PinTerms) -> None:
        self.check_pin(name, size := _size_of(chains))
        self.drop_pin(name)
        self._hold(chains)
        expiry = self._after(terms.until - time.time(), self.drop_pin, name)
        self.pins[name] = Pin(chains, size, expiry, terms)

    def check_pin(self, name: str, size: int) -> None:
        pinned = sum(pin.size for other, pin in self.pins.items() if other != name)
        if pinned + size > self._limit:
            raise LimitError(
                f"pinning {format_size(size)} beside {format_size(pinned)} would pass max_pinned,"
                f" {format_size(self._limit)}: unpin something, or raise the limit"
            )

    def count_hint_pins(self) -> Counter[Block]:
        return Counter(block for hint in self._hinted.values() for chain in hint for block in chain)

    def yield_oldest_hint(self) -> bool:
        if name := next(iter(self._hinted), None):
            self.hints.drop(name, wasted=True)
        return name is not None

    def yield_oldest_hint_of(self, tenant: bytes) -> bool:
        name = next(
            (
                x
                for x, chains in self._hinted.items()
                if chains[0][:1] and chains[0][0].tenant == tenant
            ),
            None,
        )
        return bool(name and self.hints.drop(name, wasted=True))

    def drop_pin(self, name: str) -> bool:
        if pin := self.pins.pop(name, None):
            pin.expiry.cancel()
            self._release(pin.chains)
        return pin is not None

    def drop_cleared(self) -> Iterator[None]:
        """Each step ends a hold whose blocks have been cleared, so that the memory comes back."""
        for name, chains in list(self._hinted.items()):
            if self._hinted.get(name) is chains and is_cleared(chains):
                self.hints.drop(name)
                yield
        for name, pin in list(self.pins.items()):
            if self.pins.get(name) is pin and is_cleared(pin.chains):
                self.drop_pin(name)
                yield

    def _hold(self, chains: Chains) -> None:
        for chain in chains:
            self._host.index.pin(chain)
        self._size += _size_of(chains)
        while self._size > self._limit and self.yield_oldest_hint():
            pass

    def _release(self, chains: Chains) -> None:
        self._size -= _size_of(chains)
        for chain in chains:
            self._host.release(chain)

    def _count_hint(self, outcome: str) -> None:
        self._stats.used_prefetches += outcome == "used"
        self._stats.wasted_prefetches += outcome == "wasted"


def is_cleared(chains: Chains) -> bool:
    return not all(chain[0].is_visible and chain[-1].is_visible for chain in chains if chain)


def _size_of(chains: Chains) -> int:
    return sum(len(chain) * chain[0].size for chain in chains if chain)
