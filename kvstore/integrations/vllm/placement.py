"""Where a vLLM rank is among the others, and how the scheduler reaches its service."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.distributed
from vllm.utils.network_utils import get_ip

from kvstore.client.tunnel import Relay
from kvstore.config import CacheConfig
from kvstore.engine.attachment import engine_socket
from kvstore.engine.placement import machine_of, service_of, this_place
from kvstore.engine.private_service import PrivateService
from kvstore.integrations.vllm.replicas import most_on_this_machine


class Placement:
    """Every rank makes it at the same point, since they talk. It lasts through a sleep.

    `groups` are vLLM's tensor-parallel and pipeline groups.
    """

    def __init__(
        self,
        parallel: Any,
        groups: Sequence[Any],
        config: CacheConfig,
        name: str,
        rank: int,
        pool_bytes: int,
    ) -> None:
        num_ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        is_local = parallel.nnodes == 1 and parallel.distributed_executor_backend in ("mp", "uni")
        places = [None] * num_ranks if is_local else gather(groups, this_place(parallel.node_rank))
        self.machine = machine_of(rank, places)
        first = self.machine.ranks[0]
        # Each machine has its own command line, and may well have its pod's name in it.
        self.engine_name: str = name if is_local else gather(groups, name)[0]
        self.service = service = service_of(
            rank,
            self.machine,
            config,
            pool_bytes,
            most_on_this_machine(parallel),
            lambda own: _broadcast(groups, own) if is_local else gather(groups, own)[first],
        )
        self.relay = None
        if self.machine.number and rank == first:
            address = service.address if isinstance(service, PrivateService) else service
            self.relay = Relay(get_ip(), partial(engine_socket, address, config.service_timeout))

    def close(self) -> None:
        if relay := self.relay:
            self.relay = None
            relay.close()


def gather(groups: Sequence[Any], item: Any) -> list[Any]:
    """Every rank's item, in the order of the ranks."""
    items = [item]
    for group in groups:
        by_member: list[Any] = [items] * group.world_size
        if group.world_size > 1:
            torch.distributed.all_gather_object(by_member, items, group=group.cpu_group)
        items = [each for members in by_member for each in members]
    return items


def _broadcast(groups: Sequence[Any], item: Any) -> Any:
    for group in groups:
        item = group.broadcast_object(item, 0)
    return item
