"""The erasures and clears that an engine has heard of, and which KV is older than them."""

from dataclasses import dataclass

from kvstore.core.session import Forget
from kvstore.core.tenants import UNKNOWN_TENANT, is_among


@dataclass(frozen=True)
class Erased:
    """Whose blocks must go. It is false if nobody's."""

    everything: bool = False
    tenants: frozenset[bytes] = frozenset()

    def __bool__(self) -> bool:
        return self.everything or bool(self.tenants)

    def covers(self, tenant: bytes) -> bool:
        return self.everything or is_among(tenant, self.tenants)


class Erasures:
    """Whatever may come to hold KV notes the `epoch` first, and later asks `is_outdated`."""

    def __init__(self) -> None:
        self.epoch = self._cleared_in = 0
        self._erased_in: dict[bytes, int] = {}
        self._seen: set[str] = set()

    def unseen(self, what: Forget) -> Erased:
        """The service repeats its erasures after every attach."""
        tenants = (tenant for name, tenant in what.erasures.items() if name not in self._seen)
        return Erased(what.everything, frozenset(tenants))

    def see(self, what: Forget) -> Erased:
        """As `unseen`, for the last time."""
        erased = self.unseen(what)
        self._seen.update(what.erasures)
        return erased

    def begin_epoch(self, erased: Erased) -> None:
        self.epoch += 1
        if erased.everything:
            self._cleared_in = self.epoch
        if erased.tenants:
            self._erased_in |= dict.fromkeys((*erased.tenants, UNKNOWN_TENANT), self.epoch)

    def is_outdated(self, tenant: bytes, epoch: int) -> bool:
        """Whether the tenant has been erased, or all been cleared, since that epoch."""
        return epoch < max(self._cleared_in, self._erased_in.get(tenant, 0))
