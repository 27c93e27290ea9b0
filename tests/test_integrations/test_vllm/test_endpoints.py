"""Chat requests on real engines: the endpoint plugin, the CLI and the example router."""

import asyncio
import base64
import io
import json
import runpy
import subprocess
import sys
from contextlib import ExitStack
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest
from PIL import Image

from kvstore.cli.engine_api import EngineApi
from kvstore.cli.rendering import render
from kvstore.core.errors import NotFoundError
from support.servers import ROOT, RedisServer, Service, run_cli, wait_until
from support.tiny_blip import write_blip_adapter, write_tiny_blip
from support.tiny_llama import write_tiny_llama
from support.vllm_server import VllmServer, transfer_config

pytestmark = pytest.mark.timeout(1200)

PAGE = 32
API_KEY = "the-engines-key"
WITH_KEY, PLUGIN = {"VLLM_API_KEY": API_KEY}, {"VLLM_PLUGINS": "kvstore"}
LOOKUP, PREFETCH = "/v1/kvstore/lookup?timeout=20", "/v1/kvstore/prefetch?timeout=20"
LOADED = "vllm:external_prefix_cache_hits_total"
ROUTER = ROOT / "examples/router.py"
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it. " * 9}}]


def story(topic):
    return f"{topic}: " + " ".join(f"line {number}." for number in range(30))


def chat(topic, *parts, **fields):
    content = [*parts, {"type": "text", "text": story(topic)}] if parts else story(topic)
    return {"messages": [{"role": "user", "content": content}]} | fields


def image(colour):
    Image.new("RGB", (40, 40), colour).save(data := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def send(engine, path, body, headers=None):
    connection = HTTPConnection("127.0.0.1", engine.port, timeout=600)
    usual = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
    data = body if isinstance(body, str) else json.dumps(body)
    connection.request("POST", path, data, usual | {"Connection": "close"} | (headers or {}))
    return connection.getresponse()


def post(engine, path, body, headers=None, status=200):
    with send(engine, path, body, headers) as response:
        reply = json.load(response)
    assert response.status == status, (reply, engine.log[-4000:])
    return reply


def generate(engine, body, headers=None):
    """The answer's tokens, and how many of the prompt's blocks were cached and could have been."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    reply = post(engine, path, body | options, headers)
    cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    possible = (reply["usage"]["prompt_tokens"] - 1) // PAGE
    return reply["choices"][0]["token_ids"], cached // PAGE, possible


def counts(engine, body):
    found = post(engine, LOOKUP, body)
    return found["device_blocks"], found["host_blocks"], found["num_blocks"]


def route(engine, body, folder):
    (folder / "chat.json").write_text(json.dumps(body))
    command = [sys.executable, ROUTER, engine.model, folder / "chat.json", engine.url]
    return subprocess.check_output(command, text=True)


@pytest.fixture(scope="class")
def node(tmp_path_factory):
    """The engine has an API key, and the service has tokens that the engine is not given."""
    directory = tmp_path_factory.mktemp("n")
    (directory / "token").write_text("a-routers-token")
    model = write_tiny_blip(directory / "model")
    flags = ("--enable-lora", "--lora-modules", f"tuned={write_blip_adapter(directory / 'a')}")
    flags += ("--enable-tower-connector-lora",)
    flags += ("--enable-auto-tool-choice", "--tool-call-parser", "pythonic")
    flags += ("--api-key", API_KEY, "--enable-scale-out", "--max-num-seqs", 4)
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(directory))
        settings = {"host_memory": "64MiB", "hint_token_file": directory / "token"}
        settings["redis_timeout"] = 60
        service = stack.enter_context(Service(directory, redis_url=redis.url, **settings))
        transfer = transfer_config(service=service.address, name="blip", prefetch_timeout=20)
        options = {"model": model, "dtype": "bfloat16", "kv_bytes": 1 << 24, "env": PLUGIN}
        engine = stack.enter_context(VllmServer(directory, transfer, *flags, **options))
        yield SimpleNamespace(engine=engine, service=service, redis=redis)


def leave_in_redis(node, body):
    """Sends the request. Gives its answer, and the number of its whole blocks."""
    answer, cached, blocks = generate(node.engine, body)
    assert (cached, blocks >= 3) == (0, True)
    wait_until(lambda: counts(node.engine, body) == (blocks, blocks, blocks))
    node.service.wait_for_no_pins()
    node.engine.forget_device_cache()
    node.service.admin.clear(None, ["host"])
    return answer, blocks


class TestOneEngine:
    """A class, so that its engine ends before the next test starts another."""

    @pytest.mark.parametrize(
        ("body", "other"),
        [
            (chat("plain"), chat("other")),
            ({"prompt": story("completion")}, {"prompt": story("other")}),
            (chat("tools", tools=TOOLS), chat("tools")),
            (chat("salt", cache_salt="a"), chat("salt", cache_salt="b")),
            (chat("adapter", model="tuned"), chat("adapter")),
            (chat("image", image("red")), chat("image", image("blue"))),
        ],
        ids=["chat", "completion", "tools", "salt", "adapter", "image"],
    )
    def test_a_prefetched_request_hits_on_the_device(self, node, body, other):
        engine, (answer, blocks) = node.engine, leave_in_redis(node, body)
        assert (counts(engine, body), counts(engine, other)) == ((0, 0, blocks), (0, 0, 0))
        post(engine, f"{PREFETCH}&wait=true&tier=host", body)
        assert counts(engine, body) == (0, blocks, blocks)
        done = post(engine, f"{PREFETCH}&wait=true", body)
        assert (done["tier"], done["num_blocks"], done["reason"]) == ("device", blocks, "complete")
        loaded = engine.metric(LOADED)
        assert generate(engine, body) == (answer, blocks, blocks)
        assert engine.metric(LOADED) == loaded

    def test_an_image_that_was_only_prefetched_still_reaches_the_engine(self, node):
        body = chat("new image", image("green"))
        assert post(node.engine, f"{PREFETCH}&wait=true", body)["reason"] == "miss"
        answer, cached, _ = generate(node.engine, body)
        assert (len(answer), cached) == (4, 0)

    def test_a_prefetch_answers_before_its_blocks_have_come(self, node):
        _, blocks = leave_in_redis(node, body := chat("typing"))
        node.redis.freeze()
        try:
            assert post(node.engine, PREFETCH, body, status=202)["id"]
            wait_until(lambda: node.service.status()["prefetches"]["running"])
        finally:
            node.redis.thaw()
        wait_until(lambda: counts(node.engine, body)[0] == blocks)

    @pytest.mark.parametrize("path", [LOOKUP, PREFETCH, "/v1/kvstore/render?"])
    def test_bad_requests_are_refused(self, node, path):
        for body, headers, status, message in (
            (chat("a"), {"Authorization": "Bearer wrong"}, 401, "Unauthorized"),
            (chat("a"), {"Content-Type": "text/plain"}, 400, "application/json"),
            ('{"messages": [', {}, 400, "JSON"),
            ("[]", {}, 400, "dictionary"),
            ({"input": "Hi"}, {}, 400, "give a chat request"),
            ({"messages": "Hi"}, {}, 400, "messages"),
            (chat("a", model="unknown"), {}, 404, "does not exist"),
            (chat("a", cache_salt=1), {}, 400, "cache_salt"),
            (json.dumps(chat("a", image("red"))).replace("iVBOR", "AAAAA"), {}, 400, "image"),
            ({"prompt": ["a", "b"]}, {}, 400, "batch of 2 prompts"),
            ({"prompt": [1] * 3000}, {}, 400, "context length"),
            ({"prompt": [-1]}, {}, 400, ""),
        ):
            assert message in str(post(node.engine, path, body, headers, status)["error"])

    def test_bad_options_are_refused(self, node):
        for path, headers, message in (
            (f"{PREFETCH}&tier=remote", {}, "tier"),
            ("/v1/kvstore/lookup?timeout=nan", {}, "timeout"),
            (LOOKUP, {"X-data-parallel-rank": "1"}, "X-data-parallel-rank is 1"),
        ):
            assert message in post(node.engine, path, chat("a"), headers, 400)["error"]["message"]

    def test_the_cli_takes_a_request_and_finds_the_engines_service(self, node, scratch):
        body = chat("cli", image("white"), tools=TOOLS, cache_salt="s", model="tuned")
        _, blocks = leave_in_redis(node, body)
        (scratch / "chat.json").write_text(json.dumps(body))
        given = ("--request-file", scratch / "chat.json", "--engine-url", f"{node.engine.url}/v1")

        def cli(*arguments):
            done = run_cli(*arguments, *given, "--json", env=WITH_KEY)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        assert "give its API key" in run_cli("lookup", *given).stderr
        assert cli("prefetch", "--tier", "device")["from_remote"] == blocks
        assert cli("lookup")["device_blocks"] == blocks
        pin = cli("pin")["pin"]
        node.service.admin.unpin(pin["id"])
        assert pin["num_blocks"] == blocks
        (scratch / "chat.json").write_text(json.dumps(body).replace("line 15.", "\\u001b[2J"))
        text = cli("why")["text"]
        assert (text["stored"] + text["missing"]).count("line 14. \x1b") == 1
        assert "\\x1b" in run_cli("why", *given, env=WITH_KEY).stdout
        generate(node.engine, body)  # This uses the hint up.

    def test_without_the_plugin_the_cli_gets_the_same_prompt_or_refuses(self, node):
        def rendered(body, *missing_routes):
            class Api(EngineApi):
                def call(self, path, body=None):
                    if path.endswith(missing_routes):
                        raise NotFoundError(path)
                    return super().call(path, body)

            return json.dumps(render(Api(node.engine.url, API_KEY), body).prompt)

        no_plugin, only_tokenize = "/kvstore/render", "/render"
        for body in (
            chat("a", tools=TOOLS, cache_salt="s", model="tuned"),
            {"prompt": [story("a")]},
            {"prompt": [5, 6, 7]},
        ):
            assert rendered(body) == rendered(body, no_plugin) == rendered(body, only_tokenize)
        body = chat("a", image("red"))
        assert rendered(body) == rendered(body, no_plugin)
        for unknown, routes in ((body, only_tokenize), (body | {"model": "tuned"}, no_plugin)):
            with pytest.raises(ValueError, match="VLLM_PLUGINS=kvstore"):
                rendered(unknown, routes)

    def test_a_dead_service_is_a_503_until_it_is_back(self, node):
        _, blocks = leave_in_redis(node, body := chat("restart"))
        node.service.kill()
        for path in (LOOKUP, PREFETCH):
            assert "kvstore" in post(node.engine, path, body, status=503)["error"]["message"]
        node.service.start()

        def found():
            with send(node.engine, LOOKUP, body) as response:
                return json.load(response).get("num_blocks")

        assert wait_until(found) == blocks


def test_data_parallel_ranks_and_the_example_router(start_service, tmp_path, cleanup, monkeypatch):
    service = start_service(host_memory="64MiB", require_salt=True)
    transfer = transfer_config(service=service.address, name="dp", prefetch_timeout=20)
    # On a CPU, each rank wants a NUMA node of its own unless this variable exists.
    env = PLUGIN | {"VLLM_CPU_SIM_MULTI_NUMA": "0"}
    options = {"model": write_tiny_llama(tmp_path / "model"), "kv_bytes": 1 << 24, "env": env}
    flags = ("--data-parallel-size", 2, "--api-server-count", 1, "--api-key", API_KEY)
    engine = cleanup.enter_context(VllmServer(tmp_path, transfer, *flags, **options))
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)
    assert "salt" in post(engine, LOOKUP, chat("unsalted"), status=403)["error"]["message"]

    for rank in (0, 1):
        body = chat("a", cache_salt=f"for rank {rank}")
        here, there = ({"X-data-parallel-rank": str(each)} for each in (rank, 1 - rank))
        *_, blocks = generate(engine, body, here)
        wait_until(lambda body=body, blocks=blocks: counts(engine, body) == (blocks,) * 3)
        found = post(engine, LOOKUP, body)
        assert (found["engine"], found["data_parallel_rank"]) == (f"dp_dp{rank}", rank)
        assert route(engine, body, tmp_path) == (
            f"send it to {engine.url}, rank {rank}: {blocks * PAGE} tokens are in its device tier\n"
        )
        assert post(engine, LOOKUP, body, there)["device_blocks"] == 0
        assert post(engine, f"{PREFETCH}&wait=true", body, there)["from_host"] == blocks
        assert post(engine, LOOKUP, body, there)["device_blocks"] == blocks
    done = run_cli("lookup", "--request", json.dumps(body), "--engine-url", engine.url)
    assert f"give --engine: {engine.url} has dp_dp0, dp_dp1" in done.stderr

    # The router sees the load of the rank that would get the request.
    server = runpy.run_path(str(ROUTER))["Server"](engine.url)
    bodies = [chat("load", cache_salt=f"rank {rank}") for rank in (0, 1)]
    generate(engine, bodies[0], {"X-data-parallel-rank": "0"})
    long = bodies[1] | {"max_tokens": 2000, "ignore_eos": True, "stream": True}
    with send(engine, "/v1/chat/completions", long, {"X-data-parallel-rank": "1"}):
        wait_until(lambda: [asyncio.run(server.lookup(b))[0]["load"] for b in bodies] == [0, 1])


def test_without_the_connector_the_plugin_says_so(scratch):
    options = {"model": write_tiny_llama(scratch / "model"), "kv_bytes": 1 << 24, "env": PLUGIN}
    with VllmServer(scratch, None, **options) as engine:
        error = post(engine, LOOKUP, chat("a"), status=501)["error"]
        assert "--kv-transfer-config" in error["message"]
