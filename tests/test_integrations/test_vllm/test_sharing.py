"""Real engines that differ in their folder, their tensor-parallel size and their machines."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.servers import wait_until
from support.tiny_llama import write_tiny_llama
from support.vllm_server import VllmServer, transfer_config

pytestmark = pytest.mark.timeout(900)

COMMIT = "c0" * 20


def prompt(number):
    return random.Random(number).choices(range(1000), k=200)


def test_two_workers_and_one_share_from_a_folder_and_the_hubs_cache(
    service, start_service, redis, scratch, cleanup
):
    folder, repository = write_tiny_llama(scratch / "models"), scratch / "hub/models--org--tiny"
    shutil.copytree(folder, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    other = start_service(redis_url=redis.url)

    def start(node, *flags, **options):
        settings = {"store_tp_size": 2, "training_run": "ppo", "prefetch_timeout": 20}
        transfer = transfer_config(service=node.address, **settings)
        engine = VllmServer(scratch, transfer, *flags, kv_bytes=1 << 24, **options)
        cleanup.push(engine)
        return engine

    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(scratch / "hub")}
    two = start(service, "--tensor-parallel-size", 2, model=folder)
    one = start(other, model="org/tiny", env=offline)
    for engine in (two, one):
        engine.__enter__()

    def check_that_it_hits(writer, reader, tokens):
        stored = len(redis.first_parts())
        answer, logprobs, cached = writer.logprobs(tokens)
        assert cached == 0
        wait_until(lambda: len(redis.first_parts()) == stored + 2 * 6)
        assert reader.logprobs(tokens) == (answer, pytest.approx(logprobs, abs=1e-3), 192)

    check_that_it_hits(two, one, prompt(0))
    check_that_it_hits(one, two, prompt(1))
    assert other.admin.lookup(prompt(0), model="org/tiny").num_blocks == 6
    assert "0 of 1 blocks" in other.cli("why", "--text", "word " * 40).stdout

    for engine in (two, one):
        engine.call("POST", "/pause")
        engine.call("POST", "/update_weight_version", {"new_version": "1"})
        engine.call("POST", "/resume")
    check_that_it_hits(two, one, prompt(0))
    (namespace, _) = other.admin.engines()[0].namespace_ids
    assert json.loads(redis.client.hget("kvstore:v1:namespaces", namespace))["weights"] == "ppo/1"


def test_one_engine_on_two_machines(scratch):
    """Each machine is a network namespace, which only a process inside the first can reach."""
    alone = ["unshare", "--user", "--map-root-user", "--net"]
    if not shutil.which("ip") or subprocess.run([*alone, "true"], check=False).returncode:
        pytest.skip("this needs iproute2 and unprivileged namespaces")
    tests = Path(__file__).with_name("inside_two_machines.py")
    command = [*alone, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    env = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "TINY_MODEL": str(write_tiny_llama(scratch / "tiny")),
    }
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
