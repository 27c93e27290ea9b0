"""Calibrated K and V scales, from our own file or a checkpoint. docs/format.md has the file."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch

from kvstore.core.dtypes import DTYPES, dtype_name
from kvstore.core.errors import ConfigError
from kvstore.core.spec import KVSpec
from kvstore.core.text import read_text
from kvstore_kernels.quantize import LEAST_SCALE, LIMITS

_FORMAT, _VERSION = "kvstore-scales", "1"
# The layer's number, then a name such as `k_scale`, `k_proj.k_scale` or `kv_cache_k_scale`.
_NAME = re.compile(r"(?:^|\.)(\d+)\.(?:[a-z_]+\.)*(?:kv_cache_)?(k|v|kv)_scale$")
_MAX_COUNT = 4096
_REMEDY = "make scales with `kvstore calibrate`, or set calculate_kv_scales"


@dataclass(frozen=True, eq=False)
class Scales:
    """`values` is float32 `[layer, K or V, head or 1, 1]`, for the whole model.

    A value is its code times its scale, for codes of `dtype`. `identity` has whichever of `model`,
    `num_layers`, `num_kv_heads` and `head_dim` the source states. `absent` are the layers that have
    no scales, as a hybrid's recurrent ones.
    """

    values: torch.Tensor
    dtype: str
    identity: Mapping[str, str]
    absent: frozenset[int] = frozenset()
    source: str = "kv_scales"

    def __post_init__(self) -> None:
        wrong = ~(self.values.isfinite() & (self.values >= LEAST_SCALE))
        if wrong.any():
            layer, side, *_ = place = wrong.nonzero()[0].tolist()
            raise ConfigError(
                f"{self.source}: layer {layer} has a {'KV'[side]} scale of"
                f" {self.values[tuple(place)]:g}, not a finite number above 0: {_REMEDY}"
            )

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """From `kvstore calibrate`'s file, or a calibrated checkpoint's file or folder."""
        path = Path(path).expanduser()
        try:
            found, metadata = _read(path)
            identity = metadata if metadata.get("format") == _FORMAT else _read_config(path)
            if identity.get("version", _VERSION) != _VERSION:
                raise ValueError(f"it is of version {identity['version']}: upgrade kvstore")
            dtype = dtype_name(identity.get("dtype"))
            _limit(dtype)
            values = _stack(found, identity)
        except ValueError as error:
            raise ConfigError(f"kv_scales {path}: {error}") from None
        names = ("model", "num_layers", "num_kv_heads", "head_dim")
        stated = {name: identity[name] for name in names if name in identity}
        absent = frozenset(range(len(values))) - {layer for layer, _ in found}
        return cls(values, dtype, stated, absent, f"kv_scales {path}")

    def save(self, path: str | PathLike[str]) -> None:
        from safetensors.torch import save

        tensors = {
            f"layers.{layer}.{side}_scale": scale[:, 0].clone()
            for layer, pair in enumerate(self.values)
            for side, scale in zip("kv", pair, strict=True)
            if layer not in self.absent
        }
        metadata = {"format": _FORMAT, "version": _VERSION, "dtype": self.dtype}
        Path(path).write_bytes(save(tensors, dict(self.identity) | metadata))

    @property
    def fingerprint(self) -> str:
        """Equal for equal scales, whatever file they came from."""
        digest = hashlib.sha256(f"{self.dtype} {list(self.values.shape)}".encode())
        digest.update(self.values.numpy().astype("<f4").tobytes())
        return digest.hexdigest()[:16]

    def for_spec(self, spec: KVSpec, dtype: object, layers: Sequence[int] = ()) -> torch.Tensor:
        """This rank's `[layer, K or V, head or 1, 1]`, for codes of `dtype`.

        `layers` picks some of the rank's. Raises ConfigError if the scales are another model's.
        """
        theirs = self.identity.get("model", spec.model)
        names = [*spec.model_names, spec.model]
        self._require(_base_name(theirs) in map(_base_name, names), theirs, names[0])
        if not (spec.num_kv_heads and spec.head_dim):
            raise ConfigError("kv_scales is checked against the spec's num_kv_heads and head_dim")
        size = self.identity.get("head_dim", str(spec.head_dim))
        self._require(size == str(spec.head_dim), f"heads of {size}", f"of {spec.head_dim}")
        first = self._first_layer(spec)
        numbers = [first + layer for layer in layers or range(spec.num_layers)]
        if missing := [n for n in numbers if n in self.absent or n >= len(self.values)]:
            raise ConfigError(f"{self.source} has none for layer {min(missing)}: {_REMEDY}")
        values, target = self.values[numbers][:, :, self._heads(spec)], dtype_name(dtype)
        if target == "int8" != self.dtype and (values == 1).any():
            # A scale that is far too large costs fp8 little precision, but ruins int8.
            raise ConfigError(f"{self.source} has placeholders of 1, no use to int8: {_REMEDY}")
        return (values * (_limit(self.dtype) / _limit(target))).clamp_(LEAST_SCALE, 1 / LEAST_SCALE)

    def _first_layer(self, spec: KVSpec) -> int:
        total, count = len(self.values), spec.num_layers
        first = spec.extra.get("first_layer", "0" if spec.pp_rank == 0 else "")
        is_last = spec.pp_rank == spec.pp_size - 1
        if not (first.isdecimal() or is_last):
            raise ConfigError(
                "pipeline stages differ in length, so a middle one cannot find its scales: give"
                ' KVSpec extra={"first_layer": "N"}'
            )
        start = int(first) if first.isdecimal() else total - count
        fits = start >= spec.pp_rank and (
            start + count == total if is_last else start + count < total
        )
        stage = f"{spec.pp_rank + 1}/{spec.pp_size}"
        self._require(fits, f"{total} layers", f"{count} in stage {stage}")
        return start

    def _heads(self, spec: KVSpec) -> slice:
        held, count = self.values.shape[2], spec.num_kv_heads or 0
        if held == 1 and "num_kv_heads" not in self.identity:
            return slice(None)
        total, ranks = int(self.identity.get("num_kv_heads", held)), spec.tp_size
        ranks = 1 if spec.tp_replicated else ranks
        # With fewer heads than ranks, neighbouring ranks hold the same head.
        fits = count * ranks == total or (count == 1 and ranks % total == 0)
        self._require(fits, f"{total} KV heads", f"{count} on each of {ranks} ranks")
        start = spec.tp_rank % ranks * total // ranks
        return slice(None) if held == 1 else slice(start, start + count)

    def _require(self, fits: bool, theirs: str, ours: str) -> None:
        if not fits:
            raise ConfigError(f"{self.source} is for {theirs}, not {ours}: {_REMEDY}")


def _base_name(model: str) -> str:
    """The last part of the path, so that a model's hub name and its folder compare equal."""
    return model.rstrip("/").rpartition("/")[2].lower()


def _limit(name: str) -> float:
    if (dtype := getattr(torch, DTYPES[name][0])) not in LIMITS:
        raise ValueError(f"scales are for int8, fp8_e4m3 or fp8_e5m2, not {name}")
    return LIMITS[dtype]


def _read(path: Path) -> tuple[dict[tuple[int, str], torch.Tensor], dict[str, str]]:
    """The scales by layer and side, and the metadata. Weights are not read."""
    from safetensors import SafetensorError, safe_open

    if not path.exists():
        raise ValueError("there is no such file or folder")
    found: dict[tuple[int, str], torch.Tensor] = {}
    metadata: dict[str, str] = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        try:
            with safe_open(file, "pt") as opened:
                metadata |= opened.metadata() or {}
                for match in filter(None, map(_NAME.search, opened.keys())):
                    for side in match[2]:
                        if (int(match[1]), side) in found:
                            raise ValueError(f"layer {match[1]} has two {side.upper()} scales")
                        found[int(match[1]), side] = opened.get_tensor(match.string).float()
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{file.name} is not a whole safetensors file ({error})") from None
    if not found:
        raise ValueError(f"it holds no k_scale or v_scale: {_REMEDY}")
    return found, metadata


def _read_config(path: Path) -> dict[str, str]:
    """What a checkpoint says of itself. Not its name, since its scales also fit its base model."""
    file = (path if path.is_dir() else path.parent) / "config.json"
    try:
        whole: Any = json.loads(read_text(file)) if file.exists() else {}
        config = whole | (whole.get("text_config") or {})
        scheme = (config.get("quantization_config") or {}).get("kv_cache_scheme")
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"config.json cannot be read ({error})") from None
    scheme = scheme if isinstance(scheme, dict) else {}
    kind = f"{scheme.get('type', 'float')}{scheme.get('num_bits', 8)}".lower()
    if kind not in ("int8", "float8") or scheme.get("symmetric") is False:
        raise ValueError(f"its kv_cache_scheme, {scheme}, is not symmetric 8-bit int or float")
    stated = {
        "dtype": "int8" if kind == "int8" else "fp8_e4m3",
        "num_layers": config.get("num_hidden_layers"),
        "num_kv_heads": config.get("num_key_value_heads"),
        "head_dim": config.get("head_dim"),
    }
    return {name: str(value) for name, value in stated.items() if value}


def _stack(found: dict[tuple[int, str], torch.Tensor], identity: Mapping[str, str]) -> torch.Tensor:
    # A checkpoint may have more layers than it states, for speculation.
    count = _count(identity, "num_layers", max(found)[0] + 1)
    most = max(scale.numel() for scale in found.values())
    heads = _count(identity, "num_kv_heads", most)
    values = torch.ones(count, 2, heads if most > 1 else 1, 1)
    for (layer, side), scale in found.items():
        if (layer, other := "v" if side == "k" else "k") not in found:
            raise ValueError(f"layer {layer} has no {other.upper()} scale")
        if scale.numel() not in (1, heads):
            raise ValueError(
                f"layer {layer} has {side.upper()} scales of shape {list(scale.shape)}, not one"
                " for the layer or one for each head"
            )
        values[layer : layer + 1, "kv".index(side)] = scale.reshape(-1, 1)
    return values


def _count(identity: Mapping[str, str], name: str, default: int) -> int:
    text = identity.get(name, str(default))
    if not (text.isdecimal() and 0 < int(text) <= _MAX_COUNT):
        raise ValueError(f"its {name} is {text!r}, not a whole number from 1 to {_MAX_COUNT}")
    return int(text)
