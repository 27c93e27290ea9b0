"""`clear`, on one node or over a fleet."""

import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext
from functools import partial

import click

from kvstore.cli.fleet import Answer, Fleet, Node, NotHereError, ask, predates_fleets
from kvstore.cli.fleet_report import node_table, replies, report_nodes
from kvstore.cli.options import with_fleet
from kvstore.cli.output import complain, count_of, report
from kvstore.client.admin_client import AdminClient, Reply
from kvstore.client.blocking import on_new_thread
from kvstore.core.errors import AccessError, NotFoundError, UnavailableError
from kvstore.core.mode import Mode
from kvstore.core.stats import TIERS
from kvstore.core.text import printable

_UPPER_TIERS = TIERS[:3]
_COUNTS = {
    "device_pools": "device pools",
    "device_blocks": "device blocks",
    "host_blocks": "host blocks",
    "disk_blocks": "disk blocks",
    "remote_values": "Redis values",
}
# A clear may take hours, so a frozen node is told by its silence to this many other calls.
_MOST_SILENCES = 3
_PATIENCE = 3.0


@click.command()
@click.option(
    "--namespace", metavar="ID", help="Clear this namespace. `kvstore namespaces` lists the ids."
)
@click.option("--all", "everything", is_flag=True, help="Clear every namespace.")
@click.option(
    "--tier",
    "tiers",
    type=click.Choice(TIERS),
    multiple=True,
    help="A tier to clear. May be repeated. Defaults to device, host and disk. Redis (remote) is"
    " cleared only if you name it, because other machines share it.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@with_fleet
def clear(
    fleet: Fleet,
    as_json: bool,
    namespace: str | None,
    everything: bool,
    tiers: tuple[str, ...],
    yes: bool,
) -> None:
    """Delete cached blocks. In Redis, only kvstore's own keys are deleted.

    If you clear Redis and another tier on several nodes, the nodes are read-only until the command
    ends. Exits with 1 if a node or an engine could not be reached.
    """
    if everything == bool(namespace):
        raise click.UsageError("give --namespace ID or --all")
    if fleet.is_one_node:
        fleet.nodes[0].status = fleet.client.status()
        tiers = tiers or _tiers_of(fleet.nodes[0].status, _UPPER_TIERS)
    tiers = tiers or _UPPER_TIERS
    scope = f"namespace {printable(namespace)}" if namespace else "every namespace"
    where = "" if fleet.is_one_node else f" on {len(fleet.nodes)} nodes"
    if not (yes or click.confirm(f"Clear {scope} from {', '.join(tiers)}{where}?", err=True)):
        raise click.ClickException("nothing was cleared")
    if "device" in tiers:
        _warn_of_older_services(fleet.nodes)
    if fleet.is_one_node:
        unreached = _clear_one(fleet.client, namespace or None, tiers, as_json)
    else:
        unreached = _clear_many(fleet.nodes, namespace or None, tiers, as_json)
    if unreached:
        sys.exit(1)


def _warn_of_older_services(nodes: list[Node]) -> None:
    """They leave vLLM's own cache as it is, and do not say so."""
    for node in nodes:
        if node.status and predates_fleets(node.status):
            for engine in node.status["engines"]:
                if not engine["has_device_pool"]:
                    complain(
                        "warning",
                        f"{node}: the service is too old to clear the prefix cache of engine"
                        f" {engine['name']!r}: reset it in the engine, or upgrade the service",
                    )


def _clear_one(
    client: AdminClient, namespace: str | None, tiers: Sequence[str], as_json: bool
) -> bool:
    try:
        cleared = client.clear(namespace, tiers)
    except ValueError as error:
        # An older service refuses "disk" by listing the tiers that it knows.
        if "disk" in tiers and "device, host or remote" in str(error):
            raise ValueError(
                "the service is too old for --tier disk: upgrade the service"
            ) from None
        raise
    on_disk = f", {count_of(cleared['disk_blocks'], 'disk block')}" if "disk" in tiers else ""
    report(
        cleared,
        as_json,
        f"cleared {count_of(cleared['device_pools'], 'device pool')},"
        f" {count_of(cleared['host_blocks'], 'host block')}{on_disk}"
        f" and {count_of(cleared['remote_values'], 'Redis value')}",
    )
    for engine in cleared["unreached"]:
        complain("error", f"not reached: {engine}")
    return bool(cleared["unreached"])


def _clear_many(
    nodes: list[Node], namespace: str | None, tiers: Sequence[str], as_json: bool
) -> bool:
    """With Redis, no node writes meanwhile, and each then forgets what it has read from there.

    Every node clears Redis itself, since only it can first wait for its own writes to land.
    """
    upper = [tier for tier in tiers if tier != "remote"]
    can_come_back = bool(upper) and "remote" in tiers
    stuck: list[Node] = []
    with _read_only(nodes, stuck) if can_come_back else nullcontext():
        answers = ask(nodes, partial(_clear_node, namespace, tiers))
        if can_come_back:
            _clear_again([each for each in answers if not each.error], namespace, upper)
    done = replies(answers)
    problems = [
        f"{answer.node}: not reached: {engine}"
        for answer in answers
        for engine in answer.reply.get("unreached", ())
    ]
    if can_come_back and done and any(answer.has_failed for answer in answers):
        problems.append(
            "a node that was not cleared can put its blocks back in Redis: run this command again"
        )
    total = [sum(reply[name] for reply in done) for name in _COUNTS]
    view = node_table(list(_COUNTS.values()), answers, lambda r: [r[n] for n in _COUNTS], total)
    try:
        report_nodes(answers, as_json, view)
    finally:
        for problem in problems:
            complain("error", problem)
    return bool(problems or stuck)


def _clear_again(answers: list[Answer], namespace: str | None, tiers: Sequence[str]) -> None:
    seconds = ask([each.node for each in answers], partial(_clear_node, namespace, tiers))
    for first, second in zip(answers, seconds, strict=True):
        if second.has_failed:
            first.error = second.error
        elif not second.error:
            for name in ("device_blocks", "host_blocks", "disk_blocks"):
                first.reply[name] += second.reply[name]
            first.reply["unreached"] = second.reply["unreached"]


def _clear_node(namespace: str | None, tiers: Sequence[str], node: Node) -> Reply:
    if not (tiers := _tiers_of(node.status, tiers)):
        raise NotHereError("it has no disk tier")
    clearing, silences = on_new_thread(partial(node.client.clear, namespace, tiers)), 0
    while not wait([clearing], _PATIENCE).done:
        try:
            node.client.status()
            silences = 0
        except UnavailableError:
            if (silences := silences + 1) == _MOST_SILENCES:
                raise
    try:
        return clearing.result()
    except NotFoundError as error:
        raise NotHereError(str(error)) from None


def _tiers_of(status: Reply, tiers: Sequence[str]) -> tuple[str, ...]:
    """An older service would refuse the word "disk"."""
    return tuple(tier for tier in tiers if tier != "disk" or status["disk_health"]["drives"])


@contextmanager
def _read_only(nodes: list[Node], stuck: list[Node]) -> Iterator[None]:
    """Stops the saves of the nodes that are on. `stuck` gets those that cannot be turned back."""
    paused: list[Node] = []

    def pause(node: Node) -> Reply:
        # The survey is as old as the operator took to confirm.
        if node.client.status()["mode"] == Mode.ON:
            paused.append(node)  # First, since a call that times out may yet take effect.
            try:
                node.client.set_mode(Mode.READ_ONLY)
            except AccessError:
                paused.remove(node)
                raise
        return {}

    def resume(node: Node) -> Reply:
        # Unless an operator has turned it off since.
        return node.client.set_mode(Mode.ON) if node.client.status()["mode"] != Mode.OFF else {}

    endings = (signal.SIGTERM, signal.SIGHUP)
    handlers = {  # As Ctrl-C does, these then turn the nodes back on. `nohup` is respected.
        each: signal.signal(each, signal.default_int_handler)
        for each in endings
        if signal.getsignal(each) != signal.SIG_IGN
    }
    try:
        for answer in ask(nodes, pause):
            answer.node.problem = answer.error
        yield
    finally:
        for node in paused:
            node.problem = None
        stuck += [answer.node for answer in ask(paused, resume) if answer.error]
        for node in stuck:
            complain("error", f"{node} may still be read-only: run `kvstore mode on` there")
        for number, handler in handlers.items():
            signal.signal(number, handler)
