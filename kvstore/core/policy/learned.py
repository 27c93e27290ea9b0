"""The default policy: it evicts what is least likely to come back for the time it takes up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import TypeGuard

from kvstore.core.policy.base import Arrival, Entry, Policy, T, drain, empty_ring, move_to_end
from kvstore.core.policy.cohort import Cohort
from kvstore.core.policy.guard import Guard, extra_blocks
from kvstore.core.policy.history import SHARED, History
from kvstore.core.policy.lessons import KindRecord, Lessons
from kvstore.core.policy.odds import Odds, Traits
from kvstore.core.policy.ranking import Ranking

# A prompt that fills less than this share of the tier is always written: if it is worth little,
# it soon goes again, and has pushed out next to nothing.
_LEAST_TURNED_AWAY = 1 / 128

_stamp_of, _blocks_of = attrgetter("stamp"), attrgetter("blocks")


class Learned(Policy[T]):
    """A block's stamp is its cohort. O(1) a block, amortized, since the kinds are few."""

    guard: Guard

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._odds, self.guard = clock, Odds(), Guard()
        self._history, self._ranking = History(self._odds, clock()), Ranking(self._odds)
        # Blocks that lie behind a window, and go first.
        self._passed = empty_ring()
        # The cohorts of blocks that were asked for and may soon be written, in two generations.
        self._expected: dict[bytes, Cohort] = {}
        self._expected_before: dict[bytes, Cohort] = {}
        # Once one rank has lost a cohort's blocks, the other ranks' are of no use, and go next.
        self._unfinished: Cohort | None = None
        # A new block must be worth this much to replace the latest victim.
        self._bar = 0.0

    def request(self, arrival: Arrival, held: Sequence[T | None]) -> None:
        history, guard, keys, offsets = self._history, self.guard, arrival.keys, arrival.offsets
        if not keys:
            return
        history.size_for(arrival.tier_blocks)
        if len(self._expected) > history.most_cohorts:
            self._expected, self._expected_before = {}, self._expected
        visit = history.visit(arrival.scope, keys, offsets, self._clock())
        self._ranking.set_time(history.now)
        if len(visit.scopes) == 1:
            guard.count_request(offsets[-1], arrival.tier_blocks)
        else:
            guard.count_rank(offsets[-1])
        for start, stop, cohort in visit.taken:
            # What lies behind a window is not missed.
            needed = min(max(start, arrival.passed), stop)
            hits = min(needed - start, cohort.in_lru) + _count(filter(None, held[needed:stop]))
            guard.count_return(cohort, offsets[stop] - offsets[start], hits)
        for start, stop, cohort in visit.own:
            blocks, cohort.ranks = held[start:stop], len(visit.scopes)
            guard.add(cohort, offsets[stop] - offsets[start])
            # Another request may end inside a shared prefix, but a chain seldom turns back.
            behind = 0 if cohort.kind.traits.role == SHARED else max(arrival.passed - start, 0)
            self._take_over(blocks[behind:], cohort)
            self._take_over(blocks[:behind], cohort, self._passed)
            if _count(filter(None, blocks)) < offsets[stop] - offsets[start]:
                self._expected.update(dict.fromkeys(keys[start:stop], cohort))

    def use(self, chain: Sequence[T], parent: T | None) -> None:
        """One request reads and writes a block many times, so only its arrival counts as a use."""
        unranked = [block for block in dict.fromkeys(chain) if block.older is None]
        if not unranked:
            return
        first = chain.index(unranked[0])
        before = chain[first - 1] if first else parent
        after = before.stamp if before and self._is_ours(before.stamp) else None
        expected, expected_before = self._expected.get, self._expected_before.get
        cohorts = [x.stamp or expected(x.key) or expected_before(x.key) for x in unranked]
        start = 0
        for cohort, alike in groupby(cohorts):
            blocks = unranked[start : (start := start + len(list(alike)))]
            if not self._is_ours(cohort):
                cohort = self._add_unasked(blocks, after)
            new = [block for block in blocks if block.stamp is not cohort]
            for block in new:
                block.stamp = cohort
            self.guard.count_held(cohort, _count(new))
            seam = self._ranking.ring_of(cohort)
            # Those that carry on from the cohort's other blocks must go before them.
            move_to_end(seam.newer if cohort is after else seam, reversed(blocks))
            after = cohort

    def use_without_learning(self, chain: Sequence[T]) -> None:
        if chain := list(dict.fromkeys(chain)):
            cohort = self._history.add_unwatched(self._clock())
            self._ranking.set_time(self._history.now)
            self.guard.add(cohort, _count(chain))
            self._take_over(chain, cohort)
            move_to_end(self._ranking.ring_of(cohort), reversed(chain))

    def victims(self) -> Iterator[T]:
        guard, ranking, self._bar = self.guard, self._ranking, 0.0
        yield from drain(self._passed)
        if self._unfinished and self._unfinished.ring:
            yield from self._drain_deepest(self._unfinished)
        for cohort in guard.evict_from_lru():
            ranking.mark_past_lru(cohort)
        # The guard hears of evictions only after the last step, so they are counted here.
        owed, given = guard.owed_blocks(), dict[Cohort, int]()

        def can_give(cohort: Cohort) -> int:
            return max(extra_blocks(cohort) - given.get(cohort, 0), 0)

        while owed > 0 and (chosen := ranking.least(can_give)):
            cohort, most = chosen[2], min(owed, can_give(chosen[2]))
            for block in self._drain_deepest(cohort):
                owed, most = owed - block.blocks, most - block.blocks
                given[block.stamp] = given.get(block.stamp, 0) + block.blocks
                yield block
                if most <= 0 and cohort.ranks == 1:
                    break
        is_behind = guard.lead < 1
        while chosen := ranking.oldest() if is_behind else ranking.least():
            self._bar = 0.0 if is_behind else chosen[0]
            yield from self._drain_deepest(chosen[2])

    def restore(self, block: T) -> None:
        # A block that was published and never used has no cohort.
        seam = self._ranking.ring_of(block.stamp) if self._is_ours(block.stamp) else self._passed
        block.link(seam, seam.newer)

    def turns_away(self, victim: T, scope: int, key: bytes) -> bool:
        cohort = self._expected.get(key) or self._expected_before.get(key)
        if not cohort or cohort.prompt_blocks < _LEAST_TURNED_AWAY * self.guard.room:
            return False
        if self._ranking.worth(cohort) >= self._bar:
            return False
        self.guard.count_turned_away(cohort)
        return True

    def is_promising(self, block: T) -> bool:
        """Its chain has been asked for before, though perhaps evicted since."""
        return bool(block.stamp and (block.stamp.turn or block.stamp.uses > 1))

    def discard(self, blocks: Sequence[T]) -> None:
        for cohort, group in groupby(blocks, _stamp_of):
            alike = list(group)
            if self._is_ours(cohort) and alike[0].older is None:  # It was a victim.
                self.guard.count_evicted(cohort, _count(alike))
            super().discard(alike)
            self._let_go(cohort, alike)

    def note_advised(self, keys: Iterable[bytes], blocks: Iterable[T] = ()) -> None:
        for cohort in {*map(self._expected.get, keys), *map(_stamp_of, blocks)}:
            while type(cohort) is Cohort:
                cohort.given_up, cohort = True, cohort.deeper

    def shorten(self, victim: T, blocks: int) -> None:
        if victim.stamp:
            self.guard.count_evicted(victim.stamp, blocks)
            self.guard.count_held(victim.stamp, -blocks)

    def lessons(self) -> Lessons:
        kinds = [
            KindRecord(**traits._asdict(), waited=kind.waited, returned=kind.returned)
            for traits, kind in self._odds.kinds.items()
        ]
        guard = self.guard
        return Lessons(kinds=kinds, lead=max(guard.lead, 0), lost=guard.lost, risked=guard.risked)

    def recall(self, lessons: Lessons) -> None:
        for each in lessons.kinds:
            kind = self._odds.kind_of(Traits(each.role, each.turns, each.new_blocks, each.rhythm))
            kind.waited, kind.returned = each.waited, each.returned
        self._odds.settle()
        guard = self.guard
        guard.lead, guard.lost, guard.risked = lessons.lead, lessons.lost, lessons.risked

    def _is_ours(self, stamp: object) -> TypeGuard[Cohort]:
        """A block that was pinned while a tenant changed policies has the old one's stamp."""
        return type(stamp) is Cohort and self._odds.kinds.get(stamp.kind.traits) is stamp.kind

    def _add_unasked(self, blocks: Sequence[T], after: Cohort | None) -> Cohort:
        keys, count = [block.key for block in blocks], _count(blocks)
        cohort = self._history.add_unasked(keys, count, after, self._clock())
        if cohort is not after:
            self._ranking.set_time(self._history.now)
        self.guard.add(cohort, count)
        return cohort

    def _take_over(
        self, held: Sequence[T | None], cohort: Cohort, seam: Entry | None = None
    ) -> None:
        """They join the cohort, and those that are ranked join its ring or the one given.

        A caller's keys may repeat, so the same block can come twice.
        """
        for old, group in groupby(reversed(dict.fromkeys(filter(None, held))), _stamp_of):
            if old is not None and type(old) is not Cohort:  # They are under advice.
                continue
            blocks = list(group)
            for block in blocks:
                block.stamp = cohort
            if ranked := [block for block in blocks if block.older is not None]:
                move_to_end(seam or self._ranking.ring_of(cohort), ranked)
            self.guard.count_held(cohort, _count(blocks))
            self._let_go(old, blocks)

    def _let_go(self, cohort: Cohort | None, blocks: Sequence[T]) -> None:
        if self._is_ours(cohort):
            self.guard.count_held(cohort, -_count(blocks))
            if not cohort.held:
                self._ranking.remove(cohort)

    def _drain_deepest(self, cohort: Cohort) -> Iterator[T]:
        """What follows a cohort in its prompt would keep it from going, and so goes first."""
        deeper = cohort.deeper
        while deeper:
            cohort, deeper = deeper if deeper.ring else cohort, deeper.deeper
        assert cohort.ring
        if cohort.ranks > 1:
            self._unfinished = cohort
        yield from drain(cohort.ring)
        self._unfinished = None
        self._ranking.remove(cohort)


def _count(entries: Iterable[Entry]) -> int:
    return sum(map(_blocks_of, entries))
