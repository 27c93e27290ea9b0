"""What the chart renders, and what it refuses."""

import json
import re
import shutil

import pytest
import yaml

import kvstore
from deploy.chart import (
    BASE,
    CHART,
    DRIVES,
    KV_AWARE,
    ROUTERS,
    SCRAPERS,
    SIDECAR_DISK,
    VARIANTS,
    added_to_container,
    added_to_pod,
    containers,
    helm,
    merged,
    pod_templates,
    render,
)
from kvstore.core.memory import SERVICE_OVERHEAD
from kvstore.core.text import parse_size
from kvstore.core.version import __version__
from support.servers import ROOT
from support.sglang_flags import linker_flags


def settings(objects, tmp_path):
    (file := tmp_path / "kvstore.yaml").write_text(
        objects["ConfigMap", "kvstore"]["data"][file.name]
    )
    return kvstore.CacheConfig.load(file)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_lints_and_its_settings_are_valid_and_name_mounted_files(variant, tmp_path):
    done = helm("lint", "--strict", CHART, values=merged(BASE, VARIANTS[variant]))
    assert done.returncode == 0, done.stdout
    objects = render(VARIANTS[variant])
    named = re.findall(r"/etc/kvstore/[\w./-]+", str(dict(settings(objects, tmp_path))))
    (pod,) = [it for it in pod_templates(objects).values() if "kvstore" in containers(it)]
    secrets = {it["name"]: it["secret"] for it in pod["spec"]["volumes"] if "secret" in it}
    mounted = [
        f"{mount['mountPath']}/{item['path']}"
        for mount in containers(pod)["kvstore"]["volumeMounts"]
        for item in secrets.get(mount["name"], {}).get("items", [])
    ]
    assert sorted(named) == sorted(mounted)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {"repository": ""}}, "image.repository is required"),
        ({"hostMemroy": "1Gi"}, "hostMemroy"),
        ({"hostMemory": "64G"}, "hostMemory"),
        ({"hostMemory": "0Gi"}, "hostMemory"),
        ({"memoryHeadroom": "100Mi"}, "256Mi or more"),
        ({"runAsUser": 0}, "runAsUser"),
        ({"runAsGroup": None}, "needs runAsGroup"),
        ({"daemonset": {"hostPath": "/run"}}, "hostPath"),
        ({"grpc": {"enabled": True}}, "needs auth.secret"),
        ({"grpc": {"hostPort": 50051}}, "needs grpc.enabled"),
        ({"tls": {"mutual": True}}, "needs tls.secret"),
        ({"redis": {"url": "redis://:hunter2@cache"}}, "move its password"),
        ({"redis": {"url": "redis://cache?password=hunter2"}}, "move its password"),
        ({"redis": {"url": "redis://cache", "tls": {"secret": "a"}}}, "starts with rediss"),
        ({"valkey": {"enabled": True}}, "needs redis.password.secret"),
        ({"config": {"host_memory": "1Gi"}}, "config.host_memory itself: use the value hostMemory"),
        ({"config": {"redis_ttl": "banana"}}, "config.redis_ttl must be a duration such as"),
        ({"config": {"redis_tll": 1}}, "config.redis_tll is not a setting"),
        ({"config": {"generation": 1}}, "KVSTORE_GENERATION in vllm.env"),
        ({"config": {"max_pinned": "17Gi"}}, "over hostMemory, 16Gi"),
        ({"config": {"tenant_shares": {"hunter2": 0.5}}}, "give 16 hex digits"),
        ({"config": {"trace_file": "/tmp/trace"}}, "set trace.enabled"),
        (added_to_container("a") | {"config": {"trace_file": "/mnt/ab/c"}}, "set trace.enabled"),
        ({"config": {"trace_file": "/a/b"}, "trace": {"enabled": True}}, "not both"),
        ({"env": [{"name": "A", "value": 1}]}, "want string"),
        ({"mode": "sidecar", "daemonset": added_to_pod("a")}, "under vllm or sglang"),
        ({"serviceAccount": {"annotations": {"a": "b"}}}, "needs serviceAccount.create"),
        ({"config": {"disk_path": "/mnt/a"}}, "sets config.disk_path itself"),
        ({"disk": {"size": "1Ti"}}, "needs disk.hostPaths"),
        ({"disk": {"hostPaths": ["/mnt/a"]}}, "need disk.size"),
        ({"disk": {"writeBudget": "1Ti"}}, "need disk.size"),
        ({"disk": {"size": "1Ti", "hostPaths": ["/mnt/a", "/mnt/a/"]}}, "a folder twice"),
        ({"disk": {"size": "1Ti", "hostPaths": ["/mnt/a,/mnt/b"]}}, "hostPaths"),
        ({"disk": {"size": "1Ti", "hostPaths": ["/mnt/.."]}}, "hostPaths"),
        (DRIVES | {"mode": "sidecar"}, "needs mode: daemonset"),
        ({"sglang": {"enabled": True, "image": ""}}, "sglang.image is required"),
        ({"sglang": {"enabled": True, "pageSize": None}}, "--reset-then-reuse-values"),
        ({"router": {"enabled": True}}, "needs vllm.enabled"),
        (KV_AWARE | {"fullnameOverride": "x" * 48}, "at most 47 characters"),
        ({"mode": "sidecar", "networkPolicy": {"enabled": True}}, "shut routers out"),
    ],
)
def test_bad_values_are_refused(values, message):
    done = helm("template", CHART, values=merged(BASE, values))
    assert done.returncode == 1
    assert message in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.parametrize("arena", ["1Mi", "1.5GiB", "64Gi", "2Ti"])
def test_memory_and_the_time_to_start_follow_the_arena(arena, tmp_path):
    objects, size = render({"hostMemory": arena, "drainSeconds": 300}), parse_size(arena)
    config, pod = settings(objects, tmp_path), pod_templates(objects)["kvstore"]
    service = containers(pod)["kvstore"]
    request, limit = (parse_size(service["resources"][k]["memory"]) for k in ("requests", "limits"))
    assert config.host_memory == size
    assert size * 1.015 + SERVICE_OVERHEAD < request == limit < size * 1.02 + (1 << 30)
    startup = service["startupProbe"]
    assert startup["periodSeconds"] * startup["failureThreshold"] == 60 + (4 * size >> 30)
    assert pod["spec"]["terminationGracePeriodSeconds"] > config.drain_timeout == 300


@pytest.mark.parametrize(("values", "storage"), [(DRIVES, None), (SIDECAR_DISK, "2097152Mi")])
def test_a_disk_gets_its_settings_and_memory_for_its_index(values, storage, tmp_path):
    sizes = {"hostMemory": "1Gi", "memoryHeadroom": "1Gi", "vllm": {"enabled": True}}
    objects = render(merged(values, sizes | {"disk": {"size": "2Ti", "writeBudget": "1.5Ti"}}))
    config, pods = settings(objects, tmp_path), pod_templates(objects)
    assert (config.disk_size, config.disk_write_budget) == (2 << 40, 3 << 39)
    service = containers(pods.get("kvstore", pods["kvstore-vllm"]))["kvstore"]
    # 8 Mi blocks of 256 KiB, at 150 bytes each.
    assert service["resources"]["limits"] == {"memory": f"{2048 + 1200}Mi"}
    assert service["resources"]["requests"].get("ephemeral-storage") == storage
    assert "disk" not in str(containers(pods["kvstore-vllm"])["vllm"]["volumeMounts"])


@pytest.mark.parametrize("mode", ["daemonset", "sidecar"])
def test_a_new_setting_replaces_the_services_pods_and_no_others(mode):
    values = VARIANTS["everything"] | {"mode": mode}
    old, new = (pod_templates(render(values | {"config": {"hint_ttl": ttl}})) for ttl in (1, 2))
    replaced = [name for name in old if old[name] != new[name]]
    assert replaced == ["kvstore" if mode == "daemonset" else "kvstore-vllm"]


@pytest.mark.parametrize(
    ("variant", "runs_service", "engine_ports"),
    [("everything", "kvstore", []), ("sidecar-everything", "kvstore-vllm", [8000])],
)
def test_selectors_find_the_right_pods_and_the_policy_opens_the_right_ports(
    variant, runs_service, engine_ports
):
    objects = render(VARIANTS[variant])
    pods = pod_templates(objects)

    def selected(selector):
        wanted = selector.get("matchLabels", selector).items()
        return [name for name, pod in pods.items() if wanted <= pod["metadata"]["labels"].items()]

    monitor = objects["PodMonitor", "kvstore"]["spec"]
    ours, valkeys = (
        objects["NetworkPolicy", name]["spec"] for name in ("kvstore", "kvstore-valkey")
    )
    for selector in (
        monitor["selector"],
        ours["podSelector"],
        valkeys["ingress"][0]["from"][0]["podSelector"],
        objects["Service", "kvstore"]["spec"]["selector"],
        objects["Service", "kvstore-fleet"]["spec"]["selector"],
    ):
        assert selected(selector) == [runs_service]
    assert selected(valkeys["podSelector"]) == ["kvstore-valkey"]
    for name in ("kvstore-valkey", "kvstore-vllm"):
        assert selected(objects["Service", name]["spec"]["selector"]) == [name]
    ports = {
        it["name"]: it["containerPort"] for it in containers(pods[runs_service])["kvstore"]["ports"]
    }
    assert [(rule["from"], [it["port"] for it in rule["ports"]]) for rule in ours["ingress"]] == [
        (ROUTERS, [*engine_ports, ports["kv-grpc"]]),
        (SCRAPERS, [*engine_ports, ports[monitor["podMetricsEndpoints"][0]["port"]]]),
    ]


def test_sglang_gets_the_flags_that_are_tested_on_a_real_one():
    values = {"sglang": {"enabled": True, "model": "a: #b", "args": ["--tp-size", 2]}}
    arguments = containers(pod_templates(render(values))["kvstore-sglang"])["sglang"]["args"]
    tested = linker_flags(service="unix:///run/kvstore/kvstore.sock", name="$(POD_NAME)")
    words = [word for argument in arguments for word in argument.split("=", 1)]
    ours = ["--model-path", "a: #b", "--host", "0.0.0.0", "--port", "8000", "--page-size", "64"]
    assert words == [*ours, *tested, "--tp-size", "2"]


def test_the_fleets_name_has_unready_pods_too_and_the_routers_name_does_not():
    objects = render(VARIANTS["everything"])
    routers, fleet = (objects["Service", name]["spec"] for name in ("kvstore", "kvstore-fleet"))
    assert fleet.pop("publishNotReadyAddresses")
    assert fleet == routers and fleet["clusterIP"] == "None"


def test_a_policy_with_no_peers_admits_nobody():
    assert not render(VARIANTS["closed"])["NetworkPolicy", "kvstore"]["spec"]["ingress"]


@pytest.mark.parametrize("mode", ["daemonset", "sidecar"])
def test_the_manuals_parent_chart_gets_what_the_example_engine_has(mode, tmp_path):
    (template,) = re.findall(
        r"```gotemplate\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S
    )
    shutil.copytree(CHART, tmp_path / "charts/kvstore")
    (tmp_path / "Chart.yaml").write_text(
        json.dumps({"apiVersion": "v2", "name": "a", "version": "1.0.0"})
    )
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/pod.yaml").write_text(f"kind: Pod\n{template}")
    values = merged(BASE, VARIANTS["everything"] | {"mode": mode})
    objects = render({"kvstore": values}, chart=tmp_path)
    theirs, example = objects["Pod", "engine"], pod_templates(objects)["kvstore-vllm"]
    assert theirs["spec"]["initContainers"] == example["spec"].get("initContainers")
    assert theirs["spec"]["volumes"] == example["spec"]["volumes"][:-2]
    assert (
        theirs["spec"]["containers"][0]["volumeMounts"]
        == containers(example)["vllm"]["volumeMounts"][:1]
    )
    assert theirs["metadata"]["labels"].get("kvstore-service") == example["metadata"]["labels"].get(
        "kvstore-service"
    )


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
