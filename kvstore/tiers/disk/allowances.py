"""With quotas: each tenant's part of the write budget."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from kvstore.core.quotas import Quotas
from kvstore.tiers.disk.budget import HOURS, RESERVED_SHARE, Budget

# What is lent cannot be taken back for a day, so at most this much of the budget is.
_MOST_LENT = 0.5
# Of each hour's tenants, only about so many of the heaviest writers are remembered.
_TENANTS_AN_HOUR = 1024


class Allowances:
    """A tenant may spend its share of the budget, and more only while little of it is spent."""

    def __init__(
        self, quotas: Quotas, budgets: Sequence[Budget], clock: Callable[[], float] = time.time
    ) -> None:
        self._quotas, self._budgets, self._clock = quotas, budgets, clock
        self._limit = sum(each.limit for each in budgets)
        largest = max([quotas.default, *quotas.overrides.values()])
        self._lent = min(_MOST_LENT, 1 - largest)
        self._by_hour: dict[int, Counter[bytes]] = {}

    def allows(self, tenant: bytes, nbytes: int, is_promising: Callable[[], bool]) -> bool:
        ordinary = self._limit * (1 - RESERVED_SHARE)
        by_all = self._limit - sum(each.left for each in self._budgets)
        if by_all + nbytes <= self._lent * ordinary:
            return True
        self._this_hour()
        spent = nbytes + sum(each.get(tenant, 0) for each in self._by_hour.values())
        share = self._quotas.share_of(tenant)
        return spent <= share * ordinary or (spent <= share * self._limit and is_promising())

    def spend(self, tenant: bytes, nbytes: int) -> None:
        """A negative amount gives back what a failed write was charged."""
        spent = self._this_hour()
        spent[tenant] = max(spent[tenant] + nbytes, 0)
        if len(spent) > 2 * _TENANTS_AN_HOUR:
            for lighter, _ in spent.most_common()[_TENANTS_AN_HOUR:]:
                del spent[lighter]

    def _this_hour(self) -> Counter[bytes]:
        # The clock may have been set back.
        hour = max([int(self._clock() // 3600), *self._by_hour])
        if hour not in self._by_hour:
            recent = {when: each for when, each in self._by_hour.items() if when > hour - HOURS}
            self._by_hour = recent | {hour: Counter()}
        return self._by_hour[hour]
