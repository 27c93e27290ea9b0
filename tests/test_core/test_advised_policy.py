"""Eviction under callers' advice, on a clock that the test turns."""

import heapq
import random

import pytest

from kvstore.core.advice import read_advice
from kvstore.core.index import Index, Table
from kvstore.core.policy.advised import TRUSTED_SHARE, Advised
from kvstore.core.policy.choice import POLICIES
from support.traffic import as_keys, chats


class Tier:
    def __init__(self, policy, capacity):
        self.now, self.capacity, self.table = 0.0, capacity, Table()
        self.policy = Advised(POLICIES[policy](lambda: self.now), capacity, lambda: self.now)
        self.index = Index(self.policy, lambda _: None)

    def held(self, chain):
        return len(self.table.match(chain))

    def serve(self, chain):
        self.index.record_request(self.table, chain)
        self.index.pin(blocks := self.table.match(chain))
        hit = len(blocks)
        for at in range(hit, len(chain)):
            if len(self.table.blocks) == self.capacity:
                assert self.index.evict()
            parent = chain[at - 1] if at else None
            blocks.append(
                self.index.publish(self.index.create(0, 1), self.table, chain[at], parent)
            )
        self.index.touch(blocks)
        self.index.unpin(blocks)
        return hit

    def advise(self, chain, **advice):
        return self.policy.advise(read_advice(**advice), [(self.table, key) for key in chain])


def chain_of(number, length=10):
    return as_keys([range(length)], 10_000 * number)[0]


@pytest.fixture(params=POLICIES)
def policy(request):
    return request.param


def test_the_chain_that_returns_last_goes_first_and_from_its_tail(policy):
    tier = Tier(policy, 30)
    for number, seconds in enumerate([5, 500, 50]):
        tier.serve(chain_of(number))
        tier.advise(chain_of(number), return_in=seconds)
    tier.serve(chain_of(3, 14))
    assert [tier.held(chain_of(number)) for number in range(3)] == [10, 0, 6]


def test_a_conversation_that_is_over_goes_before_older_ones_but_not_its_shared_start(policy):
    tier, start = Tier(policy, 30), chain_of(9, 4)
    for number in range(2):
        tier.serve(start + chain_of(number))
    tier.advise(start + chain_of(1), return_in="never")
    tier.serve(chain_of(2, 16))
    assert [tier.held(start + chain_of(number)) for number in range(2)] == [14, 4]


@pytest.mark.parametrize("advice", [{"return_in": 60}, {"retain": 60}])
def test_advice_outlasts_a_flood_even_if_it_came_before_the_save(policy, advice):
    tier = Tier(policy, 40)
    tier.index.record_request(tier.table, chain_of(0))
    tier.advise(chain_of(0), **advice)
    for key, parent in zip(chain_of(0), [None, *chain_of(0)], strict=False):
        tier.index.touch(
            [block := tier.index.publish(tier.index.create(0, 1), tier.table, key, parent)]
        )
        tier.index.unpin([block])
    for number in range(1, 50):
        tier.now += 0.1
        tier.serve(chain_of(number))
    assert tier.held(chain_of(0)) == tier.policy.advised_size == 10


def test_a_request_ends_return_in_but_not_retain(policy):
    tier = Tier(policy, 40)
    for number, advice in enumerate([{"return_in": 60}, {"return_in": "never"}, {"retain": 60}]):
        tier.serve(chain_of(number))
        tier.advise(chain_of(number), **advice)
        tier.serve(chain_of(number))
    assert tier.policy.advised_size == 10


@pytest.mark.parametrize("advice", [{"return_in": 0}, {"return_in": 600}, {"retain": 3600}])
def test_callers_who_never_come_back_keep_only_the_trusted_share_of_a_busy_tier(policy, advice):
    tier = Tier(policy, 200)
    for number in range(20):
        tier.serve(chain_of(number))
        tier.advise(chain_of(number), **advice)
    tier.now += 30
    for number in range(20, 120):
        tier.now += 0.1
        tier.serve(chain_of(number))
    assert TRUSTED_SHARE * 200 - 10 < tier.policy.advised_size <= TRUSTED_SHARE * 200


def test_advice_that_is_often_off_by_2x_raises_hits(policy):
    def hits(advises):
        draw, tier, total, given = random.Random(0), Tier(policy, 800), 0, {}
        due = [(0.1 * number, number) for number in range(60)]
        for _ in range(2000):
            tier.now, number = heapq.heappop(due)
            total += tier.serve(chain_of(number, 40))
            pause, error = draw.lognormvariate(2.5, 1), draw.lognormvariate(0, 0.7)
            heapq.heappush(due, (tier.now + pause, number))
            if advises:
                if number in given:
                    tier.policy.withdraw(given[number])
                given[number] = tier.advise(chain_of(number, 40), return_in=pause * error)
        return total

    assert hits(advises=True) > 1.25 * hits(advises=False)


@pytest.mark.parametrize("seed", range(3))
def test_no_block_is_lost_among_pins_advice_and_withdrawals(policy, seed):
    draw, tier, given, leases = random.Random(seed), Tier(policy, 600), [], []
    kinds = [{"return_in": 1}, {"return_in": 90}, {"return_in": "never"}, {"retain": 20}]
    for chain in as_keys(chats(800, at_once=8)):
        tier.now += draw.random()
        chain = chain[:100]
        for step in draw.sample(["serve", "advise", "pin"], draw.randint(1, 3)):
            if step == "serve":
                tier.serve(chain)
            elif step == "advise":
                given.append(tier.advise(chain, **draw.choice(kinds)))
            else:
                leases.append(tier.table.match(chain))
                tier.index.pin(leases[-1])
        if len(given) > 12:
            tier.policy.withdraw(given.pop(draw.randrange(13)))
        if len(leases) > 3:
            tier.index.unpin(leases.pop(draw.randrange(4)))
        assert not tier.table.orphans
    for blocks in leases:
        tier.index.unpin(blocks)
    while tier.index.evict():
        pass
    assert (len(tier.table.blocks), tier.policy.advised_size) == (0, 0)
