"""With quotas, no tenant takes another's share of the disk or of its write budget."""

import random

import pytest

from kvstore.core.quotas import Quotas
from kvstore.core.tenants import NO_TENANT, tenant_name, tenant_of
from kvstore.tiers.disk import allowances, limits
from kvstore.tiers.disk.allowances import Allowances
from kvstore.tiers.disk.budget import Budget
from kvstore.tiers.disk.format import ENTRY_BYTES, PAGE
from support.disks import Chain, open_disk
from test_tiers.test_disk import capacity, folders, in_loop  # noqa: F401

ANN, BOB, FLOODER = map(tenant_of, ("ann", "bob", "flooder"))


def pages_by_tenant(tier):
    return {tenant: nbytes // PAGE for tenant, nbytes in tier.bytes_by_tenant().items()}


async def fill(tier, tenant, first_name, chains, length=10):
    written = [Chain(first_name + at, length, tenant=tenant) for at in range(chains)]
    for chain in written:
        assert await chain.write(tier) == {}
    return written


async def anns_hits(tier, flood):
    """Ann asks for prompts of uneven popularity. The flooder writes `flood` blocks after each."""
    chance = random.Random(0)
    prompts = [Chain(name, chance.randint(2, 10), tenant=ANN) for name in range(40)]
    hits = 0
    for turn, prompt in enumerate(chance.choices(prompts, [1 / n for n in range(2, 42)], k=100)):
        hits += (hit := len(await prompt.read(tier)))
        if hit < len(prompt.keys):
            await prompt.write(tier, hit)
        if flood:
            await Chain(100 + turn, flood, tenant=FLOODER).write(tier)
    return hits


@in_loop
async def test_beside_a_flooder_a_tenant_keeps_the_hits_of_its_share_alone(scratch):
    async with open_disk(scratch / "alone", "512KiB") as tier:
        alone, its_pages = await anns_hits(tier, 0), capacity(tier)
    async with open_disk(scratch / "unprotected") as tier:
        unprotected, share = await anns_hits(tier, 50), its_pages / capacity(tier)
    shares = {tenant_name(ANN): share, tenant_name(FLOODER): 1 - share}
    async with open_disk(scratch / "shared", tenant_shares=shares) as tier:
        protected = await anns_hits(tier, 50)
    print(f"hits: {alone} alone, {protected} with quotas, {unprotected} without")
    assert protected >= 0.9 * alone > 2 * unprotected


@pytest.mark.parametrize("restart", [False, True])
@in_loop
async def test_idle_room_is_lent_and_taken_back_oldest_first(folders, restart):  # noqa: F811
    async def check(tier):
        size = capacity(tier)
        bobs = await fill(tier, BOB, 200, 5)
        anns_last = await fill(tier, ANN, 300, 1)
        assert pages_by_tenant(tier) == {ANN: 30, BOB: 50, NO_TENANT: size - 80}
        assert all([len(await each.held(tier)) == 10 for each in (*anns, *bobs, *anns_last)])
        held = [len(await each.held(tier)) for each in floods]
        assert held[0] == 0 and held == sorted(held)

    async with open_disk(folders, tenant_share=0.25) as tier:
        anns, floods = await fill(tier, ANN, 1, 2), await fill(tier, NO_TENANT, 100, 30)
        assert pages_by_tenant(tier) == {ANN: 20, NO_TENANT: capacity(tier) - 20}
        if not restart:
            await check(tier)
    if restart:
        async with open_disk(folders, tenant_share=0.25) as tier:
            await check(tier)


@in_loop
async def test_a_chain_longer_than_its_share_keeps_its_head_and_evicts_no_other(scratch):
    async with open_disk(scratch, tenant_share=0.5) as tier:
        await fill(tier, ANN, 1, 10)
        room = capacity(tier) - 100
        refused = await Chain(99, 200, tenant=FLOODER).write(tier)
        assert refused == dict.fromkeys(range(room, 200), "no_room")
        assert pages_by_tenant(tier) == {ANN: 100, FLOODER: room}


@in_loop
async def test_if_nobody_is_over_a_share_the_oldest_chain_goes(scratch):
    async with open_disk(scratch, tenant_share=0.5) as tier:
        chains = [(await fill(tier, tenant_of(str(at)), at, 1))[0] for at in range(30)]
        held = [len(await each.held(tier)) for each in chains]
        assert held == sorted(held) and sum(held) == capacity(tier)


@in_loop
async def test_shares_hold_when_entries_run_out_before_pages(scratch, monkeypatch):
    monkeypatch.setattr(limits, "most_blocks", lambda _: 100)
    async with open_disk(scratch, tenant_share=0.5) as tier:
        await fill(tier, ANN, 1, 4), await fill(tier, FLOODER, 100, 12)
        assert pages_by_tenant(tier) == {ANN: 40, FLOODER: 60}


@in_loop
async def test_random_traffic_keeps_the_counts_true(folders):  # noqa: F811
    chance = random.Random(0)
    tenants = [NO_TENANT, *(tenant_of(str(at)) for at in range(12))]
    chains = [
        Chain(name, chance.randint(1, 8), chance.choice([PAGE, 5 * PAGE]), chance.choice(tenants))
        for name in range(80)
    ]
    for _ in range(2):
        async with open_disk(folders, tenant_share=0.05) as tier:
            for turn, chain in enumerate(chance.choices(chains, k=70)):
                await chance.choice([chain.write, chain.write, chain.read])(tier)
                if turn == 20:
                    await tier.erase_tenants({chain.tenant})
            expected = dict.fromkeys(tenants, 0)
            for chain in chains:
                held = await chain.read(tier)
                assert held == list(range(len(held)))
                expected[chain.tenant] += len(held) * len(chain.data[0])
            assert tier.bytes_by_tenant() == {x: size for x, size in expected.items() if size}
            assert tier.counts["evicted_blocks"] and not tier.counts["checksum_failures"]


@pytest.mark.parametrize(
    ("settings", "floods", "anns"),
    [
        ({}, 150, 0),
        ({"tenant_share": 0.5}, 75, 75),
        ({"tenant_share": 0.1}, 75, 15),
        ({"tenant_share": 0.25, "tenant_shares": {tenant_name(ANN): 0.75}}, 37, 112),
    ],
)
@in_loop
async def test_a_flooder_leaves_others_their_part_of_the_budget(scratch, settings, floods, anns):
    budget = 200 * (PAGE + ENTRY_BYTES)
    async with open_disk(scratch, "4MiB", disk_write_budget=budget, **settings) as tier:
        for name, (tenant, written) in enumerate({FLOODER: floods, ANN: anns}.items()):
            refused = await Chain(name, 200, tenant=tenant).write(tier)
            assert refused == dict.fromkeys(range(written, 200), "write_budget")


def test_a_heavy_writer_is_remembered_for_a_day_among_many_light_ones(monkeypatch):
    monkeypatch.setattr(allowances, "_TENANTS_AN_HOUR", 4)
    hours = [1000]
    quotas = Quotas(1.0, {FLOODER: 0.1})
    allowed = Allowances(quotas, [Budget(1000)], lambda: hours[0] * 3600)
    allowed.spend(FLOODER, 75)
    for at in range(100):
        allowed.spend(tenant_of(str(at)), 1)
    hours[0] = 1024
    assert not allowed.allows(FLOODER, 1, lambda: False)
    assert allowed.allows(FLOODER, 25, lambda: True)
    assert not allowed.allows(FLOODER, 26, lambda: True)
    hours[0] = 1025
    assert allowed.allows(FLOODER, 75, lambda: False)
