"""What routers and remote clients do."""

import asyncio
import dataclasses
import json
import shutil
import subprocess
import sys
from base64 import b64decode, b64encode

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvstore
from kvstore.client import calls
from kvstore.v1 import blocks_pb2, blocks_pb2_grpc, cache_pb2, cache_pb2_grpc
from support.blocks import BLOCK_BYTES, SPEC, content, fetch, outcome, save, tokens, wipe
from support.servers import ROOT, wait_until, within


@pytest.fixture
def store(open_store, service):
    """An engine whose 8 blocks of prompt 0 are in Redis alone."""
    store = open_store(service, name="llama-0", blocks=12)
    save(store, store.keys(tokens(8)))
    wipe(store)
    service.admin.clear(None, ["host"])
    return store


@pytest.fixture
def router(service, cleanup):
    return cleanup.enter_context(kvstore.Client(service.address))


def test_a_device_prefetch_is_done_only_when_the_blocks_are_in_the_pool(store, router, service):
    assert router.lookup(tokens(10), engine="llama-0").num_tokens == 128
    job = router.prefetch(tokens(10), engine="llama-0", tier="device", timeout=5)
    done = job.result()
    assert (done.num_blocks, done.tier, done.reason, done.from_remote) == (8, "device", "miss", 8)
    assert (job.done(), job.reason) == (True, "miss")
    service.kill()
    assert fetch(store, store.keys(tokens(8))).from_device == 8


def test_a_host_prefetch_by_keys_stays_pinned_until_it_is_used(store, router, service):
    keys = store.keys(tokens(8))
    done = router.prefetch(keys=list(keys), model="org/tiny").result()
    assert (done.num_blocks, done.tier, done.reason) == (8, "host", "complete")
    assert service.status()["host"]["pinned_bytes"] == 8 * BLOCK_BYTES
    assert fetch(store, keys[:7]).from_host == 7
    service.wait_for_no_pins()
    assert service.status()["prefetches"]["wasted"] == 0


@pytest.mark.parametrize("tier", ["host", "device"])
def test_a_hints_pins_end_by_time_or_on_release(open_store, start_service, tier):
    service = start_service(hint_ttl=1.5)
    store = open_store(service)
    save(store, store.keys(tokens(4)))
    for wasted in (0, 1):
        job = service.admin.prefetch(tokens(4), engine=store.name, tier=tier)
        assert job.result().num_blocks == 4
        wait_until(lambda: service.status()[tier]["pinned_bytes"] == 4 * BLOCK_BYTES)
        if not wasted:
            job.release()
        wait_until(lambda: service.status()[tier]["pinned_bytes"] == 0)
        wait_until(lambda n=wasted: service.status()["prefetches"]["wasted"] == n)


def test_hints_cannot_starve_running_requests(store, router):
    router.prefetch(tokens(8), engine="llama-0", tier="device").result()
    with store.allocate(12):
        done = router.prefetch(tokens(8), engine="llama-0", tier="device").result()
        assert (done.num_blocks, done.tier, done.reason) == (8, "host", "capacity")
    with store.allocate(9):
        done = router.prefetch(tokens(8), engine="llama-0", tier="device").result()
        assert (done.num_blocks, done.tier, done.reason) == (3, "device", "capacity")


def test_hints_cannot_starve_saves_of_host_memory(open_store, start_service):
    service = start_service(host_memory=8 * BLOCK_BYTES, max_pinned=8 * BLOCK_BYTES)
    store = open_store(service)
    save(store, store.keys(tokens(8)))
    service.admin.prefetch(tokens(8), engine=store.name).result()
    assert save(store, store.keys(tokens(8, 1))).dropped == 0


@pytest.mark.parametrize("tier", ["host", "device"])
def test_progress_is_streamed_and_a_cancel_keeps_the_prefix(open_store, start_service, proxy, tier):
    service = start_service(redis_url=proxy.url)
    store = open_store(service)
    save(store, store.keys(tokens(32)))
    wipe(store)
    service.admin.clear(None, ["host"])
    proxy.bytes_a_second = 100_000
    job, seen = service.admin.prefetch(tokens(32), engine=store.name, tier=tier, timeout=30), []
    for state in job.progress():
        seen.append(state.num_blocks)
        if len(set(seen)) == 4 and not state.reason:
            assert not job.done()
            job.cancel()
    assert seen == sorted(seen)
    assert (job.reason, job.result().tier) == ("cancelled", tier)
    assert 3 <= job.result().num_blocks < 32
    proxy.bytes_a_second = None


def test_the_asyncio_client(store, service):
    async def route():
        async with kvstore.AsyncClient(service.address) as router:
            (engine,) = await router.engines()
            assert (engine.name, engine.model, engine.block_size) == ("llama-0", "org/tiny", 16)
            assert (await router.lookup(tokens(9), engine="llama-0")).num_blocks == 8
            job = await router.prefetch(tokens(8), engine="llama-0", tier="device")
            assert ((await job).from_remote, job.done()) == (8, True)
            polled = await router.prefetch(tokens(8), engine="llama-0")
            while not polled.done():
                await asyncio.sleep(0.001)
            assert polled.reason == "complete"
            await job.cancel()
            await job.release()
            blocks = [bytes([n]) * BLOCK_BYTES for n in range(3)]
            assert (await router.put(blocks, tokens(3, 1), engine="llama-0")).dropped == 0
            assert await router.get(tokens(4, 1), engine="llama-0") == blocks
            assert (await router.status())["redis"]["healthy"]
            with pytest.raises(kvstore.NotFoundError):
                await router.lookup(tokens(1), engine="nobody")

    asyncio.run(route())


def test_names_and_requests_are_checked(store, router, open_store, service):
    with pytest.raises(kvstore.NotFoundError, match="did you mean 'llama-0'"):
        router.prefetch(tokens(1), engine="llama-1")
    for unknown in ({"model": "nobody"}, {"namespace": "0" * 16}):
        with pytest.raises(kvstore.NotFoundError):
            router.lookup(tokens(1), **unknown)
    with pytest.raises(ValueError, match="32 bytes"):
        router.lookup(keys=[b"short"], engine="llama-0")
    with pytest.raises(ValueError, match="block size 32"):
        router.lookup(keys=kvstore.block_keys(tokens(4), block_size=32), engine="llama-0")
    with pytest.raises(ValueError, match="exactly one"):
        router.lookup(tokens(1))
    open_store(service, name="llama-1")
    with pytest.raises(kvstore.ConflictError, match="needs one engine"):
        router.prefetch(tokens(1), model="org/tiny", tier="device")
    open_store(service, dataclasses.replace(SPEC, revision="r2"))
    with pytest.raises(kvstore.ConflictError, match="different settings"):
        router.lookup(tokens(1), model="org/tiny")


def test_the_service_hashes_tokens_the_engines_way(open_store, service, router):
    store = open_store(service, block_size=8, prefix_caching_hash_algo="xxhash", hash_seed=7)
    extras = {"salt": "s", "media": [("image", 10, 20)]}
    save(store, store.keys(tokens(3), lora=("a", "/a", "v1"), **extras))
    assert (
        router.lookup(tokens(3), engine=store.name, lora=("a", "/a", "v1"), **extras).num_blocks
        == 6
    )
    assert (
        router.lookup(tokens(3), engine=store.name, lora=("a", "/a", "v2"), **extras).num_blocks
        == 0
    )
    wait_until(lambda: service.status()["device"]["blocks"])
    assert router.lookup(tokens(3), engine=store.name, lora=("a", "/a"), **extras).num_blocks == 6


def test_a_retried_prefetch_joins_the_first(store, service, cleanup):
    stub = cache_pb2_grpc.CacheServiceStub(
        cleanup.enter_context(grpc.insecure_channel(service.address))
    )

    def request(prompt):
        chain = {"target": {"engine": "llama-0"}, "prompt": {"token_ids": tokens(8, prompt)}}
        return cache_pb2.PrefetchRequest(**chain, id="once", wait=True)

    assert [stub.Prefetch(request(0)).state.from_remote for _ in range(2)] == [8, 8]
    with pytest.raises(grpc.RpcError) as caught:
        stub.Prefetch(request(1))
    assert caught.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_a_remote_client_and_an_engine_share_blocks(store, router):
    keys = store.keys(tokens(4, 1))
    assert router.get(tokens(9), engine="llama-0") == list(map(content, store.keys(tokens(8))))
    put = router.put(map(content, keys[:3]), keys=keys, namespace=store.namespace)
    assert (put.num_blocks, put.dropped) == (3, 0)
    assert outcome(store, keys) == (3, "miss")


def test_blocks_larger_than_a_message_need_no_engine(start_service, redis):
    service = start_service(redis_url=redis.url, host_memory="12MiB", max_message_size="2MiB")
    recipe = {"block_size": "16", "hash_algo": "sha256_cbor", "hash_seed": "0"}
    namespace = recipe | {"model": "mine", "block_bytes": str(5_000_001)}
    blocks = [content(bytes([n]), 5_000_001) for n in range(4)]
    assert service.admin.put(blocks, tokens(4), namespace=namespace).dropped == 0
    assert service.admin.get(tokens(4), namespace=namespace) == blocks
    service.wait_for_no_pins()


def test_a_put_of_the_wrong_size_stores_no_part_of_a_block(store, router, service, cleanup):
    with pytest.raises(ValueError, match="8192 bytes, not 4096"):
        router.put([bytes(4096)] * 4, tokens(4, 1), engine="llama-0")
    with pytest.raises(ValueError, match="more than the prompt's 0 blocks"):
        router.put([bytes(BLOCK_BYTES)], [1], engine="llama-0")
    stub = blocks_pb2_grpc.BlockServiceStub(
        cleanup.enter_context(grpc.insecure_channel(service.address))
    )
    chain = {"target": {"engine": "llama-0"}, "prompt": {"token_ids": tokens(4, 1)}}
    with pytest.raises(grpc.RpcError, match="5 bytes into a block"):
        stub.Put(iter([blocks_pb2.PutRequest(**chain, data=bytes(BLOCK_BYTES + 5))]))
    assert router.lookup(tokens(4, 1), engine="llama-0").num_blocks == 1
    service.wait_for_no_pins()


def test_a_million_token_prompt_works(store, router):
    prompt = list(range(1_000_000))
    assert router.lookup(prompt, engine="llama-0", timeout=20).num_blocks == 8
    done = router.prefetch(prompt, engine="llama-0", tier="device", timeout=20).result()
    assert (done.num_blocks, done.total_blocks) == (8, 62_500)


def test_past_a_limit_comes_a_quick_refusal(open_store, start_service, redis):
    limits = {"max_request_keys": 10, "max_message_size": "16KiB", "max_prefetches": 2}
    service = start_service(redis_url=redis.url, redis_timeout=30, **limits)
    router, engine = service.admin, open_store(service).name
    redis.freeze()
    with within(3):
        with pytest.raises(kvstore.LimitError, match="11 blocks, and max_request_keys is 10"):
            router.lookup(tokens(11), engine=engine)
        with pytest.raises(kvstore.LimitError, match="16384"):
            router.lookup(tokens(1000), engine=engine)
        for prompt in range(2):
            router.prefetch(tokens(2, prompt), engine=engine, timeout=20)
        with pytest.raises(kvstore.LimitError, match="max_prefetches"):
            router.prefetch(tokens(2, 3), engine=engine)


def test_a_redis_outage_does_not_fail_the_health_check(service, redis, cleanup):
    health = health_pb2_grpc.HealthStub(
        cleanup.enter_context(grpc.insecure_channel(service.address))
    )
    redis.kill()
    service.wait_for_redis(healthy=False)
    assert (
        health.Check(health_pb2.HealthCheckRequest()).status
        == health_pb2.HealthCheckResponse.SERVING
    )


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_can_put_and_get_through_reflection(open_store, start_service):
    service = start_service(also=["127.0.0.1:0"])
    store = open_store(service, name="llama-0")
    chain = {"target": {"engine": "llama-0"}, "prompt": {"token_ids": tokens(1)}}
    block = content(store.keys(tokens(1))[0])

    def call(method, request):
        command = [
            "grpcurl",
            "-plaintext",
            "-d",
            json.dumps(request),
            service.tcp,
            f"kvstore.v1.{method}",
        ]
        return json.loads(subprocess.check_output(command))

    assert list(call("BlockService/Put", chain | {"data": b64encode(block).decode()}).values()) == [
        1
    ]
    assert b64decode(call("BlockService/Get", chain)["data"]) == block
    state = call("CacheService/Prefetch", chain | {"tier": "TIER_DEVICE", "wait": True})["state"]
    assert (state["reason"], state["tier"]) == ("REASON_COMPLETE", "TIER_DEVICE")


def test_the_example_router(store, service):
    prompt = ",".join(map(str, tokens(9)))
    arguments = [
        ROOT / "examples/router.py",
        "org/tiny",
        prompt,
        f"{service.address}.gone",
        service.address,
    ]
    printed = subprocess.check_output([sys.executable, *arguments], text=True)
    assert printed == "send it to llama-0: 128 tokens are in its device tier\n"


def test_a_get_gives_a_prefix_if_redis_outlasts_the_calls_deadline(
    open_store, start_service, redis, cleanup
):
    service = start_service(redis_url=redis.url, redis_timeout=60, prefetch_timeout=60)
    store = open_store(service)
    save(store, store.keys(tokens(3)))
    redis.freeze()
    request = blocks_pb2.GetRequest(**calls.chain_fields(tokens(8), engine=store.name))
    channel = cleanup.enter_context(grpc.insecure_channel(service.address))
    pieces = blocks_pb2_grpc.BlockServiceStub(channel).Get(request, timeout=4)
    assert calls.join_pieces(pieces) == list(map(content, store.keys(tokens(3))))


def test_a_get_that_is_too_long_for_its_deadline_gives_a_prefix(start_service, cleanup):
    service = start_service()
    fields = {"model": "m", "block_size": "1", "hash_algo": "sha256", "hash_seed": "0"}
    chain = {
        "namespace": fields | {"block_bytes": "4"},
        "keys": kvstore.block_keys(range(60_000), 1, "sha256", "0"),
    }
    blocks = [number.to_bytes(4) for number in range(60_000)]
    request = blocks_pb2.PutRequest(**calls.chain_fields(None, **chain), data=b"".join(blocks))
    channel = cleanup.enter_context(grpc.insecure_channel(service.address))
    blocks_pb2_grpc.BlockServiceStub(channel).Put(iter([request]))
    # A busy machine may spend all of the first timeout before it sends a block.
    got = service.admin.get(timeout=0.5, **chain) or service.admin.get(timeout=2, **chain)
    assert got and got == blocks[: len(got)]
