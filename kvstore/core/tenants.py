"""A tenant is a salt. The salt is a secret, so all but the engine know it only by a digest."""

import hashlib
import re
from collections.abc import Collection
from enum import Enum

TENANT_BYTES = 8
# The tenant of blocks without a salt.
NO_TENANT = b""
# Of blocks whose writer said only that they have a salt. Every erasure takes these too.
UNKNOWN_TENANT = b"\xff" * TENANT_BYTES
_NAMES = {NO_TENANT: "none", UNKNOWN_TENANT: "unknown"}


class Ruling(Enum):
    """What becomes of a block that a lower tier has found."""

    SERVE = 1
    MISS = 2
    DELETE = 3


def tenant_of(salt: str | None) -> bytes:
    if not salt:
        return NO_TENANT
    text = b"kvstore tenant\0" + salt.encode(errors="surrogatepass")
    return hashlib.sha256(text).digest()[:TENANT_BYTES]


def tenant_id(salt: str) -> str:
    """What `status`, the metrics and `tenant_shares` call the tenant with this salt."""
    if not isinstance(salt, str) or not salt:
        raise ValueError("a salt is a string that is not empty")
    return tenant_name(tenant_of(salt))


def tenant_name(tenant: bytes) -> str:
    return _NAMES.get(tenant) or tenant.hex()


def parse_tenant(name: str) -> bytes:
    """The reverse of `tenant_name`. The error leaves the text out, since it may be a salt."""
    for tenant, known in _NAMES.items():
        if name == known:
            return tenant
    if not re.fullmatch(r"[0-9a-fA-F]{16}", name):
        raise ValueError("a tenant's id is 16 hex digits, as `kvstore tenant` prints, not its salt")
    return bytes.fromhex(name)


def stated_tenant(tenant: bytes, salted: bool) -> bytes:
    """From a message's two fields. A peer of an earlier release sends only the second."""
    if len(tenant) not in (0, TENANT_BYTES):
        raise ValueError(f"a tenant is {TENANT_BYTES} bytes long, not {len(tenant)}")
    return tenant or (UNKNOWN_TENANT if salted else NO_TENANT)


def is_among(tenant: bytes, erased: Collection[bytes]) -> bool:
    """Whether erasing those tenants takes this one's blocks."""
    return tenant in erased or (tenant == UNKNOWN_TENANT and bool(erased))
