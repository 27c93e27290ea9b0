"""The store that owns a device pool."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch

from kvstore.config import CacheConfig, device_blocks, with_block_counts
from kvstore.core.dtypes import DTYPES
from kvstore.core.errors import ConfigError
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.session import Forget, Forgotten
from kvstore.core.spec import KVSpec
from kvstore.engine.base_store import BaseStore
from kvstore.engine.core import Core, choose_service, make_identity
from kvstore.engine.device_hints import DeviceHints
from kvstore.engine.device_prefetch import DevicePrefetch
from kvstore.engine.groups import make_groups
from kvstore.engine.job import Job
from kvstore.engine.lease import Lease
from kvstore.engine.pool import BlockPool, Claim, Kind
from kvstore.engine.pool_cache import PoolCache
from kvstore.engine.running_saves import RunningSaves
from kvstore.engine.save import Save
from kvstore_workers.interrupts import uninterrupted

POOL_LAYOUT = "kv,token,head,dim"


class Store(BaseStore):
    """A pool of KV blocks on the device, backed by host memory and Redis.

    `layers[i]` is `[block, K or V, token, head, dim]`. With no `config`, the settings come from
    `CacheConfig.load()`. `name` is what routers call this engine.
    """

    def __init__(
        self, spec: KVSpec, config: CacheConfig | None = None, name: str | None = None
    ) -> None:
        config = CacheConfig.load() if config is None else config
        self.layers = _make_layers(spec, config)
        groups = make_groups(spec, config, self.layers, POOL_LAYOUT)
        identity = make_identity(spec, name, groups, has_device_pool=True)
        core = Core(config, groups, identity, choose_service(config, groups, spec.num_ranks))
        num_blocks = len(self.layers[0])
        core.streams.mark()  # No load may overtake the zeroing.
        self._pool = BlockPool(
            num_blocks, core.lock, config.service_timeout, core.counts, config.device_hint_share
        )
        self._hints = DeviceHints(PoolCache(core, self._pool), core.lock, core.timers, core.counts)
        self._saves = RunningSaves(core)
        core.attachment.listener = replace(
            self._hints.listener,
            forget=self._forget,
            # A service of an earlier release says only this, and wants no answer.
            on_clear=partial(self._forget, Forget(everything=True), lambda _: None),
            count_device=self._count_in_pool,
        )
        core.running[self._hints] = self._hints.release_all
        super().__init__(spec, core)
        link = core.attachment.last_link
        host_blocks = link.arena_bytes // core.namespace.slot_bytes // len(groups) if link else None
        self.config = with_block_counts(config, num_blocks, host_blocks)

    @property
    def available_blocks(self) -> int:
        """How many blocks can be allocated now: all that no lease holds."""
        with self._core.lock:
            self._core.collect_abandoned()
            return self._pool.available

    def allocate(self, count: int) -> Lease:
        """A lease on `count` new blocks, or CapacityError."""
        lease = Lease(self._core, self._pool, Claim(Kind.LEASE), self._core.erasures.epoch)
        try:
            lease.extend(count)
        except KeyboardInterrupt:
            lease.release()
            raise
        return lease

    def prefetch(
        self, keys: Sequence[bytes], timeout: float | None = None, priority: int = 0
    ) -> Job[Lease]:
        """Bring the longest stored prefix into the pool. Returns at once. Lower goes first.

        The ranks of one engine all make the same calls, and all get the same number of blocks.
        """
        timeout = self._check_prefetch(timeout, priority)
        return self._prefetch(self._core.span(keys), timeout, priority)

    def commit(self, keys: Sequence[bytes], lease: Lease) -> None:
        """Name `lease.block_ids[i]` `keys[i]`, and save the blocks in the background.

        They must be full, or being filled on the current stream, and never be written again.
        The lease may have more blocks than there are keys, and may be released at once.
        """
        self._commit(self._core.span(keys), lease)

    @uninterrupted
    def _prefetch(self, span: Span, timeout: float, priority: int) -> Job[Lease]:
        with self._core.lock:
            prefetch = DevicePrefetch(self._core, self._pool, span, priority)
            prefetch.start(timeout)
            self._hints.mark_used(span.keys)
        return Job(prefetch)

    @uninterrupted
    def _commit(self, span: Span, lease: Lease) -> None:
        core, pool = self._core, self._pool
        with core.lock:
            core.require_open()
            self._check_commit(span, lease)
            mode, start = core.attachment.mode, lease._saved
            blocks = lease._claim.blocks[start : len(span)]
            is_erased = core.erasures.is_outdated(span.tenant, lease._epoch)
            if not blocks or mode is Mode.OFF or is_erased:
                return
            pool.publish(blocks, span.cut(start))
            if mode is Mode.READ_ONLY:
                core.streams.mark()  # For hits on other streams. A save makes its own.
                return
            claim = Claim(Kind.SAVE)

            def on_done(saved: int) -> None:
                if saved < len(blocks):  # So that the next commit leaves no hole.
                    lease._saved = min(lease._saved, start + saved)
                pool.release(claim)

            block_ids = [block.slot for block in blocks]
            save = Save(core, span.cut(start), block_ids, core.shards_of(0), on_done)
            claim.revoke, lease._saved = save.stop, len(span)
            pool.share(claim, blocks)
            self._saves.start(save, span.tenant)

    def _check_commit(self, span: Span, lease: Lease) -> None:
        if not isinstance(lease, Lease) or lease._pool is not self._pool:
            raise ValueError("commit needs a lease from this store")
        lease._require_held()
        if len(span) > lease.num_blocks:
            raise ValueError(
                f"there are {len(span)} keys, but the lease has {lease.num_blocks} blocks"
            )
        # A key covers all those before it, so the last saved one vouches for the rest.
        for position in range(max(min(lease._saved, len(span)) - 1, 0), len(span)):
            if lease._claim.blocks[position].key not in (b"", span.keys[position]):
                raise ValueError(f"block {position} of the lease holds another key's KV already")

    def _forget(self, what: Forget, tell: Callable[[Forgotten], None]) -> None:
        core, count = self._core, 0
        with core.lock:
            if erased := core.erasures.see(what):
                core.erasures.begin_epoch(erased)
                self._hints.forget(erased)
                for each in list(core.running):
                    if isinstance(each, DevicePrefetch) and erased.covers(each.span.tenant):
                        each.cancel()
                count = self._pool.forget(erased)
            self._saves.stop(erased, partial(tell, Forgotten(count)))

    def _held_on_device(self, span: Span) -> int:
        if self.spec.num_ranks > 1:
            return 0  # Only the service knows what all the ranks have.
        return self._count_in_pool(span.keys)

    def _count_in_pool(self, keys: Iterable[bytes]) -> int:
        with self._core.lock:
            return len(self._pool.table.match(keys))

    def _gauges(self) -> dict[str, int]:
        pool, size = self._pool, sum(each.mover.pages.block_bytes for each in self._core.groups)
        return super()._gauges() | {
            "capacity_bytes": pool.num_blocks * size,
            "used_bytes": pool.num_used * size,
            "pinned_bytes": pool.num_pinned * size,
            "blocks": len(pool.table.blocks),
        }


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise ConfigError(f"device is {name}, but torch finds {found} CUDA devices")
    return device


def _make_layers(spec: KVSpec, config: CacheConfig) -> tuple[torch.Tensor, ...]:
    if spec.groups or not (spec.num_kv_heads and spec.head_dim):
        raise ValueError(
            "a Store's pool is full attention, with num_kv_heads and head_dim and no groups:"
            " use TensorStore for other shapes"
        )
    if config.cache_dtype not in ("auto", *DTYPES):
        raise ConfigError(
            f"cache_dtype {config.cache_dtype} is an engine's own format, whose shape only the"
            " engine knows: give its tensors to a TensorStore"
        )
    device = choose_device(config.device)
    dtype, item_bytes = DTYPES[spec.dtype if config.cache_dtype == "auto" else config.cache_dtype]
    page = (2, config.block_size, spec.num_kv_heads, spec.head_dim)
    block_bytes = spec.num_layers * torch.Size(page).numel() * item_bytes
    cuda_memory = partial(torch.cuda.mem_get_info, device) if device.type == "cuda" else None
    shape = (device_blocks(config, block_bytes, cuda_memory), *page)
    with torch.inference_mode(False):
        return tuple(
            torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
            for _ in range(spec.num_layers)
        )
