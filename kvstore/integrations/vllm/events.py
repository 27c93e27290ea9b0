"""vLLM KV events for the blocks in host memory and on disk that this engine stored or loaded."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import xxhash
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils

from kvstore.core.keys import Span
from kvstore.core.reach import Reach
from kvstore.engine.joint_link import AnyLink
from kvstore.engine.machines import Machines
from kvstore.engine.shards import Shards
from kvstore.integrations.vllm.shapes import Shape

# The groups have the same keys, so a block is known by its group's number and then its key.
_LABEL_BYTES = 2
# Each takes about 200 bytes of the scheduler's memory. Past this, the oldest are withdrawn.
_MOST_ON_DISK = 1 << 20
# A paused engine keeps this many messages. Then all its blocks on disk are withdrawn.
_MOST_UNHANDLED = 4096


@dataclass
class _Chain:
    """Blocks of one group, from the position `first` in its table on."""

    request: Any
    group: int
    first: int
    keys: list[bytes]
    medium: str
    # An answer from before a reset, or from an earlier service, is void.
    resets: int
    link: AnyLink

    @property
    def on_disk(self) -> bool:
        return bool(self.medium == MEDIUM_STORAGE)

    @property
    def label(self) -> bytes:
        return self.group.to_bytes(_LABEL_BYTES)

    def name_of(self, position: int) -> bytes:
        """As the service will name the block when it leaves."""
        key = self.keys[position]
        return self.label + (xxhash.xxh3_64_digest(key) if self.on_disk else key)


class Events:
    """A block is announced only once the service has said that it holds it."""

    shards: Shards

    def __init__(
        self,
        attachment: Machines,
        shapes: list[Shape],
        kinds: Sequence[tuple[str, int | None]],
        lookahead: int,
        wake: Callable[[], None],
    ) -> None:
        """`kinds` has what vLLM's own events say of each group: its kind and its window."""
        self._attachment, self._kinds, self._lookahead = attachment, kinds, lookahead
        self._sizes, self._wake = [shape.block_size for shape in shapes], wake
        # Open questions about host memory. The disk may answer seconds later, and then wakes us.
        self._asked = 0
        self._link: AnyLink | None = None
        # From the link's thread, in order: a chain and the positions held, or a medium and the
        # blocks that have left it.
        self._heard: deque[tuple[_Chain | str, list[Any]]] = deque()
        self._announced: dict[str, OrderedDict[bytes, Any]] = {
            medium: OrderedDict() for medium in (MEDIUM_CPU, MEDIUM_STORAGE)
        }
        self._resets = self._resets_reported = 0

    @property
    def pending(self) -> bool:
        lost = any(self._announced.values()) and self._is_void()
        return bool(self._heard or lost or (self._asked and self._attachment.link))

    def saved(self, request: Any, group: int, first: int, span: Span) -> None:
        if link := self._attachment.link:
            self._asked += 1
            for medium in (MEDIUM_CPU, MEDIUM_STORAGE)[: 1 + link.has_disk]:
                chain = _Chain(request, group, first, span.keys, medium, self._resets, link)
                hear = partial(self._hear, chain)
                link.track(self.shards.of(group), span, chain.label, chain.on_disk, hear)

    def loaded(self, request: Any, start: int, span: Span) -> None:
        for group, size in enumerate(self._sizes):
            stride = size // self.shards.key_size
            self.saved(request, group, start // stride, Reach(stride).chain(span))

    def reset(self) -> None:
        """Withdraw every block. One that is saved or loaded later is announced again."""
        self._resets += 1

    def on_evicted(self, names: list[bytes], on_disk: bool) -> None:
        """No names stand for all. The disk's may be of other engines' blocks, and never end."""
        medium = MEDIUM_STORAGE if on_disk else MEDIUM_CPU
        if on_disk and len(self._heard) > _MOST_UNHANDLED:
            if self._heard[-1] == (medium, []):
                return
            names = []
        elif names and not self._heard and self._announced[medium].keys().isdisjoint(names):
            return
        self._heard.append((medium, names))
        self._wake()

    def take(self) -> list[Any]:
        events = []
        if self._is_void():
            for medium, announced in self._announced.items():
                events += self._removed(medium, list(announced))
            self._link, self._resets_reported = self._attachment.last_link, self._resets
        while self._heard:
            subject, details = self._heard[0]
            if isinstance(subject, str):
                events += self._removed(subject, details or list(self._announced[subject]))
            else:
                self._asked -= not subject.on_disk
                if subject.resets == self._resets and not subject.link.closed:
                    events += self._stored(subject, details)
            self._heard.popleft()  # Last, since `on_evicted` trusts `_announced` if none is left.
        on_disk = self._announced[MEDIUM_STORAGE]
        oldest = list(itertools.islice(on_disk, max(len(on_disk) - _MOST_ON_DISK, 0)))
        return events + self._removed(MEDIUM_STORAGE, oldest)

    def _is_void(self) -> bool:
        """Whether what we have announced no longer holds."""
        link = self._attachment.last_link
        is_lost = not link or link.closed or link is not self._link
        return is_lost or self._resets != self._resets_reported

    def _hear(self, chain: _Chain, positions: list[int]) -> None:
        self._heard.append((chain, positions))
        if chain.on_disk:
            self._wake()

    def _removed(self, medium: str, names: list[bytes]) -> list[Any]:
        announced, by_group = self._announced[medium], dict[int, list[Any]]()
        for name in names:
            if name in announced:
                group = int.from_bytes(name[:_LABEL_BYTES])
                by_group.setdefault(group, []).append(announced.pop(name))
        return [
            BlockRemoved(block_hashes=hashes, medium=medium, group_idx=group)
            for group, hashes in by_group.items()
        ]

    def _stored(self, chain: _Chain, positions: list[int]) -> list[Any]:
        """One event for each unbroken run of blocks that have not been announced."""
        stride = self._sizes[chain.group] // self.shards.key_size
        hashes, new = chain.request.block_hashes[stride - 1 :: stride], []
        announced = self._announced[chain.medium]
        for at in positions:
            name, block = chain.name_of(at), chain.first + at
            if name not in announced and block < len(hashes):
                announced[name] = kv_cache_utils.maybe_convert_block_hash(hashes[block])
                new.append(block)
        runs = itertools.groupby(enumerate(new), lambda pair: pair[1] - pair[0])
        blocks = [[block for _, block in run] for _, run in runs]
        return [self._describe(chain, hashes, run[0], run[-1] + 1) for run in blocks]

    def _describe(self, chain: _Chain, hashes: list[bytes], first: int, last: int) -> Any:
        request, size = chain.request, self._sizes[chain.group]
        kind, window = self._kinds[chain.group]
        lora, convert = request.lora_request, kv_cache_utils.maybe_convert_block_hash
        ends = range((first + 1) * size, last * size + 1, size)
        extras = [
            kv_cache_utils.generate_block_hash_extra_keys(request, end - size, end, 0)[0]
            for end in ends
        ]
        ahead = [request.all_token_ids[end : end + self._lookahead] for end in ends]
        return BlockStored(
            block_hashes=list(map(convert, hashes[first:last])),
            parent_block_hash=convert(hashes[first - 1]) if first else None,
            token_ids=request.all_token_ids[first * size : last * size],
            block_size=size,
            lora_id=lora and lora.adapter_id,
            lora_name=lora and lora.name,
            medium=chain.medium,
            extra_keys=kv_cache_utils.to_event_extra_keys(extras),
            group_idx=chain.group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            lookahead_token_ids=ahead if self._lookahead else None,
        )
