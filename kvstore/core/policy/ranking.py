"""The cohorts that have blocks to give, by what those are worth."""

from bisect import insort
from collections.abc import Callable, Iterator

from kvstore.core.policy.base import Entry, empty_ring
from kvstore.core.policy.cohort import Cohort
from kvstore.core.policy.odds import Kind, Odds, band_of

# The worth, the cohort's number, and the cohort.
Candidate = tuple[float, int, Cohort]


class Ranking:
    """A kind's worth rises with age and then falls, so only its oldest and newest are ranked."""

    def __init__(self, odds: Odds) -> None:
        self._odds = odds
        # Rings of cohorts by age. The guard may allow only those past LRU, so they have their own.
        self._peers: dict[tuple[Kind, bool], Entry] = {}
        self._order: list[Candidate] | None = None
        self._now = 0.0

    def set_time(self, now: float) -> None:
        self._now, self._order = now, None

    def ring_of(self, cohort: Cohort) -> Entry:
        """The seam of its blocks. From now on it is ranked."""
        if not cohort.ring:
            cohort.ring = empty_ring()
            self._join_peers(cohort)
        return cohort.ring

    def remove(self, cohort: Cohort) -> None:
        """Call it once its ring is empty."""
        if cohort.ring:
            self._leave_peers(cohort)
            # The service's garbage collector seldom looks for cycles, so empty rings are cut.
            cohort.ring.unlink()
            cohort.ring = None

    def mark_past_lru(self, cohort: Cohort) -> None:
        """LRU would have begun to evict it."""
        if cohort.ring and not cohort.past_lru:
            self._leave_peers(cohort)
            cohort.past_lru = True
            self._join_peers(cohort)
        cohort.past_lru = True

    def worth(self, cohort: Cohort) -> float:
        return self._odds.worth(cohort.kind, band_of(self._now - cohort.time))

    def least(self, among: Callable[[Cohort], object] = bool) -> Candidate | None:
        return next((each for each in self._candidates() if among(each[2])), None)

    def oldest(self) -> Candidate | None:
        return min(self._candidates(), key=lambda each: each[1], default=None)

    def _candidates(self) -> Iterator[Candidate]:
        if self._order is None:
            ends = {end for seam in self._peers.values() for end in (seam.newer, seam.older)}
            self._order = sorted(map(self._candidate, ends))
        while self._order and not self._order[0][2].ring:
            del self._order[0]
        return (each for each in self._order if each[2].ring)

    def _candidate(self, cohort: Cohort) -> Candidate:
        return self.worth(cohort), cohort.number, cohort

    def _join_peers(self, cohort: Cohort) -> None:
        if not (seam := self._peers.get((cohort.kind, cohort.past_lru))):
            seam = self._peers[cohort.kind, cohort.past_lru] = empty_ring()
        if seam.newer is seam or cohort.number > seam.newer.number:
            cohort.link(seam.older, seam)
        else:
            cohort.link(seam, seam.newer)
        if self._order is not None:
            insort(self._order, self._candidate(cohort))

    def _leave_peers(self, cohort: Cohort) -> None:
        seam, older, newer = self._peers[cohort.kind, cohort.past_lru], cohort.older, cohort.newer
        cohort.unlink()
        if seam.newer is seam:
            self._peers.pop((cohort.kind, cohort.past_lru)).unlink()
        elif self._order is not None and seam in (older, newer):
            insort(self._order, self._candidate(newer if older is seam else older))
