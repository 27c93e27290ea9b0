"""How kvstore holds up: a far Redis, many clients, a large index, a busy engine.

python benchmarks/scaling.py [SCENARIO...], with names from SCENARIOS
"""

import fcntl
import multiprocessing
import os
import queue
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

import large_index
import torch

from kvstore.tools.bench.rig import Rig
from kvstore.tools.bench.rounds import Comparison, measure
from kvstore.tools.local_redis import redis_or_own
from kvstore_workers.prefetch import BATCH_BYTES

SIZE, BLOCK, ROUNDS = 512 << 20, 2 << 20, 9
SPAWN = multiprocessing.get_context("spawn")


def compare(path: str, ours: Callable[[], float], **limit: Callable[[], float]) -> None:
    (row,) = measure([Comparison(path, ours, limit, SIZE)], ROUNDS, lambda *_: None)
    mine, theirs = row["ours"]["median"], row["limit"]["median"]
    print(f"{path}: {mine:.2f} GB/s, {row['ratio']:.2f}x the {theirs:.2f} of {row['limit_is']}")


def delay_requests(listener: socket.socket, port: int, delay: Any) -> None:
    """A link that holds each request for `delay.value` seconds, and copies no reply."""

    def hold(near: socket.socket, held: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        while data := near.recv(1 << 20):
            held.put((time.monotonic() + delay.value, data))

    def forward(held: queue.SimpleQueue[tuple[float, bytes]], far: socket.socket) -> None:
        while True:
            due, data = held.get()
            time.sleep(max(due - time.monotonic(), 0))
            far.sendall(data)

    def splice(far: socket.socket, near: socket.socket) -> None:
        read_end, write_end = os.pipe()
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, 1 << 20)
        with suppress(OSError):
            while left := os.splice(far.fileno(), write_end, 1 << 20):
                while left:
                    left -= os.splice(read_end, near.fileno(), left)

    while True:
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        held: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        for pump in (
            partial(hold, near, held),
            partial(forward, held, far),
            partial(splice, far, near),
        ):
            threading.Thread(target=pump, daemon=True).start()


def round_trip(stack: ExitStack, url: str) -> None:
    listener, delay = stack.enter_context(socket.create_server(("127.0.0.1", 0))), SPAWN.Value("d")
    link = SPAWN.Process(target=delay_requests, args=(listener, urlsplit(url).port, delay))
    link.start()
    stack.callback(link.kill)
    through = f"{url.rpartition(':')[0]}:{listener.getsockname()[1]}"
    rig = stack.enter_context(closing(Rig(SIZE, BLOCK, "cpu", redis_url=through, redis_timeout=30)))
    rig.save()

    def load(seconds: float) -> float:
        delay.value = seconds
        return rig.load(from_remote=True)

    compare("Redis to device, 5 ms added", partial(load, 0.005), the_same_link=partial(load, 0))
    print(f"  A round trip for each block would allow {BLOCK / 0.005 / 1e9:.2f} GB/s.")


def client(pipe: Connection, address: str, number: int) -> None:
    torch.set_num_threads(1)
    with closing(Rig(SIZE // 8, BLOCK, "cpu", salt=str(number), service=address)) as rig:
        pipe.send(rig.save(afresh=False))
        while pipe.recv():
            rig.scramble()
            pipe.send(None)
            pipe.recv()
            with rig.store.prefetch(rig.keys, 60).result() as lease:
                pipe.send(lease.num_blocks)
                pipe.recv()
                rig.verify(lease.block_ids)


def clients(stack: ExitStack, url: str) -> None:
    rig = stack.enter_context(closing(Rig(SIZE, BLOCK, "cpu", redis_url=url)))
    rig.save()
    pipes = []
    for number in range(8):
        ours, theirs = SPAWN.Pipe()
        process = SPAWN.Process(target=client, args=(theirs, rig.store.address, number))
        process.start()
        stack.callback(process.join)
        stack.callback(ours.send, False)
        pipes.append(ours)
        ours.recv()

    def ask_all() -> list[Any]:
        for pipe in pipes:
            pipe.send(True)
        return [pipe.recv() for pipe in pipes]

    def together() -> float:
        rig.admin.clear(None, ["host"])
        ask_all()
        started = time.perf_counter()
        assert sum(ask_all()) == SIZE // BLOCK
        seconds = time.perf_counter() - started
        for pipe in pipes:
            pipe.send(True)
        time.sleep(0.7)  # They verify their bytes.
        return seconds

    compare("Redis to device, 8 clients", together, one_client=partial(rig.load, True))


def urgency(stack: ExitStack, url: str) -> None:
    rig = stack.enter_context(closing(Rig(SIZE, BLOCK, "cpu", redis_url=url)))
    rig.save()
    small = rig.store.keys(range(16), salt="urgent")
    rig.admin.put([bytes(BLOCK)], keys=small, engine=rig.store.name)
    waits, batches = [], []
    for number in range(2 * ROUNDS):
        rig.admin.clear(None, ["host"])
        rig.scramble()
        started, huge = time.perf_counter(), rig.store.prefetch(rig.keys[:-1], 60)
        time.sleep(0.03 + 0.003 * number)
        asked = time.perf_counter()
        with rig.store.prefetch(small, 60, priority=-1).result() as lease:
            waits.append(time.perf_counter() - asked)
            assert lease.num_blocks == 1 and not huge.done()
        huge.result().release()
        in_flight = rig.store.config.redis_connections * BATCH_BYTES
        batches.append((time.perf_counter() - started) * in_flight / SIZE)
    wait, longest, batch = statistics.median(waits), max(waits), statistics.median(batches)
    print(
        f"An urgent block behind 512 MiB is on the device after {wait * 1000:.0f} ms"
        f" (at most {longest * 1000:.0f}). One batch takes {batch * 1000:.0f} ms."
    )


def busy_engine(stack: ExitStack, _: str) -> None:
    rig = stack.enter_context(closing(Rig(SIZE, BLOCK, "cpu")))
    rig.save()

    def spin(done: Callable[[], bool]) -> tuple[float, float]:
        """Turns a second of pure Python, and the seconds until `done`."""
        turns, started = 0, time.perf_counter()
        while not done():
            for _ in range(1000):
                turns += 1
        seconds = time.perf_counter() - started
        return turns / seconds, seconds

    loops, loads = [], []
    for _round in range(ROUNDS):
        alone = rig.load(from_remote=False)
        rig.scramble()
        end = time.perf_counter() + alone
        free_speed, _seconds = spin(lambda: time.perf_counter() > end)  # noqa: B023
        started, job = time.perf_counter(), rig.store.prefetch(rig.keys)
        speed, _seconds = spin(job.done)
        loads.append(alone / (time.perf_counter() - started))
        loops.append(speed / free_speed)
        with job.result() as lease:
            rig.verify(lease.block_ids)
    loop, load = statistics.median(loops), statistics.median(loads)
    print(f"Beside each other, a busy Python loop keeps {loop:.2f}x and a load {load:.2f}x.")


SCENARIOS = (
    round_trip,
    clients,
    urgency,
    large_index.index,
    large_index.write_back,
    large_index.long_chats,
    large_index.pauses,
    large_index.pauses_with_quotas,
    large_index.pauses_in_an_outage,
    busy_engine,
)


def main(names: list[str]) -> None:
    with redis_or_own(None) as url:
        assert url, "redis-server is not on PATH"
        for scenario in SCENARIOS:
            if not names or scenario.__name__ in names:
                with ExitStack() as stack:
                    scenario(stack, url)


if __name__ == "__main__":
    main(sys.argv[1:])
