"""LMCache as a benchmark peer. Run it with scripts/lmcache-python.

It prints `ready`, then answers each line on stdin (`store`, `load`, `lookup full`, `lookup half`
or `lookup miss`) with one JSON line: {"seconds": X} or {"error": "..."}.
"""

import argparse
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch
from lmcache_commands import Commands, answer_commands

T = TypeVar("T")

_PAGE_TOKENS = 16
_BLOCK_BYTES = 2 << 20
_LLAMA_SHAPE = 32, 8, 128  # Layers, KV heads, channels.
_TINY_SHAPE = 1, 2, 8
_LOOKUP_TOKENS = 32_768
# The fastest chunk size for each backend's transfers. Lookups get LMCache's default, since they
# only slow down with smaller chunks.
_CHUNK_TOKENS = {"local": 256, "server": 256, "redis": 64, "resp": 64}
_LOOKUP_CHUNK_TOKENS = 256
# Now and then resp:// loses the answer to a lookup, and a load starts with one.
_TIMEOUTS = {"load": 30, "lookup": 3}


def _prompt(length: int) -> list[int]:
    return random.choices(range(128_256), k=length)


class Rig:
    """One LMCache over a pool that holds one prompt of random KV, on shuffled pages."""

    def __init__(
        self,
        stack: ExitStack,
        args: argparse.Namespace,
        shape: tuple[int, int, int],
        num_tokens: int,
        chunk_tokens: int,
    ) -> None:
        # Late, because LMCache reads the environment and may print as it is imported.
        from lmcache_backends import InProcess, Server

        num_layers, *head_shape = shape
        self._tokens = _prompt(num_tokens)
        self._num_pages = num_tokens // _PAGE_TOKENS
        # One page more, because page 0 means "no data" to LMCache, as to vLLM.
        size = 2, self._num_pages + 1, _PAGE_TOKENS, *head_shape
        layers = {str(n): torch.zeros(size, dtype=torch.bfloat16) for n in range(num_layers)}
        common = stack, layers, chunk_tokens, args.threads
        self._cache: InProcess | Server = (
            Server(*common)
            if args.backend == "server"
            else InProcess(*common, args.backend, args.redis_port)
        )
        self._layers = [layer.view(torch.int64) for layer in layers.values()]
        self._content = torch.empty_like(self._layers[0][:, 1:])

    def store(self) -> float:
        self._cache.forget()
        self._content.random_()  # New each time, so that a stale chunk cannot pass for this one.
        pages = self._scramble()
        for number, layer in enumerate(self._layers):
            layer[:, pages] = self._content + number
        return self._time(lambda: self._cache.store(self._tokens, pages))[0]

    def load(self) -> float:
        pages = self._scramble()
        seconds, found = self._time(lambda: self._cache.load(self._tokens, pages))
        if found != len(self._tokens):
            raise RuntimeError(f"loaded {found} of {len(self._tokens)} tokens")
        for number, layer in enumerate(self._layers):
            if not torch.equal(layer[:, pages], self._content + number):
                raise RuntimeError(f"wrong bytes came back in layer {number}")
        return seconds

    def lookup(self, stored: int) -> float:
        tokens = self._tokens[:stored] + _prompt(len(self._tokens) - stored)
        seconds, found = self._time(lambda: self._cache.lookup(tokens), settle=0)
        if found != stored:
            raise RuntimeError(f"found {found} tokens, not {stored}")
        return seconds

    def _scramble(self) -> list[int]:
        for layer in self._layers:
            layer.zero_()
        return random.sample(range(1, self._num_pages + 1), self._num_pages)

    def _time(self, call: Callable[[], T], settle: float = 0.05) -> tuple[float, T]:
        if settle:
            time.sleep(settle)  # torch's own threads spin for a while after their work.
        try:
            started = time.perf_counter()
            result = call()
            return time.perf_counter() - started, result
        finally:
            self._cache.release()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=_CHUNK_TOKENS)
    parser.add_argument("--redis-port", type=int, default=0, help="of a Redis on 127.0.0.1")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--size", type=int, default=512 << 20, help="bytes of KV")
    parser.add_argument("--chunk-tokens", type=int, help="for store and load; default: the fastest")
    args = parser.parse_args()
    args.chunk_tokens = args.chunk_tokens or _CHUNK_TOKENS[args.backend]
    if args.threads < 1 or args.chunk_tokens < 0 or args.chunk_tokens % _PAGE_TOKENS:
        parser.error("--threads must be positive, and --chunk-tokens a positive multiple of 16")
    chunk_bytes = args.chunk_tokens // _PAGE_TOKENS * _BLOCK_BYTES
    if args.size < 1 or args.size % chunk_bytes:
        parser.error(f"--size must be a positive multiple of a chunk, {chunk_bytes} bytes")
    if args.backend in ("redis", "resp") and not args.redis_port:
        parser.error(f"{args.backend} needs --redis-port")
    return args


def _prepare(args: argparse.Namespace, stack: ExitStack) -> Commands:
    torch.set_num_threads(args.threads)
    num_tokens = args.size // _BLOCK_BYTES * _PAGE_TOKENS
    bulk = Rig(stack, args, _LLAMA_SHAPE, num_tokens, args.chunk_tokens)
    tiny = Rig(stack, args, _TINY_SHAPE, _LOOKUP_TOKENS, _LOOKUP_CHUNK_TOKENS)
    tiny.store()
    return {
        "store": bulk.store,
        "load": bulk.load,
        "lookup full": partial(tiny.lookup, _LOOKUP_TOKENS),
        "lookup half": partial(tiny.lookup, _LOOKUP_TOKENS // 2),
        "lookup miss": partial(tiny.lookup, 0),
    }


if __name__ == "__main__":
    answer_commands(partial(_prepare, _parse_arguments()), _TIMEOUTS)
