"""The main job, end to end: one engine stores a document's KV, and others answer from it."""

import multiprocessing
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from multiprocessing.connection import Connection
from typing import Any

from kvstore.client.sync_client import Client
from kvstore.config import CacheConfig
from kvstore.core.errors import KVStoreError
from kvstore.tools.local_redis import connect, redis_or_own

_OWN_QUESTION = (
    "According to the text, what kind of wood are the gates of a canal lock traditionally made of,"
    " and why?"
)
_ANY_QUESTION = "What is the text about? Answer in one sentence."
# Only a limit: the files grow with what is stored.
_DISK_SIZE = "256GiB"
_SOURCES = ("from_host", "from_remote", "from_disk", "from_redis")
_TIMEOUT = 60


def run_demo(
    model: str,
    document: str | None,
    question: str | None,
    redis_url: str | None,
    device: str,
    say: Callable[[str], None],
    progress_bar: Any,
) -> dict[str, Any]:
    """`warm` is the answer from Redis if there is one, and otherwise the same as `disk`."""
    question = question or (_OWN_QUESTION if document is None else _ANY_QUESTION)
    if document is None:
        document = (files("kvstore.tools") / "demo.txt").read_text("utf-8")
    if not document.strip():
        raise ValueError("the prompt file is empty")
    CacheConfig(device=device, redis_url=redis_url)  # Refuses bad settings before anything starts.
    # The salt keeps an earlier run's blocks from warming the cold one.
    request = {
        "model": model,
        "text": f"{document.strip()}\n\n{question}",
        "salt": secrets.token_hex(8),
    }
    with ExitStack() as stack:
        with_redis = {}
        if url := stack.enter_context(redis_or_own(redis_url)):
            connect(url).close()
            with_redis = {"device": device, "redis_url": url, "redis_ttl": "1h"}
        else:
            say("No redis-server was found, so this shows the disk alone.")
        folder = stack.enter_context(_temporary_folder())
        with_disk = {"device": device, "disk_path": folder, "disk_size": _DISK_SIZE}

        places = "on disk and in Redis" if url else "on disk"
        say(f"Engine 1 loads {model}, reads the document and stores its KV {places}.")
        with _engine("engine-1", request, with_disk | with_redis) as (ready, answer):
            cold = answer() | {"prefetch_seconds": 0.0} | dict.fromkeys(_SOURCES, 0)

        say("It stops, and so does its service. Engine 2 starts a new one on the same folder.")
        warm = disk = _answer_after_prefetch("engine-2", request, with_disk, progress_bar)
        if url:
            say("Engine 3 starts as on another machine, with only Redis in common.")
            warm = _answer_after_prefetch("engine-3", request, with_redis, progress_bar)
    return {
        "model": model,
        "question": question,
        "prompt_tokens": len(ready["token_ids"]),
        # Those of the warm engine: its device, host memory, and Redis or the disk.
        "tiers": 3,
        "has_redis": bool(url),
        "cold": cold,
        "warm": warm,
        "disk": disk,
        "speedup": cold["first_token_seconds"] / warm["first_token_seconds"],
        "disk_speedup": cold["first_token_seconds"] / disk["first_token_seconds"],
        "same_tokens": cold["token_ids"] == warm["token_ids"] == disk["token_ids"],
    }


def _temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    # /tmp is often in memory, which would flatter the disk.
    use_var_tmp = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    parent = "/var/tmp" if use_var_tmp else None
    return tempfile.TemporaryDirectory(prefix="kvstore-demo-", dir=parent)


def _answer_after_prefetch(
    name: str, request: dict[str, str], settings: dict[str, Any], progress_bar: Any
) -> dict[str, Any]:
    """A new engine on a new service, which a router tells to fetch the prompt's KV."""
    with (
        _engine(name, request, settings) as (ready, answer),
        Client(ready["address"]) as router,
        progress_bar("gRPC Prefetch to its device pool", "blocks") as update,
    ):
        _wait_for_disk_index(router)
        started = time.perf_counter()
        job = router.prefetch(
            ready["token_ids"], engine=name, tier="device", salt=request["salt"], timeout=_TIMEOUT
        )
        for state in job.progress():
            update(state.num_blocks, state.total_blocks)
        seconds = time.perf_counter() - started
        run = answer()
    run["first_token_seconds"] += seconds
    return run | {"prefetch_seconds": seconds} | {each: getattr(state, each) for each in _SOURCES}


def _wait_for_disk_index(router: Client) -> None:
    """A service answers before it has read its disk's index, and misses until then."""
    deadline = time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline and any(
        drive["state"] == "loading" for drive in router.status()["disk_health"]["drives"]
    ):
        time.sleep(0.01)


@contextmanager
def _engine(
    name: str, request: dict[str, str], settings: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], Callable[[], dict[str, Any]]]]:
    """Yields what the engine said when it was ready, and a function that has it answer."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_engine_main, args=(theirs, name, request, settings))
    process.start()
    theirs.close()

    def receive() -> dict[str, Any]:
        try:
            reply: dict[str, Any] = ours.recv()
        except EOFError:
            reply = {"error": "its process ended"}
        if "error" in reply:
            raise KVStoreError(f"{name}: {reply['error']}")
        return reply

    def answer() -> dict[str, Any]:
        ours.send("answer")
        return receive()

    try:
        yield receive(), answer
    finally:
        ours.close()
        process.join(20)
        process.kill()


def _engine_main(
    pipe: Connection, name: str, request: dict[str, str], settings: dict[str, Any]
) -> None:
    try:
        from kvstore.tools.demo_engine import serve_one_answer

        serve_one_answer(pipe, name, request, settings)
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        pass
    except (KVStoreError, ValueError, OSError) as error:
        pipe.send({"error": str(error).strip().partition("\n")[0]})
