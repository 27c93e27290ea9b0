"""Which ranks share a machine, and the service that they use there."""

import os
import socket
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed
from vllm.utils.network_utils import get_ip

from kvstore.client.tunnel import Relay
from kvstore.config import CacheConfig, private_host_memory
from kvstore.core.address import Address
from kvstore.engine.attachment import engine_socket
from kvstore.engine.private_service import PrivateService
from kvstore.engine.rank_store import Machine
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
        places = [None] * num_ranks if is_local else gather(groups, _place(parallel))
        ranks = tuple(number for number, place in enumerate(places) if place == places[rank])
        self.machine = Machine(list(dict.fromkeys(places)).index(places[rank]), ranks)
        # Each machine has its own command line, and may well have its pod's name in it.
        self.engine_name: str = name if is_local else gather(groups, name)[0]
        self.service: Address | PrivateService
        if config.service:
            self.service = address = Address.parse(config.service)
        else:
            own = None
            if rank == ranks[0]:
                replicas = max(most_on_this_machine(parallel), 1)
                size = private_host_memory(config, len(ranks) * pool_bytes, replicas)
                own = PrivateService(config, size)
                own.ensure_running()
            given = own and own.address
            address = _broadcast(groups, given) if is_local else gather(groups, given)[ranks[0]]
            self.service = own or address
        self.relay = None
        if self.machine.number and rank == ranks[0]:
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


def _place(parallel: Any) -> object:
    """Host names may repeat, and two pods on one kernel share no socket unless they are told to."""
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
    return parallel.node_rank, socket.gethostname(), kernel, os.stat("/proc/self/ns/net").st_ino
