"""Reads Mooncake's JSON Lines: a request a line, with an id for each block of its prompt."""

import gzip
import io
import json
import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Trace:
    chains: list[list[bytes]] = field(default_factory=list)
    # For each request, where the trace gives them.
    seconds: list[float | None] = field(default_factory=list)
    tokens: list[float | None] = field(default_factory=list)
    # As the service's own recordings state them.
    block_sizes: set[int] = field(default_factory=set)
    distinct_blocks: int = 0

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self.chains))


def read_trace(path: str) -> Trace:
    trace, keys = Trace(), dict[str, bytes]()
    for number, line in _lines(path):
        try:
            request = _fields(line)
            ids = _ids(request)
            milliseconds, tokens = _number(request, "timestamp"), _number(request, "input_length")
            if block_size := _number(request, "block_size"):
                trace.block_sizes.add(int(block_size))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        trace.chains.append([keys.get(i) or keys.setdefault(i, b"%d" % len(keys)) for i in ids])
        trace.seconds.append(None if milliseconds is None else milliseconds / 1000)
        trace.tokens.append(tokens)
    if not keys:
        raise ValueError(f"{path} has no request with hash_ids")
    trace.distinct_blocks = len(keys)
    return trace


def _lines(path: str) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with open(path, "rb") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            # What cannot be decoded is harmless in an extra field, and is no JSON elsewhere.
            text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), "surrogateescape")
            for number, line in enumerate(text, 1):
                # Files that were joined have a byte order mark on later lines too.
                line = line.strip().strip("\ufeff\x1a")
                if line and not line.startswith(("#", "//")):
                    yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError):
        raise ValueError(f"{path} is damaged or cut short after line {number}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _fields(line: str) -> dict[str, Any]:
    try:
        request = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, at column {error.colno})") from None
    except RecursionError:
        request = None
    if not isinstance(request, dict):
        raise ValueError('each line must be one object, such as {"hash_ids": [0, 1, 2]}')
    return {name.strip().lower(): value for name, value in request.items()}


def _ids(request: dict[str, Any]) -> list[str]:
    if "hash_ids" not in request:
        raise ValueError("it has no hash_ids")
    ids = request["hash_ids"]
    kinds = set(map(type, ids)) if isinstance(ids, list) else {object}
    if float in kinds:  # Some tools write 7 as 7.0.
        ids = [int(i) if isinstance(i, float) and i.is_integer() else i for i in ids]
        kinds = set(map(type, ids))
    if kinds - {int, str}:
        raise ValueError("hash_ids must be a list of whole numbers or strings")
    return list(map(str, ids))


def _number(request: dict[str, Any], name: str) -> float | None:
    if (value := request.get(name)) in (None, ""):
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)) and number >= 0:
            return number
    raise ValueError(f"{name} must be a number from 0 up, not {value!r:.40}")
