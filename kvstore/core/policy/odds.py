"""How soon blocks of each kind come back, and so what they are worth keeping at each age.

A kind's rate of return in a band of ages is a product of factors: one for the band, one for how
the band lies to the chain's usual pause, and one for each trait. Kinds share those factors, so
a few hundred requests are enough to judge kinds that have hardly been seen.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cache, partial
from itertools import pairwise, repeat
from operator import add, mul
from typing import NamedTuple

# In seconds, from 2 ms to three days. Each band starts half as late again as the one before.
_FIRST_BAND, _BAND_RATIO = 0.002, 1.5
BAND_STARTS = [0, *(_FIRST_BAND * _BAND_RATIO**power for power in range(47))]
_WIDTHS = [later - start for start, later in pairwise(BAND_STARTS)]
BANDS = len(_WIDTHS)
band_of = partial(bisect_right, BAND_STARTS[1:-1])

NO_RHYTHM = -1
# Bands further than this from a chain's usual pause share a factor.
_MOST_OFFSET = 8
# Before anything is seen, every band is as likely. They widen, so the oldest block goes first.
_FIRST_GUESS = 0.03
# How many returns it takes to outweigh the first guess for a band, a trait and one kind's band.
_BAND_DOUBT, _TRAIT_DOUBT, _KIND_DOUBT = 2, 5, 10
# In requests. Old returns fade, so that the odds follow a change in traffic.
_HALF_LIFE, _FADE_EVERY = 4000, 500
_FIT_EVERY = 64
# A fit holds up the event loop, so one request pays for only this many kinds of it.
_KINDS_A_STEP = 256


def as_band(seconds: float) -> float:
    """As `band_of`, but not rounded down."""
    return 1 + math.log(max(seconds, _FIRST_BAND) / _FIRST_BAND, _BAND_RATIO)


class Traits(NamedTuple):
    role: str
    # Both are on a scale of doublings.
    turns: int = 0
    new_blocks: int = 0
    # The band of the chain's usual pause.
    rhythm: int = NO_RHYTHM


class Kind:
    """For each band, how many cohorts have spent it waiting, and how many came back in it."""

    __slots__ = ("levels", "returned", "traits", "waited", "worth")

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        role, turns, new_blocks, _ = traits
        self.levels = role, (role, "turns", turns), (role, "new", new_blocks)
        self.waited, self.returned = [0.0] * BANDS, [0.0] * BANDS
        # By band, as far as it has been asked for since the last fit.
        self.worth: dict[int, float] = {}


class Odds:
    def __init__(self) -> None:
        self.kinds: dict[Traits, Kind] = {}
        self._of_band = [_FIRST_GUESS] * BANDS
        self._of_offset: dict[int | None, float] = {}
        self._of_level: dict[Hashable, float] = {}
        # By rhythm: the product of the first two, for each band.
        self._shapes: dict[int, list[float]] = {}
        self._seconds_a_request = 0.0
        self._requests = self._next_fit = self._faded_at = 0
        self._fitting: Iterator[None] = iter(())

    def kind_of(self, traits: Traits) -> Kind:
        if not (kind := self.kinds.get(traits)):
            kind = self.kinds[traits] = Kind(traits)
        return kind

    def count_request(self, seconds_since_last: float) -> None:
        self._requests += 1
        mean = self._seconds_a_request
        # One quiet night must not pass for the usual pace.
        self._seconds_a_request += (min(seconds_since_last, 20 * mean + 1) - mean) / min(
            self._requests, 50
        )
        if next(self._fitting, True) and self._requests >= self._next_fit:
            self._next_fit = self._requests + min(max(self._requests // 16, 4), _FIT_EVERY)
            self._fitting = self._fit()

    def settle(self) -> None:
        """Fit the factors to tallies that came all at once."""
        for _ in range(8):
            list(self._fit())

    def worth(self, kind: Kind, band: int) -> float:
        """The most hits for each second that keeping a block of this age can give.

        It looks ahead, since a quiet stretch is worth sitting through if a likely one follows.
        """
        if (best := kind.worth.get(band)) is not None:
            return best
        shape, scale = self._shape(kind.traits.rhythm), self._scale(kind)
        # Room that is freed earns nothing before the next request, so none is held for less.
        best, hits, seconds, away = 0.0, 0.0, self._seconds_a_request, 1.0
        for later in range(band, BANDS):
            rate = shape[later] * scale
            rate *= (kind.returned[later] + _KIND_DOUBT) / (kind.waited[later] * rate + _KIND_DOUBT)
            back = -away * math.expm1(-rate)
            hits, seconds, away = hits + back, seconds + back * _WIDTHS[later] / rate, away - back
            if hits > best * seconds:
                best = hits / seconds
            elif best * seconds >= 1:  # Not even the return of every block could beat it.
                break
        kind.worth[band] = best
        return best

    def _shape(self, rhythm: int) -> list[float]:
        if not (shape := self._shapes.get(rhythm)):
            by_offset = map(self._of_offset.get, _offsets(rhythm), repeat(1.0))
            shape = self._shapes[rhythm] = list(map(mul, self._of_band, by_offset))
        return shape

    def _scale(self, kind: Kind) -> float:
        return math.prod(map(self._of_level.get, kind.levels, repeat(1.0)))

    def _fit(self) -> Iterator[None]:
        """One round of proportional fitting: each factor in turn is set to explain its returns."""
        kinds = list(self.kinds.values())
        steps = [kinds[at : at + _KINDS_A_STEP] for at in range(0, len(kinds), _KINDS_A_STEP)]
        if (elapsed := self._requests - self._faded_at) >= _FADE_EVERY:
            self._faded_at, kept = self._requests, repeat(0.5 ** (elapsed / _HALF_LIFE))
            for step in steps:
                for kind in step:
                    kind.waited = list(map(mul, kind.waited, kept))
                    kind.returned = list(map(mul, kind.returned, kept))
                yield
        waited: defaultdict[int, list[float]] = defaultdict(lambda: [0.0] * BANDS)
        returned = waited.copy()
        for step in steps:
            for kind in step:
                rhythm, scaled = (
                    kind.traits.rhythm,
                    map(mul, kind.waited, repeat(self._scale(kind))),
                )
                waited[rhythm] = list(map(add, waited[rhythm], scaled))
                returned[rhythm] = list(map(add, returned[rhythm], kind.returned))
            yield
        self._fit_bands(waited, returned)
        self._fit_offsets(waited, returned)
        self._shapes = {}
        self._fit_traits(kinds)
        for kind in self.kinds.values():
            kind.worth.clear()

    def _fit_bands(self, waited: dict[int, list[float]], returned: dict[int, list[float]]) -> None:
        seen, expected = [0.0] * BANDS, [0.0] * BANDS
        for rhythm, row in waited.items():
            by_offset = map(self._of_offset.get, _offsets(rhythm), repeat(1.0))
            expected = list(map(add, expected, map(mul, row, by_offset)))
            seen = list(map(add, seen, returned[rhythm]))
        self._of_band = [
            (returns + _BAND_DOUBT) / (waits + _BAND_DOUBT / _FIRST_GUESS)
            for returns, waits in zip(_smoothed(seen), _smoothed(expected), strict=True)
        ]

    def _fit_offsets(
        self, waited: dict[int, list[float]], returned: dict[int, list[float]]
    ) -> None:
        seen: defaultdict[int | None, float] = defaultdict(lambda: _BAND_DOUBT)
        expected = seen.copy()
        for rhythm, row in waited.items():
            by_band = zip(
                _offsets(rhythm), map(mul, row, self._of_band), returned[rhythm], strict=True
            )
            for offset, waits, returns in by_band:
                seen[offset] += returns
                expected[offset] += waits
        self._of_offset = {offset: seen[offset] / expected[offset] for offset in seen}

    def _fit_traits(self, kinds: list[Kind]) -> None:
        of_level = self._of_level
        all_seen = [sum(kind.returned) for kind in kinds]
        all_expected = [
            sum(map(mul, kind.waited, self._shape(kind.traits.rhythm))) * self._scale(kind)
            for kind in kinds
        ]
        for levels in zip(*(kind.levels for kind in kinds), strict=True):
            seen, expected = dict.fromkeys(levels, 0.0), dict.fromkeys(levels, 0.0)
            for level, returns, waits in zip(levels, all_seen, all_expected, strict=True):
                seen[level] += returns
                expected[level] += waits
            change = {}
            for level, returns in seen.items():
                old = of_level.get(level, 1.0)
                of_level[level] = (returns + _TRAIT_DOUBT) / (expected[level] / old + _TRAIT_DOUBT)
                change[level] = of_level[level] / old
            all_expected = list(map(mul, all_expected, map(change.__getitem__, levels)))


@cache
def _offsets(rhythm: int) -> list[int | None]:
    """How each band lies to the usual pause."""
    if rhythm == NO_RHYTHM:
        return [None] * BANDS
    return [min(max(band - rhythm, -_MOST_OFFSET), _MOST_OFFSET) for band in range(BANDS)]


def _smoothed(by_band: list[float]) -> list[float]:
    neighbours = map(add, [0.0, *by_band[:-1]], [*by_band[1:], 0.0])
    return [own + beside / 2 for own, beside in zip(by_band, neighbours, strict=True)]
