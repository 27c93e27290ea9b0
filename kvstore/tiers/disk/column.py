"""A number for each block, with no object for any."""

import mmap
from typing import Literal


def column(most: int, kind: Literal["i", "Q"] = "Q") -> memoryview:
    """Zeros that take no memory until they are written.

    Arrays that grow side by side leave holes in the heap, which cost half as much again.
    """
    size = max(most, 1) * (8 if kind == "Q" else 4)
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)).cast(kind)
