"""Pins that are recorded in Redis, so that every node holds them, also a new one."""

import asyncio
import base64
import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from kvstore.core.errors import ConflictError, KVStoreError, LimitError
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.tenants import is_among, parse_tenant, tenant_name
from kvstore.core.tiers import Board, Changes
from kvstore.node import pins
from kvstore.node.engines import Target
from kvstore.node.holds import PinTerms
from kvstore.node.node import Node
from kvstore.node.records import PINS, PinRecord, read_records

log = logging.getLogger(__name__)

_MAX_PINS = 1024
_FETCH_SECONDS = 60.0
# A pin that lacks blocks is fetched again after the first, which doubles up to the second.
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0
_RENEW_SECONDS = 30.0


@dataclass(eq=False)
class _FleetPin:
    target: Target
    span: Span
    terms: PinTerms
    record: PinRecord
    is_recorded: bool = True
    due: float = 0.0
    pause: float = _RETRY_SECONDS
    problem: str = ""


class FleetPins:
    def __init__(self, node: Node, board: Board) -> None:
        self._node, self._board = node, board
        self._pins: dict[str, _FleetPin] = {}
        self._tending: asyncio.Task[None] | None = None
        self._renew_at = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._pins

    def check(self, name: str, target: Target) -> None:
        if any(namespace.private for namespace in target.namespaces):
            raise ConflictError("this engine shares no blocks, so no other node could hold its pin")
        if len(self._pins) >= _MAX_PINS and name not in self._pins:
            raise LimitError(f"the fleet has {_MAX_PINS} pins already: unpin some")

    async def add(self, name: str, target: Target, span: Span, terms: PinTerms, held: int) -> None:
        record = PinRecord(
            label=terms.label,
            until=terms.until,
            namespaces=[dict(each.fields) for each in target.namespaces],
            keys=base64.b64encode(b"".join(span.keys)).decode(),
            key_bytes=len(span.keys[0]),
            tenant=tenant_name(span.tenant),
            held=held,
        )
        await self._board.post(PINS, {name: record.model_dump()})
        # So that we see it go, should another node remove it before we have read it.
        self._board.expect(PINS, name)
        self._enter(name, record)

    async def remove(self, *names: str) -> None:
        if names:
            await self._board.post(PINS, dict.fromkeys(names))
        for name in names:
            self._drop(name)

    async def remove_tenant(self, tenant: bytes) -> None:
        await self.remove(
            *(x for x, pin in self._pins.items() if is_among(pin.span.tenant, [tenant]))
        )

    def follow(self, changes: Changes) -> None:
        for name in self._pins.keys() & changes.gone:
            if changes.was_lost:
                self._pins[name].is_recorded = False
            else:
                self._drop(name)
        for name, record in read_records(PinRecord, changes.new_or_changed).items():
            try:
                self._enter(name, record)
            except ValueError as error:
                log.warning("the fleet's pin %r is damaged, and is ignored: %r", name, error)

    def tend(self) -> None:
        if self._pins and (not self._tending or self._tending.done()):
            self._tending = self._node.tasks.start(self._tend())

    def _enter(self, name: str, record: PinRecord) -> None:
        joined, size = base64.b64decode(record.keys), record.key_bytes
        keys = [joined[at : at + size] for at in range(0, len(joined), size)]
        target = Target(list(map(Namespace, record.namespaces)), [])
        span = Span(keys, None, parse_tenant(record.tenant))
        if pins.pin_id(target, span) != name:
            raise ValueError("its id is not that of its blocks")
        terms = PinTerms(record.until, record.label, len(keys), fleet=True)
        self._pins[name] = _FleetPin(target, span, terms, record)
        self._node.holds.fleet_pins[name] = terms

    def _drop(self, name: str) -> None:
        self._pins.pop(name, None)
        self._node.holds.fleet_pins.pop(name, None)
        self._node.holds.drop_pin(name)

    async def _tend(self) -> None:
        with suppress(KVStoreError):
            await self.remove(
                *(x for x, pin in self._pins.items() if pin.terms.until < time.time())
            )
            await self._record_again()
        for name, pin in list(self._pins.items()):
            if not self._is_held(name, pin) and pin.due < time.monotonic():
                await self._fetch(name, pin)
        if self._renew_at < time.monotonic() and (writer := self._node.writer):
            ttl = self._node.config.redis_ttl
            self._renew_at = time.monotonic() + min(_RENEW_SECONDS, ttl / 3 or _RENEW_SECONDS)
            # The next node needs them in Redis, where nothing else may be using them.
            for name, pin in self._pins.items():
                chains = held.chains if (held := self._node.holds.pins.get(name)) else ()
                for namespace, chain in zip(pin.target.namespaces, chains, strict=False):
                    writer.renew(namespace, [block.key for block in chain])

    async def _record_again(self) -> None:
        if lost := {name: pin for name, pin in self._pins.items() if not pin.is_recorded}:
            await self._board.post(PINS, {x: pin.record.model_dump() for x, pin in lost.items()})
            for name, pin in lost.items():
                pin.is_recorded = True
                self._board.expect(PINS, name)
            self._renew_at = 0.0  # Their blocks may have gone with them.

    def _is_held(self, name: str, pin: _FleetPin) -> bool:
        held = self._node.holds.pins.get(name)
        needed = max(len(each.reach.needed(pin.record.held)) for each in pin.target.namespaces)
        return bool(held and held.terms == pin.terms and held.num_blocks >= needed)

    async def _fetch(self, name: str, pin: _FleetPin) -> None:
        try:
            for namespace in pin.target.namespaces:
                self._node.admit_namespace(namespace)
            await pins.hold(self._node, name, pin.target, pin.span, pin.terms, _FETCH_SECONDS)
        except (KVStoreError, ValueError) as error:
            if pin.problem != str(error):
                log.warning("this node does not hold the fleet's pin %s yet: %s", name, error)
            pin.problem = str(error)
        if name not in self._pins:  # It was removed meanwhile.
            self._node.holds.drop_pin(name)
        is_held = self._is_held(name, pin)
        pin.pause = _RETRY_SECONDS if is_held else min(2 * pin.pause, _LONGEST_RETRY_SECONDS)
        pin.due = time.monotonic() + pin.pause
