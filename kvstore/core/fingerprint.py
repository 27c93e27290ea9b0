"""A fingerprint of a folder of weights, the same on every machine."""

import fcntl
import hashlib
import json
import logging
import os
import re
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

log = logging.getLogger(__name__)

_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
_CONFIGS = {"config.json", "adapter_config.json", "params.json"}
# The first release left these out.
_OTHER_FILES = re.compile(
    r".*\.(ckpt|npz|distcp)|.*quant.*config\.json|(modeling|configuration).*\.py"
)
# A larger file's digest is kept on disk. With `sampled`, only parts of such a file are read.
_SMALL_FILE_BYTES = 16 << 20
_SAMPLE_BYTES = 4096
# File systems round timestamps, so a file this new could change again and keep its own.
_SETTLING_NS = 2_000_000_000
_READING_THREADS = 8
# In bytes a second. A process that is slower than this is not waited for.
_SLOWEST_READ_RATE = 50e6


def weights_revision(model: str, revision: str | None = None, *, sampled: bool = False) -> str:
    """A `KVSpec.revision` for a folder of weights, or for a model that has been downloaded.

    `sampled` gives the first release's fingerprint, which misses most changes to a large file.
    """
    if fingerprint := fingerprint_files(model, sampled):
        return fingerprint
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        # The local snapshot and not the hub's head, which may have moved since.
        for name in sorted(_CONFIGS):
            if isinstance(file := try_to_load_from_cache(model, name, revision=revision), str):
                return Path(file).parent.name
    raise ValueError(f"{model!r} is neither a folder of weights nor a downloaded model")


def fingerprint_files(path: str | os.PathLike[str], sampled: bool = False) -> str | None:
    """Covers every byte of the weights and their config. None if there are no weights at `path`."""
    root = Path(path)
    try:
        files = [root] if root.is_file() else sorted(root.iterdir())
        others = [] if sampled else [file for file in files if _OTHER_FILES.fullmatch(file.name)]
        files = [file for file in files if file.suffix in _SUFFIXES or file.name in _CONFIGS]
        if not any(file.suffix in _SUFFIXES for file in files):
            return None
        return fingerprint_of([(file.name, file) for file in files + others], sampled)
    except OSError:
        return None


def fingerprint_of(files: Sequence[tuple[str, Path]], sampled: bool = False) -> str:
    """Of these files' bytes, each under the name that comes with it."""
    # An adapter has two files and is checked for each request, so it gets no threads.
    with ThreadPoolExecutor(_READING_THREADS, "kvstore-fingerprint") as pool:
        each: Callable[..., Iterator[bytes]] = pool.map if len(files) > 2 else map
        entries = each(lambda named: _entry(named[0], named[1], sampled), files)
        return xxhash.xxh3_128_hexdigest(b"".join(entries))


def _entry(name: str, file: Path, sampled: bool) -> bytes:
    stat = file.stat()
    version = stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
    is_settled = abs(time.time_ns() - stat.st_ctime_ns) > _SETTLING_NS
    digest = _remembered_digest(file, sampled, *version) if is_settled else _digest(file, sampled)
    return os.fsencode(f"{name}\0{stat.st_size}\0") + digest


@lru_cache(maxsize=4096)
def _remembered_digest(file: Path, sampled: bool, size: int, *version: int) -> bytes:
    if sampled or size <= _SMALL_FILE_BYTES:
        return _digest(file, sampled)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    note = cache / "kvstore/fingerprints" / xxhash.xxh3_128_hexdigest(bytes(file.resolve()))
    # A note is the digest and a seal, which fits neither a changed file nor a damaged note.
    label = repr((size, *version)).encode()
    with ExitStack() as stack:
        with suppress(OSError):  # An engine's ranks start together, and one reads for all.
            note.parent.mkdir(0o700, parents=True, exist_ok=True)
            _wait_for_lock(stack.enter_context(note.open("ab")), size / _SLOWEST_READ_RATE)
        with suppress(OSError):
            saved = note.read_bytes()
            if saved[16:] == xxhash.xxh3_128_digest(label + saved[:16]):
                return saved[:16]
        digest = _digest(file, sampled)
        try:
            note.write_bytes(digest + xxhash.xxh3_128_digest(label + digest))
        except OSError as error:
            log.warning("%r is read whole at each start: set XDG_CACHE_HOME (%s)", str(file), error)
        return digest


def _wait_for_lock(note: BinaryIO, seconds: float) -> None:
    """It gives up in time, since the holder may be frozen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)


def _digest(file: Path, sampled: bool) -> bytes:
    digest: Any = xxhash.xxh3_128()
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        if not sampled or size <= _SMALL_FILE_BYTES:
            return bytes(hashlib.file_digest(stream, lambda: digest).digest())
        for offset in sorted(_sample_offsets(stream, size, file.suffix == ".safetensors")):
            stream.seek(offset)
            digest.update(stream.read(_SAMPLE_BYTES))
    return bytes(digest.digest())


def _sample_offsets(stream: BinaryIO, size: int, safetensors: bool) -> Iterator[int]:
    """Even spacing, and the start and the middle of each tensor. Stored names depend on these."""
    yield from range(0, size, size // (64 if safetensors else 1024))
    if not safetensors:
        return
    (header_bytes,) = struct.unpack("<Q", stream.read(8))
    try:
        header = json.loads(stream.read(min(header_bytes, 100 << 20)))
    except ValueError:
        return
    for name, tensor in header.items():
        if name != "__metadata__":
            start, end = tensor["data_offsets"]
            yield 8 + header_bytes + start
            yield 8 + header_bytes + (start + end) // 2
