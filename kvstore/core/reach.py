"""Which of a layer group's blocks a hit needs, and so how long a hit can be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvstore.core.keys import Span


@dataclass(frozen=True)
class Reach:
    """A block spans `stride` keys, and is stored under the last of them.

    A hit needs the last `window` blocks before its end, or all of them if that is 0.
    """

    stride: int = 1
    window: int = 0

    def needed(self, hit: int) -> range:
        """The positions of the blocks that a hit of so many keys needs."""
        stop = hit // self.stride
        return range(max(stop - self.window, 0) if self.window else 0, stop)

    def chain(self, span: Span) -> Span:
        """The keys of the whole blocks in a span that starts where a block does."""
        if self.stride == 1:
            return span
        return Span(span.keys[self.stride - 1 :: self.stride], span.parent, span.tenant)


EVERY_BLOCK = Reach()


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def longest_hit(reaches: Sequence[Reach], held: Sequence[bytes | bytearray], limit: int) -> int:
    """The most keys, up to `limit`, that every group can serve.

    `held` has a byte for each block of each group: 1 if it is there. Blocks past its end are not.
    """
    unit = math.lcm(*(reach.stride for reach in reaches))
    hit, longer = limit // unit * unit, None
    while hit != longer:
        longer = hit
        for reach, flags in zip(reaches, held, strict=True):
            needed = reach.needed(hit)
            gap = flags.find(0, needed.start, needed.stop)
            # Every hit that ends between a gap and here needs the gap too.
            end = min(needed.stop, len(flags)) if gap < 0 else gap
            hit = end * reach.stride // unit * unit
    return hit
