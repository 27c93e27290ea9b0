"""Data and pipeline parallelism, sleep, a draft model and images, in real engines with Redis."""

import base64
import io
import json
import os
import random
import socket
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from vllm.config import ParallelConfig

from kvstore.client.admin_client import AdminClient
from kvstore.config.tiers import default_write_budget
from kvstore.core.errors import ConfigError
from kvstore.integrations.vllm.replicas import for_replica
from kvstore.integrations.vllm.settings import Settings
from kvstore.tiers.disk.format import BLOCKS_FILE
from kvstore.tools.local_redis import free_port
from support.servers import ROOT, wait_until
from support.tiny_blip import write_tiny_blip
from support.tiny_llama import TOKEN_BYTES, write_tiny_llama
from support.vllm_server import VllmServer, transfer_config

pytestmark = pytest.mark.timeout(600)

PAGE, GIB = 32, 1 << 30
# Each prompt has this many whole blocks, and its answer fills no other.
BLOCKS = 4
HIT = BLOCKS * PAGE
DISK = {"disk_path": "/mnt/a,/mnt/b", "disk_size": "8GiB", "disk_write_budget": "80GiB"}
SLEEPING = ("--worker-cls", "support.vllm_modes.SleepingWorker")


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int

    def again(self, cached):
        """What the same request must get with so many tokens cached."""
        return Answer(self.tokens, pytest.approx(self.logprobs, abs=1e-3), cached)


def ask(engine, prompt, image=None, replica=None):
    """`prompt` is token ids, or the text that goes with an image's URL."""
    body, path = engine.request(prompt, 8, logprobs=0), "/v1/completions"
    if image:
        parts = [{"type": "image_url", "image_url": {"url": image}}]
        parts.append({"type": "text", "text": body.pop("prompt")})
        body |= {"messages": [{"role": "user", "content": parts}], "logprobs": True}
        path = "/v1/chat/completions"
    headers = {"Content-Type": "application/json", "Connection": "close"}
    headers |= {} if replica is None else {"X-data-parallel-rank": str(replica)}
    connection = HTTPConnection("127.0.0.1", engine.port, timeout=300)
    connection.request("POST", path, json.dumps(body), headers)
    with connection.getresponse() as response:
        reply = json.load(response)
    assert response.status == 200, (reply, engine.log[-4000:])
    (choice,), details = reply["choices"], reply["usage"]["prompt_tokens_details"] or {}
    found = choice["logprobs"]
    logprobs = [each["logprob"] for each in found["content"]] if image else found["token_logprobs"]
    return Answer(choice["token_ids"], logprobs, details.get("cached_tokens", 0))


def free_ports(count):
    """The first of so many in a row."""
    while True:
        with suppress(OSError, OverflowError), ExitStack() as stack:
            first = free_port()
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def prompt(number):
    return random.Random(number).choices(range(1000), k=HIT + 5)


def image(colour):
    Image.new("RGB", (40, 40), colour).save(data := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


def replica(rank, size=4, local_size=2, dense=False, **fields):
    """The config as vLLM's engine core leaves it, for the `rank`-th replica on a machine."""
    parallel = ParallelConfig(
        data_parallel_size=size,
        data_parallel_size_local=local_size,
        distributed_executor_backend="mp",
    )
    for name, value in (fields | {"data_parallel_rank_local": rank}).items():
        assert hasattr(parallel, name)
        setattr(parallel, name, value)
    if dense:
        parallel.reconfigure_for_independent_dp_rank()
    return parallel


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def private(scratch, redis):
    """The settings of a private service."""
    address = f"unix://{scratch}/private.sock"
    return {"listen": address, "host_memory": "16MiB", "redis_url": redis.url, "redis_timeout": 60}


@pytest.fixture
def serve(cleanup, scratch):
    def serve(model, *flags, **settings):
        transfer = transfer_config(prefetch_timeout=60, **settings)
        path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        # On a CPU, each replica wants a NUMA node of its own unless this variable exists.
        env = {"VLLM_CPU_SIM_MULTI_NUMA": "0", "PYTHONPATH": path}
        engine = VllmServer(scratch, transfer, *flags, model=model, kv_bytes=1 << 24, env=env)
        return cleanup.enter_context(engine)

    return serve


def wait_for_blocks(redis, count):
    wait_until(lambda: len(redis.first_parts()) == count, 60)


def wait_for_no_pins(admin):
    wait_until(lambda: admin.status()["host"]["pinned_bytes"] == 0, 60)


def empty_host(admin):
    wait_for_no_pins(admin)
    admin.clear(None, ["host"])


def sleep_and_wake(engine):
    engine.call("POST", "/sleep?level=1")
    assert json.loads(engine.call("GET", "/is_sleeping"))["is_sleeping"]
    engine.call("POST", "/wake_up")


def private_services(engine):
    processes = psutil.Process(engine.process.pid).children(recursive=True)
    return [each.pid for each in processes if "kvstore.server.private_main" in each.cmdline()]


def service_metric(port, name, **labels):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", "/metrics", headers={"Connection": "close"})
    with connection.getresponse() as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples]
    (value,) = [s.value for s in samples if (s.name, s.labels) == (name, labels)]
    return value


def test_each_replica_has_its_own_addresses_and_files():
    listen = ["unix:///run/kv.sock", "127.0.0.1:7000", "[::1]:0"]
    files = {"trace_file": "/var/trace.bin", "fixed_weights": True} | DISK
    given = Settings(listen=listen, metrics_listen="127.0.0.1:9400", **files)
    first, third = (for_replica(given, replica(rank, local_size=4)) for rank in (0, 2))
    for name in ("listen", "metrics_listen", "trace_file"):
        assert getattr(first, name) == getattr(given, name)
    assert first.disk_path == (Path("/mnt/a/dp0"), Path("/mnt/b/dp0"))
    assert third.disk_path == (Path("/mnt/a/dp2"), Path("/mnt/b/dp2"))
    assert third.listen == ("unix:///run/kv-dp2.sock", "127.0.0.1:7002", "[::1]:0")
    assert (third.metrics_listen, third.trace_file) == (
        "127.0.0.1:9402",
        Path("/var/trace-dp2.bin"),
    )
    # Some defaults depend on whether a setting was given.
    assert (third.model_fields_set, third.fixed_weights) == (given.model_fields_set, True)


def test_a_lone_engine_and_a_shared_service_keep_their_settings():
    given = Settings(metrics_listen="127.0.0.1:9400", **DISK)
    assert for_replica(given, replica(0, size=1, local_size=1, dense=True)) is given
    given = Settings(service="unix:///run/kv.sock", metrics_listen="127.0.0.1:9400", **DISK)
    assert for_replica(given, replica(1)) is given


@pytest.mark.parametrize(
    ("fields", "shares"),
    [
        ({}, 2),
        ({"dense": True}, 4),
        ({"data_parallel_backend": "ray"}, 4),
        ({"enable_elastic_ep": True, "elastic_ep_max_dp_size": 8}, 8),
        ({"data_parallel_external_lb": True, "local_size": 1}, 1),
    ],
    ids=["experts", "dense", "ray", "elastic", "external"],
)
def test_the_disk_is_divided_by_the_most_replicas_that_the_machine_may_have(fields, shares):
    own = for_replica(Settings(**DISK), replica(0, **fields))
    assert (own.disk_size, own.disk_write_budget) == (8 * GIB // shares, 80 * GIB // shares)


def test_replicas_that_an_offline_script_starts_divide_the_disk(monkeypatch):
    monkeypatch.setenv("VLLM_DP_SIZE", "4")
    assert for_replica(Settings(**DISK), replica(1, size=1, local_size=1)).disk_size == 2 * GIB


@pytest.mark.parametrize("size", [8 * GIB, 8000 * GIB])
def test_replicas_divide_the_default_write_budget(size):
    own = for_replica(Settings(disk_path="/mnt/a", disk_size=size), replica(1))
    assert 2 * own.disk_write_budget == default_write_budget(size)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"listen": "127.0.0.1:7000", "metrics_listen": "127.0.0.1:7001"}, "0 has port 7001"),
        ({"metrics_listen": "127.0.0.1:65535"}, "replica 1 of 2, metrics_listen"),
        ({"disk_path": "/mnt/a", "disk_size": "64KiB"}, "replica 1 of 2, disk_size"),
    ],
)
def test_settings_that_leave_a_replica_no_room_are_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        for_replica(Settings(**given), replica(1))


def test_what_an_earlier_run_left_on_the_disk_is_named(scratch, caplog):
    given = Settings(disk_path=scratch, disk_size="1GiB")
    (scratch / "dp1").mkdir()
    for_replica(given, replica(0))
    assert "delete" not in caplog.text
    (scratch / "dp2").mkdir()
    (scratch / BLOCKS_FILE).touch()
    for_replica(given, replica(0))
    assert f"uses kvstore-v*, dp2 in {scratch}" in caplog.text


def test_data_parallel_replicas_have_a_service_each_and_share_through_redis(
    serve, private, llama, redis, scratch, cleanup
):
    port = free_ports(2)
    settings = {"metrics_listen": f"127.0.0.1:{port}", "trace_file": f"{scratch}/trace"}
    settings |= {"disk_path": f"{scratch}/disk", "disk_size": "64MiB", "disk_write_budget": "2GiB"}
    flags = ("--data-parallel-size", 2, "--api-server-count", 1)
    engine = serve(llama, *flags, name="dp", **private, **settings)
    first = cleanup.enter_context(AdminClient(private["listen"]))
    second = cleanup.enter_context(AdminClient(f"unix://{scratch}/private-dp1.sock"))

    for rank in (0, 1):
        computed = ask(engine, prompt(rank), replica=rank)
        assert computed.cached == 0
        wait_for_blocks(redis, (rank + 1) * BLOCKS)
        assert ask(engine, prompt(rank), replica=1 - rank) == computed.again(HIT)
        assert service_metric(port + 1 - rank, "kvstore_hit_blocks_total", tier="remote") == BLOCKS

    for rank, admin in enumerate((first, second)):
        assert [each.name for each in admin.engines()] == [f"dp_dp{rank}"]
        assert service_metric(port + rank, "kvstore_disk_write_budget_bytes") == GIB
        assert service_metric(port + rank, "kvstore_capacity_bytes", tier="disk") <= 32 << 20
        wait_until((scratch / f"disk/dp{rank}" / BLOCKS_FILE).read_bytes)
    assert sorted(each.name for each in scratch.glob("trace*")) == ["trace", "trace-dp1"]


def test_two_pipeline_stages_with_images_hit_after_a_sleep_with_fixed_weights(
    serve, private, redis, scratch, cleanup
):
    flags = ("--pipeline-parallel-size", 2, "--max-num-seqs", 4, *SLEEPING)
    engine = serve(write_tiny_blip(scratch / "blip"), *flags, fixed_weights=True, **private)
    admin = cleanup.enter_context(AdminClient(private["listen"]))
    (service,), text = private_services(engine), "word " * 60

    def from_redis(colour):
        sleep_and_wake(engine)
        # The scheduler stays attached to the first service, so the workers must too.
        assert private_services(engine) == [service]
        empty_host(admin)
        return ask(engine, text, image(colour))

    red = ask(engine, text, image("red"))
    wait_for_blocks(redis, 2 * BLOCKS)
    assert len(redis.client.hkeys("kvstore:v1:namespaces")) == 2
    blue = from_redis("blue")
    assert (red.cached, blue.cached) == (0, 0)
    assert blue != red.again(0)
    # Saves go on after a sleep.
    wait_for_blocks(redis, 4 * BLOCKS)
    assert from_redis("red") == red.again(HIT)
    assert from_redis("blue") == blue.again(HIT)
    assert admin.status()["remote"]["hit_blocks"] == 4 * BLOCKS


def test_a_draft_model_hits_until_a_sleep_that_may_have_changed_the_weights(
    serve, llama, redis, start_service
):
    draft = {"method": "draft_model", "model": str(llama), "num_speculative_tokens": 3}
    service = start_service(host_memory="16MiB", redis_url=redis.url, redis_timeout=60)
    flags = ("--speculative-config", json.dumps(draft), *SLEEPING)
    engine, admin = serve(llama, *flags, service=service.address), service.admin
    computed = ask(engine, prompt(0))
    assert computed.cached == 0
    wait_for_blocks(redis, BLOCKS)
    engine.forget_device_cache()
    empty_host(admin)
    assert ask(engine, prompt(0)) == computed.again(HIT)
    assert admin.status()["remote"]["read_bytes"] == 2 * HIT * TOKEN_BYTES
    # The draft model is the target, so it guesses wrong only if its own KV is wrong.
    drafted = engine.metric("vllm:spec_decode_num_draft_tokens_total")
    assert engine.metric("vllm:spec_decode_num_accepted_tokens_total") == drafted > 0

    stored = set(redis.client.keys())
    sleep_and_wake(engine)
    assert ask(engine, prompt(0)) == computed.again(0)
    wait_until(lambda: admin.status()["host"]["blocks"] == 2 * BLOCKS)
    engine.forget_device_cache()
    assert ask(engine, prompt(0)) == computed.again(HIT)
    wait_for_no_pins(admin)
    assert set(redis.client.keys()) == stored
