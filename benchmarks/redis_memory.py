"""How much of a full Redis's memory holds blocks that a lookup can reach, and what Redis spends.

A service saves new prompts at an even pace, until Redis has filled and then turned over once.
During that turn, all prompts are looked up again and again. A lookup counts as no use.
"""

import argparse
import os
import re
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import redis
import torch

from kvstore import CacheConfig, KVSpec, TensorStore
from kvstore.client.admin_client import AdminClient
from kvstore.core.text import format_size, parse_size
from kvstore.tools.local_redis import free_port, start_redis

CHART = Path(__file__).parents[1] / "deploy/chart/templates/valkey.yaml"
# 16 tokens of Llama-3.1-8B, of one of its 8 shards, and of DeepSeek-V3.
BLOCK_BYTES = (2 << 20, 256 << 10, 61 * 576 * 2 * 16)
SPEC = KVSpec(model="bench", revision="0", num_layers=1, num_kv_heads=1, head_dim=1, dtype="int8")


def start_server(stack: ExitStack, program: str, options: argparse.Namespace) -> str:
    port, folder = free_port(), stack.enter_context(tempfile.TemporaryDirectory())
    settings = {
        "maxmemory": options.memory,
        "maxmemory-policy": options.policy,
        "maxmemory-samples": options.samples,
    }
    lines = (f"{name} {setting}" for name, setting in settings.items())
    stack.callback(stack.enter_context(start_redis(program, port, folder, *lines)).kill)
    return f"redis://127.0.0.1:{port}"


def measure(program: str, options: argparse.Namespace, block_bytes: int) -> str:
    length = max(options.memory // options.prompts // block_bytes, 1)
    pool = torch.randint(256, (length, block_bytes), dtype=torch.uint8)
    prompts: list[list[bytes]] = []
    held, reached, cpu_seconds = [], [], 0.0
    with ExitStack() as stack:
        url = start_server(stack, program, options)
        client = stack.enter_context(redis.Redis.from_url(url, protocol=2))
        config = CacheConfig(host_memory=4 * pool.nbytes, redis_url=url, redis_timeout=30)
        store = stack.enter_context(TensorStore(SPEC, config, layers=[pool], layout="bench"))
        admin = stack.enter_context(AdminClient(store.address))
        started = time.monotonic()
        for number in range(2 * options.prompts):
            time.sleep(max(started + number * options.pause - time.monotonic(), 0))
            prompts.append(keys := [os.urandom(32) for _ in range(length)])
            before = cpu_seconds_of(client)
            store.save(keys, range(length))
            if (flushed := store.flush(60)).dropped or flushed.pending:
                raise RuntimeError(f"a prompt did not reach Redis: {flushed}")
            admin.clear(None, ["host"])
            if number >= options.prompts:
                cpu_seconds += cpu_seconds_of(client) - before
                reached.append(sum(store.lookup(each, timeout=30).num_blocks for each in prompts))
                (listed,) = admin.namespaces(measure_remote=True)["namespaces"]
                held.append(listed["remote_blocks"])
        resident = client.info("memory")["used_memory_rss"] / options.memory
    share = block_bytes / options.memory
    return (
        f"{program:14} {format_size(block_bytes):>9} {length:6}"
        f" {statistics.mean(held) * share:6.1%} {statistics.mean(reached) * share:9.1%}"
        f" {min(reached) * share:7.1%} {resident:8.0%}"
        f" {cpu_seconds / (options.prompts * pool.nbytes / 1e9):10.2f}"
    )


def cpu_seconds_of(client: redis.Redis) -> float:
    used = client.info("cpu")
    return float(used["used_cpu_sys"] + used["used_cpu_user"])


def main() -> None:
    shipped = dict(re.findall(r"--maxmemory-(\w+) (\S+)", CHART.read_text()))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--servers", nargs="+", default=["valkey-server", "redis-server"])
    add("--block-bytes", nargs="+", type=parse_size, default=BLOCK_BYTES, help="all run at once")
    add("--memory", type=parse_size, default="2GiB", help="maxmemory, for each block size")
    add("--prompts", type=int, default=32, help="how many would fill it")
    add("--pause", type=float, default=1.0, help="seconds from one prompt to the next")
    add("--policy", default=shipped["policy"], help="by default, the chart's")
    add("--samples", default=shipped["samples"], help="by default, the chart's")
    options = parser.parse_args()
    if missing := [program for program in options.servers if not shutil.which(program)]:
        parser.error(f"{missing[0]} is not installed")
    print(f"{format_size(options.memory)}, {options.policy}, {options.samples} samples")
    print("Server             Block  Chain   Held Reachable  Lowest Resident CPU s a GB")
    for program in options.servers:
        with ThreadPoolExecutor(len(options.block_bytes)) as threads:
            for row in threads.map(partial(measure, program, options), options.block_bytes):
                print(row, flush=True)


if __name__ == "__main__":
    main()
