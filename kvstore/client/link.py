"""An engine's session with one boot of the service, in plain values."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvstore.client.channel import Channel
from kvstore.client.tunnel import Tunnel
from kvstore.core.advice import Advice
from kvstore.core.errors import LimitError
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.prompt import Prompt
from kvstore.core.results import PrefetchResult, Reason
from kvstore.core.session import OLDER_RELEASE, Forget, Forgotten, Hits, Identity, Order, Shard
from kvstore.core.tenants import stated_tenant
from kvstore.core.text import printable
from kvstore.core.version import __version__
from kvstore.v1 import session_pb2 as pb
from kvstore.v1 import types_pb2
from kvstore.wire import framing
from kvstore.wire.convert import (
    MODE_FROM_WIRE,
    REASON_TO_WIRE,
    advice_to_wire,
    hits_from_wire,
    prompt_from_wire,
    prompt_to_wire,
    reason_from_wire,
    span_from_wire,
    span_to_wire,
)

# Routers' lookups get this share of the engine's time, averaged over this many seconds. Past
# that, they hear that the device has nothing.
_COUNTING_SHARE, _COUNTING_CREDIT = 0.1, 1.0


@dataclass
class Listener:
    """Who hears what the service says unasked, on the link's thread. By default nobody does."""

    # A service has accepted us. It knows nothing that an earlier one was told.
    on_attach: Callable[[], None] = lambda: None
    on_close: Callable[[], None] = lambda: None
    on_order: Callable[[Any, Order], None] = lambda *_: None
    on_end_order: Callable[[str, bool], None] = lambda *_: None
    on_clear: Callable[[], None] = lambda: None
    # Gives how many of a chain's leading blocks the device has.
    count_device: Callable[[Iterator[bytes]], int] = lambda _: 0
    # Blocks that were tracked have left host memory, or the disk. See Evicted in session.proto.
    on_evicted: Callable[[list[bytes], bool], None] = lambda *_: None
    # Gives why the engine will not take this name for its weights, or nothing.
    name_weights: Callable[[str], str] = lambda _: "has no vLLM or SGLang scheduler attached"
    # Tells the callback once the engine's own cache lacks these blocks, and none can be saved.
    forget: Callable[[Forget, Callable[[Forgotten], None]], None] = lambda _, tell: tell(
        Forgotten(refusal="keeps a cache of its own, which kvstore cannot reach")
    )
    # Tells the callback what the engine's other machines all have, within so many seconds.
    find_elsewhere: Callable[[Span, float, Callable[[Hits], None]], None] = lambda _, __, tell: (
        tell(Hits())
    )


class HostLease:
    """A growing prefix that is pinned in the arena, even past the service's death."""

    def __init__(self, link: "Link", on_change: Callable[[], None]) -> None:
        self._channel = link._channel
        self._id = self._channel.new_id()
        self._on_change: Callable[[], None] | None = on_change
        self._channel.leases.add(self)
        # For each machine.
        self.boot_ids = [link.boot_id]
        self.arena = link.arena
        # For each shard: the position of the first block that is needed, and where those lie.
        self._firsts: list[int] = []
        self._offsets: list[list[int]] = []
        self.num_blocks = 0
        self.from_remote = self.from_disk = 0
        # Whether the service was asked for only the start of the chain.
        self._cut_short = False
        # Set last, so a reader that sees it also sees every offset.
        self.reason: Reason | None = None

    @property
    def most_pinned(self) -> int:
        """In keys, on any machine."""
        return self.num_blocks

    def offsets(self, shard: int, start: int, stop: int) -> list[int]:
        """Where a shard's blocks from `start` to `stop` are, as far as they are ready."""
        if not self.num_blocks:
            return []
        first = self._firsts[shard]
        assert start >= first, "the block lies before the window"
        return self._offsets[shard][start - first : max(stop - first, 0)]

    def stop(self) -> None:
        if not self.reason:
            self._channel.send(self._id, stop=pb.Stop())

    def release_before(self, position: int) -> None:
        self._channel.send(self._id, drop=pb.Drop(before=position))

    def release(self) -> None:
        if self._on_change:
            self._on_change = self.arena = None
            self._channel.leases.discard(self)
            self._channel.drop(self._id)

    def _on_reply(self, reply: pb.Fetched | Exception) -> bool:
        if isinstance(reply, Exception):
            self.reason = Reason.CAPACITY if isinstance(reply, LimitError) else Reason.MISS
        else:
            if not self._offsets:
                self._firsts = [each.first for each in reply.places]
                self._offsets = [[] for _ in reply.places]
            for offsets, places in zip(self._offsets, reply.places, strict=True):
                offsets += places.offsets
            self.num_blocks, self.from_remote = reply.num_blocks, reply.from_remote
            self.from_disk = reply.from_disk
            reason = reason_from_wire(reply.reason)
            at_limit = self._cut_short and reason is Reason.COMPLETE
            self.reason = Reason.CAPACITY if at_limit else reason
        if on_change := self._on_change:
            on_change()
        return not self.reason


@dataclass(frozen=True)
class Room:
    """Slots to fill for some of a span's first `num_keys` blocks. Commit or abort it."""

    id: int
    num_keys: int
    positions: list[int]
    offsets: list[int]


class RoomRequest:
    """Call `wait` or `cancel`."""

    def __init__(self, link: "Link", room_id: int, wait: Callable[[float], Any]) -> None:
        self.link, self._id, self._wait = link, room_id, wait

    def wait(self) -> Room:
        try:
            # The service may itself wait up to a second for Redis to take earlier blocks.
            reply = self._wait(self.link._timeout + 1)
        except BaseException:
            self.cancel()
            raise
        return Room(self._id, reply.num_keys, list(reply.positions), list(reply.offsets))

    def cancel(self) -> None:
        self.link._channel.drop(self._id)


class Link:
    """`open_arena` gets the arena's descriptor and size, and its result becomes `arena`."""

    def __init__(
        self,
        way: str | Tunnel,
        identity: Identity,
        timeout: float,
        open_arena: Callable[[int, int, str], Any],
        listener: Listener,
    ) -> None:
        self._channel = channel = Channel(way, timeout)
        self._listener, self._timeout = listener, timeout
        welcome = channel.welcome
        self.boot_id: str = welcome.boot_id
        self.arena_bytes: int = welcome.arena_bytes
        self.mode, self.require_salt, self.has_disk = Mode.ON, False, False
        self.ranks_replaced = 0
        self._max_keys: int | None = None
        self._counting_paid_off = 0.0
        try:
            framing.check_protocol(
                welcome.oldest_protocol, welcome.protocol, welcome.version, "the service"
            )
            self.arena = open_arena(channel.arena_descriptor, self.arena_bytes, self.boot_id)
            channel.listen(self._on_notice, self._on_close)
            wait = channel.start_call(channel.new_id(), attach=self._attach(identity))
            self._apply(wait(timeout))
        except BaseException:
            channel.close()
            raise
        finally:
            channel.close_arena_descriptor()
        listener.on_attach()

    @property
    def closed(self) -> bool:
        return self._channel.closed

    @property
    def usable(self) -> bool:
        return self._channel.usable

    def close(self) -> None:
        self._channel.close()

    def become(self, identity: Identity) -> None:
        """Move to another namespace, for all requests from here on."""
        self._channel.request(self._channel.new_id(), self._apply, attach=self._attach(identity))

    def start_find(self, span: Span, timeout: float) -> Callable[[float], pb.Found]:
        """The service answers within `timeout`. The result waits for that, so many seconds."""
        find = pb.Find(span=span_to_wire(self._within_limit(span)), timeout_seconds=timeout)
        return self._channel.start_call(self._channel.new_id(), find=find)

    def find(self, span: Span, timeout: float, tell: Callable[[Hits], None]) -> None:
        def on_reply(reply: pb.Found | Exception) -> None:
            tell(Hits() if isinstance(reply, Exception) else hits_from_wire(reply))

        find = pb.Find(span=span_to_wire(self._within_limit(span)), timeout_seconds=timeout)
        self._channel.request(self._channel.new_id(), on_reply, find=find)

    def new_lease(self, on_change: Callable[[], None]) -> HostLease:
        return HostLease(self, on_change)

    def fetch(
        self,
        lease: Any,
        shards: Sequence[Shard],
        span: Span,
        timeout: float,
        priority: int,
        streaming: bool = False,
        hint: bool = False,
        hinted: bool = False,
    ) -> None:
        """`lease` is from this link's `new_lease`."""
        asked = self._within_limit(span)
        lease._cut_short = asked is not span
        fetch = pb.Fetch(
            span=span_to_wire(asked),
            shards=map(_shard, shards),
            timeout_seconds=timeout,
            priority=priority,
            streaming=streaming,
            hint=hint,
            hinted=hinted,
        )
        self._channel.request(lease._id, lease._on_reply, fetch=fetch)

    @property
    def takes_arrivals(self) -> bool:
        return self._channel.welcome.takes_arrivals

    def report_arrival(
        self, shards: Sequence[Shard], span: Span, advice: Advice | None = None
    ) -> None:
        """A request's whole chain, if the service `takes_arrivals`. Its fetches are `hinted`."""
        if self.takes_arrivals and span.keys:
            arrival = pb.Arrival(
                span=span_to_wire(self._within_limit(span)),
                shards=map(_shard, shards),
                advice=advice_to_wire(advice) if advice else None,
            )
            self._channel.send(0, arrival=arrival)

    def ask_for_room(self, shard: Shard, span: Span, follows: Room | None = None) -> RoomRequest:
        """It `follows` a room that is still being filled. It then gets only what is free now."""
        span = span.cut(0, self._max_keys)  # The room says how far it goes.
        reserve = pb.Reserve(
            span=span_to_wire(span), shard=_shard(shard), follows=follows.id if follows else 0
        )
        room_id = self._channel.new_id()
        return RoomRequest(self, room_id, self._channel.start_call(room_id, reserve=reserve))

    def commit(self, room: Room, on_written: Callable[[int], None]) -> None:
        """`on_written` is told how many of the room's blocks were dropped on the way down."""

        def on_reply(reply: pb.Written | Exception) -> None:
            on_written(room.num_keys if isinstance(reply, Exception) else reply.dropped_blocks)

        self._channel.request(room.id, on_reply, commit=pb.Commit())

    def abort(self, room: Room) -> None:
        self._channel.drop(room.id)

    def vote(
        self,
        topic: bytes,
        num_blocks: int,
        reason: Reason,
        deadline: float,
        on_agreed: Callable[[int, Reason], None],
    ) -> None:
        def on_reply(reply: pb.Agreed | Exception) -> None:
            if isinstance(reply, Exception):
                on_agreed(0, Reason.MISS)
            else:
                on_agreed(reply.num_blocks, reason_from_wire(reply.reason) or Reason.MISS)

        vote = pb.Vote(
            topic=topic, num_blocks=num_blocks, reason=REASON_TO_WIRE[reason], deadline=deadline
        )
        self._channel.request(self._channel.new_id(), on_reply, vote=vote)

    def track(
        self,
        shards: Sequence[Shard],
        span: Span,
        label: bytes,
        on_disk: bool,
        on_tracked: Callable[[list[int]], None],
    ) -> None:
        """`on_tracked` gets the positions of the blocks that every shard has in that tier."""

        def on_reply(reply: pb.Tracked | Exception) -> None:
            on_tracked([] if isinstance(reply, Exception) else list(reply.positions))

        track = pb.Track(keys=span.keys, shards=map(_shard, shards), label=label, on_disk=on_disk)
        self._channel.request(self._channel.new_id(), on_reply, track=track)

    def advise(
        self,
        span: Span,
        advice: Advice | None,
        prompt: Prompt | None = None,
        names: Sequence[bytes] = (),
        released: Sequence[bytes] = (),
    ) -> None:
        """A scheduler gives the `prompt` that its hints need. `names` are for `released` to end."""
        packed = self._channel.welcome.takes_packed_tokens
        advise = pb.Advise(
            span=span_to_wire(self._within_limit(span)),
            prompt=prompt_to_wire(prompt, packed) if prompt else None,
            advice=advice_to_wire(advice) if advice else None,
            names=names,
            released=released,
        )
        self._channel.send(0, advise=advise)

    def report_order(self, order_id: str, state: PrefetchResult) -> None:
        progress = pb.OrderProgress(
            order_id=order_id,
            num_blocks=state.num_blocks,
            from_device=state.from_device,
            from_remote=state.from_remote,
            from_disk=state.from_disk,
            reason=REASON_TO_WIRE[state.reason],
            declined=state.detail,
        )
        self._channel.send(0, order_progress=progress)

    def heartbeat(self, collect: Callable[[], Mapping[str, Any]]) -> None:
        """`collect` gives a Heartbeat's fields. It is not called while we await an answer."""
        self._channel.ping(self._apply, lambda: pb.Heartbeat(**collect()))

    def _attach(self, identity: Identity) -> pb.Attach:
        return pb.Attach(
            protocol=min(framing.PROTOCOL, self._channel.welcome.protocol),
            version=__version__,
            engine=identity.engine,
            rank=identity.rank,
            num_ranks=identity.num_ranks,
            namespaces=[{"fields": dict(each.fields)} for each in identity.namespaces],
            has_device_pool=identity.has_device_pool,
            counts_device=True,
            takes_packed_tokens=True,
            former_namespaces={
                name: types_pb2.Namespace(fields=each.fields)
                for name, each in identity.formers.items()
            },
            model_names=map(printable, identity.model_names),
            tokenizer=printable(identity.tokenizer),
            local_ranks=identity.local_ranks,
            answers_questions=True,
        )

    def _apply(self, settings: pb.Settings | Exception) -> None:
        if not isinstance(settings, Exception):
            self.mode = MODE_FROM_WIRE.get(settings.mode, Mode.OFF)
            self.require_salt, self.has_disk = settings.require_salt, settings.has_disk
            self._max_keys = settings.max_request_keys or None

    def _within_limit(self, span: Span) -> Span:
        """The service would refuse a longer one, and a shorter hit is better than none."""
        if self._max_keys is None or len(span) <= self._max_keys:
            return span
        self._channel.warn_of_limit(
            f"a request has {len(span)} blocks, and max_request_keys is {self._max_keys}"
        )
        return span.cut(0, self._max_keys)

    def _on_close(self) -> None:
        # The old arena now lives only as long as the leases on it.
        self.arena = None
        self._listener.on_close()

    def _on_notice(self, kind: str, body: Any) -> None:
        if kind == "settings":
            self._apply(body)
        elif kind == "rank_replaced":
            self.ranks_replaced += 1
        elif kind == "evicted":
            self._listener.on_evicted(list(body.keys), body.on_disk)
        elif kind == "order":
            span = Span(list(body.keys), None, stated_tenant(body.tenant, body.salted))
            prompt = prompt_from_wire(body.prompt)
            deadline = time.monotonic() + body.timeout_seconds
            how = body.priority, body.pin_seconds, body.advised, body.to_other_machines
            order = Order(body.order_id, span, prompt, deadline, *how)
            self._listener.on_order(self, order)
        elif kind == "end_order":
            self._listener.on_end_order(body.order_id, body.release)
        elif kind == "clear_pool":
            self._listener.on_clear()
        elif kind == "count_device":
            self._count_device(body.keys, body.key_bytes)
        elif kind == "question":
            self._answer(body)

    def _answer(self, question: pb.Question) -> None:
        def send(**answer: Any) -> None:
            self._channel.send(0, answer=pb.Answer(number=question.number, **answer))

        if question.HasField("find"):
            find = question.find
            span = span_from_wire(find.span)
            self._listener.find_elsewhere(
                span, find.timeout_seconds, lambda hits: send(found=hits._asdict())
            )
        elif question.HasField("weights_name"):
            send(refusal=self._listener.name_weights(question.weights_name))
        elif question.HasField("forget"):
            erasures = {each.id: each.tenant for each in question.forget.erasures}
            self._listener.forget(
                Forget(question.forget.everything, erasures),
                lambda done: send(forgotten_blocks=done.blocks, refusal=done.refusal),
            )
        else:
            send(refusal=OLDER_RELEASE)

    def _count_device(self, joined: bytes, size: int) -> None:
        count, now, began = 0, time.monotonic(), time.thread_time()
        try:
            if self._counting_paid_off < now + _COUNTING_CREDIT:
                keys = (joined[at : at + size] for at in range(0, len(joined), size))
                count = self._listener.count_device(keys)
                cost = (time.thread_time() - began) / _COUNTING_SHARE
                self._counting_paid_off = max(self._counting_paid_off, now) + cost
        finally:
            self._channel.send(0, device_counted=pb.DeviceCounted(num_blocks=count))


def _shard(shard: Shard) -> pb.Shard:
    return pb.Shard(rank=shard.rank, namespace_id=shard.namespace_id)
