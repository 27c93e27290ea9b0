"""A prompt as a router gives it: tokens or keys, and all else that its keys cover."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvstore.core.keys import Media, Span, read_keys
from kvstore.core.tenants import NO_TENANT, stated_tenant, tenant_of


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int] = ()
    keys: Sequence[bytes] = ()
    salt: str = ""
    salted: bool = False
    # Name, path and revision, which may be empty.
    lora: tuple[str, str, str] | None = None
    media: Sequence[Media] = ()
    # Whose the keys are, if there is no salt to tell.
    tenant: bytes = NO_TENANT

    def span(self) -> Span:
        """Where its blocks are stored. It must have its keys, and its adapter's revision."""
        tenant = tenant_of(self.salt) or stated_tenant(self.tenant, self.salted)
        span = Span(read_keys(self.keys)[0].keys, None, tenant)
        return span.for_adapter(self.lora[2]) if self.lora else span
