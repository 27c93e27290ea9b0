"""Every setting, for engines and for the service. docs/configuration.md explains them."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from kvstore.config.sources import read_environment, read_yaml
from kvstore.core.address import Address
from kvstore.core.dtypes import CODES, cache_dtype_name
from kvstore.core.errors import ConfigError
from kvstore.core.fingerprint import fingerprint_files
from kvstore.core.keys import ALGORITHMS, DEFAULT_SEED
from kvstore.core.memory import memory_limit
from kvstore.core.policy.choice import POLICIES
from kvstore.core.text import format_size, parse_duration, parse_size, redact_url, suggest

DEFAULT_HOST_MEMORY = 1 << 30
_DEFAULT_CPU_POOL = 1 << 30
_DEFAULT_HOST_RATIO = 2.0
_REDIS_SCHEMES = ("redis://", "rediss://", "redis+sentinel://", "rediss+sentinel://", "unix://")

# vLLM's settings that have another name here.
_STAND_INS = {
    "kv_offloading_size": "host_memory",
    "kv_offloading_backend": "service or redis_url",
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


def _one_of(choices: Iterable[str]) -> BeforeValidator:
    def parse(value: object) -> str:
        if (text := str(value).strip().lower()) not in choices:
            raise ValueError(f"{value!r} is none of {', '.join(choices)}{suggest(text, choices)}")
        return text

    return BeforeValidator(parse)


def _matching(pattern: str, expected: str) -> BeforeValidator:
    def parse(value: object) -> str:
        if not re.fullmatch(pattern, text := str(value).strip()):
            raise ValueError(f"{value!r} is not {expected}")
        return text

    return BeforeValidator(parse)


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"a number is needed, not {value}")
    return value


def _offload_dtype(value: object) -> str:
    with suppress(ValueError):
        if (name := cache_dtype_name(value)) in ("auto", *CODES):
            return name
    raise ValueError(f"{value!r} is none of auto, which is lossless, {', '.join(CODES)}")


def _address(value: object) -> str:
    return str(Address.parse(str(value)))


def _addresses(value: Any) -> tuple[str, ...]:
    return tuple(map(_address, value if isinstance(value, list | tuple) else str(value).split(",")))


def _redis_url(url: str) -> str:
    if not url.startswith(_REDIS_SCHEMES):
        raise ValueError(f"{redact_url(url)!r} must start with one of {', '.join(_REDIS_SCHEMES)}")
    return url


Count = Annotated[int, BeforeValidator(_not_bool), Field(gt=0)]
Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, le=86400)]
Fraction = Annotated[float, BeforeValidator(_not_bool), Field(gt=0, le=1)]
AddressText = Annotated[str, BeforeValidator(_address)]
Label = Annotated[str, BeforeValidator(str)]


def _setting(default: Any, description: str, side: str, secret: bool = False) -> Any:
    """`side` says who reads it: the "engine", the "service" or "both"."""
    return Field(
        default, description=description, json_schema_extra={"side": side}, repr=not secret
    )


def _engine(default: Any, description: str) -> Any:
    return _setting(default, description, "engine")


def _service(default: Any, description: str) -> Any:
    return _setting(default, description, "service")


class CacheConfig(BaseModel):
    """Validated, immutable settings. `load` adds a YAML file and `KVSTORE_*` variables."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    block_size: Count = _engine(16, "Tokens in a block.")
    cache_dtype: Annotated[str, BeforeValidator(cache_dtype_name)] = _engine(
        "auto", "The device pool's dtype. `auto` is the model's."
    )
    offload_dtype: Annotated[str, BeforeValidator(_offload_dtype)] = _engine(
        "auto", "The dtype in host memory and Redis: `int8`, `fp8`, `fp8_e5m2`, or lossless."
    )
    kv_scales: Path | None = _engine(
        None, "Scales from `kvstore calibrate`, or a calibrated checkpoint's file or folder."
    )
    calculate_kv_scales: bool = _engine(False, "Compute scales as blocks are stored instead.")
    prefix_caching_hash_algo: Annotated[str, _one_of(ALGORITHMS)] = _engine(
        "sha256_cbor", "`sha256`, `sha256_cbor`, `xxhash` or `xxhash_cbor`."
    )
    hash_seed: Label = _engine(DEFAULT_SEED, "What the first block's hash is chained to.")
    generation: Annotated[int, BeforeValidator(_not_bool), Field(ge=0)] = _engine(
        0, "Raise it to leave all that is cached behind."
    )
    legacy_names: bool = _engine(
        False, "Name weights, adapters and quantized caches as the first release did."
    )
    enable_prefix_caching: bool = _engine(True, "If false, all misses and nothing is saved.")

    device: Annotated[str, _matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N")] = (
        _engine("auto", "Where the device pool lives. `auto` is CUDA if present, else the CPU.")
    )
    num_gpu_blocks_override: Count | None = _engine(None, "The device pool's size in blocks.")
    kv_cache_memory_bytes: Size | None = _engine(None, "The device pool's size in bytes.")
    gpu_memory_utilization: Fraction = _engine(
        0.9, "The pool fills the device up to this share. On the CPU, 1 GiB unless this is set."
    )
    device_hint_share: Fraction = _engine(
        0.25, "The share of the device pool that unused hints may take from cached blocks."
    )

    service: AddressText | None = _engine(
        None, "The node service to attach to. If unset, a private one is started."
    )
    require_service: bool = _engine(
        True, "Fail at start if the service is down. If false, miss until it is up."
    )
    service_timeout: Seconds = _setting(
        1.0, "The longest wait for the service's answer, and a lookup's default timeout.", "both"
    )
    prefetch_timeout: Seconds = _setting(5.0, "A prefetch's default timeout.", "both")

    host_memory: Size | None = _service(None, "The arena's size. `serve` defaults to 1 GiB.")
    host_memory_ratio: Annotated[float, Field(gt=0)] | None = _engine(
        None, "A private service's arena, as a multiple of the device pool. Defaults to 2."
    )
    eviction_policy: Annotated[str, _one_of(POLICIES)] = _service(
        "default", "`default` learns which chains come back. `lru` is the other."
    )
    hint_ttl: Seconds = _service(30.0, "How long blocks fetched on a hint stay pinned.")

    redis_url: Annotated[str, AfterValidator(_redis_url)] | None = _setting(
        None, "The remote tier. If unset, there are two tiers.", "service", secret=True
    )
    redis_password_file: Path | None = _service(None, "A file that holds Redis's password.")
    redis_sentinel_password_file: Path | None = _service(None, "The same for the Sentinels.")
    redis_key_prefix: Annotated[
        str, _matching(r"[^{}\x00-\x20]{1,128}", "1 to 128 characters without spaces or braces")
    ] = _service("kvstore", "What our Redis keys start with.")
    redis_ttl: Annotated[float, BeforeValidator(parse_duration), Field(le=10**9)] = _service(
        86400.0, "How long Redis keeps a block after its last use. 0 is forever."
    )
    redis_timeout: Seconds = _service(2.0, "The longest wait for a connection or for one value.")
    redis_connections: Annotated[Count, Field(le=64)] = _service(
        2, "Connections that read from each server at once. As many again write."
    )
    max_write_queue: Size | None = _service(
        None, "Bytes that may wait to be written to Redis. Defaults to a quarter of the arena."
    )
    drain_timeout: Seconds = _setting(10.0, "How long pending writes get at shutdown.", "both")

    listen: Annotated[tuple[str, ...], BeforeValidator(_addresses)] = _service(
        (), "Addresses to serve gRPC on. Defaults to a Unix socket for this user."
    )
    socket_mode: Annotated[str, _matching(r"0?6[06][06]", '"600", "660" or "666"')] = _service(
        "600", "Permissions of the Unix sockets. Whoever may open them can read the arena."
    )
    tls_cert_file: Path | None = _service(None, "The PEM certificate for TCP addresses.")
    tls_key_file: Path | None = _service(None, "Its private key.")
    tls_client_ca_file: Path | None = _service(None, "Require client certificates from this CA.")
    hint_token_file: Path | None = _service(None, "Tokens that may look up and prefetch.")
    data_token_file: Path | None = _service(None, "Tokens that may also put and get blocks.")
    admin_token_file: Path | None = _service(None, "Tokens that may do everything.")
    allow_unauthenticated: bool = _service(False, "Permit a non-local address without tokens.")
    require_salt: bool = _service(False, "Refuse requests that have no salt.")

    max_request_keys: Count = _service(1 << 18, "Blocks in one request.")
    max_message_size: Annotated[Size, Field(lt=1 << 31)] = _service(
        64 << 20, "Bytes in one gRPC message."
    )
    max_prefetches: Count = _service(4096, "Prefetches running or waiting at once.")
    max_pinned: Size | None = _service(
        None, "Bytes that hints and operators may pin. Defaults to half of the arena."
    )

    metrics_listen: AddressText | None = _service(None, "A host:port for metrics and `/healthz`.")
    trace_file: Path | None = _service(None, "Append requests to this file, for `kvstore plan`.")
    max_trace_size: Size = _service(1 << 30, "Recording stops when the file is this large.")
    log_format: Annotated[str, _one_of(("plain", "json"))] = _service("plain", "`plain` or `json`.")
    log_level: Annotated[str, _one_of(("debug", "info", "warning", "error"))] = _service(
        "info", "`debug`, `info`, `warning` or `error`."
    )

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
        if self.kv_scales and self.calculate_kv_scales:
            raise ValueError("set kv_scales or calculate_kv_scales, not both")
        if self.offload_dtype != "auto" and not (self.kv_scales or self.calculate_kv_scales):
            raise ValueError(
                f"offload_dtype {self.offload_dtype} needs scales: set calculate_kv_scales, or"
                " kv_scales to a file from `kvstore calibrate`"
            )
        if self.host_memory and self.host_memory_ratio:
            raise ValueError("set host_memory or host_memory_ratio, not both")
        if self.service and self.host_memory_ratio:
            raise ValueError(
                "host_memory_ratio sizes a private service: with service, give host_memory to"
                " `kvstore serve`"
            )
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise ValueError("tls_cert_file and tls_key_file are needed together")
        if self.tls_client_ca_file and not self.tls_cert_file:
            raise ValueError("tls_client_ca_file needs tls_cert_file and tls_key_file")
        if self.metrics_listen and Address.parse(self.metrics_listen).path:
            raise ValueError("metrics_listen must be host:port")
        for name in ("max_write_queue", "max_pinned"):
            if self.host_memory and (getattr(self, name) or 0) > self.host_memory:
                raise ValueError(f"{name} is over host_memory, {format_size(self.host_memory)}")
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
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    def metrics_info(self) -> dict[str, str]:
        """Every setting as a label string, without secrets."""
        values = dict(self) | {
            "redis_url": self.redis_url and redact_url(self.redis_url),
            "listen": ",".join(self.listen),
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


def private_host_memory(config: CacheConfig, pool_bytes: int) -> int:
    if config.host_memory:
        return config.host_memory
    if config.host_memory_ratio:
        return int(pool_bytes * config.host_memory_ratio)
    return min(int(pool_bytes * _DEFAULT_HOST_RATIO), memory_limit()[0] // 4)


def _explain(error: Any, kind: type[CacheConfig]) -> str:
    name = str(error["loc"][0]) if error["loc"] else ""
    if error["type"] == "extra_forbidden":
        if name in _STAND_INS:
            return f"{name} is not a setting here: use {_STAND_INS[name]}"
        return f"unknown setting {name!r}{suggest(name, kind.model_fields)}"
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    else:
        given = "" if name == "redis_url" else f", not {error['input']!r}"
        problem = error["msg"].replace("Input should", "it must") + given
    return f"{name}: {problem}" if name else problem
