"""A router and two engines, each on a node of its own."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_caches import NoCache, Site
from agent_model import write_model
from agent_replay import BLOCK_TOKENS

from support.servers import ROOT, RedisServer
from support.tiny_llama import TOKEN_BYTES
from support.vllm_router import ENGINE_ENV, ENGINE_FLAGS, VllmRouter
from support.vllm_server import VllmServer


@dataclass(frozen=True)
class Sizes:
    """In tokens, for each node."""

    device: int
    host: int
    longest_request: int


@dataclass(frozen=True)
class Hit:
    engine: int
    device_tokens: int
    loaded_tokens: int


class Fleet:
    def __init__(self, stack: ExitStack, cache: type[NoCache], sizes: Sizes) -> None:
        self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._sizes = sizes
        model = write_model(self._directory / "model")
        self._redis = stack.enter_context(RedisServer(self._directory))
        site = Site(stack, self._directory, sizes.host * TOKEN_BYTES, self._redis.port)
        self._caches = [cache(site) for _ in range(2)]
        self._engines = [stack.push(self._start(model, each)) for each in self._caches]
        for engine in self._engines:
            engine.__enter__()
            # The second request loads blocks, if the engine can, which compiles the kernels.
            for _ in range(2):
                engine.complete([0] * (sizes.longest_request // 4), 2)
                engine.forget_device_cache()

    @contextmanager
    def router(self) -> Iterator[Any]:
        """A new router, and caches that hold nothing of an earlier run."""
        for cache, engine in zip(self._caches, self._engines, strict=True):
            cache.empty()
            engine.forget_device_cache()
        self._redis.client.flushall()
        # Ties fall at random. By default one idle engine would get every new conversation.
        flags = ("--router-temperature", "1")
        with VllmRouter(self._directory, self._engines, *flags, python=NoCache.python) as router:
            yield router

    def hits(self) -> dict[str, Hit]:
        """By the id of a request's reply."""
        return {
            request_id: Hit(number, int(device), int(loaded))
            for number, engine in enumerate(self._engines)
            for request_id, device, loaded in re.findall(
                r"prefill of (\S+)-\w+ (\d+) (\d+);", engine.log
            )
        }

    def _start(self, model: Path, cache: NoCache) -> Any:
        flags = (*ENGINE_FLAGS, "--max-model-len", self._sizes.longest_request)
        return VllmServer(
            self._directory,
            cache.transfer,
            *flags,
            *("--scheduler-cls", "agent_scheduler.Reporting"),
            model=model,
            # vLLM keeps one block for itself.
            kv_bytes=(self._sizes.device + BLOCK_TOKENS) * TOKEN_BYTES,
            python=cache.python,
            env=ENGINE_ENV | {"PYTHONPATH": str(ROOT / "benchmarks")},
        )
