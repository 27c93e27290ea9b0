"""A recurrent state cannot be cut back to a block's end, so it is taken as the run passes one."""

from collections.abc import Callable
from typing import Any

import torch

from kvstore.core.keys import RequestKeys
from kvstore.integrations.transformers.staged import Staged


class States:
    """Saves one prompt's recurrent state at multiples of `size` tokens: at all of them if `every`
    is set, and otherwise at the last one in the prompt and the last one in the output."""

    def __init__(
        self, staged: Staged, cache: Any, request: RequestKeys, size: int, every: bool
    ) -> None:
        self._staged, self._cache, self._request = staged, cache, request
        self._size, self._every = size, every
        self._unsaved_length = 0

    def prefill(self, start: int, advance: Callable[[int, int], None]) -> int:
        """Run the prompt from `start` to its last boundary, which it returns."""
        last = (self._request.num_tokens - 1) // self._size * self._size
        boundaries = range(start + self._size, last + 1, self._size)
        for stop in boundaries if self._every else boundaries[-1:]:
            advance(start, stop)
            self._take(start := stop)
            self.save()
        return start

    def on_step(self, input_ids: torch.Tensor) -> None:
        length = input_ids.shape[1] - 1
        if length % self._size == 0:
            self._request.extend(input_ids[0, self._request.num_tokens : length])
            self._take(length)
            if self._every:
                self.save()

    def save(self) -> None:
        if length := self._unsaved_length:
            self._unsaved_length = 0
            num_keys = length // self._staged.store.config.block_size
            self._staged.save_state(self._request.keys[:num_keys])

    def _take(self, length: int) -> None:
        self._staged.stage_state(self._cache)
        self._unsaved_length = length
