"""Asks engines how much of a prompt their own caches hold."""

import asyncio
from collections.abc import Sequence

from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.node.engines import DEVICE_PATIENCE, Target
from kvstore.node.node import Node


class DeviceCount:
    """Making it sends the questions, so that the engines answer while Redis is being asked."""

    def __init__(self, node: Node, target: Target, own_keys: Sequence[bytes], span: Span) -> None:
        engines = target.engines if span.keys and node.mode is not Mode.OFF else []
        self._answers = [
            [
                owner.count_device(span.keys if engine.has_device_pool else own_keys)
                for owner in node.engines.device_owners(engine)
            ]
            for engine in engines
        ]

    async def result(self, timeout: float) -> int:
        """The most that any one engine has on all its ranks. One that is silent counts as 0."""
        if waiting := [each for engine in self._answers for each in engine if not each.done()]:
            await asyncio.wait(waiting, timeout=min(timeout, DEVICE_PATIENCE))
        counts = (
            min((each.result() if each.done() else 0 for each in engine), default=0)
            for engine in self._answers
        )
        return max(counts, default=0)
