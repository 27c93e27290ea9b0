"""What SGLang's transfers and its forward pass need of a copy."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from kvstore.engine.batch_load import BatchLoad
from kvstore.integrations.sglang.describe import Numbering


class BlockIds(Sequence[int]):
    """A transfer's blocks. The copying thread waits for the device here, and not the scheduler.

    Set `ready` to SGLang's events from after this was made. They also cover the forward pass in
    flight, which may still use the blocks.
    """

    ready: Any

    def __init__(self, slots: torch.Tensor, slots_a_block: int) -> None:
        self._slots_a_block = slots_a_block
        self._firsts = slots.flatten()[::slots_a_block].to("cpu", non_blocking=True, copy=True)

    def __len__(self) -> int:
        return len(self._firsts)

    def __getitem__(self, index: Any) -> Any:
        return self._ids[index]

    @cached_property
    def _ids(self) -> list[int]:
        self.ready.synchronize()
        return [slot // self._slots_a_block for slot in self._firsts.tolist()]


class LayerCounter:
    """SGLang's pools call `wait_until` before they let a layer's KV be read."""

    def __init__(self, numbering: Numbering) -> None:
        self._numbering, self.num_layers = numbering, numbering.depth
        self.consumer_index = -1
        self.batches: dict[int, BatchLoad] = {}
        self._indices = itertools.count()

    def add(self, batch: BatchLoad) -> int:
        self.batches[index := next(self._indices)] = batch
        return index

    def set_consumer(self, index: int) -> None:
        self.consumer_index = index

    def wait_until(self, layer: int) -> None:
        if batch := self.batches.get(self.consumer_index):
            batch.wait(self._numbering.last_of(layer))
