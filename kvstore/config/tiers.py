"""The service's tiers. A new tier adds a class here, and a base to CacheConfig."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from kvstore.config.fields import (
    Count,
    Seconds,
    Size,
    for_engine,
    for_service,
    matching,
    one_of,
    setting,
)
from kvstore.core.policy.choice import POLICIES
from kvstore.core.text import parse_duration, redact_url

_REDIS_SCHEMES = ("redis://", "rediss://", "redis+sentinel://", "rediss+sentinel://", "unix://")


def _redis_url(url: str) -> str:
    if not url.startswith(_REDIS_SCHEMES):
        raise ValueError(f"{redact_url(url)!r} must start with one of {', '.join(_REDIS_SCHEMES)}")
    return url


class HostSettings(BaseModel):
    host_memory: Size | None = for_service(None, "The arena's size. `serve` defaults to 1 GiB.")
    host_memory_ratio: Annotated[float, Field(gt=0)] | None = for_engine(
        None, "A private service's arena, as a multiple of the device pool. Defaults to 2."
    )
    eviction_policy: Annotated[str, one_of(POLICIES)] = for_service(
        "default", "`default` learns which chains come back. `lru` is the other."
    )
    hint_ttl: Seconds = for_service(30.0, "How long blocks fetched on a hint stay pinned.")


class RedisSettings(BaseModel):
    redis_url: Annotated[str, AfterValidator(_redis_url)] | None = setting(
        None, "The remote tier. If unset, there are two tiers.", "service", secret=True
    )
    redis_password_file: Path | None = for_service(None, "A file that holds Redis's password.")
    redis_sentinel_password_file: Path | None = for_service(None, "The same for the Sentinels.")
    redis_key_prefix: Annotated[
        str, matching(r"[^{}\x00-\x20]{1,128}", "1 to 128 characters without spaces or braces")
    ] = for_service("kvstore", "What our Redis keys start with.")
    redis_ttl: Annotated[float, BeforeValidator(parse_duration), Field(le=10**9)] = for_service(
        86400.0, "How long Redis keeps a block after its last use. 0 is forever."
    )
    redis_timeout: Seconds = for_service(2.0, "The longest wait for a connection or for one value.")
    redis_connections: Annotated[Count, Field(le=64)] = for_service(
        2, "Connections that read from each server at once. As many again write."
    )
    max_write_queue: Size | None = for_service(
        None, "Bytes that may wait to be written to Redis. Defaults to a quarter of the arena."
    )
    drain_timeout: Seconds = setting(10.0, "How long pending writes get at shutdown.", "both")
