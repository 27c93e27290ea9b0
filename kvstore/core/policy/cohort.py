"""The unit that the default policy ranks."""

from array import array

from kvstore.core.policy.base import Entry
from kvstore.core.policy.odds import Kind

NO_HASHES = array("q")


class Cohort(Entry):
    """One request's consecutive blocks of one kind, until later requests take them over.

    It is the stamp of those blocks, and a link in the ring of its kind's cohorts.
    """

    __slots__ = (
        "away",
        "band",
        "deeper",
        "given_up",
        "hashes",
        "held",
        "in_lru",
        "kind",
        "lru_link",
        "number",
        "past_lru",
        "pause",
        "prompt_blocks",
        "ranks",
        "ring",
        "time",
        "turn",
        "uses",
        "weight",
    )

    def __init__(self, kind: Kind, time: float, number: int) -> None:
        super().__init__()
        self.kind, self.time = kind, time
        # It rises with time, and within a prompt from the end to the start, as LRU's order does.
        self.number = number
        self.prompt_blocks = 0
        # How many times in a row the chain had been taken up where it last ended.
        self.turn = 0
        # How many requests have asked for its first block.
        self.uses = 1
        # The band of the chain's usual pause between requests, once there has been one.
        self.pause: float | None = None
        # How many ranks and layer groups have blocks in it. A hit needs those of them all.
        self.ranks = 1
        # The cohort that carries on from this one in its prompt.
        self.deeper: Cohort | None = None

        # `History` keeps these: the blocks that have not come back, their keys' hashes, and
        # their share of the cohort as it began.
        self.away, self.hashes, self.weight = 0, NO_HASHES, 1.0
        self.band = 0

        # `Ranking` keeps the seam of the ring of its blocks that may be evicted, deepest first.
        self.ring: Entry | None = None
        self.past_lru = False

        # `Guard` keeps these: how many of its blocks the tier holds, and how many LRU would.
        self.held = self.in_lru = 0
        self.lru_link: Entry | None = None
        self.given_up = False
