"""Remembers chains past their eviction, sorts their blocks into kinds, and sees which come back."""

import itertools
from array import array
from bisect import bisect_left
from collections import deque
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
        # By scope, and by the hash of the first key that has not come back. Unasked blocks have
        # the scope None, since they may be among those of a cohort that was evicted.
        self._starting_at: dict[int | None, dict[int, Cohort]] = {}
        self._bands: list[deque[Cohort]] = [deque() for _ in range(BANDS)]
        self._num_cohorts = self._num_hashes = 0

    def size_for(self, tier_blocks: int) -> None:
        self.most_cohorts = min(max(_COHORTS_A_BLOCK * tier_blocks, MIN_COHORTS), MAX_COHORTS)

    def visit(
        self, scope: int, keys: Sequence[bytes], offsets: Sequence[int], now: float
    ) -> tuple[list[Stretch], list[Stretch]]:
        """Record a request. Returns the cohorts that it takes blocks from, and its own.

        Its own are given deepest first.
        """
        self._age(now)
        self._odds.count_request(self.now - self._last_request)
        self._last_request = self.now
        hashes = array("q", map(hash, keys))
        asked = list(self._take(scope, hashes, offsets))
        unasked = list(self._take(None, hashes, offsets))
        own = self._sort(asked, offsets)
        for start, stop, cohort in own:
            self._remember(cohort, scope, hashes[start:stop], offsets[stop] - offsets[start])
        return asked + unasked, own

    def add_unasked(
        self, keys: Sequence[bytes], blocks: int, after: Cohort | None, now: float
    ) -> Cohort:
        """The cohort of blocks that were generated, hinted at, or saved for another engine."""
        self._age(now)
        hashes = array("q", map(hash, keys))
        is_answer = after and after.kind.traits.role == UNASKED and after.away and after.weight == 1
        if after and is_answer and self.now - after.time < _ANSWER_SECONDS:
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
        # Each rank saves the same keys, and only the first is followed.
        if not self._find(None, hashes[0]):
            self._remember(cohort, None, hashes, blocks)
        return cohort

    def add_unwatched(self, now: float) -> Cohort:
        self._age(now)
        return self._create(_UNWATCHED)

    def _find(self, scope: int | None, first_hash: int) -> Cohort | None:
        return self._starting_at.get(scope, {}).get(first_hash)

    def _take(
        self, scope: int | None, hashes: "array[int]", offsets: Sequence[int]
    ) -> Iterator[Stretch]:
        """Count the return of each remembered stretch of these keys, and forget it."""
        starting_at = self._starting_at.get(scope)
        found = map(starting_at.__contains__, hashes) if starting_at else ()
        stop = 0
        for start in list(itertools.compress(itertools.count(), found)):
            # A caller's keys may repeat.
            if start < stop or not (cohort := self._find(scope, hashes[start])):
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
                self._enter(cohort, scope, rest, away)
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

    def _remember(
        self, cohort: Cohort, scope: int | None, hashes: "array[int]", blocks: int
    ) -> None:
        self._enter(cohort, scope, hashes, blocks)
        cohort.kind.waited[0] += 0.5
        self._bands[0].append(cohort)
        self._num_cohorts += 1
        most = self.most_cohorts
        while self._num_cohorts > most or self._num_hashes > most * _HASHES_A_COHORT:
            self._forget(next(filter(None, reversed(self._bands))).popleft())
            self._num_cohorts -= 1

    def _enter(self, cohort: Cohort, scope: int | None, hashes: "array[int]", blocks: int) -> None:
        if other := self._find(scope, hashes[0]):
            self._forget(other)
        self._starting_at.setdefault(scope, {})[hashes[0]] = cohort
        cohort.scope, cohort.hashes, cohort.away = scope, hashes, blocks
        self._num_hashes += len(hashes)

    def _forget(self, cohort: Cohort) -> None:
        if cohort.away:
            starting_at = self._starting_at[cohort.scope]
            del starting_at[cohort.hashes[0]]
            if not starting_at:
                del self._starting_at[cohort.scope]
            self._num_hashes -= len(cohort.hashes)
            cohort.away, cohort.hashes = 0, NO_HASHES

    def _age(self, now: float) -> None:
        """A cohort counts as waiting for half of a band when it enters, and half when it leaves."""
        now = self.now = max(now, self.now)
        for band, cohorts in enumerate(self._bands):
            born_by = now - BAND_STARTS[band + 1]
            while cohorts and cohorts[0].time <= born_by:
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
