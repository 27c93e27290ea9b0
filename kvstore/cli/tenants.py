"""`erase` and `tenant`."""

import sys

import click

from kvstore.cli.fleet import Fleet, Node, ask, predates_fleets
from kvstore.cli.fleet_report import replies
from kvstore.cli.options import with_fleet
from kvstore.cli.output import complain, count_of, json_option, report, table
from kvstore.cli.salts import read_salt, salt_file_option, single_option
from kvstore.client.admin_client import AdminClient, Reply
from kvstore.core import tenants
from kvstore.core.errors import ConflictError

_TIERS = ("device", "host", "disk")
_TOO_OLD = "the service is too old to erase a tenant: upgrade the service, or use `kvstore clear`"
# click's own error would repeat a stray argument, which may be the salt or a part of it.
_OWN_CHECK_OF_ARGUMENTS = {"allow_extra_args": True}

_salt_option = single_option("--salt", help="The tenant's cache salt.")


@click.command(context_settings=_OWN_CHECK_OF_ARGUMENTS)
@_salt_option
@salt_file_option
@json_option
def tenant(salt: str | None, salt_file: str | None, as_json: bool) -> None:
    """Print the tenant id for a cache salt. This needs no service.

    `kvstore status`, the metrics and the tenant_shares setting name tenants by this id.
    """
    if (name := _id_of_salt(salt, salt_file)) is None:
        raise click.UsageError("give --salt or --salt-file")
    report({"tenant_id": name}, as_json, name)


@click.command(context_settings=_OWN_CHECK_OF_ARGUMENTS)
@_salt_option
@salt_file_option
@single_option(
    "--tenant", "name", metavar="ID", help="The tenant's id, as `kvstore status` shows it."
)
@with_fleet
def erase(
    fleet: Fleet, as_json: bool, salt: str | None, salt_file: str | None, name: str | None
) -> None:
    """Remove a tenant's blocks from Redis and from every node that uses that Redis.

    This does not ask for confirmation. You can send it to any one node. Only the tenant's id is
    sent, never the salt. Exits with 1 if some of the tenant's blocks may remain.
    """
    given = [each for each in (_id_of_salt(salt, salt_file), name) if each is not None]
    if len(given) != 1:
        raise click.UsageError("give one of --salt, --salt-file or --tenant")
    name = tenants.tenant_name(whose := tenants.parse_tenant(given[0].strip()))
    if whose in (tenants.NO_TENANT, tenants.UNKNOWN_TENANT):
        raise click.UsageError(f"{name!r} is not one tenant: use `kvstore clear`")
    erased = _erase(fleet.client, name) if fleet.is_one_node else _erase_through(fleet.nodes, name)
    rows = [[node["node_name"], *(node[f"{t}_blocks"] for t in _TIERS)] for node in erased["nodes"]]
    report(
        erased,
        as_json,
        f"tenant {name}: removed {count_of(erased['remote_values'], 'value')} from Redis",
        *([table(["node", *(f"{tier} blocks" for tier in _TIERS)], rows)] if rows else []),
    )
    for place in erased["unreached"]:
        complain("error", f"not reached: {place}")
    if erased["unreached"]:
        sys.exit(1)


def _id_of_salt(salt: str | None, path: str | None) -> str | None:
    if click.get_current_context().args:
        raise click.UsageError("there is a stray argument: a salt follows --salt, in quotes")
    salt = read_salt(salt, path)
    return None if salt is None else tenants.tenant_id(salt)


def _erase(client: AdminClient, name: str) -> Reply:
    try:
        return client.erase(tenant_id=name)
    except ConflictError:
        if predates_fleets(client.status()):
            raise ConflictError(_TOO_OLD) from None
        raise


def _erase_through(nodes: list[Node], name: str) -> Reply:
    """Through the first node of each Redis, and each node that has none to hear it from."""
    chosen: dict[object, Node] = {}
    unreached = []
    for node in nodes:
        if node.status and predates_fleets(node.status):
            unreached.append(f"{node}: {_TOO_OLD}")
        elif node.status:
            chosen.setdefault(node.status["redis"]["url"] or node, node)
    has_redis = any(node.status["redis"]["url"] for node in chosen.values())
    for node in nodes:
        if node.problem and has_redis:  # The reply names it, if it may still have blocks.
            complain("warning", f"{node}: {node.problem}")
        elif node.problem:
            unreached.append(f"{node}: {node.problem}")
    answers = ask(chosen.values(), lambda node: node.client.erase(tenant_id=name))
    unreached += [f"{answer.node}: {answer.error}" for answer in answers if answer.error]
    done = replies(answers)
    return {
        "tenant_id": name,
        "remote_values": sum(reply["remote_values"] for reply in done),
        "nodes": [node for reply in done for node in reply["nodes"]],
        "unreached": [*unreached, *(place for reply in done for place in reply["unreached"])],
    }
