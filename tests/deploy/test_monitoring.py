"""A real Prometheus scrapes the rendered pod, and answers the dashboard's and alerts' queries."""

import json
import os
import re
from itertools import count

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deploy.chart import ROUTED
from deploy.history import ON_HISTORY, Prometheus
from deploy.kubelet import get
from kvstore.client.admin_client import AdminClient
from kvstore.core.mode import Mode
from support.servers import ROOT

pytestmark = pytest.mark.timeout(600)

BLOCK = 1 << 20
FIELDS = {"model": "m", "block_size": "1", "hash_algo": "sha256_cbor", "hash_seed": "0"}
TARGET = {"namespace": FIELDS | {"block_bytes": str(BLOCK)}}
DISK = {"size": "64Mi", "hostPaths": ["/mnt/nvme0"], "writeBudget": "32Mi"}


class Monitored:
    def __init__(self, install, tiers, scratch, cleanup):
        values = ROUTED | {
            "hostMemory": "16Mi",
            "auth": {"secret": "tokens", "rights": ["admin"]},
            "config": {"max_pinned": "16Mi"},
            "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True},
        }
        self.node, self._cleanup, self.prompts = install(values | tiers), cleanup, count()
        self.provoked = set()
        self.restart()
        objects = self.node.objects
        rules = objects["PrometheusRule", "kvstore"]["spec"]
        self.alerts = {rule["alert"]: rule["expr"] for rule in rules["groups"][0]["rules"]}
        self.live_alerts = self.alerts.keys() - ON_HISTORY
        self.dashboard = json.loads(objects["ConfigMap", "kvstore-grafana"]["data"]["kvstore.json"])
        (endpoint,) = objects["PodMonitor", "kvstore"]["spec"]["podMetricsEndpoints"]
        self.path, self.job = endpoint["path"], endpoint["relabelings"][0]["replacement"]
        target = {"targets": [f"127.0.0.1:{self.node.ports[9410]}"], "labels": {"pod": "a"}}
        config = {
            "global": {"scrape_interval": "500ms"},
            "rule_files": ["rules.json"],
            "scrape_configs": [
                {"job_name": self.job, "metrics_path": self.path, "static_configs": [target]}
            ],
        }
        (scratch / "rules.json").write_text(json.dumps(rules))
        self.prometheus = cleanup.enter_context(Prometheus(scratch, config))
        self.query = self.prometheus.query
        self.prometheus.wait_for(lambda: self.query("kvstore_engines"))

    def restart(self):
        if self.node.pods:
            self.service.kill()
        self.service = self.node.pod("kvstore").start().running["kvstore"]
        client = AdminClient(self.node.address("kvstore"), token="for-admins")
        self.client = self._cleanup.enter_context(client)

    def save(self, blocks=1):
        """A new prompt, which is then below host memory alone."""
        tokens = [next(self.prompts)] * blocks
        self.client.put([bytes(BLOCK)] * blocks, tokens, **TARGET)
        self.client.clear(None, ["host"])
        return tokens

    def fires(self, alert):
        # Shorter windows, and without `for`.
        return self.query(self.alerts[alert].replace("[5m]", "[5s]"))

    def provoke(self, alert, fault):
        # Waited for, since a busy machine can make one scrape fail or one round trip slow.
        self.prometheus.wait_for(lambda: not self.fires(alert))
        self.provoked.add(alert)
        self.prometheus.wait_for(lambda: (fault(), self.fires(alert))[1], 90)


@pytest.fixture
def monitor(install, scratch, cleanup):
    return lambda **tiers: Monitored(install, tiers, scratch, cleanup)


def test_every_metric_is_in_a_real_scrape_and_every_panel_has_data(monitor, redis, engine):
    monitored = monitor(redis={"url": redis.url}, disk=DISK)
    stand_in = monitored.node.pod("kvstore-vllm").start(engine).running["vllm"]
    stand_in.wait_for(lambda: monitored.query("kvstore_tenant_prompt_tokens_total"))
    assert monitored.client.get(monitored.save(), **TARGET)
    panels = [it["expr"] for panel in monitored.dashboard["panels"] for it in panel["targets"]]
    text = get(monitored.node.ports[9410], monitored.path)[1]
    scraped = {it.name for family in text_string_to_metric_families(text) for it in family.samples}
    named = set(re.findall(r"\bkvstore_\w+", json.dumps([monitored.dashboard, monitored.alerts])))
    assert named and named - scraped == set()
    variables = {"$job": monitored.job, "$pod": ".*", "$__rate_interval": "1m", "$__range": "1h"}
    for expression in panels:
        query = re.sub(r"\$\w+", lambda found: variables[found[0]], expression)
        monitored.prometheus.wait_for(lambda query=query: monitored.query(query))


def test_each_alert_is_quiet_until_its_fault_and_is_in_the_manual(monitor, redis, proxy):
    monitored = monitor(redis={"url": proxy.url})
    client, provoke = monitored.client, monitored.provoke

    def corrupt():
        redis.client.flushall()
        tokens = monitored.save()
        for key in redis.client.scan_iter():
            if redis.client.type(key) == b"string" and redis.client.strlen(key) > BLOCK // 2:
                redis.client.setrange(key, 1000, "flipped")
        client.get(tokens, **TARGET)

    def restart():
        monitored.client.prefetch([next(monitored.prompts)], **TARGET).result()
        counted = 'kvstore_queried_blocks_total{tier="host"}'
        monitored.prometheus.wait_for(lambda: monitored.query(f"{counted} > 0"))
        monitored.restart()
        monitored.prometheus.wait_for(lambda: monitored.query(f"{counted} == 0"))

    assert client.get(monitored.save(), **TARGET)
    monitored.prometheus.wait_for(lambda: monitored.query("rate(kvstore_prefetches_total[1m]) > 0"))
    monitored.prometheus.wait_for(lambda: not any(map(monitored.fires, monitored.live_alerts)))

    provoke("KVStoreCorruptBlocks", corrupt)
    long = monitored.save(15)
    provoke(
        "KVStoreArenaPinned",
        lambda: client.status()["pins"] or client.pin(600, 30, token_ids=long, **TARGET),
    )
    client.unpin(client.status()["pins"][0]["id"])
    provoke("KVStoreNotOn", lambda: client.set_mode(Mode.READ_ONLY))
    client.set_mode(Mode.ON)
    provoke("KVStoreRedisSlow", lambda: setattr(proxy, "bytes_a_second", 150))
    provoke(
        "KVStorePrefetchTimeouts",
        lambda: client.prefetch([next(monitored.prompts)], timeout=0.01, **TARGET).result(),
    )
    provoke("KVStoreRedisDown", redis.kill)
    provoke("KVStoreDroppingSaves", monitored.save)
    provoke("KVStoreRestarting", restart)
    provoke("KVStoreDown", monitored.service.kill)
    assert monitored.provoked == {alert for alert in monitored.live_alerts if "Disk" not in alert}
    manual = (ROOT / "docs/kubernetes.md").read_text()
    assert set(re.findall(r"^\| `(KVStore\w+)`", manual, re.M)) == set(monitored.alerts)


def test_each_disk_alert_is_quiet_until_its_fault(monitor, scratch):
    monitored = monitor(disk=DISK)
    (folder,) = scratch.glob("mnt/nvme0/*/blocks")

    def corrupt():
        tokens = monitored.save()
        with max(folder.iterdir(), key=lambda file: file.stat().st_size).open("r+b") as file:
            for offset in range(BLOCK // 2, file.seek(0, os.SEEK_END), BLOCK):
                os.pwrite(file.fileno(), b"flipped", offset)
        monitored.client.get(tokens, **TARGET)

    def lose_drive():
        if folder.exists():
            folder.parent.rename(scratch / "unmounted")
        monitored.save()

    assert monitored.client.get(monitored.save(), **TARGET)
    monitored.prometheus.wait_for(lambda: monitored.query("rate(kvstore_prefetches_total[1m]) > 0"))
    monitored.prometheus.wait_for(lambda: not any(map(monitored.fires, monitored.live_alerts)))

    monitored.provoke("KVStoreDiskCorruptBlocks", corrupt)
    assert not monitored.fires("KVStoreCorruptBlocks")
    monitored.provoke("KVStoreDiskBudgetSpent", lambda: monitored.save(4))
    # Without Redis those saves are lost, but as the operator asked.
    assert monitored.query('rate(kvstore_dropped_blocks_total{cause="write_budget"}[5s]) > 0')
    assert not monitored.fires("KVStoreDroppingSaves")
    monitored.provoke("KVStoreDiskDown", lose_drive)
    assert get(monitored.node.ports[9410], "/healthz")[0] == 200
    assert monitored.provoked == {alert for alert in monitored.live_alerts if "Disk" in alert}
