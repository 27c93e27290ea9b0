"""A TLS channel that connects anew when its files are renewed.

grpcio fixes a channel's credentials for good. So new calls go to a new channel, and the old one
is closed once the deadlines of its calls have passed.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partialmethod
from operator import methodcaller
from typing import Any

import grpc

from kvstore.client.blocking import on_new_thread
from kvstore.client.credentials import TlsFiles

# Makes a method's callable on a channel.
Bind = Callable[[Any], Any]


@dataclass
class _Generation:
    channel: Any
    busy_until: float = 0.0
    methods: dict[Bind, Any] = field(default_factory=dict)


class _Method:
    def __init__(self, owner: "_Renewing", bind: Bind) -> None:
        self._owner, self._bind = owner, bind

    def __call__(self, request: Any, *, timeout: float, **options: Any) -> Any:
        return self._owner.current(self._bind, timeout)(request, timeout=timeout, **options)

    def future(self, request: Any, *, timeout: float, **options: Any) -> Any:
        return self._owner.current(self._bind, timeout).future(request, timeout=timeout, **options)


class _Renewing:
    """Has what stubs need of a channel. Every call must have a timeout."""

    def __init__(self, files: TlsFiles, connect: Callable[[grpc.ChannelCredentials], Any]) -> None:
        self._files, self._connect = files, connect
        # The newest is last.
        self._generations = [_Generation(connect(files.load()))]
        self._lock, self._closed = threading.Lock(), False

    def _method(self, kind: str, *arguments: Any, **options: Any) -> _Method:
        return _Method(self, methodcaller(kind, *arguments, **options))

    unary_unary = partialmethod(_method, "unary_unary")
    unary_stream = partialmethod(_method, "unary_stream")
    stream_unary = partialmethod(_method, "stream_unary")

    def current(self, bind: Bind, timeout: float) -> Any:
        """The method on the newest channel, which then stays open for `timeout` at least."""
        with self._lock:
            if self._closed:  # grpcio crashes if a method is bound on a closed channel.
                raise ValueError("the client is closed")
            if credentials := self._files.load_if_renewed():
                self._generations.append(_Generation(self._connect(credentials)))
            *older, newest = self._generations
            now = time.monotonic()
            for idle in (each for each in older if each.busy_until < now):
                self._generations.remove(idle)
                self._close_in_background(idle.channel)
            newest.busy_until = max(newest.busy_until, now + timeout)
            if bind not in newest.methods:
                newest.methods[bind] = bind(newest.channel)
            return newest.methods[bind]

    def _stop_renewing(self) -> list[Any]:
        """The channels that are still open."""
        with self._lock:
            self._closed = True
            return [each.channel for each in self._generations]

    def _close_in_background(self, channel: Any) -> None:
        raise NotImplementedError


class RenewingChannel(_Renewing):
    def close(self) -> None:
        for channel in self._stop_renewing():
            channel.close()

    def _close_in_background(self, channel: Any) -> None:
        on_new_thread(channel.close)


class AsyncRenewingChannel(_Renewing):
    def __init__(self, files: TlsFiles, connect: Callable[[grpc.ChannelCredentials], Any]) -> None:
        super().__init__(files, connect)
        self._closing: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(each.close() for each in self._stop_renewing()))

    def _close_in_background(self, channel: Any) -> None:
        self._closing.add(task := asyncio.create_task(channel.close()))
        task.add_done_callback(self._closing.discard)
