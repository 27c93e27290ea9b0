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
    host_memory: Size | None = for_service(
        None, "How much host memory to use for blocks. `kvstore serve` defaults to 1 GiB."
    )
    host_memory_ratio: Annotated[float, Field(gt=0)] | None = for_engine(
        None, "A private service's host memory, as a multiple of the device pool. Defaults to 2."
    )
    host_numa_nodes: Annotated[str, BeforeValidator(numa_nodes)] = for_service(
        "auto",
        "The NUMA nodes for host memory: `auto` (those of the GPUs), `all`, `inherit`, or a list"
        " such as `0,2-3`.",
    )
    eviction_policy: Annotated[str, one_of(POLICIES)] = for_service(
        "default",
        "How host memory picks blocks to evict: `lru`, or `default`, which learns which prefixes"
        " are reused.",
    )
    hint_ttl: Seconds = for_service(
        30.0, "How long prefetched blocks stay pinned while they wait for their request."
    )
    tenant_share: Fraction | None = for_service(
        None, "Each tenant's quota, as a fraction of host memory and of the disk, such as 0.1."
    )
    tenant_shares: Annotated[
        dict[str, float], BeforeValidator(read_shares), AfterValidator(Shares)
    ] = for_service(
        Shares(), "Quotas for particular tenants, each as `ID=0.3`. They override `tenant_share`."
    )


def quotas_of(config: HostSettings) -> Quotas | None:
    if config.tenant_share is None and not config.tenant_shares:
        return None
    overrides = {parse_tenant(name): share for name, share in config.tenant_shares.items()}
    return Quotas(config.tenant_share or 1.0, overrides)


class DiskSettings(BaseModel):
    disk_path: Annotated[tuple[Path, ...], BeforeValidator(folders)] = for_service(
        (),
        "A folder for the disk tier, which also needs `disk_size`. Give one on each drive to"
        " spread the load.",
    )
    disk_size: Annotated[Size, Field(le=1 << 50)] | None = for_service(
        None, "The total size of the disk tier, split equally among its folders."
    )
    disk_write_budget: Size | None = for_service(
        None,
        "The most data to write to disk in 24 hours. Defaults to 3 x `disk_size` or 1 TiB,"
        " whichever is larger.",
    )
    disk_timeout: Seconds = for_service(
        2.0,
        "The service stops using a drive while a read or write on it is taking longer than this.",
    )
    disk_threads: Annotated[Count, Field(le=64)] = for_service(
        8,
        "The number of read threads for each drive. Each drive gets the same number of write"
        " threads.",
    )

    @model_validator(mode="after")
    def _check_disk(self) -> Self:
        paths = self.disk_path
        if bool(paths) != bool(self.disk_size):
            raise ValueError("disk_path and disk_size are needed together: set both")
        if len(paths) > _MOST_DISK_PATHS:
            raise ValueError(f"disk_path has {len(paths)} folders: give {_MOST_DISK_PATHS} at most")
        for name in ("disk_size", "disk_write_budget"):
            if 0 < (size := getattr(self, name) or 0) < (least := _LEAST_DISK_SHARE * len(paths)):
                raise ValueError(
                    f"{name} is {format_size(size)}, but the minimum is {format_size(least)}:"
                    ' give it a unit, as in "500GiB"'
                )
        for one, other in permutations((Path(os.path.realpath(each)) for each in paths), 2):
            if one.is_relative_to(other):
                relation = "twice" if one == other else f"and {str(other)!r}, which holds it"
                raise ValueError(f"disk_path names {str(one)!r} {relation}")
        return self


class RedisSettings(BaseModel):
    redis_url: Annotated[str, AfterValidator(_redis_url)] | None = setting(
        None,
        "The Redis through which machines share blocks, such as `redis://cache:6379`.",
        "service",
        secret=True,
    )
    redis_password_file: Path | None = for_service(None, "A file that holds the Redis password.")
    redis_sentinel_password_file: Path | None = for_service(
        None, "A file that holds the Redis Sentinel password."
    )
    redis_key_prefix: Annotated[
        str, matching(r"[^{}\x00-\x20]{1,128}", "1 to 128 characters without spaces or braces")
    ] = for_service("kvstore", "The prefix of every key that kvstore writes to Redis.")
    redis_ttl: Annotated[float, BeforeValidator(parse_duration), Field(le=10**9)] = for_service(
        86400.0, "How long Redis keeps a block after its last use. 0 means forever."
    )
    redis_timeout: Seconds = for_service(
        2.0, "How long to wait for a connection to Redis, or for one value."
    )
    redis_connections: Annotated[Count, Field(le=64)] = for_service(
        2,
        "The number of read connections to each Redis server. Each server gets the same number of"
        " write connections.",
    )
    max_write_queue: Size | None = for_service(
        None,
        "The most data that may be queued for writing, for the disk and for Redis each. Defaults"
        " to a quarter of host memory.",
    )
    drain_timeout: Seconds = setting(10.0, "How long a shutdown waits for pending writes.", "both")
