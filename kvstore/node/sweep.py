"""Frees cleared or erased blocks, a slice at a time. They are invisible from the start."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from itertools import chain

from kvstore.core.index import Block
from kvstore.node.holds import Holds
from kvstore.tiers.host.tier import HostTier

_SLICE_SECONDS = 0.001


async def sweep(host: HostTier, holds: Holds, concerns: Callable[[Block], bool]) -> Counter[bytes]:
    """Returns how many blocks of each tenant's it removed."""
    removed, due = Counter[bytes](), time.monotonic() + _SLICE_SECONDS
    for blocks in chain(holds.drop_cleared(), host.sweep(concerns)):
        removed.update([block.tenant for block in blocks or ()])
        if time.monotonic() > due:
            host.on_release()
            await asyncio.sleep(0)
            due = time.monotonic() + _SLICE_SECONDS
    host.on_release()
    return removed
