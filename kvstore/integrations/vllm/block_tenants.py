"""Whose blocks vLLM's prefix cache holds. Its hashes cover the salt, but do not tell it."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from kvstore.core.tenants import NO_TENANT, tenant_of
from kvstore.engine.erasures import Erased, Erasures
from kvstore.integrations.vllm.pins import Pins


class BlockTenants:
    """It wraps the pool's three ways to give a block a hash.

    Everything here but `cached` runs on the scheduler's thread.
    """

    def __init__(self, pool: Any, pins: Pins, erasures: Erasures) -> None:
        self._pool, self._pins, self._erasures = pool, pins, erasures
        # By block id. It means something only while the block has a hash.
        self._tenants = [NO_TENANT] * len(pool.blocks)
        # Each one's tenant and epoch. vLLM may cache a request's blocks after it has finished.
        self._requests: WeakKeyDictionary[Any, tuple[bytes, int]] = WeakKeyDictionary()
        self._cache_full, pool.cache_full_blocks = pool.cache_full_blocks, self._on_full
        self._cache_part, pool.cache_partial_block = pool.cache_partial_block, self._on_partial
        self._move, pool.move_block_hashes = pool.move_block_hashes, self._on_move

    def admit(self, request: Any, tenant: bytes) -> None:
        self._requests[request] = tenant, self._erasures.epoch

    def tenant_of(self, request: Any) -> bytes:
        if request not in self._requests:
            self.admit(request, tenant_of(request.cache_salt))
        return self._requests[request][0]

    def is_erased(self, request: Any) -> bool:
        """Whether it is from before an erasure of its tenant. None of its KV is kept then."""
        return self._erasures.is_outdated(self.tenant_of(request), self._requests[request][1])

    def note_hit(self, request: Any, tables: Sequence[Sequence[Any]]) -> None:
        """A hint by keys alone may not have said whose they are."""
        if tenant := self.tenant_of(request):
            for table in tables:
                self._label(table, tenant)

    def cached(self, erased: Erased) -> list[Any]:
        tenants = set(filter(erased.covers, set(self._tenants)))
        owned = zip(self._pool.blocks, self._tenants, strict=True)
        return [block for block, tenant in owned if tenant in tenants and block.block_hash]

    def evict(self, erased: Erased) -> list[Any]:
        """Requests that use these blocks keep them. vLLM queues the KV events."""
        blocks = self.cached(erased)
        self._pool.evict_blocks({block.block_id for block in blocks})
        # A block that is freed without a hash goes to the front of the queue.
        self._pins.release(self._pins.hold(blocks))
        return blocks

    def _label(self, blocks: Sequence[Any], tenant: bytes) -> None:
        for block in blocks:
            self._tenants[block.block_id] = tenant

    def _on_full(
        self,
        request: Any,
        blocks: Sequence[Any],
        num_cached_blocks: int,
        num_full_blocks: int,
        *more: Any,
        **options: Any,
    ) -> None:
        if not self.is_erased(request):
            self._label(blocks[num_cached_blocks:num_full_blocks], self.tenant_of(request))
            self._cache_full(request, blocks, num_cached_blocks, num_full_blocks, *more, **options)

    def _on_partial(self, request: Any, block: Any, *more: Any, **options: Any) -> Any:
        if self.is_erased(request):
            return None
        self._label([block], self.tenant_of(request))
        return self._cache_part(request, block, *more, **options)

    def _on_move(self, src_block: Any, dst_block: Any) -> None:
        self._label([dst_block], self._tenants[src_block.block_id])
        self._move(src_block, dst_block)
