"""The kinds of value that settings take, read from what people type."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvstore.core.address import Address
from kvstore.core.text import parse_duration, parse_size, suggest


def one_of(choices: Iterable[str]) -> BeforeValidator:
    def parse(value: object) -> str:
        if (text := str(value).strip().lower()) not in choices:
            raise ValueError(f"{value!r} is none of {', '.join(choices)}{suggest(text, choices)}")
        return text

    return BeforeValidator(parse)


def matching(pattern: str, expected: str) -> BeforeValidator:
    def parse(value: object) -> str:
        if not re.fullmatch(pattern, text := str(value).strip()):
            raise ValueError(f"{value!r} is not {expected}")
        return text

    return BeforeValidator(parse)


def not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"a number is needed, not {value}")
    return value


def _address(value: object) -> str:
    return str(Address.parse(str(value)))


def addresses(value: Any) -> tuple[str, ...]:
    return tuple(map(_address, value if isinstance(value, list | tuple) else str(value).split(",")))


def numa_nodes(value: Any) -> str:
    parts = value if isinstance(value, list | tuple) else [value]
    text = ",".join(map(str, parts)).strip().lower()
    span = "[0-9]{1,4}(-[0-9]{1,4})?"
    if not re.fullmatch(f"auto|all|inherit|{span}(,{span})*", text):
        raise ValueError(f"{value!r} is not auto, all, inherit, or nodes such as 0 or 0,2-3")
    return text


def folders(value: Any) -> tuple[Path, ...]:
    """In text, a comma, a colon or a space parts two folders only if the second is absolute."""
    texts: list[str] = []
    for each in value if isinstance(value, list | tuple) else [value]:
        text = os.fspath(each) if isinstance(each, os.PathLike) else each
        if not (isinstance(text, str) and text.strip(", ") and text.isprintable()) or "://" in text:
            raise ValueError(f"{each!r} is not a folder on this machine")
        if text is not each:
            texts.append(text)
        elif re.match(r"(?![/~]).*[\"'\[$,]", text.strip()):
            # As a relative path, it would put the cache in the working directory without a word.
            raise ValueError(
                f"{text!r} looks quoted, listed or unexpanded: give absolute paths, as in /a,/b"
            )
        else:
            texts += re.split(r"\s*[,:]\s*(?=[/~])|\s+(?=/)", text.strip(", "))
    return tuple(Path(os.path.abspath(os.path.expanduser(text))) for text in texts)


Count = Annotated[int, BeforeValidator(not_bool), Field(gt=0)]
Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, le=86400)]
Fraction = Annotated[float, BeforeValidator(not_bool), Field(gt=0, le=1)]
AddressText = Annotated[str, BeforeValidator(_address)]
Label = Annotated[str, BeforeValidator(str)]


def setting(default: Any, description: str, side: str, secret: bool = False) -> Any:
    """`side` says who reads it: the "engine", the "service" or "both"."""
    return Field(
        default, description=description, json_schema_extra={"side": side}, repr=not secret
    )


def for_engine(default: Any, description: str) -> Any:
    return setting(default, description, "engine")


def for_service(default: Any, description: str) -> Any:
    return setting(default, description, "service")
