"""What the settings allow each drive."""

from kvstore.config import DEFAULT_HOST_MEMORY, CacheConfig
from kvstore.core.memory import SERVICE_OVERHEAD, memory_limit
from kvstore.tiers.disk.format import Layout

# What a block on disk takes of the service's memory, with a margin.
MEMORY_A_BLOCK = 150
# The arena's own index and page tables take about one part in so many.
_ARENA_OVERHEAD = 64
_LEAST_BLOCKS = 1 << 16
# A block's place in the index must fit 31 bits.
_MOST_BLOCKS = 1 << 30


def most_blocks(config: CacheConfig) -> int:
    """A smaller cache is better than a service that is killed for its memory."""
    arena = config.host_memory or DEFAULT_HOST_MEMORY
    spare = memory_limit()[0] - arena - arena // _ARENA_OVERHEAD - SERVICE_OVERHEAD
    return min(max(spare // MEMORY_A_BLOCK, _LEAST_BLOCKS), _MOST_BLOCKS)


def layout_of(config: CacheConfig) -> Layout:
    drives = len(config.disk_path)
    return Layout.within((config.disk_size or 0) // drives, most_blocks(config) // drives)
