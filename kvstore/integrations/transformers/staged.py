"""Every other cache goes through a TensorStore, by way of a few blocks of staging memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kvstore.config import CacheConfig
from kvstore.core.errors import UnavailableError
from kvstore.core.keys import read_keys
from kvstore.core.reach import ceil_div
from kvstore.core.spec import KVSpec, LayerGroup
from kvstore.engine.host_prefetch import Hit
from kvstore.engine.store import POOL_LAYOUT
from kvstore.engine.tensor_store import TensorStore
from kvstore.integrations.transformers.parts import KV, Part, Samples, State

_STAGED_TOKENS = 512


class Staged:
    """The parts of one kind and window form a layer group."""

    def __init__(
        self, spec: KVSpec, config: CacheConfig, name: str | None, samples: Samples, state_size: int
    ) -> None:
        self._size, self._state_keys = config.block_size, state_size // config.block_size
        self._num_blocks = max(_STAGED_TOKENS // self._size, 1)
        # Each tensor's staging blocks, as [block, token, ...] or for a state [1, ...].
        self._pages: dict[Part, dict[str, torch.Tensor]] = {}
        layers: list[list[torch.Tensor] | None] = [None] * spec.num_layers
        numbers, layouts = {}, {}
        kinds: dict[object, list[Part]] = defaultdict(list)
        for part, tensors in samples.items():
            # The store sees a layer with both KV and a state as two layers.
            number = numbers[part] = len(layers) if layers[part.layer] else part.layer
            with torch.inference_mode(False):
                registered, layouts[part] = self._allocate(part, tensors)
            layers[number : number + 1] = [registered]
            kinds[part.window if isinstance(part, KV) else State].append(part)
        self._groups = list(kinds.values())
        groups = [
            LayerGroup(
                layers=[numbers[part] for part in parts],
                layout="; ".join(dict.fromkeys(layouts[part] for part in parts)),
                recurrent=isinstance(parts[0], State),
                block_size=state_size if isinstance(parts[0], State) else None,
                sliding_window=parts[0].window if isinstance(parts[0], KV) else None,
            )
            for parts in self._groups
        ]
        spec = replace(spec, num_layers=len(layers), groups=groups)
        # No KV outlives a call, and `_save` sees to the call that is running.
        self.store = TensorStore(
            spec, config, name, layers=layers, layout=POOL_LAYOUT, on_forget=lambda _: 0
        )
        self._epoch = 0

    def begin_call(self) -> None:
        self._epoch = self.store._core.erasures.epoch

    def load(self, hit: Hit, cache: Any) -> None:
        length = hit.num_blocks * self._size
        for group, parts in enumerate(self._groups):
            positions = hit.positions(group)
            loaded = {
                part: {
                    name: page.new_empty(len(positions), *page.shape[1:])
                    for name, page in self._pages[part].items()
                }
                for part in parts
            }
            for batch in self._batches(positions):
                self.store.load(hit, range(len(batch)), group=group, start=batch.start).wait()
                place = slice(batch.start - positions.start, batch.stop - positions.start)
                for part, name, page in self._each_page(parts):
                    loaded[part][name][place] = page[: len(batch)]
            for part in parts:
                # Blocks join into tokens. A state's one block loses its dimension the same way.
                joined = {name: each.flatten(0, 1) for name, each in loaded.pop(part).items()}
                part.write(cache, joined, length)
        hit.release()

    def save(self, hit: Hit, keys: Sequence[bytes], cache: Any) -> None:
        """The KV that follows the hit. States have `stage_state` and `save_state`."""
        for group, parts in enumerate(self._groups):
            if isinstance(parts[0], State):
                continue
            held = {part: part.read(cache) for part in parts}
            dropped = int(cache.get_seq_length(parts[0].layer)) - len(held[parts[0]]["k"])
            first = max(hit.num_blocks, ceil_div(dropped, self._size))
            for batch in self._batches(range(first, len(keys))):
                place = slice(batch.start * self._size - dropped, batch.stop * self._size - dropped)
                for part, name, page in self._each_page(parts):
                    page[: len(batch)] = held[part][name][place].unflatten(0, (-1, self._size))
                self._save(keys[batch.start : batch.stop], len(batch), group)

    def stage_state(self, cache: Any) -> None:
        """Keep a copy of the present state, in place of the last."""
        for part, pages in self._pages.items():
            if isinstance(part, State):
                for name, state in part.read(cache).items():
                    pages[name][0] = state

    def save_state(self, keys: Sequence[bytes]) -> None:
        """Save the staged state, as the one that follows all of `keys`."""
        for group, parts in enumerate(self._groups):
            if isinstance(parts[0], State):
                self._save(keys[-self._state_keys :], 1, group)

    def _save(self, keys: Sequence[bytes], num_blocks: int, group: int) -> None:
        """It waits, since the staging blocks are about to be reused."""
        core = self.store._core
        with core.lock:
            if core.erasures.is_outdated(read_keys(keys)[0].tenant, self._epoch):
                return
            saving = self.store.save(keys, range(num_blocks), group=group)
        if not (saving.wait() or saving.cancel()):
            raise UnavailableError("the copy from the device hangs")

    def _allocate(
        self, part: Part, tensors: Mapping[str, torch.Tensor]
    ) -> tuple[list[torch.Tensor], str]:
        """The tensors to register, and their layout."""
        if isinstance(part, State):
            pages = {name: each.new_zeros(1, *each.shape) for name, each in tensors.items()}
            self._pages[part] = pages
            return list(pages.values()), ",".join(pages)
        blocks, key = self._num_blocks, tensors["k"]
        if [each.shape for each in tensors.values()] == [key.shape] * 2:
            # As in a Store's pool, so that the two share blocks.
            both = key.new_zeros(blocks, 2, self._size, *key.shape[1:])
            self._pages[part] = {"k": both[:, 0], "v": both[:, 1]}
            return [both], POOL_LAYOUT
        pages = {n: t.new_zeros(blocks, self._size, *t.shape[1:]) for n, t in tensors.items()}
        self._pages[part] = pages
        return list(pages.values()), f"{'+'.join(pages)},token,head,dim"

    def _each_page(self, parts: Sequence[Part]) -> Iterator[tuple[Part, str, torch.Tensor]]:
        return ((part, name, page) for part in parts for name, page in self._pages[part].items())

    def _batches(self, positions: range) -> Iterator[range]:
        step = self._num_blocks
        return (positions[start : start + step] for start in range(0, len(positions), step))
