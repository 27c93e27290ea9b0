"""The manual's vLLM commands, and kvstore's own in vLLM's environment."""

import json
import re
import shutil
import urllib.request
from contextlib import ExitStack

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

import kvstore
from kvstore.config.connector import ConnectorSettings
from kvstore.integrations.transformers import CachedModel
from kvstore.tools.local_redis import free_port
from support.manual import MODEL, SOCKET, Shell, blocks, commands, commands_of
from support.servers import ROOT, wait_until
from support.vllm_router import ENGINE_ENV

pytestmark = pytest.mark.timeout(1800)

STARTED = "Application startup complete"
# What a small CPU needs, and what keeps the server on loopback.
FLAGS = (
    "--host 127.0.0.1 --enforce-eager --dtype float32 --max-model-len 2048"
    " --kv-cache-memory-bytes 200000000"
)


@pytest.mark.parametrize("arguments", commands_of("vllm serve"))
def test_vllm_and_the_connector_accept_each_command(arguments):
    transfer = make_arg_parser(FlexibleArgumentParser()).parse_args(arguments).kv_transfer_config
    settings = transfer.kv_connector_extra_config
    if transfer.kv_connector == "MultiConnector":
        settings = settings["connectors"][-1]["kv_connector_extra_config"]
    assert ConnectorSettings(**settings).model_fields_set == set(settings)


def node(scratch, number, redis, ports):
    (folder := scratch / str(number)).mkdir()
    shutil.copy(ROOT / "LICENSE", folder)
    names = {f"node-{at}:8000": f"127.0.0.1:{port}" for at, port in ports.items()} | {
        'vllm serve "$MODEL"': f'vllm serve "$MODEL" --port {ports[number]} {FLAGS}',
        "localhost:8000": f"127.0.0.1:{ports[number]}",
        "tcp://*:5557": "tcp://*:0",
        "tcp://*:5558": "tcp://*:0",
        SOCKET: f"unix://{folder}/kv.sock",
        "/mnt/": f"{folder}/",
        "redis://cache": redis.url,
        "4GiB": "256MiB",
        "--engine llama-0": '--model "$MODEL"',
    }
    return Shell(folder, names, VLLM_SERVER_DEV_MODE="1", VLLM_PLUGINS="kvstore", **ENGINE_ENV)


def cached_tokens(shell, command):
    return int(shell.run(command).split(":")[1])


def test_the_walkthrough_and_then_the_other_pages_requests(scratch, start_redis):
    redis = start_redis("maxmemory 1gb", "maxmemory-policy allkeys-lru")
    ports = {number: free_port() for number in (1, 2)}
    first, second = (node(scratch, number, redis, ports) for number in ports)
    steps = [
        [each for each in commands(block) if not each.startswith("pip ")]
        for block in blocks("docs/walkthrough.md", "sh")
    ]
    setup, (alone,), (ask_first,), (service,), (engine,), check, *rest = steps
    (ask_second,), (why,), (router,), (ask_router,) = rest
    for shell in (first, second):
        list(map(shell.run, setup))
    with first.serving(alone, STARTED):
        assert cached_tokens(first, ask_first) == 0
    with first.serving(alone, STARTED):
        whole = cached_tokens(first, ask_first)
        assert whole > 500

    with ExitStack() as servers:
        for shell in (first, second):
            servers.enter_context(shell.serving(service, "ready on"))
            servers.enter_context(shell.serving(engine, STARTED))
        assert cached_tokens(first, ask_first) == whole
        assert "tokens were cached" in "".join(map(first.run, check))
        wait_until(lambda: len(redis.first_parts()) >= whole // 32)
        assert cached_tokens(second, ask_second) == whole
        assert re.search(r"[Aa]ll \d+ blocks", second.run(why))

        front = free_port()
        flags = f"--host 127.0.0.1 --port {front} --prometheus-host 127.0.0.1"
        first.names["vllm-router "] = f"vllm-router {flags} --prometheus-port {free_port()} "
        first.names["127.0.0.1:30000"] = f"127.0.0.1:{front}"
        for number, port in ports.items():
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/kv_event_sources") as reply:
                (source,) = json.load(reply).values()
            first.names[f"tcp://node-{number}:5557"] = source["endpoint"]
            first.names[f"tcp://node-{number}:5558"] = source["replay_endpoint"]
        servers.enter_context(first.serving(router, ""))
        first.run("curl -sf --retry 60 --retry-all-errors --retry-delay 1 127.0.0.1:30000/health")
        assert cached_tokens(first, ask_router) == whole

        first.names |= {"curl ": "curl --fail ", '"messages"': '"max_tokens": 1, "messages"'}
        for page in ("agents", "chat-requests", "sharing"):
            (block,) = [each for each in blocks(f"docs/{page}.md", "sh") if "curl " in each]
            first.run(block)
        assert json.loads(first.run("kvstore status --json"))["advice"]["accepted"] == 1
        assert first.run("kvstore lookup --text-file LICENSE")


def test_the_commands_that_need_transformers_work_with_vllms_own(scratch):
    shell = Shell(scratch, {"MODEL": MODEL})
    (scratch / "text").write_text((ROOT / "LICENSE").read_text()[:2500])
    (scratch / "log.jsonl").write_text(2 * (json.dumps({"prompt": "A lock. " * 50}) + "\n"))
    scales = json.loads(shell.run("kvstore calibrate MODEL text --json"))
    assert scales["quality"]["computed"]["same_top_token"] > 0.9
    plan = json.loads(shell.run("kvstore plan log.jsonl --model MODEL --blocks 100 --json"))
    assert (plan["token_bytes"], plan["results"][0]["hit_rate"]) == (23040, 0.5)
    demo = json.loads(shell.run("kvstore demo --prompt-file text --json"))
    assert demo["same_tokens"] and demo["disk"]["from_disk"]


def test_generate_with_vllms_transformers_hits_or_says_why_not():
    config = LlamaConfig(vocab_size=99, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    model, prompt = LlamaForCausalLM(config).eval(), torch.arange(3, 60)[None]
    expected = model.generate(prompt, max_new_tokens=4)
    with CachedModel(model, kvstore.CacheConfig(num_gpu_blocks_override=8)) as cached:
        for options, hit in (({}, 0), ({}, 48), ({"prefill_chunk_size": 8}, 0)):
            assert torch.equal(cached.generate(prompt, max_new_tokens=4, **options), expected)
            assert cached.last_hit.num_tokens == hit
        assert "prefill_chunk_size" in cached.last_hit.detail
