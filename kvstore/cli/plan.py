"""`plan`: how much host memory, disk and Redis a trace needs."""

import dataclasses
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvstore.cli.output import json_option, parsed_by, progress_bar, report, require
from kvstore.cli.plan_output import describe
from kvstore.core.text import format_size, parse_duration, parse_size, printable
from kvstore.tools.plan import shape
from kvstore.tools.plan.fleet import Fleet
from kvstore.tools.plan.meanings import ID_KINDS, TIME_UNITS
from kvstore.tools.plan.report import default_capacities, make_plan
from kvstore.tools.plan.trace import Reading, read_trace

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
@click.argument("trace_file", metavar="TRACE...", nargs=-1, required=True)
@click.option("--blocks", type=_each(_blocks), metavar="N,N", help="Capacities to try, in blocks.")
@click.option("--host-memory", type=_each(parse_size), metavar="SIZE,SIZE", help="Or in bytes.")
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
    "--redis-memory", type=parsed_by(parse_size), metavar="SIZE", help="Add a Redis of this size."
)
@click.option("--nodes", type=_COUNT, default=1, help="Machines, each with that memory and disk.")
@click.option(
    "--node-link", type=parsed_by(_link), metavar="SPEED", help="A node's link, such as 25Gbit."
)
@click.option("--redis-link", type=parsed_by(_link), metavar="SPEED", help="A Redis shard's link.")
@click.option("--block-size", type=_COUNT, help="Tokens in a block.  [default: the trace's]")
@click.option(
    "--time-unit", type=click.Choice(list(TIME_UNITS)), help="Of timestamps, if the plan doubts it."
)
@click.option(
    "--ids", type=click.Choice(ID_KINDS), help="What each id is a hash of, if the plan doubts it."
)
@click.option("--tokenizer", metavar="MODEL", help="For traces with text.  [default: --model]")
@click.option(
    "--stagger",
    type=parsed_by(parse_duration),
    default=f"{Reading.stagger:g}s",
    show_default=True,
    metavar="TIME",
    help="Between the starts of agents' conversations.",
)
@click.option(
    "--open-chats",
    type=_COUNT,
    default=Reading.open_chats,
    show_default=True,
    help="How many ShareGPT chats go on at once.",
)
@click.option("--plot", metavar="FILE", help="Draw the curves, as .png, .svg or .pdf.")
@json_option
def plan(
    trace_file: tuple[str, ...],
    blocks: list[int] | None,
    host_memory: list[int] | None,
    disk_size: int | None,
    disk_write_budget: int | None,
    redis_memory: int | None,
    nodes: int,
    node_link: float | None,
    redis_link: float | None,
    plot: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Replay traces, and show the hit rate by capacity.

    A TRACE is a file or a folder: kvstore's own recordings, Mooncake's or Qwen-Bailian's JSON
    Lines, agents' conversations, logs of OpenAI requests, or ShareGPT chats.
    """
    options["tokenizer"] = options["tokenizer"] or options["model"]
    reading = Reading(**{each.name: options.pop(each.name) for each in dataclasses.fields(Reading)})
    if blocks and host_memory:
        raise click.UsageError("give --blocks or --host-memory, not both")
    if (node_link or redis_link) and not redis_memory:
        raise click.UsageError("links carry Redis's traffic: give --redis-memory too")
    if disk_write_budget and not disk_size:
        raise click.UsageError("--disk-write-budget needs --disk-size")
    token_bytes = _token_bytes(**options)
    if (host_memory or disk_size or redis_memory) and not token_bytes:
        raise click.UsageError(
            "sizes in bytes need --model, or --layers, --kv-heads and --head-dim"
        )
    if plot:
        require("plot", "matplotlib")
        from kvstore.tools.plan.plot import check_target, draw

        check_target(plot)
    trace = read_trace(*trace_file, reading=reading)
    gc.freeze()  # Otherwise each collection goes over the whole trace again.

    def in_blocks(size: int) -> int:
        if size < (block_bytes := trace.block_size * (token_bytes or 1)):
            raise ValueError(
                f"{format_size(size)} is less than a block, {format_size(block_bytes)}"
            )
        return size // block_bytes

    fleet = Fleet(trace.block_size, token_bytes, nodes, node_link, redis_link)
    if redis_memory:
        fleet = fleet.with_redis(redis_memory)
    if disk_size:
        fleet = fleet.with_disk(disk_size, disk_write_budget)
    capacities = blocks or list(map(in_blocks, host_memory or ())) or default_capacities(trace)
    with progress_bar("replaying", "requests") as update:
        result = make_plan(trace, capacities, fleet, update)
    asked = {in_blocks(size): size for size in host_memory or ()}
    for row in result["results"] if asked else ():
        row["host_bytes"] = asked[row["blocks"]]
    report(result, as_json, *describe(result, fleet))
    if plot:
        others = f" and {len(trace_file) - 1} more" if trace_file[1:] else ""
        draw(result, printable(Path(trace_file[0]).name) + others, plot)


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
