"""The revisions of LoRA adapters, read off their files away from the scheduler's thread."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from kvstore.core.fingerprint import weights_revision

log = logging.getLogger(__name__)

_MAX_ADAPTERS = 1 << 16


class Adapters:
    """`announce` is given the name, path and revision of each adapter that can be cached."""

    def __init__(self, announce: Callable[[tuple[str, str, str]], None], sampled: bool) -> None:
        self._announce, self._sampled = announce, sampled
        self._thread = ThreadPoolExecutor(1, "kvstore-adapters")
        self._first_seen: dict[tuple[int, str, str], str | None] = {}
        # vLLM's latest request to load each name and path.
        self._loaded: dict[tuple[str, str], Any] = {}
        # For each name and path, the revision of each id whose blocks vLLM's cache may hold.
        self._cached: dict[tuple[str, str], dict[int, Future[str | None]]] = {}

    def revision(self, lora: Any) -> Future[str | None]:
        """None if we cannot tell which weights vLLM has loaded, so that nothing is cached."""
        return self._thread.submit(self._read, lora.lora_int_id, lora.lora_name, lora.lora_path)

    def note(self, lora: Any) -> Future[str | None]:
        """vLLM has loaded this adapter, or has a request for it. Returns its `revision`."""
        if len(self._loaded) < _MAX_ADAPTERS:
            self._loaded[lora.lora_name, lora.lora_path] = lora
        return self.revision(lora)

    def loaded(self, name: str, path: str) -> Any:
        return self._loaded.get((name, path))

    def mark_cached(self, lora: Any, revision: Future[str | None]) -> None:
        """Blocks of this adapter are about to enter vLLM's prefix cache."""
        self._cached.setdefault((lora.lora_name, lora.lora_path), {})[lora.lora_int_id] = revision

    def is_mixed(self, lora: Any) -> bool:
        """Whether a hit in vLLM's own cache, which knows only names and paths, may be stale."""
        revisions = self._cached.get((lora.lora_name, lora.lora_path), {}).values()
        if len(revisions) < 2:
            return False
        known = {each.result() if each.done() else None for each in revisions}
        return None in known or len(known) > 1

    def forget_cached(self) -> None:
        self._cached.clear()

    def announce_again(self) -> None:
        for (name, path), lora in list(self._loaded.items()):
            if revision := self._first_seen.get((lora.lora_int_id, name, path)):
                self._announce((name, path, revision))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, number: int, name: str, path: str) -> str | None:
        revision, adapter = None, (number, name, path)
        with suppress(ValueError):
            revision = weights_revision(path, sampled=self._sampled)
        if adapter not in self._first_seen:
            if len(self._first_seen) >= _MAX_ADAPTERS:
                return None
            self._first_seen[adapter] = revision
            if revision is None:
                log.warning(
                    "adapter %r is not cached: its weights were not found at %r", name, path
                )
        elif self._first_seen[adapter] not in (None, revision):
            # vLLM may hold the old weights or the new, until it is loaded under another id.
            self._first_seen[adapter] = None
            log.warning("adapter %r changed on disk, and is not cached until it is reloaded", name)
        if vouched := self._first_seen[adapter]:
            self._announce((name, path, vouched))
        return vouched
