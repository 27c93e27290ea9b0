"""Saves to the disk and loads from it, in turns with fio and LMCache."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from disk_peers import fio_runs, start_lmcache
from disk_service import Service, Session, namespace_of, serve

from kvstore.tools.bench.rounds import Comparison, measure

FIO, LMCACHE_DIRECT, LMCACHE_CACHED = "fio", "LMCache direct", "LMCache cached"
# LMCache's default chunk is 256 tokens, which is 16 blocks.
_CHUNK_BLOCKS = 16
# The disk holds about this many chains. It is filled first, so that every timed save evicts.
_CHAINS_ON_DISK = 3


class Chain:
    """Every save is of a new chain, whose bytes follow from its keys."""

    def __init__(self, service: Service, size: int, block_bytes: int) -> None:
        self._admin, self._length = service.admin, size // block_bytes
        self._session = Session(service, namespace_of(block_bytes))
        self._noise = np.frombuffer(os.urandom(block_bytes), np.uint64)
        self._keys: list[bytes] = []
        self.close = self._session.close

    def save(self) -> float:
        self._keys = [os.urandom(32) for _ in range(self._length)]
        self._admin.clear(None, ["host"])
        return self._session.save(self._keys, self._fill)

    def load(self) -> float:
        self._admin.clear(None, ["host"])
        self._session.wipe_last_save()
        return self._session.load(self._keys, self._is_right)

    def _content(self, key: bytes) -> Any:
        return self._noise ^ np.frombuffer(key, np.uint64)[0]

    def _fill(self, key: bytes, slot: memoryview) -> None:
        np.frombuffer(slot, np.uint64)[:] = self._content(key)

    def _is_right(self, key: bytes, slot: memoryview) -> bool:
        return np.array_equal(np.frombuffer(slot, np.uint64), self._content(key))


def compare_transfers(
    folder: Path, size: int, block_bytes: int, rounds: int, update: Callable[[int, int], None]
) -> list[dict[str, Any]]:
    """A row for saves and one for loads. Each peer's name starts with one of the three above."""
    chunk = _CHUNK_BLOCKS * block_bytes
    settings = [f"direct,{chunk},4", f"direct,{block_bytes},16", f"cached,{chunk},4"]
    with ExitStack() as stack:
        # The default write queue, a quarter of host memory, then takes a whole chain.
        service = stack.enter_context(serve(4 * size, folder / "kvstore", _CHAINS_ON_DISK * size))
        lmcache = stack.enter_context(start_lmcache(folder / "lmcache", size, settings))
        while service.is_loading():
            time.sleep(0.01)
        chain = stack.enter_context(closing(Chain(service, size, block_bytes)))
        for _ in range(_CHAINS_ON_DISK - 1):  # The round that is not counted adds the last.
            chain.save()
        comparisons = []
        for action, fio_action, ours in (
            ("save", "write", chain.save),
            ("load", "read", chain.load),
        ):
            fio = fio_runs(folder / "fio", fio_action, size, block_bytes)
            peers = {f"{FIO} {name}": run for name, run in fio.items()}
            peers |= {f"LMCache {each}": partial(lmcache.run, action, each) for each in settings}
            comparisons.append(Comparison(action, ours, peers, size))
        return measure(comparisons, rounds, update)
