"""Prefill and decode on two real engines, each with kvstore beside the real NixlConnector."""

import json
import random

import pytest

from kvstore.tools.local_redis import free_port
from support.servers import wait_until
from support.tiny_llama import write_tiny_llama
from support.vllm_server import VllmServer, transfer_config

pytestmark = pytest.mark.timeout(1200)

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
LOOPBACK = {
    "UCX_TLS": "self,tcp",
    "UCX_NET_DEVICES": "lo",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
}


@pytest.fixture
def start_engine(service, scratch, cleanup):
    model = write_tiny_llama(scratch / "tiny")

    def start_engine(name, ours_first):
        ours = transfer_config(service=service.address, name=name, prefetch_timeout=20)
        transfer = {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": [ours, NIXL][:: 1 if ours_first else -1]},
        }
        env = LOOPBACK | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        engine = VllmServer(scratch, transfer, model=model, kv_bytes=1 << 24, env=env)
        return cleanup.enter_context(engine)

    return start_engine


def test_both_orders_hit_and_leave_a_remote_prefill_to_nixl(start_engine, service):
    prefiller, decoder = start_engine("prefill", False), start_engine("decode", True)
    draw = random.Random(0)
    for engine, name in ((prefiller, "prefill"), (decoder, "decode")):
        prompt = draw.choices(range(1000), k=200)
        answer, cached = engine.complete(prompt)
        assert cached == 0
        wait_until(lambda: service.admin.lookup(prompt, engine=name).host_blocks == 6)  # noqa: B023
        engine.forget_device_cache()
        assert engine.complete(prompt) == (answer, 192)

    # kvstore has only the start of this one, since the service takes no new blocks.
    longer = prompt + draw.choices(range(1000), k=300)
    decoder.forget_device_cache()
    service.admin.set_mode("read-only")
    request = prefiller.request(longer, 1, kv_transfer_params={"do_remote_decode": True})
    reply = json.loads(prefiller.call("POST", "/v1/completions", request))
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 192
    params = reply["kv_transfer_params"] | {"kvstore": {"return_in": 600}}
    hits = service.status()["host"]["hit_blocks"]
    answer, _ = decoder.complete(longer, kv_transfer_params=params)
    assert wait_until(lambda: decoder.metric("vllm:nixl_bytes_transferred_sum"))
    assert service.status()["host"]["hit_blocks"] == hits
    assert answer == prefiller.complete(longer, cache_salt="computed")[0]
    assert service.status()["advice"]["active"] == 1
    service.wait_for_no_pins()
