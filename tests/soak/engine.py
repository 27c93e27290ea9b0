"""Engines that fetch a prompt, check every byte, and compute and save the rest."""

import dataclasses
import random
from functools import partial

import numpy as np
import torch

import kvstore
import kvstore_kernels.cpu  # noqa: F401  Compiled once, before engines are forked.
from kvstore import Store, TensorStore
from soak.content import LAYERS, make_blocks
from soak.ledger import Load

TIMEOUTS = (0.02, 0.1, 0.25, 0.25, 0.5)
_POISON = 0xEEEEEEEEEEEEEEEE


class _Engine:
    """A lane is a thread's share of the pool. The last is for probes."""

    def __init__(self, ledger, name, model, settings, plan):
        self._ledger, self._model = ledger, model
        self._writer = random.Random(f"{plan.seed} {name}").getrandbits(32)
        self._pool_blocks = model.threads * model.longest + model.probe_blocks
        self._store, layers = self._open(name, {"device": "cpu"} | settings)
        self._pages = [layer.numpy().reshape(len(layer), -1).view(np.uint64) for layer in layers]
        for pages in self._pages:
            pages[:] = _POISON
        requests = [
            partial(self._request, lane, random.Random(f"{plan.seed} {name} {lane}"))
            for lane in range(model.threads)
        ]
        self._load = Load(ledger, requests, partial(plan.pause, model.pause))
        self.run, self.rest = self._load.run, self._load.rest

    def attached(self):
        return self._store.attached

    def namespace(self):
        return self._store.namespace

    def offer(self, number, timeout):
        """Save a new prompt, and return the Redis key of its first block's first part."""
        keys = self._store.keys(self._model.probe_prompt(number))
        self._serve(self._model.threads, keys, timeout)
        self._flush(timeout)
        return self._redis_key(keys[0])

    def take(self, number, timeout):
        """Whether all of a prompt that another engine offered comes from Redis."""
        return self._take(number, timeout).from_redis == self._model.probe_blocks

    def take_from_disk(self, number, timeout):
        return self._take(number, timeout).from_disk == self._model.probe_blocks

    def _take(self, number, timeout):
        keys = self._store.keys(self._model.probe_prompt(number))
        return self._serve(self._model.threads, keys, timeout, save=False)

    def _request(self, lane, rng):
        keys, timeout = self._store.keys(self._model.pick_prompt(rng)), rng.choice(TIMEOUTS)
        if rng.random() < 0.25:
            with self._ledger.timed("lookup", timeout):
                self._store.lookup(keys, timeout)
        if rng.random() < 0.05:  # An aborted request: its job is dropped, cancelled or not.
            with self._ledger.timed("abort", 0):
                job = self._store.prefetch(keys, timeout)
                if rng.random() < 0.5:
                    job.cancel()
            return
        self._serve(lane, keys, timeout)
        if rng.random() < 0.05:
            self._flush(timeout)

    def _fetch(self, keys, timeout):
        with self._ledger.timed("prefetch", timeout):
            job = self._store.prefetch(keys, timeout)
            return job.result(), job.state()

    def _flush(self, timeout):
        with self._ledger.timed("flush", timeout):
            self._store.flush(timeout)

    def _redis_key(self, key):
        return f"kvstore:v1:{self._store.namespace}:{{{key.hex()}}}:0"

    def _content_keys(self, keys):
        return keys

    def _check(self, keys, block_ids, state):
        if block_ids:
            blocks = np.concatenate([pages[block_ids] for pages in self._pages], axis=1)
            self._ledger.check(self._model, self._content_keys(keys[: len(block_ids)]), blocks)
        self._ledger.count(device=state.from_device, host=state.from_host)
        self._ledger.count(disk=state.from_disk, remote=state.from_redis)
        if self._model.block_bytes > 4 << 20:
            self._ledger.count(disk_large=state.from_disk, remote_split=state.from_redis)

    def _compute(self, keys, block_ids):
        blocks = make_blocks(self._model, self._content_keys(keys), self._writer)
        for pages, part in zip(self._pages, np.split(blocks, LAYERS, axis=1), strict=True):
            pages[block_ids] = part


class PoolEngine(_Engine):
    def pinned_blocks(self):
        return self._pool_blocks - self._store.available_blocks

    def _open(self, name, settings, **rank):
        config = kvstore.CacheConfig(num_gpu_blocks_override=self._pool_blocks, **settings)
        store = Store(dataclasses.replace(self._model.spec, **rank), config, name)
        return store, store.layers

    def _serve(self, lane, keys, timeout, save=True):
        lease, state = self._fetch(keys, timeout)
        with lease:
            hit = len(lease.block_ids)
            self._check(keys, list(lease.block_ids), state)
            if save and hit < len(keys):
                try:
                    with self._ledger.timed("extend", self._store.config.service_timeout):
                        lease.extend(len(keys) - hit)
                except kvstore.CapacityError:
                    self._ledger.count(no_room=1)
                    return state
                self._compute(keys[hit:], lease.block_ids[hit:])
                with self._ledger.timed("commit", 0):
                    self._store.commit(keys, lease)
        return state


class TensorEngine(_Engine):
    def pinned_blocks(self):
        return 0  # Its pins are all in the arena.

    def _open(self, name, settings):
        shape = self._pool_blocks, *self._model.page_shape
        layers = [torch.zeros(shape, dtype=torch.float16) for _ in range(LAYERS)]
        config = kvstore.CacheConfig(**settings)
        spec = self._model.spec
        return TensorStore(spec, config, name, layers=layers, layout="kv,token,head,dim"), layers

    def _serve(self, lane, keys, timeout, save=True):
        block_ids = [lane * self._model.longest + at for at in reversed(range(len(keys)))]
        hit, state = self._fetch(keys, timeout)
        loaded, rest = block_ids[: hit.num_blocks], block_ids[hit.num_blocks :]
        for pages in self._pages:
            pages[loaded] = _POISON
        with hit, self._ledger.timed("load", 0):
            loading = self._store.load(hit, loaded)
        loading.wait()
        self._check(keys, loaded, state)
        if save and rest:
            self._compute(keys[len(loaded) :], rest)
            with self._ledger.timed("save", timeout):
                saving = self._store.save(keys[len(loaded) :], rest)
                done = saving.wait(timeout)
            if not done:
                with self._ledger.timed("cancel", 0):
                    assert saving.cancel()
        return state
