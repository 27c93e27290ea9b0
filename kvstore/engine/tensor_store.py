"""The store for an engine that owns its tensors and allocates its own blocks."""

import operator
from collections.abc import Iterable, Sequence

from kvstore.config import CacheConfig
from kvstore.core.keys import Span
from kvstore.core.mode import Mode
from kvstore.core.spec import KVSpec
from kvstore.core.text import check_timeout
from kvstore.engine.base_store import BaseStore
from kvstore.engine.core import Core, choose_service, make_identity
from kvstore.engine.groups import make_groups
from kvstore.engine.host_prefetch import Hit, HostPrefetch
from kvstore.engine.job import Job
from kvstore.engine.load import Load
from kvstore.engine.own_cache import OnForget, OwnCache
from kvstore.engine.running_saves import RunningSaves
from kvstore.engine.save import Save
from kvstore_kernels.pages import Layer


class Loading:
    """A copy into the engine's blocks. Do not free them before it is done."""

    def __init__(self, load: Load | None, num_layers: int) -> None:
        self._load, self._num_layers = load, num_layers

    def done(self) -> bool:
        """Raises UnavailableError if the device failed the copy."""
        if self._load and self._load.error:
            self.wait()
        return not self._load or self._load.done()

    def wait(self, layer: int | None = None) -> None:
        """Return once that layer and those before it, or all, can be read on any stream."""
        if layer is not None and not 0 <= (layer := operator.index(layer)) < self._num_layers:
            raise ValueError(f"there is no layer {layer} among {self._num_layers}")
        if self._load:
            self._load.wait(layer)


class Saving:
    """A copy out of the engine's blocks. Do not overwrite them before it is done."""

    def __init__(self, save: Save) -> None:
        self._save = save

    def done(self) -> bool:
        return self._save.done()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it is done. The default timeout is 10 s."""
        return self._save.wait(check_timeout(timeout, 10.0))

    def cancel(self) -> bool:
        """Drop the rest, and wait out the batch being copied. False only if the device hangs."""
        self._save.stop()
        return self.wait()


class TensorStore(BaseStore):
    """Saves and loads an engine's own blocks.

    Each of `layers` is a tensor or a list of tensors (K, V, latent, index, scales) whose
    `block_dim` counts blocks. Any strides will do. `layout` names what a page holds and in what
    order, since a shape cannot tell: engines share blocks only if their names are equal.

    A layer that uses another's KV is None, or has the same tensors, and is not stored again.

    `kvstore erase` and `kvstore clear` call `on_forget(is_erased)`, on a thread of its own. For
    every salt that `is_erased` accepts, it must drop the engine's cached blocks, and see to it that
    requests under way save and cache nothing more. It may return how many blocks it dropped.
    """

    def __init__(
        self,
        spec: KVSpec,
        config: CacheConfig | None = None,
        name: str | None = None,
        *,
        layers: Sequence[Layer | None],
        layout: str,
        block_dim: int = 0,
        on_forget: OnForget | None = None,
    ) -> None:
        config = CacheConfig.load() if config is None else config
        if not isinstance(layout, str) or not layout:
            raise ValueError('layout names what a page holds, such as "kv,token,head,dim"')
        if not (on_forget is None or callable(on_forget)):
            raise TypeError(f"on_forget must be a function, not {type(on_forget).__name__}")
        groups = make_groups(spec, config, layers, layout, block_dim)
        identity = make_identity(spec, name, groups, has_device_pool=False)
        service = choose_service(config, groups, spec.num_ranks)
        core = Core(config, groups, identity, service)
        self._saves = RunningSaves(core)
        self._own_cache = OwnCache(core, self._saves, on_forget)
        core.attachment.listener.forget = self._own_cache.forget
        super().__init__(spec, core)

    def prefetch(
        self, keys: Sequence[bytes], timeout: float | None = None, priority: int = 0
    ) -> Job[Hit]:
        """Pin the longest stored prefix in host memory. Returns at once. Lower goes first.

        The ranks of one engine all make the same calls, and all get the same number of blocks.
        """
        timeout = self._check_prefetch(timeout, priority)
        prefetch = HostPrefetch(self._core, self._core.span(keys), priority)
        job = Job(prefetch)  # First, so that it lets go of the blocks if the caller never gets it.
        prefetch.start(timeout)
        return job

    def load(
        self,
        hit: Hit,
        block_ids: Iterable[int],
        *,
        group: int = 0,
        start: int | None = None,
        layers_at_once: int | None = None,
        priority: int = 0,
    ) -> Loading:
        """Copy a layer group's blocks into `block_ids`, the first layers first.

        `start` is the position of the first to copy. It defaults to the first that the hit has.
        """
        core, ids = self._core, self._check_ids(block_ids, group)
        if layers_at_once is not None and (layers_at_once := operator.index(layers_at_once)) < 1:
            raise ValueError(f"layers_at_once must be 1 or more, not {layers_at_once}")
        try:
            load, priority = None, int(priority)
        except OverflowError:
            raise ValueError(f"a priority is an integer, not {priority!r}") from None
        try:
            with core.lock:
                offsets = self._offsets(hit, group, start, len(ids))
                if ids and hit._lease:
                    arena = hit._lease.arena
                    load = Load(core, arena, offsets, ids, layers_at_once, priority, hit._end_load)
                    hit._start_load(load)
            return Loading(load, self.spec.num_layers)
        except KeyboardInterrupt:
            # The caller gets nothing to wait on, and may reuse the blocks at once.
            if load and load.started:
                load.wait(None)
            raise

    def save(self, keys: Sequence[bytes], block_ids: Iterable[int], *, group: int = 0) -> Saving:
        """Store `block_ids[i]` under `keys[i]`, in the background. `keys` may be a slice.

        The blocks must be full, or being filled on the current stream. A layer group whose blocks
        are n times the config's size takes the n keys that each of them covers.
        """
        core = self._core
        span, ids, reach = core.span(keys), self._check_ids(block_ids, group), core.reach_of(group)
        if len(span) != len(ids) * reach.stride:
            each = f" of {reach.stride} keys each" if reach.stride > 1 else ""
            raise ValueError(f"there are {len(span)} keys for {len(ids)} blocks{each}")
        save = None
        try:
            with core.lock:
                is_on = core.attachment.mode is Mode.ON
                is_wanted = is_on and not self._own_cache.is_forgetting(span.tenant)
                span = reach.chain(span) if is_wanted else Span([])
                save = Save(core, span, ids, core.shards_of(group))
                self._saves.start(save, span.tenant)
            return Saving(save)
        except KeyboardInterrupt:
            # The caller gets nothing to wait on, and may reuse the blocks at once.
            if save and save.started:
                Saving(save).cancel()
            raise

    def _offsets(self, hit: Hit, group: int, start: int | None, count: int) -> dict[int, list[int]]:
        """Where in the arena the hit has these blocks, for each of the group's shards."""
        self._core.require_open()
        if not isinstance(hit, Hit) or hit._core is not self._core or hit._released:
            raise ValueError("load needs a hit from this store that has not been released")
        held = hit.positions(group)
        start = held.start if start is None else operator.index(start)
        if not held.start <= start <= held.stop - count:
            raise ValueError(
                f"the hit has blocks {held.start} to {held.stop}, not {start} to {start + count}"
            )
        lease, shards = hit._lease, self._core.shards_of(group)
        return (
            {n: lease.offsets(n, start, start + count) for n in shards} if count and lease else {}
        )

    def _check_ids(self, block_ids: Iterable[int], group: int) -> list[int]:
        shard = self._core.shards_of(group)[0]
        tolist = getattr(block_ids, "tolist", None)
        ids = list(map(operator.index, tolist() if tolist else block_ids))
        num_blocks = self._core.groups[shard].mover.pages.num_blocks
        if ids and not 0 <= min(ids) <= max(ids) < num_blocks:
            raise ValueError(
                f"block ids run from 0 to {num_blocks - 1}, not {min(ids)} to {max(ids)}"
            )
        if len(set(ids)) < len(ids):
            raise ValueError("a block id is given twice")
        return ids
