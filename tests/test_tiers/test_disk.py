"""What the disk tier keeps and evicts, and what a restart finds."""

import asyncio
import json
import os
import random
import shutil
import tracemalloc
from functools import wraps

import pytest

from kvstore.core.errors import ConfigError
from kvstore.tiers.disk import format
from kvstore.tiers.disk.budget import Budget
from kvstore.tiers.disk.format import BLOCKS_FILE, ENTRY_BYTES, FILES, INDEX_FILE, PAGE
from support.disks import Chain, bytes_in, namespace_of, open_disk, outgoing
from support.servers import ROOT

SAMPLE = ROOT / "tests/data/disk_v1"


def in_loop(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


def capacity(tier):
    """In pages."""
    return sum(each["capacity_bytes"] for each in tier.status()["drives"]) // PAGE


@pytest.fixture(params=[1, 3], ids=["one drive", "three drives"])
def folders(request, scratch):
    return [scratch / f"drive{number}" for number in range(request.param)]


@pytest.mark.parametrize("block_bytes", [1, 4095, PAGE, 70_000, (9 << 20) + 5, 9 << 20])
@in_loop
async def test_blocks_of_any_size_outlast_a_restart(folders, block_bytes):
    chain = Chain(1, 3, block_bytes)
    async with open_disk(folders, "64MiB") as tier:
        assert await chain.write(tier) == {}
    async with open_disk(folders, "64MiB") as tier:
        assert await chain.read(tier) == [0, 1, 2]
        assert await tier.namespaces() == [chain.namespace]
        assert all(each["used_bytes"] for each in tier.status()["drives"])


@pytest.mark.parametrize("restart", [False, True])
@in_loop
async def test_the_least_recently_used_chain_loses_its_tail_first(folders, restart):
    used, unused = Chain(1, 100), Chain(2, 100)
    async with open_disk(folders) as tier:
        for chain in (used, unused):
            for start in range(0, 100, 10):  # As an engine saves: each head is older than its tail.
                assert await chain.write(tier, start, start + 10) == {}
        await tier.renew(used.namespace, used.keys)
        new = Chain(3, capacity(tier) - 200 + 30)
        if not restart:
            assert await new.write(tier) == {}
    async with open_disk(folders) as tier:
        assert await new.write(tier) == {}
        assert await unused.read(tier) == list(range(70))
        assert await used.read(tier) == list(range(100))


@in_loop
async def test_a_shared_head_stays_while_any_branch_does(folders):
    head, old, recent = Chain(1, 20), Chain(2, 50), Chain(3, 50)
    async with open_disk(folders) as tier:
        await head.write(tier)
        for branch in (old, recent):
            data = list(map(memoryview, branch.data))
            await tier.write(head.namespace, outgoing(branch.keys, data, head.keys[-1]))
        await Chain(4, capacity(tier) - 21).write(tier)
        assert [len(await each.read(tier)) for each in (head, old, recent)] == [20, 0, 1]


@in_loop
async def test_a_chain_longer_than_the_disk_keeps_its_head(folders):
    chain = Chain(1, 600)
    async with open_disk(folders) as tier:
        writes = [chain.write(tier, start, start + 50) for start in range(0, 600, 50)]
        causes = [cause for each in await asyncio.gather(*writes) for cause in each.values()]
        assert causes == ["no_room"] * (600 - capacity(tier))
        assert await chain.read(tier) == list(range(capacity(tier)))


@in_loop
async def test_a_large_block_takes_scattered_holes_and_evicts_only_the_oldest(scratch):
    large = Chain(0, 1, 40 * PAGE - 7)
    async with open_disk(scratch) as tier:
        small = [Chain(name, 1) for name in range(1, capacity(tier) + 1)]
        for each in small:
            await each.write(tier)
        for each in small[::2]:
            await each.read(tier)
        assert await large.write(tier) == {}
    async with open_disk(scratch) as tier:
        assert await large.read(tier) == [0]
        gone = [at for at, each in enumerate(small) if not await each.read(tier)]
        assert gone == list(range(1, 80, 2))


@in_loop
async def test_a_block_larger_than_the_disk_evicts_nothing(scratch):
    async with open_disk(scratch) as tier:
        await (small := Chain(1, 5)).write(tier)
        assert await Chain(2, 1, 1 << 20).write(tier) == {0: "no_room"}
        assert len(await small.read(tier)) == 5


@pytest.mark.parametrize("seed", range(3))
@in_loop
async def test_random_traffic_leaves_whole_prefixes_within_the_size(folders, seed):
    chance = random.Random(seed)
    sizes = (100, PAGE, 3 * PAGE + 1, 17 * PAGE)
    chains = [Chain(name, chance.randint(1, 12), chance.choice(sizes)) for name in range(60)]
    held = [[] for _ in chains]
    for _ in range(4):
        async with open_disk(folders) as tier:
            assert [await each.held(tier) for each in chains] == held
            for _ in range(20):
                calls = [
                    chance.choice([each.write, each.read])(tier)
                    for each in chance.sample(chains, 3)
                ]
                await asyncio.gather(*calls)
                assert sum(map(bytes_in, folders)) <= 1 << 20
            held = [await each.read(tier) for each in chains]
            assert all(each == list(range(len(each))) for each in held)
            pages = (
                len(at) * format.pages_of(len(c.data[0]))
                for at, c in zip(held, chains, strict=True)
            )
            assert sum(each["used_bytes"] for each in tier.status()["drives"]) == sum(pages) * PAGE
            assert not tier.counts["checksum_failures"]
    assert tier.counts["evicted_blocks"]


@pytest.mark.parametrize("seed", range(6))
@in_loop
async def test_a_power_cut_that_keeps_any_mix_of_old_and_new_sectors_gives_no_wrong_block(
    scratch, seed
):
    chance, folder = random.Random(seed), scratch / "disk"
    chains = [Chain(name, 6, chance.choice([500, 2 * PAGE, 9 * PAGE])) for name in range(40)]
    versions = []
    for some in (chains[:25], chains[25:]):
        async with open_disk(folder) as tier:
            for chain in some:
                await chain.write(tier)
        versions.append({name: (folder / name).read_bytes() for name in FILES})
    for name in FILES:
        old, new = (each[name] for each in versions)
        step = 512 if name == INDEX_FILE else 16 * PAGE
        mixed = (
            chance.choice([old.ljust(len(new), b"\0"), new])[at : at + step]
            for at in range(0, len(new), step)
        )
        (folder / name).write_bytes(b"".join(mixed))
    async with open_disk(folder) as tier:
        listed = sum([len(await each.held(tier)) for each in chains])
        at_start = tier.counts["checksum_failures"]
        hits = sum([len(await each.read(tier)) for each in chains])
        assert 0 < hits < listed == hits + tier.counts["checksum_failures"] - at_start
        # No page was lost, and none is given out twice.
        assert await (whole := Chain(99, capacity(tier))).write(tier) == {}
        assert len(await whole.read(tier)) == capacity(tier)


def _flip_second_entry(folder):
    index = bytearray((folder / INDEX_FILE).read_bytes())
    index[format.entry_offset(1) + 40] ^= 1
    (folder / INDEX_FILE).write_bytes(index)


def _swap_first_blocks(folder):
    pages = (folder / BLOCKS_FILE).read_bytes()
    (folder / BLOCKS_FILE).write_bytes(pages[PAGE : 2 * PAGE] + pages[:PAGE] + pages[2 * PAGE :])


def _rename_first_block(folder):
    """A sound entry that gives the first block's pages to the last one's key."""
    index = (folder / INDEX_FILE).read_bytes()
    first, last = (
        format.Entry.unpack(at, index[format.entry_offset(at) :][:ENTRY_BYTES]) for at in (0, 3)
    )
    renamed = first._replace(key=last.key, tag=last.tag).pack(0, 1)
    kept = index[format.entry_offset(1) : format.entry_offset(3)]
    (folder / INDEX_FILE).write_bytes(index[: format.HEADER_BYTES] + renamed + kept)


def _garble(folder):
    for name in FILES:
        (folder / name).write_bytes(os.urandom((folder / name).stat().st_size))


@pytest.mark.parametrize(
    ("damage", "left", "counted"),
    [
        (_flip_second_entry, [0, 2, 3], 1),
        (_swap_first_blocks, [2, 3], 2),
        (_rename_first_block, [1, 2], 1),
        (lambda folder: os.truncate(folder / BLOCKS_FILE, 2 * PAGE + 9), [0, 1], 2),
        (lambda folder: os.truncate(folder / INDEX_FILE, format.entry_offset(3) + 9), [0, 1, 2], 1),
        (lambda folder: os.remove(folder / BLOCKS_FILE), [], 4),
        (_garble, [], 4),
    ],
)
@in_loop
async def test_damage_is_a_counted_miss_and_the_block_can_be_stored_again(
    scratch, damage, left, counted
):
    chain = Chain(1, 4)
    async with open_disk(scratch) as tier:
        await chain.write(tier)
    damage(scratch)
    async with open_disk(scratch) as tier:
        assert await chain.read(tier) == await chain.held(tier) == left
        assert tier.counts["checksum_failures"] == counted
        assert await chain.write(tier) == {}
    async with open_disk(scratch) as tier:
        assert (await chain.read(tier), tier.counts["checksum_failures"]) == ([0, 1, 2, 3], 0)


@in_loop
async def test_what_is_erased_stays_so_and_erasing_all_frees_the_space(folders):
    erased, kept = Chain(1, 9), Chain(2, 9, 2 * PAGE)
    async with open_disk(folders) as tier:
        await erased.write(tier), await kept.write(tier)
        assert await tier.erase(erased.namespace.id) == 9
        copies = [
            shutil.copytree(each, f"{each}.copy") for each in folders
        ]  # As a kill finds them.
        assert await tier.erase(None) == 9
        assert not any((each / BLOCKS_FILE).stat().st_size for each in folders)
        assert await erased.write(tier) == {}
    async with open_disk(copies) as tier:
        assert [len(await each.held(tier)) for each in (erased, kept)] == [0, 9]


@in_loop
async def test_the_size_and_the_folders_may_change_between_starts(scratch):
    a, b, chain = scratch / "a", scratch / "b", Chain(1, 200)
    async with open_disk([a]) as tier:
        await chain.write(tier)
    async with open_disk([b, a], "4MiB") as tier:
        assert len(await chain.read(tier)) == 200
    async with open_disk([a], "256KiB") as tier:
        assert await chain.read(tier) == list(range(capacity(tier)))
        assert bytes_in(a) <= 256 << 10 and not tier.counts["checksum_failures"]


@in_loop
async def test_the_last_quarter_of_the_budget_is_for_promising_blocks_and_a_restart_adds_none(
    scratch,
):
    budget, new, promising = 100 * (PAGE + ENTRY_BYTES), Chain(1, 90), Chain(2, 90)
    async with open_disk(scratch, disk_write_budget=budget) as tier:
        assert await new.write(tier) == dict.fromkeys(range(75, 90), "write_budget")
    async with open_disk(scratch, disk_write_budget=budget) as tier:
        assert tier.status()["write_budget_is_tight"]
        assert len(await new.write(tier)) == 15
        await promising.write(tier, promising=True)
        assert await promising.read(tier) == list(range(25))
        assert tier.status()["write_budget_left_bytes"] == 0


def test_the_budget_comes_back_a_day_after_it_was_spent():
    hours = [1000.9]
    budget = Budget(100, lambda: hours[0] * 3600)
    left = []
    for hours[0], spent in ((1000.9, 60), (1010, 30), (1024.8, 0), (1025, 0), (900, 0), (925, 0)):
        assert budget.allows(spent, lambda: True)
        budget.spend(spent)
        left.append(budget.left)
    assert left == [40, 10, 10, 70, 70, 100]


@in_loop
async def test_a_block_takes_under_150_bytes_of_memory(scratch):
    namespace, count, data = namespace_of(1), 20_000, [memoryview(b"x")] * 1000
    async with open_disk(scratch, "100MiB") as tier:
        for start in range(0, count, 1000):
            await tier.write(
                namespace, outgoing([at.to_bytes(32) for at in range(start, start + 1000)], data)
            )
    tracemalloc.start()
    try:
        async with open_disk(scratch, "100MiB") as tier:
            assert tier.count_blocks() == count
            assert tracemalloc.get_traced_memory()[0] < 150 * count
    finally:
        tracemalloc.stop()


@in_loop
async def test_the_released_sample_opens_whole(scratch):
    for name in FILES:
        shutil.copy(SAMPLE / name, scratch)
    expected = json.loads((SAMPLE / "contents.json").read_text())
    async with open_disk(scratch, "64KiB") as tier:
        described = {each.id: each for each in await tier.namespaces()}
        for each in expected:
            (block := Chain(0, 0)).namespace = described[each["namespace"]]
            block.keys = [bytes.fromhex(each["key"])]
            block.data = [bytes([each["every_byte"]]) * block.namespace.block_bytes]
            assert await block.read(tier) == [0]
        assert tier.count_blocks() == len(expected) and not tier.counts["checksum_failures"]


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (
            lambda folder: (folder / "notes.txt").write_text("mine"),
            "holds 'notes.txt', which is not",
        ),
        (lambda folder: (folder / ".git").mkdir(), "holds '.git'"),
        (lambda folder: (folder / "kvstore-v2.index").touch(), "from a later kvstore"),
        (lambda folder: (folder / INDEX_FILE).symlink_to("../elsewhere"), "not kvstore's"),
    ],
)
@in_loop
async def test_a_folder_with_other_files_is_refused_untouched(scratch, prepare, cause):
    (folder := scratch / "disk").mkdir(0o755)
    prepare(folder)
    before = sorted(scratch.rglob("*")), folder.stat().st_mode, folder.stat().st_mtime_ns
    with pytest.raises(ConfigError, match=cause):
        async with open_disk(folder):
            pass
    assert (sorted(scratch.rglob("*")), folder.stat().st_mode, folder.stat().st_mtime_ns) == before


@in_loop
async def test_files_are_private_and_a_mount_points_own_folder_may_stay(scratch):
    (scratch / "mounted/lost+found").mkdir(parents=True)
    (scratch / "mounted" / INDEX_FILE).touch(0o664)
    async with open_disk(folders := [scratch / "mounted", scratch / "new/er"]):
        assert {(each / name).stat().st_mode & 0o777 for each in folders for name in FILES} == {
            0o600
        }
        assert folders[1].stat().st_mode & 0o777 == 0o700
