"""The arena's index when tenants have quotas: whose block goes next."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from kvstore.core.index import Block, Index, Suits, Table, sizes_by_tenant
from kvstore.core.policy.advised_by_tenant import AdvisedByTenant
from kvstore.core.policy.base import Policy
from kvstore.core.policy.by_tenant import ByTenant, TwinnedBlock
from kvstore.core.quotas import Quotas
from kvstore.core.tenants import NO_TENANT

# However small its quota, a tenant may have this share of the arena in use at once. Otherwise a
# prompt longer than the quota could not pass through to the lower tiers, or back.
_WORKING_SHARE = 1 / 16
# Of the tenants who are over their quotas, this many are compared for each eviction.
_COMPARED = 4
# Holes too small to use count against a tenant for up to this much of its quota.
_MOST_WASTE = 1 / 16


class _Ancestors(OrderedDict[Block, None]):
    """The index's set of them, which can also be read by tenant."""

    def __init__(self) -> None:
        super().__init__()
        self.of: defaultdict[bytes, OrderedDict[Block, None]] = defaultdict(OrderedDict)

    def __setitem__(self, block: Block, value: None) -> None:
        super().__setitem__(block, value)
        self.of[block.tenant][block] = value

    def pop(self, block: Block, default: None = None) -> None:  # type: ignore[override]
        if block in self:
            del self[block], self.of[block.tenant][block]
            if not self.of[block.tenant]:
                del self.of[block.tenant]

    def popitem(self, last: bool = True) -> tuple[Block, None]:
        self.pop(block := next(reversed(self) if last else iter(self)))
        return block, None


class QuotaIndex(Index):
    _ancestors: _Ancestors

    def __init__(
        self,
        make_policy: Callable[[], Policy[Any]],
        capacity: int,
        quotas: Quotas,
        clock: Callable[[], float],
        free: Callable[[list[Block]], None],
    ) -> None:
        self._capacity, self._quotas, self._give_back = capacity, quotas, free
        self._by_tenant = ByTenant(make_policy, capacity, self._quota_of)
        self.policy = AdvisedByTenant(self._by_tenant, capacity, clock, self._quota_of)
        super().__init__(self.policy, self._on_free)
        self._ancestors = _Ancestors()
        # Unlike `size_of_tenant`, with the slots that are reserved, or unlisted and still pinned.
        self._used: Counter[bytes] = Counter()
        self._total_used = 0
        # Tenants over their quotas. One that has no leaf to give moves to the second, and one that
        # has nothing leaves both until a pin of its goes, so no eviction looks at it again.
        self._over: OrderedDict[bytes, None] = OrderedDict()
        self._over_without_leaves: OrderedDict[bytes, None] = OrderedDict()

    def create_all(self, slots: Sequence[int], size: int, tenant: bytes = NO_TENANT) -> list[Block]:
        blocks: list[Block] = []
        for slot in slots:
            blocks.append(block := TwinnedBlock(slot, size))
            block.tenant, block.twin = tenant, None
        self.pinned_size += size * len(blocks)
        self._charge(tenant, size * len(blocks))
        self._by_tenant.floods.count_writes(tenant, size, len(blocks))
        return blocks

    def publish_all(
        self,
        blocks: Sequence[Block],
        table: Table,
        keys: Sequence[bytes],
        parents: Sequence[bytes | None],
        tenant: bytes = NO_TENANT,
    ) -> list[Block]:
        reserved_for_others = [(block, block.tenant) for block in blocks if block.tenant != tenant]
        listed = super().publish_all(blocks, table, keys, parents, tenant)
        for block, other in reserved_for_others:
            if block.tenant != other:
                self._charge(other, -block.size)
                self._charge(tenant, block.size)
        return listed

    def unpin(self, blocks: Iterable[Block]) -> None:
        super().unpin(blocks := list(blocks))
        for tenant in {block.tenant: None for block in blocks}:
            if self._excess(tenant) > 0:
                self._over[tenant] = None

    def evict_for_reuse(
        self, size: int, most: int, tenant: bytes = NO_TENANT, suits: Suits | None = None
    ) -> list[Block]:
        """It stops where `choose_by_quota` could turn to another tenant's blocks."""
        quota = self._quota_of(tenant)
        room = quota - self._used[tenant] if quota < self._capacity else math.inf
        if room < size:
            victims = self.policy.victims_of(tenant)
        elif len(self._over) == 1:
            (giver,) = self._over
            victims = self.policy.victims_of(giver)
            most = int(min(most, math.ceil(self._excess(giver) / size), room / size))
        elif self._over or self._over_without_leaves:
            return []
        else:
            # Within this of its quota, the arena's holes decide who gives way.
            room -= min(self._capacity - self._total_used, _MOST_WASTE * quota)
            victims, most = self.policy.victims(), int(min(most, max(room, 0) / size))
        gone = self._unlist(islice(self._leaves(victims, suits), most))
        self._credit(gone)
        return gone

    def choose_by_quota(self, tenant: bytes, size: int, holes: int) -> Block | None:
        """The block that the quotas say must go for one of this tenant's, if they name one.

        `holes` is the arena's free bytes. The caller must `remove` the block or `reprieve` it.
        """
        quota = self._quota_of(tenant)
        room = quota - self._used[tenant] - size if quota < self._capacity else quota
        if room < 0 and (block := self._leaf_of(tenant)):
            return block
        if block := self._leaf_of_any_over() or self._ancestor_of_any_over(besides=tenant):
            return block
        # Holes can keep everyone just under, though the shares add up to the whole arena.
        return self._leaf_of(tenant) if 0 <= room < min(holes, _MOST_WASTE * quota) else None

    def may_take_from_all(self, tenant: bytes, size: int) -> bool:
        """Whether a block of this tenant's may push out those of tenants within their quotas."""
        used, most = (
            self._used[tenant],
            max(self._quota_of(tenant), _WORKING_SHARE * self._capacity),
        )
        return not used or used + size <= most or most >= self._capacity

    def is_within_quota(self, tenant: bytes) -> bool:
        return self._excess(tenant) <= 0

    def ancestor_of(self, tenant: bytes) -> Block | None:
        """An unpinned block with children. The caller must `remove` it or `reprieve` it."""
        while tenant in self._ancestors.of:
            self._ancestors.pop(block := next(iter(self._ancestors.of[tenant])))
            if not block.pins:
                return block
        return None

    def reprieve(self, victim: Block) -> None:
        super().reprieve(victim)
        self._charge(victim.tenant, 0)

    def _leaf_of(self, tenant: bytes) -> Block | None:
        return next(self._leaves(self.policy.victims_of(tenant)), None)

    def _leaf_of_any_over(self) -> Block | None:
        while self._over:
            compared = list(islice(self._over, _COMPARED))
            tenant = max(compared, key=self._excess)
            # The furthest over stays to be compared with the next few.
            for other in compared:
                if other != tenant:
                    self._over.move_to_end(other)
            if block := self._leaf_of(tenant):
                return block
            del self._over[tenant]
            self._over_without_leaves[tenant] = None
        return None

    def _ancestor_of_any_over(self, besides: bytes) -> Block | None:
        while others := [each for each in islice(self._over_without_leaves, 2) if each != besides]:
            if block := self._leaf_of(others[0]) or self.ancestor_of(others[0]):
                return block
            del self._over_without_leaves[others[0]]
        return None

    def _quota_of(self, tenant: bytes) -> float:
        return self._quotas.share_of(tenant) * self._capacity

    def _excess(self, tenant: bytes) -> float:
        return self._used[tenant] - self._quota_of(tenant)

    def _charge(self, tenant: bytes, size: int) -> None:
        self._used[tenant] += size
        self._total_used += size
        if self._excess(tenant) > 0:
            self._over[tenant] = None
            return
        self._over.pop(tenant, None)
        self._over_without_leaves.pop(tenant, None)
        if not self._used[tenant]:
            del self._used[tenant]

    def _credit(self, blocks: list[Block]) -> None:
        for tenant, size in sizes_by_tenant(blocks):
            self._charge(tenant, -size)

    def _on_free(self, blocks: list[Block]) -> None:
        self._credit(blocks)
        self._give_back(blocks)
