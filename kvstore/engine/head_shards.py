"""`store_tp_size`: a rank stores its heads as the ranks of that tensor-parallel size would."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvstore.core.errors import ConfigError
from kvstore.core.spec import KVSpec, LayerGroup
from kvstore.engine.page_order import PageOrder, tensors_of
from kvstore_kernels.pages import Layer


@dataclass(frozen=True)
class HeadShard:
    """`spec` is that of the rank that would hold just these tensors."""

    spec: KVSpec
    layers: Mapping[int, Layer]
    # So many neighbouring ranks hold the same bytes.
    replicas: int = 1


def shard_by_head(
    spec: KVSpec, group: LayerGroup, layers: Mapping[int, Layer], order: PageOrder, size: int | None
) -> list[HeadShard]:
    if spec.tp_replicated or group.tp_replicated:
        return [HeadShard(spec, layers, spec.tp_size)]
    if size is None:
        return [HeadShard(spec, layers)]
    try:
        if size % spec.tp_size:
            raise ValueError(f"the tensor-parallel size, {spec.tp_size}, does not divide it")
        if group.recurrent:
            raise ValueError("a recurrent state is not stored by head")
        return _cut(spec, layers, order, size)
    except ValueError as error:
        raise ConfigError(f"store_tp_size {size} cannot be used here, since {error}") from None


def _cut(spec: KVSpec, layers: Mapping[int, Layer], order: PageOrder, size: int) -> list[HeadShard]:
    if not order.head_dim_of:
        raise ValueError(order.unknown)
    dims = {number: order.head_dim_of(layer) for number, layer in layers.items()}
    heads = {number: tensors_of(layers[number])[0].shape[dim] for number, dim in dims.items()}
    if len(set(heads.values())) > 1:
        raise ValueError("the layers of a group differ in their KV heads")
    own = max(heads.values())
    total = order.total_heads or own * spec.tp_size
    replicas = max(spec.tp_size // total, 1)
    if own * spec.tp_size != total * replicas:
        raise ValueError(f"{spec.tp_size} ranks with {own} KV heads each do not hold {total}")
    if total % size and size % total:
        raise ValueError(f"the model's {total} KV heads cannot be shared out among so many")
    # A head is never cut, so one setting suits a fleet with small models too.
    size = min(size, total)
    width, first = total // size, spec.tp_rank // replicas * own
    shards = []
    for start in range(0, own, width):
        cut: dict[int, Layer] = {
            number: [each.narrow(dims[number], start, width) for each in tensors_of(layer)]
            for number, layer in layers.items()
        }
        rank, named_heads = (first + start) // width, spec.num_kv_heads and width
        shard_spec = replace(spec, tp_rank=rank, tp_size=size, num_kv_heads=named_heads)
        shards.append(HeadShard(shard_spec, cut, replicas))
    return shards
