"""`mode`, `weights` and `verify`."""

import sys
from collections import deque

import click

from kvstore.cli.fleet import Fleet, Node, NotHereError, ask, group_by, predates_fleets
from kvstore.cli.fleet_report import name_nodes, node_table, report_nodes
from kvstore.cli.options import with_fleet
from kvstore.cli.output import progress_bar, report
from kvstore.client.admin_client import Reply
from kvstore.core.errors import NotFoundError
from kvstore.core.mode import Mode
from kvstore.core.stats import TIERS
from kvstore.core.text import check_name, format_size


@click.command()
@click.argument("mode", type=click.Choice([mode.value for mode in Mode]), required=False)
@with_fleet
def mode(fleet: Fleet, as_json: bool, mode: str | None) -> None:
    """Show or set the cache's mode.

    `on` loads and saves blocks. `read-only` loads blocks but saves none. `off` makes every request
    miss. The mode lasts until you set another or the service restarts.
    """

    def get_or_set(node: Node) -> Reply:
        if mode:
            return node.client.set_mode(Mode(mode))
        return {"mode": (node.status or node.client.status())["mode"]}

    if fleet.is_one_node:
        reply = get_or_set(fleet.nodes[0])
        was = f" (it was {reply['previous']})" if mode else ""
        report(reply, as_json, f"the mode is {reply['mode']}{was}")
        return
    answers = ask(fleet.nodes, get_or_set)
    modes = {answer.node: answer.reply["mode"] for answer in answers if not answer.error}
    groups = group_by(modes, modes.__getitem__)
    summary = [
        f"{len(nodes)} of {len(answers)} nodes have the mode {name}"
        + (f": {name_nodes(nodes)}" if len(groups) > 1 else "")
        for name, nodes in groups.items()
    ]
    columns = ["mode", "previous"] if mode else ["mode"]
    view = node_table(columns, answers, lambda reply: [reply[name] for name in columns])
    report_nodes(answers, as_json, view, *["the nodes differ"] * (len(groups) > 1), *summary)


@click.command()
@click.argument("name")
@click.option("--engine", metavar="NAME", help="Name the weights of this engine.")
@click.option(
    "--model",
    metavar="NAME",
    help="Name the weights of every attached engine that runs this model.",
)
@with_fleet
def weights(fleet: Fleet, as_json: bool, name: str, engine: str | None, model: str | None) -> None:
    """Name a vLLM or SGLang engine's new weights, so that it shares blocks again.

    Run this after you update a running engine's weights. vLLM must have reset its caches first, as
    /pause does. Engines that started from the same weights and get the same NAME share blocks.
    Never use one name for two sets of weights.
    """
    if bool(engine) == bool(model):
        raise click.UsageError("give --engine or --model")
    check_name(name)
    if fleet.is_one_node:
        reply = fleet.client.name_weights(name, engine or None, model or None)
        report(reply, as_json, *(f"{each} has the weights {name}" for each in reply["engines"]))
        return

    def name_there(node: Node) -> Reply:
        try:
            return node.client.name_weights(name, engine or None, model or None)
        except NotFoundError as error:
            raise NotHereError(str(error)) from None

    answers = ask(fleet.nodes, name_there)
    view = node_table([f"engines with {name}"], answers, lambda reply: [" ".join(reply["engines"])])
    report_nodes(answers, as_json, view)


@click.command()
@click.option("--namespace", metavar="ID", help="Check only this namespace.")
@click.option("--drop", is_flag=True, help="Delete the values that fail their checksum.")
@click.option(
    "--tier",
    "tiers",
    type=click.Choice(TIERS[2:]),
    multiple=True,
    help="Check only the disk, or only Redis (remote). Defaults to both.",
)
@with_fleet
def verify(
    fleet: Fleet, as_json: bool, namespace: str | None, drop: bool, tiers: tuple[str, ...]
) -> None:
    """Read everything that kvstore has stored on disk and in Redis, and check its checksums.

    Exits with 1 if a value is damaged, unless --drop deletes it.
    """
    client = fleet.client
    if "disk" in tiers:  # An older service would check Redis instead.
        _require_disk(client.status())
    steps = client.verify(namespace, drop, tiers or TIERS[2:])
    totals = next(steps)
    if as_json:
        totals = (deque(steps, maxlen=1) or [totals])[0]
    else:
        with progress_bar("verifying", "values") as update:
            for totals in steps:
                update(totals["checked_values"], None)
            update(totals["checked_values"], totals["checked_values"])
    report(
        totals,
        as_json,
        *(f"bad: {key}" for key in totals["bad_keys"]),
        f"{totals['checked_values']} values checked ({format_size(totals['checked_bytes'])}):"
        f" {totals['bad_values']} bad, {totals['dropped_values']} dropped",
    )
    if totals["bad_values"] and not drop:
        sys.exit(1)


def _require_disk(status: Reply) -> None:
    if not status["disk_health"]["drives"]:
        advice = (
            "upgrade the service and set one" if predates_fleets(status) else "drop --tier disk"
        )
        raise ValueError(f"this service has no disk_path: {advice}")
