"""Lookups of a 32,768-token prompt, beside the bare calls that they rest on."""

import random
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from kvstore.client.admin_client import AdminClient
from kvstore.config import CacheConfig
from kvstore.core.errors import KVStoreError
from kvstore.core.spec import KVSpec
from kvstore.engine.tensor_store import TensorStore
from kvstore.tiers.redis.value import KeySpace, value_names
from kvstore.tools.bench.rounds import Comparison, timed
from kvstore.tools.local_redis import connect

NUM_KEYS = 2048
HITS = {"full": NUM_KEYS, "half": NUM_KEYS // 2, "miss": 0}


class Lookups:
    """A store with tiny blocks. With Redis in `settings`, its prompts are in Redis alone."""

    def __init__(self, stack: ExitStack, **settings: Any) -> None:
        spec = KVSpec(
            model="bench", revision="0", num_layers=1, num_kv_heads=1, head_dim=2, dtype="int8"
        )
        config, layers = CacheConfig(host_memory="4MiB", **settings), [torch.zeros(NUM_KEYS, 16)]
        self.store = stack.enter_context(TensorStore(spec, config, layers=layers, layout="bench"))
        self.client = stack.enter_context(AdminClient(self.store.address))
        stack.callback(self.client.clear, None, ["remote"])
        self.tokens = {hit: _new_tokens(16 * NUM_KEYS) for hit in HITS}
        self.keys = {hit: self.store.keys(tokens) for hit, tokens in self.tokens.items()}
        for hit, count in HITS.items():
            self.store.save(self.keys[hit][:count], range(count))
        self.store.flush()
        if config.redis_url:
            self.client.clear(None, ["host"])

    def by_keys(self, hit: str) -> None:
        _check(hit, self.store.lookup(self.keys[hit]).num_blocks)

    def over_grpc(self, hit: str) -> None:
        _check(hit, self.client.lookup(keys=self.keys[hit], engine=self.store.name).num_blocks)

    def by_tokens(self, hit: str) -> None:
        """With the hashing, which an engine does anyway for its own cache."""
        _check(hit, self.store.lookup(self.store.keys(self.tokens[hit])).num_blocks)

    def as_router(self, hit: str) -> float:
        """Seconds for a call with tokens, of which those after the hit are new each time."""
        stored = 16 * HITS[hit]
        tokens = self.tokens[hit][:stored] + _new_tokens(16 * NUM_KEYS - stored)
        started = time.perf_counter()
        _check(hit, self.client.lookup(tokens, engine=self.store.name).num_blocks)
        return time.perf_counter() - started

    def with_pinning(self, hit: str) -> None:
        with self.store.prefetch(self.keys[hit]).result() as pinned:
            _check(hit, pinned.num_blocks)


def in_service(stack: ExitStack) -> list[Comparison]:
    lookups = Lookups(stack)
    nothing = {
        "a gRPC call that does nothing": timed(lookups.client.idle_call(lookups.keys["full"]))
    }
    return [
        Comparison("lookup in the service", timed(partial(lookups.over_grpc, "full")), nothing),
        Comparison("the same with pinning", timed(partial(lookups.with_pinning, "full")), nothing),
    ]


def in_redis(stack: ExitStack, settings: dict[str, str]) -> list[Comparison]:
    lookups = Lookups(stack, **settings)
    topology = stack.enter_context(closing(connect(settings["redis_url"])))
    server, prefix = topology.servers[0], KeySpace(settings["redis_key_prefix"]).prefix
    if topology.is_cluster:  # It takes an EXISTS only of keys in one slot, so these all miss.
        prefix = topology.tagged_for(server, prefix)

    def names(keys: Sequence[bytes]) -> list[bytes]:
        return [prefix + name for name in value_names(lookups.store.namespace, keys, 1)]

    return [
        Comparison(
            f"lookup in Redis, {hit}",
            timed(partial(lookups.over_grpc, hit)),
            {"one EXISTS": timed(partial(server.client.exists, *names(keys)))},
        )
        for hit, keys in lookups.keys.items()
    ]


def _new_tokens(count: int) -> list[int]:
    return random.choices(range(128_000), k=count)


def _check(hit: str, found: int) -> None:
    if found != HITS[hit]:
        raise KVStoreError(f"a lookup found {found} blocks, not {HITS[hit]}")
