"""`status` and `top`."""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import click
from rich.console import Group, RenderableType

from kvstore.cli.fleet import Answer, Fleet, Node
from kvstore.cli.fleet_report import by_node, exit_on_failure, replies, report_nodes
from kvstore.cli.fleet_view import render_fleet
from kvstore.cli.node_view import render_node
from kvstore.cli.options import duration_option, with_fleet
from kvstore.cli.output import console, line, report
from kvstore.client.admin_client import AdminClient
from kvstore.core.errors import UnavailableError

_all_tenants = click.option(
    "--all-tenants",
    is_flag=True,
    help="List up to 100 tenants for each node, instead of the 5 largest.",
)


@click.command()
@_all_tenants
@with_fleet
def status(fleet: Fleet, as_json: bool, all_tenants: bool) -> None:
    """Show each tier's usage, the hit rate and prefill time saved, engines, pins and health.

    Counters start at zero when the service starts.
    """
    if fleet.is_one_node:
        now = fleet.client.status()
        report(now, as_json, render_node(now, None, all_tenants))
    else:
        answers = _statuses(fleet.nodes)
        report_nodes(answers, as_json, render_fleet(answers, None, all_tenants))


@click.command()
@duration_option("--interval", "1s", "The time between updates.")
@click.option(
    "--count",
    type=click.IntRange(1),
    metavar="N",
    help="Stop after this many updates. By default, run until Ctrl-C.",
)
@_all_tenants
@with_fleet
def top(fleet: Fleet, as_json: bool, interval: float, count: int | None, all_tenants: bool) -> None:
    """Show `kvstore status` live, with hit rates and throughput over each interval.

    With --json, each update is one line of JSON.
    """
    ticks = _ticks(max(interval, 0.05), count)
    if fleet.is_one_node:
        _follow_node(fleet.client, ticks, as_json, all_tenants)
    else:
        _follow_fleet(fleet, ticks, as_json, all_tenants)


def _ticks(interval: float, count: int | None) -> Iterator[None]:
    for _ in range(count) if count else itertools.count():
        time.sleep(interval)
        yield


def _follow_node(
    client: AdminClient, ticks: Iterator[None], as_json: bool, all_tenants: bool
) -> None:
    before = client.status()
    with _screen(render_node(before, before, all_tenants), as_json) as (show, is_live):
        for _ in ticks:
            try:
                now = client.status()
            except UnavailableError as error:
                if not is_live:
                    raise
                show(line(str(error), "red"))
                continue
            if as_json:
                click.echo(json.dumps(now))
            else:
                has_restarted = before["boot_id"] != now["boot_id"]
                show(render_node(now, now if has_restarted else before, all_tenants))
            before = now


def _follow_fleet(fleet: Fleet, ticks: Iterator[None], as_json: bool, all_tenants: bool) -> None:
    """Names are resolved for each update, so nodes come and go. The last sets the exit status."""
    answers = _statuses(fleet.nodes)
    with _screen(render_fleet(answers, {}, all_tenants), as_json) as (show, _):
        for _tick in ticks:
            earlier = {each["boot_id"]: each for each in replies(answers)}
            answers = _statuses(fleet.survey())
            if as_json:
                click.echo(json.dumps(by_node(answers)))
            else:
                errors = [line(f"{a.node}: {a.error}", "red") for a in answers if a.error]
                show(Group(render_fleet(answers, earlier, all_tenants), *errors))
    exit_on_failure(answers)


def _statuses(nodes: list[Node]) -> list[Answer]:
    return [Answer(node, node.status, node.problem) for node in nodes]


@contextmanager
def _screen(
    first: RenderableType, as_json: bool
) -> Iterator[tuple[Callable[[RenderableType], None], bool]]:
    """Yields what shows an update, and whether that replaces the last. Ctrl-C ends the block."""
    from rich.live import Live

    screen = console()
    live = Live(first, console=screen, auto_refresh=False)
    if screen.is_terminal and not as_json:
        live.start(refresh=True)
    try:
        with suppress(KeyboardInterrupt):
            yield (
                (partial(live.update, refresh=True) if live.is_started else screen.print),
                live.is_started,
            )
    finally:
        live.stop()
