"""From SGLang's hashes of a request's pages to the keys that they are stored under."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_hash_str, get_storage_hash_str, storage_namespace_seed

from kvstore.core.fingerprint import weights_revision
from kvstore.core.keys import Span
from kvstore.core.sglang_keys import adapter_id
from kvstore.core.tenants import tenant_of

log = logging.getLogger(__name__)


@dataclass
class Adapter:
    name: str
    path: str
    # None if we cannot tell which weights SGLang has loaded, so that nothing is cached.
    revision: str | None
    # SGLang's own cache may hold other KV under its id, until the next flush.
    is_mixed: bool = False


class Adapters:
    """The LoRA adapters that SGLang has loaded, by its ids."""

    def __init__(self, runner: Any) -> None:
        manager = getattr(runner, "lora_manager", None)
        self._loaded: Callable[[], dict[str, Any]] = lambda: manager.lora_refs if manager else {}
        self._by_id: dict[str, Adapter] = {}
        for lora_id in self._loaded():
            self.note_load(lora_id, from_files=True)

    def get(self, lora_id: str) -> Adapter | None:
        return self._by_id.get(lora_id)

    def note_load(self, lora_id: str, from_files: bool) -> None:
        """Right after the load, since its files may change later."""
        if not (ref := self._loaded().get(lora_id)):
            return
        try:
            revision = weights_revision(ref.lora_path) if from_files else None
        except ValueError:
            revision = None
        if revision is None:
            log.warning("adapter %r is not cached, since we have no files of it", ref.lora_name)
        before = self._by_id.get(lora_id)
        is_mixed = bool(before and (before.is_mixed or before.revision != revision))
        self._by_id[lora_id] = Adapter(ref.lora_name, ref.lora_path, revision, is_mixed)

    def note_request(self, request: Any) -> None:
        """SGLang just appends an adapter's id to `extra_key`, so a caller's can pass for one."""
        if request.extra_key and not request.lora_id:
            for lora_id, adapter in self._by_id.items():
                adapter.is_mixed |= lora_id in request.extra_key

    def note_flush(self) -> None:
        loaded = self._loaded()
        self._by_id = {lora_id: x for lora_id, x in self._by_id.items() if lora_id in loaded}
        for adapter in self._by_id.values():
            adapter.is_mixed = False

    def announce(self, tell: Callable[[tuple[str, str, str]], None]) -> None:
        """Thread-safe."""
        for adapter in list(self._by_id.values()):
            if adapter.revision:
                tell((adapter.name, adapter.path, adapter.revision))


class Chain:
    """The whole pages of a request's first `limit` tokens. They are hashed when first needed."""

    def __init__(
        self,
        request: Any,
        token_ids: Sequence[int],
        limit: int | None,
        page: int,
        adapters: Adapters,
        mark: str,
    ) -> None:
        """`mark` is what we have added to the `extra_key` of requests that may be cached."""
        self.key = RadixKey.from_req(request, token_ids, limit=limit).page_aligned(page)
        self._page, self._lora_id, self._mark = page, request.lora_id, mark
        self.adapter = adapters.get(request.lora_id)
        self.tenant = tenant_of(self.key.request_cache_salt)
        is_known = not request.lora_id or bool(self.adapter and self.adapter.revision)
        self.is_cacheable = is_known and mark in (request.extra_key or "")

    def __len__(self) -> int:
        return len(self.key) // self._page

    def position(self, hashes: Sequence[str]) -> int | None:
        """Where a transfer's pages start, if they are this chain's."""
        try:
            start = self._hashes.index(hashes[0])
        except ValueError:
            return None
        return start if self._hashes[start : start + len(hashes)] == list(hashes) else None

    def span(self, start: int, stop: int) -> Span:
        hashes = self._stored_hashes
        parent = bytes.fromhex(hashes[start - 1]) if start else None
        span = Span(list(map(bytes.fromhex, hashes[start:stop])), parent, self.tenant)
        revision = self.adapter and self.adapter.revision
        return span.for_adapter(revision) if revision else span

    @cached_property
    def _hashes(self) -> list[str]:
        return list(get_storage_hash_str(self.key, None, self._page)) if len(self) else []

    @cached_property
    def _stored_hashes(self) -> list[str]:
        """Without what no other engine knows: our mark, and a late adapter's random id."""
        extra_key = self.key.extra_key
        if self._mark:
            extra_key = extra_key.replace(self._mark, "") or None
        if self.adapter:
            before, _, after = extra_key.rpartition(self._lora_id)
            extra_key = before + adapter_id(self.adapter.name, self.adapter.path) + after
        if extra_key == self.key.extra_key or not len(self):
            return self._hashes
        seed = storage_namespace_seed(extra_key, self.key.cache_salt)
        return list(get_hash_str(self.key, seed, self._page))
