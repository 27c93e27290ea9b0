"""An engine's ranks on other machines. Only its scheduler reaches their services."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from kvstore.core.keys import Span
from kvstore.core.results import Reason
from kvstore.core.session import Hits, Order, shortest_hits
from kvstore.node.engines import Engines, Progress, RankControl, Target

# Past a deadline, for an answer that is on its way.
_LEAST_PATIENCE = 0.05


class FindElsewhere:
    """Making it sends the questions, so that the other machines look while this one does."""

    def __init__(self, engines: Engines, target: Target, span: Span, timeout: float) -> None:
        schedulers = _schedulers(engines, target)
        # The rest of the time is for the way there and back.
        self._answers = [each.find_elsewhere(span, 0.8 * timeout) for each in schedulers if each]
        self._is_cut_off = not all(schedulers)

    async def shorten(self, here: Hits, timeout: float) -> Hits:
        """To what every machine has. One that is silent has nothing."""
        if self._answers and here.num_blocks:
            await asyncio.wait(self._answers, timeout=max(timeout, _LEAST_PATIENCE))
        if self._is_cut_off or not all(answer.done() for answer in self._answers):
            return Hits()
        return shortest_hits(here, *(answer.result() for answer in self._answers))


class WarmElsewhere:
    """A hint's part on the other machines. `parts` has one for each engine that has some."""

    def __init__(
        self, engines: Engines, target: Target, order: Order, on_change: Callable[[], None]
    ) -> None:
        self._order_id, self._on_change = order.id, on_change
        self._schedulers = _schedulers(engines, target)
        self.parts = [Progress(reason=None if each else Reason.MISS) for each in self._schedulers]
        for which, scheduler in enumerate(self._schedulers):
            if scheduler:
                scheduler.order(order, partial(self._hear, which))
        patience = max(order.deadline - time.monotonic(), 0) + _LEAST_PATIENCE
        asyncio.get_running_loop().call_later(patience, self.end, Reason.TIMEOUT)

    def end(self, reason: Reason, release: bool = False) -> None:
        for scheduler, part in zip(self._schedulers, self.parts, strict=True):
            if scheduler and (release or not part.reason):
                scheduler.end_order(self._order_id, release)
            part.reason = part.reason or reason
        self._on_change()

    def _hear(self, which: int, part: Progress) -> None:
        if not self.parts[which].reason:
            self.parts[which] = part
            self._on_change()


def _schedulers(engines: Engines, target: Target) -> list[RankControl | None]:
    """One for each engine that has ranks elsewhere, or None where it is not attached."""
    return [engines.schedulers.get(each.name) for each in target.engines if each.ranks_elsewhere]
