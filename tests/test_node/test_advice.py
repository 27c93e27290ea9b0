"""Advice on when a conversation returns, through a real service."""

import math

import pytest

import kvstore
from kvstore.v1 import cache_pb2
from support.blocks import BLOCK_BYTES, fetch, leave_in_redis, save, tokens, wipe
from support.servers import wait_until


@pytest.fixture
def store(open_store, service):
    return open_store(service)


@pytest.fixture(params=["Store", "Client"])
def advise(request):
    def advise(service, store, keys, **advice):
        accepted = service.status()["advice"]["accepted"]
        if request.param == "Store":
            store.advise(keys, **advice)
        else:
            service.admin.advise(keys=keys, engine=store.name, **advice)
        wait_until(lambda: service.status()["advice"]["accepted"] > accepted)

    return advise


def test_blocks_come_back_from_redis_to_the_device(service, store, advise):
    leave_in_redis(store, service, keys := store.keys(tokens(8)))
    advise(service, store, keys, return_in=1)
    wait_until(lambda: store.lookup(keys).device_blocks == 8)
    assert service.status()["advice"]["host_bytes"] == 8 * BLOCK_BYTES  # That was not its return.
    assert fetch(store, store.keys(tokens(10))).from_device == 8
    service.wait_for_no_pins()


@pytest.mark.parametrize("return_in", [600, "never"])
@pytest.mark.parametrize("on_device", [False, True])
def test_only_its_own_next_turn_ends_advice(service, store, advise, return_in, on_device):
    save(store, keys := store.keys(tokens(5)))
    advise(service, store, keys, return_in=return_in)
    if not on_device:
        wipe(store)
    fetch(store, store.keys(tokens(4) + tokens(2, 1)))
    assert service.status()["advice"]["active"] == 1
    fetch(store, store.keys(tokens(7)))
    assert service.status()["advice"]["active"] == 0


@pytest.mark.parametrize("advice", [{"return_in": 600}, {"return_in": "never"}, {"retain": 600}])
def test_a_retained_system_prompt_outlasts_advice_on_its_chats(service, store, advise, advice):
    save(store, chat := store.keys(tokens(7)))
    advise(service, store, chat[:4], retain=600)
    advise(service, store, chat, **advice)
    assert service.status()["advice"]["host_bytes"] == 7 * BLOCK_BYTES
    advise(service, store, chat, retain=0)
    wait_until(lambda: service.status()["advice"]["active"] == 1)
    assert service.status()["advice"]["host_bytes"] == 4 * BLOCK_BYTES


def test_a_repeated_retain_replaces_itself(service, store, advise):
    for _ in range(3):
        advise(service, store, store.keys(tokens(4)), retain=600)
    assert service.status()["advice"]["active"] == 1


def test_the_prompts_that_advice_keeps_count_against_its_memory(service, store):
    for prompt in range(60):
        salt = "s" * (3 << 20)
        service.admin.advise(tokens(1, prompt), engine=store.name, salt=salt, return_in=600)
    assert service.status()["advice"]["active"] == 128 // 3


def test_a_distant_return_moves_nothing_and_pins_nothing(service, store, advise):
    leave_in_redis(store, service, keys := store.keys(tokens(8)))
    advise(service, store, keys, return_in=600)
    status = service.status()
    assert (status["advice"]["active"], status["host"]["pinned_bytes"]) == (1, 0)
    assert store.lookup(keys).host_blocks == 0


@pytest.mark.parametrize(
    ("advice", "held"), [({"return_in": 600}, 4), ({"retain": 600}, 4), ({"retain": 0}, 0)]
)
def test_advised_blocks_outlast_newer_ones(start_service, open_store, advise, advice, held):
    service = start_service(host_memory=20 * BLOCK_BYTES, eviction_policy="lru")
    store = open_store(service)
    save(store, keys := store.keys(tokens(4)))
    advise(service, store, keys, retain=600)
    advise(service, store, keys, **advice)
    for prompt in range(1, 12):
        save(store, store.keys(tokens(4, prompt)))
    wipe(store)
    assert fetch(store, keys).num_blocks == held


def test_a_conversation_that_is_over_makes_room_first(start_service, open_store, advise):
    service = start_service(host_memory=12 * BLOCK_BYTES, eviction_policy="lru")
    store = open_store(service)
    chains = [store.keys(tokens(4, prompt)) for prompt in range(4)]
    for keys in chains[:3]:
        save(store, keys)
    advise(service, store, chains[2], return_in="never")
    save(store, chains[3])
    held = [service.admin.lookup(keys=keys, engine=store.name).host_blocks for keys in chains]
    assert held == [4, 4, 0, 4]


def test_later_advice_replaces_that_on_its_prefix(service, store, advise):
    for length in (4, 6, 8):
        advise(service, store, store.keys(tokens(length)), return_in=600)
    assert service.status()["advice"]["active"] == 1


def test_only_so_much_advice_is_kept(service, store):
    save(store, keys := store.keys(tokens(1)))
    store.advise(keys, retain=3600)
    for prompt in range(1, 4200):
        store.advise(store.keys(tokens(1, prompt)), return_in="never")
    wait_until(lambda: service.status()["advice"]["accepted"] == 4200)
    advice = service.status()["advice"]
    assert (advice["active"], advice["host_bytes"]) == (4096, BLOCK_BYTES)


def test_advice_outlives_its_engine(service, open_store):
    with open_store(service, name="a") as first:
        leave_in_redis(first, service, keys := first.keys(tokens(8)))
        service.admin.advise(keys=keys, engine="a", return_in=1)
    wait_until(lambda: service.status()["host"]["blocks"] == 8)
    assert "Traceback" not in service.log


@pytest.mark.parametrize("value", [-1, 3601, math.nan, math.inf, True, "5", "soon", [1], 2**2000])
@pytest.mark.parametrize("name", ["return_in", "retain"])
def test_a_bad_value_is_refused_in_python(name, value):
    with pytest.raises(ValueError, match="from 0 to 3600"):
        kvstore.Client("127.0.0.1:1").advise([1], engine="a", **{name: value})


@pytest.mark.parametrize(
    "advice", [{}, {"never": False}, {"return_in_seconds": math.nan}, {"retain_seconds": 1e9}]
)
def test_a_bad_value_is_refused_in_grpc(service, store, advice):
    prompt, target = {"token_ids": tokens(2)}, {"engine": store.name}
    request = cache_pb2.AdviseRequest(target=target, prompt=prompt, advice=advice)
    with pytest.raises(ValueError, match=r"return_in|retain"):
        service.admin._call(service.admin._cache.Advise, request)


def test_an_erasure_ends_that_tenants_advice(start_service, open_store):
    service = start_service()
    store = open_store(service)
    for salt in ("ann", "bob", None):
        store.advise(store.keys(tokens(4), salt), return_in=600)
    wait_until(lambda: service.status()["advice"]["active"] == 3)
    assert service.cli("erase", "--salt", "ann").returncode == 0
    assert service.status()["advice"]["active"] == 2
