"""Hints whose blocks have arrived, in host memory or on a device."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(eq=False)
class _Kept:
    ends: Collection[Hashable]
    release: Callable[[], None]
    expiry: Any = None


class KeptHints:
    """Each is kept until a request uses it, its caller releases it, or it is too old.

    `after(seconds, action)` starts a timer that has a `cancel` method.
    """

    def __init__(
        self, after: Callable[[float, Callable[[], None]], Any], on_wasted: Callable[[], None]
    ) -> None:
        self._after, self._on_wasted = after, on_wasted
        # The oldest comes first.
        self.by_name: dict[str, _Kept] = {}
        self._ending_in: dict[Hashable, str] = {}

    def keep(
        self, name: str, ends: Collection[Hashable], seconds: float, release: Callable[[], None]
    ) -> None:
        """`ends` names its last two blocks, since a request may leave the last one to compute."""
        self.drop(name)
        kept = self.by_name[name] = _Kept(ends, release)
        kept.expiry = self._after(seconds, partial(self._expire, name, kept))
        self._ending_in.update(dict.fromkeys(ends, name))

    def mark_used(self, blocks: Iterable[Hashable]) -> None:
        """A request has these blocks, so the hints that led to them have done their work."""
        if self._ending_in:
            for name in set(filter(None, map(self._ending_in.get, blocks))):
                self.drop(name)

    def drop(self, name: str, wasted: bool = False) -> None:
        if kept := self.by_name.pop(name, None):
            kept.expiry.cancel()
            for end in kept.ends:
                if self._ending_in.get(end) == name:
                    del self._ending_in[end]
            if wasted and kept.ends:
                self._on_wasted()
            kept.release()

    def _expire(self, name: str, kept: _Kept) -> None:
        if self.by_name.get(name) is kept:
            self.drop(name, wasted=True)
