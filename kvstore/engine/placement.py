"""Which of an engine's ranks share a machine, and the service that they use there."""

import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from kvstore.config import CacheConfig, private_host_memory
from kvstore.core.address import Address
from kvstore.core.errors import UnavailableError
from kvstore.engine.groups import Group
from kvstore.engine.private_service import PrivateService
from kvstore_kernels.gpu import pci_addresses


class Machine(NamedTuple):
    """Ranks that use one service. Machines are numbered in the order of their ranks."""

    number: int
    ranks: tuple[int, ...]

    def saves(self, rank: int, tp_rank: int, group: Group) -> bool:
        """Of the ranks that hold the same bytes, each machine's first saves them."""
        return rank == min(self.ranks) or not tp_rank % group.replicas


def this_place(node_rank: int) -> object:
    """Host names may repeat, and two pods on one kernel share no socket unless they are told to."""
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
    return node_rank, socket.gethostname(), kernel, os.stat("/proc/self/ns/net").st_ino


def machine_of(rank: int, places: Sequence[object]) -> Machine:
    """`places` has `this_place` of each rank."""
    ranks = tuple(number for number, place in enumerate(places) if place == places[rank])
    return Machine(list(dict.fromkeys(places)).index(places[rank]), ranks)


def service_of(
    rank: int,
    machine: Machine,
    config: CacheConfig,
    pool_bytes: int,
    replicas: int,
    from_first: Callable[[Address | None], Address | None],
) -> Address | PrivateService:
    """Every rank calls it at the same point. The machine's first starts a private service.

    `from_first` gives each rank what that one passed. `replicas` engines share the machine.
    """
    if config.service:
        return Address.parse(config.service)
    own = running = None
    try:
        if rank == machine.ranks[0]:
            size = private_host_memory(config, len(machine.ranks) * pool_bytes, max(replicas, 1))
            own = PrivateService(config, size, _gpus_of(machine))
            own.ensure_running()
            running = own.address
    finally:  # The others are waiting for us.
        address = from_first(running)
        if own and not running:
            own.close()
    if not address:
        raise UnavailableError(f"the private service did not start: see rank {machine.ranks[0]}")
    return own or address


def _gpus_of(machine: Machine) -> list[str]:
    """The GPUs that its ranks may be using, or none if this rank cannot see them all."""
    if not torch.cuda.is_initialized() or torch.cuda.device_count() < len(machine.ranks):
        return []
    is_alone = len(machine.ranks) == 1
    return pci_addresses(
        [torch.cuda.current_device()] if is_alone else range(torch.cuda.device_count())
    )
