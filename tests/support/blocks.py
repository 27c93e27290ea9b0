"""Blocks whose every byte follows from their key, so that any mix-up shows."""

import dataclasses
import hashlib

import torch

import kvstore

SPEC = kvstore.KVSpec(
    model="org/tiny", revision="r1", num_layers=2, num_kv_heads=2, head_dim=32, dtype="float16"
)
BLOCK_BYTES = 8192
# 5 MiB a block, so three values.
LARGE = dataclasses.replace(SPEC, num_layers=20, num_kv_heads=32, head_dim=128)


def tokens(num_blocks, prompt=0):
    return list(range(prompt * 100_000, prompt * 100_000 + num_blocks * 16))


def block_bytes(store):
    return sum(layer[0].nbytes for layer in store.layers)


def content(key, size=BLOCK_BYTES, shard=0):
    return hashlib.shake_128(key + bytes([shard])).digest(size)


def fill(store, keys, block_ids):
    for key, block_id in zip(keys, block_ids, strict=True):
        data = bytearray(content(key, block_bytes(store), store.spec.rank))
        pages = torch.frombuffer(data, dtype=torch.uint8).chunk(len(store.layers))
        for layer, page in zip(store.layers, pages, strict=True):
            layer[block_id].view(torch.uint8).view(-1).copy_(page)


def read(store, block_id):
    return b"".join(
        layer[block_id].view(torch.uint8).cpu().numpy().tobytes() for layer in store.layers
    )


def check(store, keys, block_ids):
    for position, block_id in enumerate(block_ids):
        expected = content(keys[position], block_bytes(store), store.spec.rank)
        assert read(store, block_id) == expected, f"wrong bytes in block {position}"


def save(store, keys, flush=True):
    with store.allocate(len(keys)) as lease:
        fill(store, keys, lease.block_ids)
        store.commit(keys, lease)
    return store.flush(20) if flush else None


def wipe(store):
    """Empty the device pool and poison it, so that a hit must come from below."""
    with store.allocate(store.available_blocks) as lease:
        for layer in store.layers:
            layer.view(torch.uint8)[lease.block_ids] = 0xEE


def leave_in_redis(store, service, keys):
    assert save(store, keys).dropped == 0
    wipe(store)
    service.admin.clear(None, ["host"])


def fetch(store, keys, **options):
    """The prefetch's final state, once its bytes have been checked."""
    job = store.prefetch(keys, **options)
    with job.result() as lease:
        check(store, keys, lease.block_ids)
        state = job.state()
        assert state.num_blocks == len(lease.block_ids)
    return state


def outcome(store, keys, **options):
    state = fetch(store, keys, **options)
    return state.num_blocks, state.reason
