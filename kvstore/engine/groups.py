"""An engine's tensors, sorted into layer groups. Each has its own namespace and kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from kvstore.config import CacheConfig, config_fields
from kvstore.core.dtypes import DTYPES
from kvstore.core.spec import KVSpec, LayerGroup, group_fields, spec_fields
from kvstore.engine.head_shards import shard_by_head
from kvstore.engine.offload import Offload
from kvstore.engine.page_order import PageOrder, named_order
from kvstore_kernels.mover import Mover
from kvstore_kernels.pages import Layer, Pages
from kvstore_kernels.streams import streams_for

# An urgent copy waits for at most one batch of another, which takes about 10 ms. By device type.
_BATCH_BYTES = {"cpu": 128 << 20, "cuda": 512 << 20}


@dataclass(frozen=True)
class Group:
    """What one namespace stores: layer group `number`, or with `store_tp_size` some of its heads.

    `layers` are the numbers of those that have KV of their own, in the order stored.
    """

    number: int
    layers: tuple[int, ...]
    mover: Mover
    fields: Mapping[str, str]
    # The same KV's earlier name, if it had another.
    former: Mapping[str, str] | None
    # So many neighbouring tensor-parallel ranks hold the same bytes.
    replicas: int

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
    orders: Sequence[PageOrder] = (),
) -> list[Group]:
    """`orders` has one for each layer group, where the layouts' names do not tell."""
    if len(layers) != spec.num_layers:
        raise ValueError(f"the spec has {spec.num_layers} layers, but got {len(layers)}")
    groups = spec.groups or [LayerGroup(layers=range(spec.num_layers))]
    grouped = {number for group in groups for number in group.layers}
    stored = {_place(layers[number]) for number in grouped}
    for number, layer in enumerate(layers):
        if layer is not None and number not in grouped and _place(layer) not in stored:
            raise ValueError(f"layer {number} has tensors of its own, but is in no group")
    owners = [_own_layers(group, layers) for group in groups]
    for own in owners:  # It checks the tensors.
        Pages(list(own.values()), block_dim)
    size, is_cut = config.block_size, bool(config.store_tp_size)
    orders = orders or [
        named_order(spec, each.layout or layout, block_dim, each.block_size or size, is_cut)
        for each in groups
    ]
    shards = [
        (number, shard, Pages(list(shard.layers.values()), block_dim))
        for number, (group, own, order) in enumerate(zip(groups, owners, orders, strict=True))
        for shard in shard_by_head(spec, group, own, order, config.store_tp_size)
    ]
    attention = [shard for number, shard, _ in shards if not groups[number].recurrent]
    offload = Offload(spec, config, [layer for each in attention for layer in each.layers.values()])
    streams, made = streams_for([pages for _, _, pages in shards]), []
    for number, shard, pages in shards:
        group, own = groups[number], dict(shard.layers)
        codec = None if group.recurrent else offload.codec(shard, orders[number], block_dim)
        mover = Mover(pages, codec, streams)
        fields = offload.fields | {
            "cache_dtype": spec.dtype if config.cache_dtype == "auto" else config.cache_dtype,
            "layout": group.layout or layout,
            "pages": pages.description,
            "block_bytes": str(mover.stored_bytes),
        }
        if codec and not orders[number].halves_of:
            fields["offload_run"] = str(codec.head_dim)
        if len(own) < spec.num_layers:
            fields["layers"] = ",".join(map(str, own))
        gpu = None if config.legacy_names else describe_gpu(pages.device)
        if gpu and _is_opaque(config, next(iter(own.values()))):
            fields["gpu"] = gpu
        fields = group_fields(group, config.block_size) | config_fields(config) | fields
        released = spec_fields(shard.spec, group, as_released=True) | fields
        fields = spec_fields(shard.spec, group, as_released=config.legacy_names) | fields
        former = released | dict(spec.formerly)
        is_renamed = config.read_former_names and former != fields
        made.append(
            Group(number, tuple(own), mover, fields, former if is_renamed else None, shard.replicas)
        )
    offload.warn_if_lossy()
    return made


def describe_gpu(device: torch.device) -> str | None:
    """An engine's quantized format depends on it: "fp8" differs between AMD and NVIDIA."""
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return f"{'rocm' if torch.version.hip else 'cuda'} {major}.{minor}"


def _is_opaque(config: CacheConfig, layer: Layer) -> bool:
    """Whether the engine quantizes in a way that its tensors' dtype does not spell out."""
    if config.cache_dtype not in DTYPES:
        return config.cache_dtype != "auto"
    codes = layer if isinstance(layer, torch.Tensor) else layer[0]
    return config.cache_dtype.startswith("fp8") and not codes.is_floating_point()


def _own_layers(group: LayerGroup, layers: Sequence[Layer | None]) -> dict[int, Layer]:
    """By number. Of layers that share their KV, only the first."""
    own: dict[object, tuple[int, Layer]] = {}
    for number in group.layers:
        if (layer := layers[number]) is not None:
            own.setdefault(_place(layer), (number, layer))
    return dict(own.values())


def _place(layer: Layer | None) -> object:
    """Equal for layers that share their KV."""
    tensors = layer if isinstance(layer, Sequence) else [layer]
    return tuple(
        (each.data_ptr(), each.shape, each.stride())
        if isinstance(each, torch.Tensor) and each.layout == torch.strided
        else id(each)
        for each in tensors
    )
