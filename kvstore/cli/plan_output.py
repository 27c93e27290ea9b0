"""A plan, in tables and sentences."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from kvstore.cli.output import format_duration, table
from kvstore.core.text import format_size
from kvstore.tools.plan.fleet import Fleet
from kvstore.tools.plan.replay import NAMES
from kvstore.tools.plan.report import LOWER_TIERS


def describe(result: dict[str, Any], fleet: Fleet) -> Iterator[RenderableType]:
    span = f", over {format_duration(result['seconds'])}" if result["seconds"] else ""
    yield f"Read as {' and '.join(result['layouts'])}{span}."
    yield from result["notes"]
    yield (
        "{requests:,} requests ask for {total_blocks:,} blocks of {block_size} tokens, of which"
        " {distinct_blocks:,} are distinct.".format(**result)
    )
    if fleet.token_bytes:
        yield f"A token's KV takes {format_size(fleet.token_bytes)}."
    if hinted := result["hinted_requests"]:
        yield f"{hinted:,} of the requests have a return_in, which the default policy uses."
    if fleet.nodes > 1:
        yield f"Sizes are for each of {fleet.nodes} nodes, which get the requests in turn."
    rows, lower_rows, disk_loads, redis_loads = [], [], [], []
    for at in range(0, len(result["results"]), len(NAMES)):
        default, *_ = results = result["results"][at : at + len(NAMES)]
        size = {"host memory": format_size(default["host_bytes"])} if fleet.token_bytes else {}
        row = size | {"blocks": f"{default['blocks']:,}"}
        row |= {each["policy"]: f"{each['hit_rate']:.2%}" for each in results}
        lower = {tiers: default[field] for field, tiers in LOWER_TIERS.items() if field in default}
        # With both tiers these would not fit a terminal, so they get a table of their own.
        prefix = "with" if len(lower) > 1 else "default with"
        rates = {f"{prefix} {tiers}": f"{rate:.2%}" for tiers, rate in lower.items()}
        if fleet.token_bytes:
            rates["tokens saved"] = f"{default['tokens_saved']:,}"
        if len(lower) > 1:
            lower_rows.append(size | rates)
        else:
            row |= rates
        rows.append(row)
        if load := default.get("disk_load"):
            disk_loads.append(size | _describe_rates(load))
        if load := default.get("redis_load"):
            redis_loads.append(size | _describe_redis_load(load))
    yield from ("", _table(rows))
    if lower_rows:
        yield from ("", "The default policy, with tiers below host memory:", "", _table(lower_rows))
    if disk_loads:
        yield from ("", "A node's disk in the busiest minute. This is a model, not a measurement.")
        yield from ("", _table(disk_loads), "")
        # The disk is written the same whatever host memory holds.
        yield from _describe_wear(default["disk_load"], fleet)
    elif fleet.disk_bytes:
        yield "The load on the disk needs a timestamp on every line, and time between them."
    if redis_loads:
        yield from ("", "Redis in the busiest minute. This is a model, not a measurement.", "")
        yield _table(redis_loads)
    elif fleet.redis_blocks:
        yield "The load on Redis needs a timestamp on every line, and time between them."


def _table(rows: list[dict[str, str]]) -> RenderableType:
    return table(list(rows[0]), [list(row.values()) for row in rows])


def _describe_wear(load: dict[str, float], fleet: Fleet) -> Iterator[str]:
    size, budget = format_size(fleet.disk_bytes), format_size(fleet.disk_write_budget)
    yield (
        f"The busiest node writes {format_size(load['written_bytes_per_day'])} a day, which is"
        f" {load['drive_writes_per_day']:,.2f} drive writes a day for {size}."
    )
    if load["over_write_budget"]:
        yield (
            f"That is over the write budget of {budget}. The service would skip writes, so expect"
            " fewer disk hits than shown. Raise disk_write_budget if the drives can take it."
        )
    elif load["tight_write_budget"]:
        yield (
            f"That reaches the last quarter of the write budget of {budget}, where the service"
            " writes only blocks that are likely to come back. Expect fewer disk hits than shown."
        )
    else:
        yield f"That is within the write budget of {budget}."


def _describe_rates(load: dict[str, float]) -> dict[str, str]:
    return {
        "reads": f"{format_size(load['read_bytes_per_second'])}/s",
        "writes": f"{format_size(load['write_bytes_per_second'])}/s",
    }


def _describe_redis_load(load: dict[str, float]) -> dict[str, str]:
    row = _describe_rates(load) | {"shards": str(load["shards"])}
    return row | ({"of a node's link": f"{use:.0%}"} if (use := load.get("node_link_use")) else {})
