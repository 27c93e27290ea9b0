"""The policies by the names that `eviction_policy` and the planner use."""

from collections.abc import Callable
from typing import Any

from kvstore.core.policy.base import Policy
from kvstore.core.policy.learned import Learned
from kvstore.core.policy.lru import LRU

# Each is given a clock, in seconds.
POLICIES: dict[str, Callable[[Callable[[], float]], Policy[Any]]] = {
    "default": Learned,
    "lru": lambda _: LRU(),
}
