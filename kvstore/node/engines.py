"""The engines that are attached, by name, each with its ranks."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvstore.core.errors import ConflictError, NotFoundError, UnavailableError
from kvstore.core.keys import Recipe, Span
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.results import Reason
from kvstore.core.session import Forget, Forgotten, Hits, Identity, Order
from kvstore.core.text import suggest
from kvstore.node.agreement import Agreement

# How long a lookup waits to hear what an engine's device has.
DEVICE_PATIENCE = 0.25
MAX_ADAPTERS = 4096
_MAX_ADAPTER_TEXT = 8192
# Each costs a miss one more question to Redis.
_MAX_FORMERS = 4


@dataclass
class Progress:
    """One rank's part of a prefetch."""

    num_blocks: int = 0
    from_device: int = 0
    from_remote: int = 0
    reason: Reason | None = None
    # Why the engine takes nothing to the device now, if it does not.
    declined: str = ""
    # How many of `from_remote` came from the disk.
    from_disk: int = 0


class RankControl(Protocol):
    """What the service can tell a rank's process, or a scheduler's. None of it waits."""

    takes_orders: bool

    @property
    def is_behind(self) -> bool:
        """Whether it has stopped reading what we send."""

    def count_device(self, keys: Sequence[bytes]) -> asyncio.Future[int]: ...
    def order(self, order: Order, on_progress: Callable[[Progress], None]) -> None: ...
    def find_elsewhere(self, span: Span, timeout: float) -> asyncio.Future[Hits]: ...
    def name_weights(self, name: str) -> asyncio.Future[str]:
        """The future gives why the engine will not take the name, or nothing."""

    def forget(self, what: Forget) -> asyncio.Future[Forgotten]: ...
    def end_order(self, order_id: str, release: bool) -> None: ...
    def clear_pool(self) -> None: ...
    def rank_replaced(self) -> None: ...
    def evicted(self, keys: list[bytes], on_disk: bool) -> None: ...
    def send_settings(self, mode: Mode) -> None: ...


@dataclass(eq=False)
class Rank:
    number: int
    identity: Identity
    control: RankControl
    gauges: dict[str, int] = field(default_factory=dict)

    @property
    def namespaces(self) -> Sequence[Namespace]:
        return self.identity.namespaces


class Engine:
    def __init__(self, name: str, num_ranks: int, has_device_pool: bool) -> None:
        self.name = name
        self.num_ranks = num_ranks
        self.has_device_pool = has_device_pool
        self.ranks: dict[int, Rank] = {}
        self.departed: set[int] = set()
        self.agreement = Agreement(num_ranks)
        self.adapters: dict[tuple[str, str], str] = {}

    @property
    def is_whole(self) -> bool:
        """Whether all the ranks that use this service are attached."""
        return len(self.ranks) + self.ranks_elsewhere == self.num_ranks

    @property
    def ranks_elsewhere(self) -> int:
        """How many are on other machines, with services of their own."""
        here = {number for rank in self.ranks.values() for number in rank.identity.local_ranks}
        return self.num_ranks - len({*here, *self.ranks}) if here else 0

    @property
    def identity(self) -> Identity:
        return self.ranks[min(self.ranks)].identity

    @property
    def model_names(self) -> list[str]:
        """The usual one comes first."""
        return list(dict.fromkeys([*self.identity.model_names, self.namespaces[0].model]))

    @property
    def namespaces(self) -> list[Namespace]:
        """In rank order. Ranks that hold the same KV share one."""
        ranks = (self.ranks[number] for number in sorted(self.ranks))
        return list(dict.fromkeys(each for rank in ranks for each in rank.namespaces))

    def require_whole(self) -> None:
        if not self.is_whole:
            expected = self.num_ranks - self.ranks_elsewhere
            raise UnavailableError(
                f"engine {self.name!r} has {len(self.ranks)} of its {expected} ranks attached"
            )

    def note_adapter(self, name: str, path: str, revision: str) -> None:
        self.adapters.pop((name, path), None)
        if len(name) + len(path) + len(revision) > _MAX_ADAPTER_TEXT:
            return  # Routers must then give its revision themselves.
        self.adapters[name, path] = revision
        if len(self.adapters) > MAX_ADAPTERS:
            del self.adapters[next(iter(self.adapters))]


@dataclass(frozen=True)
class Target:
    """The namespaces that a caller means, and the engines that use them."""

    namespaces: list[Namespace]
    engines: list[Engine]

    @property
    def recipe(self) -> Recipe:
        return self.namespaces[0].recipe


class Engines:
    def __init__(self) -> None:
        self.by_name: dict[str, Engine] = {}
        # Those that act for their engine's ranks, by its name. One may attach before them.
        self.schedulers: dict[str, RankControl] = {}

    def attach(self, name: str, num_ranks: int, has_device_pool: bool, rank: Rank) -> Engine:
        engine = self.by_name.get(name) or Engine(name, num_ranks, has_device_pool)
        for number in (rank.number, *rank.identity.local_ranks):
            if not 0 <= number < num_ranks:
                raise ValueError(f"rank {number} is not one of {num_ranks}")
        if rank.number in engine.ranks:
            raise ConflictError(
                f"rank {rank.number} of an engine named {name!r} is attached already:"
                " give each engine a name of its own"
            )
        for other in engine.namespaces:
            ours = (rank.namespaces[0].model, rank.namespaces[0].recipe, num_ranks, has_device_pool)
            theirs = (other.model, other.recipe, engine.num_ranks, engine.has_device_pool)
            if ours != theirs:
                raise ConflictError(
                    f"engine {name!r} has ranks with {_describe(*theirs)},"
                    f" but this one has {_describe(*ours)}"
                )
        if rank.number in engine.departed:
            for survivor in engine.ranks.values():
                survivor.control.rank_replaced()
        engine.ranks[rank.number] = rank
        self.by_name[name] = engine
        return engine

    def detach(self, engine: Engine, rank: Rank) -> None:
        del engine.ranks[rank.number]
        engine.departed.add(rank.number)
        engine.agreement.abandon()
        if not engine.ranks:
            del self.by_name[engine.name]

    def named(self, name: str) -> Engine:
        if name not in self.by_name:
            raise NotFoundError(
                f"no engine named {name!r} is attached{suggest(name, self.by_name)}"
            )
        return self.by_name[name]

    def running(self, model: str) -> list[Engine]:
        names = {engine: engine.model_names for engine in self.by_name.values()}
        if found := [engine for engine in names if model in names[engine]]:
            return found
        known = {name for each in names.values() for name in each}
        raise NotFoundError(f"no engine runs {model!r}{suggest(model, known)}")

    def former_namespaces(self) -> dict[Namespace, list[Namespace]]:
        """Engines that share a namespace today may each have had another name."""
        formers: dict[Namespace, list[Namespace]] = {}
        for rank in self.all_ranks():
            for namespace in rank.namespaces:
                if former := rank.identity.formers.get(namespace.id):
                    known = formers.setdefault(namespace, [])
                    if former not in known and len(known) < _MAX_FORMERS:
                        known.append(former)
        return formers

    def device_owners(self, engine: Engine) -> list[RankControl]:
        """Its ranks if they have our pool, or else its scheduler, if it has one."""
        if engine.has_device_pool:
            return [rank.control for rank in engine.ranks.values()]
        return [self.schedulers[engine.name]] if engine.name in self.schedulers else []

    def takes_device_hints(self, engine: Engine) -> bool:
        return engine.has_device_pool or any(o.takes_orders for o in self.device_owners(engine))

    def all_ranks(self) -> list[Rank]:
        return [rank for engine in self.by_name.values() for rank in engine.ranks.values()]


def _describe(model: str, recipe: object, num_ranks: int, has_device_pool: bool) -> str:
    pool = "our device pool" if has_device_pool else "its own tensors"
    return f"model {model!r}, {recipe}, {num_ranks} ranks and {pool}"
