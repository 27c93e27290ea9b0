"""Each tenant's share of host memory, and of the disk."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Quotas:
    """Requests without a salt count as one tenant."""

    default: float
    overrides: Mapping[bytes, float]

    def share_of(self, tenant: bytes) -> float:
        return self.overrides.get(tenant, self.default)
