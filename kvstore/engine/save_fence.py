"""Keeps a rank from saving erased KV that its scheduler still orders.

A service asks the ranks to forget while the scheduler's link is down. Each rank then refuses that
tenant's saves, and tells the scheduler, until a step confirms that it has carried the erasure out.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvstore.core.session import Forget
from kvstore.engine.erasures import Erased, Erasures


@dataclass(frozen=True)
class Forgetting:
    """What a scheduler has carried out, or what a rank waits for it to. It can be pickled."""

    # Each erasure's tenant, by its id.
    erasures: Mapping[str, bytes] = field(default_factory=dict)
    # A clear has no id. It is known by how many steps had put KV on the device before it.
    cleared_after: int = 0


class SaveFence:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock, self._heard = threading.Lock(), Erasures()
        self._confirmed: set[str] = set()
        self._awaited: dict[str, bytes] = {}
        self._steps = self._clear_heard_after = self._clear_confirmed_after = 0
        self._barred = Erased()

    def hear(self, what: Forget) -> Erased:
        """From the service. It gives whose running saves must stop."""
        with self._lock:
            self._awaited |= {k: v for k, v in what.erasures.items() if k not in self._confirmed}
            if what.everything:
                self._clear_heard_after = self._steps
            self._update()
            return self._heard.see(what)

    def begin_step(self, steps: int, done: Forgetting) -> None:
        """`steps` counts those that put KV on the device, up to and with this one."""
        with self._lock:
            self._steps, self._clear_confirmed_after = steps, done.cleared_after
            self._confirmed.update(done.erasures)
            for name in done.erasures:
                self._awaited.pop(name, None)
            if self._barred:
                self._update()

    def bars(self, tenant: bytes) -> bool:
        return self._barred.covers(tenant)

    def awaited(self) -> Forgetting | None:
        with self._lock:
            if not self._barred:
                return None
            return Forgetting(dict(self._awaited), self._clear_heard_after)

    def _update(self) -> None:
        awaits_clear = self._clear_heard_after > self._clear_confirmed_after
        self._barred = Erased(awaits_clear, frozenset(self._awaited.values()))
