"""Tells an engine which of its blocks a tier has, and when they leave it, for its KV events."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import starmap

from kvstore.core.errors import ConflictError
from kvstore.core.index import Block
from kvstore.core.namespace import Namespace
from kvstore.core.split_dict import NUM_PARTS
from kvstore.node.engines import RankControl
from kvstore.node.node import Node

# An answer about the disk waits this long for blocks that are on their way there.
_DISK_PATIENCE = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class _Departures:
    """Those of one turn of the event loop go in one message."""

    def __init__(self, tell: Callable[[list[bytes]], None]) -> None:
        self._tell = tell
        self._names: list[bytes] = []

    def add(self, name: bytes) -> None:
        if not self._names:
            asyncio.get_running_loop().call_soon(self.send)
        self._names.append(name)

    def send(self) -> None:
        """Call it before a reply, which may name the same blocks again."""
        if self._names:
            self._tell(self._names)
            self._names = []


class HostTracker:
    def __init__(self, node: Node, control: RankControl) -> None:
        self._host = node.host
        self._departures = _Departures(partial(control.evicted, on_disk=False))
        # Each with the engine's label and its namespace. They are split as a SplitDict's keys are.
        self._tracked: list[dict[Block, tuple[bytes, Namespace]]] = [{} for _ in range(NUM_PARTS)]

    def track(
        self, namespaces: Sequence[Namespace], keys: Iterable[bytes], label: bytes
    ) -> list[int]:
        """The positions of the blocks that all of them have."""
        self._departures.send()
        self._host.watchers.add(self._on_free)
        keys, positions = list(keys), []
        found = [self._host.table(namespace).find(keys) for namespace in namespaces]
        notes = [(label, namespace) for namespace in namespaces]
        for position, blocks in enumerate(zip(*found, strict=True)):
            if None not in blocks:
                self._tracked[keys[position][-1]].update(zip(blocks, notes, strict=True))
                positions.append(position)
        return positions

    def close(self) -> None:
        self._host.watchers.discard(self._on_free)

    def _on_free(self, blocks: list[Block]) -> None:
        for block in blocks:
            tracked = self._tracked[block.key[-1]]
            if note := tracked.pop(block, None):
                # A cleared block is freed late, and its key may have been announced again since.
                table = self._host.tables.get(note[1])
                if not (table and (again := table.blocks.get(block.key)) and again in tracked):
                    self._departures.add(note[0] + block.key)


class DiskTracker:
    """A disk has too many blocks to note each, so the engine hears of all in its namespaces."""

    def __init__(self, node: Node, control: RankControl) -> None:
        self._node, self._control = node, control
        self._departures = _Departures(self._tell)
        self._labels: dict[int, bytes] = {}
        self._closed = False

    async def track(
        self,
        namespaces: Sequence[Namespace],
        keys: Sequence[bytes],
        label: bytes,
        reply: Callable[[list[int]], None],
    ) -> None:
        """`reply` gets the positions of the blocks that all of them have."""
        disk, writers = self._node.lower.disk, self._node.writer
        if not (disk and writers):
            raise ConflictError("this service has no disk_path")
        writer, pause = writers.of[disk], _FIRST_PAUSE
        deadline = time.monotonic() + _DISK_PATIENCE
        while not self._closed:
            held = [disk.holds(namespace, keys) for namespace in namespaces]
            lacking = (
                (namespace, key)
                for namespace, flags in zip(namespaces, held, strict=True)
                for key, is_held in zip(keys, flags, strict=True)
                if not is_held
            )
            if time.monotonic() > deadline or not any(starmap(writer.is_pending, lacking)):
                self._labels.update((int(each.id, 16), label) for each in namespaces)
                disk.watchers.add(self._on_leave)
                self._departures.send()
                return reply([at for at, flags in enumerate(zip(*held, strict=True)) if all(flags)])
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def close(self) -> None:
        self._closed = True
        if disk := self._node.lower.disk:
            disk.watchers.discard(self._on_leave)

    def _tell(self, names: list[bytes]) -> None:
        if self._control.is_behind:  # It hears no more until it tracks again.
            self._labels, names = {}, []
        self._control.evicted(names, on_disk=True)

    def _on_leave(self, namespace: int, digest: int) -> None:
        if (label := self._labels.get(namespace)) is not None:
            self._departures.add(label + digest.to_bytes(8))
