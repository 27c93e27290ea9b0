"""What a scheduler is promised for its waiting requests, with a real service and no engine."""

import pickle
import threading

import pytest

import kvstore
from kvstore.core.address import Address
from kvstore.core.keys import Span
from kvstore.core.session import Identity
from kvstore.engine import admission as admission_module
from kvstore.engine.admission import Admission
from kvstore.engine.attachment import Attachment
from kvstore.engine.groups import make_groups
from kvstore.engine.pace import LEAST_WAIT, Pace
from kvstore.engine.placement import Machine
from kvstore.engine.rank_store import RankStore
from kvstore.engine.shards import Shards
from support.blocks import BLOCK_BYTES, SPEC, check, leave_in_redis, save, tokens, wipe
from support.servers import wait_until

SEATS = 8


@pytest.fixture
def service(start_service, redis):
    return start_service(redis_url=redis.url, redis_timeout=60, max_prefetches=SEATS, hint_ttl=3600)


@pytest.fixture
def store(open_store, service):
    return open_store(service, name="engine")


@pytest.fixture
def shards(store):
    return Shards([(0, 0, store._core.namespace)], [0])


@pytest.fixture
def admit(cleanup, service, shards):
    def admit(patience=60, budget=None):
        address, lock = Address.parse(service.address), threading.Condition()
        attachment = Attachment(kvstore.CacheConfig(), Identity("engine", 1), address, lock)
        attachment.start()
        cleanup.callback(attachment.close)
        admission = Admission(attachment, Pace(patience, fixed=True), budget)
        admission.use(shards)
        return admission

    return admit


def span(store, prompt, blocks=8):
    return Span(list(store.keys(tokens(blocks, prompt))))


def promise(admission, waiting):
    """Steps as a scheduler does, until there is an answer."""

    def step():
        admission.end_step()
        return admission.ready(waiting) is not None

    wait_until(step)
    return admission.ready(waiting)


def test_the_budget_goes_to_the_queues_head_and_comes_back(admit, store, service):
    for prompt in range(3):
        save(store, span(store, prompt).keys)
    admission = admit(budget=12 * BLOCK_BYTES)
    first, late, urgent = (
        admission.add(str(prompt), 0, span(store, prompt), priority)
        for prompt, priority in enumerate([0, 0, -1])
    )
    assert promise(admission, first) == 8
    wait_until(lambda: late.hint.reason and urgent.hint.reason)
    admission.end_step()
    assert [admission.ready(each) for each in (late, urgent)] == [None, None]
    admission.drop("0")
    assert (promise(admission, urgent), admission.ready(late)) == (8, None)
    admission.drop("2")
    assert promise(admission, late) == 8
    admission.drop("1")
    service.wait_for_no_pins()


def test_a_hint_that_was_refused_is_not_taken_for_a_miss(admit, store, service, redis):
    leave_in_redis(store, service, span(store, 1).keys)
    save(store, span(store, 2).keys)
    admission = admit(budget=8 * BLOCK_BYTES)
    assert promise(admission, admission.add("first", 0, span(store, 2), 0)) == 8
    redis.freeze()
    crowd = [service.admin.prefetch(tokens(1, 10 + n), engine="engine") for n in range(SEATS)]
    wait_until(lambda: service.status()["prefetches"]["running"] == SEATS)
    waiting = admission.add("second", 0, span(store, 1), 0)
    assert wait_until(lambda: waiting.hint.reason) == "capacity"
    redis.thaw()
    assert [job.result().num_blocks for job in crowd] == [0] * SEATS
    admission.drop("first")
    assert promise(admission, waiting) == 8


def test_a_queues_hints_end_with_their_engine(admit, store, service):
    for prompt in range(2):
        save(store, span(store, prompt).keys)
    admission = admit(budget=8 * BLOCK_BYTES)
    _, waiting = (admission.add(str(prompt), 0, span(store, prompt), 0) for prompt in range(2))
    wait_until(lambda: waiting.hint.reason)
    assert service.status()["host"]["pinned_bytes"] == 16 * BLOCK_BYTES
    admission._attachment.close()
    service.wait_for_no_pins()


def test_a_request_over_the_budget_is_still_served_alone(admit, store):
    save(store, span(store, 0).keys)
    admission = admit(budget=BLOCK_BYTES)
    assert promise(admission, admission.add("a", 0, span(store, 0), 0)) == 8


def test_when_patience_ends_a_request_gets_what_host_memory_has(admit, store, service, redis):
    leave_in_redis(store, service, span(store, 0).keys)
    save(store, span(store, 0, blocks=3).keys)
    redis.freeze()
    admission = admit(patience=0.2)
    waiting = admission.add("a", 0, span(store, 0), 0)
    wait_until(lambda: waiting.lease.num_blocks)
    assert admission.ready(waiting) is None
    assert promise(admission, waiting) == 3


def test_in_a_stall_only_so_many_requests_are_put_off(admit, store, redis, monkeypatch):
    monkeypatch.setattr(admission_module, "_STALL_SECONDS", -1)
    monkeypatch.setattr(admission_module, "_MOST_PUT_OFF", 2)
    redis.freeze()
    admission = admit()
    queue = [admission.add(str(prompt), 0, span(store, prompt), 0) for prompt in range(4)]
    assert list(map(admission.ready, queue)) == [None, None, 0, 0]


def test_nothing_is_promised_from_a_service_that_has_gone(admit, store, service):
    save(store, span(store, 0).keys)
    admission = admit()
    waiting = admission.add("a", 0, span(store, 0), 0)
    assert promise(admission, waiting) == 8
    service.kill()
    wait_until(lambda: admission.ready(waiting) == 0)


def test_patience_is_the_time_to_compute_unless_loading_has_been_slower():
    pace = Pace(longest=5, fixed=False)
    assert pace.patience(1000) == 5
    pace.prefill.add(1000, 1.0)
    assert [pace.patience(count) for count in (1, 2000, 10**6)] == [LEAST_WAIT, 2, 5]
    pace.load.add(1000, 3.0)
    assert pace.patience(2000) == LEAST_WAIT


def test_a_pickled_ticket_loads_a_promised_hit_on_a_rank(admit, store, service, shards, cleanup):
    save(store, keys := span(store, 0).keys)
    wipe(store)
    config = kvstore.CacheConfig()
    rank, groups = RankStore(), make_groups(SPEC, config, store.layers, "any")
    place = Address.parse(service.address), Machine(0, (0,))
    rank.open(SPEC, config, "rank", groups, (store._core.namespace,), *place, steps_in_flight=1)
    cleanup.callback(rank.close)
    admission = admit()
    waiting = admission.add("a", 0, Span(keys), 0)
    assert promise(admission, waiting) == 8
    ticket = shards.ticket(waiting.lease, 0, range(2, 8), lambda _, at: list(range(20, 28))[at])
    rank.load("a", pickle.loads(pickle.dumps(ticket)), for_hint=False)
    rank.finish_copies()
    assert (rank.take_loads(for_hint=True), rank.take_loads(for_hint=False)) == ({}, {"a": True})
    check(store, keys[2:], range(22, 28))
