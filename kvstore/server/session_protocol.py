"""The service's end of an engine session."""

import asyncio
import itertools
import logging
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from google.protobuf.message import DecodeError

from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.results import PrefetchResult, Reason
from kvstore.core.session import (
    NOT_RESPONDING,
    OLDER_RELEASE,
    Forget,
    Forgotten,
    Hits,
    Identity,
    Order,
)
from kvstore.core.tenants import stated_tenant
from kvstore.core.turns import Place
from kvstore.core.version import __version__
from kvstore.node.engines import DEVICE_PATIENCE, Progress, Target
from kvstore.node.fetch import Fetch, Query
from kvstore.node.hints import Hints
from kvstore.node.node import Node
from kvstore.node.reservation import Reservation
from kvstore.node.session import Session
from kvstore.node.targets import engine_target
from kvstore.v1 import session_pb2 as pb
from kvstore.wire import convert, framing

log = logging.getLogger(__name__)

# An engine that has left this much unread is paused, and gets no more orders.
_MAX_UNREAD_BYTES = 16 << 20
_MAX_QUESTIONS = 4096
_MAX_NAMES, _MAX_NAME_LENGTH = 16, 4096


class SessionProtocol(asyncio.Protocol):
    """We never hang up while the service runs: the engine may still be using its slots."""

    def __init__(self, node: Node, hints: Hints) -> None:
        self._node, self._hints = node, hints
        self.takes_orders = self._counts_device = self._answers_questions = False
        self._takes_packed_tokens = False
        # The CountDevice messages that have no answer yet, each with when it was sent.
        self._questions: deque[tuple[float, asyncio.Future[int]]] = deque()
        self._awaited: dict[int, Callable[[pb.Answer], None]] = {}
        self._question_numbers = itertools.count()
        self._session = Session(node, self)
        self._frames: framing.Frames | None = framing.Frames()
        self._orders: dict[str, Callable[[Progress], None]] = {}
        self._pending: set[asyncio.Future[Any]] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        welcome = pb.Welcome(
            takes_packed_tokens=True,
            takes_arrivals=True,
            oldest_protocol=framing.OLDEST_PROTOCOL,
            protocol=framing.PROTOCOL,
            version=__version__,
            boot_id=self._node.boot_id,
            arena_bytes=self._node.host.size,
        )
        try:
            with transport.get_extra_info("socket").dup() as sock:
                data = framing.frame(pb.ServiceMessage(welcome=welcome))
                socket.send_fds(sock, [data], [self._node.host.descriptor])
        except OSError:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._session.close()
        while self._orders:
            self._orders.popitem()[1](Progress(reason=Reason.MISS))
        while self._awaited:
            self._awaited.popitem()[1](pb.Answer(refusal="has gone"))

    def data_received(self, data: bytes) -> None:
        try:
            for payload in self._frames.feed(data) if self._frames else ():
                self._handle(pb.EngineMessage.FromString(payload))
        except (ConnectionError, DecodeError):
            log.error("an engine sent a malformed message, and is ignored until it disconnects")
            self._frames = None

    # What the node tells a rank.

    def count_device(self, keys: Sequence[bytes]) -> asyncio.Future[int]:
        answer, now = asyncio.get_running_loop().create_future(), time.monotonic()
        # Only the first lookups wait for an engine that has stopped answering.
        is_silent = self._questions and now - self._questions[0][0] > DEVICE_PATIENCE
        if is_silent or not self._counts_device:
            answer.set_result(0)
        else:
            self._questions.append((now, answer))
            self._send(0, count_device=pb.CountDevice(keys=b"".join(keys), key_bytes=len(keys[0])))
        return answer

    @property
    def is_behind(self) -> bool:
        return self._transport.get_write_buffer_size() > _MAX_UNREAD_BYTES

    def order(self, order: Order, on_progress: Callable[[Progress], None]) -> None:
        if self.is_behind:
            on_progress(Progress(reason=Reason.TIMEOUT, declined="the engine is not responding"))
            return
        self._orders[order.id] = on_progress
        message = pb.Order(
            order_id=order.id,
            keys=order.span.keys,
            salted=order.span.salted,
            tenant=order.span.tenant,
            timeout_seconds=max(order.deadline - time.monotonic(), 0),
            priority=order.priority,
            pin_seconds=order.pin_seconds,
            advised=order.advised,
            to_other_machines=order.to_other_machines,
            prompt=convert.prompt_to_wire(order.prompt, self._takes_packed_tokens),
        )
        self._send(0, order=message)

    def end_order(self, order_id: str, release: bool) -> None:
        if self._transport.get_write_buffer_size() <= 2 * _MAX_UNREAD_BYTES:
            self._send(0, end_order=pb.EndOrder(order_id=order_id, release=release))

    def find_elsewhere(self, span: Span, timeout: float) -> asyncio.Future[Hits]:
        find = pb.Find(span=convert.span_to_wire(span), timeout_seconds=timeout)
        return self._ask(lambda answer: convert.hits_from_wire(answer.found), find=find)

    def name_weights(self, name: str) -> asyncio.Future[str]:
        return self._ask(lambda answer: answer.refusal, weights_name=name)

    def forget(self, what: Forget) -> asyncio.Future[Forgotten]:
        erasures = [pb.Erasure(id=name, tenant=tenant) for name, tenant in what.erasures.items()]
        forget = pb.Forget(everything=what.everything, erasures=erasures)
        return self._ask(lambda done: Forgotten(done.forgotten_blocks, done.refusal), forget=forget)

    def _ask(self, read: Callable[[pb.Answer], Any], **about: Any) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        if not self._answers_questions:
            future.set_result(read(pb.Answer(refusal=OLDER_RELEASE)))
        elif self.is_behind or len(self._awaited) >= _MAX_QUESTIONS:
            future.set_result(read(pb.Answer(refusal=NOT_RESPONDING)))
        else:
            number = next(self._question_numbers)
            self._awaited[number] = lambda answer: future.set_result(read(answer))
            self._send(0, question=pb.Question(number=number, **about))
        return future

    def clear_pool(self) -> None:
        self._send(0, clear_pool=pb.ClearPool())

    def rank_replaced(self) -> None:
        self._send(0, rank_replaced=pb.RankReplaced())

    def evicted(self, keys: list[bytes], on_disk: bool) -> None:
        self._send(0, evicted=pb.Evicted(keys=keys, on_disk=on_disk))

    def send_settings(self, mode: Mode, request_id: int = 0) -> None:
        settings = pb.Settings(
            mode=convert.MODE_TO_WIRE[mode],
            require_salt=self._node.config.require_salt,
            max_request_keys=self._node.config.max_request_keys,
            has_disk=bool(self._node.lower.disk),
        )
        self._send(request_id, settings=settings)

    # What the engine asks.

    def _handle(self, message: pb.EngineMessage) -> None:
        kind = message.WhichOneof("body")
        try:
            if kind is None:
                raise ValueError(f"kvstore {__version__} does not know this request")
            getattr(self, f"_on_{kind}")(message.id, getattr(message, kind))
        except Exception as error:
            self._refuse(message.id, error)

    def _on_attach(self, request_id: int, attach: pb.Attach) -> None:
        framing.check_protocol(attach.protocol, attach.protocol, attach.version, "the engine")
        self._session.attach(_identity(attach))
        self._answers_questions = attach.answers_questions
        self.takes_orders, self._counts_device = attach.has_device_pool, attach.counts_device
        self._takes_packed_tokens = attach.takes_packed_tokens
        self._node.forgetting.tell_of_erasures()  # First, or they would void its first requests.
        self.send_settings(self._node.mode, request_id)

    def _on_find(self, request_id: int, find: pb.Find) -> None:
        def reply(hits: Hits) -> None:
            self._send(request_id, found=pb.Found(**hits._asdict()))

        found = self._session.find(convert.span_from_wire(find.span), find.timeout_seconds)
        self._when_done(request_id, asyncio.ensure_future(found), reply)

    def _on_fetch(self, request_id: int, request: pb.Fetch) -> None:
        told = 0

        def tell_places(fetch: Fetch) -> None:
            nonlocal told
            fetched = _fetched(fetch, fetch.from_lower)
            for reach, blocks in zip(fetch.reaches.values(), fetch.blocks(told), strict=True):
                first = reach.needed(fetch.num_blocks).start
                fetched.places.add(first=first, offsets=[block.slot for block in blocks])
            told = fetch.num_blocks
            self._send(request_id, fetched=fetched)

        def tell_end(hint: PrefetchResult) -> None:
            self._send(request_id, fetched=_fetched(hint, hint.from_remote))

        session, name = self._session, self._session.engine_name
        namespaces, span = self._namespaces(request.shards), convert.span_from_wire(request.span)
        if not 0 < len(namespaces) == len(set(namespaces)):
            raise ValueError("a fetch names one or more namespaces, each once")
        target = Target(namespaces, [self._node.engines.named(name)])
        query = Query(target, span, Place.of(request.priority, name), request.timeout_seconds)
        if request.hint:
            session.hint(request_id, query, tell_end)
        else:
            session.fetch(request_id, query, request.streaming, tell_places)
        if not request.hinted:
            session.record_request(namespaces, span)

    def _on_arrival(self, _: int, arrival: pb.Arrival) -> None:
        namespaces, span = self._namespaces(arrival.shards), convert.span_from_wire(arrival.span)
        self._node.check_request(len(span), span.salted)
        advice = convert.advice_from_wire(arrival.advice) if arrival.HasField("advice") else None
        self._session.record_request(namespaces, span, advice)

    def _on_stop(self, request_id: int, _: pb.Stop) -> None:
        self._session.stop(request_id)

    def _on_drop(self, request_id: int, drop: pb.Drop) -> None:
        self._session.drop(request_id, drop.before if drop.HasField("before") else None)

    def _on_reserve(self, request_id: int, request: pb.Reserve) -> None:
        def reply(reservation: Reservation | None) -> None:
            reserved = pb.Reserved()
            if reservation:
                reserved.num_keys = reservation.num_keys
                reserved.positions.extend(reservation.positions)
                reserved.offsets.extend([slot.slot for slot in reservation.slots])
            self._send(request_id, reserved=reserved)

        namespace = self._session.namespace_of(request.shard.rank, request.shard.namespace_id)
        reserved = self._session.reserve(
            request_id, namespace, convert.span_from_wire(request.span), request.follows
        )
        self._when_done(request_id, reserved, reply)

    def _on_commit(self, request_id: int, _: pb.Commit) -> None:
        def reply(dropped: int) -> None:
            self._send(request_id, written=pb.Written(dropped_blocks=dropped))

        self._when_done(request_id, self._session.commit(request_id), reply)

    def _on_vote(self, request_id: int, vote: pb.Vote) -> None:
        def reply(num_blocks: int, reason: Reason) -> None:
            agreed = pb.Agreed(num_blocks=num_blocks, reason=convert.REASON_TO_WIRE[reason])
            self._send(request_id, agreed=agreed)

        hit = vote.num_blocks, convert.reason_from_wire(vote.reason) or Reason.MISS
        self._session.vote(vote.topic, hit, vote.deadline, reply)

    def _on_order_progress(self, _: int, report: pb.OrderProgress) -> None:
        reason = convert.reason_from_wire(report.reason)
        find = self._orders.pop if reason else self._orders.get
        if on_progress := find(report.order_id, None):
            counts = report.num_blocks, report.from_device, report.from_remote
            on_progress(Progress(*counts, reason, report.declined, report.from_disk))

    def _on_device_counted(self, _: int, counted: pb.DeviceCounted) -> None:
        self._questions.popleft()[1].set_result(counted.num_blocks)

    def _on_answer(self, _: int, answer: pb.Answer) -> None:
        self._awaited.pop(answer.number)(answer)

    def _on_advise(self, _: int, advise: pb.Advise) -> None:
        self._node.returns.release(advise.released)
        if advise.HasField("advice"):
            span, prompt = (
                convert.span_from_wire(advise.span),
                convert.prompt_from_wire(advise.prompt),
            )
            self._node.check_request(len(span), span.salted)
            advice = convert.advice_from_wire(advise.advice)
            target = engine_target(self._node, self._session.engine_name)
            self._hints.advise(advice, target, span, prompt, advise.names)

    def _on_track(self, request_id: int, track: pb.Track) -> None:
        def reply(positions: list[int]) -> None:
            self._send(request_id, tracked=pb.Tracked(positions=positions))

        if not (namespaces := self._namespaces(track.shards)):
            raise ValueError("tracking needs a namespace")
        if not all(track.keys):
            raise ValueError("a key is never empty")
        if track.on_disk:
            tracking = self._session.on_disk.track(namespaces, track.keys[:], track.label, reply)
            self._when_done(request_id, asyncio.ensure_future(tracking), lambda _: None)
        else:
            reply(self._session.in_host.track(namespaces, track.keys, track.label))

    def _on_heartbeat(self, request_id: int, beat: pb.Heartbeat) -> None:
        adapters = [(lora.name, lora.path, lora.revision) for lora in beat.adapters]
        self._session.report(beat.gauges, beat.counts, adapters)
        by_tenant = [(stated_tenant(x.tenant, False), x.by_source) for x in beat.prompt_tokens]
        self._node.stats.savings.add(by_tenant, beat.saved_seconds)
        if self._node.erased.moment:  # This engine may have been too far behind to be asked.
            self._node.forgetting.tell_of_erasures()
        self.send_settings(self._node.mode, request_id)

    def _namespaces(self, shards: Iterable[pb.Shard]) -> list[Namespace]:
        return [self._session.namespace_of(each.rank, each.namespace_id) for each in shards]

    def _when_done(
        self, request_id: int, future: "asyncio.Future[Any]", reply: Callable[[Any], None]
    ) -> None:
        def answer(_: object) -> None:
            self._pending.discard(future)
            try:
                reply(future.result())
            except asyncio.CancelledError:
                pass  # The service is stopping.
            except Exception as error:
                self._refuse(request_id, error)

        self._pending.add(future)
        future.add_done_callback(answer)

    def _refuse(self, request_id: int, error: Exception) -> None:
        expected = isinstance(error, convert.EXPECTED_ERRORS)
        if not expected:
            log.error("an engine's request failed", exc_info=error)
        kind = convert.kind_of(error).__name__ if expected else ""
        self._send(request_id, refusal=pb.Refusal(kind=kind, message=str(error)))

    def _send(self, request_id: int, **body: Any) -> None:
        if not self._transport.is_closing():
            self._transport.write(framing.frame(pb.ServiceMessage(id=request_id, **body)))


def _identity(attach: pb.Attach) -> Identity:
    return Identity(
        attach.engine,
        attach.num_ranks,
        attach.rank if attach.HasField("rank") else None,
        tuple(Namespace(each.fields) for each in attach.namespaces),
        attach.has_device_pool,
        {name: Namespace(each.fields) for name, each in attach.former_namespaces.items()},
        tuple(name[:_MAX_NAME_LENGTH] for name in attach.model_names[:_MAX_NAMES]),
        attach.tokenizer[:_MAX_NAME_LENGTH],
        tuple(attach.local_ranks),
    )


def _fetched(state: Fetch | PrefetchResult, from_lower: int) -> pb.Fetched:
    return pb.Fetched(
        num_blocks=state.num_blocks,
        from_remote=from_lower,
        from_disk=state.from_disk,
        reason=convert.REASON_TO_WIRE[state.reason],
    )
