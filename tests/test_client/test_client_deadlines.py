"""Every call of both clients ends in time, even where gRPC's own deadline does not end it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvstore
from support.blocks import BLOCK_BYTES, tokens
from support.servers import within

# More than gRPC's retry buffer and a socket's buffer hold.
LONG = list(range(1_000_000))
LARGE_CALLS = {
    "lookup": lambda client: client.lookup(LONG, engine="a", timeout=0.1),
    "prefetch": lambda client: client.prefetch(LONG, engine="a"),
    "get": lambda client: client.get(LONG, engine="a", timeout=0.1),
    "put": lambda client: client.put([bytes(BLOCK_BYTES)] * 999, LONG, engine="a", timeout=0.1),
}


@pytest.fixture
def service(start_service, redis, open_store):
    service = start_service(redis_url=redis.url, redis_timeout=60)
    open_store(service, name="a")
    return service


@pytest.fixture
def freeze(service, cleanup):
    """It thaws by itself, so that a call which waits for that fails its test and does not hang."""
    thaw = threading.Timer(30, service.thaw)
    cleanup.callback(thaw.cancel)
    cleanup.callback(service.thaw)
    return lambda: (service.freeze(), thaw.start())


@pytest.mark.parametrize("call", LARGE_CALLS)
def test_a_large_call_to_a_frozen_service_ends_and_holds_up_nothing(service, freeze, call):
    client = kvstore.Client(service.address, grace=30)
    client.status()
    client._grace = 0.2
    freeze()
    with within(25), client:
        with pytest.raises(kvstore.UnavailableError, match="in time"):
            LARGE_CALLS[call](client)
        with pytest.raises(kvstore.UnavailableError, match="in time"):
            client.lookup(keys=[bytes(32)] * 3000, engine="a")


@pytest.mark.parametrize("call", LARGE_CALLS)
def test_so_does_the_asyncio_clients(service, freeze, call):
    async def route():
        async with kvstore.AsyncClient(service.address, grace=30) as client:
            await client.status()
            client._grace = 0.2
            freeze()
            await LARGE_CALLS[call](client)

    with within(25), pytest.raises(kvstore.UnavailableError, match="in time"):
        asyncio.run(route())


class LostStream:
    """What gRPC now and then makes of a stream whose server goes away: it never ends."""

    def __init__(self, cleanup):
        self._test_ended = threading.Event()
        cleanup.callback(self._test_ended.set)

    def __call__(self, *_, **__):
        return self

    def __iter__(self):
        self._test_ended.wait(30)
        yield from ()

    async def read(self):
        await asyncio.sleep(30)

    def cancel(self):
        pass


def test_a_job_whose_stream_never_ends_gives_up(service, redis, cleanup):
    async def route():
        async with kvstore.AsyncClient(service.address) as client:
            client._cache.Watch = LostStream(cleanup)
            jobs = [
                service.admin.prefetch(tokens(2), engine="a", timeout=0.5),
                await client.prefetch(tokens(2), engine="a", timeout=0.5),
            ]
            waits = [asyncio.to_thread(jobs[0].result), *jobs]
            return await asyncio.gather(*waits, return_exceptions=True)

    service.admin._cache.Watch = LostStream(cleanup)
    redis.freeze()
    with within(25):
        assert list(map(type, asyncio.run(route()))) == [kvstore.UnavailableError] * 3


def test_awaiting_a_job_takes_no_thread_of_the_loops_pool(service, redis):
    async def route():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        job = service.admin.prefetch(tokens(2), engine="a", timeout=30)
        waiting = asyncio.ensure_future(job)
        await asyncio.sleep(0)
        await asyncio.to_thread(job.cancel)
        return await waiting

    redis.freeze()
    assert asyncio.run(route()).reason == "cancelled"


def test_a_float32_timeout_does_not_round_the_deadline(service, cleanup):
    client = cleanup.enter_context(kvstore.Client(service.address, grace=np.float32(5)))
    options = {"engine": "a", "timeout": np.float32(5)}
    assert client.put([bytes(BLOCK_BYTES)], tokens(1), **options).num_blocks == 1
    assert client.lookup(tokens(1), **options).num_blocks == 1
    assert len(client.get(tokens(1), **options)) == 1
    for timeout in (float("nan"), -1, 10**400):
        with pytest.raises(ValueError, match="timeout"):
            client.put([], tokens(1), engine="a", timeout=timeout)
