"""`plan`: how much host memory, disk and Redis a trace needs."""

import gc
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import RenderableType

from kvstore.cli.output import json_option, parsed_by, progress_bar, report, require, table
from kvstore.core.text import format_size, parse_size, printable
from kvstore.tools.plan import shape
from kvstore.tools.plan.fleet import Fleet
from kvstore.tools.plan.replay import NAMES
from kvstore.tools.plan.report import LOWER_TIERS, default_capacities, make_plan
from kvstore.tools.plan.trace import read_trace

_MOONCAKE_BLOCK_SIZE = 512
_COUNT = click.IntRange(1)


def _each(parse: Callable[[str], int]) -> Callable[[str], list[int]]:
    def parse_each(text: str) -> list[int]:
        values = [parse(part) for part in text.split(",") if part.strip()]
        if min(values, default=0) < 1:
            raise ValueError(f"{text!r} must be sizes over 0, with commas between")
        return list(dict.fromkeys(values))

    return parsed_by(parse_each)


def _blocks(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9_]*", text.strip()):
        raise ValueError(f"{text.strip()!r} is no number of blocks: write them like 2000,5000")
    return int(text)


def _size(text: str) -> int:
    if not (size := parse_size(text)):
        raise ValueError(f"{text!r} must be a size over 0")
    return size


def _link(text: str) -> float:
    """Bytes a second."""
    match = re.fullmatch(r"([\d.]+\s*[kmgt]?)(?:bit|bps|be)(?:/s)?", text.strip().lower())
    if not (match and parse_size(match[1])):
        raise ValueError(f"{text!r} is not a link's speed: write it like 25Gbit")
    return parse_size(match[1]) / 8


@click.command()
@click.argument("trace_file", metavar="TRACE")
@click.option("--blocks", type=_each(_blocks), metavar="N,N", help="Capacities to try, in blocks.")
@click.option("--host-memory", type=_each(parse_size), metavar="SIZE,SIZE", help="Or in bytes.")
@click.option("--block-size", type=_COUNT, help="Tokens that an id stands for.  [default: 512]")
@click.option("--model", help="A model's name or folder, for the size of its KV.")
@click.option("--layers", type=_COUNT, help="Or its shape: layers,")
@click.option("--kv-heads", type=_COUNT, help="KV heads over all ranks,")
@click.option("--head-dim", type=_COUNT, help="and the size of a head.")
@click.option("--dtype", help="What the KV is stored as.  [default: 16 bits]")
@click.option(
    "--disk-size", type=parsed_by(_size), metavar="SIZE", help="Add a disk tier to each node."
)
@click.option(
    "--disk-write-budget",
    type=parsed_by(_size),
    metavar="SIZE",
    help="The most that a node may write to it in 24 hours.  [default: the service's]",
)
@click.option(
    "--redis-memory", type=parsed_by(parse_size), metavar="SIZE", help="Add a Redis tier below."
)
@click.option("--nodes", type=_COUNT, default=1, help="Machines, each with that memory and disk.")
@click.option(
    "--node-link", type=parsed_by(_link), metavar="SPEED", help="A node's link, such as 25Gbit."
)
@click.option("--redis-link", type=parsed_by(_link), metavar="SPEED", help="A Redis shard's link.")
@click.option("--plot", metavar="FILE", help="Draw the curves, as .png, .svg or .pdf.")
@json_option
def plan(
    trace_file: str,
    blocks: list[int] | None,
    host_memory: list[int] | None,
    block_size: int | None,
    disk_size: int | None,
    disk_write_budget: int | None,
    redis_memory: int | None,
    nodes: int,
    node_link: float | None,
    redis_link: float | None,
    plot: str | None,
    as_json: bool,
    **kv: Any,
) -> None:
    """Replay a trace in Mooncake's JSON Lines, and show the hit rate by capacity."""
    if blocks and host_memory:
        raise click.UsageError("give --blocks or --host-memory, not both")
    if (node_link or redis_link) and not redis_memory:
        raise click.UsageError("links carry Redis's traffic: give --redis-memory too")
    if disk_write_budget and not disk_size:
        raise click.UsageError("--disk-write-budget needs --disk-size")
    token_bytes = _token_bytes(**kv)
    if (host_memory or disk_size or redis_memory) and not token_bytes:
        raise click.UsageError(
            "sizes in bytes need --model, or --layers, --kv-heads and --head-dim"
        )
    if plot:
        require("plot", "matplotlib")
        from kvstore.tools.plan.plot import check_target, draw

        check_target(plot)
    trace = read_trace(trace_file)
    gc.freeze()  # Otherwise each collection goes over the whole trace again.
    if not block_size and len(trace.block_sizes) > 1:
        raise ValueError(f"the trace mixes block sizes {sorted(trace.block_sizes)}: split it")
    block_size = block_size or min(trace.block_sizes, default=_MOONCAKE_BLOCK_SIZE)

    def in_blocks(size: int) -> int:
        if size < (block_bytes := block_size * (token_bytes or 1)):
            raise ValueError(
                f"{format_size(size)} is less than a block, {format_size(block_bytes)}"
            )
        return size // block_bytes

    redis_blocks = in_blocks(redis_memory) if redis_memory else 0
    fleet = Fleet(block_size, token_bytes, redis_blocks, nodes, node_link, redis_link)
    if disk_size:
        fleet = fleet.with_disk(disk_size, disk_write_budget)
    capacities = blocks or list(map(in_blocks, host_memory or ())) or default_capacities(trace)
    with progress_bar("replaying", "requests") as update:
        result = make_plan(trace, capacities, fleet, update)
    asked = {in_blocks(size): size for size in host_memory or ()}
    for row in result["results"] if asked else ():
        row["host_bytes"] = asked[row["blocks"]]
    report(result, as_json, *_describe(result, fleet))
    if plot:
        draw(result, printable(Path(trace_file).name), plot)


def _token_bytes(model: str | None, dtype: str | None, **sizes: Any) -> int | None:
    if model and any(sizes.values()):
        raise click.UsageError("give --model or a shape, not both")
    if model:
        require("transformers", "transformers")
        return shape.from_model(model, dtype)
    if all(sizes.values()):
        return shape.from_shape(dtype=dtype, **sizes)
    if dtype or any(sizes.values()):
        raise click.UsageError("a shape is --layers, --kv-heads and --head-dim together")
    return None


def _describe(result: dict[str, Any], fleet: Fleet) -> Iterator[RenderableType]:
    yield (
        "{requests:,} requests ask for {total_blocks:,} blocks of {block_size} tokens, of which"
        " {distinct_blocks:,} are distinct.".format(**result)
    )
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
