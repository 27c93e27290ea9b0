"""What the settings allow each drive."""

from kvstore.config import DEFAULT_HOST_MEMORY, CacheConfig
from kvstore.core.memory import SERVICE_OVERHEAD, memory_limit
from kvstore.tiers.disk.format import Layout

# What a block on disk takes of the service's memory, with a margin.
MEMORY_A_BLOCK = 150
_LEAST_BLOCKS = 1 << 16
# A block's place in the index must fit 31 bits.
_MOST_BLOCKS = 1 << 30
_DRIVE_WRITES_A_DAY, _LEAST_BUDGET = 3, 1 << 40


def most_blocks(config: CacheConfig) -> int:
    """A smaller cache is better than a service that is killed for its memory."""
    spare = memory_limit()[0] - (config.host_memory or DEFAULT_HOST_MEMORY) - SERVICE_OVERHEAD
    return min(max(spare // MEMORY_A_BLOCK, _LEAST_BLOCKS), _MOST_BLOCKS)


def layout_of(config: CacheConfig) -> Layout:
    drives = len(config.disk_path)
    return Layout.within((config.disk_size or 0) // drives, most_blocks(config) // drives)


def write_budget(config: CacheConfig) -> int:
    default = max(_DRIVE_WRITES_A_DAY * (config.disk_size or 0), _LEAST_BUDGET)
    return config.disk_write_budget or default
