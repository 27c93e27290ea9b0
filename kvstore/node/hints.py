"""Routers' hints by name, and the limit on how many may run."""

import secrets
import time
from contextlib import suppress

from kvstore.core.errors import ConflictError, LimitError, NotFoundError
from kvstore.core.keys import Span
from kvstore.core.prompt import Prompt
from kvstore.core.turns import Callers, Place, Seats
from kvstore.node.hint import Hint
from kvstore.node.node import Node
from kvstore.node.targets import Target

# A finished prefetch can be watched for this long after its pins end, if there are not too many.
_MEMORY_SECONDS = 60.0
_MAX_REMEMBERED = 1 << 16
# The keys that running hints hold together: 256 prompts of 128k tokens, in 16-token blocks.
_MAX_SEATED_KEYS = 1 << 21


class Hints:
    """The prefetches that callers can still watch, cancel or release, by name."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._running: dict[str, Hint] = {}
        self._seats = Seats[Hint]()
        self._seated_keys = 0
        self._finished: dict[str, tuple[Hint, float]] = {}

    def start(
        self,
        name: str,
        target: Target,
        span: Span,
        for_device: Prompt | None,
        timeout: float,
        priority: int,
    ) -> Hint:
        node, name = self._node, name or secrets.token_hex(12)
        if for_device and len(target.engines) != 1:
            raise ConflictError(
                f"a prefetch to the device needs one engine, but {len(target.engines)} match:"
                " name the engine"
            )
        place = Place(priority, Callers.HINTS)
        hint = Hint(node, name, target, span, place)
        self._forget_old()
        with suppress(NotFoundError):
            first = self.named(name)
            if first.request != hint.request:
                raise ConflictError(f"the id {name!r} belongs to another prefetch")
            return first
        # One that host memory can answer ends at once, and needs no seat.
        if for_device or not (self._is_crowded(hint) and node.host_has(target.namespaces, span)):
            self._seat(hint, place)
        self._running[name] = hint
        task = node.tasks.start(hint.run(timeout, for_device))
        task.add_done_callback(lambda _: self._remember(name))
        return hint

    def named(self, name: str) -> Hint:
        if name in self._running:
            return self._running[name]
        if name in self._finished:
            return self._finished[name][0]
        raise NotFoundError(f"there is no prefetch {name!r}: it is old, or the service restarted")

    def release(self, name: str) -> None:
        with suppress(NotFoundError):
            self.named(name).cancel(release=True)
        self._node.holds.hints.drop(name)

    def _is_full_for(self, hint: Hint) -> bool:
        keys = self._seated_keys + hint.state.total_blocks
        too_long = bool(self._seats) and keys > _MAX_SEATED_KEYS
        return too_long or len(self._seats) >= self._node.config.max_prefetches

    def _is_crowded(self, hint: Hint) -> bool:
        fetches = len(self._node.fetcher.seats)
        return self._is_full_for(hint) or fetches >= self._node.config.max_prefetches

    def _seat(self, hint: Hint, place: Place) -> None:
        """Less urgent hints are cancelled to make room, or else this one is refused."""
        self._node.check_seat(place)
        displaced: dict[Hint, Place] = {}
        while self._is_full_for(hint) and (other := self._seats.gives_way_to(place)):
            displaced[other] = self._seats.places[other]
            self._unseat(other)
        is_refused = self._is_full_for(hint)
        for each, its_place in reversed(displaced.items()) if is_refused else [(hint, place)]:
            self._seats.add(each, its_place)
            self._seated_keys += each.state.total_blocks
        if is_refused:
            raise LimitError(
                f"{len(self._seats)} hints of {self._seated_keys} blocks are waiting, and too few"
                f" are less urgent: max_prefetches is {self._node.config.max_prefetches}, and"
                f" they may have {_MAX_SEATED_KEYS} blocks"
            )
        for other in displaced:
            other.cancel()

    def _unseat(self, hint: Hint) -> None:
        if hint in self._seats.places:
            self._seats.discard(hint)
            self._seated_keys -= hint.state.total_blocks

    def _remember(self, name: str) -> None:
        self._unseat(self._running[name])
        until = time.monotonic() + self._node.config.hint_ttl + _MEMORY_SECONDS
        self._finished[name] = self._running.pop(name), until

    def _forget_old(self) -> None:
        while self._finished:
            name, (_, until) = next(iter(self._finished.items()))
            if until > time.monotonic() and len(self._finished) < _MAX_REMEMBERED:
                return
            del self._finished[name]
