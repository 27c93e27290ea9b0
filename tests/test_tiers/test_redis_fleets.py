"""Redis as fleets run it: Cluster, Sentinel, TLS, ACL users, Unix sockets and password files."""

import asyncio
from collections import Counter

import pytest
import trustme

import kvstore
from kvstore.core.stats import Stats
from kvstore.core.tiers import Interrupt
from kvstore.tiers.redis.tier import RedisTier
from kvstore.tiers.redis.url import RedisUrl
from kvstore.tools.local_redis import connect, free_port
from support.blocks import (
    BLOCK_BYTES,
    LARGE,
    SPEC,
    content,
    fetch,
    leave_in_redis,
    outcome,
    save,
    tokens,
    wipe,
)
from support.fleets import ClusterFleet, SentinelFleet, SentinelProcess
from support.servers import wait_until, within

# The least that the manual says a user needs.
RIGHTS = "~kvstore:* +get +set +exists +pexpire +touch +unlink +hset +cluster|slots +asking"


@pytest.fixture
def cluster(cleanup, scratch):
    return cleanup.enter_context(ClusterFleet(scratch))


def round_trip(store, service, keys):
    leave_in_redis(store, service, keys)
    assert store.lookup(keys).num_blocks == len(keys)
    assert fetch(store, keys).from_remote == len(keys)


def from_redis(store, service, keys):
    wipe(store)
    service.admin.clear(None, ["host"])
    return fetch(store, keys).from_remote


def test_a_prefix_spreads_over_a_cluster_and_admin_commands_reach_every_shard(
    open_store, start_service, cluster
):
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{cluster.servers[1].port}"
    service = start_service(redis_url=f"redis://{hosts}", host_memory="32MiB")
    store = open_store(service, blocks=900)
    keys = store.keys(tokens(900))
    round_trip(store, service, keys)
    large = open_store(service, LARGE, blocks=2)
    round_trip(large, service, large.keys(tokens(2)))
    assert all(server.client.dbsize() > 200 for server in cluster.servers)
    assert not any(
        server.client.info("errorstats").get("errorstat_MOVED") for server in cluster.servers
    )

    name = cluster.servers[0].key(store, keys[700])
    cluster.owner(cluster.slot_of(name)).client.setrange(name, 100, b"rot")
    *_, checked = service.admin.verify(None, drop=True)
    assert (checked["checked_values"], checked["bad_keys"]) == (906, [name])
    assert from_redis(store, service, keys) == 700
    assert all(each["in_remote"] for each in service.admin.namespaces()["namespaces"])
    assert "error" not in {check["level"] for check in service.admin.diagnose()["checks"]}
    assert service.admin.clear(None, ["remote"])["remote_values"] == 905
    assert not any(server.client.dbsize() for server in cluster.servers)


def test_a_frozen_shard_costs_only_its_own_blocks(open_store, start_service, cluster):
    service = start_service(redis_url=cluster.url, redis_timeout=1)
    store = open_store(service)
    keys = store.keys(tokens(30))
    leave_in_redis(store, service, keys)
    owners = [cluster.owner(cluster.slot_of(cluster.servers[0].key(store, key))) for key in keys]
    last = max(cluster.servers, key=owners.index)
    last.freeze()
    service.wait_for_redis(healthy=False)
    assert str(last.port) in service.status()["redis"]["problem"]
    with within(0.9):
        assert outcome(store, keys, timeout=30) == (owners.index(last), "miss")
        assert save(store, keys).dropped == Counter(owners)[last]
    last.thaw()
    wait_until(lambda: from_redis(store, service, keys) == 30)


def test_shards_are_read_in_parallel(open_store, start_service, cluster):
    store = open_store(start_service(redis_url=cluster.url))
    save(store, keys := store.keys(tokens(30)))
    owners = [cluster.owner(cluster.slot_of(cluster.servers[0].key(store, key))) for key in keys]
    elsewhere = {at: True for at, owner in enumerate(owners) if owner is not owners[0]}

    async def read():
        remote = RedisTier(kvstore.CacheConfig(redis_url=cluster.url, redis_timeout=60), Stats())
        await remote._replicas.has_looked.wait()  # A new node first asks every shard for its seal.
        owners[0].freeze()
        sound, targets = {}, [memoryview(bytearray(BLOCK_BYTES)) for _ in keys]
        namespace = store._core.namespace
        reading = asyncio.create_task(
            remote.read(namespace, keys, targets, sound.__setitem__, Interrupt())
        )
        await asyncio.to_thread(wait_until, lambda: sound == elsewhere)
        owners[0].thaw()
        await reading
        remote.close()
        return targets

    assert asyncio.run(read()) == list(map(content, keys))


def test_a_slot_on_the_move_is_read_and_written_without_a_miss(open_store, start_service, cluster):
    service = start_service(redis_url=cluster.url, host_memory="32MiB")
    store = open_store(service, LARGE, blocks=2)
    keys = store.keys(tokens(2))
    leave_in_redis(store, service, keys[:1])
    moves = []
    for key in keys:
        source = cluster.owner(slot := cluster.slot_of(cluster.servers[0].key(store, key)))
        moves.append((slot, source, next(each for each in cluster.servers if each is not source)))
        cluster.begin_move(*moves[-1], most_keys=1)  # One part of a block on each side.
    assert from_redis(store, service, keys) == 1
    round_trip(store, service, keys)
    assert moves[0][1].client.info("errorstats")["errorstat_ASK"]["count"]
    for move in moves:
        cluster.end_move(*move)
    assert from_redis(store, service, keys) == 2
    assert service.status()["redis"]["errors"] == 0


def test_a_cluster_may_be_down_at_start_and_fail_over_later(
    open_store, start_service, cleanup, scratch
):
    cluster = cleanup.enter_context(ClusterFleet(scratch, replicas=True))
    seed = cluster.servers[0]
    seed.freeze()
    service = start_service(redis_url=cluster.url, redis_timeout=0.3)
    wait_until(lambda: "no answer" in service.status()["redis"]["problem"])
    seed.thaw()
    store = open_store(service)
    keys = store.keys(tokens(30))
    wait_until(lambda: save(store, keys).dropped == 0)
    wait_until(lambda: sum(len(each.client.keys("*}:0")) for each in cluster.replicas) == 30)
    seed.kill()
    wait_until(lambda: cluster.replicas[0].client.role()[0] == b"master", 30)
    wait_until(lambda: from_redis(store, service, keys) == 30, 30)
    service.wait_for_redis()


def test_the_primary_that_sentinel_names_is_followed(open_store, start_service, cleanup, scratch):
    fleet = cleanup.enter_context(SentinelFleet(scratch))
    url = fleet.url.replace("//", f"//127.0.0.1:{free_port()},")
    service = start_service(redis_url=f"{url}/3")
    store = open_store(service)
    keys = store.keys(tokens(8))
    round_trip(store, service, keys)
    first, second = fleet.servers
    wait_until(lambda: second.client.info("keyspace").get("db3", {}).get("keys") == 9)
    first.kill()
    wait_until(lambda: from_redis(store, service, keys) == 8, 30)
    round_trip(store, service, store.keys(tokens(8, 1)))

    fleet.sentinel.kill()
    assert from_redis(store, service, keys) == 8


def test_sentinel_has_a_password_of_its_own(
    open_store, start_service, start_redis, cleanup, scratch
):
    redis = start_redis("requirepass hunter2")
    settings = ("requirepass hunter3", "sentinel auth-pass cache hunter2")
    sentinel = cleanup.enter_context(SentinelProcess(scratch, redis.port, *settings))
    (file := scratch / "password").write_text("hunter3\n")
    url = f"redis+sentinel://:hunter2@127.0.0.1:{sentinel.port}"
    service = start_service(redis_url=f"{url}/cache", redis_sentinel_password_file=file)
    service.wait_for_redis()
    store = open_store(service)
    round_trip(store, service, store.keys(tokens(2)))
    wrong = start_service(redis_url=f"{url}/other?sentinel_password=hunter3")
    wait_until(lambda: "'other'" in wrong.status()["redis"]["problem"])
    assert "hunter" not in str([wrong.status(), wrong.log, wrong.admin.diagnose()])


def test_tls_checks_the_server_and_shows_a_client_certificate(
    open_store, start_service, start_redis, scratch
):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := scratch / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(
        pem := scratch / "both.pem"
    )
    start_redis(
        f"tls-port {port}", f"tls-cert-file {pem}", f"tls-key-file {pem}", f"tls-ca-cert-file {ca}"
    )
    options = f"?ssl_ca_certs={ca}&ssl_certfile={pem}"
    service = start_service(redis_url=f"rediss://localhost:{port}{options}", host_memory="32MiB")
    for spec, count in ((SPEC, 300), (LARGE, 2)):
        store = open_store(service, spec, blocks=count)
        round_trip(store, service, store.keys(tokens(count)))
    for url in (f"rediss://localhost:{port}", f"rediss://127.0.0.1:{port}{options}"):
        with pytest.raises(kvstore.UnavailableError, match="certificate verify failed"):
            connect(url)


def test_an_acl_user_on_a_unix_socket_whose_password_file_changes(
    open_store, start_service, start_redis, scratch
):
    redis = start_redis(f"unixsocket {scratch}/redis.sock", f"user cache on >first {RIGHTS}")
    (file := scratch / "password").write_bytes("first\r\n".encode("utf-8-sig"))
    service = start_service(
        redis_url=f"unix://cache@{scratch}/redis.sock", redis_password_file=file
    )
    store = open_store(service)
    keys = store.keys(tokens(4))
    round_trip(store, service, keys)
    redis.client.execute_command("ACL", "SETUSER", "cache", "<first", ">second")
    redis.client.client_kill_filter(user="cache")
    service.wait_for_redis(healthy=False)
    file.write_text("second")
    service.wait_for_redis()
    assert from_redis(store, service, keys) == 4


def test_a_user_who_may_not_ask_for_a_clusters_slots_is_told_so(start_service, cleanup, scratch):
    rights = RIGHTS.replace("+cluster|slots", "")
    cluster = cleanup.enter_context(ClusterFleet(scratch, f"user cache on >x1 {rights}", shards=1))
    service = start_service(redis_url=cluster.url.replace("//", "//cache:x1@"))
    wait_until(lambda: "CLUSTER SLOTS" in service.status()["redis"]["problem"])


@pytest.mark.parametrize(
    ("url", "seeds", "name"),
    [
        ("redis://a", [("a", 6379)], None),
        ("rediss://u:p%2C@a:1, [::1]:2/", [("a", 1), ("::1", 2)], None),
        ("redis+sentinel://a,b:5/my%20cache/2", [("a", 26379), ("b", 5)], "my cache"),
        ("unix:///run/redis.sock?db=1", [("/run/redis.sock", 0)], None),
    ],
)
def test_urls_name_their_servers(url, seeds, name):
    parsed = RedisUrl(kvstore.CacheConfig(redis_url=url))
    assert (parsed.seeds, parsed.primary_name) == (seeds, name)


@pytest.mark.parametrize(
    "url",
    [
        "redis://a:port",
        "redis://a/db1",
        "redis://a?tmieout=1",
        "redis://:12#hunter2@a",
        "redis://:12?hunter2@a",
        "redis+sentinel://:hunter2@a",
        "redis://a?ssl_ca_certs=x",
        "unix://",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(kvstore.ConfigError, match="malformed") as refusal:
        RedisUrl(kvstore.CacheConfig(redis_url=url))
    assert "hunter2" not in str(refusal.value)


def test_a_password_file_that_cannot_be_used_is_refused_at_start(scratch):
    (scratch / "empty").write_text("\n")
    for url, file, words in (
        ("redis://a", "absent", "cannot read"),
        ("redis://a", "empty", "is empty"),
        ("redis://:x@a", "empty", "keep one"),
    ):
        with pytest.raises(kvstore.ConfigError, match=words):
            RedisUrl(kvstore.CacheConfig(redis_url=url, redis_password_file=scratch / file))
