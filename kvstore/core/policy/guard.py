"""Follows what LRU would hold, and keeps the default policy from falling behind it.

The policy may differ from LRU only as far as the hits that it has gained so far would pay for
being wrong. So it starts as LRU, and goes back to that when it loses.
"""

from collections.abc import Iterator

from kvstore.core.policy.base import Entry, empty_ring
from kvstore.core.policy.cohort import Cohort

# What it may lose to learn, as a share of LRU's hits.
_SLACK = 0.018
# After this many requests in a row without a hit for LRU, it may also stake this share of each.
_DRY_REQUESTS, _DRY_SLACK = 1000, 0.01
# Gains count up to this many times the tier's size, so that old ones hide no long losing streak.
_MOST_LEAD = 4
# A block that goes before LRU would evict it is taken to cost this many times the hits that such
# blocks have cost so far.
_CAUTION = 4
# Luck does not even out in a tier that holds few prompts. With this many, each costs a whole hit.
_FEW_PROMPTS = 12
# At the start, each is taken to cost a hit, with the weight of this many prompts.
_FIRST_PROMPTS = 8
# For each request. Blocks of other sizes can change how many the tier holds.
_ROOM_KEPT = 0.999


class Guard:
    def __init__(self) -> None:
        # In blocks: the hits gained over LRU, the hits that only LRU had, and the blocks that
        # were given up while LRU had them.
        self.lead = self.lost = self.risked = 0.0
        # As the lead, but with no slack and no limit.
        self.gained = 0
        # The most blocks that the tier has lately held.
        self.room = 0.0
        self.prompt_blocks, self._requests, self._last_lru_hit = 0.0, 0, 0
        self._lru = empty_ring()
        self._lru_cohorts = self._lru_blocks = 0
        # The blocks that the tier holds and LRU would not.
        self._extra = 0

    def count_request(self, blocks: int, tier_blocks: int) -> None:
        self._requests += 1
        self.prompt_blocks += (blocks - self.prompt_blocks) / min(self._requests, 200)
        self.room = max(self.room * _ROOM_KEPT, tier_blocks)
        if self._requests - self._last_lru_hit > _DRY_REQUESTS:
            self.lead += _DRY_SLACK * blocks

    def count_rank(self, blocks: int) -> None:
        """Another rank reports the latest request."""
        self.prompt_blocks += blocks / min(self._requests, 200)

    def count_return(self, cohort: Cohort, blocks: int, hits: int) -> None:
        """A request has asked for this many of the cohort's blocks, and the tier had `hits`."""
        lru_hits = min(blocks, cohort.in_lru)
        self._set_in_lru(cohort, cohort.in_lru - lru_hits)
        if not cohort.given_up:  # What is missing was never saved, or was cleared.
            lru_hits = min(lru_hits, hits)
        if lru_hits:
            self._last_lru_hit = self._requests
        self.lost += max(lru_hits - hits, 0)
        self.gained += hits - lru_hits
        self.lead += hits - (1 - _SLACK) * lru_hits

    def add(self, cohort: Cohort, blocks: int) -> None:
        """LRU takes these blocks in."""
        self._set_in_lru(cohort, cohort.in_lru + blocks)
        # Requests whose blocks are never saved would pile up, since nothing is evicted for them.
        if self._lru_cohorts > self.room + 4096:
            self._set_in_lru(self._lru.newer.stamp, 0)

    def count_held(self, cohort: Cohort, change: int) -> None:
        before = extra_blocks(cohort)
        cohort.held += change
        self._extra += extra_blocks(cohort) - before

    def count_evicted(self, cohort: Cohort, blocks: int) -> None:
        self.risked += max(blocks - extra_blocks(cohort), 0)
        cohort.given_up = True

    def count_turned_away(self, cohort: Cohort | None) -> None:
        """The rest of a prompt, from this cohort on, is not written."""
        while cohort:
            if not cohort.given_up:
                self.risked += max(cohort.in_lru - cohort.held, 0)
            cohort.given_up, cohort = True, cohort.deeper

    def evict_from_lru(self) -> Iterator[Cohort]:
        """The tier is full, and so LRU is. Gives the cohorts that lose blocks there."""
        while (excess := self._lru_blocks - round(self.room)) > 0:
            oldest = self._lru.newer.stamp
            self._set_in_lru(oldest, max(oldest.in_lru - excess, 0))
            yield oldest

    def owed_blocks(self) -> float:
        """How many of the blocks that LRU would not hold must go, before any others may."""
        self.lead = min(self.lead, _MOST_LEAD * self.room)
        doubt = _FIRST_PROMPTS * self.prompt_blocks + 1
        cost = (_CAUTION * self.lost + doubt) / (self.risked + doubt)
        cost += _FEW_PROMPTS * self.prompt_blocks / (self.room + 1)
        return self._extra - max(self.lead, 0) / min(cost, 1)

    def _set_in_lru(self, cohort: Cohort, blocks: int) -> None:
        before = extra_blocks(cohort)
        self._lru_blocks += blocks - cohort.in_lru
        cohort.in_lru = blocks
        self._extra += extra_blocks(cohort) - before
        if blocks and not cohort.lru_link:
            link = cohort.lru_link = Entry()
            link.stamp = cohort
            link.link(self._lru.older, self._lru)
            self._lru_cohorts += 1
        elif cohort.lru_link and not blocks:
            cohort.lru_link.unlink()
            cohort.lru_link = None
            self._lru_cohorts -= 1


def extra_blocks(cohort: Cohort) -> int:
    """Its blocks that the tier holds and LRU would not."""
    return cohort.held - cohort.in_lru if cohort.held > cohort.in_lru else 0
