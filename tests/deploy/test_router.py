"""The chart's router, and what it needs of the engines."""

import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from deploy.chart import KV_AWARE, VARIANTS, containers, merged, pod_templates, render
from kvstore.tools.local_redis import free_port
from support.servers import ROOT

HOSTS = [f"kvstore-vllm-{number}.kvstore-engines.inference.svc" for number in range(2)]


class Healthy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


def test_the_router_starts_and_connects_to_the_port_where_the_engine_publishes(install, cleanup):
    metrics = {"args": ["--prometheus-port", free_port()]}
    node = install(merged(KV_AWARE, {"vllm": {"replicas": 1}, "router": metrics}))
    node.network[HOSTS[0]] = "127.0.0.1"
    arguments = containers(pod_templates(node.objects)["kvstore-vllm"])["vllm"]["args"]
    events = json.loads(arguments[arguments.index("--kv-events-config") + 1])
    port = node.ports[int(events["endpoint"].removeprefix("tcp://*:"))]
    publisher = cleanup.enter_context(socket.create_server(("127.0.0.1", port)))
    engine = cleanup.enter_context(HTTPServer(("127.0.0.1", node.ports[8000]), Healthy))
    threading.Thread(target=engine.serve_forever).start()
    cleanup.callback(engine.shutdown)
    node.pod("kvstore-router").start()
    publisher.settimeout(60)
    publisher.accept()[0].close()


def test_the_router_is_given_every_engines_name_and_block_size():
    objects = render(merged(KV_AWARE, {"router": {"blockSize": 64}}))
    pods, engines = pod_templates(objects), objects["StatefulSet", "kvstore-vllm"]["spec"]
    service = objects["Service", engines["serviceName"]]["spec"]
    assert (service["clusterIP"], service["selector"]) == (
        "None",
        engines["selector"]["matchLabels"],
    )
    arguments = containers(pods["kvstore-router"])["router"]["args"]
    assert arguments[-3:] == ["--worker-urls", *(f"http://{host}:8000" for host in HOSTS)]
    for host in HOSTS:
        assert f"--kv-event-source=http://{host}:8000=tcp://{host}:5557" in arguments
    assert "--kv-event-block-size=64" in arguments
    assert "--block-size=64" in containers(pods["kvstore-vllm"])["vllm"]["args"]


@pytest.mark.parametrize(("mode", "open_to_all"), [("daemonset", [8000]), ("sidecar", [])])
def test_only_the_router_may_read_the_events(mode, open_to_all):
    objects = render(VARIANTS["router"] | {"mode": mode})
    pods, policy = pod_templates(objects), objects["NetworkPolicy", "kvstore-engines"]["spec"]
    routers, *others = policy["ingress"]
    (peer,) = routers["from"]
    for selecting, pod in ((policy, "kvstore-vllm"), (peer, "kvstore-router")):
        labels = pods[pod]["metadata"]["labels"]
        assert selecting["podSelector"]["matchLabels"].items() <= labels.items()
    listening = [it["containerPort"] for it in containers(pods["kvstore-vllm"])["vllm"]["ports"]]
    assert [it["port"] for it in routers["ports"]] == listening
    assert [it["port"] for rule in others for it in rule["ports"]] == open_to_all


def test_the_image_and_the_manual_have_the_router_that_is_tested():
    files = ("scripts/vllm-python", "deploy/Dockerfile.router", "docs/routers.md")
    pins = {re.search(r"vllm-router==[\d.]+", (ROOT / file).read_text())[0] for file in files}
    assert len(pins) == 1
