"""What a router pays for prompts of 128k tokens. `make bench-lookups` runs it.

Chats that host memory holds grow by a turn before each call, and the new turn is not stored.
"""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from typing import Any

import psutil
import torch

import kvstore
from kvstore.tools.bench.paths import own_corner
from kvstore.tools.bench.rounds import Comparison, measure
from kvstore.tools.local_redis import redis_or_own

TOKENS, TURN, CHATS, CALLS, AT_ONCE, ROUNDS = 131_072, 256, 16, 192, 4, 5
BLOCKS = TOKENS // 16


def new_tokens(count: int) -> list[int]:
    return random.choices(range(128_000), k=count)


def open_store(stack: ExitStack, url: str) -> kvstore.TensorStore:
    spec = kvstore.KVSpec(
        model="bench", revision="0", num_layers=1, num_kv_heads=1, head_dim=2, dtype="int8"
    )
    config = kvstore.CacheConfig(host_memory="32MiB", **own_corner(url))
    layers = [torch.zeros(BLOCKS, 16)]
    return stack.enter_context(kvstore.TensorStore(spec, config, layers=layers, layout="bench"))


async def rates(store: kvstore.TensorStore, service: psutil.Process) -> None:
    chats = [new_tokens(TOKENS) for _ in range(CHATS)]
    for chat in chats:
        store.save(store.keys(chat), range(BLOCKS))
        assert not store.flush(60).dropped
    turns = [new_tokens(TURN) for _ in range(CALLS)]

    async def lookup(chat: list[int]) -> None:
        assert (await client.lookup(chat, engine=store.name)).host_blocks == BLOCKS

    async def hint(chat: list[int]) -> None:
        job = await client.prefetch(chat, engine=store.name)
        assert (await job).num_blocks == BLOCKS

    async def hash_here(chat: list[int]) -> None:
        kvstore.block_keys(chat)

    async def run(call: Callable[[list[int]], Awaitable[None]], count: int) -> tuple[float, float]:
        """Calls a second, and the service's CPU seconds for each."""
        for chat in chats:
            del chat[TOKENS:]
        random.shuffle(turns)
        # Hints leave renewals for Redis behind, which must not count against what runs next.
        while service.cpu_percent(0.5) > 10:
            pass
        work = zip(cycle(chats), turns[:count])

        async def router() -> None:
            for chat, turn in work:
                chat += turn
                await call(chat)

        started, used = time.perf_counter(), sum(service.cpu_times()[:2])
        await asyncio.gather(*(router() for _ in range(AT_ONCE)))
        return count / (time.perf_counter() - started), (
            sum(service.cpu_times()[:2]) - used
        ) / count

    ways = {"lookups": (lookup, CALLS), "hints": (hint, CALLS), "hashing": (hash_here, 4)}
    async with kvstore.AsyncClient(store.address) as client:
        rounds = [{name: await run(*way) for name, way in ways.items()} for _ in range(ROUNDS + 1)]
    hashing = statistics.median(each["hashing"][0] for each in rounds[1:])
    for name in ("lookups", "hints"):
        rate, cpu = map(statistics.median, zip(*(each[name] for each in rounds[1:]), strict=True))
        print(
            f"{name} of growing chats: {rate:.0f} a second, {rate / hashing:.1f}x the"
            f" {hashing:.0f} that one core can hash. Each takes the service {cpu * 1e3:.1f} ms."
        )


def miss(store: kvstore.TensorStore) -> None:
    def on_new_prompt(call: Callable[[list[int]], Any]) -> float:
        prompt = new_tokens(TOKENS)
        started = time.perf_counter()
        call(prompt)
        return time.perf_counter() - started

    with kvstore.Client(store.address) as client:
        ours = partial(on_new_prompt, partial(client.lookup, engine=store.name))
        limit = {"hashing": partial(on_new_prompt, kvstore.block_keys)}
        (row,) = measure([Comparison("miss", ours, limit)], 15, lambda *_: None)
    print(
        f"A miss at the first block: {row['ours']['median']:.1f} ms, {row['ratio']:.2f}x the"
        f" {row['limit']['median']:.1f} ms that hashing the prompt takes."
    )


def main() -> None:
    with redis_or_own(None) as url, ExitStack() as stack:
        assert url, "redis-server is not on PATH"
        others = set(psutil.Process().children())
        store = open_store(stack, url)
        (service,) = set(psutil.Process().children()) - others
        miss(store)
        asyncio.run(rates(store, service))


if __name__ == "__main__":
    main()
