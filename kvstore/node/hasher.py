"""Hashes callers' prompts on the event loop, a moment at a time.

A thread would gain nothing, since hashing holds the GIL.
"""

import asyncio
import math
import time

from kvstore.core.keys import Recipe
from kvstore.core.prompt import Prompt
from kvstore.core.prompt_keys import PromptKeys, RecentStretches

_SLICE_SECONDS = 0.0005
# A prompt with more new stretches than this waits its turn, so that a flood of long prompts
# takes one slice from each pass of the loop, and not one for each prompt.
FEW_STRETCHES = 4


class Hasher:
    def __init__(self, remembered_keys: int) -> None:
        self._recent = RecentStretches(remembered_keys)
        self._turn = asyncio.Lock()

    async def begin(self, recipe: Recipe, prompt: Prompt) -> PromptKeys:
        """With the keys that are remembered, and one stretch more."""
        keys = PromptKeys(recipe, prompt, self._recent)
        await _add_stretches(keys, keys.total, most_hashed=1)
        return keys

    async def extend(self, keys: PromptKeys, stop: int) -> None:
        """To at least so many keys, or all that there are."""
        stop = min(stop, keys.total)
        await _add_stretches(keys, stop, FEW_STRETCHES)
        if len(keys.own) < stop:
            async with self._turn:
                await _add_stretches(keys, stop, math.inf)


async def _add_stretches(keys: PromptKeys, stop: int, most_hashed: float) -> None:
    pause_at = time.monotonic() + _SLICE_SECONDS
    while len(keys.own) < stop and most_hashed:
        if time.monotonic() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.monotonic() + _SLICE_SECONDS
        most_hashed -= keys.add_stretch()
