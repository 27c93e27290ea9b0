"""How soon blocks of one kind come back, and so what they are worth keeping at each age."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from operator import mul

# Ages are counted in requests. Each band of ages starts half as late again as the one before.
BAND_STARTS = [0, *(int(4 * 1.5**power) for power in range(34))]
_WIDTHS = [later - start for start, later in pairwise(BAND_STARTS)]
BANDS = len(_WIDTHS)
band_of = partial(bisect_right, BAND_STARTS[1:-1])

# Before anything is seen, every band is as likely. They widen, so the oldest goes first.
_FIRST_GUESS = 0.02
# A kind's own record outweighs that of its broader kind once it has about this many returns.
_RETURNS_TO_TRUST = 10
# Older cases fade, so that the odds follow a change in traffic.
_CASES_TO_REMEMBER = 2000
# A burst of returns counts at once. It is looked for in this many cases, of this many bands around.
_RECENT_CASES = 20
_NEIGHBOURS = 3


class Odds:
    """`worth` has, for each band, the most hits that keeping a block can give per unit of time."""

    def __init__(self, broader: "Odds | None", apart: bool = False) -> None:
        """A kind that is `apart` starts from the broader kind's record, but adds nothing to it."""
        self._broader, self._apart = broader, apart
        # For each band: the blocks that reached it, those that came back in it, and the cohorts.
        self._reached, self._returned, self._cases = ([0.0] * BANDS for _ in range(3))
        self._lately_reached, self._lately_returned = [0.0] * BANDS, [0.0] * BANDS
        self._chances = [_FIRST_GUESS] * BANDS
        self.worth = [0.0] * BANDS
        self.fit()

    def observe(self, band: int, blocks: int, returned: bool) -> None:
        """Some blocks came back at this age, or grew out of it."""
        self._reached[band] += blocks
        self._returned[band] += blocks * returned
        self._cases[band] += 1
        kept = 1 - 1 / _RECENT_CASES
        self._lately_reached[band] = self._lately_reached[band] * kept + blocks
        self._lately_returned[band] = self._lately_returned[band] * kept + blocks * returned
        if self._cases[band] > _CASES_TO_REMEMBER:
            for tally in (self._reached, self._returned, self._cases):
                tally[band] /= 2
        if self._broader and not self._apart:
            self._broader.observe(band, blocks, returned)

    def fit(self) -> None:
        for band, guess in enumerate(self._guesses()):
            cases, weight = self._cases[band], (_RETURNS_TO_TRUST if self._broader else 1) / guess
            seen = self._returned[band] / self._reached[band] if cases else 0.0
            self._chances[band] = (seen * cases + guess * weight) / (cases + weight)
        # A quiet stretch is worth sitting through if a likely one follows, so such are merged.
        later: list[tuple[float, float, float]] = []
        for band, hits in reversed(list(enumerate(self._with_bursts()))):
            time, still_away = _WIDTHS[band] * (1 - hits / 2), 1 - hits
            while later and later[-1][0] * time > hits * later[-1][1]:
                more_hits, more_time, away_after = later.pop()
                hits, time = hits + still_away * more_hits, time + still_away * more_time
                still_away *= away_after
            later.append((hits, time, still_away))
            self.worth[band] = hits / time

    def _with_bursts(self) -> Iterator[float]:
        expected, doubt = list(map(mul, self._lately_reached, self._chances)), self._cohort_size()
        for band, chance in enumerate(self._chances):
            near = slice(max(band - _NEIGHBOURS, 0), band + _NEIGHBOURS + 1)
            burst = (sum(self._lately_returned[near]) + doubt) / (sum(expected[near]) + doubt)
            yield min(chance * burst, 0.95) if burst > 1 else chance

    def _cohort_size(self) -> float:
        return sum(self._reached) / max(sum(self._cases), 1) or 1

    def _guesses(self) -> list[float]:
        """The broader kind's chances, scaled by how this kind has done over all ages."""
        if not self._broader:
            return [_FIRST_GUESS] * BANDS
        chances = self._broader._chances
        doubt = _RETURNS_TO_TRUST * self._cohort_size()
        expected: float = sum(map(mul, self._reached, chances))
        scale = (sum(self._returned) + doubt) / (expected + doubt)
        return [min(max(chance * scale, 1e-5), 0.9) for chance in chances]
