"""The linker's settings, and those that it takes from SGLang."""

import logging
from typing import Any

import sglang
from sglang.srt.runtime_context import get_memory, get_parallel

from kvstore.config.connector import ConnectorSettings
from kvstore.core.errors import ConfigError
from kvstore.core.keys import DEFAULT_SEED, SGLANG
from kvstore.core.reach import ceil_div
from kvstore.engine.replicas import share_out

log = logging.getLogger(__name__)

RELEASE = ".".join(sglang.__version__.split(".")[:2])

_TESTED_RELEASE = "1.0"
_LEAST_USEFUL_PAGE = 16
_SGLANG_DECIDES = {
    "block_size": "--page-size",
    "cache_dtype": "--kv-cache-dtype",
    "prefix_caching_hash_algo": "no such setting",
    "hash_seed": "no such setting",
    "device": "--device",
    "num_gpu_blocks_override": "--max-total-tokens",
    "kv_cache_memory_bytes": "--max-total-tokens",
    "gpu_memory_utilization": "--mem-fraction-static",
}


def read_settings(given: dict[str, Any], page_size: int) -> ConnectorSettings:
    if RELEASE != _TESTED_RELEASE:
        log.warning("kvstore is tested with SGLang %s, not %s", _TESTED_RELEASE, RELEASE)
    if page_size < _LEAST_USEFUL_PAGE:
        log.warning(
            "kvstore stores each page apart, so --page-size %d is slow: set it to %d or more",
            page_size,
            _LEAST_USEFUL_PAGE,
        )
    if get_memory().unified_cache_external_linker_config.get("load_mode") == "prefetch":
        raise ConfigError(
            "kvstore fetches ahead and then loads layer by layer: leave load_mode out"
        )
    settings = ConnectorSettings.for_engine(
        "SGLang",
        given,
        _SGLANG_DECIDES,
        block_size=page_size,
        prefix_caching_hash_algo=SGLANG,
        hash_seed=DEFAULT_SEED,
        cache_dtype="auto",
    )
    if settings.service or get_parallel().num_dp_ranks == 1:
        return settings
    replicas = replicas_on_this_machine()
    return share_out(settings, get_parallel().dp_rank % replicas, replicas)


def replicas_on_this_machine() -> int:
    """Whole replicas each span all the machines. Attention's replicas are shared out among them."""
    parallel = get_parallel()
    return int(parallel.dp_size * ceil_div(parallel.attn_dp_size, parallel.nnodes))


def engine_name(name: str, machine: int) -> str:
    """The machines of one engine may share a service, as two pods on one node do."""
    parallel = get_parallel()
    replica = f"_dp{parallel.dp_rank}" if parallel.num_dp_ranks > 1 else ""
    return name + replica + (f"_node{machine}" if machine else "")
