"""`pin` and `unpin`."""

from collections.abc import Callable

import click

from kvstore.cli.fleet import Answer, Fleet, Node, NotHereError, ask, predates_fleets
from kvstore.cli.fleet_report import node_table, replies, report_nodes
from kvstore.cli.options import duration_option, fetch_timeout_option, with_fleet
from kvstore.cli.output import complain, format_duration, report
from kvstore.cli.prompt_options import PromptOn, with_prompt
from kvstore.client.admin_client import Reply
from kvstore.core.errors import ConflictError, NotFoundError
from kvstore.core.text import format_size


@click.command()
@duration_option("--ttl", "1h", "How long to keep the pin, such as 30m, 12h or 30d.")
@click.option(
    "--label", default="", metavar="TEXT", help="A name for the pin, which `kvstore status` shows."
)
@click.option(
    "--fleet",
    "fleet_wide",
    is_flag=True,
    help="Record the pin in Redis, so that every node holds it, including new and restarted nodes.",
)
@fetch_timeout_option
@with_prompt
def pin(
    fleet: Fleet,
    prompt_on: PromptOn,
    as_json: bool,
    ttl: float,
    label: str,
    fleet_wide: bool,
    timeout: float,
) -> None:
    """Keep a prompt's stored blocks in host memory for a time.

    A pin computes nothing, so an engine must have served the prompt before. Without --fleet, only
    the nodes that --service names hold the pin, and it ends when they restart.
    """

    def pin_on(node: Node) -> Reply:
        chain = prompt_on(node).chain
        # An older service would ignore both fields.
        if (fleet_wide or label) and predates_fleets(node.status or node.client.status()):
            if fleet_wide:
                raise ConflictError("the service is too old for --fleet: upgrade the service")
            complain(
                "warning",
                f"--label is ignored by the older release at {node.address}: upgrade the service",
            )
        return node.client.pin(ttl, timeout, label=label, fleet=fleet_wide, **chain)

    if fleet.is_one_node:
        reply = pin_on(fleet.nodes[0])
        report(reply, as_json, *_describe(reply, ttl))
    elif fleet_wide:
        answers = _until_one_pins(fleet.nodes, pin_on)
        lines = [text for reply in replies(answers) for text in _describe(reply, ttl)]
        report_nodes(answers, as_json, *lines)
    else:
        answers = ask(fleet.nodes, pin_on)
        size = format_size(sum(reply["pin"]["size_bytes"] for reply in replies(answers)))
        view = node_table(["pin", "blocks", "size"], answers, _row, ["", "", size])
        lifetime = f"Each pin lasts for {format_duration(ttl)}, or until its node restarts."
        report_nodes(answers, as_json, view, *[lifetime] * bool(replies(answers)))


def _until_one_pins(nodes: list[Node], pin_on: Callable[[Node], Reply]) -> list[Answer]:
    """Any one node can record a fleet pin. The others read it from Redis."""
    refusals = []
    for node in nodes:
        if not (answer := ask([node], pin_on)[0]).error:
            return [answer, *(Answer(each, error=each.problem) for each in nodes if each.problem)]
        refusals.append(answer)
    return refusals


def _row(reply: Reply) -> list[object]:
    pinned = reply["pin"]
    blocks = f"{pinned['num_blocks']} of {reply['total_blocks']} ({reply['reason']})"
    return [pinned["id"], blocks, format_size(pinned["size_bytes"])]


def _describe(reply: Reply, ttl: float) -> list[str]:
    pinned = reply["pin"]
    label = f' "{pinned["label"]}"' if pinned["label"] else ""
    return [
        f"pin {pinned['id']}{label}: {pinned['num_blocks']} of {reply['total_blocks']} blocks"
        f" ({reply['reason']}), {format_size(pinned['size_bytes'])}, for {format_duration(ttl)}",
        *["The pin is recorded in Redis, and every node that uses it will hold the prompt."]
        * pinned["fleet"],
    ]


@click.command()
@click.argument("pin_id")
@with_fleet
def unpin(fleet: Fleet, as_json: bool, pin_id: str) -> None:
    """Release a pinned prompt. `kvstore status` lists each PIN_ID.

    Releasing a fleet pin through any one node releases it on all of them.
    """
    if fleet.is_one_node:
        fleet.client.unpin(pin_id)
        report({"unpinned": pin_id}, as_json, f"unpinned {pin_id}")
        return

    def unpin_on(node: Node) -> Reply:
        try:
            node.client.unpin(pin_id)
        except NotFoundError as error:
            # A fleet pin that it had a moment ago has been ended through another node.
            if not any(each["id"] == pin_id for each in node.status["pins"]):
                raise NotHereError(str(error)) from None
        return {"unpinned": pin_id}

    answers = ask(fleet.nodes, unpin_on)
    summary = f"unpinned {pin_id} on {len(replies(answers))} of {len(answers)} nodes"
    report_nodes(answers, as_json, *[summary] * bool(replies(answers)))
