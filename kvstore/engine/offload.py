"""Decides whether a layer group is quantized on its way to the host, and how."""

import logging
from collections.abc import Mapping
from functools import cache

import torch

from kvstore.config import CacheConfig
from kvstore.core.dtypes import DTYPES
from kvstore.core.errors import ConfigError
from kvstore.core.spec import KVSpec, LayerGroup
from kvstore.engine.scales import Scales
from kvstore_kernels.codec import Codec
from kvstore_kernels.pages import Layer

log = logging.getLogger(__name__)

_AXES = ["kv", "token", "head", "dim"]


class Offload:
    """`fields` go into every group's namespace.

    That includes recurrent state. It is stored exactly, but may be computed from a lossy prefix.
    """

    def __init__(self, spec: KVSpec, config: CacheConfig) -> None:
        self._spec, self._config = spec, config
        self._scales = None
        self.fields: dict[str, str] = {}
        has_attention = not spec.groups or not all(group.recurrent for group in spec.groups)
        if config.offload_dtype != "auto" and has_attention:
            self._scales = Scales.load(config.kv_scales) if config.kv_scales else None
            self.fields = {
                "offload_dtype": config.offload_dtype,
                "offload_scales": self._scales.fingerprint if self._scales else "computed",
            }

    def codec(
        self, group: LayerGroup, layers: Mapping[int, Layer], layout: str, block_dim: int
    ) -> Codec | None:
        """For the group's layers that have KV of their own, by number."""
        spec, config = self._spec, self._config
        if not self.fields or group.recurrent:
            return None
        given = self._scales
        scales = given.for_spec(spec, config.offload_dtype, list(layers)) if given else None
        sizes = [2, group.block_size or config.block_size, spec.num_kv_heads, spec.head_dim]
        try:
            if config.cache_dtype not in ("auto", "float16", "bfloat16"):
                raise ValueError(f"the pool is {config.cache_dtype}, not float16 or bfloat16")
            return Codec(
                [kv for layer in layers.values() for kv in _split(layer, layout, block_dim, sizes)],
                getattr(torch, DTYPES[config.offload_dtype][0]),
                None if scales is None else scales.flatten(0, 1)[..., 0],
            )
        except ValueError as error:
            raise ConfigError(
                f"offload_dtype {config.offload_dtype} cannot be used here, since {error}: leave"
                " it at auto"
            ) from None

    def warn_if_lossy(self) -> None:
        spec, config = self._spec, self._config
        if self.fields:
            scales = f"the scales in {config.kv_scales}" if config.kv_scales else "computed scales"
            _once(
                f"host memory and the tiers below it hold {config.offload_dtype} with {scales}",
                spec.model,
            )
        narrow = config.cache_dtype not in ("auto", "float32", spec.dtype)
        if narrow and DTYPES[spec.dtype][1] > 1:
            _once(f"the pool holds {config.cache_dtype}, not {spec.dtype}", spec.model)


def _split(
    layer: Layer, layout: str, block_dim: int, sizes: list[int | None]
) -> list[torch.Tensor]:
    """K and V as `[block, token, head, dim]`. The layout decides, and the sizes only confirm."""
    names = [name.strip() for name in layout.split(",")]
    if sorted(names) != sorted(_AXES):
        raise ValueError(f"the layout {layout!r} is not {','.join(_AXES)} in some order")
    tensors = [layer] if isinstance(layer, torch.Tensor) else list(layer)
    parts = [tensor.movedim(block_dim, 0) for tensor in tensors]
    if len(parts) == 1 and parts[0].dim() == 5:
        parts = list(parts[0].unbind(1 + names.index("kv")))
    elif names[0] != "kv":
        parts = []
    names.remove("kv")
    order = [0, *(1 + names.index(name) for name in _AXES[1:])]
    halves = [part.permute(order) for part in parts if part.dim() == 4]
    found = [len(parts), *halves[0].shape[1:]] if halves and len(halves) == len(parts) else []
    if not found or any(size not in (None, real) for size, real in zip(sizes, found, strict=True)):
        expected = ", ".join(f"{a}={size}" for a, size in zip(_AXES, sizes, strict=True) if size)
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
        raise ValueError(f"a layer of shape {shapes} is not blocks of {layout} with {expected}")
    return halves


@cache
def _once(choice: str, model: str) -> None:
    log.warning("the KV of %s is lossy: %s", model, choice)
