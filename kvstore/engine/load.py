"""A load: pinned host blocks on their way into an engine's own tensors, some layers at a time."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence

from kvstore.core.errors import UnavailableError
from kvstore.engine.core import Core
from kvstore_kernels.host_buffer import HostBuffer

# A copy from pinned memory takes a fraction of a second. One that takes this long will not end.
_WAIT_SECONDS = 60.0


class Load:
    """Its source is pinned and verified, so it needs neither Redis nor the service.

    `offsets` has the blocks' places in the arena for each shard of one layer group.
    """

    def __init__(
        self,
        core: Core,
        arena: HostBuffer,
        offsets: Mapping[int, Sequence[int]],
        block_ids: Sequence[int],
        layers_at_once: int | None = None,
        priority: int = 0,
        on_done: Callable[[], None] = lambda: None,
    ) -> None:
        self._core, self._offsets, self._block_ids = core, offsets, block_ids
        self._arena: HostBuffer | None = arena
        self._group = core.groups[min(offsets)]
        self._num_layers = len(self._group.layers)
        self._at_once = min(layers_at_once or self._num_layers, self._num_layers)
        self.priority = priority
        self._on_done = on_done
        # The blocks' last holders may still have work queued on them.
        self._unused = core.streams.mark()
        self._layers_loaded = self._position = 0
        self.started = False
        self.error: Exception | None = None

    def done(self) -> bool:
        return self._arena is None

    @property
    def next_layer(self) -> int:
        """The first that has not been loaded. Only while there is one."""
        return self._group.layers[self._layers_loaded]

    def wait(self, layer: int | None) -> None:
        needed = self._num_layers if layer is None else bisect_right(self._group.layers, layer)
        with self._core.lock:
            self._core.lock.wait_for(
                lambda: self._layers_loaded >= needed or self.done(), _WAIT_SECONDS
            )
            if self._layers_loaded < needed:
                raise UnavailableError("the copy to the device failed or hangs") from self.error

    def step(self) -> bool:
        core, first = self._core, self._layers_loaded
        assert self._arena
        layers = range(first, min(first + self._at_once, self._num_layers))
        count = self._group.batch_blocks * self._num_layers // len(layers) // len(self._offsets)
        batch = slice(self._position, self._position + max(count, 1))
        ids, after = self._block_ids[batch], [self._unused]
        for shard, offsets in self._offsets.items():
            core.groups[shard].mover.copy(
                self._arena, offsets[batch], ids, to_device=True, after=after, layers=layers
            )
        self._position = batch.stop
        if self._position < len(self._block_ids):
            return True
        with core.lock:
            self._position, self._layers_loaded = 0, layers.stop
            if layers.stop == self._num_layers:
                blocks = len(self._block_ids) * len(self._offsets)
                core.counts["written_bytes"] += blocks * self._group.mover.pages.block_bytes
                self._finish()
            core.lock.notify_all()
        return not self.done()

    def fail(self, error: Exception) -> None:
        with self._core.lock:
            self.error = error
            self._finish()
            self._core.lock.notify_all()

    def _finish(self) -> None:
        if self._arena:
            self._arena = None
            self._on_done()
