"""`kvstore erase` across nodes that share a Redis."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import kvstore
from kvstore.client import calls
from kvstore.v1 import blocks_pb2, blocks_pb2_grpc
from support.servers import wait_until

FIELDS = {"model": "m", "block_size": "1", "block_bytes": "4096", "hash_algo": "sha256_cbor"}
FIELDS |= {"hash_seed": "vllm-none-hash"}
TOKENS = list(range(8))
DATA = [bytes(4096)] * 8


def put(service, salt, tokens=TOKENS, **chain):
    return service.admin.put(DATA, tokens, namespace=FIELDS, salt=salt, **chain)


def found(service, salt):
    return service.admin.lookup(TOKENS, namespace=FIELDS, salt=salt).num_blocks


def fetch(service, salt=None, tokens=TOKENS, **chain):
    job = service.admin.prefetch(tokens, namespace=FIELDS, salt=salt, timeout=10, **chain)
    return job.result().num_blocks


def values(redis):
    return len(redis.client.keys("kvstore:v1:*:{*}:0"))


def use(service, salt, tier="host"):
    tenants = {each["id"]: each for each in service.status()["tenants"]}
    return tenants.get(kvstore.tenant_id(salt), {}).get(f"{tier}_bytes", 0)


@pytest.fixture
def node(start_service, redis, scratch):
    def node(name, disk=False, url=redis.url):
        where = {"disk_path": scratch / name, "disk_size": "8MiB"} if disk else {}
        return start_service(node_name=name, **where, **{"redis_url": url} if url else {})

    return node


def is_listed(redis, count):
    return redis.client.hlen("kvstore:v1:{fleet}:nodes") == count + 1


def test_any_node_erases_every_tier_of_every_node_and_spares_other_tenants(node, redis):
    first, second, leader = node("first", disk=True), node("second"), node("leader")
    for salt in ("gone secret", "stays", None):
        put(first, salt)
    # A router that sends bare keys does not say whose they are.
    bare = list(map(bytes, kvstore.block_keys(TOKENS, 1, salt="gone secret")))
    assert fetch(second, tokens=None, keys=bare) == 8
    wait_until(lambda: is_listed(redis, 2))

    report = leader.admin.erase(salt="gone secret")
    assert (report["remote_values"], report["unreached"]) == (8, [])
    removed = {x["node_name"]: (x["host_blocks"], x["disk_blocks"]) for x in report["nodes"]}
    assert removed == {"first": (8, 8), "second": (8, 0), "leader": (0, 0)}
    assert values(redis) == 16
    for service in (first, second):
        assert [found(service, salt) for salt in ("gone secret", "stays", None)] == [0, 8, 8]
        assert "gone secret" not in service.log + str(service.status())
    assert not any(
        b"gone secret" in key + redis.client.dump(key) for key in redis.client.scan_iter()
    )

    wait_until(lambda: not first.status()["erasures"]["unfinished"])
    put(first, "gone secret")
    assert fetch(leader, "gone secret") == 8


def test_a_node_that_was_down_is_named_and_catches_up_before_it_serves(node, redis, proxy):
    down, leader = node("down", disk=True, url=proxy.url), node("leader")
    put(down, "gone"), put(down, None)
    down.process.terminate()
    down.process.wait()
    (problem,) = leader.admin.erase(salt="gone")["unreached"]
    assert "node 'down' has not answered" in problem

    redis.freeze()
    down.start()
    wait_until(lambda: fetch(down) == 8)
    assert use(down, "gone", "disk") > 0
    assert fetch(down, "gone") == 0
    redis.thaw()
    wait_until(lambda: not use(down, "gone", "disk"))
    assert fetch(down, "gone") == 0
    assert leader.admin.erase(salt="gone")["unreached"] == []


def test_a_frozen_node_serves_nothing_of_the_tenant_when_it_wakes(node, redis):
    frozen, leader = node("frozen"), node("leader")
    put(frozen, "gone")
    frozen.freeze()
    assert leader.admin.erase(salt="gone")["unreached"]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fetch, frozen, "gone")
        time.sleep(0.2)  # So that the request is the first thing that it sees.
        frozen.thaw()
        assert waiting.result() == 0
    wait_until(lambda: not use(frozen, "gone"))


def test_a_node_that_was_cut_off_does_not_write_its_backlog_back(redis, node):
    redis.client.execute_command("ACL", "SETUSER", "cut", "on", ">x", "~*", "+@all")
    cut_off = node("cut", url=redis.url.replace("//", "//cut:x@"))
    leader = node("leader", url=redis.url)
    put(cut_off, "other")
    redis.client.execute_command("ACL", "SETUSER", "cut", "off")
    redis.client.client_kill_filter(user="cut")
    cut_off.wait_for_redis(healthy=False)
    put(cut_off, "gone"), put(cut_off, None)
    assert found(cut_off, "gone") == 8
    assert leader.admin.erase(salt="gone")["unreached"]
    redis.client.execute_command("ACL", "SETUSER", "cut", "on")
    wait_until(lambda: not use(cut_off, "gone") and values(redis) == 16)
    assert redis.client.info("commandstats")["cmdstat_set"]["calls"] == 16


def test_an_erasure_that_finds_redis_down_says_so_and_finishes_later(node, redis):
    leader = node("leader")
    put(leader, "gone")
    redis.freeze()
    report = leader.admin.erase(salt="gone")
    assert report["nodes"][0]["host_blocks"] == 8
    assert "keeps trying" in report["unreached"][0]
    assert leader.status()["erasures"]["unfinished"] == [kvstore.tenant_id("gone")]
    redis.thaw()
    wait_until(lambda: not leader.status()["erasures"]["unfinished"])
    assert values(redis) == 0


def test_a_leader_that_restarts_finishes_its_erasure(node, redis):
    slow, leader = node("slow"), node("leader")
    put(slow, "gone")
    slow.kill()
    with ThreadPoolExecutor(1) as pool:
        erasing = pool.submit(leader.admin.erase, salt="gone")
        wait_until(lambda: redis.client.exists("kvstore:v1:{fleet}:erasures"))
        leader.kill()
        assert erasing.exception()
    assert values(redis) == 8
    leader.start()
    wait_until(lambda: values(redis) == 0, 30)


def test_blocks_from_before_tenants_are_never_served_to_an_erased_salt(node, redis):
    service = node("only")
    keys = list(map(bytes, kvstore.block_keys(TOKENS, 1, salt="old")))
    put(service, None, tokens=None, keys=keys)  # As the first release stored them.
    assert service.admin.erase(salt="old")["remote_values"] == 0
    assert fetch(service, "old") == 0
    assert values(redis) == 0
    assert service.status()["redis"]["checksum_failures"] == 0


def test_every_erasure_takes_blocks_that_are_only_said_to_be_salted(node, redis):
    service = node("only")
    keys = list(map(bytes, kvstore.block_keys(TOKENS, 1, salt="somebody")))
    put(service, None, tokens=None, keys=keys, salted=True)
    report = service.admin.erase(salt="anybody")
    assert (report["remote_values"], report["nodes"][0]["host_blocks"]) == (8, 8)


def test_without_redis_a_node_erases_its_own_tiers(node):
    service = node("only", disk=True, url=None)
    put(service, "gone"), put(service, "stays")
    (removed,) = service.admin.erase(salt="gone")["nodes"]
    assert (removed["host_blocks"], removed["disk_blocks"]) == (8, 8)
    service.kill()
    service.start()
    wait_until(lambda: fetch(service, "stays") == 8)
    assert found(service, "gone") == 0


def test_an_emptied_redis_is_told_of_erasures_again(node, redis):
    service = node("only")
    service.admin.erase(salt="gone")
    wait_until(lambda: service.status()["erasures"]["behind_seconds"] < 0.1)
    redis.client.flushall()
    wait_until(
        lambda: redis.client.hexists("kvstore:v1:{fleet}:erasures", kvstore.tenant_id("gone"))
    )


def test_a_user_who_may_not_read_hashes_still_stores_salted_blocks(redis, node):
    redis.client.execute_command("ACL", "SETUSER", "few", "on", ">x", "~*", "+@all", "-@hash")
    service = node("only", url=redis.url.replace("//", "//few:x@"))
    put(service, "s")
    assert values(redis) == 8
    assert "follows no erasures" in service.log
    assert "Redis refuses a command" in service.admin.erase(salt="s")["unreached"][0]


@pytest.mark.parametrize("whose", [{"tenant_id": "none"}, {"tenant_id": "my secret"}])
def test_what_is_no_tenant_is_refused_without_being_repeated(whose, service):
    with pytest.raises(ValueError, match="tenant") as refusal:
        service.admin.erase(**whose)
    assert "my secret" not in str(refusal.value)


def test_a_node_signs_the_roster_again_when_redis_has_lost_it(node, redis):
    holder, leader = node("holder"), node("leader")
    put(holder, "gone")
    redis.client.flushall()
    report = leader.admin.erase(salt="gone")
    assert {each["node_name"]: each["host_blocks"] for each in report["nodes"]}["holder"] == 8


def test_a_redis_that_goes_back_to_a_snapshot_is_swept_again(node, redis):
    service = node("only")
    put(service, "gone"), put(service, "stays")
    redis.client.save()
    service.admin.erase(salt="gone")
    redis.kill()
    redis.start()
    wait_until(lambda: redis.client.hlen("kvstore:v1:{fleet}:erasures") == 2)
    assert values(redis) == 8
    assert fetch(service, "gone") == 0


def test_a_node_with_the_first_releases_rights_is_reported(node, redis):
    rights = "+@all", "-hget", "-hgetall", "-getrange"
    redis.client.execute_command("ACL", "SETUSER", "old", "on", ">x", "~*", *rights)
    limited, leader = node("limited", url=redis.url.replace("//", "//old:x@")), node("leader")
    put(limited, "gone")
    assert "may not read the erasures" in leader.admin.erase(salt="gone")["unreached"][0]
    assert "Redis refuses" in limited.admin.erase(salt="other")["unreached"][0]
    assert not redis.client.hexists("kvstore:v1:{fleet}:erasures", kvstore.tenant_id("other"))
    wait_until(lambda: not limited.status()["erasures"]["unfinished"])


def test_a_put_that_began_before_an_erasure_stores_nothing_after_it(node):
    service = node("only", url=None)

    fields = FIELDS | {"block_bytes": str(1 << 20)}
    chain = calls.block_fields([1, 2], namespace=fields, salt="gone")

    def requests():
        yield blocks_pb2.PutRequest(**chain, data=bytes(1 << 20))
        wait_until(lambda: use(service, "gone"))
        service.admin.erase(salt="gone")
        yield blocks_pb2.PutRequest(data=bytes(1 << 20))

    with grpc.insecure_channel(service.address) as channel:
        blocks_pb2_grpc.BlockServiceStub(channel).Put(requests(), timeout=30)
    assert not use(service, "gone")


def test_many_erasures_from_two_leaders_at_once_all_end_with_clean_reports(node, redis):
    nodes = node("one"), node("two")
    salts = [f"tenant {number}" for number in range(40)]
    for service in nodes:
        put(service, salts[0]), put(service, service.address)
    with ThreadPoolExecutor(2 * len(salts)) as pool:
        erasing = [pool.submit(each.admin.erase, salt=salt) for salt in salts for each in nodes]
    assert [problem for each in erasing for problem in each.result()["unreached"]] == []
    assert values(redis) == 16
    for service in nodes:
        wait_until(lambda service=service: not service.status()["erasures"]["unfinished"])


def test_damaged_records_are_ignored(node, redis):
    damaged = {"0" * 16: '{"id": "x", "missed": null}', "1" * 16: "[" * 100_000, "none": "{}"}
    redis.client.hset("kvstore:v1:{fleet}:erasures", mapping=damaged | {"version": "1"})
    redis.client.hset("kvstore:v1:{fleet}:nodes", "x", '{"reports": null}')
    service = node("only")
    put(service, "gone")
    report = service.admin.erase(salt="gone")
    assert (report["remote_values"], report["unreached"]) == (8, [])
