"""Writes the service's requests as a trace for `kvstore plan`. It holds no keys and no tokens."""

import hashlib
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvstore.core.advice import NEVER, Advice, Outlook
from kvstore.core.errors import ConfigError
from kvstore.core.namespace import Namespace
from kvstore.core.text import read_password

log = logging.getLogger(__name__)

# Behind a slow disk, requests past this many keys are left out.
_MAX_WAITING_KEYS = 1 << 19
# How long the first requests wait for the fleet's key.
_KEY_WAIT_SECONDS = 1.5
_KEY_BYTES = 16


class Recorder:
    """Appends to the file until it has `max_bytes`, and then stops."""

    def __init__(self, path: Path, max_bytes: int, key_file: Path | None = None) -> None:
        # Without it, nobody can test a guessed prompt against the ids.
        self.secret = _read_secret(key_file) if key_file else secrets.token_bytes(_KEY_BYTES)
        # Whoever may replace the secret clears this until it has tried.
        self.has_secret = threading.Event()
        self.has_secret.set()
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            raise ConfigError(f"trace_file: cannot write {path}: {error.strerror}") from None
        self._path, self._max_bytes = path, max_bytes
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._stopped = False
        # Each is changed by one thread only.
        self._keys_given = self._keys_done = 0

    def record(
        self, namespace: Namespace, keys: Sequence[bytes], advice: Advice | None = None
    ) -> None:
        if not self._stopped and self._keys_given - self._keys_done < _MAX_WAITING_KEYS:
            self._keys_given += len(keys)
            self._thread.submit(self._write, time.time(), namespace, keys, advice)

    def close(self, timeout: float) -> None:
        closing, self._stopped = self._thread.submit(os.close, self._file), True
        self._thread.shutdown(wait=False)
        try:
            closing.result(timeout)
        except OSError as error:
            log.warning("the trace in %s may lack its last requests: %r", self._path, error)

    def _write(
        self, now: float, namespace: Namespace, keys: Sequence[bytes], advice: Advice | None
    ) -> None:
        self.has_secret.wait(_KEY_WAIT_SECONDS)
        self.has_secret.set()
        shared, size = self.secret, namespace.recipe.block_size
        secret = shared + namespace.id.encode()
        # 52 bits, which every reader of JSON keeps exact.
        ids = [int(hashlib.blake2s(key, key=secret).hexdigest()[:13], 16) for key in keys]
        request = {
            "timestamp": int(now * 1000),
            "input_length": len(keys) * size,
            "output_length": 0,
            "block_size": size,
            "id_key": hashlib.blake2s(key=shared, digest_size=4).hexdigest(),
            "hash_ids": ids,
        }
        if advice:
            request["return_in"] = NEVER if advice.outlook is Outlook.OVER else advice.seconds
        line = json.dumps(request, separators=(",", ":")).encode() + b"\n"
        self._keys_done += len(keys)
        try:
            if (before := os.fstat(self._file).st_size) + len(line) > self._max_bytes:
                self._stop("it has reached max_trace_size")
            elif os.write(self._file, line) < len(line):
                os.ftruncate(self._file, before)
                self._stop("the disk is full")
        except OSError as error:
            self._stop(str(error.strerror))

    def _stop(self, cause: str) -> None:
        if self._max_bytes:
            log.warning("no more requests are recorded in %s: %s", self._path, cause)
        self._stopped, self._max_bytes = True, 0


def _read_secret(path: Path) -> bytes:
    try:
        text = read_password(path)
    except ValueError as error:
        raise ConfigError(f"trace_key_file: {error}") from None
    if len(text) < _KEY_BYTES:
        raise ConfigError(
            f"trace_key_file: {path} has under {_KEY_BYTES} characters, and could be guessed:"
            " fill it with `openssl rand -hex 16`"
        )
    return hashlib.blake2s(text.encode(), digest_size=_KEY_BYTES).digest()
