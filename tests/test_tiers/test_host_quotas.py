"""Tenants' quotas in the host tier."""

import random
from collections import Counter

import pytest

import kvstore
from kvstore.core.advice import read_advice
from kvstore.core.policy import by_tenant, history
from kvstore.core.quotas import Quotas
from kvstore.core.stats import Stats
from kvstore.core.tenants import tenant_of
from kvstore.tiers.host.tier import HostTier
from support.blocks import BLOCK_BYTES, fetch, save, tokens, wipe
from support.flood import FLOODER, QUIET, SLOT, SMALL, flooded, hits, namespace_of, serve
from support.traffic import as_keys, chats

HALVES = Quotas(0.5, {})
THIRD = tenant_of("third")
both_policies = pytest.mark.parametrize("policy", ["default", "lru"])


@pytest.fixture
def open_host(cleanup):
    def open_host(blocks, quotas=HALVES, policy="lru"):
        cleanup.callback((host := HostTier(blocks * SLOT, Stats(), policy, quotas)).close)
        return host

    return open_host


def chain_of(tenant, number, length=4):
    return [b"%s %d %d" % (tenant, number, at) for at in range(length)]


def send(host, tenant, numbers, length=4):
    for number in numbers:
        serve(host, tenant, chain_of(tenant, number, length))


def held(host):
    return {tenant: size // SLOT for tenant, size in host.index.size_of_tenant.items()}


def advise(host, chain, **advice):
    return host.policy.advise(read_advice(**advice), [(host.table(SMALL), key) for key in chain])


@pytest.mark.parametrize(
    ("policy", "flood_block", "returning"),
    [("default", SLOT, True), ("lru", SLOT, False), ("lru", 3 * SLOT, False)],
)
def test_beside_a_flood_a_tenant_keeps_the_hits_of_its_share(
    monkeypatch, policy, flood_block, returning
):
    # So short a memory that the flood would empty a shared one.
    monkeypatch.setattr(history, "MIN_COHORTS", 150)
    requests = [(QUIET, chain[2:]) for chain in as_keys(chats(300, at_once=12))]
    flood = list(flooded(requests, 3, namespace_of(flood_block), returning))
    alone = hits(requests, 200, policy)[QUIET]
    assert hits(flood, 400, policy, HALVES)[QUIET] >= 0.9 * alone
    assert hits(flood, 400, policy)[QUIET] < 0.8 * alone


def test_a_tenant_that_gave_back_idle_room_keeps_its_lead_over_lru():
    requests = [(QUIET, chain[2:]) for chain in as_keys(chats(300, at_once=12))]
    quotas = Quotas(0.25, {FLOODER: 0.75})
    beside = hits(list(flooded(requests, 1)), 800, "default", quotas)[QUIET]
    assert beside >= hits(requests, 200, "default")[QUIET] > hits(requests, 200, "lru")[QUIET]


def test_a_flood_does_not_make_the_common_policy_forget_a_small_tenant(open_host, monkeypatch):
    monkeypatch.setattr(by_tenant, "MAX_LEARNERS", 1)
    monkeypatch.setattr(history, "MIN_COHORTS", 30)
    host = open_host(80, Quotas(0.25, {}), "default")
    send(host, FLOODER, [0])
    send(host, QUIET, [0])
    send(host, FLOODER, range(1, 200))
    serve(host, QUIET, next_turn := chain_of(QUIET, 0, length=8))
    assert host.is_promising(host.table(SMALL).blocks[next_turn[5]])


@both_policies
def test_while_nobody_is_over_it_evicts_as_it_would_without_quotas(policy):
    requests = []
    for chain in as_keys(chats(200)):
        tenant = tenant_of(chain[2].hex())
        requests.append((tenant, [tenant + key for key in chain]))
    assert hits(requests, 600, policy, HALVES) == hits(requests, 600, policy)


@both_policies
def test_idle_room_is_used_and_given_back(open_host, policy):
    host = open_host(80, Quotas(0.25, {QUIET: 0.5}), policy)
    send(host, THIRD, range(3))
    send(host, FLOODER, range(40))
    assert held(host) == {THIRD: 12, FLOODER: 68}
    send(host, QUIET, range(40))
    assert held(host) == {THIRD: 12, FLOODER: 28, QUIET: 40}


def test_room_comes_from_the_tenant_who_is_furthest_over(open_host):
    host = open_host(80, Quotas(0.25, {}))
    send(host, THIRD, range(6))
    send(host, FLOODER, range(14))
    send(host, QUIET, range(5))
    assert held(host) == {THIRD: 24, FLOODER: 36, QUIET: 20}


@both_policies
def test_advice_orders_a_tenants_own_blocks_and_wins_it_no_room(open_host, policy):
    host = open_host(160, Quotas(0.9, {FLOODER: 0.1}), policy)
    for number in range(40):
        send(host, FLOODER, [number])
        advise(host, chain_of(FLOODER, number), retain=3600)
    send(host, QUIET, [0])
    advise(host, chain_of(QUIET, 0), retain=3600)
    send(host, QUIET, range(1, 100))
    assert held(host) == {FLOODER: 16, QUIET: 144}
    advise(host, chain_of(QUIET, 99), return_in="never")
    send(host, QUIET, [100])
    assert [len(host.table(SMALL).match(chain_of(QUIET, n))) for n in (0, 99)] == [4, 0]


def test_a_tenant_that_has_pinned_its_share_gets_no_more(open_host):
    host = open_host(80)
    send(host, QUIET, range(10))
    slots = [host.reserve(SMALL, tenant=FLOODER) for _ in range(41)]
    assert (slots.pop(), held(host)) == (None, {QUIET: 40})

    def yield_one(tenant):
        host.release([slots.pop()])
        return tenant == FLOODER

    host.yield_pins_of = yield_one
    assert host.reserve(SMALL, tenant=FLOODER) and held(host) == {QUIET: 40}


def test_a_tiny_share_leaves_room_to_work_in_until_the_pins_go(open_host):
    host = open_host(160, Quotas(1, {FLOODER: 0.001}))
    send(host, QUIET, range(40))
    send(host, FLOODER, [0], length=50)
    assert held(host) == {QUIET: 150, FLOODER: 10}
    host.index.pin(pinned := host.table(SMALL).match(chain_of(FLOODER, 0, 50)))
    send(host, QUIET, [40])
    host.release(pinned)
    send(host, QUIET, range(41, 44))
    assert held(host) == {QUIET: 160}


def test_a_pinned_tail_does_not_shield_its_chain(open_host):
    host = open_host(80)
    send(host, QUIET, [0])
    send(host, FLOODER, [0], length=76)
    host.index.pin(host.table(SMALL).match(chain_of(FLOODER, 0, 76))[-1:])
    send(host, QUIET, range(1, 10))
    assert held(host) == {QUIET: 40, FLOODER: 40}


def test_a_chain_longer_than_the_share_evicts_its_own_blocks_or_none(open_host):
    host = open_host(80)
    send(host, QUIET, range(10))
    send(host, FLOODER, [0], length=40)
    host.index.pin(host.table(SMALL).match(chain_of(FLOODER, 0, 40))[-1:])
    assert not host.reserve(SMALL, spare_ancestors=True, tenant=FLOODER)
    assert host.reserve(SMALL, tenant=FLOODER) and held(host) == {QUIET: 40, FLOODER: 39}


def test_a_large_block_does_not_clear_out_another_tenants_neighbours(open_host):
    host = open_host(80)
    for number in range(40):
        send(host, QUIET, [number], length=1)
        send(host, FLOODER, [number], length=1)
    assert not host.reserve(namespace_of(4 * SLOT), tenant=FLOODER)
    assert held(host) == {QUIET: 40, FLOODER: 40}


def test_only_the_largest_tenants_have_a_policy_that_learns(open_host, monkeypatch):
    monkeypatch.setattr(by_tenant, "MAX_LEARNERS", 1)
    host = open_host(400, policy="default")
    learners = host.index._by_tenant._learners
    send(host, THIRD, range(20))
    send(host, QUIET, range(35))
    assert list(learners) == [THIRD]
    send(host, QUIET, range(35, 150))
    send(host, THIRD, range(20, 50))
    assert (list(learners), held(host)) == ([QUIET], {THIRD: 200, QUIET: 200})


@both_policies
@pytest.mark.parametrize("seed", range(2))
def test_no_block_and_no_tenant_is_lost_track_of(open_host, monkeypatch, policy, seed):
    monkeypatch.setattr(by_tenant, "MAX_LEARNERS", 2)
    draw, host = random.Random(seed), open_host(128, Quotas(0.2, {QUIET: 0.5}), policy)
    index, leases, given = host.index, [], []
    for step in range(500):
        tenant = draw.choice([QUIET, FLOODER, THIRD, tenant_of(str(step // 3))])
        # Now and then with another's keys, as a caller who makes its own may.
        owner = QUIET if draw.random() < 0.1 else tenant
        chain = chain_of(owner, draw.randrange(12), draw.randint(1, 12))
        namespace = namespace_of(draw.choice([SLOT, SLOT, 3 * SLOT]))
        serve(host, tenant, chain, namespace)
        if draw.random() < 0.2:
            leases.append(host.table(namespace).match(chain)[draw.randrange(3) :])
            index.pin(leases[-1])
        if draw.random() < 0.2:
            given.append(advise(host, chain + chain_of(QUIET, 0), retain=draw.choice([0, 60])))
        if len(leases) > 2:
            host.release(leases.pop(draw.randrange(3)), used=draw.random() < 0.5)
        if len(given) > 8:
            host.policy.withdraw(given.pop(draw.randrange(9)))
        if draw.random() < 0.005:
            index.clear(host.table(namespace))
        used = Counter()
        listed = [block for table in host.tables.values() for block in table.blocks.values()]
        for block in set(listed).union(*leases):
            used[block.tenant] += block.size
        assert dict(index._used) == dict(used)
    for blocks in leases:
        host.release(blocks)
    # Each way of choosing a victim must reach every block.
    while victim := (index.choose_victim() if seed else next_of_any_tenant(index)):
        index.remove(victim)
    for chain in given:
        host.policy.withdraw(chain)
    assert host.used_bytes == 0
    assert not (index._over or index._over_without_leaves or index._ancestors.of)
    assert not (host.policy._tenant_of or host.policy._ranking_of or host.policy._size_of)
    assert index._by_tenant._own == index._by_tenant._learners


def next_of_any_tenant(index):
    return next(filter(None, map(index._leaf_of, list(index.size_of_tenant))), None)


@pytest.mark.parametrize("private", [False, True])
def test_a_flood_through_a_real_service(start_service, open_store, private):
    settings = {"host_memory": 32 * BLOCK_BYTES, "tenant_share": 0.25}
    shares = {kvstore.tenant_id("quiet"): 0.5}
    if private:
        store = open_store(tenant_shares=shares, **settings)
    else:
        flag = ",".join(f"{name}={share}" for name, share in shares.items())
        store = open_store(start_service(tenant_shares=flag, **settings))

    def flood(prompts):
        for prompt in prompts:
            save(store, store.keys(tokens(4, prompt), salt="flooder"))

    flood(range(10))
    quiet = [store.keys(tokens(4, prompt), salt="quiet") for prompt in range(4)]
    for keys in quiet:
        save(store, keys)
    flood(range(10, 30))
    wipe(store)
    assert [fetch(store, keys).from_host for keys in quiet] == [4] * 4
