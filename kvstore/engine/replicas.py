"""Data-parallel replicas share one config, but each private service needs ports and files."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kvstore.config import CacheConfig
from kvstore.config.tiers import default_write_budget
from kvstore.core.address import Address
from kvstore.core.errors import ConfigError

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=CacheConfig)


def share_out(settings: Config, rank: int, replicas: int) -> Config:
    """The settings of one replica's private service, among so many on its machine."""
    changes = _own_addresses(settings, rank)
    if settings.trace_file:
        changes["trace_file"] = _suffixed(settings.trace_file, rank)
    if size := settings.disk_size:
        # Left to each replica, the default's floor would count once for each.
        budget = settings.disk_write_budget or default_write_budget(size)
        changes["disk_path"] = [folder / f"dp{rank}" for folder in settings.disk_path]
        changes |= {"disk_size": size // replicas, "disk_write_budget": budget // replicas}
        if rank == 0:
            for folder in settings.disk_path:
                _warn_of_leftovers(folder, replicas)
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    try:
        return type(settings)(**given | changes)
    except ConfigError as error:
        raise ConfigError(f"for data-parallel replica {rank} of {replicas}, {error}") from None


def _own_addresses(settings: CacheConfig, rank: int) -> dict[str, Any]:
    taken = {
        Address.parse(each).port for each in (*settings.listen, settings.metrics_listen) if each
    }

    def own(text: str) -> str:
        address = Address.parse(text)
        if address.path:
            return str(replace(address, path=str(_suffixed(Path(address.path), rank))))
        if not (rank and address.port):  # With port 0, the kernel picks a free one.
            return text
        if (port := address.port + rank) in taken:
            raise ConfigError(
                f"data-parallel replica {rank} adds {rank} to {text}, but replica 0 has port"
                f" {port}: leave a port for each replica after those in listen and metrics_listen"
            )
        return str(replace(address, port=port))

    changes: dict[str, Any] = {}
    if settings.listen:
        changes["listen"] = [own(each) for each in settings.listen]
    if settings.metrics_listen:
        changes["metrics_listen"] = own(settings.metrics_listen)
    return changes


def _suffixed(path: Path, rank: int) -> Path:
    return path.with_stem(f"{path.stem}-dp{rank}") if rank else path


def _warn_of_leftovers(folder: Path, replicas: int) -> None:
    """Those of a run with more replicas, or with none. Another engine may still be using them."""
    names = ["kvstore-v*"] if any(folder.glob("kvstore-v*")) else []
    for each in sorted(folder.glob("dp*")):
        if (number := re.fullmatch(r"dp(\d+)", each.name)) and int(number[1]) >= replicas:
            names.append(each.name)
    if names:
        log.warning(
            "no data-parallel replica uses %s in %s, and disk_size does not count it: delete it",
            ", ".join(names),
            folder,
        )
