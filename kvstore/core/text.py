"""Text that comes from people or goes to them: files, sizes, durations, names and URLs."""

import difflib
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from os import PathLike
from pathlib import Path

_SIZE_UNITS = {"": 1} | {
    letter + binary: (1024 if binary else 1000) ** power
    for power, letter in enumerate("kmgt", 1)
    for binary in ("", "i")
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)(e[+-]?\d{1,2})?"


def read_text(path: str | PathLike[str]) -> str:
    try:
        return decode(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def decode(data: bytes, source: str) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, with any line ends."""
    try:
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source}, line {line}: not UTF-8 text; save it as UTF-8") from None


def without_comments(text: str) -> list[str]:
    """Each line, without the space around it, and without a `#` that starts a word and the rest."""
    return [re.sub(r"(^|\s)#.*", "", line).strip() for line in text.split("\n")]


def read_tokens(path: str | PathLike[str]) -> list[str]:
    """One a line, so that an old and a new one can overlap while clients change over."""
    tokens = list(filter(None, without_comments(read_text(path))))
    if not tokens:
        raise ValueError(f"{path} is empty, or has only comments, which start with #")
    if not all(token.isascii() and token.isprintable() for token in tokens):
        raise ValueError(f"a token in {path} is not printable ASCII")
    return tokens


def read_password(path: str | PathLike[str]) -> str:
    """A password may hold a `#` anywhere, so only lines beside it can be comments."""
    if not (text := read_text(path).strip()):
        raise ValueError(f"the password file {path} is empty")
    lines = [line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"]
    return lines[0] if len(lines) == 1 else text


def parse_size(value: object) -> int:
    """Bytes, from a number or from text such as "4GiB", "500 MB" or Kubernetes' "4Gi"."""
    text = str(value).strip().lower().replace("_", "")
    match = re.fullmatch(_NUMBER + r"\s*((?:[kmgt]i?)?)b?", text)
    if not match:
        raise ValueError(f'{value!r} is not a size: write it like "4GiB" or "500 MB"')
    return int(Decimal(match[1] + (match[2] or "")) * _SIZE_UNITS[match[3]])


def parse_duration(value: object) -> float:
    """Seconds, from a number or from text such as "500ms", "10m" or "1.5 h"."""
    match = re.fullmatch(_NUMBER + r"\s*([a-z]*)", str(value).strip().lower())
    if not match or match[3] not in _SECONDS:
        raise ValueError(f'{value!r} is not a duration: write it like 0.5, "500ms", "10m" or "30d"')
    return float(match[1] + (match[2] or "")) * _SECONDS[match[3]]


def check_timeout(timeout: float | None, default: float) -> float:
    """A plain float: a float32 cannot hold a clock's reading, and locks refuse to wait for one."""
    if timeout is None:
        return default
    with suppress(OverflowError):
        if math.isfinite(timeout) and 0 <= float(timeout) <= 86400:
            return float(timeout)
    raise ValueError(f"a timeout is between 0 and 86400 seconds, which is a day, not {timeout}")


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A clause that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def printable(text: str) -> str:
    """The text on one line, with nothing in it that a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def redact_url(url: str) -> str:
    """The URL without credentials or options, even if it is malformed."""
    scheme, separator, rest = url.partition("://")
    if not separator:
        scheme, rest = "", url
    before_at, at, place = rest.rpartition("@")
    if re.search(r"[?&]\w*password=", before_at):
        place, at = before_at, ""
    return f"{scheme}{separator}{'***@' if at else ''}{place.partition('?')[0]}"


def check_name(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 253 and name.isprintable()):
        raise ValueError(f"a name is 1 to 253 printable characters, not {name!r:.300}")
    return name
