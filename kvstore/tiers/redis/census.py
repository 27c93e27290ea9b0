"""Each namespace's size and age in Redis, from its keys. No value is read or counts as used."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from kvstore.tiers.redis.server import Server
from kvstore.tiers.redis.value import KeySpace

# SCAN goes in the order of a hash, so the first so many keys of a server are a fair sample.
MOST_KEYS = 100_000
_PAGE = 1000


@dataclass
class Tally:
    blocks: float = 0
    idle_seconds: list[int] = field(default_factory=list)

    def as_fields(self) -> dict[str, float]:
        fields: dict[str, float] = {"remote_blocks": round(self.blocks)}
        if idle := self.idle_seconds:
            fields |= {"remote_min_idle_seconds": min(idle), "remote_max_idle_seconds": max(idle)}
        return fields


class Census:
    """Of one server. `step` blocks."""

    def __init__(self, space: KeySpace) -> None:
        self._space, self._cursor, self._seen = space, 0, 0
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.is_estimate = False

    def step(self, server: Server) -> bool:
        """Count one more page of keys, and say whether there are more."""
        # Without a pattern, since an estimate must know how many of all keys it has seen.
        self._cursor, keys = server.client.scan(self._cursor, count=_PAGE)
        self._seen += len(keys)
        parsed = ((key, self._space.parse(key)) for key in keys)
        firsts = [(key, value[0]) for key, value in parsed if value and value[1] == 0]
        pipe = server.client.pipeline(transaction=False)
        for key, _ in firsts:
            pipe.object("IDLETIME", key)
        idle_times: list[Any] = pipe.execute(raise_on_error=False)
        for (_, name), idle in zip(firsts, idle_times, strict=True):
            tally = self.tallies[name.partition(b":")[0].decode()]
            tally.blocks += 1
            if isinstance(idle, int):  # Not under an LFU policy, or without the right.
                times = [*tally.idle_seconds, idle]
                tally.idle_seconds = [min(times), max(times)]
        if self._cursor and self._seen >= MOST_KEYS:
            self.is_estimate, scale = True, server.client.dbsize() / self._seen
            for tally in self.tallies.values():
                tally.blocks *= scale
        return bool(self._cursor) and not self.is_estimate
