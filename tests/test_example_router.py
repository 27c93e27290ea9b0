"""examples/router.py picks the right node. test_vllm/test_endpoints.py gives it chats."""

import json
import runpy
import subprocess
import sys

import pytest

from support.blocks import save, tokens, wipe
from support.faulty_server import FaultyServer
from support.servers import ROOT, wait_until

ROUTER = ROOT / "examples/router.py"


def route(prompt, *nodes):
    command = [sys.executable, ROUTER, "org/tiny", prompt, *nodes]
    return subprocess.run(command, capture_output=True, text=True)


def as_text(token_ids):
    return ",".join(map(str, token_ids))


def test_among_services_on_one_redis_the_nearest_tier_wins(open_store, start_service, redis):
    services = [start_service(redis_url=redis.url) for _ in range(3)]
    _, in_host, on_device = stores = [
        open_store(service, name=name)
        for service, name in zip(services, ("remote", "host", "device"), strict=True)
    ]
    for store in (in_host, on_device):
        save(store, store.keys(tokens(8)))
    wipe(in_host)
    for service, store in zip(services, stores, strict=True):
        assert service.admin.lookup(tokens(8), engine=store.name).num_blocks == 8
    prompt, addresses = as_text(tokens(9)), [each.address for each in services]
    assert route(prompt, *addresses).stdout.startswith("send it to device: 128 tokens")
    assert route(prompt, *addresses[:2]).stdout.startswith("send it to host: 128 tokens")
    # Only the winner is warmed.
    assert services[1].admin.lookup(tokens(8), engine="host").device_blocks == 8
    assert services[0].admin.lookup(tokens(8), engine="remote").host_blocks == 0


def test_a_busy_node_loses_its_lead(open_store, start_service, start_redis):
    slow_redis = start_redis()
    busy, idle = start_service(redis_url=slow_redis.url, redis_timeout=60), start_service()
    for service, name, num_blocks in ((busy, "busy", 8), (idle, "idle", 4)):
        store = open_store(service, name=name)
        save(store, store.keys(tokens(num_blocks)))
    arguments = as_text(tokens(8)), busy.address, idle.address
    assert route(*arguments).stdout.startswith("send it to busy:")
    slow_redis.freeze()
    busy.admin.prefetch(tokens(8, 1), engine="busy", timeout=60)
    wait_until(lambda: busy.status()["prefetches"]["running"])
    done = route(*arguments)
    assert (done.stdout.startswith("send it to idle:"), done.stderr) == (True, "")


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        ((10, 10, 10, 0), (0, 0, 100, 0)),
        ((0, 100, 100, 0), (100, 0, 0, 0)),
        ((100, 0, 0, 3), (0, 0, 100, 0)),
        ((0, 0, 100, 0), (100, 0, 0, 2)),
    ],
)
def test_length_tier_and_load_are_weighed_together(worse, better):
    score = runpy.run_path(str(ROUTER))["score"]
    names = ("device_blocks", "host_blocks", "num_blocks", "load")
    worse, better = (dict(zip(names, each, strict=True), block_size=16) for each in (worse, better))
    assert score(worse) < score(better)


def test_a_node_that_fails_is_left_out_and_bad_input_is_named(
    open_store, service, scratch, cleanup
):
    open_store(service, name="working")
    broken = cleanup.enter_context(FaultyServer({"/v1/kvstore/lookup": (503, "its service died")}))
    done = route(as_text(tokens(2)), broken.url, service.address)
    assert done.stdout.startswith("send it to working:")
    assert done.stderr.startswith(f"leaving out {broken.url}")
    (chat := scratch / "chat.json").write_text(json.dumps({"messages": []}))
    for arguments, message in (
        ((chat, broken.url), "no node that answers"),
        ((chat, service.address), "give its URL"),
        (("1,two", service.address), "neither token ids nor a request's file"),
    ):
        done = route(*arguments)
        assert (done.returncode, message in done.stderr.splitlines()[-1]) == (1, True)
        assert "Traceback" not in done.stderr
