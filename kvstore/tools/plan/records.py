"""The JSON objects in a file: one a line, in an array, or spread over lines. It may be gzipped."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Fields = dict[str, Any]

_NOT_SPACE = re.compile(r"\S")


def read_records(path: str, notes: list[str]) -> Iterator[tuple[str, Fields]]:
    """Each with where it stands, for messages."""
    lines, is_first = _lines(path), True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            values = [(number, json.loads(line.rstrip()))]
        except json.JSONDecodeError as error:
            if not (is_first or line.endswith("\n")):  # It was copied while being written.
                notes.append(f"{path} is cut short in line {number}, which is left out.")
                return
            if not is_first:
                raise _not_json(path, number, error) from None
            values = _values_in(path, "".join(["\n" * (number - 1), line, *lines]))
        except RecursionError:
            values = [(number, None)]
        is_first = False
        for start, value in values:
            if isinstance(value, dict):
                yield f"{path}, line {start}", fields_of(value)
            elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
                for at, item in enumerate(value, 1):
                    yield f"{path}, item {at} of the array at line {start}", fields_of(item)
            else:
                raise ValueError(
                    f"{path}, line {start}: each line must be one object, such as"
                    ' {"hash_ids": [0, 1, 2]}, or an array of objects'
                )


def fields_of(value: object) -> Fields:
    if not isinstance(value, dict):
        raise ValueError(f"{value!r:.40} stands where an object should")
    return {name.strip().lower(): each for name, each in value.items()}


def number_in(fields: Fields, name: str) -> float | None:
    if (value := fields.get(name)) in (None, ""):
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)) and number >= 0:
            return number
    raise ValueError(f"{name} must be a number from 0 up, not {value!r:.40}")


def _values_in(path: str, text: str) -> list[tuple[int, Any]]:
    """Values that may span lines, each with its first line's number."""
    values, decoder, start, stop, number = [], json.JSONDecoder(), 0, 0, 1
    while found := _NOT_SPACE.search(text, stop):
        number, start = number + text.count("\n", start, found.start()), found.start()
        try:
            value, stop = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _not_json(path, error.lineno, error) from None
        except RecursionError:
            return [(number, None)]
        values.append((number, value))
    return values


def _not_json(path: str, number: int, error: json.JSONDecodeError) -> ValueError:
    return ValueError(f"{path}, line {number}: not JSON ({error.msg}, at column {error.colno})")


def _lines(path: str) -> Iterator[str]:
    """Comments come as empty lines, so that the others keep their numbers."""
    count = 0
    try:
        with open(path, "rb") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            # What cannot be decoded is harmless in an extra field, and is no JSON elsewhere.
            text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), "surrogateescape")
            for line in text:
                count += 1
                # Files that were joined have a byte order mark on later lines too.
                bare, end = line.strip().strip("\ufeff\x1a"), "\n" * line.endswith("\n")
                yield end if bare.startswith(("#", "//")) else bare + end
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError):
        raise ValueError(f"{path} is damaged or cut short after line {count}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
