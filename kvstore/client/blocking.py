"""Waits for gRPC's blocking calls, with a deadline of our own.

gRPC's own deadline is not enough. A stream can outlive it if the server goes away as it starts,
and so can a large request that is stuck in the socket of a frozen server. Each wait here raises
TimeoutError after `limit` seconds, and cancels its call however it ends.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import grpc

T = TypeVar("T")


def only_reply(call: Any, limit: float) -> Any:
    try:
        return call.result(limit)
    except grpc.FutureTimeoutError:
        raise TimeoutError from None
    finally:
        call.cancel()


def each_reply(stream: Any, limit: float) -> Generator[Any, None, None]:
    deadline = time.monotonic() + limit
    replies: SimpleQueue[Any] = SimpleQueue()

    def read() -> None:
        for reply in stream:
            replies.put(reply)

    try:
        reading = on_new_thread(read)
        reading.add_done_callback(replies.put)
        while (reply := replies.get(timeout=max(deadline - time.monotonic(), 0))) is not reading:
            yield reply
        reading.result()
    except Empty:
        raise TimeoutError from None
    finally:
        stream.cancel()


async def all_replies(stream: Any, limit: float) -> list[Any]:
    try:
        async with asyncio.timeout(limit):
            return await asyncio.wrap_future(on_new_thread(partial(list, stream)))
    finally:
        stream.cancel()


def on_new_thread(work: Callable[[], T]) -> "Future[T]":
    """Work that hangs there takes no pool's thread, and does not keep the process from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="kvstore-grpc", daemon=True).start()
    return future
