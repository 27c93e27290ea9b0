"""BlockService: blocks' bytes, for clients that cannot map the arena."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Any, TypeVar

import grpc

from kvstore.core.errors import ConflictError, UnavailableError
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.turns import Callers, Place
from kvstore.node.engines import Target
from kvstore.node.fetch import Fetch, Query
from kvstore.node.node import Node
from kvstore.node.reservation import MAX_KEYS
from kvstore.server.routes import read_chain, read_timeout
from kvstore.v1 import blocks_pb2 as pb
from kvstore_workers.backlog import Receipt

T = TypeVar("T")

_PIECE_BYTES = 1 << 20
_LINGER_SECONDS = 0.02
# A client that stops reading or sending loses its call.
_IDLE_SECONDS = 30.0
# One that takes longer than this over a block loses the pins on the blocks after it.
_STALL_SECONDS = 1.0
# However slow its reader, a Get pins at most this share of the arena at a time.
_GET_SHARE = 1 / 16


class BlockRoutes:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def Put(self, _: Any, context: Any) -> pb.PutResponse:
        request = await _in_time(context.read())
        if request is grpc.aio.EOF:
            raise ValueError("a Put needs at least one message")
        namespace, span = await self._read_one_chain(request)
        span = namespace.reach.chain(span)
        size, received, dropped = namespace.block_bytes, 0, 0
        if request.block_bytes not in (0, size):
            raise ValueError(
                f"this namespace's blocks have {size} bytes, not {request.block_bytes}"
            )
        writes: list[Receipt] = []
        began = self._node.erased.moment
        # Gathered outside the arena, so that a slow sender holds none of it.
        data = bytearray()
        async with aclosing(_gathered(context, request)) as pieces:
            async for piece in pieces:
                data += piece
                if received * size + len(data) > len(span) * size:
                    raise ValueError(f"the data is more than the prompt's {len(span)} blocks")
                while len(data) >= size:
                    whole = span.cut(received, received + min(len(data) // size, MAX_KEYS))
                    stored = (
                        0 if dropped else await self._store(namespace, whole, data, writes, began)
                    )
                    dropped += 0 if stored else len(whole)
                    received += stored or len(whole)
                    del data[: (stored or len(whole)) * size]
        if data:
            raise ValueError(
                f"the data ends {len(data)} bytes into a block of {size}. The {received} whole"
                " blocks before that were taken"
            )
        if writes:
            # The lower tier may be far behind, and the caller needs its answer before its deadline.
            patience = 0.75 * (context.time_remaining() or _IDLE_SECONDS)
            await asyncio.wait([receipt.done for receipt in writes], timeout=patience)
        dropped += sum(receipt.dropped + receipt.pending for receipt in writes)
        return pb.PutResponse(num_blocks=received, dropped_blocks=dropped)

    async def Get(self, request: pb.GetRequest, context: Any) -> None:
        node = self._node
        # A prefix is a success, so the stream ends in time for the caller to get it whole.
        now, left = time.monotonic(), context.time_remaining() or math.inf
        ends_at = now + left - min(left / 4, 1)
        deadline = min(now + read_timeout(request, node.config.prefetch_timeout), ends_at)
        namespace, span = await self._read_one_chain(request)
        place, chain = Place(party=Callers.GETS), namespace.reach.chain(span)
        if not (node.seats.has_seat_for(place) or node.host_has([namespace], span)):
            node.check_seat(place)
        node.record_request([namespace], span)
        changed = asyncio.Event()
        step, index = max(int(node.host.size * _GET_SHARE) // namespace.slot_bytes, 1), 0
        while index < len(chain):
            stretch, first = chain.cut(index, index + step), index
            query = Query(Target([namespace], []), stretch, place, deadline - time.monotonic())
            fetch = Fetch(node.fetcher, query, every_block=True)
            fetch.start(changed.set, streaming=True)
            try:
                while fetch.chains and index - first < len(stretch):
                    while index - first == fetch.num_blocks and not fetch.reason:
                        changed.clear()
                        await changed.wait()
                    if time.monotonic() > ends_at or index - first == fetch.num_blocks:
                        return
                    await self._send_block(context, fetch, index - first, index)
                    index += 1
            finally:
                fetch.release()
                node.holds.hints.mark_used(stretch.keys)

    async def _send_block(self, context: Any, fetch: Fetch, position: int, index: int) -> None:
        """If the reader stalls, the whole fetch is released meanwhile."""
        node, (chain,) = self._node, fetch.chains
        block = chain.blocks[position]
        data = node.host.view(block, chain.namespace)
        node.host.index.pin([block])
        timer = asyncio.get_running_loop().call_later(_STALL_SECONDS, fetch.release)
        try:
            for start in range(0, len(data), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                piece = pb.GetResponse(
                    index=index, data=bytes(data[start:end]), end_of_block=end >= len(data)
                )
                await _in_time(context.write(piece))
        finally:
            timer.cancel()
            node.host.release([block])
        node.stats.host["read_bytes"] += len(data)
        fetch.release_before(position + 1)

    async def _read_one_chain(self, request: Any) -> tuple[Namespace, Span]:
        target, span = await read_chain(self._node, request)
        if len(target.namespaces) > 1:
            ids = ", ".join(namespace.id for namespace in target.namespaces)
            raise ConflictError(f"this engine's ranks or layer groups differ: name one of {ids}")
        return target.namespaces[0], span

    async def _store(
        self, namespace: Namespace, span: Span, data: bytearray, writes: list[Receipt], began: int
    ) -> int:
        """Store one batch from the start of `data`, and return how many blocks that was."""
        reservation = await self._node.reserve(namespace, span)
        if reservation is None:
            return 0
        if self._node.erased.is_void(span.tenant, began):
            reservation.abort()
            return 0
        size = namespace.block_bytes
        with memoryview(data) as source:
            for position, slot in zip(reservation.positions, reservation.slots, strict=True):
                target = self._node.host.view(slot, namespace)
                target[:] = source[position * size : (position + 1) * size]
        writes.append(reservation.commit())
        return reservation.num_keys


async def _gathered(context: Any, request: Any) -> AsyncGenerator[bytearray, None]:
    """A Put's data. Each batch costs a round trip below, so a burst of messages is joined."""
    joined = bytearray()
    while request is not grpc.aio.EOF:
        joined += request.data
        reading = asyncio.ensure_future(_in_time(context.read()))
        try:
            if len(joined) < _PIECE_BYTES:
                await asyncio.wait([reading], timeout=_LINGER_SECONDS)
            if not reading.done() or reading.exception() or reading.result() is grpc.aio.EOF:
                yield joined
                joined = bytearray()
            request = await reading
        finally:
            reading.cancel()


async def _in_time(step: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(_IDLE_SECONDS):
            return await step
    except TimeoutError:
        raise UnavailableError(f"the stream was idle for {_IDLE_SECONDS:g} s") from None
