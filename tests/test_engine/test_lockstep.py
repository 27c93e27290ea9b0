"""Ranks that each run the scheduler, here on threads, each with a service of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvstore
from kvstore.config.connector import ConnectorSettings
from kvstore.core.address import Address
from kvstore.core.keys import read_keys
from kvstore.engine.groups import make_groups
from kvstore.engine.lockstep_store import LockstepStore
from kvstore.engine.placement import Machine
from kvstore.engine.weights import Weights
from support.servers import wait_until

SPAN = read_keys(kvstore.block_keys(range(16 * 8)))[0]


class Ranks:
    def __init__(self, services, cleanup, group, **settings):
        self._numbers, self._barrier = {}, threading.Barrier(len(services), timeout=30)
        self.calls, self.stores, self.layers, self.weights = 0, [], [], []
        for rank, service in enumerate(services):
            config = ConnectorSettings(service=service.address, drain_timeout=1, **settings)
            spec = kvstore.KVSpec(
                model="m",
                revision="1",
                num_layers=2,
                dtype="float32",
                tp_rank=rank,
                tp_size=len(services),
                groups=[kvstore.LayerGroup(layers=[0, 1], **group)],
            )
            self.layers.append([torch.rand(16, 16, 4) for _ in range(2)])
            self.weights.append(Weights(False, lambda: None))
            groups = make_groups(spec, config, self.layers[-1], "any")
            place = Address.parse(service.address), Machine(rank, (rank,))
            store = LockstepStore(spec, config, "e", groups, *place, self.weights[-1], self._least)
            store.start()
            cleanup.callback(store.close)
            self.stores.append(store)

    def each(self, action):
        with ThreadPoolExecutor(len(self.stores)) as pool:
            return list(pool.map(action, self.stores))

    def save(self, *positions):
        for store, wanted in zip(self.stores, positions, strict=True):
            for at in wanted:
                wait_until(store.save({0: (SPAN.cut(at, at + 1), [at])}).done)
            store.core.flush(5)

    def agree(self):
        def until_ready(store):
            store.requests.add("r", 0, SPAN, 0)
            while not store.requests.is_ready("r"):
                store.requests.step()
            return store.requests.hit("r")

        return self.each(until_ready)

    def _least(self, numbers):
        self._numbers[threading.get_ident()] = numbers
        self.calls += self._barrier.wait() == 0
        least = list(map(min, zip(*self._numbers.values(), strict=True)))
        if self._barrier.wait() == 0:
            self._numbers = {}
        self._barrier.wait()
        return least


@pytest.fixture
def services(start_service):
    return [start_service(), start_service()]


@pytest.mark.parametrize(
    ("group", "saved", "hit"),
    [
        ({}, (range(8), range(5)), 5),
        ({"recurrent": True}, ([1, 3, 7], [1, 5]), 2),
        ({"recurrent": True}, ([3], [5]), 0),
        ({"sliding_window": 33}, (range(8), [2, 3, 6]), 4),
    ],
)
def test_ranks_pin_and_load_the_longest_hit_that_all_have(group, saved, hit, services, cleanup):
    ranks = Ranks(services, cleanup, group)
    ranks.save(*saved)
    assert list(map(len, ranks.agree())) == [hit, hit]
    for store, layers, service in zip(ranks.stores, ranks.layers, services, strict=True):
        if hit:
            service.kill()  # What has been promised needs no service.
            store.queue_load("r", {0: (hit - 1, [15])})
            assert store.finish_loads(store.start_loads())
            assert all(torch.equal(layer[15], layer[hit - 1]) for layer in layers)
        else:
            service.wait_for_no_pins()


def test_a_rank_that_alone_has_new_weights_promises_nothing(services, cleanup):
    ranks = Ranks(services, cleanup, {})
    ranks.save(range(8), range(8))
    assert ranks.agree() == [range(8), range(8)]
    ranks.weights[1].reset()
    ranks.each(LockstepStore.follow_weights)
    assert not ranks.stores[1].requests.hit("r")
    assert not any(ranks.agree())


def test_a_step_makes_one_collective_call_however_many_requests_wait(services, cleanup):
    ranks = Ranks(services, cleanup, {}, prefetch_timeout=60, service_timeout=60)
    for service in services:
        service.freeze()

    def ask(store):
        for name in map(str, range(20)):
            store.requests.add(name, 0, SPAN, 0)
        return [store.requests.is_ready(name) for name in map(str, range(20))]

    assert not any(any(ready) for ready in ranks.each(ask))
    ranks.calls = 0
    ranks.each(lambda store: (store.requests.step(), store.requests.is_ready("7")))
    assert ranks.calls == 1
    for service in services:
        service.thaw()
