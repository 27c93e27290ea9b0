"""What calls return."""

from dataclasses import dataclass, field
from enum import StrEnum


class Reason(StrEnum):
    """Why a prefetch ended. Whatever the reason, its ready prefix is good to use."""

    COMPLETE = "complete"
    MISS = "miss"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    CAPACITY = "capacity"


@dataclass(frozen=True, kw_only=True)
class LookupResult:
    """How many leading blocks are held, and where. Nothing is pinned, so it may change."""

    num_blocks: int
    total_blocks: int
    block_size: int
    device_blocks: int = 0
    host_blocks: int = 0
    disk_blocks: int = 0

    @property
    def num_tokens(self) -> int:
        return self.num_blocks * self.block_size


@dataclass(frozen=True, kw_only=True)
class PrefetchResult:
    """`num_blocks` leading blocks are ready in `tier`. `reason` is None until the end.

    They came `from_device`, `from_host` or `from_remote`, which is all below host memory.
    `from_disk` and `from_redis` are that last count's two parts.

    If a router's prefetch to the device ended in the host tier, `detail` says why.
    """

    num_blocks: int = 0
    total_blocks: int
    block_size: int
    tier: str = "host"
    reason: Reason | None = None
    from_device: int = 0
    from_host: int = 0
    from_remote: int = 0
    from_disk: int = 0
    detail: str = ""

    @property
    def from_redis(self) -> int:
        return self.from_remote - self.from_disk

    @property
    def num_tokens(self) -> int:
        return self.num_blocks * self.block_size


@dataclass(frozen=True, kw_only=True)
class FlushResult:
    """In blocks: those `dropped` since the last flush, and those still `pending`."""

    dropped: int
    pending: int


@dataclass(frozen=True, kw_only=True)
class PutResult:
    """Blocks received, and those of them that did not reach the lowest tier."""

    num_blocks: int
    dropped: int


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    name: str
    model: str
    num_ranks: int
    attached_ranks: int
    has_device_pool: bool
    block_size: int
    hash_algo: str
    hash_seed: str
    namespace_ids: list[str]
    model_names: list[str] = field(default_factory=list)
    tokenizer: str = ""
    ranks_elsewhere: int = 0
