"""Works out what a file's ids, times and block size mean, since layouts share their field names.

Each function adds to `notes` whatever the reader of a plan should know that it took for granted.
"""

from collections.abc import Sequence
from itertools import accumulate

from kvstore.tools.plan.request import Layout, Request

TIME_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
ID_KINDS = ("prefix", "block")

_MOONCAKE_BLOCK_SIZE = 512
# The share of requests whose length must agree with a block size.
_MOST = 0.9
# The years 2001 to 2096, in seconds since 1970.
_EARLIEST, _LATEST = 1e9, 4e9


def put_times_in_seconds(requests: Sequence[Request], unit: str | None, notes: list[str]) -> None:
    """Of one file."""
    numbered = [each for each in requests if each.time is not None and not each.in_seconds]
    if not numbered:
        return
    times = [each.time or 0 for each in numbered]
    per_second = TIME_UNITS[unit or _time_unit(numbered[0].layout, times, notes)]
    for request, time in zip(numbered, times, strict=True):
        request.time, request.in_seconds = time / per_second, True


def _time_unit(layout: Layout, times: Sequence[float], notes: list[str]) -> str:
    for unit, per_second in TIME_UNITS.items():
        if min(times) / per_second > _EARLIEST and max(times) / per_second < _LATEST:
            return unit
    if layout is Layout.BAILIAN and any(time % 1 for time in times):
        return "s"
    if layout in (Layout.BAILIAN, Layout.OPENAI):
        notes.append("Timestamps are taken as seconds. If they are not, give --time-unit.")
        return "s"
    span = max(times) - min(times)
    if any(time % 1 for time in times):
        doubt = "some have fractions"
    elif 0 < span < len(times):
        doubt = "that makes over 1,000 requests a second"
    else:
        return "ms"
    notes.append(
        f"Timestamps are taken as milliseconds, but {doubt}. If they are seconds,"
        " give --time-unit s."
    )
    return "ms"


def block_size_of(requests: Sequence[Request], notes: list[str]) -> int:
    """Of one file: the size that it states, or else the one that its lengths show."""
    stated = {each.block_size for each in requests if each.block_size}
    if len(stated) > 1:
        raise ValueError(f"the trace mixes block sizes {sorted(stated)}: split it")
    if stated:
        return stated.pop()
    lengths = lengths_of(requests)
    if fits(lengths, _MOONCAKE_BLOCK_SIZE):
        return _MOONCAKE_BLOCK_SIZE
    tokens, ids = max(lengths, key=lambda length: length[1])
    likely = {1 << power for power in range(16)} | {max(round(tokens / ids), 1)}
    if fitting := [size for size in likely if fits(lengths, size)]:
        size = min(fitting, key=lambda size: (size.bit_count() > 1, abs(tokens / size - ids)))
        notes.append(f"An id is taken as {size} tokens, which is what input_length shows.")
        return size
    return _MOONCAKE_BLOCK_SIZE


def lengths_of(requests: Sequence[Request]) -> list[tuple[float, int]]:
    """In tokens and in ids, of those that give both."""
    return [(each.tokens, len(each.ids)) for each in requests if each.tokens and each.ids]


def fits(lengths: Sequence[tuple[float, int]], block_size: int) -> bool:
    """A last, partial block may have an id or not."""
    agreeing = sum(abs(tokens / block_size - ids) < 1 for tokens, ids in lengths)
    return agreeing >= _MOST * len(lengths)


def tie_ids_to_prefixes(requests: Sequence[Request], kind: str | None, notes: list[str]) -> None:
    """KV depends on all the tokens before it, so equal blocks after other prefixes are no hit."""
    layouts = {each.layout for each in requests}
    if not kind:
        # A recording has the service's own keys, and an older engine's lack their start.
        doubtful = [each for each in requests if each.layout in (Layout.MOONCAKE, Layout.AGENT)]
        kind = "block" if Layout.BAILIAN in layouts else _id_kind(doubtful, notes)
    if kind == "block":
        keys: dict[tuple[bytes, bytes], bytes] = {}

        def key_after(parent: bytes, block: bytes) -> bytes:
            pair = parent, block
            return keys.get(pair) or keys.setdefault(pair, b"%d" % len(keys))

        for request in requests:
            request.ids = list(accumulate(request.ids, key_after, initial=b""))[1:]


def _id_kind(requests: Sequence[Request], notes: list[str]) -> str:
    parents: dict[bytes, bytes] = {}
    for request in requests:
        before = request.ids[:-1]
        if list(map(parents.setdefault, request.ids[1:], before)) != before:
            notes.append(
                "Some ids follow different ids: they were hashed without their prefix, or come from"
                " unrelated traces. A block is taken to hit only after the same prefix."
                " --ids prefix turns that off."
            )
            return "block"
    if count := sum(each.ids[0] in parents for each in requests if each.ids):
        notes.append(
            f"{count:,} of the requests start with an id that others have further in. They are"
            " taken to lack their start. If ids were hashed without their prefix, give --ids block."
        )
    return "prefix"
