"""A namespace: everything besides the tokens that decides a block's bytes."""

import hashlib
import json
from collections.abc import Mapping
from types import MappingProxyType

from kvstore.core.keys import Recipe
from kvstore.core.reach import Reach, ceil_div

_MAX_DESCRIPTION_BYTES = 64 << 10


class Namespace:
    """A set of text fields, named by their fingerprint.

    One with a `private` field belongs to a single engine, and its blocks never leave host memory.
    """

    def __init__(self, fields: Mapping[str, str]) -> None:
        self.fields = MappingProxyType(dict(sorted(fields.items())))
        self.description = json.dumps(dict(self.fields), separators=(",", ":"))
        if len(self.description) > _MAX_DESCRIPTION_BYTES:
            raise ValueError(f"a namespace's fields take at most {_MAX_DESCRIPTION_BYTES} bytes")
        self.id = hashlib.sha256(self.description.encode()).hexdigest()[:16]
        self.model = self._required("model")
        self.block_bytes = self._count("block_bytes")
        # The room that a block takes in the arena: whole cache lines.
        self.slot_bytes = ceil_div(self.block_bytes, 64) * 64
        self.recipe = Recipe(
            self._count("block_size"), self._required("hash_algo"), self._required("hash_seed")
        )
        self.reach = Reach(
            self._count("keys_per_block") if "keys_per_block" in fields else 1,
            self._count("window_blocks") if "window_blocks" in fields else 0,
        )
        self.private = "private" in fields

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Namespace) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def differences(self, other: "Namespace") -> list[tuple[str, str, str]]:
        """(field, our value, their value) for each field that differs."""
        return [
            (name, self.fields.get(name, ""), other.fields.get(name, ""))
            for name in sorted({*self.fields, *other.fields})
            if self.fields.get(name) != other.fields.get(name)
        ]

    def _required(self, name: str) -> str:
        if name not in self.fields:
            raise ValueError(f"the namespace lacks the field {name!r}")
        return self.fields[name]

    def _count(self, name: str) -> int:
        text = self._required(name)
        if not (text.isascii() and text.isdigit() and int(text) > 0):
            raise ValueError(f"the namespace's {name} must be a positive integer, not {text!r}")
        return int(text)
