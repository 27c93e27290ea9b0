"""A disk with very many blocks: the service's memory for each, and how soon a restart has them."""

import asyncio
import hashlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psutil
from disk_service import Session, namespace_of, serve

from kvstore.config import CacheConfig
from kvstore.core.stats import Stats
from kvstore.core.tiers import Outgoing
from kvstore.tiers.disk.tier import DiskTier

# The length of a long chain, and the blocks in each write, lookup or load.
BATCH = 1000
_BLOCK_BYTES = 4096
_NAMESPACE = namespace_of(_BLOCK_BYTES)
# Small, since the host tier's own index counts towards the memory after writing.
_HOST_MEMORY = 16 << 20
_BATCHES_READ_BACK = 10
_PAUSE_BETWEEN_CALLS = 0.02


@dataclass
class Restart:
    first_answer_seconds: float
    index_seconds: float
    slowest_call_seconds: float
    bytes_a_block: float


def write_long_chains(folder: Path, blocks: int) -> float:
    """Through a service. Returns its memory for each block."""
    without_disk = _memory_without_disk()
    with (
        serve(_HOST_MEMORY, folder, _disk_size(blocks)) as service,
        closing(Session(service, _NAMESPACE)) as session,
    ):
        for batch in range(blocks // BATCH):
            session.save(_keys(batch), _fill)
        memory = service.memory
    return (memory - without_disk) / blocks


def write_single_blocks(folder: Path, blocks: int) -> float:
    """Through a bare tier in a new process, since a save for each block would take minutes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run_bare_tier, folder, blocks).result()


def restart(folder: Path, blocks: int) -> Restart:
    without_disk = _memory_without_disk()
    os.sync()
    for path in folder.iterdir():  # As after a reboot.
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    keys = _keys(0)
    calls: list[float] = []
    started = time.perf_counter()
    with serve(_HOST_MEMORY, folder, _disk_size(blocks)) as service:
        is_loading = service.is_loading()
        first_answer = time.perf_counter() - started
        while is_loading or not calls:
            time.sleep(_PAUSE_BETWEEN_CALLS)
            asked = time.perf_counter()
            service.admin.lookup(keys=keys, namespace=_NAMESPACE.fields)
            answered = time.perf_counter()
            is_loading = service.is_loading()
            calls += [answered - asked, time.perf_counter() - answered]
        index, memory = time.perf_counter() - started, service.memory
        if (found := service.admin.status()["disk"]["blocks"]) != blocks:
            raise RuntimeError(f"{found} of {blocks} blocks came back")
        with closing(Session(service, _NAMESPACE)) as session:
            batches = blocks // BATCH
            for batch in range(0, batches, max(batches // _BATCHES_READ_BACK, 1)):
                session.load(_keys(batch), lambda key, slot: slot == _content(key))
    return Restart(first_answer, index, max(calls), (memory - without_disk) / blocks)


def _memory_without_disk() -> int:
    with serve(_HOST_MEMORY) as service:
        service.admin.status()
        return service.memory


def _disk_size(blocks: int) -> int:
    """With room for the index, so that nothing is evicted."""
    return blocks * _BLOCK_BYTES * 11 // 10


def _keys(batch: int) -> list[bytes]:
    joined = hashlib.shake_128(batch.to_bytes(8)).digest(32 * BATCH)
    return [joined[at : at + 32] for at in range(0, len(joined), 32)]


def _content(key: bytes) -> bytes:
    return key * (_BLOCK_BYTES // len(key))


def _fill(key: bytes, slot: memoryview) -> None:
    slot[:] = _content(key)


def _run_bare_tier(folder: Path, blocks: int) -> float:
    async def write() -> float:
        config = CacheConfig(disk_path=(folder,), disk_size=_disk_size(blocks))
        before: int = psutil.Process().memory_info().rss
        with closing(DiskTier(config, Stats())) as tier:
            for batch in range(blocks // BATCH):
                keys = _keys(batch)
                data = [memoryview(_content(key)) for key in keys]
                outgoing = Outgoing(keys, data, [None] * BATCH, lambda _: False)
                if unwritten := await tier.write(_NAMESPACE, outgoing):
                    raise RuntimeError(f"{len(unwritten)} blocks did not reach the disk")
            after: int = psutil.Process().memory_info().rss
        return (after - before) / blocks

    return asyncio.run(write())
