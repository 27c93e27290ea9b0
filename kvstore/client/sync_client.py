"""The blocking gRPC client, for routers and tools. It needs no torch."""

import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, Self, Unpack

import grpc
from google.protobuf.message import Message

from kvstore.client import blocking, calls
from kvstore.client.base_client import BaseClient
from kvstore.client.calls import Chain
from kvstore.core.results import EngineInfo, LookupResult, PrefetchResult, PutResult, Reason
from kvstore.core.text import check_timeout
from kvstore.v1 import blocks_pb2, cache_pb2
from kvstore.wire.convert import state_from_wire, to_plain

# gRPC keeps the deadline of a unary call that fits its 256 KiB retry buffer. Such a call is made
# directly, since a wait of our own costs it a new thread, and a lookup a fifth more time.
_SMALL_REQUEST_BYTES = 192 << 10


class Client(BaseClient):
    """Thread-safe. `address` and `token` default to `KVSTORE_SERVICE` and `KVSTORE_TOKEN`.

    Calls name their blocks by token ids or `keys=`, and by `engine=`, `model=` or `namespace=`.
    They also take `salt=`, `lora=` and `media=`. A call's own `timeout` bounds the service's work,
    and `grace` is how much longer we wait for its answer before raising UnavailableError.
    `server_name` is the name in the service's certificate, if that is not the address's host.
    """

    _flavour = grpc

    def lookup(
        self,
        token_ids: Iterable[int] | None = None,
        *,
        timeout: float | None = None,
        **chain: Unpack[Chain],
    ) -> LookupResult:
        """The leading blocks on the device, in host memory, on disk, and in all but the device."""
        fields = calls.chain_fields(token_ids, self._packs_tokens, **chain)
        request = cache_pb2.LookupRequest(**fields, **calls.timeout_field(timeout))
        reply = self._call_with_prompt(self._cache.Lookup, request, request.timeout_seconds)
        return calls.lookup_result(reply)

    def prefetch(
        self,
        token_ids: Iterable[int] | None = None,
        *,
        tier: str = "host",
        timeout: float | None = None,
        priority: int = 0,
        **chain: Unpack[Chain],
    ) -> "RemoteJob":
        """Returns once the service has accepted it. Lower priorities go first."""
        fields = calls.chain_fields(token_ids, self._packs_tokens, **chain)
        request = calls.prefetch_request(fields, tier, timeout, priority)
        return RemoteJob(self, self._call_with_prompt(self._cache.Prefetch, request))

    def advise(
        self,
        token_ids: Iterable[int] | None = None,
        *,
        return_in: float | str | None = None,
        retain: float | None = None,
        **chain: Unpack[Chain],
    ) -> None:
        """Say that the prompt returns in so many seconds or "never", or within `retain`."""
        fields = calls.chain_fields(token_ids, self._packs_tokens, **chain)
        request = calls.advise_request(fields, return_in, retain)
        self._call_with_prompt(self._cache.Advise, request)

    def put(
        self,
        blocks: Iterable[Any],
        token_ids: Iterable[int] | None = None,
        *,
        timeout: float = 60.0,
        **chain: Unpack[Chain],
    ) -> PutResult:
        """Store bytes-like `blocks` as the chain's first ones, down to the lowest tier."""
        requests = calls.put_requests(calls.block_fields(token_ids, **chain), blocks)
        reply = self._call(self._blocks.Put, requests, check_timeout(timeout, 60.0))
        return PutResult(num_blocks=reply.num_blocks, dropped=reply.dropped_blocks)

    def get(
        self,
        token_ids: Iterable[int] | None = None,
        *,
        timeout: float = 60.0,
        **chain: Unpack[Chain],
    ) -> list[bytes]:
        """The longest prefix that is ready in time."""
        timeout = check_timeout(timeout, 60.0)
        fields = calls.block_fields(token_ids, **chain) | calls.timeout_field(timeout)
        pieces = self._stream(self._blocks.Get, blocks_pb2.GetRequest(**fields), timeout)
        return calls.join_pieces(pieces)

    def engines(self) -> list[EngineInfo]:
        reply = self._call(self._cache.ListEngines, cache_pb2.ListEnginesRequest())
        return calls.engine_infos(reply)

    def status(self) -> dict[str, Any]:
        """The fields of StatusResponse."""
        return to_plain(self._call(self._cache.Status, cache_pb2.StatusRequest()))

    def close(self) -> None:
        # gRPC waits here for any request that is stuck on its way to a frozen service.
        with suppress(RuntimeError):  # At exit, Python 3.12 starts no thread.
            wait([blocking.on_new_thread(self._channel.close)], self._grace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_with_prompt(self, method: Any, request: Any, work: float = 0) -> Any:
        reply = self._call(method, request, work)
        return self._call(method, request, work) if self._must_repeat(request, reply) else reply

    def _call(self, method: Any, request: Any, work: float = 0) -> Any:
        with self._translated():
            if isinstance(request, Message) and request.ByteSize() <= _SMALL_REQUEST_BYTES:
                return self._start(method, request, work)[0]
            return blocking.only_reply(*self._start(method.future, request, work))

    def _stream(self, method: Any, request: Any, work: float) -> Generator[Any, None, None]:
        with self._translated():
            yield from blocking.each_reply(*self._start(method, request, work))


class RemoteJob:
    """A prefetch in the service. It runs to its end whether or not anyone asks after it."""

    def __init__(self, client: Client, reply: cache_pb2.PrefetchResponse) -> None:
        self._client = client
        self.id: str = reply.state.id
        self._state = state_from_wire(reply.state)
        self._deadline = time.monotonic() + reply.timeout_seconds

    @property
    def reason(self) -> Reason | None:
        """None while it runs."""
        return next(self.progress()).reason

    def done(self) -> bool:
        return self.reason is not None

    def progress(self) -> Iterator[PrefetchResult]:
        """The present state, later ones as they come, and last the result."""
        if self._state.reason:
            yield self._state
            return
        for reply in self._client._stream(*self._watch()):
            self._state = state_from_wire(reply.state)
            yield self._state

    def result(self) -> PrefetchResult:
        *_, last = self.progress()
        return last

    def cancel(self) -> None:
        """End it now. What is ready stays pinned."""
        reply = self._client._call(self._client._cache.Cancel, cache_pb2.CancelRequest(id=self.id))
        self._state = state_from_wire(reply.state)

    def release(self) -> None:
        """End it, and let go of its pins."""
        self._client._call(self._client._cache.Release, cache_pb2.ReleaseRequest(id=self.id))

    def __await__(self) -> Generator[Any, None, PrefetchResult]:
        if not self._state.reason:
            with self._client._translated():
                replies = blocking.all_replies(*self._client._start(*self._watch()))
                *_, last = yield from replies.__await__()
            self._state = state_from_wire(last.state)
        return self._state

    def _watch(self) -> tuple[Any, cache_pb2.WatchRequest, float]:
        work = max(self._deadline - time.monotonic(), 0)
        return self._client._cache.Watch, cache_pb2.WatchRequest(id=self.id), work
