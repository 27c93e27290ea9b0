"""`kvstore doctor` against real servers that are set up well and badly."""

import re

import pytest

import kvstore
from kvstore.tiers.redis.doctor import check_redis
from support.fleets import ClusterFleet
from support.servers import ROOT, wait_until

GOOD = ("maxmemory 1gb", "maxmemory-policy allkeys-lru", "maxmemory-samples 10")
NO_CONFIG = 'rename-command CONFIG ""'
TRIAL = "redis read and write"
ACL_LINES = re.findall(
    r"ACL SETUSER kvstore (?:on >PASSWORD )?(.*)", (ROOT / "docs/redis.md").read_text()
)


def diagnose(url, **settings):
    checks = check_redis(kvstore.CacheConfig(redis_url=url, **settings))
    assert "hunter2" not in str(checks)
    return {check["name"]: check for check in checks if check["name"] != "redis round trip"}


def problems(url, **settings):
    found = diagnose(url, **settings).items()
    return {name: (each["level"], each["advice"]) for name, each in found if each["level"] != "ok"}


def as_user(url):
    return url.replace("//", "//cache:hunter2@")


def user(*rules):
    return f"user cache on >hunter2 {' '.join(rules)}"


def test_the_manuals_user_passes_and_leaves_nothing_behind(either_product, start_redis):
    redis = start_redis(*GOOD, user(*ACL_LINES[:3], "+config|get"))
    redis.client.set("theirs", 1)
    assert problems(as_user(redis.url)) == {}
    assert diagnose(as_user(redis.url))["redis commands"]["finding"].endswith("CLIENT NO-TOUCH")
    if not redis.client.info()["redis_version"].startswith("7.0."):
        redis.client.execute_command("ACL SETUSER cache", ACL_LINES[3])
        assert "optional" not in diagnose(as_user(redis.url))["redis commands"]["finding"]
    assert redis.client.keys() == [b"theirs"]
    assert redis.client.info("stats")["total_net_output_bytes"] > 2 * (10 << 20)


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        (user("~* +@all -@write"), "+set"),
        (user("%R~* +@all"), "~kvstore:*"),
        (user("~other:* +@all"), "~kvstore:*"),
        (user("~* +@all -get"), "+get"),
        (user("~* +@all -pexpire"), "+pexpire"),
        ("proto-max-bulk-len 1mb", "proto-max-bulk-len"),
        ("client-query-buffer-limit 2mb", "client-query-buffer-limit"),
        ("client-output-buffer-limit normal 4mb 0 0", "client-output-buffer-limit"),
        ("client-output-buffer-limit normal 5500kb 0 0", "client-output-buffer-limit"),
        ("maxmemory 3mb", "maxmemory"),
    ],
)
def test_a_server_that_cannot_hold_our_blocks_fails_even_without_config(
    either_product, start_redis, setting, advice
):
    redis = start_redis(*GOOD, NO_CONFIG, setting)
    level, found = problems(as_user(redis.url) if "hunter2" in setting else redis.url)[TRIAL]
    assert (level, advice in found) == ("error", True), found
    assert redis.client.dbsize() == 0


def test_the_least_limits_that_are_advised_pass(either_product, start_redis):
    limits = "proto-max-bulk-len 8mb", "client-query-buffer-limit 8mb"
    redis = start_redis(*GOOD, *limits, "client-output-buffer-limit normal 64mb 0 0")
    assert problems(redis.url) == {}
    redis.client.config_set("client-output-buffer-limit", "normal 0 4mb 60")
    assert problems(redis.url).keys() == {"redis client buffers"}


def test_the_trial_follows_the_prefix_and_the_lifetime(start_redis):
    url = as_user(start_redis(*GOOD, user("~team:* +@all -touch")).url)
    assert problems(url, redis_key_prefix="team") == {}
    assert "TOUCH failed" in diagnose(url, redis_key_prefix="team", redis_ttl=0)[TRIAL]["finding"]
    assert r"~a\*:*" in problems(url, redis_key_prefix="a*")[TRIAL][1]


def test_admin_commands_are_warned_of_and_optional_ones_only_named(start_redis):
    redis = start_redis(*GOOD, user(ACL_LINES[0]))
    found = problems(as_user(redis.url))
    assert {level for level, _ in found.values()} == {"warning"}
    asked_for = set(re.findall(r"\+\w+", found["redis commands"][1]))
    assert asked_for == set(ACL_LINES[1].split()) - {"+info"}
    assert redis.client.dbsize() == 0
    redis.client.execute_command("ACL SETUSER cache", *ACL_LINES[1].split())
    check = diagnose(as_user(redis.url))["redis commands"]
    assert check["level"] == "ok"
    assert check["finding"].endswith("OBJECT IDLETIME, MEMORY USAGE, CLIENT NO-TOUCH")


def test_a_key_that_may_not_be_deleted_expires(start_redis):
    redis = start_redis(*GOOD, user("~* +@all -unlink -del -pexpire"))
    assert TRIAL not in problems(as_user(redis.url), redis_ttl=0)
    (key,) = redis.client.keys()
    assert 0 < redis.client.ttl(key) <= 60


def test_the_policy_and_its_samples_are_judged(start_redis):
    redis = start_redis(*GOOD)
    for policy, ttl, level in (
        ("allkeys-lfu", 60, "error"),
        ("allkeys-random", 60, "error"),
        ("volatile-lfu", 60, "error"),
        ("noeviction", 60, "warning"),
        ("volatile-lru", 0, "warning"),
        ("volatile-lru", 60, "ok"),
    ):
        redis.client.config_set("maxmemory-policy", policy)
        assert diagnose(redis.url, redis_ttl=ttl)["redis eviction"]["level"] == level, policy
    redis.client.config_set("maxmemory-samples", 5)
    level, advice = problems(redis.url)["redis samples"]
    assert (level, "74% at 5" in advice) == ("warning", True)
    managed = start_redis(*GOOD, NO_CONFIG)
    assert "by hand" in problems(managed.url).pop("redis samples")[1]
    managed = start_redis("maxmemory 1gb", "maxmemory-policy allkeys-lfu", NO_CONFIG)
    assert problems(managed.url)["redis eviction"][0] == "error"


def test_replicas_buffers_are_judged(either_product, start_redis):
    primary = start_redis(*GOOD, "repl-diskless-sync-delay 0", user("~* +@all -config"))
    replica = start_redis(f"replicaof 127.0.0.1 {primary.port}")
    wait_until(lambda: replica.client.info().get("master_link_status") == "up")
    level, advice = problems(primary.url)["redis replicas"]
    assert level == "warning"
    primary.client.config_set("client-output-buffer-limit", advice.split('"')[1])
    assert problems(primary.url) == {}
    assert "by hand" in problems(as_user(primary.url))["redis replicas"][1]
    assert problems(replica.url)[TRIAL] == ("error", "Point redis_url at the primary.")


def test_every_shard_is_tried(cleanup, scratch):
    rules = user(*ACL_LINES[:3], "+config|get")
    cluster = cleanup.enter_context(ClusterFleet(scratch, *GOOD, rules, shards=2))
    url = as_user(cluster.url)
    assert problems(url) == {}
    for shard in cluster.servers:
        shard.client.config_set("proto-max-bulk-len", "1mb")
        check = diagnose(url)[TRIAL]
        assert (check["level"], f":{shard.port}:" in check["finding"]) == ("error", True)
        shard.client.config_set("proto-max-bulk-len", "8mb")
    assert not any(shard.client.dbsize() for shard in cluster.servers)
    for right in ("asking", "cluster|slots"):
        cluster.servers[0].client.execute_command("ACL SETUSER cache", f"-{right}")
        assert f"+{right}" in str(problems(url))
