"""The loads of one forward pass. They go layer by layer together, ahead of that pass."""

from collections.abc import Mapping, Sequence

from kvstore.core.errors import UnavailableError
from kvstore.engine.core import Core
from kvstore.engine.load import Load
from kvstore_kernels.host_buffer import HostBuffer

# A smaller copy costs more in calls than its early start gains.
_LEAST_COPY_BYTES = 8 << 20


class _LayerFirstLoad(Load):
    """The loader thread turns to whichever load the forward pass needs next."""

    def step(self) -> bool:
        has_more = super().step()
        if has_more:
            self.priority = self.next_layer
        return has_more


class BatchLoad:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._loads: list[Load] = []
        self.has_failed = False

    def add(
        self, arena: HostBuffer, offsets: Mapping[int, Sequence[int]], block_ids: Sequence[int]
    ) -> None:
        """Start one layer group's copy for one request."""
        group = self._core.groups[min(offsets)]
        size = group.mover.pages.block_bytes * len(offsets) * len(block_ids)
        at_once = max(_LEAST_COPY_BYTES * len(group.layers) // size, 1)
        load = _LayerFirstLoad(self._core, arena, offsets, block_ids, at_once, group.layers[0])
        self._loads.append(load)
        self._core.loader.wake(load)

    def wait(self, layer: int | None = None) -> None:
        """For that layer and those before it, or for all. A failure only sets `has_failed`."""
        for load in self._loads:
            try:
                # After a copy that hangs, we would wait as long again at each layer.
                if layer is None or not self.has_failed:
                    load.wait(layer)
            except UnavailableError:
                self.has_failed = True
