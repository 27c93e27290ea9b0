"""Keeps a scheduler attached to the service of each machine that its ranks are on."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from kvstore.client.link import Link, Listener
from kvstore.client.tunnel import Tunnel
from kvstore.config import CacheConfig
from kvstore.core.address import Address
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.results import PrefetchResult, Reason
from kvstore.core.session import Hits, Identity, Order
from kvstore.engine.attachment import Attachment
from kvstore.engine.joint_lease import JointLease
from kvstore.engine.joint_link import AnyLink, JointLink
from kvstore.engine.shards import Shards
from kvstore_workers.timers import Timers


class Machines:
    """As an `Attachment`, whose link is to all the services at once.

    Machine 0 is this one, and `tunnels` lead to the others. `of_rank` has each rank's machine.
    """

    shards: Shards

    def __init__(
        self,
        config: CacheConfig,
        identity: Identity,
        service: Address,
        tunnels: Sequence[Tunnel],
        of_rank: Sequence[int],
        lock: threading.Condition,
        timers: Timers,
    ) -> None:
        self._identity, self._of_rank, self._lock, self._timers = identity, of_rank, lock, timers
        self._tunnels = tunnels
        ways: list[Address | Tunnel] = [service, *tunnels]
        self._each = [Attachment(config, identity, way, lock) for way in ways]
        self.counts, self.usage = self._each[0].counts, self._each[0].usage
        self._joint: JointLink | None = None
        # Routers' hints to the other machines' host memory, by their own machine and their id.
        self._warming: dict[tuple[int, str], JointLease] = {}

    @property
    def last_link(self) -> AnyLink | None:
        """The same object, until a service is attached anew."""
        if not self._tunnels:
            return self._each[0].last_link
        links, joint = [each.last_link for each in self._each], self._joint
        if not (joint and joint.links == links):
            joint = self._joint = self._join(0) if all(links) else None
        return joint

    @property
    def link(self) -> AnyLink | None:
        """None while any service is gone or frozen."""
        link = self.last_link
        return link if link and link.usable else None

    @property
    def mode(self) -> Mode:
        modes = [each.mode for each in self._each]
        return Mode.OFF if Mode.OFF in modes else modes[0]

    @property
    def oldest_sessions(self) -> list[int]:
        """For each machine, what its `Relay.end_sessions_before` may be given."""
        return [0, *(tunnel.oldest_needed for tunnel in self._tunnels)]

    def start(self, listener: Listener) -> None:
        for machine, each in enumerate(self._each):
            each.listener = listener
            if self._tunnels:
                each.listener = replace(
                    listener,
                    on_order=partial(self._on_order, listener, machine),
                    on_end_order=partial(self._on_end_order, listener, machine),
                    find_elsewhere=partial(self._find_elsewhere, machine),
                )
            each.start()

    def use(self, shards: Shards) -> None:
        """The services then lease from these, even before the ranks have moved to them."""
        self.shards = shards
        for each in self._each:
            each.become(replace(self._identity, namespaces=tuple(dict.fromkeys(shards.namespaces))))

    def announce_adapter(self, adapter: tuple[str, str, str]) -> None:
        with self._lock:
            for each in self._each:
                each.adapters.add(adapter)

    def close(self) -> None:
        for each in self._each:
            each.close()

    def _join(self, origin: int, without_origin: bool = False) -> JointLink | None:
        links = [each.last_link for each in self._each]
        if not ((first := links[origin]) and all(links)):
            return None
        by_rank = [None if without_origin and n == origin else links[n] for n in self._of_rank]
        return JointLink(by_rank, first, self._lock, self.shards.has_windows)

    def _on_order(self, listener: Listener, machine: int, link: Link, order: Order) -> None:
        joint = self._join(machine, without_origin=order.to_other_machines)
        if not (joint and joint.usable and joint.origin is link):
            detail = "the service on another of the engine's machines does not answer"
            link.report_order(order.id, _progress(None, detail))
        elif order.to_other_machines:
            self._warm(machine, joint, order)
        else:
            listener.on_order(joint, order)

    def _warm(self, machine: int, others: JointLink, order: Order) -> None:
        def report() -> None:
            if lease.reason:
                others.report_order(order.id, _progress(lease))

        def forget() -> None:
            with self._lock:
                if self._warming.get(name) is lease:
                    del self._warming[name]
            lease.release()

        name, left = (machine, order.id), max(order.deadline - time.monotonic(), 0)
        with self._lock:
            lease = self._warming[name] = others.new_lease(report)
            asked = self.shards.of(), order.span, 0.9 * left, order.priority
            others.fetch(lease, *asked, hint=True, hinted=True)
        self._timers.after(left + order.pin_seconds, forget)

    def _on_end_order(self, listener: Listener, machine: int, order_id: str, release: bool) -> None:
        with self._lock:
            if not (lease := self._warming.get((machine, order_id))):
                return listener.on_end_order(order_id, release)
            if not lease.reason and (link := self._each[machine].last_link):
                link.report_order(order_id, _progress(None))
            if release:
                lease.release()
            else:
                lease.stop()

    def _find_elsewhere(
        self, machine: int, span: Span, timeout: float, tell: Callable[[Hits], None]
    ) -> None:
        if (others := self._join(machine, without_origin=True)) and others.usable:
            others.find(span, timeout, tell)
        else:
            tell(Hits())


def _progress(lease: JointLease | None, detail: str = "") -> PrefetchResult:
    nothing = PrefetchResult(total_blocks=0, block_size=0, reason=Reason.MISS, detail=detail)
    if not lease:
        return nothing
    ready = replace(nothing, num_blocks=lease.num_blocks, reason=lease.reason)
    return replace(ready, from_remote=lease.from_remote, from_disk=lease.from_disk)
