"""The connector's settings, and those that it takes from vLLM."""

import logging
import os
import re
from typing import Annotated, Any

import vllm
from pydantic import AfterValidator

from kvstore.config import CacheConfig
from kvstore.config.fields import Label, Size
from kvstore.core.errors import ConfigError
from kvstore.core.keys import DEFAULT_SEED
from kvstore.core.text import check_name
from kvstore.integrations.vllm.replicas import for_replica

log = logging.getLogger(__name__)

RANDOM_SEED = "random"
RELEASE = ".".join(vllm.__version__.split(".")[:2])

_TESTED_RELEASES = ("0.33", "0.35")
_VLLM_DECIDES = {
    "block_size": "--block-size",
    "cache_dtype": "--kv-cache-dtype",
    "prefix_caching_hash_algo": "--prefix-caching-hash-algo",
    "hash_seed": "PYTHONHASHSEED",
    "device": "its own device",
    "num_gpu_blocks_override": "--num-gpu-blocks-override",
    "kv_cache_memory_bytes": "--kv-cache-memory-bytes",
    "gpu_memory_utilization": "--gpu-memory-utilization",
}


class Settings(CacheConfig):
    """docs/vllm.md explains these."""

    name: Annotated[Label, AfterValidator(check_name)] | None = None
    revision: Label | None = None
    fixed_weights: bool = False
    training_run: Annotated[Label, AfterValidator(check_name)] | None = None
    max_promised: Size | None = None


def read_settings(vllm_config: Any, kv_cache_config: Any) -> Settings:
    if RELEASE not in _TESTED_RELEASES:
        log.warning(
            "kvstore is tested with vLLM %s, not %s", " and ".join(_TESTED_RELEASES), RELEASE
        )
    extra = dict(vllm_config.kv_transfer_config.kv_connector_extra_config)
    for name in extra.keys() & _VLLM_DECIDES.keys():
        raise ConfigError(f"{name} is for vLLM to decide: use {_VLLM_DECIDES[name]}")
    algo = vllm_config.cache_config.prefix_caching_hash_algo
    unset_seed = RANDOM_SEED if algo.startswith("xxhash") else DEFAULT_SEED
    settings = Settings.load(
        **extra,
        block_size=kv_cache_config.hash_block_size,
        prefix_caching_hash_algo=algo,
        hash_seed=os.environ.get("PYTHONHASHSEED", unset_seed),
        cache_dtype="auto",
    )
    if settings.fixed_weights and settings.training_run:
        raise ConfigError("training_run is for weights that change: leave fixed_weights out")
    settings = for_replica(settings, vllm_config.parallel_config)
    if "require_service" in settings.model_fields_set:
        return settings
    # An engine's pod may well start before the service's.
    return settings.model_copy(update={"require_service": False})


def engine_name(vllm_config: Any, settings: Settings) -> str:
    engine_id: str = vllm_config.kv_transfer_config.engine_id
    replica = re.search(r"_dp\d+$", engine_id)
    return settings.name + (replica[0] if replica else "") if settings.name else engine_id
