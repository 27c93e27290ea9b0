"""kvstore's linker beside plain SGLang, in turns. Run it with `make bench-sglang`."""

import argparse
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from support.servers import RedisServer, Service, wait_until
from support.sglang_flags import linker_flags
from support.sglang_models import Model
from support.sglang_server import SglangServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 2000
HIT = (TOKENS - 1) // 16 * 16
ATTENTION = {
    "With attention from new tokens only, as on a GPU": ("new_queries_only",),
    "With torch_native as it is, which attends from cached tokens again": (),
}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f}-{max(values):.3f})"


def first_token(server: Any, tokens: list[int], cached: int, answers: set[int]) -> float:
    time.sleep(0.5)  # Until the other server and the service have gone quiet.
    started = time.perf_counter()
    answer = server.generate(tokens, new_tokens=1)
    seconds = time.perf_counter() - started
    assert answer.cached_tokens == cached
    answers.update(answer.tokens)
    assert len(answers) == 1
    return seconds


def one_round(number: int, plain: Any, ours: Any, service: Any) -> dict[str, float]:
    tokens = random.Random(number).choices(range(100, 30000), k=TOKENS)
    answers: set[int] = set()
    turns = [("plain SGLang", plain), ("all misses", ours)]
    order = turns if number % 2 else reversed(turns)
    seconds = {label: first_token(server, tokens, 0, answers) for label, server in order}
    seconds["SGLang's own hit"] = first_token(plain, tokens, HIT, answers)
    wait_until(lambda: service.admin.lookup(tokens, engine="ours").num_tokens == TOKENS)
    service.wait_for_no_pins()
    for server in (plain, ours):
        server.forget_device_cache()
    service.admin.clear(None, ["host"])
    before = service.status()["remote"]["hit_blocks"]
    seconds["a Redis hit"] = first_token(ours, tokens, HIT, answers)
    assert service.status()["remote"]["hit_blocks"] - before == HIT // 16
    service.admin.clear(None, ["host", "remote"])
    return seconds


def compare(model: Any, count: int) -> None:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(directory))
        service = stack.enter_context(Service(directory, redis_url=redis.url, host_memory="1GiB"))
        flags = linker_flags(service=service.address, name="ours", fixed_weights=True)
        plain = stack.enter_context(SglangServer(directory, model))
        ours = stack.enter_context(SglangServer(directory, model, *flags))
        rounds = [one_round(number, plain, ours, service) for number in range(count + 1)][1:]
    for label in ("plain SGLang", "all misses", "a Redis hit", "SGLang's own hit"):
        seconds = [each[label] for each in rounds]
        ratios = [each[label] / each["plain SGLang"] for each in rounds]
        print(f"  {label:16} {spread(seconds)}, to plain in the same round {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    count = parser.parse_args().rounds
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    print(f"Seconds to the first token of {TOKENS}: median (min-max) of {count} rounds")
    for label, stand_ins in ATTENTION.items():
        print(label)
        compare(Model(folder, stand_ins=("every_core", *stand_ins)), count)


if __name__ == "__main__":
    main()
