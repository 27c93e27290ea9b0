"""What the default policy needs of the service: to turn saves away, and to outlive a restart."""

import asyncio
from contextlib import closing

import pytest

import kvstore
from kvstore.core.keys import Span
from kvstore.core.policy.lessons import Lessons
from kvstore.core.stats import Stats
from kvstore.node.reservation import Reservation
from kvstore.tiers.disk.format import POLICY_FILE
from kvstore.tiers.host.tier import HostTier
from kvstore.tools.plan.replay import replay
from kvstore.tools.plan.runs import as_runs
from support.blocks import BLOCK_BYTES, fetch, save, tokens, wipe
from support.disks import wait_for_disk
from support.flood import SLOT, SMALL
from support.servers import ROOT
from support.traffic import as_keys, paced_agents


async def served_hits(chains, seconds, capacity, chunk):
    """On a clock that follows the trace. Each save comes in chunks, as a long prefill's does."""
    now, hits = 0, 0
    with closing(HostTier(capacity * SLOT, Stats(), clock=lambda: now)) as host:
        table = host.table(SMALL)
        for chain, now in zip(chains, seconds, strict=True):  # noqa: B007
            hits += len(table.match(chain))
            host.index.record_request(table, chain)
            for start in range(0, len(chain), chunk):
                span = Span(chain).cut(start, start + chunk)
                while span.keys:
                    reservation = Reservation(host, None, SMALL, span, optional=True)
                    assert reservation.num_keys
                    reservation.commit()
                    span = span.cut(reservation.num_keys)
            assert not (table.orphans or host.index.pinned_size)
    return hits


@pytest.mark.parametrize("chunk", [30, 1000])
def test_saves_are_turned_away_as_the_planner_turns_them_away(chunk):
    seconds, requests = zip(*paced_agents(2000), strict=True)
    runs = as_runs(chains := as_keys(requests))
    planned = sum(replay("default", runs, 500, seconds))
    assert planned > 1.1 * sum(replay("default", runs, 500, seconds, has_lower_tier=True))
    served = asyncio.run(served_hits(chains, seconds, 500, chunk))
    assert served == pytest.approx(planned, rel=0.02)


def test_a_save_that_is_due_last_leaves_the_others_alone_and_is_not_dropped(
    start_service, open_store
):
    service = start_service(host_memory=20 * BLOCK_BYTES)
    store = open_store(service)
    soon, late = (store.keys(tokens(16, start)) for start in (0, 1000))
    for keys, seconds in ((soon, 600), (late, 3000)):
        store.advise(keys, return_in=seconds)
        assert save(store, keys).dropped == 0
    with kvstore.Client(service.address) as router:
        held = [router.lookup(keys=x, namespace=store.namespace).host_blocks for x in (soon, late)]
    assert held == [16, 4]
    assert service.status()["writes"]["declined_blocks"] == 12


def test_a_prompt_that_was_turned_away_does_not_keep_its_start_out(start_service, open_store):
    store = open_store(start_service(host_memory=20 * BLOCK_BYTES))
    store.advise(first := store.keys(tokens(20, 1)), return_in=600)
    store.advise(over := store.keys(tokens(10)), return_in="never")
    for keys in (first, over):
        save(store, keys)
    wipe(store)
    assert fetch(store, over[:6]).num_blocks == 0
    save(store, over[:6])
    wipe(store)
    assert fetch(store, over[:6]).num_blocks == 6


def test_a_save_may_follow_one_that_was_once_turned_away_and_is_now_reserved():
    async def kept():
        with closing(HostTier(100 * SLOT, Stats())) as host:
            chain = Span(as_keys([range(20)])[0])
            host.note_turned_away(SMALL, chain.keys[:10])
            assert not Reservation(host, None, SMALL, chain.cut(10), optional=True).slots
            Reservation(host, None, SMALL, chain.cut(0, 10), optional=True)
            return len(Reservation(host, None, SMALL, chain.cut(10), True, optional=True).slots)

    assert asyncio.run(kept()) == 10


def test_with_a_lower_tier_every_save_reaches_it(start_service, open_store, redis):
    service = start_service(host_memory=20 * BLOCK_BYTES, redis_url=redis.url)
    store = open_store(service)
    chains = [store.keys(tokens(16, start)) for start in (0, 1000)]
    for keys, seconds in zip(chains, (600, 3000), strict=True):
        store.advise(keys, return_in=seconds)
        save(store, keys)
    with kvstore.Client(service.address) as router:
        assert router.lookup(keys=chains[1], namespace=store.namespace).num_blocks == 16


def returns_in(folder):
    lessons = Lessons.unpack((folder / POLICY_FILE).read_bytes())
    return round(sum(sum(kind.returned) for kind in lessons.kinds))


def test_the_released_sample_opens():
    assert returns_in(ROOT / "tests/data/disk_v1") == 4


@pytest.mark.parametrize("damaged", [False, True])
def test_what_was_learned_outlives_a_restart(start_service, open_store, scratch, damaged):
    folder = scratch / "disk"
    service = start_service(disk_path=folder, disk_size="8MiB")

    def run():
        wait_for_disk(service)
        with closing(open_store(service)) as store:
            save(store, keys := store.keys(tokens(8)))
            for _ in range(10):
                fetch(store, keys)
        service.process.terminate(), service.process.wait()
        return returns_in(folder)

    first = run()
    if damaged:
        (folder / POLICY_FILE).write_bytes((folder / POLICY_FILE).read_bytes()[:-9])
    service.start()
    assert first >= 9
    assert run() == (first if damaged else 2 * first)
    assert ("cannot be read" in service.log) == damaged
