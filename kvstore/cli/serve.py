"""`serve`, with a flag for each of the service's settings."""

from collections.abc import Callable
from typing import Any

import click

from kvstore.config import CacheConfig, settings_of
from kvstore.server import main as server


def _setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    for name in reversed(settings_of("service", "both")):
        field = CacheConfig.model_fields[name]
        text = str(field.description).replace("`", "")
        repeats = field.default in ((), {})
        if not repeats and field.default not in (None, False):
            text += f" [default: {field.default}]"
        kind: dict[str, Any] = (
            {"is_flag": True} if field.annotation is bool else {"metavar": "VALUE"}
        )
        flag = "--" + name.replace("_", "-")
        option = click.option(flag, default=None, multiple=repeats, help=text, **kind)
        command = option(command)
    return command


@click.command()
@click.option("--config", "path", metavar="FILE", help="A YAML file of settings.")
@_setting_flags
def serve(path: str | None, **flags: Any) -> None:
    """Run the node service. Flags override KVSTORE_* variables, which override the file."""
    given = {name: value for name, value in flags.items() if value != ()}
    server.serve(CacheConfig.load(path, **given))
    server.leave(0)
