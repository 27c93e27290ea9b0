"""The main job: one engine answers a chat, and another is hinted. Run it with `make bench-vllm`."""

import itertools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import transformers
from vllm_serving import spread

from soak.relay import Relay
from support.servers import ROOT, RedisServer, Service, wait_until
from support.vllm_server import MODEL, VllmServer, transfer_config

ROUNDS = 9
NEW_TOKENS = 8
# For each of the service's two reading connections.
SLOW_BYTES_A_SECOND = 25e6
OWN_HIT = "a hit in its own cache"

_chats = itertools.count()


def new_chat(tokenizer: Any) -> list[int]:
    """About 2,000 tokens, whose first block no other chat has."""
    messages = [
        {"role": "system", "content": f"This is chat {next(_chats)}."},
        {"role": "user", "content": (ROOT / "kvstore/tools/demo.txt").read_text() + " Sum it up."},
    ]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def ask(engine: Any, chat: list[int]) -> tuple[float, list[int]]:
    """Seconds to the first token, and the answer."""
    # An idle vLLM worker spins for a second, which would favour it or slow the other engine.
    time.sleep(1.2)
    started = time.perf_counter()
    request = engine.request(chat, NEW_TOKENS, stream=True)
    with engine.open("POST", "/v1/completions", request) as reply:
        lines = [reply.readline()]
        seconds = time.perf_counter() - started
        lines += reply.readlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return seconds, [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


def one_round(first: Any, second: Any, service: Any, chat: list[int]) -> dict[str, float]:
    seconds, answers = {}, []

    def measure(label: str, engine: Any) -> None:
        seconds[label], answer = ask(engine, chat)
        answers.append(answer)

    measure("cold", first)
    time.sleep(1.2)
    stored = (len(chat) - 1) // 32
    wait_until(lambda: service.admin.lookup(chat, engine="b").num_blocks >= stored)
    loaded, started = second.metric("vllm:external_prefix_cache_hits_total"), time.perf_counter()
    hint = service.admin.prefetch(chat, engine="b", tier="device", timeout=60).result()
    hint_seconds = time.perf_counter() - started
    assert hint.tier == "device" and hint.from_remote >= stored, hint
    measure("after a hint", second)
    measure(OWN_HIT, second)
    assert second.metric("vllm:external_prefix_cache_hits_total") == loaded
    service.wait_for_no_pins()
    second.forget_device_cache()
    service.admin.clear(None, ["host"])
    measure("no hint", second)
    assert len(answers[0]) == NEW_TOKENS and all(each == answers[0] for each in answers), answers
    second.forget_device_cache()
    return seconds | {"the hint itself": hint_seconds}


def report(title: str, rounds: list[dict[str, float]], tokens: int, size: float) -> None:
    columns = defaultdict(list)
    for seconds in rounds:
        for label, value in seconds.items():
            columns[label].append(value)
    rate = size / statistics.median(columns["the hint itself"]) / 1e6
    print(f"{title}: a hint moves {size / 1e6:.0f} MB at {rate:.0f} MB/s")
    print(f"Seconds to the first token of {tokens}: median (min-max) of {len(rounds)} rounds")
    for label, values in columns.items():
        ratios = [mine / own for mine, own in zip(values, columns[OWN_HIT], strict=True)]
        print(f"  {label:22} {spread(values)}, to its own hit in the same round {spread(ratios)}")


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(directory))
        relay = Relay(None, redis.port)
        relay.limit(SLOW_BYTES_A_SECOND)
        links = {"Redis on loopback": redis.url, "A slow link": f"redis://127.0.0.1:{relay.port()}"}
        transfer = transfer_config(redis_url=redis.url, host_memory="512MiB")
        first = stack.enter_context(VllmServer(directory, transfer))
        for title, url in links.items():
            with (
                Service(directory, redis_url=url, host_memory="512MiB") as service,
                VllmServer(directory, transfer_config(service=service.address, name="b")) as second,
            ):
                rounds = []
                for _ in range(ROUNDS + 1):  # The first warms the engine up.
                    rounds.append(one_round(first, second, service, chat := new_chat(tokenizer)))
                    redis.client.flushall()
                block_bytes = int(
                    service.admin.namespaces()["namespaces"][0]["fields"]["block_bytes"]
                )
                report(title, rounds[1:], len(chat), len(chat) // 32 * block_bytes)


if __name__ == "__main__":
    main()
