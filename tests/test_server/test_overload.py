"""The service refuses what it cannot serve, early, and goes on serving the rest."""

import asyncio
from contextlib import ExitStack, closing

import grpc
import pytest

import kvstore
from kvstore.client.calls import chain_fields
from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.turns import Place
from kvstore.node import hints, targets
from kvstore.node import node as node_module
from kvstore.node.fetch import Query
from kvstore.node.node import Node
from kvstore.server.intake import Intake
from kvstore.tiers.lower import open_lower_tier
from kvstore.v1 import blocks_pb2, blocks_pb2_grpc, cache_pb2
from support.servers import wait_until

FIELDS = {"block_bytes": "64", "block_size": "16", "hash_algo": "xxhash", "hash_seed": ""}
NAMESPACE = FIELDS | {"model": "m"}
LOOKUP = "/kvstore.v1.CacheService/Lookup"


def test_a_flood_of_long_lookups_is_refused_and_short_ones_are_served(
    cleanup, start_service, redis
):
    service = start_service(redis_url=redis.url, redis_timeout=600)
    service.admin.put([bytes(64)], range(16), namespace=NAMESPACE)
    redis.freeze()
    keys = [number.to_bytes(16) for number in range(50_000)]
    chain = chain_fields(None, keys=keys, namespace=NAMESPACE)
    request = cache_pb2.LookupRequest(**chain, timeout_seconds=600).SerializeToString()
    lookup = cleanup.enter_context(grpc.insecure_channel(service.address)).unary_unary(LOOKUP)
    calls = [lookup.future(request, timeout=600) for _ in range(60)]
    admitted = (24 << 20) // len(request)
    wait_until(lambda: sum(call.done() for call in calls) == 60 - admitted, 60)
    assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert service.admin.lookup(range(16), namespace=NAMESPACE).num_blocks == 1
    redis.thaw()
    assert sum(call.code() is grpc.StatusCode.OK for call in calls) == admitted
    assert lookup(request, timeout=60)


def test_a_reader_that_stalls_pins_one_block_and_can_go_on(cleanup, start_service):
    service = start_service(host_memory="32MiB")
    namespace = NAMESPACE | {"block_bytes": str(1 << 20)}
    blocks = [bytes([number]) * (1 << 20) for number in range(32)]
    assert service.admin.put(blocks, range(512), namespace=namespace).dropped == 0
    unbuffered = [("grpc.http2.bdp_probe", 0)]
    channel = cleanup.enter_context(grpc.insecure_channel(service.address, unbuffered))
    request = blocks_pb2.GetRequest(**chain_fields(range(512), namespace=namespace))
    stream = blocks_pb2_grpc.BlockServiceStub(channel).Get(request)
    pieces = [next(stream)]
    assert service.status()["host"]["pinned_bytes"] <= 3 << 20
    wait_until(lambda: service.status()["host"]["pinned_bytes"] == 1 << 20)
    pieces += stream
    assert [(piece.index, piece.data) for piece in pieces] == list(enumerate(blocks))
    service.wait_for_no_pins()


def test_a_request_larger_than_the_budget_gets_in_alone():
    intake = Intake()
    with intake.admit(60 << 20), pytest.raises(kvstore.LimitError), ExitStack() as stack:
        stack.enter_context(intake.admit(2 << 20))


def test_junk_and_endless_names_are_refused(cleanup, start_service):
    service = start_service()
    lookup = cleanup.enter_context(grpc.insecure_channel(service.address)).unary_unary(LOOKUP)
    endless = cache_pb2.LookupRequest(target={"model": "m" * 5000}).SerializeToString()
    for request, words in ((b"\xff", "malformed"), (endless, "at most 4096 characters")):
        with pytest.raises(grpc.RpcError, match=words):
            lookup(request, timeout=30)


def test_namespaces_cost_a_call_nothing_and_are_bounded(monkeypatch):
    monkeypatch.setattr(node_module, "_NAMESPACE_BUDGET", 4000 * 1024)

    async def run():
        with closing(Node(kvstore.CacheConfig(host_memory="1MiB"), open_lower_tier)) as node:
            visited, sweep = [], node.forget_idle_namespaces
            node.forget_idle_namespaces = lambda: visited.append(len(node.host.tables)) or sweep()

            async def fill():
                for number in range(4000):
                    namespace = Namespace(FIELDS | {"model": str(number)})
                    targets.namespace_target(node, namespace)
                    (await node.reserve(namespace, Span([bytes(16)]))).commit()

            with pytest.raises(kvstore.LimitError, match="namespaces"):
                await fill()
            assert len(node.host.tables) > 3000
            assert sum(visited) < 10 * len(node.host.tables)
            assert targets.namespace_target(node, Namespace(FIELDS | {"model": "0"}))

    asyncio.run(run())


def test_long_hints_give_way_before_their_keys_fill_memory(redis, monkeypatch):
    monkeypatch.setattr(hints, "_MAX_SEATED_KEYS", 250)

    async def run():
        config = kvstore.CacheConfig(host_memory="1MiB", redis_url=redis.url)
        with closing(Node(config, open_lower_tier)) as node:
            running = hints.Hints(node)
            target = targets.namespace_target(node, Namespace(NAMESPACE))
            span = Span([number.to_bytes(16) for number in range(100)])
            started = [running.start("", Query(target, span, Place(1), 60), None) for _ in range(2)]
            with pytest.raises(kvstore.LimitError, match="2 hints of 200 blocks"):
                running.start("", Query(target, span, Place(1), 60), None)
            long = Span([number.to_bytes(16) for number in range(200)])
            started.append(running.start("", Query(target, span, Place(0), 60), None))
            with pytest.raises(kvstore.LimitError, match="2 hints of 200 blocks"):
                running.start(
                    "", Query(target, long, Place(0), 60), None
                )  # The first alone could give way.
            reasons = [(await hint.result()).reason for hint in started]
            assert reasons == ["miss", "cancelled", "miss"]

    asyncio.run(run())
