"""A real two-node vLLM. test_sharing.py runs this in a network namespace of its own."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvstore
from support.servers import Service, wait_until
from support.vllm_server import VllmServer, transfer_config

pytestmark = pytest.mark.timeout(800)

ADDRESSES = "10.77.0.1", "10.77.0.2"


@pytest.fixture
def on_far_machine(cleanup):
    """What runs a command there. It has another network, host name and monotonic clock."""
    assert Path("/proc/self/uid_map").read_text().split()[2] == "1", "run test_sharing.py instead"
    holder = subprocess.Popen(["unshare", "--net", "--uts", "sleep", "infinity"])
    cleanup.callback(holder.wait)
    cleanup.callback(holder.kill)
    wait_until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
    there = ["nsenter", "--net", "--uts", "--target", str(holder.pid)]
    veth = f"ip link add wire type veth peer name wire netns {holder.pid}"
    subprocess.run(veth.split(), check=True)
    for where, address in zip(([], there), ADDRESSES, strict=True):
        script = f"ip link set lo up; ip addr add {address}/24 dev wire; ip link set wire up"
        subprocess.run([*where, "sh", "-ec", script], check=True)
    subprocess.run([*there, "hostname", "far"], check=True)
    return [*there, "unshare", "--time", "--monotonic", "1000000", "--kill-child"]


def prompt(number):
    return random.Random(number).choices(range(1000), k=200)


def test_one_engine_on_two_machines(on_far_machine, start_redis, scratch, cleanup):
    redis = start_redis(f"bind 127.0.0.1 {ADDRESSES[0]}", "protected-mode no")
    url = f"redis://{ADDRESSES[0]}:{redis.port}"
    near, far = nodes = [
        cleanup.enter_context(Service(scratch, runner=where, redis_url=url, host_memory="16MiB"))
        for where in ([], on_far_machine)
    ]
    folder = os.environ["TINY_MODEL"]

    def start(number, where, *flags):
        flags += ("--tensor-parallel-size", 2, "--nnodes", 2, "--node-rank", number)
        flags += ("--master-addr", ADDRESSES[0])
        env = {"VLLM_HOST_IP": ADDRESSES[number], "GLOO_SOCKET_IFNAME": "wire"}
        env["KVSTORE_SERVICE"] = nodes[number].address
        options = {"model": folder, "kv_bytes": 1 << 24, "python": (*where, sys.executable)}
        transfer = transfer_config(name=("wide", "ignored")[number], prefetch_timeout=20)
        return VllmServer(scratch, transfer, *flags, env=env, **options)

    cleanup.push(start(1, on_far_machine, "--headless"))
    engine = cleanup.enter_context(start(0, []))

    def forget(*tiers):
        engine.forget_device_cache()
        for node in tiers:
            node.admin.clear(None, ["host"])

    answers = [engine.logprobs(prompt(number))[:2] for number in range(4)]
    wait_until(lambda: len(redis.first_parts()) == 4 * 2 * 6)
    tokens, logprobs = answers[0][0], pytest.approx(answers[0][1], abs=1e-3)
    forget(near, far)
    assert engine.logprobs(prompt(0)) == (tokens, logprobs, 192)
    assert [node.status()["remote"]["hit_blocks"] for node in nodes] == [6, 6]

    forget(near, far)
    done = far.admin.prefetch(prompt(0), engine="wide", tier="device", timeout=30).result()
    assert (done.tier, done.num_tokens) == ("device", 192)
    assert engine.logprobs(prompt(0)) == (tokens, logprobs, 192)
    assert engine.metric("vllm:prefix_cache_hits_total") == 192

    # Only the far machine lacks the fourth block.
    forget(near, far)
    (namespace,) = far.admin.engines()[0].namespace_ids
    seed = far.admin.engines()[0].hash_seed
    key = kvstore.block_keys(prompt(0), 32, "sha256", seed)[3]
    redis.lose(namespace, key)
    assert engine.logprobs(prompt(0)) == (tokens, logprobs, 96)

    for node in (far, near):
        forget()
        with ThreadPoolExecutor(4) as callers:
            running = callers.map(lambda number: engine.complete(prompt(number))[0], range(4))
            node.kill()
            assert list(running) == [each[0] for each in answers]
        forget()
        assert engine.logprobs(prompt(0)) == (tokens, logprobs, 0)
        node.start()
        wait_until(lambda: forget() or engine.complete(prompt(0)) == (tokens, 192), 60)
