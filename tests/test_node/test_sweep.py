"""Cleared and erased blocks miss at once, though it takes many steps to free them."""

import asyncio
import os
from contextlib import closing
from types import SimpleNamespace

import pytest

import kvstore
from kvstore.core.advice import Advice, Outlook
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.node import admin
from kvstore.node.node import Node
from kvstore.node.reservation import Reservation
from kvstore.node.tracking import HostTracker
from kvstore.tiers.lower import open_lower_tier
from kvstore_workers.backlog import Backlog, Delay

FIELDS = {"block_size": "16", "hash_algo": "sha256", "hash_seed": "", "block_bytes": "64"}
CLEARED, KEPT = (Namespace(FIELDS | {"model": name}) for name in ("cleared", "kept"))
KEYS, TENANT = [os.urandom(32) for _ in range(10_000)], b"tenant-1"


def save(node, namespace, keys, tenant=b""):
    span = Span(keys, None, tenant)
    while span.keys:
        (reservation := Reservation(node.host, None, namespace, span, False)).commit()
        span = span.cut(reservation.num_keys)


@pytest.mark.parametrize("settings", [{}, {"tenant_share": 0.5}])
def test_a_clear_misses_at_once_spares_later_saves_and_outlives_its_caller(monkeypatch, settings):
    monkeypatch.setattr("kvstore.node.sweep._SLICE_SECONDS", -1)

    async def run():
        config = kvstore.CacheConfig(host_memory="2MiB", **settings)
        with closing(Node(config, open_lower_tier)) as node:
            host = node.host
            for namespace in (KEPT, CLEARED):
                save(node, namespace, KEYS)
            clearing = asyncio.create_task(admin.clear(node, CLEARED.id, ["host"]))
            async with asyncio.timeout(30):
                while host.table(CLEARED).match(KEYS):
                    await asyncio.sleep(0)
                assert host.index.num_blocks > 19_000
                clearing.cancel()
                save(node, CLEARED, KEYS[:100])
                while host.index.num_blocks > 10_100:
                    await asyncio.sleep(0)
            assert [len(host.table(each).match(KEYS)) for each in (KEPT, CLEARED)] == [10_000, 100]
            assert host.used_bytes == 10_100 * 64

    asyncio.run(run())


def on_a_node(test):
    async def run():
        with closing(Node(kvstore.CacheConfig(host_memory="2MiB"), open_lower_tier)) as node:
            await test(node)

    asyncio.run(run())


def test_engines_are_told_of_a_clear_before_the_sweep():
    async def test(node):
        save(node, CLEARED, KEYS)
        held_when_told = []
        node.forgetting.tell_to_clear = lambda _: (
            held_when_told.append(node.host.index.num_blocks) or {}
        )
        await admin.clear(node, None, ["host", "device"])
        assert (held_when_told, node.host.index.num_blocks) == ([len(KEYS)], 0)

    on_a_node(test)


def test_a_block_that_is_announced_again_during_a_sweep_is_not_then_reported_gone():
    async def test(node):
        save(node, CLEARED, KEYS)
        gone = []
        tracker = HostTracker(node, SimpleNamespace(evicted=lambda x, **_: gone.extend(x)))
        tracker.track([CLEARED], KEYS[-2:], b"")
        old = node.host.renew_table(CLEARED)
        save(node, CLEARED, KEYS[-1:])
        tracker.track([CLEARED], KEYS[-1:], b"")
        node.host.index.clear(old)
        await asyncio.sleep(0)
        assert gone == KEYS[-2:-1]

    on_a_node(test)


def test_advice_takes_the_blocks_that_are_saved_after_a_clear():
    async def test(node):
        advice = Advice(Outlook.RETAINED, 600)
        node.returns.add(advice, [CLEARED], Span(KEYS[:10]), lambda: None, 0)
        await admin.clear(node, None, ["host"])
        save(node, CLEARED, KEYS[:10])
        assert node.host.policy.advised_size == 10 * 64

    on_a_node(test)


def test_a_tenant_is_hidden_until_its_last_sweep_ends_and_a_backlog_drops_it_in_steps():
    async def test(node):
        host = node.host
        save(node, KEPT, KEYS, TENANT)
        backlog = Backlog(host, lambda *_: None)
        backlog.add(host.table(KEPT).match(KEYS), Delay(KEPT, "outage"))
        for step in (host.hide, host.hide, host.show):
            step({TENANT})
            assert not host.table(KEPT).match(KEYS)
        assert not backlog.take(KEPT, 1)
        assert 9000 < len(backlog) < len(KEYS)
        host.show({TENANT})
        assert len(host.table(KEPT).match(KEYS)) == len(KEYS)

    on_a_node(test)
