"""One service for many engines, through their deaths and its own."""

import dataclasses
import gc
import os
import signal
import socket
import stat
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import kvstore
from kvstore.wire import framing
from support.blocks import BLOCK_BYTES, SPEC, fetch, outcome, save, tokens, wipe
from support.servers import Engine, run_cli, wait_until, within


def test_engines_share_through_a_service_and_services_through_redis(
    cleanup, open_store, service, start_service, redis
):
    writer = cleanup.enter_context(Engine("a", {"service": service.address}))
    assert writer("save(store, keys(8))") == {"dropped": 0, "pending": 0}
    neighbour = open_store(service, name="b")
    assert [engine.name for engine in service.admin.engines()] == ["a", "b"]
    assert fetch(neighbour, neighbour.keys(tokens(8))).from_host == 8
    far = open_store(start_service(redis_url=redis.url))
    assert fetch(far, far.keys(tokens(8))).from_remote == 8


def test_a_killed_engines_leases_and_half_written_blocks_come_back(cleanup, open_store, service):
    engine = cleanup.enter_context(Engine("a", {"service": service.address}))
    engine("save(store, keys(4)), wipe(store)")
    # From here on its copies hang, one holding a lease and one a reservation.
    engine("setattr(store._core.groups[0].mover, 'copy', lambda *_, **__: time.sleep(600))")
    engine("store.prefetch(keys(4), timeout=60), save(store, keys(3, 1), flush=False)")
    wait_until(lambda: service.status()["host"]["pinned_bytes"] == 7 * BLOCK_BYTES)
    reader = open_store(service)
    assert reader.lookup(reader.keys(tokens(3, 1))).num_blocks == 0
    child = engine("os.fork() or time.sleep(600)")
    cleanup.callback(os.kill, child, signal.SIGKILL)
    engine.kill()
    service.wait_for_no_pins()
    status = service.status()
    assert (status["host"]["used_bytes"], status["writes"]["queued_bytes"]) == (4 * BLOCK_BYTES, 0)
    restarted = open_store(service, name="a")
    assert fetch(restarted, restarted.keys(tokens(4))).from_host == 4
    save(restarted, restarted.keys(tokens(3, 1)))
    assert fetch(reader, reader.keys(tokens(3, 1))).from_host == 3


def test_a_private_service_ends_with_an_engine_that_is_killed(cleanup):
    engine = cleanup.enter_context(Engine("a", {}))
    path = engine("store.address").removeprefix("unix://")
    (private,) = psutil.Process(engine.process.pid).children()
    engine.kill()

    def ended():
        with suppress(psutil.NoSuchProcess):
            return private.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(ended)
    assert not os.path.exists(os.path.dirname(path))


def test_a_private_service_that_dies_is_started_again(open_store, redis):
    others = set(psutil.Process().children())
    store = open_store(redis_url=redis.url)
    keys = store.keys(tokens(4))
    save(store, keys)
    wipe(store)
    (private,) = set(psutil.Process().children()) - others
    private.kill()
    wait_until(lambda: not store.attached)
    wait_until(lambda: store.attached)
    assert fetch(store, keys).from_remote == 4


def test_the_service_can_be_killed_five_times(open_store, service, scratch):
    store = open_store(service)
    keys = store.keys(tokens(4))
    save(store, keys)
    boots, files, descriptors = set(), set(scratch.iterdir()), psutil.Process().num_fds()
    for _ in range(5):
        boots.add(service.status()["boot_id"])
        service.kill()
        wipe(store)
        with within(1):
            assert outcome(store, keys, timeout=30) == (0, "miss")
            assert save(store, store.keys(tokens(2, 1))).dropped == 2
        service.start()
        wait_until(lambda: store.attached)
        assert fetch(store, keys).from_remote == 4
    assert len(boots) == 5
    assert set(scratch.iterdir()) == files
    assert psutil.Process().num_fds() <= descriptors + 2


def test_a_frozen_service_means_misses_within_their_deadlines(open_store, service):
    store = open_store(service, blocks=8, service_timeout=0.3)
    keys = store.keys(tokens(4))
    save(store, keys)
    wipe(store)
    service.freeze()
    with within(2):
        save(store, store.keys(tokens(8, 1)), flush=False)
        assert outcome(store, keys, timeout=0.2)[0] == 0
        assert store.lookup(keys).num_blocks == 0
        store.allocate(8).release()
    wait_until(lambda: not store.attached)
    with within(1):
        assert outcome(store, keys, timeout=30) == (0, "miss")
        assert store.flush(30).dropped == 8
    service.thaw()
    wait_until(lambda: store.attached)
    assert fetch(store, keys).from_host == 4
    service.wait_for_no_pins()


def test_an_engine_can_start_before_its_service(open_store, service):
    service.kill()
    with pytest.raises(kvstore.UnavailableError, match="kvstore serve"):
        open_store(service)
    store = open_store(service, require_service=False)
    assert outcome(store, store.keys(tokens(2))) == (0, "miss")
    service.start()
    wait_until(lambda: store.attached)
    assert save(store, store.keys(tokens(2))).dropped == 0


def test_an_engine_can_find_the_service_by_its_tcp_address(start_service):
    service = start_service(also=["127.0.0.1:0"])
    config = kvstore.CacheConfig(service=service.tcp, num_gpu_blocks_override=2)
    with kvstore.Store(SPEC, config, "tcp") as store:
        assert save(store, store.keys(tokens(2))).dropped == 0


@pytest.mark.parametrize("redis_answers", [True, False])
def test_sigterm_drains_writes_for_a_bounded_time(
    open_store, start_service, redis, proxy, redis_answers
):
    service = start_service(redis_url=proxy.url, drain_timeout=2, redis_timeout=60)
    store = open_store(service)
    proxy.bytes_a_second = 150_000
    if not redis_answers:
        redis.freeze()
    save(store, store.keys(tokens(10)), flush=False)
    wait_until(lambda: service.status()["host"]["blocks"] == 10)
    service.process.terminate()
    assert service.process.wait(6) == 0
    assert not list(service.path.parent.glob("*.sock*"))
    if redis_answers:
        assert len(redis.client.keys("*:0")) == 10
    else:
        assert "not written to Redis" in service.log


def test_a_hint_that_a_clear_cuts_short_pins_nothing(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, redis_timeout=60, hint_ttl=600)
    store = open_store(service, name="a")
    save(store, store.keys(tokens(2)))
    redis.freeze()
    job = service.admin.prefetch(tokens(4), engine="a", tier="host", timeout=30)
    wait_until(lambda: service.status()["host"]["pinned_bytes"])
    service.admin.clear(None, ["host"])
    assert (job.result().num_blocks, job.reason) == (0, "cancelled")
    assert service.status()["host"]["used_bytes"] == 0


def test_memory_moves_to_the_model_in_use(open_store, start_service):
    service = start_service(host_memory=24 * BLOCK_BYTES)
    small = open_store(service)
    large = open_store(service, dataclasses.replace(SPEC, model="large", num_layers=6))
    for prompt, (store, fits) in enumerate([(small, 24), (large, 8), (small, 24)]):
        keys = store.keys(tokens(fits, prompt))
        assert save(store, keys).dropped == 0
        wipe(store)
        assert fetch(store, keys).from_host == fits == store.config.num_cpu_blocks
        assert service.status()["host"]["used_bytes"] == 24 * BLOCK_BYTES


def test_the_budget_is_exact_and_the_service_is_small(start_service):
    service = start_service(host_memory="1.1GiB")
    budget = int(1.1 * 2**30)
    assert service.status()["host"]["capacity_bytes"] == budget
    process = psutil.Process(service.process.pid)
    assert budget < process.memory_info().rss < budget + 150e6
    assert not any("torch" in mapping.path for mapping in process.memory_maps())


def test_a_budget_over_the_machines_memory_is_refused(scratch):
    done = run_cli("serve", "--listen", scratch / "s", "--host-memory", "900TiB")
    assert done.returncode == 1
    assert done.stderr.startswith("error: host_memory is 900 TiB, but the")
    assert not list(scratch.iterdir())


def test_a_second_service_on_the_same_socket_or_port_fails_clearly(
    start_service, open_store, scratch
):
    service = start_service(also=["127.0.0.1:0"])
    (scratch / "file").write_text("mine")
    for address, message in (
        (service.address, "another service is listening"),
        (service.tcp, "Address already in use"),
        (scratch / "file", "not a socket"),
    ):
        done = run_cli("serve", "--listen", address)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert message in done.stderr
    assert (scratch / "file").read_text() == "mine"
    assert open_store(service).attached


def test_the_sockets_are_closed_to_other_users(start_service):
    for settings, mode in (({}, 0o600), ({"socket_mode": "660"}, 0o660)):
        service = start_service(**settings)
        for path in (service.path, f"{service.path}.arena"):
            assert stat.S_IMODE(os.stat(path).st_mode) == mode


def test_attaching_says_why_it_cannot(open_store, service, monkeypatch):
    open_store(service, name="taken")
    with pytest.raises(kvstore.ConflictError, match="name of its own"):
        open_store(service, name="taken")
    with pytest.raises(kvstore.ConfigError, match="host_memory is 4 MiB"):
        open_store(service, block_size=16384, blocks=1)
    with pytest.raises(ValueError, match="printable"):
        open_store(service, name="a\nb")
    monkeypatch.setattr(framing, "PROTOCOL", 2)
    assert open_store(service).attached, "a newer engine speaks the older protocol"
    monkeypatch.setattr(framing, "OLDEST_PROTOCOL", 2)
    with pytest.raises(kvstore.ConflictError, match=r"protocols 1 to 1.*upgrade the service"):
        open_store(service)


def test_junk_on_the_engine_socket_harms_nobody(open_store, service):
    store = open_store(service)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(f"{service.path}.arena")
        sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
        wait_until(lambda: "malformed" in service.log)
    assert save(store, store.keys(tokens(2))).dropped == 0


def test_an_engine_that_is_refused_after_a_restart_tries_again_slowly(open_store, service, caplog):
    store, tries = open_store(service), []
    store._core.on_arena = lambda *_: tries.append(1)
    service.kill()
    service.command += ["--host-memory", "4KiB"]
    service.start()
    wait_until(lambda: "one block takes 8 KiB" in caplog.text)
    time.sleep(0.5)
    assert (len(tries), store.attached) == (1, False)


def test_the_old_arena_goes_without_the_garbage_collector(open_store, start_service, cleanup):
    def arenas():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "/memfd:" in line}

    service, before = start_service(), arenas()
    store = open_store(service, service_timeout=30)
    (old,) = arenas() - before
    gc.disable()
    cleanup.callback(gc.enable)
    service.freeze()
    save(store, store.keys(tokens(4)), flush=False)
    time.sleep(0.3)  # Until it waits for room.
    service.kill()
    wait_until(lambda: old not in arenas(), 3)
