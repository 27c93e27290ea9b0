"""A prompt as a router gives it: tokens or keys, and all else that its keys cover."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvstore.core.keys import Media, Span, read_keys


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int] = ()
    keys: Sequence[bytes] = ()
    salt: str = ""
    salted: bool = False
    # Name, path and revision, which may be empty.
    lora: tuple[str, str, str] | None = None
    media: Sequence[Media] = ()

    def span(self) -> Span:
        """Where its blocks are stored. It must have its keys, and its adapter's revision."""
        span = Span(read_keys(self.keys)[0].keys, None, self.salted)
        return span.for_adapter(self.lora[2]) if self.lora else span
