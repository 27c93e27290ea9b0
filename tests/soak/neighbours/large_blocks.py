"""An engine of large blocks, beside one that pins small ones all over the arena."""

import itertools

import torch

import kvstore
from soak.content import BULKY, LARGE, LAYERS, tokens
from soak.ledger import Load
from soak.neighbours.stores import open_store, save
from soak.plan import HANG_SECONDS


class LargeAmongPinned:
    def __init__(self, ledger, address, first_prompt):
        self._numbers, self._hits, self._dropped = itertools.count(first_prompt), [], 0
        self._large = open_store(address, LARGE, 1)
        # Unlike a Store's, its hits pin host memory.
        self._small = kvstore.TensorStore(
            BULKY.spec,
            kvstore.CacheConfig(service=address, service_timeout=HANG_SECONDS),
            layers=[torch.zeros(16, *BULKY.page_shape, dtype=torch.float16) for _ in range(LAYERS)],
            layout="kv,token,head,dim",
        )
        self._load = Load(ledger, [self.save_large], lambda _: 0.05)
        self.run = self._load.run

    def scatter_pins(self, arena_bytes, gap):
        """Stops once what is left holds no large block, so that the bystander still has room."""
        used = 0
        while arena_bytes - used > LARGE.block_bytes:
            self._save_small(gap)
            hit = self._small.prefetch(self._save_small(1), HANG_SECONDS).result()
            assert hit.num_blocks == 1
            self._hits.append(hit)
            used += (gap + 1) * BULKY.block_bytes

    def save_large(self):
        save(self._large, LARGE, self._large.keys(tokens(next(self._numbers), 1)))
        self._dropped += self._large.flush().dropped

    def stop(self):
        """Returns how many large blocks found no room."""
        self._load.rest()
        return self._dropped

    def _save_small(self, blocks):
        keys = self._small.keys(tokens(next(self._numbers), blocks))
        assert self._small.save(keys, range(blocks)).wait(HANG_SECONDS)
        self._small.flush(HANG_SECONDS)
        return keys
