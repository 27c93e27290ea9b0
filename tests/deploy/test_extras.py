"""What users add to the chart's pods."""

import pytest

from deploy.chart import (
    EXTENDED,
    SIDECAR_DISK,
    VARIANTS,
    added_to_container,
    added_to_pod,
    containers,
    merged,
    pod_templates,
    render,
)


@pytest.mark.parametrize("values", [VARIANTS["extended"], EXTENDED | {"mode": "sidecar"}])
def test_each_pod_and_container_gets_its_own_additions_as_they_were_written(values):
    for workload, pod in pod_templates(render(values)).items():
        name, spec = workload.removeprefix("kvstore-"), pod["spec"]
        assert spec["containers"][1:] == added_to_pod(name)["extraContainers"]
        assert spec["initContainers"][-1:] == added_to_pod(name)["extraInitContainers"]
        volumes = []
        for each in sorted({name, "kvstore"} & containers(pod).keys()):
            container, added = containers(pod)[each], added_to_container(each)
            assert container["env"][-1:] == added["env"]
            assert container["envFrom"] == added["envFrom"]
            assert container["volumeMounts"][-1:] == added["extraVolumeMounts"]
            volumes += added["extraVolumes"]
        assert [it for it in spec["volumes"] if it["name"].startswith("of-")] == volumes


def test_an_init_container_does_not_need_the_charts_own():
    added = added_to_pod("a")
    pod = pod_templates(render({"daemonset": added | {"prepareHostPath": False}}))["kvstore"]
    assert pod["spec"]["initContainers"] == added["extraInitContainers"]


def test_an_engines_variable_or_volume_replaces_the_charts_of_that_name():
    variable = {"name": "HOME", "value": "/models"}
    volume = {"name": "home", "persistentVolumeClaim": {"claimName": "models"}}
    values = {"vllm": {"enabled": True, "env": [variable], "extraVolumes": [volume]}}
    pod = pod_templates(render(values))["kvstore-vllm"]
    assert [it for it in containers(pod)["vllm"]["env"] if it["name"] == "HOME"] == [variable]
    assert [it for it in pod["spec"]["volumes"] if it["name"] == "home"] == [volume]


@pytest.mark.parametrize(
    ("account", "used", "made"),
    [
        ({}, None, []),
        ({"name": "123", "automountToken": True}, "123", []),
        ({"create": True}, "kvstore", ["kvstore"]),
        ({"create": True, "name": "ours"}, "ours", ["ours"]),
    ],
)
def test_pods_have_the_releases_account_unless_they_name_one(account, used, made):
    values = merged(VARIANTS["router"], {"vllm": {"serviceAccountName": "engines"}})
    objects = render(values | {"serviceAccount": account})
    assert [name for kind, name in objects if kind == "ServiceAccount"] == made
    for name, pod in pod_templates(objects).items():
        assert pod["spec"].get("serviceAccountName") == ("engines" if "vllm" in name else used)
        assert pod["spec"]["automountServiceAccountToken"] == ("automountToken" in account)


@pytest.mark.parametrize(
    ("resources", "requests"),
    [
        ({}, {"memory": "8Gi"}),
        ({"requests": {"cpu": 2}}, {"cpu": 2, "memory": "8Gi"}),
        ({"requests": {"memory": "1Gi"}}, {"memory": "1Gi"}),
        ({"limits": {"memory": "4Gi"}}, None),
    ],
)
def test_an_engine_requests_memory_unless_its_values_say_how_much(resources, requests):
    engine = {"enabled": True, "resources": resources}
    pods = pod_templates(render({"vllm": engine, "sglang": engine}))
    for name in ("vllm", "sglang"):
        assert containers(pods[f"kvstore-{name}"])[name]["resources"].get("requests") == requests


@pytest.mark.parametrize(
    ("values", "storage"),
    [({}, "1024Mi"), (SIDECAR_DISK | {"config": {"max_trace_size": "5 GB"}}, f"{64 + 4769}Mi")],
)
def test_a_trace_requests_its_storage(values, storage):
    pods = pod_templates(render(values | {"trace": {"enabled": True}, "vllm": {"enabled": True}}))
    service = containers(pods.get("kvstore", pods["kvstore-vllm"]))["kvstore"]
    assert service["resources"]["requests"]["ephemeral-storage"] == storage
