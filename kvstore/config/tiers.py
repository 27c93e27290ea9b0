"""The service's tiers. A new tier adds a class here, and a base to CacheConfig."""

import os
from itertools import permutations
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from kvstore.config.fields import (
    Count,
    Fraction,
    Seconds,
    Size,
    folders,
    for_engine,
    for_service,
    matching,
    numa_nodes,
    one_of,
    setting,
)
from kvstore.config.shares import Shares, read_shares
from kvstore.core.policy.choice import POLICIES
from kvstore.core.quotas import Quotas
from kvstore.core.tenants import parse_tenant
from kvstore.core.text import format_size, parse_duration, redact_url

_REDIS_SCHEMES = ("redis://", "rediss://", "redis+sentinel://", "rediss+sentinel://", "unix://")
_LEAST_DISK_SHARE = 64 << 10
_MOST_DISK_PATHS = 32


def _redis_url(url: str) -> str:
    if not url.startswith(_REDIS_SCHEMES):
        raise ValueError(f"{redact_url(url)!r} must start with one of {', '.join(_REDIS_SCHEMES)}")
    return url


_DRIVE_WRITES_A_DAY, _LEAST_WRITE_BUDGET = 3, 1 << 40


def default_write_budget(disk_size: int) -> int:
    return max(_DRIVE_WRITES_A_DAY * disk_size, _LEAST_WRITE_BUDGET)


class HostSettings(BaseModel):
    host_memory: Size | None = for_service(None, "The arena's size. `serve` defaults to 1 GiB.")
    host_memory_ratio: Annotated[float, Field(gt=0)] | None = for_engine(
        None, "A private service's arena, as a multiple of the device pool. Defaults to 2."
    )
    host_numa_nodes: Annotated[str, BeforeValidator(numa_nodes)] = for_service(
        "auto", "The arena's NUMA nodes: `auto` for the GPUs', `all`, `inherit`, or a list."
    )
    eviction_policy: Annotated[str, one_of(POLICIES)] = for_service(
        "default", "`default` learns which chains come back. `lru` is the other."
    )
    hint_ttl: Seconds = for_service(30.0, "How long blocks fetched on a hint stay pinned.")
    tenant_share: Fraction | None = for_service(
        None, "Each tenant's quota, as a share of host memory and of the disk."
    )
    tenant_shares: Annotated[
        dict[str, float], BeforeValidator(read_shares), AfterValidator(Shares)
    ] = for_service(Shares(), "Other shares for some tenants, each as `ID=0.3`.")


def quotas_of(config: HostSettings) -> Quotas | None:
    if config.tenant_share is None and not config.tenant_shares:
        return None
    overrides = {parse_tenant(name): share for name, share in config.tenant_shares.items()}
    return Quotas(config.tenant_share or 1.0, overrides)


class DiskSettings(BaseModel):
    disk_path: Annotated[tuple[Path, ...], BeforeValidator(folders)] = for_service(
        (), "A folder for the disk tier. Give one on each drive to spread the load."
    )
    disk_size: Annotated[Size, Field(le=1 << 50)] | None = for_service(
        None, "The most that the disk tier takes, shared equally among its folders."
    )
    disk_write_budget: Size | None = for_service(
        None, "The most written to disk in 24 hours. Defaults to 3 x `disk_size`, or 1 TiB if more."
    )
    disk_timeout: Seconds = for_service(
        2.0, "A drive is not used while one read or write of it has taken longer than this."
    )
    disk_threads: Annotated[Count, Field(le=64)] = for_service(
        8, "Threads that read from each drive at once. As many again write."
    )

    @model_validator(mode="after")
    def _check_disk(self) -> Self:
        paths = self.disk_path
        if bool(paths) != bool(self.disk_size):
            raise ValueError("disk_path and disk_size are needed together")
        if len(paths) > _MOST_DISK_PATHS:
            raise ValueError(f"disk_path has {len(paths)} folders: give {_MOST_DISK_PATHS} at most")
        for name in ("disk_size", "disk_write_budget"):
            if 0 < (size := getattr(self, name) or 0) < (least := _LEAST_DISK_SHARE * len(paths)):
                raise ValueError(
                    f"{name} is {format_size(size)}, and the least is {format_size(least)}:"
                    ' give it a unit, as in "500GiB"'
                )
        for one, other in permutations((Path(os.path.realpath(each)) for each in paths), 2):
            if one.is_relative_to(other):
                relation = "twice" if one == other else f"and {str(other)!r}, which holds it"
                raise ValueError(f"disk_path names {str(one)!r} {relation}")
        return self


class RedisSettings(BaseModel):
    redis_url: Annotated[str, AfterValidator(_redis_url)] | None = setting(
        None, "The remote tier, which machines share.", "service", secret=True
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
        None, "Bytes that may wait for the disk, or for Redis. Defaults to a quarter of the arena."
    )
    drain_timeout: Seconds = setting(10.0, "How long pending writes get at shutdown.", "both")
