"""Carries what the eviction policy has learned over a restart, on the disk tier."""

import asyncio
import logging
from typing import Any

from kvstore.core.policy.base import Policy
from kvstore.core.policy.lessons import Lessons
from kvstore.core.tiers import LocalTier

log = logging.getLogger(__name__)

SAVE_SECONDS = 60.0


class LessonKeeper:
    def __init__(self, policy: Policy[Any], disk: LocalTier) -> None:
        self._policy, self._disk = policy, disk
        self._is_recalled = False
        self._saved = b""

    async def run(self) -> None:
        copies = await self._disk.stored_lessons()
        lessons = await asyncio.to_thread(next, filter(None, map(Lessons.unpack, copies)), None)
        if lessons:
            self._policy.recall(lessons)
            log.info("the eviction policy goes on from what it had learned before the restart")
        elif copies:
            log.warning("the eviction policy starts anew: its file on the disk cannot be read")
        self._is_recalled = True
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            await self.save()

    async def save(self) -> None:
        """Not before the old ones are in, or a short run would wipe them out."""
        if self._is_recalled and (lessons := self._policy.lessons()) and lessons.kinds:
            packed = await asyncio.to_thread(lessons.pack)
            if packed != self._saved:
                self._saved = packed
                self._disk.store_lessons(packed)
