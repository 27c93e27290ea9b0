"""What an engine and its service tell each other, in plain values. See session.proto."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.prompt import Prompt


@dataclass(frozen=True)
class Identity:
    """One rank of an engine. With no rank, a scheduler that acts for the ranks."""

    engine: str
    num_ranks: int
    rank: int | None = None
    namespaces: tuple[Namespace, ...] = ()
    has_device_pool: bool = False
    # By the id of one of `namespaces`: where Redis may hold the same KV under an earlier name.
    formers: Mapping[str, Namespace] = field(default_factory=dict)
    # For people. The usual name comes first.
    model_names: tuple[str, ...] = ()
    tokenizer: str = ""
    # Those that use the same service. Empty if all do.
    local_ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Shard:
    """Whose blocks a request is about."""

    rank: int
    namespace_id: str


@dataclass(frozen=True)
class Order:
    """A router's hint, which the service passes on to whoever owns the device's blocks."""

    id: str
    span: Span
    # Filled in only for a scheduler.
    prompt: Prompt
    # In time.monotonic().
    deadline: float
    priority: int
    pin_seconds: float
    # It comes from advice, and stands for no request.
    advised: bool = False
    # It is for the host memory of the engine's other machines.
    to_other_machines: bool = False


@dataclass(frozen=True)
class Forget:
    """What an engine must drop from its own cache: everything, or the blocks of erased tenants."""

    everything: bool = False
    # Each erasure's tenant, by its id. An engine may be told of one again, and then skips it.
    erasures: Mapping[str, bytes] = field(default_factory=dict)


# The refusal that stands for an engine's answer when the question could not be sent.
NOT_RESPONDING = "is not responding"
# Engines that were released before a question existed answer it so.
OLDER_RELEASE = "runs an older kvstore"


class Forgotten(NamedTuple):
    blocks: int = 0
    # Why some may be left, in words that follow the engine's name.
    refusal: str = ""


class Hits(NamedTuple):
    """The longest hit that all of some namespaces can serve: from any tiers, and from one alone."""

    num_blocks: int = 0
    host_blocks: int = 0
    disk_blocks: int = 0


def shortest_hits(*hits: Hits) -> Hits:
    return Hits(*map(min, zip(*hits, strict=True)))
