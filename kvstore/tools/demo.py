"""The main job, end to end: two engine processes, two services, one Redis, and a router."""

import multiprocessing
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from multiprocessing.connection import Connection
from typing import Any

from kvstore.client.sync_client import Client
from kvstore.config import DEFAULT_HOST_MEMORY, CacheConfig
from kvstore.core.errors import KVStoreError
from kvstore.core.memory import memory_limit
from kvstore.engine.private_service import PrivateService
from kvstore.tools.local_redis import connect, redis_or_own

_OWN_QUESTION = (
    "According to the text, what kind of wood are the gates of a canal lock traditionally made of,"
    " and why?"
)
_ANY_QUESTION = "What is the text about? Answer in one sentence."


def run_demo(
    model: str,
    document: str | None,
    question: str | None,
    redis_url: str | None,
    device: str,
    say: Callable[[str], None],
    progress_bar: Any,
) -> dict[str, Any]:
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
    settings: dict[str, Any] = {"device": device}
    with ExitStack() as stack:
        if url := stack.enter_context(redis_or_own(redis_url)):
            connect(url).close()
            settings |= {"redis_url": url, "redis_ttl": "1h"}
        else:
            say("No redis-server was found, so this runs on two tiers: one service, no Redis.")
            shared = PrivateService(
                CacheConfig(), min(2 * DEFAULT_HOST_MEMORY, memory_limit()[0] // 4)
            )
            stack.callback(shared.close)
            shared.ensure_running()
            settings["service"] = str(shared.address)

        say(f"Engine 1 loads {model}, reads the document and stores its KV.")
        with _engine("engine-1", request, settings) as (_, answer):
            cold = answer() | {"prefetch_seconds": 0.0, "from_remote": 0, "from_host": 0}

        empty = (
            "on another service, with empty device and host tiers" if url else "with an empty pool"
        )
        say(f"Engine 2 starts {empty}.")
        with (
            _engine("engine-2", request, settings) as (ready, answer),
            Client(ready["address"]) as router,
            progress_bar("gRPC Prefetch to its device pool", "blocks") as update,
        ):
            router.engines()
            started = time.perf_counter()
            job = router.prefetch(
                ready["token_ids"],
                engine="engine-2",
                tier="device",
                salt=request["salt"],
                timeout=60,
            )
            for state in job.progress():
                update(state.num_blocks, state.total_blocks)
            prefetch_seconds = time.perf_counter() - started
            warm = answer()
    warm["first_token_seconds"] += prefetch_seconds
    warm |= {
        "prefetch_seconds": prefetch_seconds,
        "from_remote": state.from_remote,
        "from_host": state.from_host,
    }
    return {
        "model": model,
        "question": question,
        "prompt_tokens": len(ready["token_ids"]),
        "tiers": 3 if url else 2,
        "cold": cold,
        "warm": warm,
        "speedup": cold["first_token_seconds"] / warm["first_token_seconds"],
        "same_tokens": cold["token_ids"] == warm["token_ids"],
    }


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
