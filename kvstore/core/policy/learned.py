"""The default policy: it evicts what is least likely to come back for the time it takes up."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kvstore.core.policy.base import Entry, Policy, T, empty_ring
from kvstore.core.policy.history import Cohort, History
from kvstore.core.policy.odds import Odds, band_of


class Learned(Policy[T]):
    """A block's stamp is its cohort. O(1) a block, amortized, since the kinds are few."""

    def __init__(self) -> None:
        self._history = History()
        self._rings: defaultdict[Odds, Entry] = defaultdict(empty_ring)
        # Blocks that have been chosen to go.
        self._leaving = empty_ring()
        # The cohorts of blocks that were asked for and may soon be written, in two generations.
        self._expected: dict[bytes, Cohort] = {}
        self._expected_before: dict[bytes, Cohort] = {}

    def request(
        self, scope: int, keys: Sequence[bytes], held: Sequence[T | None], passed: int = 0
    ) -> None:
        self._history.size_for(self.num_blocks)
        if len(self._expected) > self._history.most_marks // 2:
            self._expected, self._expected_before = {}, self._expected
        start = 0
        for stop, cohort in self._history.visit(scope, keys):
            seam, blocks = self._rings[cohort.odds], held[start:stop]
            if not all(blocks):
                self._expected.update(dict.fromkeys(keys[start:stop], cohort))
            behind = max(passed - start, 0)
            # Another request may end inside a shared prefix, but a chain seldom turns back.
            for block in filter(None, () if cohort.shared else blocks[:behind]):
                if block.older:
                    block.unlink()
                    block.link(self._leaving.older, self._leaving)
            cohort.deepest = blocks[-1]
            for block in filter(None, reversed(blocks[behind:])):
                block.stamp = cohort
                if block.older:
                    block.unlink()
                    block.link(seam.older, seam)
            start = stop

    def use(self, chain: Sequence[T], parent: T | None) -> None:
        """One request reads and writes a block many times, so only its arrival counts as a use."""
        unasked = None
        for position, block in enumerate(chain):
            if not block.stamp:
                block.stamp = self._expected.get(block.key) or self._expected_before.get(block.key)
            if not block.stamp:
                after = parent.stamp if parent else None
                unasked = unasked or self._history.add(block.key, len(chain) - position, after)
                block.stamp = unasked
            if not block.older:
                block.stamp.deepest = block
            parent = block
        for block in reversed(chain):
            if not block.older:
                seam = self._rings[block.stamp.odds]
                block.link(seam.older, seam)

    def use_without_learning(self, chain: Sequence[T]) -> None:
        cohort = self._history.unwatched()
        seam = self._rings[cohort.odds]
        for block in reversed(chain):
            block.stamp = cohort
            block.unlink()
            block.link(seam.older, seam)

    def pop(self) -> T | None:
        if self._leaving.newer is self._leaving:
            self._choose()
        block: T = self._leaving.newer
        if block is self._leaving:
            return None
        block.unlink()
        return block

    def restore(self, block: T) -> None:
        block.link(self._leaving, self._leaving.newer)

    def is_promising(self, block: T) -> bool:
        """Its chain has been asked for before, though perhaps evicted since."""
        return bool(block.stamp and (block.stamp.turn or block.stamp.shared))

    def discard(self, block: T) -> None:
        block.unlink()
        block.stamp = None

    def _choose(self) -> None:
        """The cohort that is worth least. Within a kind, that is taken to be at one of its ends."""
        now, least = self._history.now, math.inf
        chosen: Any = None
        for odds, seam in self._rings.items():
            for block in (seam.newer, seam.older) if seam.newer is not seam else ():
                worth = odds.worth[band_of(now - block.stamp.time)]
                if worth < least or (worth == least and block.stamp.time < chosen.stamp.time):
                    least, chosen = worth, block
        if not chosen:
            return
        # What follows it in its chain is no likelier, and would keep it from going.
        cohort, going = chosen.stamp, [chosen]
        while deeper := cohort.deeper:
            if (block := deeper.deepest) and block.stamp is deeper and block.older:
                going.append(block)
            cohort.deeper, cohort = None, deeper
        for block in reversed(going):
            self._send_off(block)

    def _send_off(self, block: Entry) -> None:
        """Choose a block, and those of its cohort beside it."""
        cohort = block.stamp
        cohort.deepest = None
        while block.older.stamp is cohort:
            block = block.older
        while block.stamp is cohort:
            going, block = block, block.newer
            going.unlink()
            going.link(self._leaving.older, self._leaving)
