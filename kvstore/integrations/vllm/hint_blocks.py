"""Blocks of vLLM's own pool, borrowed for a hint and then left in its prefix cache.

vLLM allocates and caches only for a request, so each loan has one, which its scheduler never sees.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from kvstore.core.advice import Advice
from kvstore.core.prompt import Prompt
from kvstore.engine.hint_share import HintShare
from kvstore.engine.shards import Shards
from kvstore.integrations.vllm.advised_blocks import AdvisedBlocks
from kvstore.integrations.vllm.block_tenants import BlockTenants
from kvstore.integrations.vllm.pins import Pin, Pins


@dataclass(eq=False)
class Loan:
    request: Any
    keys: range
    # For each group, the blocks from the chain's start.
    tables: Sequence[Sequence[Any]]
    pin: Pin


class HintBlocks:
    """Everything here but `count` runs on the scheduler's thread."""

    def __init__(self, manager: Any, pins: Pins, tenants: BlockTenants, share: float) -> None:
        self._manager, self._pool, self._pins = manager, manager.block_pool, pins
        self._tenants, blocks = tenants, self._pool.blocks
        self._hinted = HintShare[int](int(share * len(blocks)), lambda n: not blocks[n].ref_cnt)
        self._advised = AdvisedBlocks(self._pool.free_block_queue)
        self.max_tokens: int = manager.max_model_len
        self._incoming = 0
        self._names = (f"kvstore-hint-{number}" for number in itertools.count())
        self._get_new_blocks = self._pool.get_new_blocks
        self._pool.get_new_blocks = self._evict_hinted_first

    def match(self, hashes: list[bytes], stop: int, shards: Shards) -> tuple[int, Any]:
        """vLLM's own hit in at most `stop` keys, and its blocks. It ends where all groups' do."""
        find = self._manager.coordinator.find_longest_cache_hit
        while True:
            tables, tokens = find(hashes, stop * shards.key_size)[:2]
            stop = tokens // shards.key_size // shards.unit * shards.unit
            if stop * shards.key_size == tokens:
                return stop, tables

    def count(self, hashes: list[bytes], shards: Shards) -> int:
        """The same for a lookup, which cannot wait for a step. It only reads vLLM's tables."""
        try:
            return self.match(hashes, len(hashes), shards)[0]
        except (RuntimeError, StopIteration):  # The scheduler has just evicted one of them.
            return 0

    def renew(self, tables: Sequence[Sequence[Any]]) -> None:
        """Make cached blocks the most recently used."""
        self._pins.release(self._pins.hold(_real(tables)))
        self._hinted.renew([block.block_id for block in _real(tables)])

    def borrow(
        self, prompt: Prompt, tenant: bytes, lora: Any, stop: int, shards: Shards, reserved: int
    ) -> Loan | None:
        """Blocks for as much of the prompt as fits, while `reserved` stay free for requests."""
        manager, size = self._manager, shards.key_size
        start, cached = self.match(list(prompt.keys), stop, shards)
        held = self._pins.hold(_real(cached))  # So that they do not count as room.
        try:
            wanted = shards.blocks_between(start, stop)
            spare = max(min(wanted, self._pool.get_num_free_blocks() - reserved), 0)
            stop = shards.fit(start, stop, self._hinted.room(spare, self._count_empty(spare)))
            if stop <= start:
                return None
            request = self._make_request(prompt, lora, stop, size)
            self._tenants.admit(request, tenant)
            self._incoming = shards.blocks_between(start, stop)
            allocated = manager.allocate_slots(
                request,
                num_new_tokens=0,
                num_new_computed_tokens=start * size,
                new_computed_blocks=manager.create_kv_cache_blocks(cached),
                num_external_computed_tokens=(stop - start) * size,
                delay_cache_blocks=True,
                has_scheduled_reqs=False,
            )
        finally:
            self._incoming = 0
            self._pins.release(held)
        if allocated is None:
            return None
        # Drop them from the blocks to be zeroed, which the next step would do after the load.
        manager.take_new_block_ids()
        tables = manager.get_blocks(request.request_id).blocks
        blocks = _real(tables)
        self._hinted.add(block.block_id for block in blocks if block.block_hash is None)
        self._advised.adopt(prompt.keys[-1], blocks)
        return Loan(request, range(start, stop), tables, self._pins.adopt(blocks))

    def end(self, loan: Loan, publish: bool) -> None:
        request, blocks = loan.request, loan.pin.blocks
        if publish:
            self._manager.cache_blocks(request, request.num_tokens - 1)
        self._hinted.discard([block.block_id for block in blocks if block.block_hash is None])
        self._hinted.renew([block.block_id for block in blocks])
        self._pins.forget(loan.pin)
        self._manager.free(request)

    def advise(self, advice: Advice, request: Any, num_keys: int, key_size: int) -> None:
        """Rank a finished request's blocks, before vLLM frees them."""
        blocks = _real(self._manager.get_blocks(request.request_id).blocks)
        keys, in_prompt = request.block_hashes[:num_keys], request.num_prompt_tokens // key_size
        self._advised.advise(advice, keys[: max(in_prompt, 1)][-1], keys[-1], blocks)

    def mark_used(self, keys: Sequence[bytes], tables: Sequence[Sequence[Any]]) -> None:
        self._hinted.discard(block.block_id for table in tables for block in table)
        self._advised.mark_used(keys, _real(tables))

    def forget(self) -> None:
        """vLLM has emptied its prefix cache."""
        self._hinted.clear()

    def discard(self, blocks: Sequence[Any]) -> None:
        """These have been erased."""
        self._hinted.discard(block.block_id for block in blocks)
        self._advised.forget(blocks)

    def _make_request(self, prompt: Prompt, lora: Any, stop: int, key_size: int) -> Any:
        """Its prompt ends one token after the hit, or vLLM would keep no window or state there.

        Only KV events read the tokens, the salt, the adapter and the media.
        """
        tokens = list(prompt.token_ids[: stop * key_size])
        tokens += [0] * (stop * key_size + 1 - len(tokens))
        media = [
            MultiModalFeatureSpec(None, "", name, PlaceholderRange(offset, length))
            for name, offset, length in sorted(prompt.media, key=lambda item: item[1])
        ]
        request = Request(
            next(self._names),
            tokens,
            SamplingParams(max_tokens=1),
            None,
            mm_features=media,
            lora_request=lora,
            cache_salt=prompt.salt or None,
        )
        request.block_hashes.extend(prompt.keys[:stop])
        return request

    def _count_empty(self, most: int) -> int:
        """Blocks that hold nothing are at the front of vLLM's free queue."""
        block, count = self._pool.free_block_queue.fake_free_list_head.next_free_block, 0
        while count < most and block.next_free_block and block.block_hash is None:
            block, count = block.next_free_block, count + 1
        return count

    def _evict_hinted_first(self, num_blocks: int) -> Any:
        pool = self._pool
        if surplus := self._hinted.surplus(self._incoming):
            victims = self._hinted.oldest(min(surplus, num_blocks - self._count_empty(num_blocks)))
            self._hinted.discard(victims)
            pool.evict_blocks(set(victims))
            # A block that is freed without a hash goes to the front of the queue.
            self._pins.release(self._pins.hold([pool.blocks[number] for number in victims]))
        self._advised.reorder(num_blocks)
        blocks = self._get_new_blocks(num_blocks)
        self._advised.forget(blocks)
        self._hinted.discard(block.block_id for block in blocks)
        return blocks


def _real(tables: Sequence[Sequence[Any]]) -> list[Any]:
    """Each group's blocks in turn, without the null ones that stand before a window or a state."""
    return [block for table in tables for block in table if not block.is_null]
