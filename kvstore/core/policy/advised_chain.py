"""A chain under advice, and the order in which such chains give up their blocks."""

import math
from dataclasses import dataclass, field

from kvstore.core.advice import Advice, Outlook
from kvstore.core.index import Block

# A caller who is late is taken to need this much of the time since its advice again.
_LATENESS = 0.5
# Ranking looks at every advised chain, so its result is kept for this long.
_RERANK_SECONDS = 0.1


@dataclass(eq=False)
class AdvisedChain:
    """The stamp of its blocks. A block belongs to the latest advice that may take it."""

    advice: Advice
    given: float
    length: int
    # The last goes first. Blocks that the index has set aside are in `parked` meanwhile.
    queue: dict[Block, None] = field(default_factory=dict)
    parked: set[Block] = field(default_factory=set)
    # Blocks that it names and the tier lacks, since their saves may be under way.
    awaited: list[tuple[int, bytes]] = field(default_factory=list)

    def may_take_from(self, holder: object) -> bool:
        """A retained system prompt must outlast the advice on the chats that start with it."""
        if type(holder) is not AdvisedChain or holder.advice.outlook is not Outlook.RETAINED:
            return True
        return self.advice.outlook is Outlook.RETAINED and self.length <= holder.length

    def wait(self, now: float) -> float:
        return seconds_to_next_use(self.advice, now - self.given)


def seconds_to_next_use(advice: Advice, elapsed: float) -> float:
    """As well as we can tell, so long after the advice was given."""
    if advice.outlook is Outlook.OVER:
        return math.inf
    if advice.outlook is Outlook.RETAINED:
        return advice.seconds / 2
    return max(advice.seconds - elapsed, _LATENESS * elapsed)


class ChainRanking:
    """Advised chains, by how far off their next use is."""

    def __init__(self) -> None:
        self.chains: dict[AdvisedChain, None] = {}
        # The furthest is last.
        self._order: list[AdvisedChain] = []
        self._ranked_at = -math.inf

    def furthest(self, now: float) -> AdvisedChain | None:
        """Of those that have a block to give."""
        if now - self._ranked_at > _RERANK_SECONDS:
            ranked = (chain for chain in self.chains if chain.queue)
            self._order = sorted(ranked, key=lambda chain: chain.wait(now))
            self._ranked_at = now
        while self._order and not self._order[-1].queue:
            self._order.pop()
        return self._order[-1] if self._order else None

    def expect_block(self, chain: AdvisedChain) -> None:
        """Call it before the chain's queue grows."""
        if not (chain.queue or (self._order and self._order[-1] is chain)):
            self._ranked_at = -math.inf
