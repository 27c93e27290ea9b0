"""The two ways to cut a block into values, alone and side by side."""

import asyncio
import json
import random
import struct

import pytest
import xxhash

import kvstore
from kvstore.core.namespace import Namespace
from kvstore.core.stats import Stats
from kvstore.core.turns import Place
from kvstore.tiers.redis.tier import RedisTier
from kvstore.tiers.redis.value import cuts_of
from support.blocks import content, fetch, leave_in_redis, outcome, save, tokens, wipe
from support.servers import ROOT, wait_until

# What users have in Redis. If a test of it fails, mend the code and not the sample.
SAMPLE = json.loads((ROOT / "tests/data/redis_v1_cuts.json").read_text())
SPEC, BLOCK_BYTES = kvstore.KVSpec(**SAMPLE["spec"]), 64 << 10


def load_sample(redis, cut):
    """Payloads are left out of the file, since each follows from its block's key."""
    for name, (header, start, stop) in SAMPLE[cut].items():
        key = bytes.fromhex(name.split("{")[1].split("}")[0])
        redis.client.set(name, bytes.fromhex(header) + content(key, BLOCK_BYTES)[start:stop], 100)
    return list(SAMPLE[cut])


def verify(service):
    batches = list(service.admin.verify(None, False))
    return [sum(each[name] for each in batches) for name in ("checked_values", "bad_values")]


@pytest.mark.parametrize(
    ("block_bytes", "bounds"),
    [
        (32 << 10, None),
        (64 << 10, (0, 65_280, 65_536)),
        (737_280, (0, 655_104, 737_280)),
        (1_124_352, (0, 1_048_320, 1_124_352)),
        (2 << 20, (0, 2_096_896, 2_097_152)),
        ((2 << 20) - 256, None),
        ((2 << 20) - 255, (0, 2_096_896, 2_096_897)),
        # The allocator would add just over 1/32, and then just under.
        (2_033_601, (0, 1_834_752, 2_033_601)),
        (2_033_602, None),
        (4 << 20, None),
        (5 << 20, (0, 4_194_048, 5_242_368, 5_242_880)),
        (32 << 20, None),
    ],
)
def test_where_a_block_is_cut_never_changes(block_bytes, bounds):
    *fitted, plain = cuts_of(block_bytes)
    assert [cut.bounds for cut in fitted] == ([bounds] if bounds else [])
    assert plain.bounds == (*range(0, block_bytes, 4_194_048), block_bytes)


def test_fitted_values_are_what_the_manual_says_and_waste_no_memory(
    either_product, open_store, service, redis
):
    store = open_store(service, SPEC)
    (key,) = keys = store.keys(tokens(1))
    save(store, keys)
    payloads, used = [], 0
    for part, label in enumerate(("00", "01")):
        value = redis.client.get(name := redis.key(store, key, label))
        assert struct.unpack_from("<4sHHII", value) == (b"KVSB", 1, 0, part, len(value) - 48)
        covered = value[:32] + name.removeprefix("kvstore:v1:").encode() + value[48:]
        assert value[32:48] == xxhash.xxh3_128_digest(covered)
        assert 86000 < redis.client.ttl(name) <= 86400
        payloads.append(value[48:])
        used += redis.client.memory_usage(name)
    assert b"".join(payloads) == content(key, BLOCK_BYTES)
    assert used < 1.02 * BLOCK_BYTES


@pytest.mark.parametrize("cut", ["plain", "fitted"])
def test_a_stored_sample_is_found_read_renewed_verified_counted_and_cleared(
    open_store, service, redis, cut
):
    names = load_sample(redis, cut)
    store = open_store(service, SPEC)
    keys = store.keys(SAMPLE["token_ids"], SAMPLE["salt"])
    assert store.lookup(keys).num_blocks == 2
    assert verify(service) == [len(names), 0]
    (listed,) = service.admin.namespaces(measure_remote=True)["namespaces"]
    assert listed["remote_blocks"] == 2
    assert fetch(store, keys).from_remote == 2
    wait_until(lambda: min(map(redis.client.ttl, names)) > 100)
    wipe(store)
    service.admin.clear(None, ["host"])
    save(store, keys)
    assert len(redis.first_parts()) == 2, "a block that Redis has is not stored again"
    assert service.admin.clear(None, ["remote"])["remote_values"] == len(names)


def test_an_erasure_takes_every_part_of_a_fitted_block(service, redis):
    names = load_sample(redis, "fitted")
    assert service.admin.erase(salt="another")["remote_values"] == 0
    assert service.admin.erase(salt=SAMPLE["salt"])["remote_values"] == len(names)
    assert not redis.client.exists(*names)


@pytest.mark.parametrize("harm", ["lost", "damaged"])
@pytest.mark.parametrize("label", ["00", "01"])
def test_a_block_needs_all_its_parts_in_one_cut(open_store, service, redis, label, harm):
    store = open_store(service, SPEC)
    keys = store.keys(SAMPLE["token_ids"], SAMPLE["salt"])
    for has_plain_copy in (False, True):
        leave_in_redis(store, service, keys)
        name = redis.key(store, keys[1], label)
        redis.client.delete(name) if harm == "lost" else redis.client.setrange(name, 60, "junk")
        if has_plain_copy:
            load_sample(redis, "plain")
        assert outcome(store, keys)[0] == 1 + has_plain_copy
    failures = 2 * (harm == "damaged")
    wait_until(lambda: service.status()["redis"]["checksum_failures"] == failures)


def test_of_two_copies_the_plain_one_ages_out(open_store, service, redis):
    plain, fitted = load_sample(redis, "plain"), load_sample(redis, "fitted")
    store = open_store(service, SPEC)
    assert fetch(store, store.keys(SAMPLE["token_ids"], SAMPLE["salt"])).from_remote == 2
    wait_until(lambda: min(map(redis.client.ttl, fitted)) > 100)
    assert 0 < max(map(redis.client.ttl, plain)) <= 100


def test_verify_keeps_requests_in_flight_and_counts_as_no_use(
    either_product, open_store, service, redis
):
    store = open_store(service, SPEC)
    save(store, keys := store.keys(tokens(30)))
    name, damaged = redis.key(store, keys[0], "00"), redis.key(store, keys[17], "01")
    redis.client.setrange(damaged, 60, "junk")
    wait_until(lambda: redis.client.object("idletime", name) >= 2)
    sends = redis.client.info()["total_reads_processed"]
    assert verify(service) == [60, 1]
    assert redis.client.info()["total_reads_processed"] - sends < 45
    if not redis.client.info()["redis_version"].startswith("7.0"):
        assert redis.client.object("idletime", name) >= 2


@pytest.mark.parametrize("is_cluster", [False, True])
def test_a_lookup_is_exact_whatever_the_cuts_and_gaps(start_redis, is_cluster):
    redis, rng = start_redis(*["cluster-enabled yes"] * is_cluster), random.Random(0)
    if is_cluster:
        redis.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: redis.client.cluster("INFO")["cluster_state"] == "ok")
    namespace = Namespace(
        {"model": "m", "block_size": "16", "hash_algo": "xxhash", "hash_seed": ""}
        | {"block_bytes": str(BLOCK_BYTES)}
    )
    whole = [("00", "01"), ("0",), ("0", "00"), ("0", "00", "01")]

    async def look_up():
        remote = RedisTier(kvstore.CacheConfig(redis_url=redis.url), Stats())
        for _ in range(120):
            length = rng.choice([1, 63, 64, 65, 128, 129, 192, rng.randrange(1, 600)])
            keys = [rng.randbytes(16) for _ in range(length)]
            # One cut up to some block and another after it, or all of them mixed.
            change, choices = rng.randrange(length), rng.choice([1, 1, 4])
            early, late = rng.sample(whole, choices), rng.sample(whole, choices)
            labels = [rng.choice(early if at < change else late) for at in range(length)]
            edges = [0, 63, 64, 65, 128, length - 1, length, rng.randrange(length)]
            gap = min(rng.choice(edges), length)
            for at in range(gap, min(gap + rng.choice([1, length]), length)):
                labels[at] = rng.choice([(), ("00",), ("01",)])
            with redis.client.pipeline(transaction=False) as pipe:
                for key, stored in zip(keys, labels, strict=True):
                    for label in stored:
                        pipe.set(f"kvstore:v1:{namespace.id}:{{{key.hex()}}}:{label}", 1)
                pipe.execute()
            assert await remote.count_leading(namespace, keys, Place()) == gap
            assert await remote.has(namespace, keys, Place()) == [x in whole for x in labels]
        remote.close()

    asyncio.run(look_up())
