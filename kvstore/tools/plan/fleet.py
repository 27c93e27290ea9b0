"""The machines that a plan is for."""

from dataclasses import dataclass, replace
from typing import Self

from kvstore.config.tiers import default_write_budget
from kvstore.core.text import format_size
from kvstore.tiers.disk.format import bytes_on_disk
from kvstore.tiers.redis.value import bytes_in_redis

# Redis evicts by sampling, and so breaks some chains. docs/redis.md has the measurement.
_REACHABLE_IN_REDIS = 0.97


@dataclass(frozen=True)
class Fleet:
    """Requests go to the nodes in turn. Links are in bytes a second, and each node has the disk."""

    block_size: int
    token_bytes: int | None = None
    nodes: int = 1
    node_link: float | None = None
    redis_link: float | None = None
    redis_bytes: int = 0
    disk_bytes: int = 0
    disk_write_budget: int = 0

    @property
    def block_bytes(self) -> int:
        return self.block_size * (self.token_bytes or 0)

    @property
    def block_bytes_on_disk(self) -> int:
        return bytes_on_disk(self.block_bytes)

    @property
    def disk_blocks(self) -> int:
        return self.disk_bytes // self.block_bytes_on_disk

    @property
    def redis_blocks(self) -> int:
        """Those that can hit when it is full."""
        if not self.redis_bytes:
            return 0
        return round(self.redis_bytes // bytes_in_redis(self.block_bytes) * _REACHABLE_IN_REDIS)

    def with_redis(self, size: int) -> Self:
        if size < (block_bytes := bytes_in_redis(self.block_bytes)):
            raise ValueError(
                f"{format_size(size)} of Redis is less than a block,"
                f" which takes {block_bytes:,} bytes there"
            )
        return replace(self, redis_bytes=size)

    def with_disk(self, size: int, write_budget: int | None) -> Self:
        if size < self.block_bytes_on_disk:
            raise ValueError(
                f"{format_size(size)} of disk is less than a block,"
                f" which takes {self.block_bytes_on_disk:,} bytes there"
            )
        budget = write_budget or default_write_budget(size)
        return replace(self, disk_bytes=size, disk_write_budget=budget)
