"""A lease on the longest prefix that several namespaces can all serve: ranks, and layer groups."""

import asyncio
import time
from collections.abc import Callable, Sequence

from kvstore.core.index import Block
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.reach import EVERY_BLOCK, longest_hit
from kvstore.core.reason import Reason
from kvstore.core.turns import Callers, Party, Place
from kvstore.node.node import Node
from kvstore.node.survey import Survey
from kvstore.tiers.redis.tier import RemoteTier
from kvstore_workers.prefetch import Fetch, Team


class JointFetch:
    """`parts` has a fetch for each namespace, whose first block is at its place in `firsts`.

    Where every block is needed, the hit grows as they arrive. Otherwise its end decides which are
    needed, so that is found first, and nothing is told before the end.
    """

    def __init__(
        self,
        node: Node,
        namespaces: Sequence[Namespace],
        span: Span,
        priority: int,
        on_progress: Callable[["JointFetch"], None],
        streaming: bool = False,
        party: Party = Callers.HINTS,
    ) -> None:
        if not namespaces:
            raise ValueError("a fetch needs a namespace")
        self._node, self._namespaces, self.span = node, namespaces, span
        self.on_progress, self._streaming = on_progress, streaming
        self._place = Place.of(priority, party)
        self._surveying: asyncio.Task[None] | None = None
        self._rearranging = False
        self._goal, self._short_reason = len(span), Reason.MISS
        self.parts: list[Fetch] = []
        self.firsts: list[int] = []
        self.num_blocks = 0
        self.reason: Reason | None = None

    def chains(self, start: int = 0) -> list[list[Block]]:
        """Each namespace's blocks that the hit needs, from the `start`th of those on."""
        return [
            part.blocks[start : len(part.namespace.reach.needed(self.num_blocks))]
            for part in self.parts
        ]

    @property
    def from_remote(self) -> int:
        """In keys, for the namespace that had to go furthest down."""
        hit, most = self.num_blocks, 0
        for part in self.parts:
            reach = part.namespace.reach
            if reach.window:
                most = max(most, -(-hit * part.from_remote // max(len(part.blocks), 1)))
            else:
                most = max(most, hit - (len(part.blocks) - part.from_remote) * reach.stride)
        return most

    def start(self, timeout: float, others: Sequence[Namespace] = ()) -> None:
        """`on_progress` may be called before this returns. The holder must `release` it.

        With the namespaces of the engine's other ranks, it aims at the same end as they do.
        """
        remote = self._node.remote
        self._surveyed = list(dict.fromkeys([*self._namespaces, *others]))
        self._grows = all(each.reach == EVERY_BLOCK for each in self._surveyed)
        if self._grows:
            self._fetch(len(self.span), timeout)
            return
        survey = Survey(self._node.host, self._surveyed, self.span)
        if survey.is_whole or not (remote and remote.usable) or self._node.mode is Mode.OFF:
            self._fetch_surveyed(survey, timeout)
        else:
            self._surveying = self._node.prefetcher.tasks.start(self._ask(survey, remote, timeout))

    def stop(self, reason: Reason) -> None:
        """End with the prefix that is ready."""
        if self.reason:
            return
        if self._surveying:
            self._surveying.cancel()
            self._surveying, self._short_reason = None, reason
            self._fetch_from_host()
        # Told once at the end, and not for each part, which would stop the rest in turn.
        self._rearranging = True
        for part in self.parts:
            self._node.prefetcher.stop(part, reason)
        self._rearranging = False
        self._on_part()

    def release(self, before: int | None = None) -> None:
        """Unpin the blocks before a position, or end the fetch and unpin them all."""
        if before is not None:
            for part in self.parts:
                self._node.prefetcher.release(part, before)
            return
        self.stop(Reason.CANCELLED)
        # They refer back to this, and the cycle would keep every key until a full collection.
        parts, self.parts = self.parts, []
        for part in parts:
            self._node.release(part)

    async def _ask(self, survey: Survey, remote: RemoteTier, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        await survey.ask_redis(remote, timeout, self._place)
        self._surveying = None
        if time.monotonic() >= deadline:
            self._short_reason = Reason.TIMEOUT
        self._fetch_surveyed(survey, deadline - time.monotonic())

    def _fetch_surveyed(self, survey: Survey, timeout: float) -> None:
        if survey.is_whole:
            self._short_reason = Reason.COMPLETE
        self._fetch(survey.hit, timeout)

    def _fetch_from_host(self) -> None:
        self._fetch(Survey(self._node.host, self._surveyed, self.span).hit, 0)

    def _fetch(self, goal: int, timeout: float) -> None:
        """New parts pin their blocks before the old ones let go."""
        old, self.parts, self.firsts, self._goal = self.parts, [], [], goal
        self._rearranging, team = True, Team(goal)
        for namespace in self._namespaces:
            needed = namespace.reach.needed(goal)
            span = namespace.reach.chain(self.span).cut(needed.start, needed.stop)
            part = Fetch(namespace, span, self._place, self._on_part, self._streaming)
            if self._grows:
                part.team = team
            part.forgone = len(namespace.reach.needed(len(self.span))) - len(needed)
            self.parts.append(part)
            self.firsts.append(needed.start)
            self._node.fetch(part, timeout)
        for part in old:
            self._node.release(part)
        self._rearranging = False
        self._on_part()

    def _on_part(self, _: Fetch | None = None) -> None:
        if self._rearranging or self.reason or not self.parts:
            return
        ended = all(part.reason for part in self.parts)
        if self._grows:
            shortest = min(self.parts, key=lambda part: len(part.blocks))
            grown, self.num_blocks = len(shortest.blocks) > self.num_blocks, len(shortest.blocks)
            self.reason = shortest.reason if ended else None
            if grown or ended:
                self.on_progress(self)
        elif ended:
            self._end_surveyed()
        else:
            self._stop_if_hopeless()

    def _stop_if_hopeless(self) -> None:
        """A part has ended short and leaves no hit at all, so the others would read in vain."""
        for part in self.parts:
            reason = None if part.reason is Reason.COMPLETE else part.reason
            if reason and not Survey(self._node.host, [part.namespace], self.span).hit:
                self.stop(reason)
                return

    def _end_surveyed(self) -> None:
        short = [part.reason for part in self.parts if part.reason is not Reason.COMPLETE]
        if short and short[0]:
            self._short_reason = short[0]
            # A window that lacks a block is no use, but an earlier one may be in host memory.
            if 0 < Survey(self._node.host, self._surveyed, self.span).hit < self._goal:
                self._fetch_from_host()
                return
        held = [
            bytes(first) + b"\1" * len(part.blocks)
            for first, part in zip(self.firsts, self.parts, strict=True)
        ]
        self.num_blocks = longest_hit([each.reach for each in self._namespaces], held, self._goal)
        self.reason = self._short_reason
        self.on_progress(self)
