"""One attention layer of the static cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from kvstore.core.errors import CapacityError
from kvstore_kernels.quantize import LIMITS, dequantize, quantize, row_scales


@dataclass(frozen=True)
class Side:
    """K or V, as `[row, head, position, dim]`.

    8-bit codes have either `fixed` scales, or `computed` ones for each position and head.
    """

    codes: torch.Tensor
    fixed: torch.Tensor | None = None
    computed: torch.Tensor | None = None

    def row(self, row: int, padding: int) -> "Side":
        place = (slice(row, row + 1), slice(None), slice(padding, None))
        computed = None if self.computed is None else self.computed[place]
        return Side(self.codes[place], self.fixed, computed)

    def put(self, states: torch.Tensor, start: int) -> None:
        place = (slice(len(states)), slice(None), slice(start, start + states.shape[2]))
        dtype, scales = self.codes.dtype, self.fixed
        if self.computed is not None:
            scales = self.computed[place] = row_scales(states, dtype)
        if scales is not None:
            states = quantize(states, scales, dtype)
        elif (most := torch.finfo(dtype).max) < torch.finfo(states.dtype).max:
            states = states.float().clamp(-most, most)
        self.codes[place] = states

    def get(self, rows: int, start: int, stop: int, dtype: torch.dtype) -> torch.Tensor:
        place = (slice(rows), slice(None), slice(start, stop))
        scales = self.fixed if self.computed is None else self.computed[place]
        codes = self.codes[place]
        return codes.to(dtype) if scales is None else dequantize(codes, scales, dtype)


def allocate(
    like: torch.Tensor, rows: int, length: int, dtype: torch.dtype, fixed: torch.Tensor | None
) -> Side:
    """`like` is `[token, head, dim]`, and `fixed` is `[head or 1, dim or 1]`."""
    _, heads, size = like.shape
    codes = torch.zeros(rows, heads, length, size, dtype=dtype, device=like.device)
    if fixed is not None:
        return Side(codes, fixed=fixed[:, None].to(like.device))
    if dtype in LIMITS:
        return Side(codes, computed=codes.new_zeros(rows, heads, length, 1, dtype=torch.float32))
    return Side(codes)


class StaticKVLayer(CacheLayerMixin):
    """It keeps every position, even behind a sliding window, so nothing is ever overwritten."""

    def __init__(self, key: Side, value: Side, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._key, self._value, self._window = key, value, window
        self.keys, self.values = key.codes, value.codes
        self.is_initialized, self.is_sliding = True, window is not None
        self.length = 0
        named = {"k": key.codes, "v": value.codes, "ks": key.computed, "vs": value.computed}
        self.tensors = {name: tensor for name, tensor in named.items() if tensor is not None}

    def row(self, row: int, padding: int) -> "StaticKVLayer":
        """An empty layer over one row's memory, from the end of its padding."""
        key, value = self._key.row(row, padding), self._value.row(row, padding)
        return StaticKVLayer(key, value, self._window)

    def read(self) -> dict[str, torch.Tensor]:
        """The first row as it is held, token first."""
        return {
            name: each[0, :, : self.length].transpose(0, 1) for name, each in self.tensors.items()
        }

    def write(self, tensors: Mapping[str, torch.Tensor], length: int) -> None:
        """Fill the first row's last positions before `length`."""
        self.length = length
        for name, held in self.read().items():
            held[length - len(tensors[name]) :] = tensors[name]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, count = len(key_states), key_states.shape[2]
        check_rows(rows, len(self._key.codes))
        start, stop = self.get_mask_sizes(count)[1], self.length + count
        self._key.put(key_states, self.length)
        self._value.put(value_states, self.length)
        self.length = stop
        # New tokens are read back too, so the result does not depend on where a hit ended.
        return (
            self._key.get(rows, start, stop, key_states.dtype),
            self._value.get(rows, start, stop, value_states.dtype),
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """A model asks this before its first layer runs, so this is where room is checked."""
        stop, room = self.length + query_length, self.get_max_length()
        if stop > room:
            raise CapacityError(stop, room, room, in_tokens=True)
        start = max(self.length - self._window + 1, 0) if self._window else 0
        return stop - start, start

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self._key.codes.shape[2]

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def reset(self) -> None:
        # Padding is masked, but an old NaN there would still get through.
        for tensor in self.tensors.values():
            tensor.zero_()
        self.length = 0

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        for tensor in self.tensors.values():
            used = tensor[:, :, : self.length].view(torch.uint8)  # Older torch cannot index fp8.
            used[: len(beam_idx)] = used[beam_idx.to(used.device)]


def check_rows(rows: int, most: int) -> None:
    if rows > most:
        raise ValueError(f"the batch has {rows} rows, with beams, but max_batch_size is {most}")
