"""The policies by the names that `eviction_policy` and the planner use."""

from collections.abc import Callable
from typing import Any

from kvstore.core.policy.base import Policy
from kvstore.core.policy.learned import Learned
from kvstore.core.policy.lru import LRU

POLICIES: dict[str, Callable[[], Policy[Any]]] = {"default": Learned, "lru": LRU}
