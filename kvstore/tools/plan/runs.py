"""Joins a trace's blocks into runs that every request has all or none of. Replays go by runs."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress, count
from typing import NamedTuple


class Runs(NamedTuple):
    """One request. A run has the key of its last block."""

    keys: list[bytes]
    # How many blocks come before each run, and in all.
    offsets: list[int]


def as_runs(chains: Sequence[Sequence[bytes]]) -> list[Runs]:
    parents, ends = dict[bytes, bytes | None](), set[bytes | None]()
    for chain in filter(None, chains):
        # The default policy ranks a prompt's last block apart.
        ends.update(chain[-2:])
        before = [None, *chain[:-1]]
        known = list(map(parents.setdefault, chain, before))
        if known != before:  # Some requests lack their start.
            ends.update(*(pair for pair in zip(known, before, strict=True) if pair[0] != pair[1]))
    ends.update(key for key, children in Counter(parents.values()).items() if children > 1)
    stops = (list(compress(count(1), map(ends.__contains__, chain))) for chain in chains)
    return [
        Runs([chain[stop - 1] for stop in its_stops], [0, *its_stops])
        for chain, its_stops in zip(chains, stops, strict=True)
    ]
