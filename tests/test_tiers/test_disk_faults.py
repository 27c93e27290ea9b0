"""A slow, full, failing or vanished drive only shortens hits, and only until it recovers."""

import asyncio
import errno
import os
import shutil
import time
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

import kvstore
from kvstore.core.keys import Span
from kvstore.core.turns import Place
from kvstore.node.engines import Target
from kvstore.node.fetch import Fetch, Query
from kvstore.node.node import Node
from kvstore.tiers.disk import drive, folder
from kvstore.tiers.disk.format import PAGE
from kvstore.tiers.lower import open_lower_tier
from support.disks import Chain, Fault, open_disk, until
from test_tiers.test_disk import capacity, in_loop


def states(tier):
    return [each["state"] for each in tier.status()["drives"]]


async def write_when_it_works(chain, tier):
    async with asyncio.timeout(30):
        while await chain.write(tier):
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("call", ["pwritev", "pwrite"])
@pytest.mark.parametrize("error", [errno.EIO, errno.ENOSPC, errno.EROFS, None])
@in_loop
async def test_while_writes_fail_or_hang_it_is_still_read(scratch, monkeypatch, call, error):
    old, new = Chain(1, 5), Chain(2, 5)
    async with open_disk(scratch, disk_timeout=0.5) as tier:
        await old.write(tier)
        fault = Fault(monkeypatch, call, scratch, error)
        assert await new.write(tier) == dict.fromkeys(range(5), "disk_error")
        assert states(tier) == ["read-only"] and not (tier.status()["healthy"] or tier.stuck)
        assert (os.strerror(error) if error else "not answered") in tier.status()["problem"]
        assert len(await old.read(tier)) == 5
        fault.end()
        await write_when_it_works(new, tier)
        await until(lambda: tier.status()["healthy"])
    async with open_disk(scratch) as tier:
        assert (
            len(await new.read(tier)) == 5 and tier.status()["drives"][0]["used_bytes"] == 10 * PAGE
        )


@in_loop
async def test_a_write_that_was_given_up_is_not_listed_with_another_blocks_bytes(
    scratch, monkeypatch
):
    chain = Chain(1, 1)
    chain.data = [bytearray(chain.data[0])]
    async with open_disk(scratch, disk_timeout=0.2) as tier:
        await Chain(2, 1).write(tier)
        fault = Fault(monkeypatch, "pwritev", scratch)
        assert await chain.write(tier) == {0: "disk_error"}
        chain.data[0][:] = bytes(PAGE)
        fault.end()
        await until(lambda: tier.status()["drives"][0]["used_bytes"] == PAGE)
        assert await chain.held(tier) == []
        status = tier.status()  # It did wear the drive.
        assert status["write_budget_bytes"] - status["write_budget_left_bytes"] == 2 * (PAGE + 128)


@in_loop
async def test_a_full_file_system_makes_a_smaller_cache_that_grows_later(scratch, monkeypatch):
    free = SimpleNamespace(f_blocks=2000, f_frsize=PAGE, f_bavail=100 + 50)
    monkeypatch.setattr(folder.os, "fstatvfs", lambda _: free)
    old, new = Chain(1, 40), Chain(2, 40)
    async with open_disk(scratch) as tier:
        await old.write(tier)
        free.f_bavail = 100  # The twentieth that is left for others.
        assert await new.write(tier) == {}
        assert (len(await old.read(tier)), len(await new.read(tier))) == (10, 40)
        assert (
            "cannot grow past 200 KiB: its file system is nearly full" in tier.status()["problem"]
        )
        free.f_bavail = 1000
        await until(lambda: not tier.status()["problem"])
        await old.write(tier)
        assert (len(await old.read(tier)), len(await new.read(tier))) == (40, 40)


@in_loop
async def test_a_drive_that_fails_reads_is_left_out_and_then_loaded_again(scratch, monkeypatch):
    a, b, chain = scratch / "a", scratch / "b", Chain(1, 10)
    async with open_disk([a, b]) as tier:
        await chain.write(tier)
        fault = Fault(monkeypatch, "preadv", a, errno.EIO)
        await until(lambda: states(tier) == ["down", "up"])
        assert len(await chain.read(tier)) == 5 and "Input/output" in tier.status()["problem"]
        assert await chain.write(tier) == {} and len(await chain.read(tier)) == 10
        fault.end()
        await until(lambda: states(tier) == ["up", "up"])
        assert len(await chain.read(tier)) == tier.count_blocks() == 10


@in_loop
async def test_a_folder_that_comes_back_has_its_blocks(scratch):
    path, chain = scratch / "disk", Chain(1, 5)
    async with open_disk(path) as tier:
        await chain.write(tier)
        path.rename(scratch / "away")
        await until(lambda: not tier.count_blocks())
        assert states(tier) == ["down"] and "have gone" in tier.status()["problem"]
        (scratch / "away").rename(path)
        await until(lambda: tier.usable)
        assert len(await chain.read(tier)) == 5


@in_loop
async def test_a_deleted_folder_is_made_again_unless_its_drive_is_unmounted(scratch, monkeypatch):
    monkeypatch.setattr(drive, "_RECREATE_SECONDS", 0)
    path, chain = scratch / "disk", Chain(1, 5)
    async with open_disk(path) as tier:
        await chain.write(tier)
        with monkeypatch.context() as patch:
            patch.setattr(os.path, "ismount", lambda _: False)
            shutil.rmtree(path)
            await until(lambda: "no longer mounted" in tier.status()["problem"])
            assert not path.exists()
        await write_when_it_works(chain, tier)
        assert len(await chain.read(tier)) == 5 and path.exists()


@in_loop
async def test_it_works_without_direct_io(scratch, monkeypatch):
    def refuse_direct(path, flags, *arguments, real=os.open, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", refuse_direct)
    async with open_disk(scratch) as tier:
        await (chain := Chain(1, 3)).write(tier)
        assert len(await chain.read(tier)) == 3 and not tier.status()["drives"][0]["direct_io"]


@in_loop
async def test_a_drive_that_was_away_leaves_the_order_of_eviction_as_it_was(scratch):
    a, chains = scratch / "a", [Chain(name, 20) for name in range(10)]
    async with open_disk([a, scratch / "b"]) as tier:
        for chain in chains:
            await chain.write(tier)
        for chain in reversed(chains):
            await chain.read(tier)
        await chains[0].write(tier)  # It saves the times of use.
        a.rename(scratch / "away")
        await until(lambda: tier.count_blocks() == 100)
        (scratch / "away").rename(a)
        await until(lambda: states(tier) == ["up", "up"])
        await Chain(99, capacity(tier) - 140).write(tier)
        assert [len(await each.read(tier)) for each in chains] == [20] * 7 + [0] * 3


@in_loop
async def test_an_erasure_that_the_drive_missed_fails_until_it_has_heard(scratch, monkeypatch):
    chain = Chain(1, 5)
    async with open_disk(scratch) as tier:
        await chain.write(tier)
        fault = Fault(monkeypatch, "pwrite", scratch, errno.EROFS)
        for call in (tier.erase, tier.has_blocks_of):
            with pytest.raises(kvstore.UnavailableError, match="Read-only"):
                await call(chain.namespace.id)
        fault.end()
        assert not await tier.has_blocks_of(chain.namespace.id)
    async with open_disk(scratch) as tier:
        assert not tier.count_blocks()


@in_loop
async def test_an_erasure_fails_if_a_drive_loads_its_blocks_again_meanwhile(scratch, monkeypatch):
    a, b, chain = scratch / "a", scratch / "b", Chain(1, 10)
    async with open_disk([a, b]) as tier:
        await chain.write(tier)
        slow, deaf = Fault(monkeypatch, "fsync", a), Fault(monkeypatch, "pwrite", b, errno.EIO)
        erasing = asyncio.ensure_future(tier.erase(None))
        await until(lambda: not tier.count_blocks())
        b.rename(scratch / "away")
        await until(lambda: states(tier)[1] == "down")
        deaf.end(), (scratch / "away").rename(b)
        await until(lambda: states(tier)[1] == "up")
        slow.end()
        with pytest.raises(kvstore.UnavailableError, match="try again"):
            await erasing
        assert await tier.erase(None) == 5


@in_loop
async def test_a_busy_event_loop_loses_no_write(scratch):
    async def hog():
        while True:
            time.sleep(0.06)
            await asyncio.sleep(0)

    async with open_disk(scratch) as tier:
        hogging = asyncio.ensure_future(hog())
        assert [await Chain(name, 2).write(tier) for name in range(3)] == [{}] * 3
        hogging.cancel()


@asynccontextmanager
async def node_on(path, redis, **settings):
    settings = {"disk_size": "1MiB", "host_memory": "1MiB", "disk_timeout": 0.5} | settings
    config = kvstore.CacheConfig(disk_path=path, redis_url=redis.url, **settings)
    with closing(Node(config, open_lower_tier)) as node:
        yield node


async def fetch(node, chain, timeout=30):
    """How many blocks came from the disk and from Redis."""
    job = Fetch(
        node.fetcher, Query(Target([chain.namespace], []), Span(chain.keys), Place(), timeout)
    )
    job.start(lambda: None)
    await until(lambda: job.reason)
    got = [bytes(node.host.view(block, chain.namespace)) for block in job.blocks()[0]]
    assert got == chain.data[: job.num_blocks]
    sources = job.from_disk, job.from_lower - job.from_disk
    job.release()
    node.host.index.clear(node.host.table(chain.namespace))
    return sources


@in_loop
async def test_the_tiers_take_turns_along_a_chain(scratch, redis):
    chain = Chain(1, 20)
    async with node_on(scratch / "disk", redis) as node:
        for start, tier in zip((0, 4, 8, 12), node.lower.tiers * 2, strict=True):
            await chain.write(tier, start, start + 4)
        await chain.write(node.lower.disk, 17)
        assert await node.lookup([chain.namespace], Span(chain.keys), 30) == (16, 0, 4)
        assert await fetch(node, chain) == (8, 8)


@in_loop
async def test_reads_that_hang_keep_their_slots_and_later_ones_go_to_redis(
    scratch, redis, monkeypatch
):
    chain = Chain(1, 10)
    async with node_on(scratch / "disk", redis) as node:
        for tier in node.lower.tiers:
            await chain.write(tier)
        fault = Fault(monkeypatch, "preadv", scratch / "disk")
        assert await fetch(node, chain) == (0, 0)
        assert await fetch(node, chain) == (0, 10)
        assert node.host.index.pinned_size == 10 * PAGE and not node.broken
        fault.end()
        await until(lambda: not node.host.index.pinned_size and node.lower.disk.usable)
        assert await fetch(node, chain) == (10, 0)


@in_loop
async def test_a_hung_read_that_ends_before_redis_answers_frees_no_slot_twice(
    scratch, redis, monkeypatch
):
    chain = Chain(1, 10)
    async with node_on(scratch / "disk", redis, redis_timeout=60) as node:
        await chain.write(node.lower.remote), await chain.write(node.lower.disk, 4)
        fault, prefetcher = Fault(monkeypatch, "preadv", scratch / "disk"), node.fetcher.prefetcher
        fetching = asyncio.ensure_future(fetch(node, chain))
        await until(lambda: prefetcher._batches)
        redis.freeze()
        await until(lambda: not node.lower.disk.usable)
        await asyncio.sleep(0.3)  # The batch gives up on the disk, and waits for Redis.
        fault.end()
        table = node.host.table(chain.namespace)
        await until(lambda: table.blocks)
        node.fetcher.abandon(lambda _: True), await fetching  # That frees what has landed.
        redis.thaw()
        await until(lambda: not (prefetcher._batches or node.host.used_bytes))
        await asyncio.sleep(0.05)
        assert (node.host.used_bytes, node.broken) == (0, False)


@in_loop
async def test_a_frozen_redis_does_not_keep_the_disks_blocks_waiting(scratch, redis):
    chain = Chain(1, 10)
    async with node_on(scratch / "disk", redis, redis_timeout=60) as node:
        await chain.write(node.lower.remote)
        await chain.write(node.lower.disk, 0, 6)
        redis.freeze()
        assert await node.lookup([chain.namespace], Span(chain.keys), 0.2) == (6, 0, 6)
        assert await fetch(node, chain, timeout=2) == (6, 0)


@in_loop
async def test_a_disk_that_hangs_keeps_no_save_from_redis(scratch, redis, monkeypatch):
    chain = Chain(1, 600)
    async with node_on(scratch / "disk", redis) as node:
        fault, receipts, done = Fault(monkeypatch, "pwritev", scratch / "disk"), [], 0
        while done < 600:
            reservation = await node.reserve(chain.namespace, Span(chain.keys).cut(done))
            for at, slot in zip(reservation.positions, reservation.slots, strict=True):
                node.host.view(slot, chain.namespace)[:] = chain.data[done + at]
            receipts.append(reservation.commit().done)
            done += reservation.num_keys
        assert sum(await asyncio.gather(*receipts)) == 0 and fault.calls
        assert len(await chain.read(node.lower.remote)) == 600
        fault.end()
