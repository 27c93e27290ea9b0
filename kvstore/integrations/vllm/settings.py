"""The connector's settings, and those that it takes from vLLM."""

import logging
import os
import re
from typing import Any

import vllm

from kvstore.config.connector import ConnectorSettings
from kvstore.core.keys import DEFAULT_SEED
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


Settings = ConnectorSettings


def read_settings(vllm_config: Any, kv_cache_config: Any) -> Settings:
    if RELEASE not in _TESTED_RELEASES:
        log.warning(
            "kvstore is tested with vLLM %s, not %s", " and ".join(_TESTED_RELEASES), RELEASE
        )
    algo = vllm_config.cache_config.prefix_caching_hash_algo
    unset_seed = RANDOM_SEED if algo.startswith("xxhash") else DEFAULT_SEED
    settings = Settings.for_engine(
        "vLLM",
        vllm_config.kv_transfer_config.kv_connector_extra_config,
        _VLLM_DECIDES,
        block_size=kv_cache_config.hash_block_size,
        prefix_caching_hash_algo=algo,
        hash_seed=os.environ.get("PYTHONHASHSEED", unset_seed),
        cache_dtype="auto",
    )
    return for_replica(settings, vllm_config.parallel_config)


def engine_name(vllm_config: Any, settings: Settings) -> str:
    engine_id: str = vllm_config.kv_transfer_config.engine_id
    replica = re.search(r"_dp\d+$", engine_id)
    return settings.name + (replica[0] if replica else "") if settings.name else engine_id
