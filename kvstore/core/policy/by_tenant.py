"""Ranks every block twice: among all blocks, and among its own tenant's.

The first ranking is for when nobody is over its share. The second sees only that tenant's
requests, so no other tenant's traffic changes what it learns or remembers.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from kvstore.core.index import Block
from kvstore.core.policy.base import Arrival, Entry, Policy
from kvstore.core.policy.lessons import Lessons
from kvstore.core.policy.lru import LRU

# A policy that learns takes megabytes, so only this many tenants have one. The rest have LRU.
MAX_LEARNERS = 32
# Once all are taken, a tenant may take a smaller one's each time it has made this many requests.
_REQUESTS_TO_CONTEND = 16
# A tenant that writes less than this share of all blocks is no flood, whatever its quota.
_LEAST_FLOOD = 1 / 16


class Twin(Entry):
    """A block's place in its tenant's ranking."""

    __slots__ = ("block",)

    def __init__(self, block: Block) -> None:
        self.key = block.key
        self.older = self.newer = self.stamp = None
        self.block: Block | None = block


class TwinnedBlock(Block):
    """Its maker sets `twin` to None."""

    __slots__ = ("twin",)
    twin: Twin | None


@dataclass(slots=True)
class _Own:
    policy: Policy[Twin]
    blocks: int = 0
    size: int = 0
    requests: int = 0


class Floods:
    """The tenants who lately wrote more than their quota while the tier was filled once."""

    def __init__(self, capacity: int, quota_of: Callable[[bytes], float]) -> None:
        self._capacity, self._quota_of = capacity, quota_of
        self._written: Counter[bytes] = Counter()
        self._total = 0
        self._now: set[bytes] = set()
        self._before: set[bytes] = set()

    def __contains__(self, tenant: bytes) -> bool:
        return tenant in self._now or tenant in self._before

    def count_writes(self, tenant: bytes, size: int, count: int) -> None:
        while count:
            if self._total + size > self._capacity:
                self._written.clear()
                self._total, self._now, self._before = 0, set(), self._now
            fitting = min(count, max((self._capacity - self._total) // size, 1))
            count -= fitting
            self._total += fitting * size
            self._written[tenant] += fitting * size
            if self._written[tenant] > max(self._quota_of(tenant), _LEAST_FLOOD * self._capacity):
                self._now.add(tenant)


class ByTenant(Policy[Any]):
    """Of `TwinnedBlock`s. One ranking's victim keeps its place in the other."""

    def __init__(
        self,
        make_policy: Callable[[], Policy[Any]],
        capacity: int,
        quota_of: Callable[[bytes], float],
    ) -> None:
        self._make_policy, self._capacity, self._quota_of = make_policy, capacity, quota_of
        self._common: Policy[TwinnedBlock] = make_policy()
        self.guard = self._common.guard
        self._own: dict[bytes, _Own] = {}
        # These stay when their tenants have no blocks, and so keep what they have learned.
        self._learners: dict[bytes, _Own] = {}
        self.floods = Floods(capacity, quota_of)

    def request(self, arrival: Arrival, held: Sequence[TwinnedBlock | None]) -> None:
        tenant = arrival.tenant
        if tenant not in self.floods:
            self._common.request(arrival, held)
        if own := self._learners.get(tenant) or self._new_learner(tenant):
            twins = [each.twin if each and each.tenant == tenant else None for each in held]
            if (guard := own.policy.guard) and own.size:
                # LRU too would have had to give back what the tenant borrowed beyond its quota.
                guard.room = min(guard.room, own.blocks * self._quota_of(tenant) / own.size)
            own.policy.request(replace(arrival, tier_blocks=own.blocks), twins)

    def use(self, chain: Sequence[TwinnedBlock], parent: TwinnedBlock | None) -> None:
        for tenant, group in groupby(chain, attrgetter("tenant")):
            blocks = list(group)
            if tenant in self.floods:
                self._common.use_without_learning(blocks)
            else:
                self._common.use(blocks, parent)
            twins = self._twins_of(blocks)
            before = parent.twin if parent and parent.tenant == tenant else None
            self._own[tenant].policy.use(twins, before)
            parent = blocks[-1]

    def victims(self) -> Iterator[Block]:
        return self._common.victims()

    def victims_of(self, tenant: bytes) -> Iterator[Block]:
        own = self._own.get(tenant)
        return map(attrgetter("block"), own.policy.victims() if own else ())

    def restore(self, block: TwinnedBlock) -> None:
        if not block.older:
            self._common.restore(block)
        if not (twin := block.twin or self._twins_of([block])[0]).older:
            self._own[block.tenant].policy.restore(twin)

    def note_advised(self, keys: Iterable[bytes], blocks: Iterable[TwinnedBlock] = ()) -> None:
        self._common.note_advised(keys, blocks)

    def lessons(self) -> Lessons | None:
        """Not a tenant's own, which would have to be erased with it."""
        return self._common.lessons()

    def recall(self, lessons: Lessons) -> None:
        self._common.recall(lessons)

    def is_promising(self, block: TwinnedBlock) -> bool:
        if block.twin and self._own[block.tenant].policy.is_promising(block.twin):
            return True
        return self._common.is_promising(block)

    def discard(self, blocks: Sequence[TwinnedBlock]) -> None:
        self._common.discard(blocks)
        for tenant, group in groupby(blocks, attrgetter("tenant")):
            twins, size = [], 0
            for block in group:
                if (twin := block.twin) is not None:
                    twins.append(twin)
                    size += block.size
                    block.twin = twin.block = None
            if twins:
                own = self._own[tenant]
                own.policy.discard(twins)
                own.blocks -= len(twins)
                own.size -= size
                self._forget_if_empty(tenant)

    def _twins_of(self, blocks: Sequence[TwinnedBlock]) -> list[Twin]:
        """They are one tenant's. Those that have no twin get one."""
        if not (own := self._own.get(tenant := blocks[0].tenant)):
            own = self._own[tenant] = _Own(LRU())
        twins = []
        for block in blocks:
            if block.twin is None:
                block.twin = Twin(block)
                own.blocks += 1
                own.size += block.size
            twins.append(block.twin)
        return twins

    def _forget_if_empty(self, tenant: bytes) -> None:
        if not self._own[tenant].blocks and tenant not in self._learners:
            del self._own[tenant]

    def _new_learner(self, tenant: bytes) -> _Own | None:
        """From its first request if it can be, since a policy learns much from the early ones."""
        if isinstance(self._common, LRU) or self._quota_of(tenant) >= self._capacity:
            return None
        if len(self._learners) >= MAX_LEARNERS and not self._displace_learner(tenant):
            return None
        own = self._learners[tenant] = self._own.setdefault(tenant, _Own(LRU()))
        _change_policy(own, self._make_policy())
        return own

    def _displace_learner(self, contender: bytes) -> bool:
        if not (own := self._own.get(contender)):
            return False
        own.requests += 1
        if own.requests % _REQUESTS_TO_CONTEND:
            return False
        smallest = min(self._learners, key=lambda each: self._learners[each].size)
        # By a margin, or tenants of about one size would take turns and learn nothing.
        if own.size <= 2 * self._learners[smallest].size:
            return False
        _change_policy(self._learners.pop(smallest), LRU())
        self._forget_if_empty(smallest)
        return True


def _change_policy(own: _Own, policy: Policy[Twin]) -> None:
    """The blocks keep their order."""
    twins = list(own.policy.victims())
    own.policy.discard(twins)
    policy.use_without_learning(twins[::-1])
    own.policy = policy
