"""What nodes record in Redis for each other. Anything may have been written there."""

import logging
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

log = logging.getLogger(__name__)

ERASURES, NODES, PINS, TRACE_KEYS = "erasures", "nodes", "pins", "trace_keys"

_Count = Annotated[int, Field(ge=0, lt=1 << 32)]
Record = TypeVar("Record", bound=BaseModel)


class ErasureRecord(BaseModel):
    """By the tenant's id."""

    id: str
    # In time.time(). Of two records for one tenant, the later counts.
    at: FiniteFloat = 0
    # The `place` of the node that leads it.
    leader: str = ""
    # Whether Redis has been swept, and the boot ids of the nodes that this did not wait for.
    done: bool = False
    missed: tuple[str, ...] = ()


class Removed(BaseModel):
    """What an erasure took on one node."""

    device_blocks: _Count = 0
    host_blocks: _Count = 0
    disk_blocks: _Count = 0
    unreached: tuple[str, ...] = ()
    # Whether no write of the tenant's can reach Redis any more.
    is_quiet: bool = False


class NodeRecord(BaseModel):
    """By the node's boot id, since several services may have one host's name."""

    name: str
    # Its name and address, which stay the same through a restart.
    place: str
    has_disk: bool
    seen: FiniteFloat
    # False if its Redis user may not read the erasures.
    follows: bool = True
    # On the latest erasures, by their ids.
    reports: dict[str, Removed] = {}

    def report_on(self, erasure_ids: Iterable[str]) -> Removed | None:
        return next(filter(None, map(self.reports.get, erasure_ids)), None)


class PinRecord(BaseModel):
    """By the pin's id."""

    label: str
    until: Annotated[float, Field(ge=0, lt=1 << 40)]
    namespaces: Annotated[list[dict[str, str]], Field(min_length=1)]
    # End to end, in base64.
    keys: str
    key_bytes: Annotated[int, Field(ge=1)]
    tenant: str
    # How many of them its first node could get.
    held: _Count


class TraceKey(BaseModel):
    """By when it was made."""

    secret: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    made: FiniteFloat


def read_records(kind: type[Record], records: Mapping[str, Any]) -> dict[str, Record]:
    """Those that are sound."""
    sound = {}
    for name, record in records.items():
        try:
            sound[name] = kind.model_validate(record)
        except ValidationError:
            log.warning("the %s %r in Redis is damaged, and is ignored", kind.__name__, name[:64])
    return sound
