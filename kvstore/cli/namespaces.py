"""`namespaces`."""

from collections.abc import Sequence

import click
from rich.console import RenderableType

from kvstore.cli.fleet import Fleet, Node, NotHereError, ask
from kvstore.cli.fleet_report import replies, report_nodes
from kvstore.cli.options import with_fleet
from kvstore.cli.output import format_duration, report, table
from kvstore.client.admin_client import Reply
from kvstore.core.text import format_size

_COLUMNS = ("id", "model", "revision", "dtype", "block", "host", "disk", "redis", "idle", "engines")


@click.command()
@click.argument("namespace", required=False)
@click.option(
    "--quick", is_flag=True, help="Skip the scan of Redis that measures sizes and idle times."
)
@with_fleet
def namespaces(fleet: Fleet, as_json: bool, namespace: str | None, quick: bool) -> None:
    """List the namespaces in every tier. Give a namespace's id to see all of its fields.

    A namespace holds the blocks of one model and KV layout. The `block` column is the tokens in a
    block. The `idle` column is the time since the namespace's values in Redis were last used, from
    the most recently used value to the least.
    """
    # One node measures each Redis.
    measuring = {n.status["redis"]["url"]: n for n in reversed(fleet.nodes) if n.status}.values()

    def list_on(node: Node) -> Reply:
        reply = node.client.namespaces(not quick and (fleet.is_one_node or node in measuring))
        listed = [each for each in reply["namespaces"] if namespace in (None, each["id"])]
        if namespace and not listed:
            raise NotHereError(f"there is no namespace {namespace!r}: see `kvstore namespaces`")
        return reply | {"namespaces": listed}

    if fleet.is_one_node:
        reply = list_on(fleet.nodes[0])
        report(reply, as_json, *_view([reply], bool(namespace)))
    else:
        answers = ask(fleet.nodes, list_on)
        done = replies(answers)
        report_nodes(answers, as_json, *(_view(done, bool(namespace)) if done else []))


def _view(listings: Sequence[Reply], in_full: bool) -> list[RenderableType]:
    by_id: dict[str, list[Reply]] = {}
    for listing in listings:
        for each in listing["namespaces"]:
            by_id.setdefault(each["id"], []).append(each)
    if not by_id:
        return ["no namespaces"]
    is_estimate = any(listing["remote_is_estimate"] for listing in listings)
    rows = [_row(copies, is_estimate) for copies in by_id.values()]
    view = table(_COLUMNS, ([row[name] for name in _COLUMNS] for row in rows))
    view.columns[0].no_wrap = True  # So that an id can be copied.
    if in_full:
        (copies,) = by_id.values()
        view = table(["field", "value"], _fields(copies).items())
        view.add_section()
        if any(each["remote_blocks"] for each in copies):
            view.add_row("size in Redis", rows[0]["redis"])
            view.add_row("idle in Redis", rows[0]["idle"])
    problems = dict.fromkeys(filter(None, (listing["remote_problem"] for listing in listings)))
    return [
        view,
        *["Sizes and ages in Redis are estimates, from a sample of its keys."] * is_estimate,
        *(f"Sizes in Redis could not be measured: {problem}" for problem in problems),
    ]


def _fields(copies: Sequence[Reply]) -> Reply:
    """A node whose disk has lost the description has only blank ones."""
    fields: Reply = max((each["fields"] for each in copies), key=len)
    return fields


def _row(copies: Sequence[Reply], is_estimate: bool) -> dict[str, str]:
    """Host memory and disks add up over the nodes, but they share Redis."""

    def total(name: str) -> int:
        return sum(each[name] for each in copies)

    fields, measured = _fields(copies), max(copies, key=lambda each: each["remote_blocks"])
    in_redis = "yes" if total("in_remote") else "no"
    if measured["remote_blocks"]:
        in_redis = ("~" if is_estimate else "") + format_size(measured["remote_bytes"])
    ages = (measured["remote_min_idle_seconds"], measured["remote_max_idle_seconds"])
    return {
        "id": measured["id"],
        "model": fields["model"],
        "revision": fields.get("revision", "")[:12],
        "dtype": fields.get("dtype", ""),
        "block": fields["block_size"],
        "host": format_size(total("host_bytes")),
        "disk": format_size(total("disk_bytes"))
        if fields["model"]
        else f"{total('disk_blocks')} blocks",
        "redis": in_redis,
        "idle": " to ".join(dict.fromkeys(format_duration(a) for a in ages if a is not None))
        or "-",
        "engines": " ".join(dict.fromkeys(name for each in copies for name in each["engines"])),
    }
