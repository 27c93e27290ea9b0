"""What every `LowerTier` must do. A new one adds its settings and its faults to `backend`."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

import kvstore
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.tiers import Interrupt
from kvstore.core.turns import Place
from kvstore.tiers.lower import open_lower_tier
from support.disks import damage_blocks, outgoing
from support.fleets import ClusterFleet

FIELDS = {"block_bytes": "4096", "block_size": "1", "hash_algo": "xxhash", "hash_seed": ""}
OURS, THEIRS = (Namespace(FIELDS | {"model": model}) for model in ("ours", "theirs"))
KEYS = [bytes([number]) * 16 for number in range(8)]
BLOCKS = [memoryview(key * 256) for key in KEYS]


@pytest.fixture(params=["redis", "redis cluster", "disk", "two disks"])
def backend(request, cleanup, scratch):
    if "disk" in request.param:
        folders = [scratch / name for name in "ab"[: len(request.param.split())]]
        return SimpleNamespace(
            settings={"disk_path": folders, "disk_size": "1MiB"},
            damage=lambda: list(map(damage_blocks, folders)),
            kill=lambda: [each.rename(f"{each}.gone") for each in folders],
        )
    if request.param == "redis":
        servers = [redis := request.getfixturevalue("redis")]
        url = redis.url
    else:
        fleet = cleanup.enter_context(ClusterFleet(scratch, shards=2))
        servers, url = fleet.servers, fleet.url

    def damage():
        for server in servers:
            for key in server.client.keys("*:0"):
                server.client.setrange(key, 100, b"\xff")

    def kill():
        for server in servers:
            server.kill()

    return SimpleNamespace(settings={"redis_url": url}, damage=damage, kill=kill)


def on_each_tier(test):
    """Runs `test(tier, backend)` in an event loop, on a tier that has all blocks but the sixth."""

    async def run(backend):
        config = kvstore.CacheConfig(**backend.settings)
        with closing(open_lower_tier(config, Stats())) as stack:
            (tier,) = stack.tiers
            blocks = outgoing(KEYS[:5] + KEYS[6:], BLOCKS[:5] + BLOCKS[6:])
            assert await tier.write(OURS, blocks) == {}
            await test(tier, backend)

    return lambda backend: asyncio.run(run(backend))


async def read(tier, namespace=OURS, interrupt=None):
    """The blocks that it reports as sound, by position."""
    into, reports = [memoryview(bytearray(4096)) for _ in KEYS], {}
    await tier.read(namespace, KEYS, into, reports.__setitem__, interrupt or Interrupt())
    return {at: into[at] for at, is_sound in reports.items() if is_sound}


@on_each_tier
async def test_it_gives_back_what_it_took_and_only_in_that_namespace(tier, _):
    held = [at != 5 for at in range(8)]
    assert await tier.has(OURS, KEYS, Place()) == await tier.renew(OURS, KEYS) == held
    assert [await tier.count_leading(each, KEYS, Place()) for each in (OURS, THEIRS)] == [5, 0]
    assert await read(tier) == {at: BLOCKS[at] for at in range(8) if held[at]}
    assert await read(tier, THEIRS) == {}


@on_each_tier
async def test_a_damaged_block_is_a_miss_and_verify_finds_it(tier, backend):
    backend.damage()
    batches = [counts async for counts in tier.verify(None, drop=False)]
    assert [sum(each[name] for each in batches) for name in ("checked_values", "bad_values")] == [
        7,
        7,
    ]
    assert await read(tier) == {}


@on_each_tier
async def test_it_erases_one_namespace_or_all(tier, _):
    await tier.write(THEIRS, outgoing(KEYS, BLOCKS))
    assert set(await tier.namespaces()) == {OURS, THEIRS}
    assert await tier.erase(OURS.id) == 7
    assert [await tier.has_blocks_of(each.id) for each in (OURS, THEIRS)] == [False, True]
    assert (await tier.erase(None), await tier.namespaces()) == (8, [])


@on_each_tier
async def test_an_interrupted_read_is_no_fault_of_the_tier(tier, _):
    (interrupt := Interrupt()).fire()
    assert await read(tier, interrupt=interrupt) == {}
    assert tier.status()["healthy"]
    assert len(await read(tier)) == 7


@on_each_tier
async def test_an_outage_is_a_miss_and_a_failed_write(tier, backend):
    backend.kill()
    while tier.level == "disk" and tier.usable:  # Open files work until it notices.
        await asyncio.sleep(0.05)
    assert await tier.has(OURS, KEYS, Place()) == [None] * 8
    assert (await tier.count_leading(OURS, KEYS, Place()), await read(tier)) == (0, {})
    assert sorted(await tier.write(OURS, outgoing(KEYS, BLOCKS))) == list(range(8))
    assert tier.status()["problem"] and not (tier.usable or tier.stuck)
    with pytest.raises(kvstore.UnavailableError):
        await tier.erase(None)
