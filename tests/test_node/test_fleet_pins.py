"""Pins that every node of a Redis holds, and namespaces' sizes there."""

import pytest

import kvstore
from kvstore.tiers.redis.census import MOST_KEYS
from support.servers import wait_until

from .test_erase import FIELDS, TOKENS, put, values


def pin(service, **how):
    how = {"lifetime": 600, "timeout": 10, "fleet": True} | how
    return service.admin.pin(token_ids=TOKENS, namespace=FIELDS, **how)["pin"]


def held(service):
    return [(each["label"], each["num_blocks"], each["fleet"]) for each in service.status()["pins"]]


def test_every_node_holds_it_until_any_one_unpins_it(service, start_service, redis):
    other = start_service(redis_url=redis.url)
    put(service, None)
    name = pin(service, label="system prompt ü")["id"]
    service.kill()
    service.start()
    nodes = service, other, start_service(redis_url=redis.url)
    for node in nodes:
        wait_until(lambda node=node: held(node) == [("system prompt ü", 8, True)])
        assert node.status()["host"]["pinned_bytes"] == 8 * 4096
    assert pin(other, fleet=False, lifetime=5000)["id"] == name
    wait_until(lambda: service.status()["pins"][0]["seconds_left"] > 600)
    assert held(service) == [("system prompt ü", 8, True)]
    other.admin.unpin(name)
    for node in nodes:
        wait_until(lambda node=node: not held(node))
        node.wait_for_no_pins()


def test_running_nodes_put_it_back_into_a_redis_that_lost_it(service, start_service, redis):
    put(service, None)
    name = pin(service, label="l")["id"]
    service.wait_for_redis()
    redis.client.flushall()
    wait_until(lambda: values(redis) == 8)
    new = start_service(redis_url=redis.url)
    wait_until(lambda: held(new) == held(service) == [("l", 8, True)])
    new.admin.unpin(name)
    wait_until(lambda: not held(service))


def test_it_keeps_its_blocks_in_redis_and_ends_with_its_time_or_tenant(start_service, redis):
    service = start_service(redis_url=redis.url, redis_ttl="3s")
    put(service, "s")
    pin(service, salt="s")
    service.wait_for_redis()
    redis.client.delete(*redis.client.keys("kvstore:v1:*:{*}:0"))
    wait_until(lambda: values(redis) == 8)
    service.admin.erase(salt="s")
    assert not held(service)
    put(service, None)
    pin(service, lifetime=0.5)
    wait_until(lambda: redis.client.hkeys("kvstore:v1:{fleet}:pins") == [b"version"])
    assert not held(service)


def test_a_node_that_is_too_small_or_a_damaged_record_spoils_nothing(service, start_service, redis):
    small = start_service(redis_url=redis.url, max_pinned=4096)
    redis.client.hset("kvstore:v1:{fleet}:pins", mapping={"a": "[", "b": '{"keys": 1}'})
    put(service, None)
    pin(service, label="l")
    wait_until(lambda: "max_pinned" in small.log)
    assert (held(small), held(service)) == ([("l", 0, True)], [("l", 8, True)])


def test_it_needs_redis_and_a_printable_label(start_service):
    service = start_service()
    put(service, None)
    with pytest.raises(kvstore.ConflictError, match="no redis_url"):
        pin(service)
    with pytest.raises(ValueError, match="printable"):
        pin(service, fleet=False, label="\x1b[2J")
    assert pin(service, fleet=False, label="mine")["label"] == "mine"


def test_a_namespaces_size_and_age_in_redis_are_counted_or_estimated(service, redis):
    put(service, None)
    key = redis.client.keys("kvstore:v1:*:{*}:0")[0]
    redis.client.restore(key, 0, redis.client.dump(key), replace=True, idletime=500)
    for _ in range(2):  # Measuring is no use of a value.
        reply = service.admin.namespaces(measure_remote=True)
        (listed,) = reply["namespaces"]
        assert (listed["remote_blocks"], listed["remote_bytes"]) == (8, 8 * 4096)
        assert listed["remote_min_idle_seconds"] < 100 < 500 <= listed["remote_max_idle_seconds"]
        assert not reply["remote_is_estimate"]

    count = MOST_KEYS * 3 // 2
    script = "for i=1,ARGV[1] do redis.call('set', string.format(ARGV[2], i), '') end"
    redis.client.eval(script, 0, count, "kvstore:v1:" + "a" * 16 + ":{%032x}:0")
    reply = service.admin.namespaces(measure_remote=True)
    assert reply["remote_is_estimate"]
    assert max(x["remote_blocks"] for x in reply["namespaces"]) == pytest.approx(count, rel=0.01)
