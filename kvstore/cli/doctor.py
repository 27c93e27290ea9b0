"""`doctor`."""

import sys
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import click
from click.core import ParameterSource
from rich.console import RenderableType

from kvstore.cli.fleet import Fleet, Node, ask, group_by
from kvstore.cli.fleet_report import name_nodes, node_table, replies, report_nodes
from kvstore.cli.options import with_fleet
from kvstore.cli.output import report, table
from kvstore.client.admin_client import Reply
from kvstore.core.checks import result
from kvstore.core.errors import ConfigError, UnavailableError
from kvstore.core.text import format_size

_COLUMNS = ("level", "name", "finding", "advice")
_HEADINGS = ("", "check", "finding", "what to do")
_LEVELS = ("ok", "warning", "error")
_COMPARED: dict[str, Callable[[Node], str]] = {
    "version": lambda node: node.status["version"],
    "mode": lambda node: node.status["mode"],
    "redis_url": lambda node: node.status["redis"]["url"] or "none",
    "host_memory": lambda node: format_size(node.status["host"]["capacity_bytes"]),
    "disk_size": lambda node: format_size(node.status["disk"]["capacity_bytes"]),
}


@click.command()
@click.option("--config", "path", metavar="FILE", help="Check the settings in this YAML file.")
@click.option("--redis-url", metavar="URL", help="Check the Redis at this URL.")
@click.option(
    "--host-memory", metavar="SIZE", help="Check that this much host memory fits the memory limit."
)
@click.option(
    "--disk-path",
    metavar="DIR",
    multiple=True,
    help="Check this folder for use as a disk tier. May be repeated.",
)
@click.option("--disk-size", metavar="SIZE", help="The size of the disk tier in --disk-path.")
@with_fleet
def doctor(fleet: Fleet, as_json: bool, path: str | None, **flags: Any) -> None:
    """Check the settings, the memory limit, the disk and Redis, and say what to fix.

    By default, this checks the running service. With --config, --redis-url, --host-memory or
    --disk-path, it checks those settings instead and needs no service. Exits with 1 if a check
    finds an error.
    """
    if path or any(flags.values()):
        checks = _check_here(path, {name: value for name, value in flags.items() if value != ()})
    elif not fleet.is_one_node:
        _check_nodes(fleet.nodes, as_json)
        return
    else:
        try:
            checks = fleet.client.diagnose()["checks"]
        except UnavailableError as error:
            source = click.get_current_context().get_parameter_source("service")
            level = "warning" if source is ParameterSource.DEFAULT else "error"
            advice = "Start the service. The other checks used this shell's settings."
            checks = [result("service", str(error), advice, level), *_check_here(None, {})]
    rows = [[check[column] for column in _COLUMNS] for check in checks]
    report({"checks": checks}, as_json, table(_HEADINGS, rows))
    if any(check["level"] == "error" for check in checks):
        sys.exit(1)


def _check_nodes(nodes: list[Node], as_json: bool) -> None:
    """Shows only what needs attention, each finding once with the nodes that have it."""
    answers = ask(nodes, lambda node: node.client.diagnose())
    nodes_with: dict[tuple[str, ...], list[Node]] = {}
    for answer in answers:
        for check in answer.reply.get("checks", ()):
            if check["level"] != "ok":
                nodes_with.setdefault(tuple(map(check.get, _COLUMNS)), []).append(answer.node)
    rows = [
        [*finding, "all" if len(some) == len(nodes) else name_nodes(some)]
        for finding, some in sorted(nodes_with.items(), key=itemgetter(0))
    ]
    every = [check for reply in replies(answers) for check in reply["checks"]]
    parts: list[RenderableType] = [
        node_table(_LEVELS, answers, lambda reply: _by_level(reply["checks"]), _by_level(every))
    ]
    if rows:
        parts += ["", table([*_HEADINGS, "nodes"], rows)]
    if differences := _differences([node for node in nodes if node.status]):
        rows = [
            [name, value, name_nodes(some)]
            for name, groups in differences.items()
            for value, some in groups.items()
        ]
        parts += ["", table(["the nodes differ in", "value", "nodes"], rows)]
    plain = {
        name: {value: [str(node.address) for node in some] for value, some in groups.items()}
        for name, groups in differences.items()
    }
    report_nodes(answers, as_json, *parts, differences=plain)
    if any(check["level"] == "error" for check in every):
        sys.exit(1)


def _by_level(checks: list[Reply]) -> list[int]:
    return [sum(check["level"] == level for check in checks) for level in _LEVELS]


def _differences(nodes: list[Node]) -> dict[str, dict[str, list[Node]]]:
    compared = {name: group_by(nodes, read) for name, read in _COMPARED.items()}
    return {name: groups for name, groups in compared.items() if len(groups) > 1}


def _check_here(path: str | None, flags: dict[str, Any]) -> list[dict[str, str]]:
    from kvstore.config import CacheConfig
    from kvstore.server.doctor import diagnose

    try:
        return diagnose(CacheConfig.load(path, **flags))
    except ConfigError as error:
        return [
            result(
                "config",
                str(error),
                "Correct the setting, and run `kvstore doctor` again.",
                "error",
            )
        ]
