"""The disk knows each block's tenant, and erases a tenant for good."""

import asyncio
import errno
import shutil
import time

import pytest

from kvstore.core.errors import UnavailableError
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT, Ruling, tenant_of
from kvstore.tiers.disk import drive, folder, format
from kvstore.tiers.disk.format import BLOCKS_FILE, FILES, INDEX_FILE, PAGE
from support.disks import Chain, Fault, open_disk, until
from test_tiers.test_disk import SAMPLE, capacity, folders, in_loop  # noqa: F401
from test_tiers.test_disk_faults import states

ANN, BOB = tenant_of("ann"), tenant_of("bob")


def is_in_files(chain, *paths):
    files = b"".join((path / name).read_bytes() for path in paths for name in FILES)
    return any(each[:64] in files for each in (*chain.data, *chain.keys))


@in_loop
async def test_the_judge_hears_the_stored_tenant_and_what_it_refuses_is_not_corrupt(scratch):
    chain, heard = Chain(1, 3, PAGE + 1, ANN), []

    def judge(position, tenant):
        heard.append(tenant)
        return [Ruling.SERVE, Ruling.MISS, Ruling.DELETE][position]

    async with open_disk(scratch) as tier:
        await chain.write(tier)
    assert (scratch / INDEX_FILE).read_bytes()[format.entry_offset(0) + 72 :][:8] == ANN
    async with open_disk(scratch) as tier:
        assert await chain.read(tier, judge) == [0] and heard == [ANN] * 3
        assert await chain.held(tier) == [0, 1] and not tier.counts["checksum_failures"]
        assert tier.bytes_by_tenant() == {ANN: 4 * PAGE}


@in_loop
async def test_the_released_samples_blocks_have_no_tenant_and_no_erasure_takes_them(scratch):
    for name in FILES:
        shutil.copy(SAMPLE / name, scratch)
    async with open_disk(scratch, "64KiB") as tier:
        assert await tier.erase_tenants({ANN, NO_TENANT}) == 0
        assert list(tier.bytes_by_tenant()) == [NO_TENANT]
    assert (scratch / BLOCKS_FILE).read_bytes() == (SAMPLE / BLOCKS_FILE).read_bytes()


@pytest.mark.parametrize("settings", [{}, {"tenant_share": 0.5}])
@pytest.mark.parametrize("before", [NO_TENANT, UNKNOWN_TENANT])
@in_loop
async def test_a_block_that_is_saved_again_gains_its_tenant(scratch, before, settings):
    async with open_disk(scratch / "disk", **settings) as tier:
        for tenant in (before, ANN, NO_TENANT, UNKNOWN_TENANT):
            await Chain(1, 3, tenant=tenant).write(tier)
        assert tier.bytes_by_tenant() == {ANN: 3 * PAGE}
        copy = shutil.copytree(scratch / "disk", scratch / "copy")
        assert await tier.erase_tenants({ANN}) == 3
    async with open_disk(copy) as tier:
        assert tier.bytes_by_tenant() == {ANN: 3 * PAGE}


@in_loop
async def test_an_erasure_takes_the_tenants_blocks_and_bytes_and_no_others(folders):  # noqa: F811
    tenants = ANN, UNKNOWN_TENANT, bytes(8), BOB, NO_TENANT
    chains = [Chain(name, 4, tenant=tenant) for name, tenant in enumerate(tenants, 1)]
    async with open_disk(folders) as tier:
        for at in range(4):
            for chain in chains:
                await chain.write(tier, at, at + 1)
        told = []
        tier.watchers.add(lambda *block: told.append(block))
        assert await tier.erase_tenants(set()) == 0
        assert await tier.erase_tenants({ANN}) == len(set(told)) == 12
        # As a kill finds them.
        copies = [shutil.copytree(each, f"{each}.copy") for each in folders]
        assert [is_in_files(each, *folders) for each in chains] == [False] * 3 + [True] * 2
        assert tier.bytes_by_tenant() == {BOB: 4 * PAGE, NO_TENANT: 4 * PAGE}
        assert await (later := Chain(9, capacity(tier) - 8, tenant=ANN)).write(tier) == {}
        assert len(await later.read(tier)) == len(later.keys) and not tier.counts["evicted_blocks"]
    async with open_disk(copies) as tier:
        assert [len(await each.read(tier)) for each in chains] == [0, 0, 0, 4, 4]
        assert not tier.counts["checksum_failures"]


@in_loop
async def test_pages_are_not_given_out_while_they_are_being_wiped(scratch, monkeypatch):
    monkeypatch.setattr(drive, "_RUNS_A_WIPE", 2)
    erased, later = Chain(1, 5, tenant=ANN), Chain(2, 5, tenant=ANN)
    async with open_disk(scratch, disk_timeout=0.5) as tier:
        await erased.write(tier)
        fault = Fault(monkeypatch, "posix_fallocate", scratch)
        assert await tier.erase_tenants({ANN}) == 5
        assert await later.write(tier) == {}
        fault.end()
        await until(lambda: tier.status()["drives"][0]["used_bytes"] == 5 * PAGE)
        assert len(await later.read(tier)) == 5 and not is_in_files(erased, scratch)


@in_loop
async def test_erasing_all_empties_the_file_while_pages_wait_to_be_wiped(scratch, monkeypatch):
    monkeypatch.setattr(drive, "_RUNS_A_WIPE", 1)
    monkeypatch.setattr(folder.Folder, "wipe", lambda *_: time.sleep(0.05))
    async with open_disk(scratch, disk_timeout=0.5) as tier:
        await Chain(1, 200, tenant=ANN).write(tier)
        await tier.erase_tenants({ANN}), await tier.erase(None)
        assert not (scratch / BLOCKS_FILE).stat().st_size


@in_loop
async def test_a_file_system_that_cannot_punch_holes_still_erases(scratch, monkeypatch, caplog):
    monkeypatch.setattr(folder, "_PUNCH_HOLE", 1 << 20)
    async with open_disk(scratch) as tier:
        await Chain(1, 5, tenant=ANN).write(tier)
        assert await tier.erase_tenants({ANN}) == 5
        assert tier.status()["healthy"] and not tier.status()["drives"][0]["used_bytes"]
    assert "keeps erased blocks' bytes" in caplog.text


@in_loop
async def test_writes_in_flight_are_erased_too(scratch, monkeypatch):
    writing, waiting, other = (Chain(at, 3, tenant=x) for at, x in enumerate((ANN, ANN, BOB), 1))
    async with open_disk(scratch, disk_timeout=30) as tier:
        fault = Fault(monkeypatch, "pwritev", scratch)
        writes = [asyncio.ensure_future(writing.write(tier))]
        await until(lambda: fault.calls)
        writes += [asyncio.ensure_future(each.write(tier)) for each in (waiting, other)]
        erasing = asyncio.ensure_future(tier.erase_tenants({ANN}))
        await until(lambda: fault.calls > 1)
        fault.end()
        await erasing
        assert not is_in_files(writing, scratch) and not is_in_files(waiting, scratch)
        assert await asyncio.gather(*writes) == [{}] * 3
        assert tier.bytes_by_tenant() == {BOB: 3 * PAGE} and tier.count_blocks() == 3


@in_loop
async def test_an_erasure_goes_on_when_its_caller_gives_up(scratch):
    async with open_disk(scratch) as tier:
        await Chain(1, 5, tenant=ANN).write(tier)
        erasing = asyncio.ensure_future(tier.erase_tenants({ANN}))
        await asyncio.sleep(0)
        erasing.cancel()
        await until(lambda: not tier.count_blocks())


@in_loop
async def test_a_drive_that_is_loading_never_serves_an_erased_block(scratch):
    chain = Chain(1, 5, tenant=ANN)
    async with open_disk(scratch) as tier:
        await chain.write(tier)
    async with open_disk(scratch, wait=False) as tier:
        erasing = asyncio.ensure_future(tier.erase_tenants({ANN}))
        while not erasing.done():
            assert not any(tier.holds(chain.namespace, chain.keys))
            await asyncio.sleep(0)
        assert erasing.result() == 5


@in_loop
async def test_a_drive_that_was_down_comes_back_without_them_and_keeps_later_ones(scratch):
    a, b, away = scratch / "a", scratch / "b", scratch / "away"
    erased, kept, later = (Chain(at, 6, tenant=x) for at, x in enumerate((ANN, BOB, ANN), 1))

    async def take_away():
        a.rename(away)
        await until(lambda: states(tier) == ["down", "up"])

    async def bring_back():
        away.rename(a)
        await until(lambda: states(tier) == ["up", "up"])

    async with open_disk([a, b]) as tier:
        await erased.write(tier), await kept.write(tier)
        await take_away()
        with pytest.raises(UnavailableError, match=f"{a} cannot be used"):
            await tier.erase_tenants({ANN})
        assert not is_in_files(erased, b)
        await bring_back()
        assert [len(await each.held(tier)) for each in (erased, kept)] == [0, 6]
        await until(lambda: not (is_in_files(erased, a) or any(tier._eraser._owed.values())))
        await later.write(tier)
        await take_away(), await bring_back()
        assert len(await later.read(tier)) == 6


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
@in_loop
async def test_an_erasure_that_is_not_durable_fails(scratch, monkeypatch, call):
    async with open_disk(scratch) as tier:
        await Chain(1, 5, tenant=ANN).write(tier)
        fault = Fault(monkeypatch, call, scratch, errno.EIO)
        for _ in range(2):
            with pytest.raises(UnavailableError, match="Input/output"):
                await tier.erase_tenants({ANN})
        fault.end()
        assert await tier.erase_tenants({ANN}) == tier.count_blocks() == 0
