"""Ranks on several machines: real services, relays and TCP, around the stand-in model."""

import random
import socket
import time

import pytest

from support.servers import wait_until
from support.vllm_layers import SHAPES, attention, window
from support.vllm_scheduler import BLOCK_BYTES, prompt


@pytest.fixture
def nodes(service, start_service, redis):
    return [service, start_service(redis_url=redis.url)]


def leave_in_redis(nodes):
    for node in nodes:
        node.admin.clear(None, ["host"])


def machines_of(engine):
    return engine.scheduler.connector._scheduler._attachment


@pytest.mark.parametrize("shape", ["latent", "windows", "hybrid"])
def test_each_machine_keeps_what_its_own_ranks_need(shaped, start_service, shape):
    near, far = start_service(), start_service()
    engine = shaped([near, near, far, far], shape, {"is_async": True})
    assert [engine.hit(prompt(230)), engine.hit(prompt(230))] == [0, 224]
    assert near.status()["host"]["blocks"] == far.status()["host"]["blocks"]
    assert "4/4, 2 elsewhere" in far.cli("status").stdout
    far.admin.clear(None, ["host"])
    assert near.admin.lookup(prompt(230), engine=engine.name).num_blocks == 0
    assert engine.hit(prompt(230)) == 0
    near.wait_for_no_pins()
    far.wait_for_no_pins()


@pytest.mark.parametrize(("layers", "hit"), [([attention()], 3 * 16), ([window(20)], 3 * 16)])
def test_the_hit_is_the_longest_that_all_can_serve(patient, nodes, redis, layers, hit):
    engine = patient(nodes, layers=layers)
    request = engine.add(prompt(130))
    engine.run()
    leave_in_redis(nodes)
    # With a window of two blocks: the far machine has up to 7, then the near 5, then the far 3.
    for node, positions in zip(nodes, ([5], [3, 7]), strict=True):
        (namespace,) = node.admin.engines()[0].namespace_ids
        for key in (request.block_hashes[at] for at in positions):
            redis.lose(namespace, key)
    assert engine.hit(prompt(130)) == hit
    for node in nodes:
        node.wait_for_no_pins()


@pytest.mark.parametrize("asked", [0, 1])
@pytest.mark.parametrize("shape", ["latent", "windows"])
def test_a_hint_to_either_machine_warms_both(shaped, nodes, looping, asked, shape):
    loop, engine = looping(lambda: shaped(nodes, shape))
    loop.call(engine.hit, prompt(230))
    router, chain = nodes[asked].admin, {"engine": engine.name, "timeout": 20}
    for tier in ("host", "device"):
        loop.call(engine.forget_device)
        leave_in_redis(nodes)
        assert router.lookup(prompt(230), **chain).host_blocks == 0
        job = router.prefetch(prompt(230), tier=tier, **chain)
        done = job.result()
        assert (done.tier, done.num_tokens, done.reason) == (tier, 224, "complete")
        found = nodes[1 - asked].admin.lookup(prompt(230), **chain)
        assert (found.host_blocks, found.device_blocks) == (14, 14 * (tier == "device"))
        job.release()
        for node in nodes:
            node.wait_for_no_pins()
    request = loop.call(engine.add, prompt(230))
    loop.call(engine.run)
    assert (engine.began_at[request.request_id], engine.loaded) == (224, set())


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_losing_either_service_is_a_miss_until_it_is_back(patient, nodes, lost, fault):
    engine = patient(nodes, service_timeout=0.3)
    engine.hit(prompt(100))
    getattr(nodes[lost], fault)()
    assert engine.hit(prompt(100)) == 0
    router, chain = nodes[1 - lost].admin, {"engine": engine.name, "timeout": 2}
    assert router.lookup(prompt(100), **chain).num_blocks == 0
    assert router.prefetch(prompt(100), tier="host", **chain).result().num_blocks == 0
    nodes[lost].start() if fault == "kill" else nodes[lost].thaw()
    wait_until(lambda: engine.hit(prompt(100)) == 96)


def test_a_promise_outlasts_a_broken_connection(patient, nodes):
    engine, far = patient(nodes), nodes[1]
    engine.hit(prompt(100))
    engine.forget_device()
    request = engine.add(prompt(100))
    while not (plan := engine.scheduler.schedule()).kv_connector_metadata.loads:
        engine.scheduler.update_from_output(plan, engine.execute(plan))
    old = machines_of(engine).link
    old.links[1]._channel._socket.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: machines_of(engine).link not in (None, old))
    assert far.status()["host"]["pinned_bytes"] > 0
    engine.scheduler.update_from_output(plan, engine.execute(plan))
    engine.run()
    assert engine.began_at[request.request_id] == 96
    far.wait_for_no_pins()


def test_the_budget_counts_what_a_machine_pins_past_the_hit(patient, start_service):
    near, far = start_service(), start_service()
    engine = patient([near, far], max_promised=60 * BLOCK_BYTES)
    prompts = [prompt(16, 99) + prompt(305, number) for number in range(6)]
    for each in prompts:
        engine.hit(each)
    far.admin.clear(None, ["host"])
    engine.hit(prompts[0][:17])
    engine.forget_device()
    admission = engine.scheduler.connector._scheduler._admission
    for each in prompts:
        waiting = admission.get(engine.add(each).request_id)
        wait_until(lambda: (waiting.lease or waiting.hint).reason)  # noqa: B023
        admission.end_step()
    assert 0 < admission._charged <= 60 * BLOCK_BYTES
    assert near.status()["host"]["pinned_bytes"] <= 60 * BLOCK_BYTES


def test_the_relay_serves_nobody_without_its_secret(patient, nodes):
    engine = patient(nodes)
    relay = engine.workers[1].get_handshake_metadata().relay
    with socket.create_connection((relay.host, relay.port), 30) as stranger:
        stranger.sendall(b"\xff" * 48)
        assert stranger.recv(100) == b""
    assert [engine.hit(prompt(100)), engine.hit(prompt(100))] == [0, 96]


def test_every_request_ends_rightly_while_services_die_and_connections_break(patient, nodes):
    engine = patient(nodes, layers=SHAPES["windows"]["layers"], options={"is_async": True})
    rng, requests = random.Random(0), []
    for turn in range(6):
        wait_until(lambda: machines_of(engine).link)
        engine.forget_device()
        requests += [engine.add(prompt(rng.randrange(60, 200), n % 4), 3) for n in range(8)]
        for _ in range(rng.randrange(2, 8)):
            engine.step()
        if turn % 3 == 2:
            machines_of(engine).last_link.links[1]._channel._socket.shutdown(socket.SHUT_RDWR)
        elif turn:
            nodes[turn % 2].kill()
            nodes[turn % 2].start()
        engine.run()
        time.sleep(0.5)
    assert [request.num_output_tokens for request in requests] == [3] * 48
    assert engine.loaded
