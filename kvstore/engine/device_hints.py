"""Routers' hints to the device, as an engine carries them out. `DeviceCache` is where they land."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from kvstore.client.link import Link, Listener, Order
from kvstore.core.reason import Reason
from kvstore.core.results import PrefetchResult
from kvstore.engine.device_fill import DeviceFill, Placement
from kvstore_workers.timers import Timer, Timers


class DeviceCache(Protocol):
    """Our own pool, or an engine's prefix cache. It is called with the engine's lock held."""

    def accept(self, hint: "DeviceHint") -> None:
        """Start or decline the hint, now or later. This runs on the link's thread."""

    def clear(self) -> None:
        """Forget every block."""


class DeviceHint:
    """One order, from its arrival to its last report. All calls need the engine's lock."""

    def __init__(self, link: Link, order: Order, on_end: Callable[["DeviceHint"], None]) -> None:
        self.link, self.order, self._on_end = link, order, on_end
        self.fill: DeviceFill | None = None
        self.ended = False
        # The keys of its last two blocks, since a request may leave the last one to compute.
        self.last_keys: set[bytes] = set()
        self.expiry: Timer | None = None

    def start(self, placement: Placement) -> None:
        self.fill = DeviceFill(placement, self._report)
        left = self.order.deadline - time.monotonic()
        # The fetch ends a little early, so that its last batch is on the device in time.
        timeout = max(left - min(left / 10, 0.1), 0)
        self.fill.start(self.link if self.link.usable else None, timeout, self.order.priority)
        self._report()

    def end(self, reason: Reason) -> None:
        if self.fill:
            self.fill.end(reason)
        else:
            self._finish(PrefetchResult(total_blocks=0, block_size=0, reason=reason))

    def decline(self, cause: str) -> None:
        """End it in the host tier, and tell the router why."""
        self._finish(PrefetchResult(total_blocks=0, block_size=0, reason=Reason.MISS, detail=cause))
        if self.fill:
            self.fill.end(Reason.CANCELLED)

    def _report(self) -> None:
        assert self.fill
        state = self.fill.state(self.fill.num_blocks, self.fill.reason)
        if state.reason:
            self._finish(state)
        elif not self.ended:
            self.link.report_order(self.order.id, state)

    def _finish(self, state: PrefetchResult) -> None:
        if not self.ended:
            self.ended = True
            self.link.report_order(self.order.id, state)
            keys = self.order.prompt.keys or self.order.span.keys
            self.last_keys = set(keys[max(state.num_blocks - 2, 0) : state.num_blocks])
            self._on_end(self)


class DeviceHints(Listener):
    """A hint is kept until a request uses it, its router releases it, or it is too old."""

    def __init__(
        self, cache: DeviceCache, lock: threading.Condition, timers: Timers, counts: Counter[str]
    ) -> None:
        self._cache, self._lock, self._timers, self._counts = cache, lock, timers, counts
        self._hints: dict[str, DeviceHint] = {}
        self._hint_ending_in: dict[bytes, DeviceHint] = {}

    def on_order(self, link: Link, order: Order) -> None:
        with self._lock:
            if earlier := self._hints.get(order.id):
                self._release(earlier)
            hint = self._hints[order.id] = DeviceHint(link, order, self._keep)
            self._cache.accept(hint)

    def on_end_order(self, order_id: str, release: bool) -> None:
        with self._lock:
            if hint := self._hints.get(order_id):
                hint.end(Reason.CANCELLED)
                if release:
                    self._release(hint)

    def on_clear(self) -> None:
        with self._lock:
            self.release_all()
            self._cache.clear()

    def release_all(self) -> None:
        with self._lock:
            for hint in list(self._hints.values()):
                self._release(hint)

    def mark_used(self, keys: Iterable[bytes]) -> None:
        """A request has asked for these blocks, so the hints that led to them can go."""
        if self._hint_ending_in:
            with self._lock:
                for hint in set(filter(None, map(self._hint_ending_in.get, keys))):
                    self._release(hint)

    def _keep(self, hint: DeviceHint) -> None:
        self._hint_ending_in.update(dict.fromkeys(hint.last_keys, hint))
        expire = partial(self._release, hint, wasted=bool(hint.last_keys))
        hint.expiry = self._timers.after(hint.order.pin_seconds if hint.last_keys else 0, expire)

    def _release(self, hint: DeviceHint, wasted: bool = False) -> None:
        with self._lock:
            if self._hints.get(hint.order.id) is not hint:
                return
            hint.end(Reason.CANCELLED)
            del self._hints[hint.order.id]
            self._counts["wasted_prefetches"] += wasted
            if hint.expiry:
                hint.expiry.cancel()
            for key in hint.last_keys:
                if self._hint_ending_in.get(key) is hint:
                    del self._hint_ending_in[key]
            if hint.fill:
                hint.fill.placement.release()
