"""A preallocated cache for `generate`, in the model's dtype or a smaller one."""

from os import PathLike
from typing import Any

import torch
from transformers.cache_utils import Cache

from kvstore.config import CacheConfig
from kvstore.core.dtypes import CODES, DTYPES, cache_dtype_name
from kvstore.core.errors import ConfigError
from kvstore.engine.offload import Offload
from kvstore.engine.scales import Scales
from kvstore.integrations.transformers.parts import KV, EmptyLayer, describe, find_parts
from kvstore.integrations.transformers.static_layer import StaticKVLayer, allocate

_DTYPES = ("auto", "float32", "float16", "bfloat16", *CODES)


class StaticKVCache(Cache):
    """KV for `max_batch_size` rows of `max_cache_len` tokens, allocated once, here.

    An 8-bit `kv_cache_dtype` needs `kv_scales`, the path of calibrated scales, or
    `calculate_kv_scales`. Pass it to `CachedModel`, or to `generate` with `stop_when_full`.
    """

    def __init__(
        self,
        model: Any,
        *,
        max_batch_size: int,
        max_cache_len: int,
        kv_cache_dtype: str | torch.dtype = "auto",
        kv_scales: str | PathLike[str] | None = None,
        calculate_kv_scales: bool = False,
    ) -> None:
        for setting, count in ("max_batch_size", max_batch_size), ("max_cache_len", max_cache_len):
            if type(count) is not int or count < 1:
                raise ConfigError(f"{setting} must be a positive integer, not {count!r}")
        name = _check_dtype(kv_cache_dtype, kv_scales is not None, calculate_kv_scales)
        samples = find_parts(model)
        spec = describe(model, samples, revision="any")
        self.kv_cache_dtype: str = spec.dtype if name == "auto" else name
        self._model, self._rows = model, max_batch_size
        layers: list[Any] = [EmptyLayer() for _ in range(spec.num_layers)]
        # What tells these codes from others of their dtype, in a namespace.
        self._scales = {"kv_scales": "computed"} if calculate_kv_scales else {}
        fixed: dict[int, Any] = {part.layer: (None, None) for part in samples}
        if kv_scales is not None:
            if not spec.head_dim:
                raise ConfigError("kv_scales needs K and V of one shape: set calculate_kv_scales")
            scales = Scales.load(kv_scales)
            fixed = dict(zip(fixed, scales.for_spec(spec, name, list(fixed)), strict=True))
            self._scales = {"kv_scales": scales.fingerprint}
        dtype = getattr(torch, DTYPES[self.kv_cache_dtype][0])
        for part, tensors in samples.items():
            if not isinstance(part, KV) or tensors.keys() != {"k", "v"}:
                raise ValueError(
                    f"layer {part.layer} has a recurrent state or an index, which a static cache"
                    " cannot hold: use CachedModel without one"
                )
            with torch.inference_mode(False):
                key, value = (
                    allocate(tensors[side], max_batch_size, max_cache_len, dtype, scale)
                    for side, scale in zip("kv", fixed[part.layer], strict=True)
                )
            layers[part.layer] = StaticKVLayer(key, value, part.window)
        super().__init__(layers=layers)
        self._held = [layer for layer in layers if isinstance(layer, StaticKVLayer)]
        # The same warning as a store's, so a lossy dtype is logged once, with or without a store.
        Offload(spec, CacheConfig(cache_dtype=name), ()).warn_if_lossy()

    @property
    def nbytes(self) -> int:
        """Its memory, with computed scales."""
        return sum(each.nbytes for layer in self._held for each in layer.tensors.values())

    def stop_when_full(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """A stopping criterion. The newest token has no KV yet, so it is kept beyond the limit."""
        full = self._held[0].length >= self.get_max_length()
        return torch.full((len(input_ids),), full, device=input_ids.device)

    def _row(self, row: int, padding: int) -> Cache:
        """An empty cache of one unpadded row, over this one's memory."""
        return Cache(
            [each.row(row, padding) if each in self._held else each for each in self.layers]
        )


def set_length(cache: Cache, length: int) -> None:
    """A static cache and its rows share memory but not lengths, so each must be told its own."""
    for layer in cache.layers:
        if isinstance(layer, StaticKVLayer):
            layer.length = length


def _check_dtype(dtype: object, calibrated: bool, computed: bool) -> str:
    try:
        name = cache_dtype_name(dtype)
    except ValueError:
        name = ""  # Its message offers more dtypes than this cache can hold.
    if name not in _DTYPES:
        raise ConfigError(f"kv_cache_dtype {dtype!r} is none of {', '.join(_DTYPES)}")
    if name in CODES and calibrated == bool(computed):
        raise ConfigError(
            f"kv_cache_dtype {name} needs scales of one kind: set calculate_kv_scales, or"
            " kv_scales to a file from `kvstore calibrate`"
        )
    if name not in CODES and (calibrated or computed):
        raise ConfigError(f"scales are for a kv_cache_dtype of {', '.join(CODES)}, not {name}")
    return name
