"""How many of vLLM's data-parallel replicas share a machine."""

from typing import Any

from vllm import envs

from kvstore.engine.replicas import Config, share_out


def for_replica(settings: Config, parallel: Any) -> Config:
    """The settings of this replica's private service. `parallel` is vLLM's ParallelConfig."""
    if settings.service or _deployment_size(parallel) == 1:
        return settings
    rank = parallel.data_parallel_rank_local or 0
    return share_out(settings, rank, most_on_this_machine(parallel))


def _deployment_size(parallel: Any) -> int:
    """vLLM tells a dense model's replica that it is alone, but leaves it the elastic limit."""
    return int(max(parallel.data_parallel_size, parallel.elastic_ep_max_dp_size))


def most_on_this_machine(parallel: Any) -> int:
    if parallel.data_parallel_external_lb:  # Each replica has a command line of its own.
        return 1
    local_size_is_true = not (
        parallel.data_parallel_size == 1  # It has been reset, for a dense model.
        or parallel.enable_elastic_ep  # More replicas may come.
        or parallel.data_parallel_backend == "ray"  # It counts the head node's replicas.
        or envs.VLLM_DP_SIZE > 1  # An offline script starts them, and does not set it.
    )
    return parallel.data_parallel_size_local if local_size_is_true else _deployment_size(parallel)
