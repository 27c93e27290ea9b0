"""The real vllm-router in front of two real engines, each with a service of its own.

Each test runs for both nodes, since a router that knows nothing picks one of them every time.
"""

import itertools
import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from support.servers import Service, wait_until
from support.tiny_llama import TOKEN_BYTES, write_tiny_llama
from support.vllm_router import ENGINE_ENV, ENGINE_FLAGS, VllmRouter, event_source
from support.vllm_server import VllmServer, transfer_config

pytestmark = pytest.mark.timeout(1200)

POOL_TOKENS = 640
LOADED = "vllm:external_prefix_cache_hits_total"
TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}]

_numbers = itertools.count(100)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """There is no Redis, so a chat hits only on the node that computed it."""
    directory = tmp_path_factory.mktemp("r")
    model = write_tiny_llama(directory / "model")
    flags = (*ENGINE_FLAGS, "--max-model-len", POOL_TOKENS - 32)
    sizes = {"model": model, "kv_bytes": POOL_TOKENS * TOKEN_BYTES}
    with ExitStack() as stack:
        services = [stack.enter_context(Service(directory, host_memory="64MiB")) for _ in "ab"]
        engines = []
        for service in services:
            transfer = transfer_config(service=service.address, name="e", prefetch_timeout=20)
            engines.append(VllmServer(directory, transfer, *flags, **sizes, env=ENGINE_ENV))
            stack.push(engines[-1])  # They start side by side.
        for engine in engines:
            engine.__enter__()
        router = stack.enter_context(VllmRouter(directory, engines, "--log-level", "debug"))
        yield SimpleNamespace(router=router, engines=engines, services=services)


def new_chat():
    return [{"role": "system", "content": f"Chat {next(_numbers)}. " + "Be brief. " * 80}]


def say(server, chat, **options):
    """Adds a turn to the chat, and gives the prompt's cached tokens."""
    chat.append({"role": "user", "content": "Go on."})
    body = {"model": server.model, "messages": chat, "max_tokens": 1}
    # With tools, the router can get the tokens only from /render.
    body |= {"tools": TOOLS, "tool_choice": "none"} | options
    reply = json.loads(server.call("POST", "/v1/chat/completions", body))
    chat.append({"role": "assistant", "content": "Yes."})
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def batch_that_announced(engine, token):
    """The number of the batch of KV events in which a block of this token reached host memory."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as replay:
        replay.connect(event_source(engine)["replay_endpoint"])
        replay.send_multipart([b"", bytes(8)])
        while (frames := replay.recv_multipart())[-1]:
            for event in msgspec.msgpack.decode(frames[-1])[1]:
                if event.get("medium") == "CPU" and event.get("token_ids", [])[:2] == [token] * 2:
                    return int.from_bytes(frames[-2])
    return None


def evict(fleet, node):
    """Fills the engine's pool with another prompt, and waits until the router has heard."""
    engine, token = fleet.engines[node], next(_numbers)
    engine.complete([token] * (POOL_TOKENS - 33), 1)
    batch = wait_until(lambda: batch_that_announced(engine, token))
    heard = rf"sequence advanced .*{re.escape(engine.url)} .*\D{batch}\n"
    wait_until(lambda: re.search(heard, fleet.router.log))
    fleet.services[node].wait_for_no_pins()


def loaded(fleet):
    return [engine.metric(LOADED) for engine in fleet.engines]


def assert_returns_to(fleet, node, chat, **options):
    expected = loaded(fleet)
    cached = say(fleet.router, chat, **options)
    assert cached >= 224
    expected[node] += cached
    wait_until(lambda: loaded(fleet) == expected)


@pytest.mark.parametrize("node", [0, 1])
def test_a_chat_returns_to_its_node_after_the_device_has_evicted_it(fleet, node):
    chat = new_chat()
    assert say(fleet.engines[node], chat) == 0
    for _ in range(2):
        evict(fleet, node)
        assert_returns_to(fleet, node, chat)


@pytest.mark.parametrize("node", [0, 1])
def test_a_chat_with_advice_returns_to_its_node_and_the_advice_arrives(fleet, node):
    chat, service = new_chat(), fleet.services[node]
    say(fleet.engines[node], chat)
    evict(fleet, node)
    assert_returns_to(fleet, node, chat, kv_transfer_params={"kvstore": {"return_in": "never"}})
    wait_until(lambda: service.status()["advice"]["accepted"] == 1)


@pytest.mark.parametrize("loser", [0, 1])
def test_a_chat_that_its_node_has_lost_goes_where_it_is_held(fleet, loser):
    chat = new_chat()
    for node in (0, 1):
        say(fleet.engines[node], list(chat))
        evict(fleet, node)
    fleet.services[loser].admin.clear(None, ["host"])
    evict(fleet, loser)
    assert_returns_to(fleet, 1 - loser, chat)


@pytest.mark.parametrize("node", [0, 1])
def test_the_router_learns_of_host_blocks_again_after_a_reset_has_made_it_forget(fleet, node):
    chat, engine = new_chat(), fleet.engines[node]
    say(engine, chat)
    evict(fleet, node)
    engine.forget_device_cache()
    assert say(engine, chat) >= 224
    evict(fleet, node)
    assert_returns_to(fleet, node, chat)
