"""With quotas: whose block leaves a full disk."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import islice

from kvstore.core.quotas import Quotas
from kvstore.tiers.disk.column import column
from kvstore.tiers.disk.format import tenant_from, tenant_number
from kvstore.tiers.disk.index import UNLINKED, Index, Ref

# Tenants over their shares are compared so many at a time, since there may be thousands.
_TENANTS_COMPARED = 8
# Every tenant is judged anew once the capacity has changed by this much.
_DRIFT = 0.01


class TenantIndex(Index):
    """It keeps the order of eviction a second time, in a ring for each tenant on each drive."""

    def __init__(self, num_drives: int, most_blocks: int, tenant_of: Callable[[Ref], int]) -> None:
        self._tenant_of = tenant_of
        self._before, self._after = (column(num_drives + most_blocks, "i") for _ in range(2))
        # These rings have no seams, so that a tenant without blocks takes no memory.
        self._oldest: list[dict[int, Ref]] = [{} for _ in range(num_drives)]
        super().__init__(num_drives, most_blocks)

    def choose_victim_of(self, tenant: int) -> Ref:
        while True:
            oldest = [each[tenant] for each in self._oldest if tenant in each]
            ref = min(oldest, key=self.used_at.__getitem__, default=0)
            if not (ref and self.has_children(ref)):
                return ref
            self._unlink(ref)

    def _link(self, older: int, ref: Ref, newer: int) -> None:
        super()._link(older, ref, newer)
        if ref < self._num_drives:
            return
        oldest, tenant = self._oldest[ref % self._num_drives], self._tenant_of(ref)
        after = oldest.setdefault(tenant, ref)
        before = ref if after == ref else self._before[after]
        self._before[ref], self._after[ref] = before, after
        self._after[before] = self._before[after] = ref
        if older < self._num_drives:
            oldest[tenant] = ref

    def _unlink(self, ref: Ref) -> None:
        if self._older[ref] == UNLINKED:
            return
        super()._unlink(ref)
        oldest, tenant = self._oldest[ref % self._num_drives], self._tenant_of(ref)
        before, after = self._before[ref], self._after[ref]
        self._after[before], self._before[after] = after, before
        if after == ref:
            del oldest[tenant]
        elif oldest[tenant] == ref:
            oldest[tenant] = after


class Shares:
    """`used` has each tenant's bytes. Its owner calls `judge` whenever one of them changes."""

    def __init__(self, quotas: Quotas, index: TenantIndex, used: Mapping[bytes, int]) -> None:
        self._quotas, self._index, self._used = quotas, index, used
        self._capacity = self._judged_at = 0
        self._over: OrderedDict[bytes, None] = OrderedDict()

    def judge(self, tenant: bytes) -> None:
        if self._capacity and self._is_over(tenant):
            self._over[tenant] = None
        else:
            self._over.pop(tenant, None)

    def choose_victim(self, writer: int, nbytes: int, capacity: int) -> Ref:
        """0 if the writer is over its share, and only those within theirs have blocks to give."""
        self._capacity = capacity
        if abs(capacity - self._judged_at) > _DRIFT * capacity:
            self._judged_at = capacity
            self._over = OrderedDict.fromkeys(filter(self._is_over, self._used))
        if self._is_over(tenant_from(writer), nbytes):
            return self._index.choose_victim_of(writer) or self._take_from_those_over()
        # If nobody is over, the shares add up to more than the disk.
        return self._take_from_those_over() or self._index.choose_victim()

    def _is_over(self, tenant: bytes, more: int = 0) -> bool:
        return self._used.get(tenant, 0) + more > self._quotas.share_of(tenant) * self._capacity

    def _take_from_those_over(self) -> Ref:
        victims = []
        for tenant in list(islice(self._over, _TENANTS_COMPARED)):
            self._over.move_to_end(tenant)
            victims.append(self._index.choose_victim_of(tenant_number(tenant)))
        return min(filter(None, victims), key=self._index.used_at.__getitem__, default=0)
