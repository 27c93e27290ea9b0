"""LMCache's local disk back end as a benchmark peer. Run it with scripts/lmcache-python.

usage: lmcache_disk.py FOLDER SIZE SETTING...

A setting is `direct` or `cached`, a chunk's bytes and a number of threads: `direct,2097152,4`.
The commands are `save SETTING` and `load SETTING`. They move SIZE bytes between LMCache's host
memory and its files, with no engine, hashing or device copy in the time.
"""

import asyncio
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lmcache_commands import Commands, answer_commands


class Disk:
    def __init__(self, folder: Path, setting: str, host: Any, content: torch.Tensor) -> None:
        from lmcache.inprocess.v1.storage_backend.local_disk_backend import LocalDiskBackend

        mode, chunk_bytes, threads = setting.split(",")
        config = _config(
            local_disk=str(folder),
            # In GiB. It goes on counting removed chunks, and would soon refuse new ones.
            max_local_disk_size=1 << 20,
            extra_config={"use_odirect": mode == "direct", "disk_io_threads": int(threads)},
        )
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        self._backend = LocalDiskBackend(config, loop, host, "cpu")
        self._folder, self._host = folder, host
        self._content = content.view(-1, int(chunk_bytes) // content.itemsize)
        self._keys: list[Any] = []
        self._stamp = 0

    def save(self) -> float:
        from lmcache.utils import CacheEngineKey

        # Its evictions are not timed, though ours are.
        self._backend.batched_remove(self._keys)
        os.sync()
        self._keys = [
            CacheEngineKey("bench", 1, 0, random.getrandbits(63), torch.bfloat16)
            for _ in self._content
        ]
        # New each time, so that a stale chunk cannot pass for this one.
        self._stamp = random.getrandbits(63)
        shape = torch.Size([2, 1, 1, self._content[0].nbytes // 4])
        chunks = [self._host.allocate(shape, torch.bfloat16) for _ in self._keys]
        for chunk, row in zip(chunks, self._content, strict=True):
            torch.bitwise_xor(row, self._stamp, out=_words(chunk))
        written: list[Any] = []
        done = threading.Event()

        def on_written(key: Any) -> None:
            written.append(key)
            if len(written) == len(chunks):
                done.set()

        started = time.perf_counter()
        self._backend.batched_submit_put_task(self._keys, chunks, on_complete_callback=on_written)
        done.wait()
        seconds = time.perf_counter() - started
        _wipe_and_free(chunks)
        # What it left in the page cache must not be written out during another's turn.
        os.sync()
        return seconds

    def load(self) -> float:
        for path in self._folder.iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        chunks = self._backend.batched_get_blocking(self._keys)
        seconds = time.perf_counter() - started
        for chunk, row in zip(chunks, self._content, strict=True):
            if chunk is None or not torch.equal(_words(chunk).bitwise_xor_(self._stamp), row):
                raise RuntimeError("a chunk is missing, or has the wrong bytes")
        _wipe_and_free(chunks)
        return seconds


def _words(chunk: Any) -> torch.Tensor:
    words: torch.Tensor = chunk.tensor.view(-1).view(torch.int64)
    return words


def _wipe_and_free(chunks: list[Any]) -> None:
    for chunk in chunks:
        _words(chunk).zero_()
        chunk.ref_count_down()


def _config(**settings: Any) -> Any:
    from lmcache.inprocess.v1.config import LMCacheEngineConfig

    # With `local_cpu` off, host memory only stages and never serves a hit.
    return LMCacheEngineConfig.from_defaults(
        local_cpu=False, enable_controller=False, internal_api_server_enabled=False, **settings
    )


def _prepare(_: ExitStack) -> Commands:
    from lmcache.inprocess.v1.metadata import LMCacheMetadata
    from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend

    folder, size, *settings = sys.argv[1:]
    torch.set_num_threads(1)  # Its other threads would spin into the time.
    metadata = LMCacheMetadata(
        model_name="bench",
        world_size=1,
        local_world_size=1,
        worker_id=0,
        local_worker_id=0,
        kv_dtype=torch.bfloat16,
        kv_shape=(32, 2, 256, 8, 128),
    )
    host = LocalCPUBackend(_config(max_local_cpu_size=2 * int(size) / 2**30), metadata, "cpu")
    content = torch.empty(int(size) // 8, dtype=torch.int64).random_()
    commands: dict[str, Callable[[], float]] = {}
    for number, setting in enumerate(settings):
        disk = Disk(Path(folder, str(number)), setting, host, content)
        commands |= {f"save {setting}": disk.save, f"load {setting}": disk.load}
    return commands


if __name__ == "__main__":
    answer_commands(_prepare, {})
