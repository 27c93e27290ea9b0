"""Erasures and clears, in a radix cache that cannot drop one tenant's pages or a locked one.

Later requests get a mark in their `extra_key`, so that they hit nothing older, and only those
with the present mark are saved. All that is unlocked is evicted, at once and again when the
requests of that time have ended. Every rank does this in the same step.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from kvstore.core.session import Forget, Forgotten
from kvstore.core.tenants import tenant_of

# Past this many, we assume that the cache may hold any tenant's pages.
_MOST_TENANTS = 1 << 16


def tenant_of_request(request: Any) -> bytes:
    """Its `cache_salt` may also stand for its images."""
    return tenant_of(request._user_cache_salt)


class Forgetting:
    def __init__(self, nonce: str) -> None:
        self._nonce, self._count = nonce, 0
        # Appended to by the link's thread.
        self.questions: deque[tuple[Forget, Callable[[Forgotten], None]]] = deque()
        self._erasures: set[str] = set()
        self._mark, self._marks = "", dict[bytes, str]()
        self._tenants: set[bytes] = set()
        self._earlier_requests: list[Any] = []

    def mark_of(self, request: Any) -> str:
        """What its `extra_key` must have, for its KV to be saved."""
        return self._marks.get(tenant_of_request(request), self._mark)

    def note_request(self, request: Any) -> None:
        if len(self._tenants) < _MOST_TENANTS:
            self._tenants.add(tenant_of_request(request))
        if not request.retraction_count and (mark := self.mark_of(request)):
            request.extra_key = (request.extra_key or "") + mark

    def begin(self, asked: Iterable[Forget], live_requests: Iterable[Any]) -> bool:
        """`asked` is from all ranks. Says whether the cache has anything to drop."""
        asked, self._count = list(asked), self._count + 1
        mark = f"|{self._nonce}-{self._count}"
        new = {x: t for each in asked for x, t in each.erasures.items() if x not in self._erasures}
        self._erasures.update(new)
        tenants = set(new.values())
        tenants &= self._tenants if len(self._tenants) < _MOST_TENANTS else tenants
        if everything := any(each.everything for each in asked):
            self._mark, self._marks = mark, {}
        self._marks |= dict.fromkeys(tenants, mark)
        self._earlier_requests += [
            each for each in live_requests if everything or tenant_of_request(each) in tenants
        ]
        return everything or bool(tenants)

    def have_earlier_requests_ended(self) -> bool:
        """True once, when the last has."""
        if not self._earlier_requests or any(
            x.owner_list is not None for x in self._earlier_requests
        ):
            return False
        self._earlier_requests = []
        return True
