"""Decides whether a layer group is quantized on its way to the host, and how."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from kvstore.config import CacheConfig
from kvstore.core.dtypes import DTYPES
from kvstore.core.errors import ConfigError
from kvstore.core.spec import KVSpec
from kvstore.engine.head_shards import HeadShard
from kvstore.engine.page_order import PageOrder, runs_of, tensors_of
from kvstore.engine.scales import Scales
from kvstore_kernels.codec import Codec
from kvstore_kernels.pages import Layer

log = logging.getLogger(__name__)


class Offload:
    """`fields` go into every group's namespace.

    That includes recurrent state. It is stored exactly, but may be computed from a lossy prefix.
    """

    def __init__(self, spec: KVSpec, config: CacheConfig, attention: Sequence[Layer]) -> None:
        self._spec, self._config, self._has_16_bits = spec, config, _has_16_bits(attention)
        self._scales = None
        self.fields: dict[str, str] = {}
        if config.offload_dtype != "auto" and attention:
            self._scales = Scales.load(config.kv_scales) if config.kv_scales else None
            self.fields = {
                "offload_dtype": config.offload_dtype,
                "offload_scales": self._scales.fingerprint if self._scales else "computed",
            }

    def codec(self, shard: HeadShard, order: PageOrder, block_dim: int) -> Codec | None:
        """For a shard of attention layers."""
        config, layers = self._config, shard.layers.values()
        # An index cache, say, is 8-bit already.
        if not self.fields or (self._has_16_bits and not _has_16_bits(layers)):
            return None
        try:
            if config.cache_dtype not in ("auto", "float16", "bfloat16"):
                raise ValueError(f"the pool is {config.cache_dtype}, not float16 or bfloat16")
            if self._scales and not order.halves_of:
                raise ValueError(f"kv_scales are for each head's K and V, and {order.unknown}")
            cut = order.halves_of or partial(runs_of, block_dim=block_dim)
            by_layer = list(map(cut, layers))
            if len(set(map(len, by_layer))) > 1:
                raise ValueError("the layers of a group differ in shape or dtype")
            halves, per_layer = [page for pages in by_layer for page in pages], len(by_layer[0])
            scales = self._scales_for(shard, order, halves[0], per_layer)
            return Codec(halves, getattr(torch, DTYPES[config.offload_dtype][0]), scales, per_layer)
        except ConfigError:
            raise
        except ValueError as error:
            needs_order = self._scales and not order.halves_of
            remedy = "set calculate_kv_scales instead" if needs_order else "leave it at auto"
            raise ConfigError(
                f"offload_dtype {config.offload_dtype} cannot be used here, since {error}: {remedy}"
            ) from None

    def _scales_for(
        self, shard: HeadShard, order: PageOrder, half: torch.Tensor, per_layer: int
    ) -> torch.Tensor | None:
        if not (given := self._scales):
            return None
        spec, layers = shard.spec, list(shard.layers)
        if order.model_layers:
            numbers, depth = order.model_layers
            heads, head_dim = half.shape[2:]
            spec = replace(spec, num_layers=depth, pp_rank=0, pp_size=1, groups=())
            spec = replace(spec, num_kv_heads=heads, head_dim=head_dim)
            layers = [numbers[number] for number in layers]
        scales = given.for_spec(spec, self._config.offload_dtype, layers)
        return scales.repeat(1, per_layer // 2, 1, 1).flatten(0, 1)[..., 0]

    def warn_if_lossy(self) -> None:
        spec, config = self._spec, self._config
        model = next(iter(spec.model_names), spec.model)
        if self.fields:
            scales = f"the scales in {config.kv_scales}" if config.kv_scales else "computed scales"
            _once(
                f"host memory and the tiers below it hold {config.offload_dtype} with {scales}",
                model,
            )
        narrow = config.cache_dtype not in ("auto", "float32", spec.dtype)
        if narrow and DTYPES[spec.dtype][1] > 1:
            _once(f"the pool holds {config.cache_dtype}, not {spec.dtype}", model)


def _has_16_bits(layers: Iterable[Layer]) -> bool:
    dtypes = (tensor.dtype for layer in layers for tensor in tensors_of(layer))
    return any(dtype in (torch.float16, torch.bfloat16) for dtype in dtypes)


@cache
def _once(choice: str, model: str) -> None:
    log.warning("the KV of %s is lossy: %s", model, choice)
