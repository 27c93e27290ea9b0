"""Ranks the chains that callers have advised on by when they return, and leaves the rest alone.

Time is the common scale. An ordinary block is taken to be as far from its next use as from its
last. So advice wins a chain no more time than a few of the tier's usual lifetimes, and only a
fixed share of the tier is kept on a caller's word alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvstore.core.advice import Advice, Outlook
from kvstore.core.index import Block, Table
from kvstore.core.policy.base import Policy

# Advised blocks may fill this share of the tier however busy the other blocks are.
TRUSTED_SHARE = 0.25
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
    awaited: list[tuple[Table | None, bytes]] = field(default_factory=list)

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


class Advised(Policy[Block]):
    def __init__(self, ordinary: Policy[Block], capacity: int, clock: Callable[[], float]) -> None:
        self._ordinary, self._trusted, self._clock = ordinary, TRUSTED_SHARE * capacity, clock
        self._ranking = ChainRanking()
        self._chains = self._ranking.chains
        self._awaited: dict[tuple[Table | None, bytes], AdvisedChain] = {}
        self.advised_size = 0

    def advise(self, advice: Advice, names: Sequence[tuple[Table, bytes]]) -> AdvisedChain:
        """Rank these blocks, given head first, by the advice until `withdraw`."""
        chain = AdvisedChain(advice, self._clock(), len(names))
        self._chains[chain] = None
        for table, key in names:
            if block := table.blocks.get(key):
                if chain.may_take_from(block.stamp):
                    self._adopt(block, chain)
            elif chain.may_take_from(self._awaited.get((table, key))):
                chain.awaited.append((table, key))
        self._awaited.update(dict.fromkeys(chain.awaited, chain))
        return chain

    def withdraw(self, chain: AdvisedChain) -> None:
        del self._chains[chain]
        for name in chain.awaited:
            if self._awaited.get(name) is chain:
                del self._awaited[name]
        self._ordinary.use(self._make_ordinary([*chain.queue, *chain.parked]), None)

    def request(
        self, scope: int, keys: Sequence[bytes], held: Sequence[Block | None], passed: int = 0
    ) -> None:
        now, returned = self._clock(), []
        for block in filter(None, held):
            block.used_at, block.was_hit = now, True
        if self.advised_size:
            returned = self._make_ordinary(list(filter(_ends_with_request, filter(None, held))))
            held = [None if each and type(each.stamp) is AdvisedChain else each for each in held]
        self._ordinary.num_blocks = self.num_blocks
        self._ordinary.request(scope, keys, held, passed)
        self._ordinary.use(returned, None)

    def use(self, chain: Sequence[Block], parent: Block | None) -> None:
        now = self._clock()
        for block in chain:
            block.used_at = now
        if self._chains:
            chain = [block for block in chain if not self._keeps(block)]
            parent = None if parent and type(parent.stamp) is AdvisedChain else parent
        self._ordinary.use(chain, parent)

    def pop(self) -> Block | None:
        if not self.advised_size or not (furthest := self._ranking.furthest(now := self._clock())):
            return self._ordinary.pop()
        trusted = self.advised_size <= self._trusted
        return self._pop_either(furthest, self._ordinary.pop, trusted, now)

    def restore(self, block: Block) -> None:
        if type(block.stamp) is AdvisedChain:
            self._enqueue(block)
        else:
            self._ordinary.restore(block)

    def is_promising(self, block: Block) -> bool:
        if type(block.stamp) is AdvisedChain:
            return block.stamp.advice.outlook is not Outlook.OVER
        return block.was_hit or self._ordinary.is_promising(block)

    def discard(self, block: Block) -> None:
        self._let_go(block)

    def _pop_either(
        self,
        furthest: AdvisedChain,
        pop_ordinary: Callable[[], Block | None],
        trusted: bool,
        now: float,
    ) -> Block:
        wait = furthest.wait(now)
        if wait < math.inf and (block := pop_ordinary()):
            if trusted or now - block.used_at >= wait:
                return block
            self._ordinary.restore(block)
        block, _ = furthest.queue.popitem()
        furthest.parked.add(block)
        return block

    def _keeps(self, block: Block) -> bool:
        """Whether a block that is in use is ours to rank."""
        chain = self._awaited.pop((block.table, block.key), None)
        if chain and chain.may_take_from(block.stamp):
            self._adopt(block, chain)
        elif type(block.stamp) is AdvisedChain and block in block.stamp.parked:
            self._enqueue(block)
        return type(block.stamp) is AdvisedChain

    def _adopt(self, block: Block, chain: AdvisedChain) -> None:
        self._let_go(block)
        block.stamp = chain
        self.advised_size += block.size
        if block.parked:
            chain.parked.add(block)
        else:
            self._enqueue(block)

    def _enqueue(self, block: Block) -> None:
        chain = block.stamp
        self._ranking.expect_block(chain)
        chain.parked.discard(block)
        chain.queue[block] = None

    def _make_ordinary(self, blocks: Sequence[Block]) -> list[Block]:
        """Returns those that the ordinary policy must be given. The index restores the others."""
        for block in blocks:
            self._let_go(block)
        return [block for block in blocks if not block.parked]

    def _let_go(self, block: Block) -> None:
        if type(chain := block.stamp) is not AdvisedChain:
            self._ordinary.discard(block)
        else:
            block.stamp = None
            self.advised_size -= block.size
            chain.parked.discard(block)
            chain.queue.pop(block, None)


def _ends_with_request(block: Block) -> bool:
    chain = block.stamp
    return type(chain) is AdvisedChain and chain.advice.outlook is not Outlook.RETAINED
