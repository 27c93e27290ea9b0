"""Routers' hints by name, and the limit on how many may run."""

import pickle
import secrets
import time
from array import array
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from kvstore.core.advice import Advice, Outlook
from kvstore.core.errors import ConflictError, LimitError, NotFoundError
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.prompt import Prompt
from kvstore.core.turns import Callers, Place, Seats
from kvstore.node.engines import Target
from kvstore.node.fetch import Query
from kvstore.node.hint import Hint
from kvstore.node.node import Node

# A finished prefetch can be watched for this long after its pins end, if there are not too many.
_MEMORY_SECONDS = 60.0
_MAX_REMEMBERED = 1 << 16
# The keys that running hints hold together: 256 prompts of 128k tokens, in 16-token blocks.
_MAX_SEATED_KEYS = 1 << 21
# After routers' hints at their default priority, whose requests are sure to come.
_ADVISED = Place(1, Callers.HINTS)


class Hints:
    """The prefetches that callers can still watch, cancel or release, by name."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._by_name: dict[str, Hint] = {}
        self._seats = Seats[Hint](node.config.max_prefetches, _MAX_SEATED_KEYS)
        # The names of finished hints, oldest first, each with when it is forgotten.
        self._finished: deque[tuple[float, str]] = deque()

    def start(self, name: str, query: Query, for_device: Prompt | None) -> Hint:
        node, name, target = self._node, name or secrets.token_hex(12), query.target
        if for_device and len(target.engines) != 1:
            raise ConflictError(
                f"a prefetch to the device needs one engine, but {len(target.engines)} match:"
                " name the engine"
            )
        hint = Hint(node, name, query, everywhere=True)
        self._forget_old()
        if first := self._by_name.get(name):
            if first.identity != hint.identity:
                raise ConflictError(f"the id {name!r} belongs to another prefetch")
            return first
        # One that host memory can answer ends at once, and needs no seat.
        is_crowded = self._seats.is_full(len(query.span)) or node.seats.is_full()
        needs_engine = for_device or any(engine.ranks_elsewhere for engine in target.engines)
        if needs_engine or not (is_crowded and node.host_has(target.namespaces, query.span)):
            self._seat(hint, query.place)
        self._by_name[name] = hint
        task = node.tasks.start(hint.run(for_device))
        task.add_done_callback(lambda _: self._remember(hint))
        return hint

    def advise(
        self,
        advice: Advice,
        target: Target,
        span: Span,
        prompt: Prompt,
        names: Collection[bytes] = (),
    ) -> None:
        """Rank the prompt's blocks by the advice, and start a hint shortly before it returns."""
        node, engine_names = self._node, [engine.name for engine in target.engines]
        # It may be kept for an hour, so it is packed, and apart from the message that it came in.
        packed = b""
        if advice.outlook is Outlook.RETURNS:
            packed = pickle.dumps(replace(prompt, token_ids=array("I", prompt.token_ids)))

        def prefetch() -> None:
            # An engine may have restarted since, or moved to other weights.
            engines = filter(None, map(node.engines.by_name.get, engine_names))
            now = Target(
                target.namespaces, [e for e in engines if e.namespaces == target.namespaces]
            )
            query = Query(now, span, _ADVISED, node.config.prefetch_timeout, advised=True)
            with suppress(LimitError):
                self.start("", query, pickle.loads(packed) if len(now.engines) == 1 else None)

        if node.mode is not Mode.OFF:
            node.returns.add(advice, target.namespaces, span, prefetch, len(packed), names)
            if advice.outlook is not Outlook.OVER:
                node.keep_on_disk(target.namespaces, span)

    def named(self, name: str) -> Hint:
        if hint := self._by_name.get(name):
            return hint
        raise NotFoundError(f"there is no prefetch {name!r}: it is old, or the service restarted")

    def release(self, name: str) -> None:
        if hint := self._by_name.get(name):
            hint.cancel(release=True)
        self._node.holds.hints.drop(name)

    def _seat(self, hint: Hint, place: Place) -> None:
        """Less urgent hints are cancelled to make room, or else this one is refused."""
        self._node.check_seat(place)
        seats = self._seats
        if (displaced := seats.take(hint, place, hint.state.total_blocks)) is None:
            raise LimitError(
                f"{len(seats.seated)} hints of {seats.weight} blocks are waiting, and too few are"
                f" less urgent: max_prefetches is {seats.most}, and they may have"
                f" {seats.most_weight} blocks"
            )
        for other in displaced:
            other.cancel()

    def _remember(self, hint: Hint) -> None:
        self._seats.discard(hint)
        until = time.monotonic() + self._node.config.hint_ttl + _MEMORY_SECONDS
        self._finished.append((until, hint.name))

    def _forget_old(self) -> None:
        finished, now = self._finished, time.monotonic()
        while finished and (finished[0][0] <= now or len(finished) >= _MAX_REMEMBERED):
            del self._by_name[finished.popleft()[1]]
