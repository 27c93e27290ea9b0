"""Cleared and erased blocks miss at once, though it takes many steps to free them."""

import asyncio
import os
from contextlib import closing

import pytest

import kvstore
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.node import admin
from kvstore.node.node import Node
from kvstore.node.reservation import Reservation
from kvstore.tiers.lower import open_lower_tier

FIELDS = {"block_size": "16", "hash_algo": "sha256", "hash_seed": "", "block_bytes": "64"}
CLEARED, KEPT = (Namespace(FIELDS | {"model": name}) for name in ("cleared", "kept"))


def save(node, namespace, keys):
    span = Span(keys)
    while span.keys:
        (reservation := Reservation(node.host, None, namespace, span, False)).commit()
        span = span.cut(reservation.num_keys)


@pytest.mark.parametrize("settings", [{}, {"tenant_share": 0.5}])
def test_a_clear_misses_at_once_spares_later_saves_and_outlives_its_caller(monkeypatch, settings):
    monkeypatch.setattr("kvstore.node.sweep._SLICE_SECONDS", -1)
    keys = [os.urandom(32) for _ in range(10_000)]

    async def run():
        config = kvstore.CacheConfig(host_memory="2MiB", **settings)
        with closing(Node(config, open_lower_tier)) as node:
            host = node.host
            for namespace in (KEPT, CLEARED):
                save(node, namespace, keys)
            clearing = asyncio.create_task(admin.clear(node, CLEARED.id, ["host"]))
            async with asyncio.timeout(30):
                while host.table(CLEARED).match(keys):
                    await asyncio.sleep(0)
                assert host.index.num_blocks > 19_000
                clearing.cancel()
                save(node, CLEARED, keys[:100])
                while host.index.num_blocks > 10_100:
                    await asyncio.sleep(0)
            assert [len(host.table(each).match(keys)) for each in (KEPT, CLEARED)] == [10_000, 100]
            assert host.used_bytes == 10_100 * 64

    asyncio.run(run())
