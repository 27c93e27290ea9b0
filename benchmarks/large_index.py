"""The scenarios of scaling.py that strain the service's index and its event loop."""

import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import psutil
import torch
from index_rig import Engine, Pinger, Service, cpu_seconds, dead_redis, new_chain

import kvstore
from kvstore.core.keys import Span

MILLION, CHAIN = 1_000_000, 2048
# 128k tokens, and what a turn adds.
LONG_CHAIN, TURN = 8192, 16


def index(_: ExitStack, __: str) -> None:
    for blocks in (100_000, MILLION):
        _time_saves(f"{blocks} blocks", blocks)


def write_back(stack: ExitStack, url: str) -> None:
    _time_saves("100000 blocks and a Redis", 100_000, redis_url=url)
    _time_saves("100000 blocks and a Redis that is down", 100_000, redis_url=dead_redis(stack))
    _time_saves("100000 blocks and quotas", 100_000, tenant_share=0.5)


def _time_saves(case: str, blocks: int, **settings: Any) -> None:
    spec = kvstore.KVSpec(
        model="m", revision="0", num_layers=1, num_kv_heads=1, head_dim=2, dtype="int8"
    )
    others = set(psutil.Process().children())
    config = kvstore.CacheConfig(
        host_memory=64 * blocks, block_size=1, drain_timeout=0.1, **settings
    )
    with kvstore.TensorStore(spec, config, layers=[torch.zeros(CHAIN, 16)], layout="m") as store:
        (service,) = set(psutil.Process().children()) - others
        empty = service.memory_info().rss
        saves, cpu, pins = [], [], []
        # Twice over, so that the second half evicts as much as it stores.
        for number in range(2 * blocks // CHAIN):
            keys = store.keys(range(number, number + CHAIN), salt=str(number % 4))
            started, cpu_before = time.perf_counter(), cpu_seconds(service.pid)
            store.save(keys, range(CHAIN))
            assert not store.flush(60).pending
            saved = time.perf_counter()
            cpu.append(cpu_seconds(service.pid) - cpu_before)
            with store.prefetch(keys, 60).result() as hit:
                assert hit.num_blocks == CHAIN
            saves.append(saved - started)
            pins.append(time.perf_counter() - saved)
        size = (service.memory_info().rss - empty) / blocks
    save, pin = (statistics.median(each[len(each) // 2 :]) * 1e6 / CHAIN for each in (saves, pins))
    print(
        f"{case}: a save with eviction {save:.1f} us a block, and"
        f" {statistics.mean(cpu[len(cpu) // 2 :]) * 1e6 / CHAIN:.1f} us of the service's CPU time."
        f" A pinning lookup {pin:.2f} us a block. {size:.0f} bytes a block."
    )


def pauses(stack: ExitStack, _: str) -> None:
    _time_pauses(stack, "A million blocks")


def pauses_with_quotas(stack: ExitStack, _: str) -> None:
    _time_pauses(stack, "A million blocks, with quotas", tenant_share=0.5)


def pauses_in_an_outage(stack: ExitStack, _: str) -> None:
    service = Service(stack, MILLION, redis_url=dead_redis(stack))
    pinger, engine = Pinger(stack, service), stack.enter_context(closing(Engine(service)))
    print("A million blocks that wait for a Redis that is down, and are tracked for KV events:")
    with pinger.during("Filling and turning over"):
        for _number in range(3 * MILLION // 2 // CHAIN):
            engine.save(chain := new_chain(CHAIN))
            engine.track(chain)


def _time_pauses(stack: ExitStack, case: str, **settings: Any) -> None:
    service = Service(stack, MILLION, **settings)
    pinger, engine = Pinger(stack, service), stack.enter_context(closing(Engine(service)))

    def serve(engine: Engine, blocks: int, length: int) -> None:
        for number in range(blocks // length):
            engine.lease(chain := new_chain(length, str(number % 2))).release()
            engine.save(chain)
            if number * length % 20_000 < length:
                service.monitor()

    print(f"{case}:")
    with pinger.during("Idle"):
        time.sleep(1)
    with pinger.during("Filling"):
        serve(engine, MILLION, CHAIN)
    # Short prompts, so that there are enough of them to fill the policy's history.
    with pinger.during("Turning over"):
        serve(engine, MILLION, 64)
        serve(engine, MILLION, CHAIN)
    with pinger.during("Turning over with 128k tokens"):
        serve(engine, MILLION, LONG_CHAIN)
    engine.save(chain := new_chain(LONG_CHAIN))
    with pinger.during("Advice on 128k tokens"):
        for _ in range(10):
            service.admin.advise(keys=chain.keys, engine=engine.name, return_in=60)
            engine.lease(chain).release()
    with pinger.during("Erasing half"):
        service.admin.erase("0")
    with closing(Engine(service, "private", private="1")) as leaver:
        serve(leaver, MILLION // 2, LONG_CHAIN)
        with pinger.during("An engine leaves half"):
            before = service.admin.status()["host"]["used_bytes"]
            leaver.close()
            while service.admin.status()["host"]["used_bytes"] > 0.6 * before:
                time.sleep(0.1)
    with pinger.during("Clearing the rest"):
        service.admin.clear(None, ["host"])


def long_chats(stack: ExitStack, url: str) -> None:
    _time_long_chats(stack, "Chats of 128k tokens")
    _time_long_chats(stack, "The same with a Redis", redis_url=url)


def _time_long_chats(stack: ExitStack, case: str, **settings: Any) -> None:
    """Each has grown by a turn, which no tier has yet, and is saved after it is asked for."""
    service = Service(stack, MILLION, **settings)
    engine = stack.enter_context(closing(Engine(service)))
    chats, draw = [new_chain(LONG_CHAIN) for _ in range(32)], random.Random(0)
    for chat in chats:
        engine.save(chat)

    def cpu_ms(call: Callable[[Span], int | None]) -> float:
        seconds, calls = 0.0, 300
        for _ in range(calls):
            chat = draw.choice(chats)
            held = len(chat)
            chat.keys.extend(new_chain(TURN).keys)
            before = cpu_seconds(service.process.pid)
            assert call(chat) in (held, None)
            seconds += cpu_seconds(service.process.pid) - before
            engine.save(chat.cut(held))
        for chat in chats:
            del chat.keys[LONG_CHAIN:]
        return seconds * 1000 / calls

    def decode(name: str, chat: Span) -> None:
        """The first key is new, so the service does little but read the message."""
        service.admin.lookup(keys=[*new_chain(1).keys, *chat.keys], engine=name, timeout=0)

    def hint(chat: Span) -> int:
        return service.admin.prefetch(keys=chat.keys, engine=engine.name).result().num_blocks

    def lease(chat: Span) -> int:
        (held := engine.lease(chat)).release()
        engine.lease(Span([])).release()  # Its answer says that the release is done.
        return held.num_blocks

    print(
        f"{case}, in ms of the service's CPU time: a hint {cpu_ms(hint):.2f},"
        f" an engine's lease {cpu_ms(lease):.2f},"
        f" and a lookup that misses at once {cpu_ms(partial(decode, engine.name)):.2f}."
    )
