"""An engine's tensors, sorted into layer groups. Each has its own namespace and kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from kvstore.config import CacheConfig, config_fields
from kvstore.engine.offload import Offload
from kvstore.spec import KVSpec, LayerGroup, group_fields, spec_fields
from kvstore_kernels.mover import Mover
from kvstore_kernels.pages import Layer, Pages
from kvstore_kernels.streams import streams_for

# An urgent copy waits for at most one batch of another, which takes about 10 ms. By device type.
_BATCH_BYTES = {"cpu": 128 << 20, "cuda": 512 << 20}


@dataclass(frozen=True)
class Group:
    """`layers` are the numbers of those that have KV of their own, in the order stored."""

    layers: tuple[int, ...]
    mover: Mover
    fields: Mapping[str, str]

    @property
    def batch_blocks(self) -> int:
        pages = self.mover.pages
        return max(_BATCH_BYTES[pages.device.type] // pages.block_bytes, 1)

    @property
    def pool_bytes(self) -> int:
        return self.mover.pages.num_blocks * self.mover.pages.block_bytes


def make_groups(
    spec: KVSpec,
    config: CacheConfig,
    layers: Sequence[Layer | None],
    layout: str,
    block_dim: int = 0,
) -> list[Group]:
    if len(layers) != spec.num_layers:
        raise ValueError(f"the spec has {spec.num_layers} layers, but got {len(layers)}")
    groups = spec.groups or [LayerGroup(layers=range(spec.num_layers))]
    grouped = {number for group in groups for number in group.layers}
    stored = {_place(layers[number]) for number in grouped}
    for number, layer in enumerate(layers):
        if layer is not None and number not in grouped and _place(layer) not in stored:
            raise ValueError(f"layer {number} has tensors of its own, but is in no group")
    offload = Offload(spec, config)
    owners = [_own_layers(group, layers) for group in groups]
    all_pages = [Pages(list(own.values()), block_dim) for own in owners]
    streams, made = streams_for(all_pages), []
    for group, own, pages in zip(groups, owners, all_pages, strict=True):
        own_layout = group.layout or layout
        mover = Mover(pages, offload.codec(group, own, own_layout, block_dim), streams)
        made.append(_make_group(spec, config, group, tuple(own), mover, own_layout, offload))
    offload.announce()
    return made


def _own_layers(group: LayerGroup, layers: Sequence[Layer | None]) -> dict[int, Layer]:
    """By number. Of layers that share their KV, only the first."""
    own: dict[object, tuple[int, Layer]] = {}
    for number in group.layers:
        if (layer := layers[number]) is not None:
            own.setdefault(_place(layer), (number, layer))
    return dict(own.values())


def _make_group(
    spec: KVSpec,
    config: CacheConfig,
    group: LayerGroup,
    numbers: tuple[int, ...],
    mover: Mover,
    layout: str,
    offload: Offload,
) -> Group:
    stored = offload.fields | {
        "cache_dtype": spec.dtype if config.cache_dtype == "auto" else config.cache_dtype,
        "layout": layout,
        "pages": mover.pages.description,
        "block_bytes": str(mover.stored_bytes),
    }
    if len(numbers) < spec.num_layers:
        stored["layers"] = ",".join(map(str, numbers))
    shape = spec_fields(spec, group) | group_fields(group, config.block_size)
    return Group(numbers, mover, shape | config_fields(config) | stored)


def _place(layer: Layer | None) -> object:
    """Equal for layers that share their KV."""
    tensors = layer if isinstance(layer, Sequence) else [layer]
    return tuple(
        (each.data_ptr(), each.shape, each.stride())
        if isinstance(each, torch.Tensor) and each.layout == torch.strided
        else id(each)
        for each in tensors
    )
