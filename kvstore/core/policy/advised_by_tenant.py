"""Advice under quotas: it orders a tenant's own blocks, and wins the tenant no more room."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from kvstore.core.index import Block, sizes_by_tenant
from kvstore.core.policy.advised import TRUSTED_SHARE, Advised
from kvstore.core.policy.advised_chain import AdvisedChain, ChainRanking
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

    def victims_of(self, tenant: bytes) -> Iterator[Block]:
        """As `victims` would in a tier of the tenant's quota that held only its blocks."""
        ordinary = partial(self._by_tenant.victims_of, tenant)
        if not self._size_of[tenant]:
            return ordinary()
        trusted = TRUSTED_SHARE * self._quota_of(tenant)
        return self._mixed_victims(
            self._ranking_of[tenant], ordinary, lambda: self._size_of[tenant] <= trusted
        )

    def _adopt(self, blocks: list[Block], chain: AdvisedChain) -> None:
        if blocks:
            tenant = self._tenant_of.setdefault(chain, blocks[0].tenant)
            self._ranking_of[tenant].chains[chain] = None
            # In another tenant's chain, a block would be out of its own quota's reach.
            super()._adopt([block for block in blocks if block.tenant == tenant], chain)

    def _enqueue(self, blocks: list[Block], chain: AdvisedChain) -> None:
        if blocks:
            self._ranking_of[self._tenant_of[chain]].expect_block(chain)
            super()._enqueue(blocks, chain)

    def _count(self, blocks: list[Block], sign: int) -> None:
        for tenant, size in sizes_by_tenant(blocks):
            self._size_of[tenant] += sign * size
            self.advised_size += sign * size
