from typing import Any

import click

from kvstore.cli.settings import load, service_settings
from kvstore.server import main as server


@click.command()
@service_settings
def serve(path: str | None, **flags: Any) -> None:
    """Run the node service. Flags override KVSTORE_* variables, which override the file."""
    server.serve(load(path, flags))
    server.leave(0)
