"""Which blocks one Redis server holds, in either cut."""

from binascii import hexlify
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kvstore.core.namespace import Namespace
from kvstore.tiers.redis.resp import Wire, bulk, command
from kvstore.tiers.redis.server import Purpose, Server
from kvstore.tiers.redis.topology import Topology
from kvstore.tiers.redis.value import Cut, KeySpace, cuts_of

# Blocks in one EXISTS. It gives only their count, but a key costs Redis a third of a command.
_RUN = 64
_RUNS_A_SEND = 8


class _Run(NamedTuple):
    start: int
    keys: Sequence[bytes]
    # The one that its first block has.
    cut: Cut


class Presence:
    """Questions about one namespace, on one connection. Every call blocks.

    `words` are a command that takes a key as its first argument, and gives 1 if it exists.
    """

    def __init__(
        self,
        topology: Topology,
        space: KeySpace,
        server: Server,
        wire: Wire,
        namespace: Namespace,
        purpose: Purpose = "lookup",
        words: Sequence[bytes] = (b"EXISTS",),
    ) -> None:
        self._is_cluster, self._space, self._wire = topology.is_cluster, space, wire
        self._follow = partial(topology.follow, server, purpose=purpose, read_reply=Wire.count)
        self._id, self._cuts = namespace.id, cuts_of(namespace.block_bytes)
        self._verb, *self._arguments = words

    def cuts_holding(self, keys: Sequence[bytes]) -> list[Cut | None]:
        """For each block, the first cut that has all its parts. It takes one round trip."""
        self._send_blocks(keys, self._cuts)
        return self._read_blocks(keys, self._cuts)

    def are_held(self, keys: Sequence[bytes]) -> list[bool]:
        """A block's second cut is asked for only if the first lacks it, and so ages out."""
        held = [False] * len(keys)
        for cut in self._cuts:
            left = [at for at, is_held in enumerate(held) if not is_held]
            self._send_blocks(asked := [keys[at] for at in left], [cut])
            for at, holder in zip(left, self._read_blocks(asked, [cut]), strict=True):
                held[at] = holder is not None
        return held

    def count_leading(self, keys: Sequence[bytes]) -> int:
        """One round trip for a miss or a short chain, and as a rule two for a long one."""
        if len(keys) <= _RUN:
            return len(_until_gap(self.cuts_holding(keys)))
        # Each run's first block, and the very last block, show how far it is worth asking.
        if not (cuts := _until_gap(self.cuts_holding([*keys[::_RUN], keys[-1]]))):
            return 0
        runs = [
            _Run(start, keys[start : start + _RUN], cut)
            for start, cut in zip(range(0, len(keys), _RUN), cuts[:-1], strict=False)
        ]
        # The hit is expected to end in the next run, if there is one.
        count = min(len(runs) * _RUN, len(keys))
        last = keys[count : count + _RUN]
        for at in range(0, len(runs), _RUNS_A_SEND):  # Redis works while the next are encoded.
            self._wire.send(list(map(self._encode_run, runs[at : at + _RUNS_A_SEND])))
        self._send_blocks(last, self._cuts)
        broken = [run for run in runs if not self._read_run(run)]
        count += len(_until_gap(self._read_blocks(last, self._cuts)))
        for run in broken:  # It has a gap, or else blocks in both cuts.
            if (held := len(_until_gap(self.cuts_holding(run.keys)))) < len(run.keys):
                return run.start + held
        return count

    def _send_blocks(self, keys: Sequence[bytes], cuts: Sequence[Cut]) -> None:
        """A command for each value: all the blocks' first parts, then all second ones."""
        if keys:
            start = b"*%d\r\n" % (2 + len(self._arguments)) + bulk(self._verb)
            end = b"".join(map(bulk, self._arguments))
            self._wire.send([b"".join(self._encode(keys, cut, start, end) for cut in cuts)])

    def _read_blocks(self, keys: Sequence[bytes], cuts: Sequence[Cut]) -> list[Cut | None]:
        holders: list[Cut | None] = [None] * len(keys)
        for cut in cuts if keys else ():
            counts, errors = self._wire.counts(len(cut.labels) * len(keys))
            for position, error in errors.items():
                part, at = divmod(position, len(keys))
                redis_key = self._space.prefix + cut.names(self._id, [keys[at]])[part]
                again = [command(self._verb, redis_key, *self._arguments)]
                counts[position] = self._follow(error, request=again)
            parts = (counts[at : at + len(keys)] for at in range(0, len(counts), len(keys)))
            are_whole = map(all, zip(*parts, strict=True))
            holders = [
                holder or (cut if is_whole else None)
                for holder, is_whole in zip(holders, are_whole, strict=True)
            ]
        return holders

    def _encode_run(self, run: _Run) -> bytes:
        parts = len(run.cut.labels)
        if not self._is_cluster:
            start = b"*%d\r\n" % (1 + len(run.keys) * parts) + bulk(b"EXISTS")
            return start + self._encode(run.keys, run.cut, b"", b"")
        # A Cluster refuses a command whose keys lie in several slots, so each block has its own.
        pattern = b"*%d\r\n" % (1 + parts) + bulk(b"EXISTS")
        pattern += self._encode(run.keys[:1], run.cut, b"", b"")
        pieces = pattern.split(b"{%b}" % run.keys[0].hex().encode())
        return b"".join([(b"{%b}" % key.hex().encode()).join(pieces) for key in run.keys])

    def _read_run(self, run: _Run) -> bool:
        """Whether it is whole. An error counts as 0, and comes up again block by block."""
        counts, _ = self._wire.counts(len(run.keys) if self._is_cluster else 1)
        return sum(counts) == len(run.keys) * len(run.cut.labels)

    def _encode(self, keys: Sequence[bytes], cut: Cut, start: bytes, end: bytes) -> bytes:
        """Each value's Redis key between `start` and `end`, part by part.

        All keys of a namespace have one length, so this needs no Python loop over them.
        """
        size, pieces = len(keys[0]), []
        in_hex = hexlify(b"".join(keys), b" ", size)
        for label in cut.labels:
            before, after = self._space.around_key(self._id, label)
            before = b"%b$%d\r\n%b" % (start, len(before) + 2 * size + len(after), before)
            after += b"\r\n" + end
            pieces += [before, in_hex.replace(b" ", after + before), after]
        return b"".join(pieces)


def _until_gap(holders: Sequence[Cut | None]) -> list[Cut]:
    return list(filter(None, holders[: [*holders, None].index(None)]))
