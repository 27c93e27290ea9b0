"""How much a model would lose to saves: a matmul alone, and beside saves that never pause."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch

from kvstore.tools.bench.rig import Rig
from kvstore.tools.bench.rounds import Comparison, measure

# By device type: the matrices' width and dtype, and how many products make a round.
_WORK = {"cuda": (8192, torch.bfloat16, 300), "cpu": (512, torch.float32, 30)}


class MatmulBesideSaves:
    """`size` is the bytes in one of the rig's saves."""

    def __init__(self, rig: Rig, size: int) -> None:
        self._rig, self._size = rig, size
        device = rig.store.layers[0].device
        width, dtype, self._products = _WORK[device.type]
        # A save waits for the stream that it is committed on, so the products need another.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        with self._on_stream():
            self._matrix, self._product = torch.randn(2, width, width, dtype=dtype, device=device)
        self._saved_bytes, self._saving_seconds = 0, 0.0

    def measure(self, rounds: int, update: Callable[[int, int], None]) -> dict[str, Any]:
        comparison = Comparison("matmul", self._beside_saves, {"alone": self._multiply})
        (row,) = measure([comparison], rounds, update)
        return {
            "alone_ms": row["limit"],
            "beside_saves_ms": row["ours"],
            "slowdown": row["ratio"] - 1,
            # A small slowdown means little if the saves hardly ran.
            "save_gb_per_second": self._saved_bytes / self._saving_seconds / 1e9,
        }

    def _multiply(self) -> float:
        started = time.perf_counter()
        with self._on_stream():
            for _ in range(self._products):
                torch.mm(self._matrix, self._matrix, out=self._product)
        if self._stream:
            self._stream.synchronize()
        return (time.perf_counter() - started) / self._products

    def _beside_saves(self) -> float:
        enough = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            saving = thread.submit(self._save_until, enough)
            try:
                seconds = self._multiply()
            finally:
                enough.set()
            saving.result()
        return seconds

    def _save_until(self, enough: threading.Event) -> None:
        started = time.perf_counter()
        while True:
            self._rig.save_again()
            self._saved_bytes += self._size
            if enough.is_set():
                break
        self._saving_seconds += time.perf_counter() - started

    def _on_stream(self) -> Any:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()
