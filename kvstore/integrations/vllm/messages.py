"""What the scheduler and the workers tell each other, through vLLM."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvstore.client.tunnel import RelayAddress
from kvstore.core.keys import Span
from kvstore.engine.save_fence import Forgetting
from kvstore.engine.shards import Ticket


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):
    engine: str
    service: str
    machine: str
    rank: int
    # Each with vLLM's number for its group.
    namespace_fields: list[tuple[int, dict[str, str]]]
    # The machine's number, and from its first rank the way to its service. The first needs none.
    machine_number: int
    relay: RelayAddress | None


@dataclass
class SaveOrder:
    """The scheduler keeps these blocks from being reused until every rank gives the receipt."""

    receipt: int
    group: int
    span: Span
    block_ids: list[int]


@dataclass
class Step(base.KVConnectorMetadata):
    # What every namespace has gained since a reset.
    weights_fields: dict[str, str]
    # For each machine: the scheduler needs nothing of its sessions before this one.
    oldest_sessions: list[int]
    # By request. The scheduler holds their leases until every rank has reported.
    loads: dict[str, Ticket]
    # These are for requests that vLLM does not know, so they are reported in `Receipts`.
    hint_loads: dict[str, Ticket]
    # Their blocks are final once this step has run.
    saves: list[SaveOrder]
    # The receipts of saves that are in the engine's way, or have been erased.
    give_up: list[int]
    # How many steps have put KV on the device, and the erasures that `saves` take account of.
    steps_with_kv: int
    forgotten: Forgetting


@dataclass
class Receipts(base.KVConnectorWorkerMetadata):
    """Each rank gives one for each save, and says of each hint's load whether it is sound."""

    numbers: list[int]
    hint_loads: list[tuple[str, bool]]
    # Erasures that a rank has heard of, and no step has confirmed.
    awaited: list[Forgetting]

    def aggregate(self, other: "Receipts") -> "Receipts":
        return Receipts(
            self.numbers + other.numbers,
            self.hint_loads + other.hint_loads,
            self.awaited + other.awaited,
        )
