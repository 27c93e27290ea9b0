"""What an engine stores, its device pool, and how it attaches to a service."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from kvstore.config.fields import (
    AddressText,
    Count,
    Fraction,
    Label,
    Seconds,
    Size,
    for_engine,
    matching,
    not_bool,
    one_of,
    setting,
)
from kvstore.core.dtypes import CODES, cache_dtype_name
from kvstore.core.keys import ALGORITHM_NAMES, DEFAULT_SEED


def _offload_dtype(value: object) -> str:
    with suppress(ValueError):
        if (name := cache_dtype_name(value)) in ("auto", *CODES):
            return name
    raise ValueError(f"{value!r} is none of auto, which is lossless, {', '.join(CODES)}")


class BlockSettings(BaseModel):
    block_size: Count = for_engine(16, "The number of tokens in a block.")
    cache_dtype: Annotated[str, BeforeValidator(cache_dtype_name)] = for_engine(
        "auto", "The dtype of the KV cache on the GPU. `auto` is the model's dtype."
    )
    offload_dtype: Annotated[str, BeforeValidator(_offload_dtype)] = for_engine(
        "auto",
        "The dtype in host memory, on disk and in Redis: `int8`, `fp8` or `fp8_e5m2`. `auto` is"
        " lossless.",
    )
    kv_scales: Path | None = for_engine(
        None,
        "Scales for `offload_dtype`: a file from `kvstore calibrate`, or a calibrated"
        " checkpoint's file or folder.",
    )
    calculate_kv_scales: bool = for_engine(
        False, "Compute scales as blocks are stored, instead of reading `kv_scales`."
    )
    prefix_caching_hash_algo: Annotated[str, one_of(ALGORITHM_NAMES)] = for_engine(
        "sha256_cbor",
        "The hash for block keys: `sha256`, `sha256_cbor`, `xxhash`, `xxhash_cbor` or `sglang`.",
    )
    hash_seed: Label = for_engine(DEFAULT_SEED, "The seed for the hash of a prompt's first block.")
    generation: Annotated[int, BeforeValidator(not_bool), Field(ge=0)] = for_engine(
        0, "Raise this number to stop using everything that is cached so far."
    )
    legacy_names: bool = for_engine(
        False, "Name weights, adapters and quantized caches as the first release did."
    )
    read_former_names: bool = for_engine(
        True, "If a namespace has been renamed, also look in Redis under its former name."
    )
    store_tp_size: Count | None = for_engine(
        None,
        "Store KV in this many shards, split by head, to share it across tensor-parallel sizes.",
    )
    enable_prefix_caching: bool = for_engine(
        True, "If false, every request misses and nothing is saved."
    )

    @model_validator(mode="after")
    def _check_scales(self) -> Self:
        if self.kv_scales and self.calculate_kv_scales:
            raise ValueError("set kv_scales or calculate_kv_scales, not both")
        if self.offload_dtype != "auto" and not (self.kv_scales or self.calculate_kv_scales):
            raise ValueError(
                f"offload_dtype {self.offload_dtype} needs scales: set calculate_kv_scales, or"
                " kv_scales to a file from `kvstore calibrate`"
            )
        return self


class PoolSettings(BaseModel):
    device: Annotated[str, matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N")] = (
        for_engine(
            "auto",
            "Where the pool is allocated. `auto` is CUDA if there is a GPU, and otherwise the CPU.",
        )
    )
    num_gpu_blocks_override: Count | None = for_engine(None, "The pool's size in blocks.")
    kv_cache_memory_bytes: Size | None = for_engine(None, "The pool's size in bytes.")
    gpu_memory_utilization: Fraction = for_engine(
        0.9,
        "The pool grows until this fraction of GPU memory is in use. On a CPU, the pool takes 1"
        " GiB unless you set this.",
    )
    device_hint_share: Fraction = for_engine(
        0.25, "The fraction of the GPU's KV cache that unused hints may take from cached blocks."
    )


class AttachSettings(BaseModel):
    service: AddressText | None = for_engine(
        None, "The address of the node service. If unset, the engine starts a private service."
    )
    require_service: bool = for_engine(
        True, "Fail at start if the service is down. If false, requests miss until it is up."
    )
    service_timeout: Seconds = setting(
        1.0,
        "The default timeout of a lookup, and how long an engine waits for the service to answer.",
        "both",
    )
    prefetch_timeout: Seconds = setting(5.0, "The default timeout of a prefetch.", "both")
