"""Every variant goes through a real API server's validation and Pod Security admission."""

import shutil
from contextlib import ExitStack

import pytest
import yaml

from deploy.chart import (
    BASE,
    CHART,
    DRIVES,
    NAMESPACE,
    VARIANTS,
    added_to_container,
    added_to_pod,
    containers,
    helm,
    merged,
    pod_templates,
    render,
)
from deploy.control_plane import ControlPlane
from support.servers import wait_until


def namespace(name, level="privileged"):
    labels = {"pod-security.kubernetes.io/enforce": level}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def operator_definition(kind):
    """A stand-in for the Prometheus Operator's, which checks nothing inside the object."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(workshop):
    (folder := workshop / "cluster").mkdir(0o700)
    with ExitStack() as cleanup:
        plane = ControlPlane(folder, cleanup)
        for thing in (namespace(NAMESPACE), namespace("restricted", "restricted")):
            assert not plane.create(thing)
        for kind in ("PodMonitor", "PrometheusRule"):
            assert not plane.create(operator_definition(kind))
            path = f"/apis/monitoring.coreos.com/v1/{kind.lower()}s"
            wait_until(lambda path=path: plane.answers(path), 60)
        yield plane


def deploy(cluster, release, values):
    arguments = ["upgrade", "--install", release, CHART, "--namespace", "default"]
    done = helm(*arguments, values=merged(BASE, values), kubeconfig=cluster.kubeconfig)
    assert done.returncode == 0, done.stderr


def admit(cluster, template, where):
    metadata = template["metadata"] | {"name": "pod", "namespace": where}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    return cluster.create(pod, dry_run=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_installs_and_its_pods_are_admitted(cluster, variant):
    objects = render(VARIANTS[variant])
    for thing in objects.values():
        assert not cluster.create(thing, dry_run=True)
    deploy(cluster, variant, VARIANTS[variant])
    for template in pod_templates(objects).values():
        assert not admit(cluster, template, NAMESPACE)
        spec = template["spec"]
        if any("hostPath" in volume for volume in spec.get("volumes", [])):
            assert VARIANTS[variant].get("mode") != "sidecar"
            assert "hostPath" in admit(cluster, template, "restricted")
            # Without what a DaemonSet needs of the host, it must pass.
            for volume in spec.get("volumes", []):
                volume |= {"emptyDir": {}} if volume.pop("hostPath", None) else {}
            spec["initContainers"] = [
                it for it in spec.get("initContainers", []) if it["name"] != "prepare"
            ]
            for container in containers(template).values():
                for port in container.get("ports", []):
                    port.pop("hostPort", None)
        assert not admit(cluster, template, "restricted")


def test_an_older_release_upgrades_with_its_values_reused(cluster, tmp_path):
    older = shutil.copytree(CHART, tmp_path / "chart")
    values = yaml.safe_load((older / "values.yaml").read_text())
    added = {*added_to_container(""), *added_to_pod(""), "serviceAccountName"}
    for name in ("disk", "sglang", "trace", "serviceAccount", *added):
        values.pop(name, None)
    for pod in ("daemonset", "vllm", "router", "valkey"):
        values[pod] = {name: it for name, it in values[pod].items() if name not in added}
    del values["monitoring"]["engineContainers"]
    values["vllm"]["env"], values["daemonset"]["maxUnavailable"] = [], 1
    (older / "values.yaml").write_text(yaml.safe_dump(values))

    def run(*arguments, values=None):
        done = helm(*arguments, "--namespace=default", values=values, kubeconfig=cluster.kubeconfig)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("install", "reused", older, values=merged(BASE, VARIANTS["router"]))
    assert "stops every upgrade" in run("upgrade", "reused", CHART, "--reuse-values")
    assert "disk_size" not in run("get", "manifest", "reused")
    notes = run("upgrade", "reused", CHART, "--reuse-values", values=DRIVES)
    assert "/mnt/nvme1/kvstore.default.reused-kvstore\n" in notes
    assert "disk_size: 64Mi" in run("get", "manifest", "reused")


def test_a_release_upgrades_from_one_variant_to_the_next(cluster):
    for variant in ("default", "everything", "scheduled", "sidecar-everything", "default"):
        deploy(cluster, "upgraded", VARIANTS[variant])


@pytest.mark.parametrize("release", ["1.a", "123", "x" * 53])
def test_any_release_name_gives_valid_names(cluster, release):
    for thing in render(VARIANTS["everything"], release).values():
        assert not cluster.create(thing, dry_run=True)


def test_the_server_refuses_a_misspelt_field(cluster):
    daemonset = render({})["DaemonSet", "kvstore"]
    daemonset["spec"]["template"]["spec"]["hostIPc"] = False
    assert "unknown field" in cluster.create(daemonset, dry_run=True)


def add_node(cluster, name, memory):
    room = {"cpu": "8", "memory": memory, "pods": "10"}
    status = {"capacity": room, "allocatable": room}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}
    assert not cluster.create(node)
    # In place of the taint of a node that is not ready. It keeps other tests' releases off.
    taints = {"spec": {"taints": [{"key": "rollout", "effect": "NoSchedule"}]}}
    assert cluster.call("PATCH", f"/api/v1/nodes/{name}", taints)[0] == 200


def act_as_kubelets(cluster):
    """Ends deleted pods and makes scheduled ones ready. Gives the images that run, sorted."""
    path, running = "/api/v1/namespaces/default/pods", []
    # Long enough ago for minReadySeconds.
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
    for pod in cluster.read(path)["items"]:
        own = f"{path}/{pod['metadata']['name']}"
        if "deletionTimestamp" in pod["metadata"]:
            cluster.call("DELETE", f"{own}?gracePeriodSeconds=0")
        elif pod["status"]["phase"] == "Running":
            running.append(pod["spec"]["containers"][0]["image"])
        elif "nodeName" in pod["spec"]:
            status = {"phase": "Running", "conditions": [ready]}
            cluster.call("PATCH", f"{own}/status", {"status": status})
    return sorted(running)


def test_a_node_too_small_for_the_service_does_not_stop_an_upgrade(cluster, cleanup):
    for name, memory in {"small": "8Gi", "a": "64Gi", "b": "64Gi", "c": "64Gi"}.items():
        add_node(cluster, name, memory)
    cleanup.enter_context(cluster.start("kube-scheduler"))
    manager = cluster.start("kube-controller-manager", "--controllers=daemonset")
    cleanup.enter_context(manager)

    def counts():
        """What kube-state-metrics reports to the alerts: pods wanted, updated and unavailable."""
        found = cluster.read("/apis/apps/v1/namespaces/default/daemonsets/rolled-kvstore")
        names = ("desiredNumberScheduled", "updatedNumberScheduled", "numberUnavailable")
        seen = found["status"].get("observedGeneration") == found["metadata"]["generation"]
        return seen and [found["status"].get(name) for name in names]

    for tag in ("1", "2"):
        values = {"image": {"tag": tag}, "daemonset": {"tolerations": [{"key": "rollout"}]}}
        deploy(cluster, "rolled", values)
        manager.wait_for(lambda tag=tag: act_as_kubelets(cluster) == [f"kvstore:{tag}"] * 3)
        manager.wait_for(lambda: counts() == [4, 4, 1])
