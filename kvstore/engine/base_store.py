"""What Store and TensorStore have in common."""

import atexit
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, Self

from kvstore.client.link import Link
from kvstore.config import CacheConfig
from kvstore.core.advice import read_advice
from kvstore.core.errors import KVStoreError
from kvstore.core.keys import BlockKeys, Lora, Media, RequestKeys, Span
from kvstore.core.mode import Mode
from kvstore.core.results import FlushResult, LookupResult
from kvstore.core.spec import KVSpec
from kvstore.core.text import check_timeout
from kvstore.engine.core import Core
from kvstore_workers.interrupts import uninterrupted

# Half a message would garble the session. The wait for the answer can be interrupted.
_start_find = uninterrupted(Link.start_find)
_advise = uninterrupted(Link.advise)


class BaseStore:
    """Thread-safe. A slow or dead service or Redis means a shorter hit, and never an error."""

    def __init__(self, spec: KVSpec, core: Core) -> None:
        self.spec = spec
        self.config: CacheConfig = core.config
        self.name = core.identity.engine
        self.address = str(core.attachment.address)
        self._core = core
        self._process = os.getpid()
        core.attachment.gauges = self._gauges
        try:
            core.attachment.start()
        except BaseException:
            core.close()
            raise
        atexit.register(self.close)

    @property
    def namespace(self) -> str:
        """The id of the namespace that this rank's blocks, or its first group's, are in."""
        return self._core.namespace.id

    @property
    def attached(self) -> bool:
        """False while the service is gone or frozen. The store attaches again by itself."""
        return self._core.attachment.link is not None

    def request_keys(
        self,
        token_ids: Iterable[int] = (),
        salt: str | None = None,
        lora: Lora | None = None,
        media: Iterable[Media] = (),
        prompt_embeds: Any = None,
    ) -> RequestKeys:
        """Keys for this store that grow as tokens are appended."""
        recipe = self._core.namespace.recipe
        return RequestKeys(
            token_ids, recipe.block_size, recipe.algo, recipe.seed, salt, lora, media, prompt_embeds
        )

    def keys(
        self,
        token_ids: Iterable[int],
        salt: str | None = None,
        lora: Lora | None = None,
        media: Iterable[Media] = (),
        prompt_embeds: Any = None,
    ) -> BlockKeys:
        """One key for each full block."""
        return self.request_keys(token_ids, salt, lora, media, prompt_embeds).keys

    def lookup(self, keys: Sequence[bytes], timeout: float | None = None) -> LookupResult:
        """The leading blocks of every rank. `num_blocks` is what a prefetch would get."""
        timeout = check_timeout(timeout, self.config.service_timeout)
        span, attachment = self._core.span(keys), self._core.attachment
        on_device = in_host = on_disk = below = 0
        if attachment.mode is not Mode.OFF:
            on_device = self._held_on_device(span)
            if span.keys and (link := attachment.link):
                with suppress(KVStoreError):
                    deadline = time.monotonic() + timeout
                    found = _start_find(link, span, 0.8 * timeout)(timeout)
                    in_host, on_disk = found.host_blocks, found.disk_blocks
                    below = max(found.num_blocks - on_device, 0)
                    if found.num_blocks < on_device < len(span):  # The pool may bridge a gap.
                        left = max(deadline - time.monotonic(), 0)
                        below = _start_find(link, span.cut(on_device), 0.8 * left)(left).num_blocks
        return LookupResult(
            device_blocks=on_device,
            host_blocks=in_host,
            disk_blocks=on_disk,
            num_blocks=on_device + below,
            total_blocks=len(span),
            block_size=self.config.block_size,
        )

    def advise(
        self,
        keys: Sequence[bytes],
        *,
        return_in: float | str | None = None,
        retain: float | None = None,
    ) -> None:
        """Say that the chain returns in so many seconds or "never", or within `retain`."""
        advice, span = read_advice(return_in, retain), self._core.span(keys)
        if span.parent:
            raise ValueError("advice needs a chain's keys from its first on, and not a later slice")
        if link := self._core.attachment.link:
            _advise(link, span, advice)

    def flush(self, timeout: float | None = None) -> FlushResult:
        """Wait until every save has reached the lowest tier, or the service looks frozen."""
        return self._core.flush(check_timeout(timeout, self.config.drain_timeout))

    def close(self) -> None:
        """Flush for up to `drain_timeout`, then detach. Safe to repeat."""
        if self._core.closed or os.getpid() != self._process:
            return
        atexit.unregister(self.close)
        try:
            self.flush()
        finally:
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_prefetch(self, timeout: float | None, priority: int) -> float:
        if not isinstance(priority, Integral) or not -(1 << 31) <= int(priority) < 1 << 31:
            raise ValueError(f"a priority is a 32-bit integer, not {priority!r}")
        self._core.collect_abandoned()
        return check_timeout(timeout, self.config.prefetch_timeout)

    def _held_on_device(self, span: Span) -> int:
        return 0

    def _gauges(self) -> dict[str, int]:
        self._core.collect_abandoned()
        return {}
