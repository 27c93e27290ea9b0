"""Which paths are measured, and against what."""

import os
import platform
import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from kvstore.tools.bench import lookups
from kvstore.tools.bench.bare_socket import BareSockets
from kvstore.tools.bench.matmul import MatmulBesideSaves
from kvstore.tools.bench.rig import ONE_HEAD_BYTES, Memcpy, Rig
from kvstore.tools.bench.rounds import Comparison, Run, measure
from kvstore.tools.local_redis import connect, redis_or_own

_VALUE_BYTES = 2 << 20
# How many values the bare socket is tried with in flight, for small values and for large ones.
_SMALL_IN_FLIGHT = (8, 32, 64)
_IN_FLIGHT = (2, 4, 8)


def run_bench(
    size: int,
    block_bytes: int,
    rounds: int,
    redis_url: str | None,
    device: str,
    say: Callable[[str], None],
    progress_bar: Any,
) -> dict[str, Any]:
    if not block_bytes or block_bytes % ONE_HEAD_BYTES or size < block_bytes:
        raise ValueError("--block-bytes must be a multiple of 256KiB, and --size at least a block")
    size -= size % block_bytes
    with ExitStack() as stack:
        rig = stack.enter_context(closing(Rig(size, block_bytes, device)))
        used = rig.store.layers[0].device
        memcpy = Memcpy(size, used)
        down, up = ({"one memcpy": partial(memcpy.run, to_device)} for to_device in (False, True))
        comparisons = [
            Comparison("device to host", rig.save, down, size),
            Comparison("host to device", partial(rig.load, False), up, size),
            *lookups.in_service(stack),
        ]
        groups = [comparisons]
        if url := stack.enter_context(redis_or_own(redis_url)):
            memory = memcpy.host.numpy().data
            *reads, write = through_redis(stack, url, memory, block_bytes, device)
            # Writes go last: Redis spends seconds of CPU on handing back the memory they free.
            groups += [[*reads, *lookups.in_redis(stack, own_corner(url))], [write]]
        else:
            say("No redis-server was found and no --redis-url given, so Redis is not measured.")
        results = []
        for group in groups:
            with progress_bar(f"{group[0].path:16}", "rounds") as update:
                results += measure(group, rounds, update)
        with progress_bar(f"{'matmul':16}", "rounds") as update:
            matmul = MatmulBesideSaves(rig, size).measure(rounds, update)
    return {
        "size_bytes": size,
        "block_bytes": block_bytes,
        "rounds": rounds,
        "device": str(used),
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "results": results,
        "copy_ratios": {
            "device_to_host": results[0]["ratio"],
            "host_to_device": results[1]["ratio"],
        },
        "matmul_beside_saves": matmul,
        "gpu": torch.cuda.get_device_name(used) if used.type == "cuda" else None,
    }


def own_corner(url: str) -> dict[str, str]:
    """A random key prefix, to avoid others' keys, and a TTL, in case the benchmark is killed."""
    prefix = f"kvstore-bench-{secrets.token_hex(4)}"
    return {"redis_url": url, "redis_key_prefix": prefix, "redis_ttl": "1h"}


def through_redis(
    stack: ExitStack, url: str, memory: memoryview, block_bytes: int, device: str
) -> list[Comparison]:
    """The paths that read, and last the one that writes."""
    settings, size = own_corner(url), len(memory)
    topology = stack.enter_context(closing(connect(url)))
    rig = stack.enter_context(closing(Rig(size, block_bytes, device, **settings)))
    value_sizes = {min(block_bytes, _VALUE_BYTES)}
    if block_bytes > _VALUE_BYTES:
        value_sizes |= {min(block_bytes, each) for each in (2 * _VALUE_BYTES, 16 * _VALUE_BYTES)}
    writes: dict[str, Run] = {}
    reads: dict[str, Run] = {}
    for value_bytes in sorted(value_sizes):
        bare = BareSockets(topology, settings["redis_key_prefix"], memory, value_bytes)
        stack.callback(bare.close)
        bare.write(in_flight=4)
        for in_flight in _IN_FLIGHT if value_bytes >= 1 << 20 else _SMALL_IN_FLIGHT:
            name = f"a bare socket, {in_flight} values of {value_bytes >> 10} KiB in flight"
            writes[name] = partial(bare.write, in_flight)
            reads[name] = partial(bare.read, in_flight)
    rig.save()
    return [
        Comparison("Redis to device", partial(rig.load, True), reads, size),
        Comparison("Redis to host", rig.load_to_host, reads, size),
        Comparison("verify in Redis", rig.verify_remote, reads, size),
        Comparison("device to Redis", rig.save, writes, size),
    ]
