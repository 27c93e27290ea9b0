"""Who goes next, and who gives way: lower priorities first, and among equals each party in turn."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto
from typing import Generic, NamedTuple, Self, TypeVar

T = TypeVar("T")

# A priority beyond 32 bits has its engine's own order in this many low bits. See session.proto.
_ORDER_BITS = 40
_LEAST_SWEPT = 1024


class Callers(Enum):
    """gRPC callers have no names, so each kind of call is one party."""

    HINTS = auto()
    LOOKUPS = auto()
    GETS = auto()


# An engine is a party by its name, with all its ranks.
Party = str | Callers


class Place(NamedTuple):
    """Where a piece of work stands. `order` is compared only within its party."""

    priority: int = 0
    party: Party = Callers.LOOKUPS
    order: int = 0

    @classmethod
    def of(cls, priority: int, party: Party) -> Self:
        order = 0 if abs(priority) <= 1 << 31 else priority % (1 << _ORDER_BITS)
        return cls(priority - order, party, order)


class Turns(Generic[T]):
    """A queue. An item that is no longer wanted is skipped, and costs its party no turn."""

    def __init__(self, is_wanted: Callable[[T], bool]) -> None:
        self._is_wanted = is_wanted
        self._levels: dict[int, OrderedDict[Party, list[tuple[int, int, Place, T]]]] = {}
        self._priorities: list[int] = []
        self._arrivals = itertools.count()
        self._pushes_until_sweep = _LEAST_SWEPT

    def push(self, place: Place, item: T) -> None:
        self._insert((place.order, next(self._arrivals), place, item))
        self._pushes_until_sweep -= 1
        if not self._pushes_until_sweep:
            self._sweep()

    def peek(self) -> T | None:
        while self._priorities:
            parties = self._levels[self._priorities[0]]
            item = next(iter(parties.values()))[0][-1]
            if self._is_wanted(item):
                return item
            self._remove_first(ends_turn=False)
        return None

    def pop(self) -> T | None:
        if (item := self.peek()) is not None:
            self._remove_first(ends_turn=True)
        return item

    def _insert(self, entry: tuple[int, int, Place, T]) -> None:
        priority, party, _ = entry[2]
        if priority not in self._levels:
            self._levels[priority] = OrderedDict()
            heapq.heappush(self._priorities, priority)
        heapq.heappush(self._levels[priority].setdefault(party, []), entry)

    def _remove_first(self, ends_turn: bool) -> None:
        parties = self._levels[self._priorities[0]]
        party, waiting = next(iter(parties.items()))
        heapq.heappop(waiting)
        if not waiting:
            del parties[party]
        elif ends_turn:
            parties.move_to_end(party)
        if not parties:
            del self._levels[heapq.heappop(self._priorities)]

    def _sweep(self) -> None:
        """Unwanted items would pile up behind a stream of more urgent ones."""
        heaps = [heap for parties in self._levels.values() for heap in parties.values()]
        wanted = [entry for heap in heaps for entry in heap if self._is_wanted(entry[-1])]
        self._levels, self._priorities = {}, []
        for entry in wanted:
            self._insert(entry)
        self._pushes_until_sweep = max(len(wanted), _LEAST_SWEPT)


class Seats(Generic[T]):
    """A limit on how many run at once, and on their total weight. One alone may weigh more."""

    def __init__(self, most: int, most_weight: float = math.inf) -> None:
        self.most, self.most_weight, self.weight = most, most_weight, 0
        self.seated: dict[T, tuple[Place, int]] = {}
        self._levels: dict[int, dict[Party, dict[T, None]]] = {}

    def is_full(self, weight: int = 0) -> bool:
        too_heavy = bool(self.seated) and self.weight + weight > self.most_weight
        return too_heavy or len(self.seated) >= self.most

    def has_seat_for(self, place: Place) -> bool:
        return not self.is_full() or self._gives_way_to(place) is not None

    def take(self, item: T, place: Place, weight: int = 0) -> list[T] | None:
        """Seat it, and return those who had to leave for it. None if it is refused."""
        left: dict[T, tuple[Place, int]] = {}
        while self.is_full(weight):
            if (other := self._gives_way_to(place)) is None:
                for each, seat in reversed(left.items()):
                    self._add(each, *seat)
                return None
            left[other] = self.seated[other]
            self.discard(other)
        self._add(item, place, weight)
        return list(left)

    def discard(self, item: T) -> None:
        if item in self.seated:
            place, weight = self.seated.pop(item)
            self.weight -= weight
            parties = self._levels[place.priority]
            del parties[place.party][item]
            if not parties[place.party]:
                del parties[place.party]
            if not parties:
                del self._levels[place.priority]

    def _add(self, item: T, place: Place, weight: int) -> None:
        self.seated[item] = place, weight
        self.weight += weight
        self._levels.setdefault(place.priority, {}).setdefault(place.party, {})[item] = None

    def _gives_way_to(self, place: Place) -> T | None:
        """The item to displace for a newcomer, or None if the newcomer is refused."""
        priority = max(self._levels)
        parties = self._levels[priority]
        most = max(parties.values(), key=len)
        has_more = len(most) > len(parties.get(place.party, ())) + 1
        if priority > place.priority or (priority == place.priority and has_more):
            return next(reversed(most))
        return None
