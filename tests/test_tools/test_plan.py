"""`kvstore plan`, and the traces that the service records for it."""

import gzip
import json
import sys

import pytest
import torch

import kvstore
from kvstore.tools.plan.trace import read_trace
from support.blocks import BLOCK_BYTES
from support.plans import SHAPE, hit_rate, plan, shown
from support.servers import run_cli, wait_until
from support.traffic import as_keys, chats

LINES = [
    {"timestamp": 0, "input_length": 1500, "hash_ids": [0, 1, 2]},
    {"timestamp": 1000, "input_length": 600, "hash_ids": [0, 3]},
    {"timestamp": 2000, "input_length": 1500, "hash_ids": [0, 1, 2]},
]
CLEAN = "".join(json.dumps(line) + "\n" for line in LINES)
ON_DISK = 2**20 + 128


@pytest.fixture
def trace(scratch):
    (scratch / "trace.jsonl").write_text(CLEAN)
    return scratch / "trace.jsonl"


def test_it_gives_the_hit_rate_by_policy_and_capacity_and_draws_it(trace, scratch):
    done = run_cli("plan", trace, "--blocks", "3,4", "--json", "--plot", scratch / "curves.svg")
    rates = {(r["policy"], r["blocks"]): r["hit_rate"] for r in json.loads(done.stdout)["results"]}
    assert rates == {
        ("default", 3): 3 / 8,
        ("lru", 3): 3 / 8,
        ("optimal", 3): 4 / 8,
    } | {(policy, 4): 4 / 8 for policy in ("default", "lru", "optimal")}
    assert ">optimal</text>" in (scratch / "curves.svg").read_text()


def test_with_a_shape_it_speaks_in_bytes_tokens_and_shards(trace):
    options = ("--host-memory", "1MiB", "--redis-memory", "1 gb", "--nodes", 2, *SHAPE)
    links = ("--node-link", "8Mbit", "--redis-link", "8 Mbps")
    result = plan(trace, *options, *links)["results"][1]
    # The third request finds one block on its node, and two more in Redis.
    assert result == {
        "policy": "lru",
        "blocks": 1,
        "hit_rate": 1 / 8,
        "hit_rate_with_redis": 4 / 8,
        "host_bytes": 2**20,
        "tokens_saved": 512 + 1500,
        "redis_load": {
            "read_bytes_per_second": 3 * 2**20 / 2,
            "write_bytes_per_second": 4 * 2**20 / 2,
            "shards": 3,
            "node_link_use": 2**20 / 1e6,
        },
    }
    text = run_cli("plan", trace, *options, *links).stdout
    assert "1 MiB" in text
    assert "This is a model" in text
    assert (
        plan(trace, "--block-size", 64, "--blocks", 1, *SHAPE)["results"][0]["host_bytes"] == 2**17
    )


def test_a_disk_adds_hits_and_takes_reads_off_redis(trace, scratch):
    options = (trace, "--blocks", 1, "--redis-memory", "1GiB", *SHAPE)
    (_, without, _) = plan(*options)["results"]
    options += ("--disk-size", 3 * ON_DISK)
    result = plan(*options)
    assert result["disk"] == {"bytes": 3 * ON_DISK, "blocks": 3, "write_budget_bytes": 2**40}
    # Block 3 pushes block 2 off the disk. So the third request finds a block in each tier,
    # and block 2 is written again: five writes in two seconds.
    assert result["results"][1] == without | {
        "hit_rate_with_disk": 3 / 8,
        "hit_rate_with_disk_and_redis": 4 / 8,
        "disk_load": {
            "read_bytes_per_second": ON_DISK / 2,
            "write_bytes_per_second": 5 * ON_DISK / 2,
            "written_bytes_per_day": 5 * ON_DISK * 43200,
            "drive_writes_per_day": 72000,
            "tight_write_budget": False,
            "over_write_budget": False,
        },
        "redis_load": without["redis_load"] | {"read_bytes_per_second": 2**20 / 2},
    }
    assert without["redis_load"]["read_bytes_per_second"] == 2 * 2**20 / 2
    text = shown(*options, "--plot", scratch / "curves.svg")
    assert "1 MiB 37.50% 50.00% 50.00% 2,012" in text
    assert "writes 211 GiB a day, which is 72,000.00 drive writes" in text
    for tiers in ("disk", "Redis", "disk and Redis"):
        assert f">default, with {tiers}</text>" in (scratch / "curves.svg").read_text()


def test_each_node_has_its_own_disk_and_the_busiest_is_shown(trace):
    result = plan(trace, "--blocks", 1, "--disk-size", "1TiB", "--nodes", 2, *SHAPE)
    # The second request goes to a node that has nothing. The first node reads 2 and writes 3.
    lru = result["results"][1]
    assert (lru["hit_rate"], lru["hit_rate_with_disk"], lru["tokens_saved"]) == (1 / 8, 3 / 8, 1500)
    assert lru["disk_load"]["read_bytes_per_second"] == 2 * ON_DISK / 2
    assert lru["disk_load"]["write_bytes_per_second"] == 3 * ON_DISK / 2
    assert lru["disk_load"]["written_bytes_per_day"] == 3 * ON_DISK * 43200
    assert result["disk"]["write_budget_bytes"] == 3 * 2**40


@pytest.mark.parametrize(
    ("budget", "words"), [(8, "is within the"), (6, "reaches the last quarter"), (5, "is over the")]
)
def test_the_write_budget_is_held_against_the_busiest_24_hours(trace, budget, words):
    # Hours 20 and 30 write six blocks, though neither calendar day does.
    hours = {0: [0], 20: [1, 2, 3], 30: [4, 5, 6], 72: [7]}
    lines = [{"timestamp": hour * 3600_000, "hash_ids": ids} for hour, ids in hours.items()]
    trace.write_text("\n".join(map(json.dumps, lines)))
    options = ("--disk-size", "1GiB", "--disk-write-budget", budget * ON_DISK)
    assert words in shown(trace, "--blocks", 1, *options, *SHAPE)


def test_a_disk_holds_whole_pages_and_its_load_needs_timestamps(trace):
    trace.write_text('{"hash_ids": [0, 1]}\n' * 2)
    options = (trace, "--blocks", 1, "--block-size", 3, "--disk-size", "1MiB", *SHAPE)
    # A block of 6 KiB takes 8 KiB and 128 bytes.
    assert plan(*options)["disk"]["blocks"] == 126
    assert "load on the disk needs a timestamp" in shown(*options)


@pytest.mark.parametrize(
    ("config", "token_bytes"),
    [
        ({"model_type": "llama", "num_hidden_layers": 32, "num_key_value_heads": 8}, 128 << 10),
        ({"model_type": "gpt2"}, 2 * 12 * 768 * 2),
        ({"model_type": "deepseek_v3"}, 61 * 576 * 2),
    ],
)
def test_a_models_config_gives_its_size(trace, scratch, config, token_bytes):
    (scratch / "config.json").write_text(json.dumps(config))
    assert plan(trace, "--model", scratch)["token_bytes"] == token_bytes
    assert plan(trace, "--model", scratch, "--dtype", "fp8")["token_bytes"] == token_bytes // 2


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(CLEAN.encode("utf-8-sig"), mtime=0),  # Its bytes name the test.
        CLEAN.replace("\n", "\r\n\r\n  \n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").rstrip().encode("utf-16"),
        CLEAN.replace("\n", "\n\ufeff").encode("utf-16-le"),
        CLEAN.replace("{", '{"user": "Zoë", ').upper().encode("cp1252"),
        CLEAN.replace("[0, 3]", '["0", 3.0]').replace("1500", '"1500"').encode(),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(trace, scratch, data):
    (scratch / "other").write_bytes(data)
    assert read_trace(scratch / "other") == read_trace(trace)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"hash_ids": [1', "line 5: not JSON"),
        ("[1, 2]", "line 5: each line must be one object"),
        ("[" * 100_000, "line 5: each line"),
        ('{"ids": [1]}', "line 5: it has no hash_ids"),
        ('{"hash_ids": [1, null]}', "line 5: hash_ids must be"),
        ('{"hash_ids": 7}', "line 5: hash_ids must be"),
        ('{"hash_ids": [1], "timestamp": "noon"}', "line 5: timestamp must be"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(trace, line, words):
    trace.write_text(f"{CLEAN}\n{line}\n")
    with pytest.raises(ValueError, match=words):
        read_trace(trace)


def test_other_bad_input_gets_one_line(trace, scratch):
    (scratch / "cut.gz").write_bytes(gzip.compress(CLEAN.encode())[:-12])
    (scratch / "empty").write_text("\n")
    for words, arguments in {
        "cut short": [scratch / "cut.gz"],
        "no request": [scratch / "empty"],
        "cannot read": [scratch / "absent"],
        "not a number of blocks": [trace, "--blocks", "2,000"],
        "need --model": [trace, "--host-memory", "1GiB"],
        "less than a block": [trace, "--host-memory", "1KiB", *SHAPE],
        "bytes need": [trace, "--disk-size", "1TiB"],
        "of disk is less than a block": [trace, "--disk-size", "1MiB", *SHAPE],
        "a size over 0": [trace, "--disk-size", "0", *SHAPE],
        "needs --disk-size": [trace, "--disk-write-budget", "1TiB"],
        "like 25Gbit": [trace, "--node-link", "25"],
    }.items():
        done = run_cli("plan", *arguments)
        assert done.returncode and words in done.stderr and done.stderr.count("\n") == 1, words


def open_tensor_store(cleanup, service, name=None, **ranks):
    spec = kvstore.KVSpec(model="m", revision="r", num_layers=1, dtype="int8", **ranks)
    config, layers = kvstore.CacheConfig(service=service.address), [torch.zeros(400, 16)]
    return cleanup.enter_context(kvstore.TensorStore(spec, config, name, layers=layers, layout="x"))


@pytest.mark.parametrize("policy", ["default", "lru"])
def test_the_service_hits_as_often_as_the_planner_says_from_its_own_recording(
    start_service, open_store, scratch, policy
):
    """The engine's own pool holds the start of most prompts, and all of some."""
    file, chains = scratch / "trace.jsonl", as_keys(chats(1500))
    chains[50::50] = chains[49:-1:50]
    service = start_service(host_memory=300 * BLOCK_BYTES, eviction_policy=policy, trace_file=file)
    store, served, on_device = open_store(service, blocks=200), [], 0
    with kvstore.Client(service.address) as router:
        for keys in chains:
            served.append(router.lookup(keys=keys, namespace=store.namespace).host_blocks)
            with (job := store.prefetch(keys)).result() as lease:
                on_device += job.state().from_device
                lease.extend(len(keys) - len(lease.block_ids))
                store.commit(keys, lease)
            assert store.flush().dropped == 0
    assert on_device > sum(served) / 4
    wait_until(lambda: file.read_text().count("\n") == len(served))
    result = plan(file, "--blocks", 300)
    hits = {each["policy"]: each["hit_rate"] * result["total_blocks"] for each in result["results"]}
    # The recording rounds its times to milliseconds, which only the default policy looks at.
    assert sum(served) == pytest.approx(hits[policy], rel=0.08 if policy == "default" else 1e-9)
    assert hits["default"] > 1.25 * hits["lru"]
    assert result["block_size"] == 16


def test_a_real_disk_hits_about_as_the_planner_says(start_service, cleanup, scratch):
    file, chains, size = scratch / "trace.jsonl", as_keys(chats(200)), "2MiB"
    disk = {"disk_path": scratch / "disk", "disk_size": size}
    # The disk hears of uses once a second. This run takes about that long, so its order would
    # depend on the machine's speed.
    at_once = (
        "import runpy, sys; from kvstore_workers import write_back; write_back._RENEW_SECONDS = 0;"
        " del sys.argv[1:4]; runpy.run_module('kvstore', run_name='__main__')"
    )
    disk["runner"] = sys.executable, "-c", at_once
    service = start_service(host_memory=100 * 64, eviction_policy="lru", trace_file=file, **disk)
    store, served = open_tensor_store(cleanup, service), 0
    for keys in chains:
        with store.prefetch(keys).result() as hit:
            served += hit.num_blocks
        store.save(keys, range(len(keys)))
        store.flush()
    wait_until(lambda: file.read_text().count("\n") == len(chains))
    shape = ("--layers", 1, "--kv-heads", 1, "--head-dim", 1)
    result = plan(file, "--blocks", 100, "--disk-size", size, *shape)
    lru, status = result["results"][1], service.status()
    assert status["disk"]["evicted_blocks"] and lru["hit_rate_with_disk"] > 1.2 * lru["hit_rate"]
    # The service keeps a little of the disk for its own files.
    assert status["disk"]["blocks"] == pytest.approx(result["disk"]["blocks"], rel=0.02)
    assert served / result["total_blocks"] == pytest.approx(lru["hit_rate_with_disk"], rel=0.02)
    assert status["disk_health"]["write_budget_bytes"] == result["disk"]["write_budget_bytes"]


def test_a_recording_is_anonymous_bounded_and_has_each_request_once(
    start_service, cleanup, scratch
):
    file, first_ids = scratch / "trace.jsonl", []
    for boot in range(2):
        service = start_service(trace_file=file, max_trace_size=1000)
        ranks = [open_tensor_store(cleanup, service, "e", tp_rank=n, tp_size=2) for n in range(2)]
        keys = ranks[0].keys(range(700_000, 700_064))
        service.admin.prefetch(keys=keys, engine="e").result()
        for job in [rank.prefetch(keys) for rank in ranks]:
            job.result()
        wait_until(lambda boot=boot: file.read_text().count("\n") > boot)
        (line,) = file.read_text().splitlines()[boot:]
        first_ids.append(json.loads(line)["hash_ids"][0])
    assert first_ids[0] != first_ids[1]
    for job in [rank.prefetch(keys) for _ in range(10) for rank in ranks]:
        job.result()
    wait_until(lambda: "max_trace_size" in service.log)
    assert 800 < file.stat().st_size <= 1000
    assert read_trace(file).distinct_blocks == 8
    assert (
        "trace_file"
        in run_cli("serve", "--listen", f"{service.address}2", "--trace-file", scratch).stderr
    )


@pytest.mark.parametrize("shared", ["redis", "key file", None])
def test_two_nodes_record_ids_that_compare_if_they_share_a_key(
    start_service, cleanup, scratch, redis, shared
):
    (scratch / "key").write_text("0123456789abcdef0123\r\n")
    settings = {"redis": {"redis_url": redis.url}, "key file": {"trace_key_file": scratch / "key"}}
    files, (keys,) = [scratch / "one.jsonl", scratch / "two.jsonl"], as_keys([range(8)])
    for file in files:
        service = start_service(trace_file=file, **settings.get(shared, {}))
        open_tensor_store(cleanup, service).prefetch(keys).result()
        wait_until(file.read_text)
    result = plan(*files, "--blocks", 100)
    assert hit_rate(result) == (0.5 if shared else 0)
    assert any("made under 2 keys" in note for note in result["notes"]) == (not shared)


def test_a_key_that_could_be_guessed_is_refused(scratch):
    (scratch / "key").write_text("hunter2\n")
    options = ("--trace-file", scratch / "trace", "--trace-key-file", scratch / "key")
    assert "could be guessed" in run_cli("serve", "--listen", f"unix:{scratch}/s", *options).stderr


def test_redis_holds_fewer_blocks_than_its_size_divided_by_theirs(trace):
    assert 900 < plan(trace, "--redis-memory", "1GiB", *SHAPE)["redis"]["blocks"] < 0.97 * 1024
