"""Routers' hints to the device, as an engine carries them out. `DeviceCache` is where they land."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from kvstore.client.link import Listener
from kvstore.core.kept_hints import KeptHints
from kvstore.core.results import PrefetchResult, Reason
from kvstore.core.session import Order
from kvstore.engine.device_fill import DeviceFill, Placement
from kvstore.engine.erasures import Erased
from kvstore.engine.joint_link import AnyLink
from kvstore_workers.timers import Timer, Timers


class DeviceCache(Protocol):
    """Our own pool, or an engine's prefix cache. It is called with the engine's lock held."""

    def accept(self, hint: "DeviceHint") -> None:
        """Start or decline the hint, now or later. This runs on the link's thread."""


class DeviceHint:
    """One order, from its arrival to its last report. All calls need the engine's lock."""

    def __init__(
        self, link: AnyLink, order: Order, on_end: Callable[["DeviceHint", int], None]
    ) -> None:
        self.link, self.order, self._on_end = link, order, on_end
        self.fill: DeviceFill | None = None
        self.ended = False

    def start(self, placement: Placement, is_cut_short: bool = False) -> None:
        """`is_cut_short`: the prompt is more than the engine holds, so it ends with `capacity`."""
        self.fill = DeviceFill(placement, partial(self._report, is_cut_short))
        left = self.order.deadline - time.monotonic()
        # The fetch ends a little early, so that its last batch is on the device in time.
        timeout = max(left - min(left / 10, 0.1), 0)
        link = self.link if self.link.usable else None
        # An older service would not hear of the request itself, which will hit on the device.
        hinted = self.order.advised or self.link.takes_arrivals
        self.fill.start(link, timeout, self.order.priority, hinted)
        self._report(is_cut_short)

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

    def _report(self, is_cut_short: bool) -> None:
        assert self.fill
        at_limit = is_cut_short and self.fill.reason is Reason.COMPLETE
        reason = Reason.CAPACITY if at_limit else self.fill.reason
        state = self.fill.state(self.fill.num_blocks, reason)
        if state.reason:
            self._finish(state)
        elif not self.ended:
            self.link.report_order(self.order.id, state)

    def _finish(self, state: PrefetchResult) -> None:
        if not self.ended:
            self.ended = True
            self.link.report_order(self.order.id, state)
            self._on_end(self, state.num_blocks)


class DeviceHints:
    """The orders that are running, and those whose blocks wait on the device for a request."""

    def __init__(
        self, cache: DeviceCache, lock: threading.Condition, timers: Timers, counts: Counter[str]
    ) -> None:
        self._cache, self._lock, self._timers = cache, lock, timers
        self._running: dict[str, DeviceHint] = {}
        self._kept = KeptHints(self._after, lambda how: counts.update([f"{how}_prefetches"]))
        self._tenants_of_kept: dict[str, bytes] = {}
        self.listener = Listener(on_order=self.on_order, on_end_order=self.on_end_order)

    def on_order(self, link: AnyLink, order: Order) -> None:
        with self._lock:
            self.on_end_order(order.id, release=True)
            hint = self._running[order.id] = DeviceHint(link, order, self._keep)
            self._kept.expect(order.id, order.prompt.keys or order.span.keys)
            self._cache.accept(hint)

    def on_end_order(self, order_id: str, release: bool) -> None:
        with self._lock:
            if hint := self._running.get(order_id):
                hint.end(Reason.CANCELLED)
            if release:
                self._kept.drop(order_id)

    def release_all(self) -> None:
        with self._lock:
            for order_id in [*self._running, *self._kept.by_name]:
                self.on_end_order(order_id, release=True)

    def forget(self, erased: Erased) -> None:
        with self._lock:
            running = {name: hint.order.span.tenant for name, hint in self._running.items()}
            for order_id, tenant in (running | self._tenants_of_kept).items():
                if erased.covers(tenant):
                    self.on_end_order(order_id, release=True)

    def mark_used(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._kept.mark_used(keys)

    def _keep(self, hint: DeviceHint, num_blocks: int) -> None:
        order = self._running.pop(hint.order.id).order
        count = num_blocks if self._kept.drop(order.id) else 0
        if hint.fill:
            last_keys = (order.prompt.keys or order.span.keys)[max(count - 2, 0) : count]
            seconds = order.pin_seconds if last_keys else 0
            release = partial(self._release, order.id, hint.fill.placement)
            self._kept.keep(order.id, last_keys, seconds, release)
            self._tenants_of_kept[order.id] = order.span.tenant

    def _release(self, order_id: str, placement: Placement) -> None:
        self._tenants_of_kept.pop(order_id, None)
        placement.release()

    def _after(self, seconds: float, action: Callable[[], None]) -> Timer:
        def with_lock() -> None:
            with self._lock:
                action()

        return self._timers.after(seconds, with_lock)
