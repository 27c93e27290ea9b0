"""`serve`, with a flag for each of the service's settings."""

from collections.abc import Callable
from itertools import chain
from typing import Any, get_args

import click
from pydantic.fields import FieldInfo

from kvstore.cli.output import format_duration
from kvstore.config import CacheConfig, settings_of
from kvstore.core.text import format_size, parse_duration, parse_size
from kvstore.server import main as server

# By the end of a setting's name.
_METAVARS = {
    "_file": "FILE",
    "_path": "DIR",
    "_url": "URL",
    "listen": "ADDRESS",
    "_share": "FRACTION",
    "_shares": "ID=FRACTION",
    "_name": "NAME",
}


def _metavar(name: str, field: FieldInfo) -> str:
    optional = (getattr(each, "__metadata__", ()) for each in get_args(field.annotation))
    parsers = {getattr(each, "func", None) for each in chain(field.metadata, *optional)}
    if parsers & {parse_size, parse_duration}:
        return "SIZE" if parse_size in parsers else "TIME"
    other = "N" if field.annotation is int else "VALUE"
    return next((shown for end, shown in _METAVARS.items() if name.endswith(end)), other)


def _setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    for name in reversed(settings_of("service", "both")):
        field = CacheConfig.model_fields[name]
        text = str(field.description).replace("`", "")
        repeats = field.default in ((), {})
        metavar = _metavar(name, field)
        if repeats:
            text += " May be repeated."
        elif field.default not in (None, False):
            shown = {"SIZE": format_size, "TIME": format_duration}.get(metavar, str)
            text += f" [default: {shown(field.default)}]"
        kind: dict[str, Any] = (
            {"is_flag": True} if field.annotation is bool else {"metavar": metavar}
        )
        flag = "--" + name.replace("_", "-")
        option = click.option(flag, default=None, multiple=repeats, help=text, **kind)
        command = option(command)
    return command


@click.command()
@click.option(
    "--config", "path", metavar="FILE", help="A YAML file of settings. Defaults to $KVSTORE_CONFIG."
)
@_setting_flags
def serve(path: str | None, **flags: Any) -> None:
    """Run the node service, which holds this machine's cache.

    Each flag is also a setting: --host-memory is host_memory in the --config file, and
    KVSTORE_HOST_MEMORY in the environment. Flags override variables, which override the file.

    Write a SIZE like 64GiB, and a TIME like 500ms, 10m or 1d.
    """
    given = {name: value for name, value in flags.items() if value != ()}
    server.serve(CacheConfig.load(path, **given))
    server.leave(0)
