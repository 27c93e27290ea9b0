"""Helm, and the variants of the chart that are tested."""

import json
import os
import subprocess

import yaml

from support.servers import ROOT

CHART = ROOT / "deploy/chart"
NAMESPACE = "inference"
# The tests map these names to what they build.
BASE = {
    "image": {"repository": "kvstore"},
    "vllm": {"image": "vllm-kvstore"},
    "sglang": {"image": "sglang-kvstore"},
    "router": {"image": "vllm-router"},
}

ROUTERS = [{"podSelector": {"matchLabels": {"app": "router"}}}]
SCRAPERS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
VALKEY = {"valkey": {"enabled": True}, "redis": {"password": {"secret": "redis"}}}
ROUTED = {
    "grpc": {"enabled": True},
    "auth": {"secret": "tokens", "rights": ["hint", "data"]},
    "vllm": {"enabled": True},
}
EVERYTHING = {
    **VALKEY,
    **ROUTED,
    "tls": {"secret": "tls", "mutual": True},
    "networkPolicy": {"enabled": True, "routers": ROUTERS, "scrapers": SCRAPERS},
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"team": "a"}},
    "config": {"max_request_keys": 2_000_000, "hint_ttl": "1m", "require_salt": False},
}
KV_AWARE = {"vllm": {"enabled": True, "replicas": 2}, "router": {"enabled": True}}
DRIVES = {"disk": {"size": "64Mi", "hostPaths": ["/mnt/nvme0", "/mnt/nvme1/"]}}
SIDECAR_DISK = {"mode": "sidecar", "disk": {"size": "64Mi"}}


def added_to_pod(pod):
    """Texts here would not survive being taken for a template, or for YAML."""
    confined = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {"image": "helper", "args": ["{{ .a }}: #b\n- c"], "securityContext": confined}
    return {
        "extraContainers": [{"name": f"beside-{pod}", **container}],
        "extraInitContainers": [{"name": f"before-{pod}", **container}],
    }


def added_to_container(name):
    return {
        "env": [{"name": "FOR", "value": f"{{{{ {name} }}}}: 'no'\n"}],
        "envFrom": [{"secretRef": {"name": name}}],
        "extraVolumes": [{"name": f"of-{name}", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": f"of-{name}", "mountPath": f"/mnt/{name}"}],
    }


EXTENDED = {
    **added_to_container("kvstore"),
    "redis": VALKEY["redis"],
    "trace": {"enabled": True},
    "serviceAccount": {"create": True, "annotations": {"role": "a"}},
    **{
        name: {"enabled": True, **added_to_container(name), **added_to_pod(name)}
        for name in ("vllm", "sglang", "router", "valkey")
    },
}
VARIANTS = {
    "default": {},
    "everything": EVERYTHING,
    "sidecar": {"mode": "sidecar", "vllm": {"enabled": True}},
    "sidecar-sglang": {"mode": "sidecar", "sglang": {"enabled": True}},
    "sidecar-everything": EVERYTHING | {"mode": "sidecar"},
    "assigned-ids": {"mode": "sidecar", "runAsUser": None, "runAsGroup": None, **ROUTED, **VALKEY},
    "disk": EVERYTHING | DRIVES,
    "sidecar-disk": ROUTED | SIDECAR_DISK,
    "router": EVERYTHING | KV_AWARE,
    "extended": EXTENDED | {"daemonset": added_to_pod("kvstore")},
    "closed": {"networkPolicy": {"enabled": True}},
    "sentinel": {
        "redis": {
            "url": "rediss+sentinel://kv@sentinel-0:26379,sentinel-1:26379/cache?ssl_check_hostname=1",
            "password": {"secret": "redis", "key": "primary"},
            "sentinelPassword": {"secret": "redis", "key": "sentinel"},
            "tls": {"secret": "redis-tls", "mutual": True},
        }
    },
    "scheduled": {
        "hostMemory": "1.5Ti",
        "bindAddress": "[::]",
        "runAsUser": 1_000_660_000,
        "runAsGroup": 1_000_660_000,
        "imagePullSecrets": [{"name": "pull"}],
        "grpc": {"enabled": True, "hostPort": 50051},
        "auth": {"allowUnauthenticated": True},
        "vllm": {"enabled": True, "args": ["--max-model-len", 1048576], "env": [{"name": "A"}]},
        "daemonset": {
            "prepareHostPath": False,
            "maxUnavailable": "10%",
            "nodeSelector": {"gpu": "true"},
            "priorityClassName": "system-node-critical",
            "podLabels": {"team": "a"},
            "podAnnotations": {"note": "b"},
        },
    },
}


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """Never with the user's own kubeconfig or Helm settings, which may name a real cluster."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")}
    return subprocess.run(
        ["helm", *map(str, arguments), *(["--values", "-"] if values is not None else [])],
        input=json.dumps(values),
        env=env | {"KUBECONFIG": str(kubeconfig), "KUBECACHEDIR": f"{kubeconfig}-cache"},
        capture_output=True,
        text=True,
        timeout=120,
    )


def merged(base, more):
    both = [key for key in base.keys() & more.keys() if isinstance(more[key], dict)]
    return base | more | {key: merged(base[key], more[key]) for key in both}


def render(values, release="kvstore", chart=CHART):
    """The objects, by kind and name."""
    values = merged(BASE, values) if chart == CHART else values
    done = helm("template", release, chart, "--namespace", NAMESPACE, values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod_templates(objects):
    kinds = ("DaemonSet", "Deployment", "StatefulSet")
    return {name: it["spec"]["template"] for (kind, name), it in objects.items() if kind in kinds}


def containers(template):
    spec = template["spec"]
    return {each["name"]: each for each in [*spec.get("initContainers", []), *spec["containers"]]}
