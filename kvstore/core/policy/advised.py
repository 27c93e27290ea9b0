"""Ranks the chains that callers have advised on by when they return, and leaves the rest alone.

Time is the common scale. An ordinary block is taken to be as far from its next use as from its
last. So advice wins a chain no more time than a few of the tier's usual lifetimes, and only a
fixed share of the tier is kept on a caller's word alone.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice, repeat
from operator import attrgetter

from kvstore.core.advice import Advice, Outlook
from kvstore.core.index import Block, Table
from kvstore.core.policy.advised_chain import AdvisedChain, ChainRanking
from kvstore.core.policy.base import Arrival, Policy
from kvstore.core.policy.lessons import Lessons
from kvstore.core.policy.trust import Trust

# Advised blocks may fill this share of the tier however busy the other blocks are.
TRUSTED_SHARE = 0.25


class Advised(Policy[Block]):
    def __init__(self, ordinary: Policy[Block], capacity: int, clock: Callable[[], float]) -> None:
        self._ordinary, self._trusted, self._clock = ordinary, TRUSTED_SHARE * capacity, clock
        self._ranking = ChainRanking()
        self._chains = self._ranking.chains
        # By the table's number, which outlives a clear, and the key.
        self._awaited: dict[tuple[int, bytes], AdvisedChain] = {}
        self.advised_size = 0
        self._trust = Trust()

    def advise(
        self, advice: Advice, names: Sequence[tuple[Table, bytes]], length: int = 0
    ) -> AdvisedChain:
        """Rank these blocks, given head first, by the advice until `withdraw`.

        `length` is the whole chain's, if `extend` is to add the rest.
        """
        chain = AdvisedChain(advice, self._clock(), length or len(names))
        self._chains[chain] = None
        self.extend(chain, names)
        return chain

    def extend(self, chain: AdvisedChain, names: Iterable[tuple[Table, bytes]]) -> None:
        if not (self._trust.is_given or chain.advice.outlook is Outlook.RETAINED):
            return
        held, awaited = dict[Block, None](), []
        for table, key in names:
            if block := table.blocks.get(key):
                if type(block.stamp) is not AdvisedChain or chain.may_take_from(block.stamp):
                    held[block] = None
            elif chain.may_take_from(self._awaited.get(name := (table.number, key))):
                awaited.append(name)
        if chain.advice.outlook is not Outlook.RETAINED:
            self._ordinary.note_advised([key for _, key in awaited], held)
        self._adopt(list(held), chain)
        chain.awaited += awaited
        self._awaited.update(dict.fromkeys(awaited, chain))

    def withdraw(self, chain: AdvisedChain) -> None:
        del self._chains[chain]
        self._empty(chain)

    def request(self, arrival: Arrival, held: Sequence[Block | None]) -> None:
        now, returned = self._clock(), []
        for block in filter(None, held):
            block.used_at, block.was_hit = now, True
        if self.advised_size:
            advised = _advised_among(filter(None, held))
            ending = [x for x in advised if x.stamp.advice.outlook is not Outlook.RETAINED]
            returned = self._make_ordinary(ending)
        if self._awaited:  # Advice whose save was turned away must not keep these out too.
            for name in self._awaited.keys() & zip(repeat(arrival.scope), arrival.keys):
                if self._awaited[name].advice.outlook is not Outlook.RETAINED:
                    del self._awaited[name]
        self._ordinary.request(arrival, held)
        self._ordinary.use(returned, None)
        if self._ordinary.guard:
            self._trust.update(self._ordinary.guard, bool(self._chains))
        if not self._trust.is_given and self.advised_size:
            # A few at a time, since each takes the event loop's time.
            doubted = (x for x in self._chains if x.advice.outlook is not Outlook.RETAINED)
            for chain in list(islice((x for x in doubted if x.queue or x.parked), 4)):
                self._empty(chain)

    def use(self, chain: Sequence[Block], parent: Block | None) -> None:
        now = self._clock()
        for block in chain:
            block.used_at = now
        if self._chains:
            if self._awaited:
                self._adopt_awaited(chain)
            if advised := _advised_among(chain):
                for owner, blocks in groupby(advised, attrgetter("stamp")):
                    self._enqueue([block for block in blocks if block in owner.parked], owner)
                chain = [block for block in chain if type(block.stamp) is not AdvisedChain]
            parent = None if parent and type(parent.stamp) is AdvisedChain else parent
        self._ordinary.use(chain, parent)

    def victims(self) -> Iterator[Block]:
        if not self.advised_size:
            return self._ordinary.victims()
        return self._mixed_victims(
            self._ranking, self._ordinary.victims, lambda: self.advised_size <= self._trusted
        )

    def restore(self, block: Block) -> None:
        if type(block.stamp) is AdvisedChain:
            self._enqueue([block], block.stamp)
        else:
            self._ordinary.restore(block)

    def turns_away(self, victim: Block, scope: int, key: bytes) -> bool:
        is_advised = type(victim.stamp) is AdvisedChain
        if not (chain := self._awaited.get((scope, key))):
            return not is_advised and self._ordinary.turns_away(victim, scope, key)
        now = self._clock()
        if is_advised:
            return bool(chain.wait(now) > victim.stamp.wait(now))
        return self.advised_size > self._trusted and chain.wait(now) > now - victim.used_at

    def shorten(self, victim: Block, blocks: int) -> None:
        if type(victim.stamp) is AdvisedChain:
            self.advised_size -= blocks
        else:
            self._ordinary.shorten(victim, blocks)

    def lessons(self) -> Lessons | None:
        return self._ordinary.lessons()

    def recall(self, lessons: Lessons) -> None:
        self._ordinary.recall(lessons)

    def is_promising(self, block: Block) -> bool:
        if type(block.stamp) is AdvisedChain:
            return block.stamp.advice.outlook is not Outlook.OVER
        return block.was_hit or self._ordinary.is_promising(block)

    def discard(self, blocks: Sequence[Block]) -> None:
        if self.advised_size:
            self._let_go(blocks)
        self._ordinary.discard(blocks)

    def _mixed_victims(
        self,
        ranking: ChainRanking,
        ordinary_victims: Callable[[], Iterator[Block]],
        is_trusted: Callable[[], bool],
    ) -> Iterator[Block]:
        """Each is an ordinary block or the furthest chain's last, whichever is needed later."""
        now, ordinary = self._clock(), ordinary_victims()
        while True:
            furthest = ranking.furthest(now)
            wait, block = furthest.wait(now) if furthest else 0.0, None
            if wait < math.inf:
                # A block may have been restored since the ordinary ones ran out.
                block = next(ordinary, None) or next(ordinary := ordinary_victims(), None)
            if not furthest:
                if not block:
                    return
                yield block
            elif block and (now - block.used_at >= wait or is_trusted()):
                yield block
            else:
                if block:
                    self._ordinary.restore(block)
                block, _ = furthest.queue.popitem()
                furthest.parked.add(block)
                yield block
                if block.table is None:  # It must not count towards the trusted share.
                    self._let_go([block])

    def _empty(self, chain: AdvisedChain) -> None:
        for name in chain.awaited:
            if self._awaited.get(name) is chain:
                del self._awaited[name]
        self._ordinary.use(self._make_ordinary([*chain.queue, *chain.parked]), None)

    def _adopt_awaited(self, blocks: Sequence[Block]) -> None:
        taken: dict[AdvisedChain, list[Block]] = {}
        for block in blocks:
            assert block.table
            chain = self._awaited.pop((block.table.number, block.key), None)
            if chain and chain.may_take_from(block.stamp):
                taken.setdefault(chain, []).append(block)
        for chain, its_blocks in taken.items():
            self._adopt(its_blocks, chain)

    def _adopt(self, blocks: list[Block], chain: AdvisedChain) -> None:
        self.discard(blocks)
        for block in blocks:
            block.stamp = chain
        self._count(blocks, +1)
        chain.parked.update([block for block in blocks if block.parked])
        self._enqueue([block for block in blocks if not block.parked], chain)

    def _enqueue(self, blocks: list[Block], chain: AdvisedChain) -> None:
        if blocks:
            self._ranking.expect_block(chain)
            chain.parked.difference_update(blocks)
            chain.queue.update(dict.fromkeys(blocks))

    def _make_ordinary(self, blocks: Sequence[Block]) -> list[Block]:
        """Returns those that the ordinary policy must be given. The index restores the others."""
        self._let_go(blocks)
        return [block for block in blocks if not block.parked]

    def _let_go(self, blocks: Sequence[Block]) -> None:
        """Those of them that are under advice leave their chains."""
        advised = []
        for block in blocks:
            if type(chain := block.stamp) is AdvisedChain:
                block.stamp = None
                chain.parked.discard(block)
                chain.queue.pop(block, None)
                advised.append(block)
        self._count(advised, -1)

    def _count(self, blocks: list[Block], sign: int) -> None:
        self.advised_size += sign * sum([block.size for block in blocks])


def _advised_among(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if type(block.stamp) is AdvisedChain]
