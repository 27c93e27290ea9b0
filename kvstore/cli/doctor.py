import sys
from typing import Any

import click
from click.core import ParameterSource

from kvstore.cli.options import with_client
from kvstore.cli.output import report, table
from kvstore.client.admin_client import AdminClient
from kvstore.core.checks import result
from kvstore.core.errors import ConfigError, UnavailableError


@click.command()
@click.option("--config", "path", metavar="FILE", help="Check this file, not a running service.")
@click.option("--redis-url", metavar="URL", help="Check this Redis, not a running service.")
@click.option("--host-memory", metavar="SIZE", help="Check this size, not a running service.")
@click.option(
    "--disk-path", metavar="DIR", multiple=True, help="Check this folder, not a running service."
)
@click.option("--disk-size", metavar="SIZE", help="The size for --disk-path.")
@with_client
def doctor(client: AdminClient, as_json: bool, path: str | None, **flags: Any) -> None:
    """Check the settings, the memory limit, the disk and Redis. Exits with 1 on an error."""
    if path or any(flags.values()):
        checks = _check_here(path, {name: value for name, value in flags.items() if value != ()})
    else:
        try:
            checks = client.diagnose()["checks"]
        except UnavailableError as error:
            source = click.get_current_context().get_parameter_source("service")
            level = "warning" if source is ParameterSource.DEFAULT else "error"
            advice = "Start it. The other checks used this shell's settings."
            checks = [result("service", str(error), advice, level), *_check_here(None, {})]
    columns = ("level", "name", "finding", "advice")
    rows = [[check[column] for column in columns] for check in checks]
    report({"checks": checks}, as_json, table(["", "check", "finding", "what to do"], rows))
    if any(check["level"] == "error" for check in checks):
        sys.exit(1)


def _check_here(path: str | None, flags: dict[str, Any]) -> list[dict[str, str]]:
    from kvstore.config import CacheConfig
    from kvstore.server.doctor import diagnose

    try:
        return diagnose(CacheConfig.load(path, **flags))
    except ConfigError as error:
        return [result("config", str(error), "Correct it, and run this again.", "error")]
