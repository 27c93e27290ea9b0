"""The asyncio gRPC client. See Client for what each call means."""

import asyncio
import time
from collections.abc import AsyncIterator, Generator, Iterable
from typing import Any, Self, Unpack

import grpc

from kvstore.client import calls
from kvstore.client.base_client import BaseClient
from kvstore.client.calls import Chain
from kvstore.core.results import EngineInfo, LookupResult, PrefetchResult, PutResult, Reason
from kvstore.core.text import check_timeout
from kvstore.v1 import blocks_pb2, cache_pb2
from kvstore.wire.convert import state_from_wire, to_plain


class AsyncClient(BaseClient):
    """As Client, with coroutines. Create it inside the event loop that uses it."""

    _flavour = grpc.aio

    async def lookup(
        self,
        token_ids: Iterable[int] | None = None,
        *,
        timeout: float | None = None,
        **chain: Unpack[Chain],
    ) -> LookupResult:
        fields = calls.chain_fields(token_ids, self._packs_tokens, **chain)
        request = cache_pb2.LookupRequest(**fields, **calls.timeout_field(timeout))
        reply = await self._call_with_prompt(self._cache.Lookup, request, request.timeout_seconds)
        return calls.lookup_result(reply)

    async def prefetch(
        self,
        token_ids: Iterable[int] | None = None,
        *,
        tier: str = "host",
        timeout: float | None = None,
        priority: int = 0,
        **chain: Unpack[Chain],
    ) -> "AsyncRemoteJob":
        """Awaiting this starts the prefetch. Awaiting the job gives its result."""
        fields = calls.chain_fields(token_ids, self._packs_tokens, **chain)
        request = calls.prefetch_request(fields, tier, timeout, priority)
        return AsyncRemoteJob(self, await self._call_with_prompt(self._cache.Prefetch, request))

    async def advise(
        self,
        token_ids: Iterable[int] | None = None,
        *,
        return_in: float | str | None = None,
        retain: float | None = None,
        **chain: Unpack[Chain],
    ) -> None:
        fields = calls.chain_fields(token_ids, self._packs_tokens, **chain)
        request = calls.advise_request(fields, return_in, retain)
        await self._call_with_prompt(self._cache.Advise, request)

    async def put(
        self,
        blocks: Iterable[Any],
        token_ids: Iterable[int] | None = None,
        *,
        timeout: float = 60.0,
        **chain: Unpack[Chain],
    ) -> PutResult:
        requests = calls.put_requests(calls.block_fields(token_ids, **chain), blocks)
        reply = await self._call(self._blocks.Put, requests, check_timeout(timeout, 60.0))
        return PutResult(num_blocks=reply.num_blocks, dropped=reply.dropped_blocks)

    async def get(
        self,
        token_ids: Iterable[int] | None = None,
        *,
        timeout: float = 60.0,
        **chain: Unpack[Chain],
    ) -> list[bytes]:
        timeout = check_timeout(timeout, 60.0)
        fields = calls.block_fields(token_ids, **chain) | calls.timeout_field(timeout)
        pieces = self._stream(self._blocks.Get, blocks_pb2.GetRequest(**fields), timeout)
        return calls.join_pieces([piece async for piece in pieces])

    async def engines(self) -> list[EngineInfo]:
        request = cache_pb2.ListEnginesRequest()
        return calls.engine_infos(await self._call(self._cache.ListEngines, request))

    async def status(self) -> dict[str, Any]:
        return to_plain(await self._call(self._cache.Status, cache_pb2.StatusRequest()))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call_with_prompt(self, method: Any, request: Any, work: float = 0) -> Any:
        reply = await self._call(method, request, work)
        if self._must_repeat(request, reply):
            return await self._call(method, request, work)
        return reply

    async def _call(self, method: Any, request: Any, work: float = 0) -> Any:
        call, limit = self._start(method, request, work)
        try:
            with self._translated():
                # gRPC can overrun its own deadline: see blocking.py.
                async with asyncio.timeout(limit):
                    return await call
        finally:
            call.cancel()

    async def _stream(self, method: Any, request: Any, work: float) -> AsyncIterator[Any]:
        stream, limit = self._start(method, request, work)
        deadline = time.monotonic() + limit
        try:
            with self._translated():
                while True:
                    # A caller that was slow to ask still gets the replies that came in time.
                    async with asyncio.timeout(max(deadline - time.monotonic(), 0.1)):
                        reply = await stream.read()
                    if reply is grpc.aio.EOF:
                        return
                    yield reply
        finally:
            stream.cancel()


class AsyncRemoteJob:
    """As RemoteJob. `done()` and `reason` do not wait: they tell what was last heard."""

    def __init__(self, client: AsyncClient, reply: cache_pb2.PrefetchResponse) -> None:
        self._client = client
        self.id: str = reply.state.id
        self._state = state_from_wire(reply.state)
        self._deadline = time.monotonic() + reply.timeout_seconds
        self._watch: asyncio.Future[PrefetchResult] | None = None

    @property
    def reason(self) -> Reason | None:
        if not self._state.reason:
            self._watch = self._watch or asyncio.ensure_future(self.result())
            if self._watch.done():
                self._watch.result()  # Raises what ended it.
        return self._state.reason

    def done(self) -> bool:
        return self.reason is not None

    async def progress(self) -> AsyncIterator[PrefetchResult]:
        if self._state.reason:
            yield self._state
            return
        work = max(self._deadline - time.monotonic(), 0)
        request = cache_pb2.WatchRequest(id=self.id)
        async for reply in self._client._stream(self._client._cache.Watch, request, work):
            self._state = state_from_wire(reply.state)
            yield self._state

    async def result(self) -> PrefetchResult:
        return [state async for state in self.progress()][-1]

    async def cancel(self) -> None:
        request = cache_pb2.CancelRequest(id=self.id)
        reply = await self._client._call(self._client._cache.Cancel, request)
        self._state = state_from_wire(reply.state)

    async def release(self) -> None:
        await self._client._call(self._client._cache.Release, cache_pb2.ReleaseRequest(id=self.id))

    def __await__(self) -> Generator[Any, None, PrefetchResult]:
        return self.result().__await__()
