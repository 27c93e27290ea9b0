"""Every setting, for engines and for the service. docs/configuration.md explains them."""

import hashlib
import json
import os
from collections.abc import Callable
from os import PathLike
from typing import Any, Self

from pydantic import ConfigDict, PrivateAttr, ValidationError, model_validator

from kvstore.config.engine import AttachSettings, BlockSettings, PoolSettings
from kvstore.config.server import AccessSettings, LimitSettings, ReportSettings
from kvstore.config.sources import read_environment, read_yaml
from kvstore.config.tiers import DiskSettings, HostSettings, RedisSettings
from kvstore.core.errors import ConfigError
from kvstore.core.fingerprint import fingerprint_files
from kvstore.core.memory import memory_limit
from kvstore.core.text import format_size, redact_url, suggest

DEFAULT_HOST_MEMORY = 1 << 30
_DEFAULT_CPU_POOL = 1 << 30
_DEFAULT_HOST_RATIO = 2.0

_MISPLACED_SHARES = {("tenant_share", "float_parsing"), ("tenant_share", "float_type")}

# vLLM's settings that have another name here.
_STAND_INS = {
    "kv_offloading_size": "host_memory",
    "kv_offloading_backend": "service, disk_path or redis_url",
    "cpu_kvcache_space_bytes": "kv_cache_memory_bytes",
    "kv_cache_dtype": "cache_dtype",
    "num_gpu_blocks": "num_gpu_blocks_override",
    "num_cpu_blocks": "host_memory",
    "sliding_window": "KVSpec's groups, with LayerGroup(sliding_window=...)",
    "is_attention_free": "KVSpec's groups, with LayerGroup(recurrent=True)",
    "mamba_cache_mode": "KVSpec's groups, with LayerGroup(recurrent=True)",
    "mamba_block_size": "KVSpec's groups, with LayerGroup(recurrent=True, block_size=...)",
    "kv_sharing_fast_prefill": "None among TensorStore's layers, for each that shares its KV",
}


# pydantic lists the last base's settings first.
class CacheConfig(
    ReportSettings,
    LimitSettings,
    AccessSettings,
    RedisSettings,
    DiskSettings,
    HostSettings,
    AttachSettings,
    PoolSettings,
    BlockSettings,
):
    """Validated, immutable settings. `load` adds a YAML file and `KVSTORE_*` variables."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    _num_gpu_blocks: int | None = PrivateAttr(None)
    _num_cpu_blocks: int | None = PrivateAttr(None)

    def __init__(self, **settings: Any) -> None:
        given = {
            name: value
            for name, value in settings.items()
            if value is not None or name not in type(self).model_fields
        }
        try:
            super().__init__(**given)
        except ValidationError as error:
            # Not chained: pydantic's own message quotes the input, which may hold a password.
            raise ConfigError(
                "; ".join(_explain(each, type(self)) for each in error.errors())
            ) from None

    @classmethod
    def load(cls, path: str | PathLike[str] | None = None, /, **settings: Any) -> Self:
        """Arguments override `KVSTORE_*` variables, which override the YAML file.

        With no path, the file is the one that `KVSTORE_CONFIG` names, if any.
        """
        path = path or os.environ.get("KVSTORE_CONFIG")
        from_file = read_yaml(path) if path else {}
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(**from_file | read_environment(cls.model_fields) | given)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.host_memory and self.host_memory_ratio:
            raise ValueError("set host_memory or host_memory_ratio, not both")
        if self.service and self.host_memory_ratio:
            raise ValueError(
                "host_memory_ratio applies only to a private service, but service is set:"
                " remove it, and give --host-memory to `kvstore serve`"
            )
        for name in ("max_write_queue", "max_pinned"):
            if self.host_memory and (getattr(self, name) or 0) > self.host_memory:
                raise ValueError(
                    f"{name} may not exceed host_memory, which is {format_size(self.host_memory)}"
                )
        return self

    @property
    def user_specified_block_size(self) -> bool:
        return "block_size" in self.model_fields_set

    @property
    def num_gpu_blocks(self) -> int | None:
        """Blocks in the device pool. Known on `store.config`, or from the override."""
        return self._num_gpu_blocks or self.num_gpu_blocks_override

    @property
    def num_cpu_blocks(self) -> int | None:
        """Blocks of this model that the arena can hold. Known on `store.config`."""
        return self._num_cpu_blocks

    def compute_hash(self) -> str:
        """A fingerprint of the settings that change stored bytes, and of no others."""
        fields = config_fields(self)
        if self.offload_dtype != "auto":
            scales = self.kv_scales and (fingerprint_files(self.kv_scales) or str(self.kv_scales))
            fields |= {"offload_dtype": self.offload_dtype, "scales": scales or "computed"}
        if self.legacy_names:
            fields["legacy_names"] = "true"
        if self.store_tp_size:
            fields["store_tp_size"] = str(self.store_tp_size)
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    def metrics_info(self) -> dict[str, str]:
        """Every setting as a label string, without secrets."""
        values = dict(self) | {
            "redis_url": self.redis_url and redact_url(self.redis_url),
            "listen": ",".join(self.listen),
            "disk_path": ",".join(map(str, self.disk_path)),
            "num_gpu_blocks": self.num_gpu_blocks,
            "num_cpu_blocks": self.num_cpu_blocks,
        }
        return {name: str(value) for name, value in values.items()}


def settings_of(*sides: str) -> list[str]:
    """The names of the settings that these sides read."""
    return [
        name
        for name, field in CacheConfig.model_fields.items()
        if field.json_schema_extra in [{"side": side} for side in sides]
    ]


def config_fields(config: CacheConfig) -> dict[str, str]:
    """The config's part of a namespace."""
    return {
        "block_size": str(config.block_size),
        "cache_dtype": config.cache_dtype,
        "hash_algo": config.prefix_caching_hash_algo,
        "hash_seed": config.hash_seed,
        "generation": str(config.generation),
    }


def with_block_counts(config: CacheConfig, device: int, host: int | None) -> CacheConfig:
    derived = config.model_copy()
    derived._num_gpu_blocks, derived._num_cpu_blocks = device, host
    return derived


def device_blocks(
    config: CacheConfig, block_bytes: int, cuda_memory: Callable[[], tuple[int, int]] | None
) -> int:
    """The device pool's size. `cuda_memory` gives free and total bytes, and is None on a CPU."""
    free, total = cuda_memory() if cuda_memory else (memory_limit()[0],) * 2
    if config.num_gpu_blocks_override:
        setting, budget = "num_gpu_blocks_override", config.num_gpu_blocks_override * block_bytes
    elif config.kv_cache_memory_bytes:
        setting, budget = "kv_cache_memory_bytes", config.kv_cache_memory_bytes
    elif cuda_memory or "gpu_memory_utilization" in config.model_fields_set:
        setting = "gpu_memory_utilization"
        budget = max(int(total * config.gpu_memory_utilization) - (total - free), 0)
    else:
        setting, budget = "kv_cache_memory_bytes", min(_DEFAULT_CPU_POOL, total // 4)
    if not block_bytes <= budget <= free:
        raise ConfigError(
            f"{setting} makes a device pool of {format_size(budget)}, but it must lie between one"
            f" block, {format_size(block_bytes)}, and the free memory, {format_size(free)}"
        )
    return budget // block_bytes


def private_host_memory(config: CacheConfig, pool_bytes: int, replicas: int = 1) -> int:
    """`replicas` is how many such engines share the machine."""
    if config.host_memory:
        return config.host_memory
    if config.host_memory_ratio:
        return int(pool_bytes * config.host_memory_ratio)
    return min(int(pool_bytes * _DEFAULT_HOST_RATIO), memory_limit()[0] // 4 // replicas)


def _explain(error: Any, kind: type[CacheConfig]) -> str:
    name = str(error["loc"][0]) if error["loc"] else ""
    if error["type"] == "extra_forbidden":
        if name in _STAND_INS:
            return f"{name} is not a setting here: use {_STAND_INS[name]}"
        return f"unknown setting {name!r}{suggest(name, kind.model_fields)}"
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    else:
        # A password, or shares by salt under the wrong one of two similar names.
        secret = name == "redis_url" or (name, error["type"]) in _MISPLACED_SHARES
        given = "" if secret else f", not {error['input']!r}"
        is_time = name.endswith(("_ttl", "_timeout")) and error["type"] == "less_than_equal"
        problem = error["msg"].replace("Input should", "it must") + " seconds" * is_time + given
    return f"{name}: {problem}" if name else problem
