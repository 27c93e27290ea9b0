"""A neighbour's stores. They are patient, so that a busy machine does not end their mischief."""

import numpy as np

import kvstore
from soak.content import LAYERS, make_blocks
from soak.plan import HANG_SECONDS

_WRITER = 11


def open_store(address, model, blocks):
    config = kvstore.CacheConfig(
        service=address,
        device="cpu",
        num_gpu_blocks_override=blocks,
        service_timeout=HANG_SECONDS,
        prefetch_timeout=HANG_SECONDS,
        drain_timeout=HANG_SECONDS,
    )
    return kvstore.Store(model.spec, config)


def fill(store, model, keys, block_ids):
    parts = np.split(make_blocks(model, keys, _WRITER), LAYERS, axis=1)
    for pages, part in zip(_pages(store), parts, strict=True):
        pages[block_ids] = part


def read(store, block_ids):
    return np.concatenate([pages[block_ids] for pages in _pages(store)], axis=1)


def save(store, model, keys):
    with store.allocate(len(keys)) as lease:
        fill(store, model, keys, lease.block_ids)
        store.commit(keys, lease)


def _pages(store):
    return [layer.numpy().reshape(len(layer), -1).view(np.uint64) for layer in store.layers]
