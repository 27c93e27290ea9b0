"""The options that give a salt. It is a secret, so no error repeats what they were given."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from kvstore.core.text import decode

_Command = TypeVar("_Command", bound=Callable[..., Any])


def single_option(name: str, *names: str, **details: Any) -> Callable[[_Command], _Command]:
    """An option that may not repeat. click would keep the last, and so pass over a tenant."""

    def only(_context: object, _option: object, values: tuple[str, ...]) -> str | None:
        if len(values) > 1:
            raise click.UsageError(f"{name} is given more than once: a command takes one tenant")
        return values[0] if values else None

    return click.option(name, *names, multiple=True, callback=only, **details)


salt_file_option = single_option(
    "--salt-file",
    metavar="FILE",
    help="Read the cache salt from a file, or - for stdin. Safer than --salt, which other users"
    " can see in the process list.",
)


def read_salt(salt: str | None, path: str | None) -> str | None:
    if salt is not None and path is not None:
        raise click.UsageError("give --salt or --salt-file, not both")
    if path is not None:
        return _from_file(path)
    try:
        (salt or "").encode()
    except UnicodeEncodeError:
        raise click.UsageError("--salt is not UTF-8 text") from None
    return salt


def _from_file(path: str) -> str:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:  # The path is left out, in case it is the salt itself.
        raise ValueError(f"cannot read --salt-file: {error.strerror}") from None
    lines = list(filter(None, map(str.strip, decode(data, "--salt-file").split("\n"))))
    if not lines:
        raise ValueError("--salt-file is empty")
    if len(lines) > 1:  # A salt may start with `#`, so no line is taken for a comment.
        raise ValueError(f"--salt-file has {len(lines)} lines: it must hold one salt and no more")
    return lines[0]
