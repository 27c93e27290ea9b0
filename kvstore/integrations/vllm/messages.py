"""What the scheduler and the workers tell each other, through vLLM."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.engine.shards import Ticket


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):
    engine: str
    service: str
    machine: str
    rank: int
    # By vLLM's number, for each group that has layers on this rank.
    namespace_fields: dict[int, dict[str, str]]


@dataclass
class SaveOrder:
    """The scheduler keeps these blocks from being reused until every rank gives the receipt."""

    receipt: int
    group: int
    span: Span
    block_ids: list[int]


@dataclass
class Step(base.KVConnectorMetadata):
    # In time.monotonic(), which the processes of one machine share.
    planned_at: float
    # Set once the cache has been reset.
    private: str | None
    # By request. The scheduler holds their leases until every rank has reported.
    loads: dict[str, Ticket]
    # These are for requests that vLLM does not know, so they are reported in `Receipts`.
    hint_loads: dict[str, Ticket]
    # Their blocks are final once this step has run.
    saves: list[SaveOrder]
    # The receipts of saves that are in the engine's way.
    give_up: list[int]


@dataclass
class Receipts(base.KVConnectorWorkerMetadata):
    """Each rank gives one for each save, and says of each hint's load whether it is sound."""

    numbers: list[int]
    hint_loads: list[tuple[str, bool]]

    def aggregate(self, other: "Receipts") -> "Receipts":
        return Receipts(self.numbers + other.numbers, self.hint_loads + other.hint_loads)


def namespace_of(fields: dict[str, str], private: str | None) -> Namespace:
    return Namespace(fields | ({"private": private} if private else {}))
