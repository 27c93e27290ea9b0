"""Advice in vLLM's own pool, where advised blocks trade places in the LRU queue.

When an advised block is next to be evicted, the conversation that returns last gives up a block in
its place. Every other block goes when it would have gone, so a caller who lies takes none of them.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvstore.core.advice import Advice
from kvstore.core.policy.advised_chain import seconds_to_next_use

_MAX_CHAINS = 4096


@dataclass(eq=False)
class _Chain:
    advice: Advice
    given: float
    # A request with this key continues it. The answer's keys may change when it is rendered again.
    prompt_key: bytes
    # Its blocks in the pool by their ids, head first.
    blocks: dict[int, Any] = field(default_factory=dict)


class AdvisedBlocks:
    def __init__(self, free_queue: Any) -> None:
        self._queue = free_queue
        self._by_last_key: dict[bytes, _Chain] = {}
        self._owners: dict[int, _Chain] = {}
        self._in_pool: set[_Chain] = set()
        # Blocks that several conversations use, such as a system prompt. None speaks for them.
        self._shared: set[int] = set()

    def advise(
        self, advice: Advice, prompt_key: bytes, last_key: bytes, blocks: Sequence[Any]
    ) -> None:
        self._by_last_key[last_key] = _Chain(advice, time.monotonic(), prompt_key)
        if len(self._by_last_key) > _MAX_CHAINS:
            del self._by_last_key[next(iter(self._by_last_key))]
        self.adopt(last_key, blocks)

    def adopt(self, last_key: bytes, blocks: Sequence[Any]) -> None:
        """A chain is in these blocks now. Its advice, if it has any, covers them."""
        if chain := self._by_last_key.get(last_key):
            for block in blocks:
                if block.block_id not in self._shared:
                    self._disown(block)
                    self._owners[block.block_id], chain.blocks[block.block_id] = chain, block
                    self._in_pool.add(chain)

    def mark_used(self, keys: Sequence[bytes], hit: Sequence[Any]) -> None:
        """A request has these keys, and has found these blocks in the pool."""
        if not (self._by_last_key or self._owners):
            return
        known = set(keys)
        for key in self._by_last_key.keys() & known:
            del self._by_last_key[key]
        for block in hit:
            if (owner := self._disown(block)) and owner.prompt_key not in known:
                self._shared.add(block.block_id)

    def forget(self, blocks: Sequence[Any]) -> None:
        """These hold something else from now on."""
        for block in blocks:
            self._disown(block)
            self._shared.discard(block.block_id)

    def reorder(self, count: int) -> None:
        """The first `count` blocks of the queue are about to be evicted."""
        if not self._owners:
            return
        due, block = [], self._queue.fake_free_list_head
        for _ in range(min(count, self._queue.num_free_blocks)):
            block = block.next_free_block
            if block.block_id in self._owners and block.block_hash is not None:
                due.append(block)
        victims = {
            each.block_id: each for _, each in zip(due, self._furthest_first(), strict=False)
        }
        spared = [each for each in due if victims.pop(each.block_id, None) is None]
        for block, victim in zip(spared, victims.values(), strict=True):
            _swap(block, victim)

    def _furthest_first(self) -> Iterator[Any]:
        now = time.monotonic()
        for chain in sorted(
            self._in_pool,
            key=lambda chain: -seconds_to_next_use(chain.advice, now - chain.given),
        ):
            for block in reversed(chain.blocks.values()):
                if not block.ref_cnt and block.block_hash is not None:
                    yield block

    def _disown(self, block: Any) -> _Chain | None:
        if chain := self._owners.pop(block.block_id, None):
            del chain.blocks[block.block_id]
            if not chain.blocks:
                self._in_pool.remove(chain)
        return chain


def _swap(early: Any, late: Any) -> None:
    """vLLM's queue is a doubly linked list, which can insert only at its ends."""
    before, after = early.prev_free_block, late.next_free_block
    if early.next_free_block is late:
        links = [(before, late), (late, early), (early, after)]
    else:
        links = [(before, late), (late, early.next_free_block)]
        links += [(late.prev_free_block, early), (early, after)]
    for first, second in links:
        first.next_free_block, second.prev_free_block = second, first
