import asyncio
import dataclasses
import json
import re
import threading
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

import kvstore
from kvstore.node.node import Node
from kvstore.tiers.lower import open_lower_tier
from kvstore.tools.local_redis import free_port
from support.blocks import BLOCK_BYTES, SPEC, fetch, save, tokens, wipe
from support.servers import ROOT, wait_until


def test_metrics_count_by_tier_and_logs_hold_no_secrets(open_store, start_service, start_redis):
    redis, port = start_redis("requirepass hunter2"), free_port()
    service = start_service(
        redis_url=f"redis://:hunter2@127.0.0.1:{redis.port}",
        metrics_listen=f"127.0.0.1:{port}",
        host_memory=6 * BLOCK_BYTES,
        log_format="json",
        log_level="debug",
    )
    store = open_store(service, dataclasses.replace(SPEC, model="users-model"), 'users"engine')
    keys = store.keys(tokens(4, 7))
    save(store, keys)
    save(store, store.keys(tokens(4)))
    wipe(store)
    state = fetch(store, keys)
    assert (state.from_host, state.from_remote, fetch(store, keys).from_device) == (2, 2, 4)
    wait_until(lambda: service.status()["device"]["hit_blocks"])

    text = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read().decode()
    families = list(text_string_to_metric_families(text))
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert [samples["kvstore_hit_blocks_total", t] for t in ("device", "host", "remote")] == [
        4,
        2,
        2,
    ]
    assert samples["kvstore_written_bytes_total", "remote"] == 8 * BLOCK_BYTES
    assert samples["kvstore_evicted_blocks_total", "host"] == 4
    assert samples["kvstore_prefetches_total", "complete"] == 1
    assert samples["kvstore_operation_seconds_count", "prefetch", "remote"] == 1
    assert samples["kvstore_redis_up",] == 1
    documented = set(
        re.findall(r"`(kvstore_\w+?)(?:_total)?`", (ROOT / "docs/operations.md").read_text())
    )
    names = {family.name for family in families if not family.name.endswith("_created")}
    assert names == {name for name in documented if not name.startswith("kvstore_disk_")}
    assert "users" not in text

    records = [json.loads(line) for line in service.log.splitlines()]
    assert any('users"engine' in record["message"] for record in records)
    for secret in ("hunter2", "700001"):
        assert secret not in text + service.log


def test_a_stuck_worker_makes_the_node_unhealthy(redis):
    async def run():
        node, unstick = (
            Node(kvstore.CacheConfig(host_memory="1MiB", redis_url=redis.url), open_lower_tier),
            threading.Event(),
        )
        node.lower.remote._stuck_after = 0.2
        (server,) = await node.lower.remote.all_servers()
        stuck = asyncio.ensure_future(
            node.lower.remote.call(server, "read", lambda _: unstick.wait())
        )
        states = [node.broken]
        await asyncio.sleep(0.5)
        states.append(node.broken)
        unstick.set()
        await stuck
        states.append(node.broken)
        node.close()
        return states

    assert asyncio.run(run()) == [False, True, False]
