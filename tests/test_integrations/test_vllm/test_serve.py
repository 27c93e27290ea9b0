"""Real engines behind `vllm serve`, with real services and a real Redis."""

import json
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import torch
import transformers
import zmq
from safetensors.torch import save_file

import kvstore
from support.servers import ROOT, RedisServer, Service, wait_until
from support.vllm_server import MODEL, VllmServer, transfer_config

pytestmark = pytest.mark.timeout(1200)

PAGE = 32
BLOCK_BYTES = 30 * 2 * PAGE * 3 * 64 * 4
# Room for little more than one long prompt, so that a few short ones at once are preempted.
POOL_BLOCKS = 76
# On a busy machine the default deadline would give up some of the hits that these tests count.
PATIENT = {"prefetch_timeout": 20}
COMPUTED = "vllm:request_prefill_kv_computed_tokens_sum"
OWN_HITS, LOADED = "vllm:prefix_cache_hits_total", "vllm:external_prefix_cache_hits_total"


@pytest.fixture(scope="module")
def document():
    text = (ROOT / "kvstore/tools/demo.txt").read_text()
    return transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """An engine with a small pool, on a service of its own."""
    directory = tmp_path_factory.mktemp("n")
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(directory))
        service = stack.enter_context(Service(directory, redis_url=redis.url, host_memory="1GiB"))
        events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{directory}/events"}
        flags = ("--kv-events-config", json.dumps(events), "--async-scheduling")
        flags += ("--max-num-batched-tokens", 256, "--max-num-seqs", 32)
        transfer = transfer_config(service=service.address, name="engine-b", **PATIENT)
        engine = VllmServer(directory, transfer, *flags, kv_bytes=POOL_BLOCKS * BLOCK_BYTES)
        stack.enter_context(engine)
        yield SimpleNamespace(
            engine=engine, service=service, redis=redis, events=events["endpoint"]
        )


def settle(node):
    wait_until(lambda: not node.engine.metric("vllm:num_requests_running"), 120)
    node.service.wait_for_no_pins()


def leave_in_redis(node):
    settle(node)
    node.engine.forget_device_cache()
    node.service.admin.clear(None, ["host"])


def after_a_hint(engine, router, name, prompt, max_tokens=8, chain=None, **options):
    """The answer, which must come from the hinted blocks in vLLM's own cache and load nothing."""
    job = router.prefetch(prompt, engine=name, tier="device", timeout=60, **chain or {})
    done, hit = job.result(), (len(prompt) - 1) // PAGE * PAGE
    assert (done.tier, done.num_tokens, done.reason) == ("device", hit, "complete")
    before = engine.metric(OWN_HITS), engine.metric(LOADED)
    answer, cached = engine.complete(prompt, max_tokens, **options)
    assert cached == hit
    assert wait_until(lambda: engine.metric(OWN_HITS) - before[0]) == hit
    assert engine.metric(LOADED) == before[1]
    return answer


def test_a_fresh_engine_on_another_service_computes_only_the_tail(node, document, scratch):
    transfer = transfer_config("kv_producer", redis_url=node.redis.url)
    with VllmServer(scratch, transfer) as first:
        expected, cached = first.complete(document, 16)
        assert cached == 0
        processes = psutil.Process(first.process.pid).children(recursive=True)
        (private,) = [each for each in processes if "kvstore.server.private_main" in each.cmdline()]
        wait_until(lambda: len(node.redis.first_parts()) >= len(document) // PAGE)

    def ended():
        with suppress(psutil.NoSuchProcess):
            return private.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(ended)
    engine, hit = node.engine, (len(document) - 1) // PAGE * PAGE
    assert after_a_hint(engine, node.service.admin, "engine-b", document, 16) == expected
    assert wait_until(lambda: engine.metric(COMPUTED)) == len(document) - hit
    assert node.service.status()["remote"]["read_bytes"] == hit // PAGE * BLOCK_BYTES

    # With no hint, the request loads the same blocks itself.
    leave_in_redis(node)
    assert engine.complete(document, 16) == (expected, hit)
    assert wait_until(lambda: engine.metric(LOADED)) == hit

    # The answer does depend on what is loaded.
    leave_in_redis(node)
    zeros = [bytes(BLOCK_BYTES)] * (hit // PAGE)
    node.service.admin.clear(None, ["remote"])
    node.service.admin.put(zeros, document, engine="engine-b")
    assert engine.complete(document, 16)[0] != expected
    settle(node)
    engine.forget_device_cache()
    node.service.admin.clear(None, ["host", "remote"])


def test_a_private_service_finds_its_disk_again_after_a_kill(document, scratch):
    transfer = transfer_config(disk_path=f"{scratch}/disk", disk_size="1GiB", **PATIENT)
    events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{scratch}/events"}
    prompt = document[: 10 * PAGE + 5]
    with (
        VllmServer(scratch, transfer, "--kv-events-config", json.dumps(events)) as engine,
        zmq.Context() as context,
        context.socket(zmq.SUB) as listener,
    ):
        listener.subscribe(b"")
        listener.connect(events["endpoint"])
        time.sleep(1)  # A subscriber misses what is sent before it has joined.
        expected, _ = engine.complete(prompt, 16)
        on_disk = set()
        while len(on_disk) < 10:
            assert listener.poll(30_000)
            for event in msgspec.msgpack.decode(listener.recv_multipart()[2])[1]:
                on_disk.update(event["block_hashes"] if event.get("medium") == "STORAGE" else ())
        processes = psutil.Process(engine.process.pid).children(recursive=True)
        (private,) = [each for each in processes if "kvstore.server.private_main" in each.cmdline()]
        private.kill()

        def hits():
            engine.forget_device_cache()
            answer, cached = engine.complete(prompt, 16)
            assert answer == expected
            return cached

        assert wait_until(hits, 120) == 10 * PAGE


def test_the_next_turn_hits_generated_blocks_and_a_router_can_warm_it(node, document):
    prompt = document[100:150]
    answer, _ = node.engine.complete(prompt, 47)
    leave_in_redis(node)
    turn = prompt + answer + document[:5]
    route = [ROOT / "examples/router.py", MODEL, ",".join(map(str, turn)), node.service.address]
    printed = subprocess.check_output([sys.executable, *route], text=True)
    assert printed == "send it to engine-b: 96 tokens are in its device tier\n"
    read = node.service.status()["remote"]["read_bytes"]
    assert node.engine.complete(turn)[1] == 96
    assert node.service.status()["remote"]["read_bytes"] == read
    settle(node)


def test_only_the_same_salt_hits(node, document):
    prompt = document[200:270]
    node.engine.complete(prompt, cache_salt="a")
    leave_in_redis(node)
    hits = [
        node.engine.complete(prompt, **salt)[1]
        for salt in ({"cache_salt": "b"}, {}, {"cache_salt": "a"})
    ]
    assert hits == [0, 0, 64]


def test_an_erasure_and_a_clear_reach_the_engines_own_cache(node, document):
    engine, admin, prompt = node.engine, node.service.admin, document[200:270]

    def hits():
        cached = [engine.complete(prompt, 1, cache_salt=salt)[1] for salt in ("leaves", "stays")]
        settle(node)
        return cached

    hits()
    assert not admin.erase("leaves")["unreached"]
    assert hits() == [0, 64]
    cleared = admin.clear(None, ["device", "host", "remote"])
    assert (cleared["device_blocks"] >= 4, cleared["unreached"]) == (True, [])
    assert hits() == [0, 0]
    started = rf"INFO [-\d]+ [:\d]+ .*kvstore: engine 'engine-b' .* {node.service.address}, names"
    assert len(re.findall(started, engine.log)) == 1
    assert "leaves" not in "".join(re.findall("kvstore.*", engine.log))


def test_host_blocks_and_their_evictions_go_out_as_kv_events(node, document, cleanup):
    listener = cleanup.enter_context(cleanup.enter_context(zmq.Context()).socket(zmq.SUB))
    listener.subscribe(b"")
    listener.connect(node.events)
    time.sleep(1)  # A subscriber misses what is sent before it has joined.
    seen = []

    def events(kind, medium):
        while listener.poll(10):
            seen.extend(msgspec.msgpack.decode(listener.recv_multipart()[2])[1])
        return [event for event in seen if event["type"] == kind and event["medium"] == medium]

    node.engine.complete(document[300:370], 1, cache_salt="events")
    (ours,), (theirs,) = (
        wait_until(lambda: events("BlockStored", "CPU")),
        events("BlockStored", "GPU"),
    )
    assert ours == theirs | {"medium": "CPU"}
    leave_in_redis(node)
    seen.clear()
    node.engine.complete(document[300:370], 1, cache_salt="events")
    assert wait_until(lambda: events("BlockStored", "CPU")) == [ours]
    removed = {each for event in events("BlockRemoved", "CPU") for each in event["block_hashes"]}
    assert removed >= set(ours["block_hashes"])

    # An idle engine reports an eviction, and a hint's blocks as it would a request's.
    settle(node)
    seen.clear()
    node.service.admin.clear(None, ["host"])
    wait_until(lambda: events("BlockRemoved", "CPU"))
    node.engine.forget_device_cache()
    node.service.admin.prefetch(document[300:370], engine="engine-b", tier="device", salt="events")
    assert wait_until(lambda: events("BlockStored", "GPU")) == [theirs]


def test_32_chats_with_aborts_and_preemptions_all_end(node, document):
    engine, preempted = node.engine, node.engine.metric("vllm:num_preemptions_total")

    def chat(number):
        history = document[:64] + document[400 + 40 * number :][: 30 + number % 7]
        for turn in range(2):
            if (number + turn) % 4 == 0:
                engine.first_token(history, max_tokens=200)
            answer, _ = engine.complete(history, 40)
            assert len(answer) == 40
            history = history + answer + document[number : number + 9]
        return history

    with ThreadPoolExecutor(32) as clients:
        histories = list(clients.map(chat, range(32)))
    assert engine.metric("vllm:num_preemptions_total") > preempted
    leave_in_redis(node)
    for history in histories[::8]:
        answer, cached = engine.complete(history)
        assert cached >= 160
        assert answer == engine.complete(history, cache_salt="computed")[0]
        engine.forget_device_cache()
    settle(node)


def test_no_request_fails_or_changes_when_redis_and_then_the_service_die(node, document):
    engine, rng = node.engine, random.Random(0)
    prompts = [document[start : start + 100] for start in range(500, 1100, 100)]
    expected = [engine.complete(prompt, 4)[0] for prompt in prompts]

    def round_of_requests(fault):
        engine.forget_device_cache()
        with ThreadPoolExecutor(len(prompts)) as clients:
            replies = [clients.submit(engine.complete, prompt, 4) for prompt in prompts[:3]]
            time.sleep(rng.uniform(0.01, 0.04))
            fault()
            replies += [clients.submit(engine.complete, prompt, 4) for prompt in prompts[3:]]
        assert [reply.result()[0] for reply in replies] == expected
        return [reply.result()[1] for reply in replies]

    leave_in_redis(node)
    assert round_of_requests(node.redis.kill)[3:] == [0, 0, 0]
    node.redis.start()
    node.service.wait_for_redis()
    assert round_of_requests(lambda: None) == [96] * 6
    settle(node)
    assert round_of_requests(node.service.freeze)[3:] == [0, 0, 0]
    node.service.thaw()
    settle(node)
    assert round_of_requests(node.service.kill)[3:] == [0, 0, 0]
    node.service.start()
    wait_until(node.service.admin.engines)
    time.sleep(0.5)  # The scheduler attaches within a heartbeat of the worker.
    assert round_of_requests(lambda: None) == [96] * 6
    assert node.service.status()["remote"]["hit_blocks"] == 18


def test_a_paused_engine_leaves_a_hint_in_the_host_tier(node, document):
    engine, prompt = node.engine, document[1400:1470]
    expected, _ = engine.complete(prompt)
    leave_in_redis(node)
    engine.call("POST", "/pause?mode=keep&clear_cache=false")
    job = node.service.admin.prefetch(prompt, engine="engine-b", tier="device")
    done = job.result()
    engine.call("POST", "/resume")
    assert (done.tier, done.num_blocks, "paused" in done.detail) == ("host", 2, True)
    job.release()
    assert after_a_hint(engine, node.service.admin, "engine-b", prompt) == expected


def test_after_a_reset_nothing_older_hits_and_nothing_newer_is_shared(node, document):
    engine, old, new = node.engine, document[1200:1270], document[1300:1370]
    engine.complete(old)
    settle(node)
    stored = set(node.redis.client.keys())
    engine.call("POST", "/reset_prefix_cache?reset_external=true")
    assert [engine.complete(prompt)[1] for prompt in (old, new)] == [0, 0]
    settle(node)
    engine.forget_device_cache()
    assert engine.complete(new)[1] == 64
    assert set(node.redis.client.keys()) == stored


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    prefix = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {"A": torch.randn(8, 256), "B": torch.randn(128, 8)}
    save_file(
        {f"{prefix}.lora_{k}.weight": v for k, v in weights.items()},
        folder / "adapter_model.safetensors",
    )


@pytest.fixture
def tiny_model(scratch):
    """SmolLM2's three KV heads cannot be split over two ranks."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "vocab_size": 49152,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(scratch / "tiny")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(scratch / "tiny")
    return scratch / "tiny"


def test_two_tensor_parallel_workers(redis, scratch, tiny_model, document, cleanup):
    # A private service, with room for one prompt of both ranks.
    address = f"unix://{scratch}/private.sock"
    settings = {"host_memory": 10 * 2 * 32768, "listen": address, "name": "tp"}
    transfer = transfer_config(redis_url=redis.url, **settings, **PATIENT)
    engine = VllmServer(
        scratch, transfer, "--tensor-parallel-size", 2, model=tiny_model, kv_bytes=1 << 24
    )
    cleanup.enter_context(engine)
    prompts = [document[:330], document[400:730], document[800:1130]]
    expected = [engine.complete(prompt)[0] for prompt in prompts]
    wait_until(lambda: len(redis.first_parts()) == 60)
    assert len(redis.client.hkeys("kvstore:v1:namespaces")) == 2
    engine.forget_device_cache()
    assert engine.complete(prompts[0]) == (expected[0], 320)
    assert redis.client.info("commandstats")["cmdstat_get"]["calls"] >= 16
    router = cleanup.enter_context(kvstore.Client(address))
    assert after_a_hint(engine, router, "tp", prompts[1]) == expected[1]


def test_lora_adapters_miss_each_other_and_their_retrained_selves(
    service, scratch, tiny_model, document, cleanup
):
    for seed, name in enumerate("ab"):
        write_adapter(scratch / name, seed)
    flags = ("--enable-lora", "--lora-modules", f"a={scratch}/a", f"b={scratch}/b")
    engine = VllmServer(
        scratch,
        transfer_config(service=service.address, name="tuned", **PATIENT),
        *flags,
        model=tiny_model,
        dtype="bfloat16",
        kv_bytes=1 << 24,
    )
    cleanup.enter_context(engine)
    prompt, names = document[:65], (engine.model, "a", "b")
    # The service knows an adapter's revision before its first request.
    lora = {"lora": ("a", f"{scratch}/a")}
    assert service.admin.lookup(prompt, engine="tuned", **lora).num_blocks == 0
    first = [engine.complete(prompt, model=name) for name in names]
    assert [cached for _, cached in first] == [0, 0, 0]
    assert len({tuple(answer) for answer, _ in first}) == 3
    on_device = [engine.complete(prompt, model=name) for name in names]
    wait_until(lambda: service.status()["host"]["blocks"] == 6)
    engine.forget_device_cache()
    assert [engine.complete(prompt, model=name) for name in names] == on_device
    assert service.status()["host"]["hit_blocks"] == 6
    engine.forget_device_cache()
    answer = after_a_hint(engine, service.admin, "tuned", prompt, chain=lora, model="a")
    assert answer == on_device[1][0]
    write_adapter(scratch / "a", seed=9)
    engine.forget_device_cache()
    assert engine.complete(prompt, model="a")[1] == 0
