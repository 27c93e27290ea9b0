"""Token ids, from whatever a caller has them in."""

import sys
from array import array
from typing import Any

# These iterate, but not over what a caller means, or not in an order that the caller chose.
TEXT = (str, bytes, bytearray)
UNORDERED = (set, frozenset)


def as_token_array(token_ids: Any) -> "array[int]":
    """Plain ints, because a NumPy scalar or a bool would be serialized differently."""
    if getattr(token_ids, "typecode", None) == "I":
        return array("I", token_ids)
    if getattr(token_ids, "dtype", None) == "uint32" and token_ids.ndim == 1:
        return array("I", token_ids.tobytes())
    if hasattr(token_ids, "tolist"):
        token_ids = token_ids.tolist()
    if isinstance(token_ids, TEXT):
        raise TypeError("token_ids must be integers, not text: tokenize it first")
    if isinstance(token_ids, UNORDERED):
        raise TypeError("token_ids must be in the prompt's order, which a set does not keep")
    try:
        # In about half the time that the constructor takes.
        (tokens := array("I")).fromlist(token_ids if type(token_ids) is list else list(token_ids))
        return tokens
    except TypeError as error:
        raise TypeError(f"token_ids must be one flat sequence of integers: {error}") from None
    except OverflowError:
        raise ValueError("token ids must lie between 0 and 2**32 - 1") from None


def little_endian(tokens: "array[int]") -> "array[int]":
    """In place, to that order of bytes or back from it."""
    if sys.byteorder == "big":
        tokens.byteswap()
    return tokens
