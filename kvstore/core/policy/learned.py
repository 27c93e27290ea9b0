"""The default policy: it evicts what is least likely to come back for the time it takes up."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from kvstore.core.policy.base import Entry, Policy, T, drain, empty_ring, move_to_end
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
            if behind and not cohort.shared:
                move_to_end(self._leaving, [x for x in blocks[:behind] if x and x.older])
            cohort.deepest = blocks[-1]
            ranked = []
            for block in blocks[behind:]:
                if block is not None:
                    block.stamp = cohort
                    if block.older is not None:
                        ranked.append(block)
            move_to_end(seam, reversed(ranked))
            start = stop

    def use(self, chain: Sequence[T], parent: T | None) -> None:
        """One request reads and writes a block many times, so only its arrival counts as a use."""
        unranked = [block for block in chain if block.older is None or block.stamp is None]
        if not unranked:
            return
        expected, expected_before, unasked = self._expected, self._expected_before, None
        for block in unranked:
            cohort = block.stamp or expected.get(block.key) or expected_before.get(block.key)
            if cohort is None:
                cohort = unasked = unasked or self._add_unasked(chain, chain.index(block), parent)
            block.stamp = cohort
            if block.older is None:
                cohort.deepest = block
        unlinked = [block for block in reversed(unranked) if block.older is None]
        for cohort, blocks in groupby(unlinked, attrgetter("stamp")):
            move_to_end(self._rings[cohort.odds], blocks)

    def use_without_learning(self, chain: Sequence[T]) -> None:
        cohort = self._history.unwatched()
        for block in chain:
            block.stamp = cohort
        move_to_end(self._rings[cohort.odds], reversed(chain))

    def victims(self) -> Iterator[T]:
        while self._leaving.newer is not self._leaving or self._choose():
            yield from drain(self._leaving)

    def restore(self, block: T) -> None:
        block.link(self._leaving, self._leaving.newer)

    def is_promising(self, block: T) -> bool:
        """Its chain has been asked for before, though perhaps evicted since."""
        return bool(block.stamp and (block.stamp.turn or block.stamp.shared))

    def _add_unasked(self, chain: Sequence[T], first: int, parent: T | None) -> Cohort:
        before = chain[first - 1] if first else parent
        after = before.stamp if before else None
        return self._history.add(chain[first].key, len(chain) - first, after)

    def _choose(self) -> bool:
        """The cohort that is worth least. Within a kind, that is taken to be at one of its ends."""
        now, least = self._history.now, math.inf
        chosen: Any = None
        for odds, seam in self._rings.items():
            for block in (seam.newer, seam.older) if seam.newer is not seam else ():
                worth = odds.worth[band_of(now - block.stamp.time)]
                if worth < least or (worth == least and block.stamp.time < chosen.stamp.time):
                    least, chosen = worth, block
        if not chosen:
            return False
        # What follows it in its chain is no likelier, and would keep it from going.
        cohort, going = chosen.stamp, [chosen]
        while deeper := cohort.deeper:
            if (block := deeper.deepest) and block.stamp is deeper and block.older:
                going.append(block)
            cohort.deeper, cohort = None, deeper
        for block in reversed(going):
            self._send_off(block)
        return True

    def _send_off(self, block: Entry) -> None:
        """Choose a block, and those of its cohort beside it."""
        cohort = block.stamp
        cohort.deepest = None
        first = last = block
        while first.older.stamp is cohort:
            first = first.older
        while last.newer.stamp is cohort:
            last = last.newer
        first.older.newer, last.newer.older = last.newer, first.older
        seam = self._leaving
        first.older, last.newer = seam.older, seam
        seam.older.newer, seam.older = first, last
