"""Remembers chains past their eviction, sorts their blocks into kinds, and sees which come back."""

import itertools
from array import array
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from kvstore.core.policy.cohort import NO_HASHES, Cohort
from kvstore.core.policy.odds import BAND_STARTS, BANDS, NO_RHYTHM, Odds, Traits, as_band

# A request leaves about three cohorts of 500 bytes, and 8 bytes for each new block. A small tier
# gains nothing from a long memory, since it cannot keep blocks for that long.
MIN_COHORTS, MAX_COHORTS = 1 << 14, 1 << 16
_COHORTS_A_BLOCK, _HASHES_A_COHORT = 2, 64
# An answer is saved a block at a time. For this long, its blocks join one cohort.
_ANSWER_SECONDS = 30.0
# A request's ranks report it within this time, and this many other requests.
_RANKS_APART_SECONDS, _MAX_VISITS = 5.0, 256
# After a long silence every cohort must move several bands. That is spread over the next calls.
_MOST_MOVES = 2048
# How far a chain's usual pause moves towards its latest.
_LATEST_PAUSE_WEIGHT = 0.5

# The roles of blocks: new in a new chain, in a chain that is taken up where it ended, in a prefix
# that several chains have, last in a prompt, and written without a request.
FIRST, CONTINUED, SHARED, LAST, UNASKED = "first", "continued", "shared", "last", "unasked"
# Blocks that nobody follows, and that so keep the odds of the average block.
_UNWATCHED = Traits("unwatched")


class Stretch(NamedTuple):
    """A cohort, and where it lies among a request's keys."""

    start: int
    stop: int
    cohort: Cohort


class Visit(NamedTuple):
    """A request."""

    time: float
    length: int
    # The cohorts that it takes blocks from, and its own, deepest first.
    taken: list[Stretch]
    own: list[Stretch]
    # Those that have reported it so far.
    scopes: set[int]


class _Part(NamedTuple):
    stop: int
    traits: tuple[str, int, int]
    uses: int
    # The cohort whose rhythm it carries on.
    follows: Cohort | None


class History:
    def __init__(self, odds: Odds, now: float) -> None:
        self._odds = odds
        self.now = self._last_request = now
        self.most_cohorts = MIN_COHORTS
        self._numbers = itertools.count()
        # By the hash of their first key that has not come back. Unasked blocks are kept apart,
        # since they may lie among those of a cohort that was evicted.
        self._asked: dict[int, Cohort] = {}
        self._unasked: dict[int, Cohort] = {}
        # The latest requests, by their last key.
        self._visits: OrderedDict[bytes, Visit] = OrderedDict()
        self._bands: list[deque[Cohort]] = [deque() for _ in range(BANDS)]
        self._num_cohorts = self._num_hashes = 0

    def size_for(self, tier_blocks: int) -> None:
        self.most_cohorts = min(max(_COHORTS_A_BLOCK * tier_blocks, MIN_COHORTS), MAX_COHORTS)

    def visit(self, scope: int, keys: Sequence[bytes], offsets: Sequence[int], now: float) -> Visit:
        """Record a request. Its ranks and layer groups each report it, and get the same answer."""
        self._age(now)
        visit = self._visits.pop(keys[-1], None)
        is_recent = visit and self.now - visit.time < _RANKS_APART_SECONDS
        if not (visit and is_recent and visit.length == len(keys) and scope not in visit.scopes):
            self._odds.count_request(self.now - self._last_request)
            self._last_request = self.now
            hashes = array("q", map(hash, keys))
            asked = list(self._take(self._asked, hashes, offsets))
            taken = asked + list(self._take(self._unasked, hashes, offsets))
            visit = Visit(self.now, len(keys), taken, self._sort(asked, offsets), set())
            for start, stop, cohort in visit.own:
                self._remember(cohort, hashes[start:stop], offsets[stop] - offsets[start])
        visit.scopes.add(scope)
        self._visits[keys[-1]] = visit
        if len(self._visits) > _MAX_VISITS:
            self._visits.popitem(last=False)
        return visit

    def add_unasked(
        self, keys: Sequence[bytes], blocks: int, after: Cohort | None, now: float
    ) -> Cohort:
        """The cohort of blocks that were generated, hinted at, or saved for another engine."""
        self._age(now)
        hashes = array("q", map(hash, keys))
        # Each rank saves the same keys.
        known = self._unasked.get(hashes[0])
        if known and self.now - known.time < _ANSWER_SECONDS:
            return known
        is_answer = after and after.kind.traits.role == UNASKED and after.away and after.weight == 1
        if after and is_answer and self.now - after.time < _ANSWER_SECONDS:
            if hashes[0] not in after.hashes:
                after.hashes += hashes
                after.away += blocks
                self._num_hashes += len(hashes)
            return after
        turn, pause = (after.turn, after.pause) if after else (0, None)
        # Here `new_blocks` tells an answer from blocks that follow nothing.
        cohort = self._create(Traits(UNASKED, _scale(turn, 4), int(bool(after)), _rhythm(pause)))
        cohort.turn, cohort.pause = turn, pause
        if after and not after.deeper:
            after.deeper = cohort
        self._remember(cohort, hashes, blocks)
        return cohort

    def add_unwatched(self, now: float) -> Cohort:
        self._age(now)
        return self._create(_UNWATCHED)

    def _take(
        self, starting_at: dict[int, Cohort], hashes: "array[int]", offsets: Sequence[int]
    ) -> Iterator[Stretch]:
        """Count the return of each remembered stretch of these keys, and forget it."""
        found = map(starting_at.__contains__, hashes) if starting_at else ()
        stop = 0
        for start in list(itertools.compress(itertools.count(), found)):
            # A caller's keys may repeat.
            if start < stop or not (cohort := starting_at.get(hashes[start])):
                continue
            stop = start + _common_length(cohort.hashes, hashes, start)
            blocks = min(offsets[stop] - offsets[start], cohort.away)
            share = cohort.weight * blocks / cohort.away
            cohort.kind.returned[cohort.band] += share
            weight, rest = cohort.weight - share, cohort.hashes[stop - start :]
            away = cohort.away - blocks
            self._forget(cohort)
            if rest and away:
                cohort.weight = weight
                self._enter(cohort, rest, away)
            yield Stretch(start, stop, cohort)

    def _sort(self, taken: list[Stretch], offsets: Sequence[int]) -> list[Stretch]:
        """Cut a request into cohorts."""
        length, total = len(offsets) - 1, offsets[-1]
        known, deepest = (taken[-1].stop, taken[-1].cohort) if taken else (0, None)
        # A prompt's last block is often partial, or ends in a template that the next turn drops.
        goes_on = deepest if deepest and offsets[known] >= deepest.prompt_blocks - 1 else None
        turn = goes_on.turn + 1 if goes_on else 0
        own = CONTINUED if turn else FIRST, _scale(turn, 4), _scale(total - offsets[known], 9)

        parts = [
            _Part(stop, own, old.uses + 1, goes_on)
            if old.uses <= turn
            else _Part(stop, (SHARED, _scale(old.uses, 8), 0), old.uses + 1, old)
            for _, stop, old in taken
        ]
        if known < length - 1:
            parts.append(_Part(length - 1, own, 1, goes_on))
        if known < length:
            parts.append(_Part(length, (LAST, int(turn > 0), 0), 1, goes_on))

        groups = [list(alike) for _, alike in itertools.groupby(parts, attrgetter("traits"))]
        stops = [group[-1].stop for group in groups]
        stretches, deeper = list[Stretch](), None
        for start, stop, (first, *_) in reversed(
            list(zip([0, *stops], stops, groups, strict=False))
        ):
            pause = self._pause_after(first.follows)
            cohort = self._create(Traits(*first.traits, _rhythm(pause)))
            cohort.prompt_blocks, cohort.turn, cohort.uses = total, turn, first.uses
            cohort.pause, cohort.deeper, deeper = pause, deeper, cohort
            stretches.append(Stretch(start, stop, cohort))
        return stretches

    def _pause_after(self, earlier: Cohort | None) -> float | None:
        if not earlier or earlier.time == self.now:
            return earlier.pause if earlier else None
        latest = min(as_band(self.now - earlier.time), BANDS - 1)
        if earlier.pause is None:
            return latest
        return earlier.pause + _LATEST_PAUSE_WEIGHT * (latest - earlier.pause)

    def _create(self, traits: Traits) -> Cohort:
        return Cohort(self._odds.kind_of(traits), self.now, next(self._numbers))

    def _remember(self, cohort: Cohort, hashes: "array[int]", blocks: int) -> None:
        self._enter(cohort, hashes, blocks)
        cohort.kind.waited[0] += 0.5
        self._bands[0].append(cohort)
        self._num_cohorts += 1
        most = self.most_cohorts
        while self._num_cohorts > most or self._num_hashes > most * _HASHES_A_COHORT:
            self._forget(next(filter(None, reversed(self._bands))).popleft())
            self._num_cohorts -= 1

    def _enter(self, cohort: Cohort, hashes: "array[int]", blocks: int) -> None:
        if other := self._starts_for(cohort).get(hashes[0]):
            self._forget(other)
        self._starts_for(cohort)[hashes[0]] = cohort
        cohort.hashes, cohort.away = hashes, blocks
        self._num_hashes += len(hashes)

    def _starts_for(self, cohort: Cohort) -> dict[int, Cohort]:
        return self._unasked if cohort.kind.traits.role == UNASKED else self._asked

    def _forget(self, cohort: Cohort) -> None:
        if cohort.away:
            del self._starts_for(cohort)[cohort.hashes[0]]
            self._num_hashes -= len(cohort.hashes)
            cohort.away, cohort.hashes = 0, NO_HASHES

    def _age(self, now: float) -> None:
        """A cohort counts as waiting for half of a band when it enters, and half when it leaves."""
        now = self.now = max(now, self.now)
        moves = 0
        for band, cohorts in enumerate(self._bands):
            born_by = now - BAND_STARTS[band + 1]
            while cohorts and cohorts[0].time <= born_by and moves < _MOST_MOVES:
                moves += 1
                if (cohort := cohorts.popleft()).away and band + 1 < BANDS:
                    waited, half = cohort.kind.waited, cohort.weight / 2
                    waited[band] += half
                    waited[band + 1] += half
                    cohort.band += 1
                    self._bands[band + 1].append(cohort)
                else:
                    self._forget(cohort)
                    self._num_cohorts -= 1


def _common_length(ours: "array[int]", theirs: "array[int]", start: int) -> int:
    """A key covers all before it, so once two chains differ they stay different."""
    most = min(len(ours), len(theirs) - start)
    if ours[most - 1] == theirs[start + most - 1]:
        return most
    return bisect_left(range(most), True, lo=1, key=lambda at: ours[at] != theirs[start + at])


def _scale(count: int, top: int) -> int:
    return min(count.bit_length(), top)


def _rhythm(pause: float | None) -> int:
    """Only every other band, which halves the number of kinds."""
    return NO_RHYTHM if pause is None else int(pause) // 2 * 2
