"""Advice under quotas: it orders a tenant's own blocks, and wins the tenant no more room."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from kvstore.core.index import Block
from kvstore.core.policy.advised import TRUSTED_SHARE, Advised, AdvisedChain, ChainRanking
from kvstore.core.policy.by_tenant import ByTenant


class AdvisedByTenant(Advised):
    def __init__(
        self,
        ordinary: ByTenant,
        capacity: int,
        clock: Callable[[], float],
        quota_of: Callable[[bytes], float],
    ) -> None:
        super().__init__(ordinary, capacity, clock)
        self._by_tenant, self._quota_of = ordinary, quota_of
        # A chain is of the tenant whose block it took first.
        self._tenant_of: dict[AdvisedChain, bytes] = {}
        self._ranking_of: defaultdict[bytes, ChainRanking] = defaultdict(ChainRanking)
        self._size_of: Counter[bytes] = Counter()

    def withdraw(self, chain: AdvisedChain) -> None:
        super().withdraw(chain)
        if (tenant := self._tenant_of.pop(chain, None)) is not None:
            del self._ranking_of[tenant].chains[chain]
            if not self._ranking_of[tenant].chains:
                del self._ranking_of[tenant], self._size_of[tenant]

    def pop_of(self, tenant: bytes) -> Block | None:
        """As `pop` would in a tier of the tenant's quota that held only its blocks."""
        size, now = self._size_of[tenant], self._clock()
        if not size or not (furthest := self._ranking_of[tenant].furthest(now)):
            return self._by_tenant.pop_of(tenant)
        trusted = size <= TRUSTED_SHARE * self._quota_of(tenant)
        return self._pop_either(furthest, partial(self._by_tenant.pop_of, tenant), trusted, now)

    def _adopt(self, block: Block, chain: AdvisedChain) -> None:
        # In another tenant's chain, a block would be out of its own quota's reach.
        if self._tenant_of.setdefault(chain, block.tenant) == block.tenant:
            self._ranking_of[block.tenant].chains[chain] = None
            super()._adopt(block, chain)
            self._size_of[block.tenant] += block.size

    def _enqueue(self, block: Block) -> None:
        self._ranking_of[block.tenant].expect_block(block.stamp)
        super()._enqueue(block)

    def _let_go(self, block: Block) -> None:
        if type(block.stamp) is AdvisedChain:
            self._size_of[block.tenant] -= block.size
        super()._let_go(block)
