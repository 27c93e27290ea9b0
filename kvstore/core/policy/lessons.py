"""What the default policy has learned, in a form that can be stored. It names no key or tenant."""

import zlib
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PlainSerializer

from kvstore.core.policy.odds import BANDS, NO_RHYTHM

_Count = Annotated[float, Field(ge=0, le=1e15), PlainSerializer(lambda x: round(x, 3))]
_ByBand = Annotated[list[_Count], Field(min_length=BANDS, max_length=BANDS)]


class KindRecord(BaseModel):
    role: str
    turns: int
    new_blocks: int
    rhythm: Annotated[int, Field(ge=NO_RHYTHM, lt=BANDS)]
    waited: _ByBand
    returned: _ByBand


class Lessons(BaseModel):
    # Raise it when the bands or the traits change their meaning.
    version: Literal[1] = 1
    kinds: list[KindRecord]
    # As in `Guard`.
    lead: _Count
    lost: _Count
    risked: _Count

    def pack(self) -> bytes:
        return zlib.compress(self.model_dump_json().encode())

    @classmethod
    def unpack(cls, packed: bytes) -> Self | None:
        """None if it is damaged, or from a later release."""
        try:
            return cls.model_validate_json(zlib.decompress(packed))
        except (zlib.error, ValueError):
            return None
