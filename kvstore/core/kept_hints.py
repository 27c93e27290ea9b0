"""Hints that wait for their request, in host memory or on a device."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

# Starts the name of an engine's own hint for a queued request. No caller's name can start so.
QUEUE_HINT = "\0"


@dataclass(eq=False)
class _Kept:
    last_keys: Collection[bytes]
    release: Callable[[], None]
    expiry: Any = None


class KeptHints:
    """Each is kept until a request uses it, its caller releases it, or it is too old.

    A request uses a hint if it has one of the hint's last two keys: it may leave the last block to
    compute. `after(seconds, action)` starts a timer that has a `cancel` method. `count` is
    told "used" or "wasted" once for each hint that had blocks and was not released.
    """

    def __init__(
        self, after: Callable[[float, Callable[[], None]], Any], count: Callable[[str], None]
    ) -> None:
        self._after, self._count = after, count
        self.by_name: dict[str, _Kept] = {}
        self._ending_in: dict[bytes, set[str]] = {}

    def expect(self, name: str, keys: Sequence[bytes]) -> None:
        """Note a running hint. At its end, `drop` is false if its request has come meanwhile."""
        self._add(name, _Kept(keys[-2:], release=lambda: None))

    def keep(
        self, name: str, last_keys: Collection[bytes], seconds: float, release: Callable[[], None]
    ) -> None:
        def expire() -> None:
            if self.by_name.get(name) is kept:
                self.drop(name, wasted=True)

        self._add(name, kept := _Kept(last_keys, release, self._after(seconds, expire)))

    def mark_used(self, keys: Iterable[bytes]) -> None:
        """A request has these keys, so the hints that led to them have done their work."""
        if self._ending_in:
            for name in set[str]().union(*filter(None, map(self._ending_in.get, keys))):
                if self.drop(name) and not name.startswith(QUEUE_HINT):
                    self._count("used")

    def drop(self, name: str, wasted: bool = False) -> bool:
        if not (kept := self.by_name.pop(name, None)):
            return False
        if kept.expiry:
            kept.expiry.cancel()
        for key in set(kept.last_keys):
            self._ending_in[key].remove(name)
            if not self._ending_in[key]:
                del self._ending_in[key]
        if wasted and kept.last_keys and not name.startswith(QUEUE_HINT):
            self._count("wasted")
        kept.release()
        return True

    def _add(self, name: str, kept: _Kept) -> None:
        self.drop(name)
        self.by_name[name] = kept
        for key in kept.last_keys:
            self._ending_in.setdefault(key, set()).add(name)
