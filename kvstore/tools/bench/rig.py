"""The benchmark's store, and the copy that its host paths are held against."""

import random
import secrets
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvstore.client.admin_client import AdminClient
from kvstore.config import CacheConfig
from kvstore.core.errors import KVStoreError
from kvstore.core.spec import KVSpec
from kvstore.engine.lease import Lease
from kvstore.engine.store import Store

# Llama-3.1-8B with one of its 8 KV heads, as under TP=8.
ONE_HEAD_BYTES = 256 << 10
_TIMEOUT = 600


class Rig:
    """A store whose pool holds one prompt of random KV, on shuffled pages."""

    def __init__(
        self, size: int, block_bytes: int, device: str, salt: str | None = None, **settings: Any
    ) -> None:
        units = block_bytes // ONE_HEAD_BYTES
        heads = max(count for count in (1, 2, 4, 8) if units % count == 0)
        self.num_blocks = size // block_bytes
        spec = KVSpec(
            model="bench",
            revision="0",
            num_layers=32,
            num_kv_heads=heads,
            head_dim=128,
            dtype="bfloat16",
        )
        config = CacheConfig(
            block_size=16 * units // heads,
            device=device,
            num_gpu_blocks_override=self.num_blocks,
            host_memory=None if "service" in settings else 2 * size,
            # So that a slow link is measured, where a smaller queue would drop blocks.
            max_write_queue=None if "service" in settings else size,
            **settings,
        )
        self.store = Store(spec, config)
        self.admin = AdminClient(self.store.address)
        self._tokens = range(self.num_blocks * config.block_size)
        self.keys = self.store.keys(self._tokens, salt)
        self._pages = [layer.view(torch.int64) for layer in self.store.layers]
        self._content = torch.empty_like(self._pages[0]).random_()
        # The arena is mapped in and page-locked in the background, and is slower until then.
        if (link := self.store._core.attachment.link) and link.arena:
            link.arena.prepare().wait(_TIMEOUT)

    def save(self, afresh: bool = True) -> float:
        """Seconds from `commit` until the lowest tier holds the prompt."""
        if afresh:
            self.admin.clear(None, ["host", "remote"])
        self.scramble()
        with self.store.allocate(self.num_blocks) as lease:
            for number, pages in enumerate(self._pages):
                pages[lease.block_ids] = self._content + number
            self._settle()
            started = time.perf_counter()
            self._commit(self.keys, lease)
            return time.perf_counter() - started

    def load(self, from_remote: bool) -> float:
        """Seconds from `prefetch` until the pool holds the prompt."""
        if from_remote:
            self.admin.clear(None, ["host"])
        self.scramble()
        started = time.perf_counter()
        job = self.store.prefetch(self.keys, _TIMEOUT)
        with job.result() as lease:
            seconds, state = time.perf_counter() - started, job.state()
            if (state.from_remote if from_remote else state.from_host) != self.num_blocks:
                raise KVStoreError(f"the benchmark's blocks were not all found: {state}")
            self.verify(lease.block_ids)
        return seconds

    def load_to_host(self) -> float:
        """Seconds from a router's hint until host memory has the prompt from Redis."""
        self.admin.clear(None, ["host"])
        self._settle()
        started = time.perf_counter()
        job = self.admin.prefetch(keys=self.keys, engine=self.store.name, timeout=_TIMEOUT)
        result, seconds = job.result(), time.perf_counter() - started
        if result.from_remote != self.num_blocks:
            raise KVStoreError(f"the benchmark's blocks were not all found: {result}")
        job.release()
        self.load(from_remote=False)
        return seconds

    def verify_remote(self) -> float:
        """Seconds for `kvstore verify` to check the prompt in Redis."""
        started = time.perf_counter()
        *_, totals = self.admin.verify(None, False, ["remote"])
        seconds = time.perf_counter() - started
        if totals["bad_values"] or totals["checked_values"] < self.num_blocks:
            raise KVStoreError(f"the benchmark's blocks were not all sound: {totals}")
        return seconds

    def save_again(self) -> None:
        """Store the pool as it is under new keys, with no other work for the device."""
        keys = self.store.keys(self._tokens, secrets.token_hex(8))
        with self.store.allocate(self.num_blocks) as lease:
            self._commit(keys, lease)

    def verify(self, block_ids: list[int]) -> None:
        for number, pages in enumerate(self._pages):
            if not torch.equal(pages[block_ids], self._content + number):
                raise KVStoreError(f"wrong bytes came back in layer {number}")

    def close(self) -> None:
        with self.store, self.admin:
            self.admin.clear(None, ["remote"])

    def scramble(self) -> None:
        """Empty the pool, wipe it, and leave its free blocks in random order."""
        leases = [self.store.allocate(1) for _ in range(self.num_blocks)]
        for pages in self._pages:
            pages.zero_()
        for lease in random.sample(leases, len(leases)):
            lease.release()
        self._settle()

    def _commit(self, keys: Sequence[bytes], lease: Lease) -> None:
        self.store.commit(keys, lease)
        flushed = self.store.flush(_TIMEOUT)
        if flushed.dropped or flushed.pending:
            raise KVStoreError(f"the benchmark's blocks were not all stored: {flushed}")

    def _settle(self) -> None:
        if self._content.is_cuda:
            torch.cuda.synchronize(self._content.device)
        time.sleep(0.05)  # torch's own threads spin for a while after their work.


class Memcpy:
    """One large copy on one thread. Under CUDA it is a cudaMemcpy from or to pinned memory."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.host = torch.ones(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device = torch.ones(size, dtype=torch.uint8, device=device)

    def run(self, to_device: bool) -> float:
        target, source = (self._device, self.host) if to_device else (self.host, self._device)
        started = time.perf_counter()
        if self._device.is_cuda:
            target.copy_(source)
            torch.cuda.synchronize(self._device.device)
        else:
            np.copyto(target.numpy(), source.numpy())
        return time.perf_counter() - started
