"""Remembers chains past their eviction, sorts their blocks into kinds, and sees which come back."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from kvstore.core.policy.base import Entry, empty_ring
from kvstore.core.policy.odds import BAND_STARTS, BANDS, Odds

# A request leaves about ten marks, and each takes about 450 bytes with its share of the rest.
# A small tier gains nothing from a long memory, since it cannot keep blocks for that long.
MIN_MARKS, MAX_MARKS = 1 << 15, 1 << 17
_MARKS_A_BLOCK = 4
MAX_UNASKED = 1 << 14

# From the broadest trait to the finest.
Kind = tuple[str | int, ...]


@dataclass(slots=True, eq=False)
class Cohort:
    """One request's blocks of one kind. `away` of them have not come back yet."""

    odds: Odds
    time: int
    # How many times in a row the chain had been taken up where it last ended.
    turn: int = 0
    away: int = 0
    band: int = 0
    shared: bool = False
    # The cohort that carries on from this one in its chain, and its own deepest block.
    deeper: "Cohort | None" = None
    deepest: Any = None


class _Mark(Entry):
    """A key that is remembered. It stands for `blocks`: itself, and those since the last mark."""

    __slots__ = ("at_end", "blocks", "cohort", "requests", "scope")

    def __init__(
        self, cohort: Cohort, blocks: int, requests: int, at_end: bool, scope: int
    ) -> None:
        self.cohort, self.blocks, self.requests = cohort, blocks, requests
        self.at_end, self.scope = at_end, scope


class _Marks:
    """By scope and key, and by age in a ring. An OrderedDict of them takes 30 ms to rebuild."""

    def __init__(self) -> None:
        self.of_scope: dict[int, dict[bytes, _Mark]] = {}
        self._seam, self._count = empty_ring(), 0

    def __len__(self) -> int:
        return self._count

    def add(self, key: bytes, mark: _Mark) -> bool:
        """Unless the key has a mark."""
        if self.of_scope.setdefault(mark.scope, {}).setdefault(key, mark) is not mark:
            return False
        mark.key = key
        mark.link(self._seam.older, self._seam)
        self._count += 1
        return True

    def remove(self, mark: _Mark) -> None:
        mark.unlink()
        self._count -= 1
        del self.of_scope[mark.scope][mark.key]
        if not self.of_scope[mark.scope]:
            del self.of_scope[mark.scope]

    def pop_oldest(self) -> _Mark:
        oldest: _Mark = self._seam.newer
        self.remove(oldest)
        return oldest


class History:
    """Its clock counts requests."""

    def __init__(self) -> None:
        self.now = 0
        self.most_marks = MIN_MARKS
        self._odds: dict[Kind, Odds] = {(): Odds(None)}
        self._to_fit = deque(self._odds.values())
        self._marks = _Marks()
        # For each kind, that of the unasked blocks which follow it. They follow themselves.
        self._following: dict[Odds, Odds] = {}
        # The first key of each run of unasked blocks.
        self._unasked: OrderedDict[bytes, Cohort] = OrderedDict()
        self._bands: list[deque[Cohort]] = [deque() for _ in range(BANDS)]

    def size_for(self, num_blocks: int) -> None:
        self.most_marks = min(max(_MARKS_A_BLOCK * num_blocks, MIN_MARKS), MAX_MARKS)

    def visit(self, scope: int, keys: Sequence[bytes]) -> list[tuple[int, Cohort]]:
        """Record a request. Returns its chain in stretches: where each ends, and its cohort."""
        self._tick()
        for wanted in map(self._unasked.pop, self._unasked.keys() & keys):
            wanted.odds.observe(wanted.band, wanted.away, returned=True)
            wanted.away = 0
        marked = self._marks.of_scope.get(scope, {})
        found = compress(range(len(keys)), map(marked.__contains__, keys))
        marks = {at: marked[keys[at]] for at in found}
        self._count_returns(marks)
        # A key covers all before it, so the chain is known as far as its deepest mark.
        known = max(marks, default=-1) + 1
        turn = marks[known - 1].cohort.turn + 1 if known and marks[known - 1].at_end else 0
        cohorts: dict[Kind, Cohort] = {}
        stretches: list[tuple[int, Cohort]] = []
        before = None
        for at, kind, blocks, requests in _sort(marks, known, len(keys), turn):
            if not (cohort := cohorts.get(kind)):
                cohort = cohorts[kind] = Cohort(self._odds_of(kind), self.now, turn)
                cohort.shared = kind[0] == "shared"
                self._bands[0].append(cohort)
                if before:
                    before.deeper = cohort
                before = cohort
            self._remember(keys[at], _Mark(cohort, blocks, requests, at >= len(keys) - 2, scope))
            if stretches and stretches[-1][1] is cohort:
                stretches.pop()
            stretches.append((at + 1, cohort))
        return stretches

    def add(self, key: bytes, blocks: int, after: Cohort | None) -> Cohort:
        """The cohort of blocks, from this key on, that no request has asked for.

        They were generated, hinted at, or saved for another engine. Until they have a record of
        their own, they are taken to share the fate of what they follow.
        """
        before = after.odds if after else self._odds[()]
        if not (odds := self._following.get(before)):
            odds = Odds(before, apart=True)
            self._following[before] = self._following[odds] = odds
            self._to_fit.append(odds)
        cohort = Cohort(odds, self.now)
        if after and not after.deeper:
            after.deeper = cohort
        # Without requests the clock stands still, and the first band would only grow.
        if odds is not before and key not in self._unasked and len(self._bands[0]) < MAX_UNASKED:
            self._unasked[key], cohort.away = cohort, blocks
            self._bands[0].append(cohort)
            if len(self._unasked) > MAX_UNASKED:
                self._unasked.popitem(last=False)[1].away = 0
        return cohort

    def unwatched(self) -> Cohort:
        """A cohort whose returns are not counted, so it keeps the odds of the average block."""
        return Cohort(self._odds_of(("unwatched",)), self.now)

    def _tick(self) -> None:
        self.now += 1
        self._to_fit[0].fit()  # One kind a request, in turn.
        self._to_fit.rotate()
        for band, cohorts in enumerate(self._bands):
            while cohorts and self.now - cohorts[0].time >= BAND_STARTS[band + 1]:
                if (cohort := cohorts.popleft()).away and band + 1 < BANDS:
                    cohort.odds.observe(band, cohort.away, returned=False)
                    cohort.band += 1
                    self._bands[band + 1].append(cohort)

    def _count_returns(self, marks: dict[int, _Mark]) -> None:
        returned: dict[Cohort, int] = {}
        for mark in dict.fromkeys(marks.values()):  # A caller's keys may repeat.
            self._marks.remove(mark)
            returned[mark.cohort] = returned.get(mark.cohort, 0) + mark.blocks
        for cohort, blocks in returned.items():
            cohort.away -= blocks
            cohort.odds.observe(cohort.band, blocks, returned=True)

    def _remember(self, key: bytes, mark: _Mark) -> None:
        if self._marks.add(key, mark):
            mark.cohort.away += mark.blocks
        if len(self._marks) > self.most_marks:
            forgotten = self._marks.pop_oldest()
            forgotten.cohort.away -= forgotten.blocks

    def _odds_of(self, kind: Kind) -> Odds:
        if kind not in self._odds:
            self._odds[kind] = Odds(self._odds_of(kind[:-1]))
            self._to_fit.append(self._odds[kind])
        return self._odds[kind]


def _sort(
    marks: dict[int, _Mark], known: int, length: int, turn: int
) -> Iterator[tuple[int, Kind, int, int]]:
    """Each key to mark: its position, its kind, the blocks it stands for, and its requests."""
    new = length - known
    continued: Kind = ("continued", _scale(turn, 4), _scale(new, 9))
    for at, mark in marks.items():
        requests = mark.requests
        kind = continued if requests <= turn else ("shared", _scale(requests, 8))
        yield at, kind, mark.blocks, requests + 1
    # Chains mostly part near where they began or ended, so marks thin out towards the middle.
    steps = [1 << power for power in range(new.bit_length())]
    kind, before = continued if turn else ("first", _scale(new, 9)), known - 1
    for at in sorted({known - 1 + step for step in steps} | {length - step for step in steps}):
        yield at, ("last", turn > 0) if at == length - 1 else kind, at - before, 1
        before = at


def _scale(count: int, top: int) -> int:
    return min(count.bit_length(), top)
