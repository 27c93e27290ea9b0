"""What an engine and its service tell each other, in plain values. See session.proto."""

from dataclasses import dataclass

from kvstore.core.keys import Span
from kvstore.core.namespace import Namespace
from kvstore.core.prompt import Prompt


@dataclass(frozen=True)
class Identity:
    """One rank of an engine. With no rank or namespaces, a scheduler that acts for the ranks."""

    engine: str
    num_ranks: int
    rank: int | None = None
    namespaces: tuple[Namespace, ...] = ()
    has_device_pool: bool = False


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
