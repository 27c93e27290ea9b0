"""Where an engine's prompt tokens came from, on its way to the service with the next heartbeat."""

from collections import Counter, defaultdict
from typing import Any

from kvstore.core.results import PrefetchResult
from kvstore.core.stats import CACHE_SOURCES
from kvstore.core.tenants import UNKNOWN_TENANT
from kvstore_workers.interrupts import SafeCondition

# The service may be away for long.
_MOST_TENANTS = 4096


class Usage:
    """Thread-safe. Only one of an engine's ranks reports a request."""

    def __init__(self) -> None:
        self._lock = SafeCondition()
        self._tokens: defaultdict[bytes, Counter[str]] = defaultdict(Counter)
        self._saved: defaultdict[str, float] = defaultdict(float)

    def note_request(
        self, tenant: bytes, tokens: dict[str, int], seconds_a_token: float, waited: float = 0.0
    ) -> None:
        """`tokens` is by the names in SOURCES, and `seconds_a_token` the measured prefill rate.

        `waited` is the time that the request spent on what came from below the device.
        """
        loaded = sum(tokens.get(source, 0) for source in CACHE_SOURCES[1:])
        with self._lock:
            is_known = tenant in self._tokens or len(self._tokens) < _MOST_TENANTS
            self._tokens[tenant if is_known else UNKNOWN_TENANT].update(tokens)
            for source in CACHE_SOURCES:
                count = tokens.get(source, 0)
                cost = waited * count / loaded if loaded and source != "device" else 0
                self._saved[source] += max(count * seconds_a_token - cost, 0)

    def note_hit(self, tenant: bytes, hit: PrefetchResult, prompt_tokens: int) -> None:
        """A store's request. A store never sees a prefill, so it has no rate."""
        blocks = hit.from_device, hit.from_host, hit.from_disk, hit.from_redis
        tokens = {name: n * hit.block_size for name, n in zip(CACHE_SOURCES, blocks, strict=True)}
        self.note_request(tenant, tokens | {"computed": prompt_tokens - hit.num_tokens}, 0)

    def take(self) -> dict[str, Any]:
        """As a Heartbeat's fields."""
        with self._lock:
            tokens, self._tokens = self._tokens, defaultdict(Counter)
            saved, self._saved = self._saved, defaultdict(float)
        by_tenant = [{"tenant": tenant, "by_source": +each} for tenant, each in tokens.items()]
        return {"prompt_tokens": by_tenant, "saved_seconds": saved}
