"""The eviction policies, through the index."""

import random
from collections import OrderedDict
from contextlib import closing
from functools import cache
from itertools import accumulate, combinations, count, takewhile

import pytest

from kvstore.core.advice import read_advice
from kvstore.core.index import Index, Table
from kvstore.core.namespace import Namespace
from kvstore.core.policy import history, learned
from kvstore.core.policy.base import Arrival
from kvstore.core.policy.choice import POLICIES
from kvstore.core.policy.lessons import Lessons
from kvstore.core.policy.odds import Odds, band_of
from kvstore.core.stats import Stats
from kvstore.core.tenants import NO_TENANT
from kvstore.tiers.host.tier import HostTier
from kvstore.tools.plan.replay import NAMES, replay
from kvstore.tools.plan.runs import Runs, as_runs
from support.flood import SLOT, SMALL, serve
from support.traffic import agents, as_keys, chats, paced_agents


def hits(policy, chains, capacity, skip=0, seconds=None):
    return sum(list(replay(policy, as_runs(chains), capacity, seconds))[skip:])


def index_with(policy="default"):
    """Each look at its clock takes a second."""
    return Index(POLICIES[policy](count().__next__), lambda _: None)


def test_the_default_learns_that_long_new_chains_do_not_come_back():
    chains = as_keys(chats(3000))
    assert hits("default", chains, 400) > 1.5 * hits("lru", chains, 400)


def test_it_learns_the_opposite_once_the_traffic_changes():
    draw = random.Random(0)
    documents = [list(range(30 * number, 30 * number + 30)) for number in range(4000)]
    later = []
    for number, document in enumerate(documents[:1500]):
        later += [document, documents[max(number - draw.randint(1, 20), 0)]]
        later += [[10**6 + 3 * (4 * number + n) + at for at in range(3)] for n in range(4)]
    chains = as_keys(chats(3000)) + as_keys(later, 10**7)
    assert hits("default", chains, 900, skip=6000) > hits("lru", chains, 900, skip=6000)


def test_it_keeps_part_of_a_cycle_that_is_too_long_for_lru():
    chains = as_keys([range(8 * (turn % 50), 8 * (turn % 50) + 8) for turn in range(3000)])
    assert hits("lru", chains, 200) == 0
    assert hits("default", chains, 200, skip=2000) > 0.9 * hits("optimal", chains, 200, skip=2000)


@pytest.mark.parametrize("capacity", [700, 1500, 3000])
def test_it_loses_next_to_nothing_where_lru_is_good(capacity):
    chains = as_keys(agents(600, seed=1, at_once=8))
    assert hits("default", chains, capacity) > 0.98 * hits("lru", chains, capacity)


@pytest.mark.parametrize("name", POLICIES)
def test_no_block_goes_before_its_descendants_or_while_pinned_and_none_is_lost(name):
    draw, table, freed = random.Random(0), Table(), []
    index, leases = Index(POLICIES[name](count().__next__), freed.extend), []
    for chain in as_keys(chats(800, at_once=8)):
        if draw.random() < 0.8:
            index.record_request(table, chain)
        index.pin(blocks := table.match(chain))
        for at in range(len(blocks), draw.randint(len(blocks), len(chain))):
            parent = chain[at - 1] if at else None
            blocks.append(index.publish(index.create(0, 1), table, chain[at], parent))
            if draw.random() < 0.3:
                index.touch(blocks[-3:])
        leases.append(blocks)
        if len(leases) > 3:
            index.unpin(leases.pop(draw.randrange(4)))
        while len(table.blocks) > 200:
            victim = index.evict()
            assert victim is freed.pop()
            assert not (victim.pins or table.orphans)
    for blocks in leases:
        index.unpin(blocks)
    while index.evict():
        assert not table.orphans
    assert not table.blocks


def test_an_answer_is_one_cohort_however_it_is_saved_and_its_return_is_counted():
    index, table = index_with(), Table()
    prompt, answer = as_keys([[1, 2, 3], [4, 5, 6, 7]])
    index.record_request(table, prompt)
    for parent, key in zip([None, *prompt, *answer], prompt + answer, strict=False):
        index.touch([index.publish(index.create(0, 1), table, key, parent)])
    (cohort,) = {table.blocks[key].stamp for key in answer}
    assert table.blocks[prompt[-1]].stamp.deeper is cohort
    index.record_request(table, prompt + answer[:3])
    assert sum(cohort.kind.returned) == 0.75


@pytest.mark.parametrize("shared", [0, 2])
def test_blocks_that_are_saved_for_another_engine_stay_until_it_asks(shared):
    index, table = index_with(), Table()

    def save(chain):
        index.pin(blocks := table.match(chain))
        for at in range(len(blocks), len(chain)):
            assert len(table.blocks) < 300 or index.evict()
            parent = chain[at - 1] if at else None
            blocks.append(index.publish(index.create(0, 1), table, chain[at], parent))
        index.touch(blocks)
        index.unpin(blocks)

    def ask(chain):
        index.record_request(table, chain)
        return table.match(chain)

    others, rows = as_keys(chats(1200)), [range(10 * n, 10 * n + 10) for n in range(300)]
    handed = [others[0][:shared] + own for own in as_keys(rows, 10**7)]
    whole = 0
    for number, chain in enumerate(others):
        ask(chain)
        save(chain)
        if number % 4 == 0:
            save(handed[number // 4])
            if number >= 12:
                whole += len(ask(handed[number // 4 - 3])) == shared + 10
    assert whole > 250


def test_one_eviction_does_not_go_over_the_whole_cache():
    """The last blocks of prompts can seem worth more than all that they hang from."""
    index, table = index_with(), Table()
    for chain in as_keys([range(64 * number, 64 * number + 64) for number in range(400)]):
        while len(table.blocks) > 199 * 64:
            index.evict()
            assert len(index._ancestors) <= 2 * 64
        parents = zip([None, *chain], chain, strict=False)
        blocks = [index.publish(index.create(0, 1), table, key, above) for above, key in parents]
        index.touch(blocks)
        index.record_request(table, chain)
        index.unpin(blocks)


@pytest.mark.parametrize(("held", "cohorts"), [(0, 100), (100, 200), (300, 500)])
def test_what_it_remembers_follows_the_tiers_size_within_bounds(monkeypatch, held, cohorts):
    monkeypatch.setattr(history, "MIN_COHORTS", 100)
    monkeypatch.setattr(history, "MAX_COHORTS", 500)
    policy = learned.Learned(count().__next__)
    for chain in as_keys(chats(6000)):
        policy.request(Arrival(0, chain, range(len(chain) + 1), held), [None] * len(chain))
    past = policy._history
    assert sum(map(len, past._bands)) == cohorts
    assert len(policy._expected) + len(policy._expected_before) < 2 * cohorts + 100
    assert policy.guard._lru_cohorts <= held + 4096
    waiting = {cohort for band in past._bands for cohort in band if cohort.away}
    assert waiting == set(past._asked.values())


def test_what_it_remembers_of_saves_is_bounded_though_no_time_passes(monkeypatch):
    monkeypatch.setattr(history, "MIN_COHORTS", 50)
    past = history.History(Odds(), 0)
    for number in range(2000):
        past.add_unasked([b"%d" % number], 1, None, 0)
    assert len(past._unasked) == sum(map(len, past._bands)) == 50


def test_it_goes_by_each_conversations_own_pace():
    seconds, requests = zip(*paced_agents(3000), strict=True)
    ours, lru, best = (hits(name, as_keys(requests), 600, seconds=seconds) for name in NAMES)
    assert ours - lru > 0.7 * (best - lru) > 0.1 * lru


def turncoat(calm, seed):
    """Long documents never return, until suddenly they all do, and the chats stop."""
    draw, chains = random.Random(seed), as_keys(chats(calm, seed))
    later = as_keys([range(30 * number, 30 * number + 30) for number in range(600)], 10**7)
    for number, document in enumerate(later):
        chains += [document, later[max(number - draw.randint(1, 8), 0)]]
    return chains


@pytest.mark.parametrize("calm", [50, 300, 2000])
@pytest.mark.parametrize("capacity", [100, 300, 1000])
def test_at_no_moment_since_a_cold_start_is_it_two_percent_behind_lru(calm, capacity):
    runs = as_runs(turncoat(calm, capacity))
    totals = (accumulate(replay(name, runs, capacity)) for name in ("default", "lru"))
    assert all(ours >= 0.98 * lru for ours, lru in zip(*totals, strict=True))


def test_old_gains_do_not_hide_a_losing_streak():
    chains = turncoat(8000, 0)
    assert hits("default", chains, 300, skip=8000) > hits("lru", chains, 300, skip=8000) - 5 * 300


@pytest.mark.parametrize("return_in", [600, 3600, "never"])
def test_it_stops_following_advice_that_costs_hits(return_in, caplog):
    runs = as_runs(as_keys(chats(4000)))
    advised = sum(replay("default", runs, 400, advice=[read_advice(return_in)] * len(runs)))
    assert advised > sum(replay("lru", runs, 400))
    assert 1 <= len(caplog.records) <= 4


def test_it_goes_on_following_advice_that_is_roughly_right(caplog):
    seconds, requests = zip(*paced_agents(2000), strict=True)
    draw, later, advice = random.Random(0), {}, []
    for now, request in zip(reversed(seconds), reversed(requests), strict=True):
        wait = (
            (later[request[0]] - now) * draw.uniform(0.7, 1.4) if request[0] in later else "never"
        )
        advice.insert(0, read_advice(wait))
        later[request[0]] = now
    runs = as_runs(as_keys(requests))
    advised = sum(replay("default", runs, 600, seconds, advice))
    assert advised > sum(replay("default", runs, 600, seconds))
    assert not caplog.records


def test_what_it_has_learned_serves_another_from_its_first_request(monkeypatch):
    made = []

    def make(clock):
        made.append(policy := learned.Learned(clock))
        if len(made) == 2:
            policy.recall(Lessons.unpack(made[0].lessons().pack()))
        return policy

    monkeypatch.setitem(POLICIES, "default", make)
    hits("default", as_keys(chats(3000)), 400)
    later = as_keys(chats(300, seed=1))
    taught, untaught = hits("default", later, 400), hits("default", later, 400)
    assert taught > 1.15 * untaught


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(5))
def test_runs_give_what_single_blocks_do_when_requests_lack_their_start(name, seed):
    draw = random.Random(seed)
    chains = [chain[draw.choice([0, 0, 3, 5]) :] for chain in as_keys(chats(300, seed))]
    singly = [Runs(chain, list(range(len(chain) + 1))) for chain in chains]
    expected = sum(replay(name, singly, 150))
    assert hits(name, chains, 150) == pytest.approx(expected, rel=0.03 * (name != "optimal"))


def test_keys_that_repeat_leave_no_block_stuck():
    index, table = index_with(), Table()
    a, b, c, d = chain = as_keys([range(4)])[0]
    index.record_request(table, chain)
    blocks = index.publish_all(index.create_all(range(4), 1), table, chain, [None, a, b, c])
    index.touch(blocks + blocks)
    index.unpin(blocks)
    index.record_request(table, [a, a, c])
    assert [index.evict().key for _ in chain] == [d, c, b, a]


def test_a_long_silence_is_caught_up_with_over_many_calls():
    past = history.History(Odds(), 0)
    for number in range(5000):
        past.visit(0, [b"%d" % number], range(2), 0)
    past.add_unwatched(3600)
    assert len(past._bands[0]) > 2000
    for _ in range(100):
        past.add_unwatched(3600)
    assert len(past._bands[band_of(3600)]) == 5000


def hits_of_ranks(policy, seconds, chains, capacity, ranks):
    """Each rank has the same keys in a namespace of its own, and an engine gets their shortest."""
    now, hits = 0, 0
    namespaces = [Namespace({**SMALL.fields, "shard": str(rank)}) for rank in range(ranks)]
    with closing(HostTier(capacity * ranks * SLOT, Stats(), policy, clock=lambda: now)) as host:
        for now, chain in zip(seconds, chains, strict=True):  # noqa: B007
            hits += min(len(host.table(each).match(chain)) for each in namespaces)
            for each in namespaces:
                serve(host, NO_TENANT, chain, each)
    return hits


def test_several_ranks_gain_about_what_one_does():
    chains = as_keys(chats(1000))
    one, four, lru = (
        hits_of_ranks(policy, range(1000), chains, 300, ranks)
        for policy, ranks in (("default", 1), ("default", 4), ("lru", 4))
    )
    assert four - lru > 0.85 * (one - lru) > 0.2 * lru


def leading(chain, held):
    return len(list(takewhile(held.__contains__, chain)))


@pytest.mark.parametrize("capacity", [1, 10, 60, 300])
def test_lru_is_a_plain_lru_that_drops_the_deepest_first(capacity):
    chains, held, expected = as_keys(chats(400)), OrderedDict(), []
    for chain in chains:
        expected.append(leading(chain, held))
        for key in reversed(chain):
            held[key] = held.move_to_end(key) if key in held else None
        while len(held) > capacity:
            held.popitem(last=False)
    assert list(replay("lru", as_runs(chains), capacity)) == expected


@cache
def most_hits(chains, held=()):
    if not chains:
        return 0
    both = sorted({*held, *chains[0]})
    choices = combinations(both, min(3, len(both)))
    return leading(chains[0], held) + max(most_hits(chains[1:], each) for each in choices)


def test_optimal_is_the_best_of_all_choices():
    for seed in range(40):
        draw = random.Random(seed)
        paths = [draw.choices(b"ab", k=draw.randint(1, 3)) for _ in range(9)]
        chains = tuple(tuple(bytes(path[: at + 1]) for at in range(len(path))) for path in paths)
        assert hits("optimal", chains, 3) == most_hits(chains), seed
