"""The commands that list or change what a service holds."""

import sys
from collections import deque

import click

from kvstore.cli.options import with_client
from kvstore.cli.output import progress_bar, report, table
from kvstore.client.admin_client import AdminClient
from kvstore.core.mode import Mode
from kvstore.core.stats import TIERS
from kvstore.core.text import check_name, format_size, printable


@click.command()
@click.argument("namespace", required=False)
@with_client
def namespaces(client: AdminClient, as_json: bool, namespace: str | None) -> None:
    """List the namespaces in every tier, or every field of one."""
    listed = [each for each in client.namespaces()["namespaces"] if namespace in (None, each["id"])]
    if namespace and not listed:
        raise ValueError(f"there is no namespace {namespace!r}")
    rows = [
        (
            each["id"],
            each["fields"]["model"],
            each["fields"].get("revision", "")[:12],
            each["fields"].get("dtype", ""),
            each["fields"]["block_size"],
            format_size(each["host_bytes"]),
            format_size(each["disk_bytes"])
            if each["fields"]["model"]
            else f"{each['disk_blocks']} blocks",
            "yes" if each["in_remote"] else "no",
            " ".join(each["engines"]),
        )
        for each in listed
    ]
    view = table(
        ["id", "model", "revision", "dtype", "block", "host", "disk", "redis", "engines"], rows
    )
    if namespace:
        view = table(["field", "value"], listed[0]["fields"].items())
    report({"namespaces": listed}, as_json, view if listed else "no namespaces")


@click.command()
@click.argument("pin_id")
@with_client
def unpin(client: AdminClient, as_json: bool, pin_id: str) -> None:
    """End a pin. `status` lists them."""
    client.unpin(pin_id)
    report({"unpinned": pin_id}, as_json, f"unpinned {pin_id}")


@click.command()
@click.option("--namespace", metavar="ID", help="One namespace.")
@click.option("--all", "everything", is_flag=True, help="Every namespace.")
@click.option(
    "--tier",
    "tiers",
    type=click.Choice(TIERS),
    multiple=True,
    help="May be repeated. Defaults to device, host and disk: other machines share Redis.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@with_client
def clear(
    client: AdminClient,
    as_json: bool,
    namespace: str | None,
    everything: bool,
    tiers: tuple[str, ...],
    yes: bool,
) -> None:
    """Forget blocks. No Redis key is touched that is not ours."""
    if everything == bool(namespace):
        raise click.UsageError("give --namespace ID or --all")
    if not tiers:  # An older service would refuse the word "disk".
        tiers = ("device", "host", *["disk"] * _has_disk(client))
    scope = f"namespace {printable(namespace)}" if namespace else "every namespace"
    if not (yes or click.confirm(f"Clear {scope} from {', '.join(tiers)}?", err=True)):
        raise click.ClickException("nothing was cleared")
    cleared = client.clear(namespace or None, tiers)
    on_disk = f", {cleared['disk_blocks']} disk blocks" if "disk" in tiers else ""
    report(
        cleared,
        as_json,
        f"cleared {cleared['device_pools']} device pools, {cleared['host_blocks']} host blocks"
        f"{on_disk} and {cleared['remote_values']} Redis values",
    )


@click.command()
@click.argument("mode", type=click.Choice([mode.value for mode in Mode]), required=False)
@with_client
def mode(client: AdminClient, as_json: bool, mode: str | None) -> None:
    """Show or set the mode. It holds until the service restarts."""
    reply = client.set_mode(Mode(mode)) if mode else {"mode": client.status()["mode"]}
    was = f" (it was {reply['previous']})" if mode else ""
    report(reply, as_json, f"the mode is {reply['mode']}{was}")


@click.command()
@click.argument("name")
@click.option("--engine", metavar="NAME", help="This engine.")
@click.option("--model", metavar="NAME", help="Every engine here that runs this model.")
@with_client
def weights(
    client: AdminClient, as_json: bool, name: str, engine: str | None, model: str | None
) -> None:
    """Name the weights that a vLLM or SGLang engine has had since its last reset.

    Engines that started from the same weights and get the same NAME share blocks. Never use a
    name for two sets of weights.
    """
    if bool(engine) == bool(model):
        raise click.UsageError("give --engine or --model")
    reply = client.name_weights(check_name(name), engine or None, model or None)
    report(reply, as_json, *(f"{each} has the weights {name}" for each in reply["engines"]))


@click.command()
@click.option("--namespace", metavar="ID", help="Only this namespace.")
@click.option("--drop", is_flag=True, help="Delete the values that fail.")
@click.option(
    "--tier", "tiers", type=click.Choice(TIERS[2:]), multiple=True, help="Defaults to both."
)
@with_client
def verify(
    client: AdminClient, as_json: bool, namespace: str | None, drop: bool, tiers: tuple[str, ...]
) -> None:
    """Read and check every value of ours on disk and in Redis. Exits with 1 if bad ones remain."""
    if "disk" in tiers and not _has_disk(client):  # An older service would check Redis instead.
        raise ValueError("this service has no disk_path")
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


def _has_disk(client: AdminClient) -> bool:
    return bool(client.status()["disk_health"]["drives"])
