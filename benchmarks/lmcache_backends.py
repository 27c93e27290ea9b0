"""LMCache's two ways to run, in the engine's process and as a server, behind one interface."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import redis
import torch
from lmcache.inprocess.v1.cache_engine import LMCacheEngine
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
from lmcache.v1.multiprocess.token_codec import pack_token_ids
from lmcache.v1.multiprocess.transfer_context import base as transfer

PAGE_TOKENS = 16
# Layers are (K or V, page, token, head, channel), which LMCache copies with no transpose.
_HINTS = {"kv_layout": "NHD"}
_HOST = "127.0.0.1"
_STEP_TOKENS = 256

Layers = dict[str, torch.Tensor]


def _room_gib(layers: Layers) -> float:
    """Twice the pool, as kvstore's host tier gets, so that nothing is evicted."""
    return max(2 * sum(layer.nbytes for layer in layers.values()) / 2**30, 1 / 16)


def _wait(done: Callable[[], object], pause: float) -> None:
    while not done():
        time.sleep(pause)


class _Connector:
    """Stands in for LMCache's GPU connectors, over its own copy routines for CPU pages."""

    def __init__(self, layers: Layers, chunk_tokens: int) -> None:
        self._layers = layers
        self._options = {"blocks_per_chunk": chunk_tokens // PAGE_TOKENS, "layout_hints": _HINTS}

    def batched_from_gpu(
        self, chunks: list[Any], starts: list[int], ends: list[int], pages: list[int]
    ) -> None:
        pages = pages[starts[0] // PAGE_TOKENS : ends[-1] // PAGE_TOKENS]
        tensors = [chunk.tensor for chunk in chunks]
        transfer.gather_paged_kv_to_cpu(self._layers, pages, out=tensors, **self._options)

    def batched_to_gpu(
        self, chunks: list[Any], starts: list[int], ends: list[int], pages: list[int]
    ) -> None:
        pages = pages[starts[0] // PAGE_TOKENS : ends[-1] // PAGE_TOKENS]
        tensors = [chunk.tensor for chunk in chunks]
        transfer.scatter_cpu_to_paged_kv(self._layers, pages, tensors, **self._options)


class InProcess:
    """An LMCacheEngine with one tier: local CPU memory, or Redis by the scheme `backend`."""

    def __init__(
        self,
        stack: ExitStack,
        layers: Layers,
        chunk_tokens: int,
        threads: int,
        backend: str,
        redis_port: int,
    ) -> None:
        remote = backend != "local"
        self._model = f"lmcache-peer-{secrets.token_hex(4)}"  # Every Redis key starts with it.
        self._redis = stack.enter_context(redis.Redis(_HOST, redis_port)) if remote else None
        # redis:// writes a chunk's bytes and then a second key, which is the one it looks up.
        self._suffix = "metadata" if backend == "redis" else ""
        self._step = max(_STEP_TOKENS, chunk_tokens)
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=chunk_tokens,
            local_cpu=not remote,  # When false, host memory only stages and never serves a hit.
            max_local_cpu_size=_room_gib(layers),
            remote_url=f"{backend}://{_HOST}:{redis_port}" if remote else None,
            remote_serde="naive",
            enable_controller=False,
            internal_api_server_enabled=False,
            py_enable_gc=False,
            extra_config={"resp_num_threads": threads, "save_chunk_meta": backend == "redis"},
        )
        layer = next(iter(layers.values()))
        metadata = LMCacheMetadata(
            model_name=self._model,
            world_size=1,
            local_world_size=1,
            worker_id=0,
            local_worker_id=0,
            kv_dtype=layer.dtype,
            kv_shape=(len(layers), 2, chunk_tokens, *layer.shape[3:]),
            chunk_size=chunk_tokens,
        )
        self._hasher = ChunkedTokenDatabase(config, metadata)
        connector = _Connector(layers, chunk_tokens)
        self._engine = LMCacheEngine(config, metadata, self._hasher, connector, None, None)
        self._engine.post_init()
        stack.callback(self.forget)

    def forget(self) -> None:
        if self._redis is None:
            self._engine.clear()
        elif keys := list(self._redis.scan_iter(f"{self._model}@*", count=10_000)):
            self._redis.delete(*keys)

    def store(self, tokens: list[int], pages: list[int]) -> None:
        if (client := self._redis) is None:
            self._engine.store(tokens, pages=pages)
            return
        # In steps, as under chunked prefill, so that it sends one while it gathers the next.
        for start in range(0, len(tokens), self._step):
            head = tokens[: start + self._step]
            self._engine.store(head, mask=torch.arange(len(head)) >= start, pages=pages)
        keys = [key.to_string() + self._suffix for *_, key in self._hasher.process_tokens(tokens)]
        _wait(lambda: client.exists(*keys) == len(keys), 0.002)

    def load(self, tokens: list[int], pages: list[int]) -> int:
        # `retrieve` looks the chunks up itself, so a `lookup` first would charge it twice.
        return int(self._engine.retrieve(tokens, pages=pages).sum())

    def lookup(self, tokens: list[int]) -> int:
        return int(self._engine.lookup(tokens))

    def release(self) -> None:
        """Nothing is held after a call."""


class Server:
    """A child LMCache server, driven through the adapters that vLLM's connector uses."""

    def __init__(self, stack: ExitStack, layers: Layers, chunk_tokens: int, threads: int) -> None:
        import zmq  # type: ignore[import-not-found, unused-ignore]

        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        mode = "engine_driven"  # On a CPU, faster than having the server copy the pages.
        # This is `lmcache server` less its HTTP frontend. With observability on, it would serve
        # metrics on every interface. Shared memory saves sending the chunks over the socket.
        options = (
            f"--host {_HOST} --port {port} --disable-observability --chunk-size {chunk_tokens} "
            f"--max-workers {threads} --l1-size-gb {_room_gib(layers)} --no-l1-use-lazy "
            f"--eviction-policy LRU --supported-transfer-mode {mode} "
            "--periodic-notifier-interval-ms 1000 "  # It polls lower tiers, and there are none.
            f"--shm-name lmcache_peer_{os.getpid()}_{port}"
        )
        self._child = subprocess.Popen(
            [sys.executable, "-m", "lmcache.v1.multiprocess.server", *options.split()],
            stdin=subprocess.DEVNULL,
            env={**os.environ, "OMP_NUM_THREADS": str(threads)},
        )
        stack.callback(self._end_child)
        _wait(lambda: self._listens(port), 0.1)

        url = f"tcp://{_HOST}:{port}"
        alone = adapters.ParallelStrategy(
            mla_only=False, vllm_world_size=1, vllm_worker_id=0, tp_size=1, pp_size=1, n_servers=1
        )
        common = zmq.Context.instance(), "lmcache-peer", PAGE_TOKENS, alone
        # Waiting for a lookup's status is quicker than polling for it.
        extra = {"lmcache.mp.mp_transfer_mode": mode, "lmcache.mp.nonblocking_lookup_status": False}
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([url], *common, extra_config=extra)
        stack.callback(self._scheduler.shutdown)
        self._worker = adapters.LMCacheMPWorkerAdapter(url, *common, extra_config=extra)
        stack.callback(self._worker.shutdown)
        self._worker.register_kv_caches(layers, layout_hints=_HINTS)
        self._request = secrets.token_hex(8)
        self._locked = b"", 0

    def forget(self) -> None:
        self._worker.req_client.clear(True).result()

    def store(self, tokens: list[int], pages: list[int]) -> None:
        self._transfer(self._worker.submit_store_request, pack_token_ids(tokens), pages)
        if not self._worker.store_futures[self._request].result():
            raise RuntimeError("the server refused the store")

    def load(self, tokens: list[int], pages: list[int]) -> int:
        if (found := self.lookup(tokens)) < len(tokens):
            return found
        self._transfer(self._worker.submit_retrieve_request, self._locked[0], pages)
        self._locked = b"", 0  # A retrieve drops the locks that its lookup took.
        return found if self._worker.retrieve_futures[self._request][0].result() else 0

    def lookup(self, tokens: list[int]) -> int:
        packed = pack_token_ids(tokens)
        self._scheduler.maybe_submit_lookup_request(self._request, packed)
        while (found := self._scheduler.check_lookup_result(self._request)) is None:
            time.sleep(0.0001)  # A spin would keep the GIL from the thread that reads the reply.
        self._locked = packed, found
        return int(found)

    def release(self) -> None:
        """End the request, as vLLM does off its critical path."""
        packed, found = self._locked
        if found:
            self._scheduler.free_lookup_locks(packed, 0, found, self._request)
        self._worker.get_finished({self._request})
        self._scheduler.cleanup_lookup_result(self._request)
        self._scheduler.end_session(self._request)
        self._request, self._locked = secrets.token_hex(8), (b"", 0)

    def _transfer(self, submit: Callable[..., None], packed: bytes, pages: list[int]) -> None:
        operation = adapters.LoadStoreOp(packed, [pages], 0, len(pages) * PAGE_TOKENS)
        submit(self._request, operation, self._worker.create_recorded_event())

    def _listens(self, port: int) -> bool:
        if self._child.poll() is not None:
            raise RuntimeError(f"the LMCache server exited with status {self._child.returncode}")
        with socket.socket() as probe:
            return probe.connect_ex((_HOST, port)) == 0

    def _end_child(self) -> None:
        self._child.terminate()
        try:
            self._child.wait(10)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
