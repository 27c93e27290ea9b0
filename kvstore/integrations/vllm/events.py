"""vLLM KV events for the host-tier blocks that this engine stored or loaded."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils

from kvstore.client.link import Link
from kvstore.core.keys import Span
from kvstore.core.reach import Reach
from kvstore.engine.attachment import Attachment
from kvstore.engine.shards import Shards
from kvstore.integrations.vllm.shapes import Shape

# The groups have the same keys, so a block is known by its group's number and then its key.
_LABEL_BYTES = 2


@dataclass
class _Chain:
    """Blocks of one group, from the position `first` in its table on."""

    request: Any
    group: int
    first: int
    keys: list[bytes]

    @property
    def label(self) -> bytes:
        return self.group.to_bytes(_LABEL_BYTES)


class Events:
    """A block is announced only once the service has said that it holds it."""

    shards: Shards

    def __init__(
        self,
        attachment: Attachment,
        shapes: list[Shape],
        kinds: Sequence[tuple[str, int | None]],
        lookahead: int,
    ) -> None:
        """`kinds` has what vLLM's own events say of each group: its kind and its window."""
        self._attachment, self._kinds, self._lookahead = attachment, kinds, lookahead
        self._sizes = [shape.block_size for shape in shapes]
        self._asked = 0
        self._link: Link | None = None
        # From the link's thread, in order: a chain and the positions held, or evicted blocks.
        self._heard: deque[tuple[_Chain, list[int]] | list[bytes]] = deque()
        self._announced: dict[bytes, Any] = {}
        self._void = False

    @property
    def pending(self) -> bool:
        link = self._attachment.last_link
        lost = self._announced and (self._void or not link or link.closed or link is not self._link)
        return bool(self._heard or lost or (self._asked and self._attachment.link))

    def saved(self, request: Any, group: int, first: int, span: Span) -> None:
        if link := self._attachment.link:
            self._asked += 1
            chain = _Chain(request, group, first, span.keys)
            shards, heard = self.shards.of(group), self._heard
            link.track(shards, span, chain.label, lambda held: heard.append((chain, held)))

    def loaded(self, request: Any, start: int, span: Span) -> None:
        for group, size in enumerate(self._sizes):
            stride = size // self.shards.key_size
            self.saved(request, group, start // stride, Reach(stride).chain(span))

    def reset(self) -> None:
        """Withdraw every block. One that is saved or loaded later is announced again."""
        self._void = bool(self._announced or self._asked)

    def on_evicted(self, keys: list[bytes]) -> None:
        self._heard.append(keys)

    def take(self) -> list[Any]:
        events = []
        link = self._attachment.last_link
        if link is not self._link:
            events += self._removed(list(self._announced))
            self._link = link
        while self._heard:
            heard = self._heard.popleft()
            if isinstance(heard, list):
                events += self._removed(heard)
            else:
                self._asked -= 1
                events += self._stored(*heard)
        if self._announced and (self._void or not link or link.closed):
            events += self._removed(list(self._announced))
        self._void &= self._asked > 0
        return events

    def _removed(self, names: list[bytes]) -> list[Any]:
        by_group: dict[int, list[Any]] = {}
        for name in names:
            if name in self._announced:
                group = int.from_bytes(name[:_LABEL_BYTES])
                by_group.setdefault(group, []).append(self._announced.pop(name))
        return [
            BlockRemoved(block_hashes=hashes, medium=MEDIUM_CPU, group_idx=group)
            for group, hashes in by_group.items()
        ]

    def _stored(self, chain: _Chain, positions: list[int]) -> list[Any]:
        """One event for each unbroken run of blocks that have not been announced."""
        stride = self._sizes[chain.group] // self.shards.key_size
        hashes, new = chain.request.block_hashes[stride - 1 :: stride], []
        for at in positions:
            name, block = chain.label + chain.keys[at], chain.first + at
            if name not in self._announced and block < len(hashes):
                self._announced[name] = kv_cache_utils.maybe_convert_block_hash(hashes[block])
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
            medium=MEDIUM_CPU,
            extra_keys=kv_cache_utils.to_event_extra_keys(extras),
            group_idx=chain.group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            lookahead_token_ids=ahead if self._lookahead else None,
        )
