"""`plan`: how much host memory, disk and Redis a trace needs."""

import dataclasses
import gc
import logging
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
            raise ValueError(f"{text!r} must be a comma-separated list of sizes over 0")
        return list(dict.fromkeys(values))

    return parsed_by(parse_each)


def _blocks(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9_]*", text.strip()):
        raise ValueError(f"{text.strip()!r} is not a number of blocks: write a list like 2000,5000")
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
@click.option(
    "--blocks", type=_each(_blocks), metavar="N,N", help="Host memory capacities to try, in blocks."
)
@click.option(
    "--host-memory",
    type=_each(parse_size),
    metavar="SIZE,SIZE",
    help="Host memory capacities to try, as sizes such as 64GiB,128GiB.",
)
@click.option(
    "--model",
    metavar="MODEL",
    help="A model's name or folder, from which to read the size of its KV.",
)
@click.option(
    "--layers",
    type=_COUNT,
    metavar="N",
    help="The model's number of layers. Give it with --kv-heads and --head-dim, instead of"
    " --model.",
)
@click.option(
    "--kv-heads", type=_COUNT, metavar="N", help="The model's number of KV heads, over all ranks."
)
@click.option(
    "--head-dim", type=_COUNT, metavar="N", help="The dimension of each of the model's KV heads."
)
@click.option(
    "--dtype", metavar="DTYPE", help="The dtype that KV is stored in.  [default: 16 bits]"
)
@click.option(
    "--disk-size",
    type=parsed_by(_size),
    metavar="SIZE",
    help="Give each node a disk tier of this size.",
)
@click.option(
    "--disk-write-budget",
    type=parsed_by(_size),
    metavar="SIZE",
    help="The most that a node may write to its disk in 24 hours. The default is that of `kvstore"
    " serve`.",
)
@click.option(
    "--redis-memory",
    type=parsed_by(parse_size),
    metavar="SIZE",
    help="Add a Redis of this size (its maxmemory), which all nodes share.",
)
@click.option(
    "--nodes",
    type=_COUNT,
    default=1,
    show_default=True,
    metavar="N",
    help="The number of nodes, each with its own host memory and disk.",
)
@click.option(
    "--node-link",
    type=parsed_by(_link),
    metavar="SPEED",
    help="The speed of a node's network link, such as 25Gbit.",
)
@click.option(
    "--redis-link",
    type=parsed_by(_link),
    metavar="SPEED",
    help="The speed of a Redis shard's network link, such as 25Gbit.",
)
@click.option(
    "--block-size",
    type=_COUNT,
    metavar="N",
    help="The number of tokens in a block. Defaults to the trace's block size.",
)
@click.option(
    "--time-unit",
    type=click.Choice(list(TIME_UNITS)),
    help="The unit of the trace's timestamps. Detected by default.",
)
@click.option(
    "--ids",
    type=click.Choice(ID_KINDS),
    help="Whether each id in the trace is a hash of the whole prefix or of one block alone."
    " Detected by default.",
)
@click.option(
    "--tokenizer",
    metavar="MODEL",
    help="The tokenizer for traces that hold text. Defaults to --model.",
)
@click.option(
    "--stagger",
    type=parsed_by(parse_duration),
    default=f"{Reading.stagger:g}s",
    show_default=True,
    metavar="TIME",
    help="For agent traces: the time between the starts of two conversations.",
)
@click.option(
    "--open-chats",
    type=_COUNT,
    default=Reading.open_chats,
    show_default=True,
    metavar="N",
    help="For ShareGPT traces: how many chats run at once.",
)
@click.option(
    "--plot", metavar="FILE", help="Plot hit rate against capacity in this .png, .svg or .pdf file."
)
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
    # The policy's warnings are meant for a service's operator, and would mislead in a replay.
    logging.getLogger("kvstore.core.policy").setLevel(logging.ERROR)
    if blocks and host_memory:
        raise click.UsageError("give --blocks or --host-memory, not both")
    if (node_link or redis_link) and not redis_memory:
        raise click.UsageError("--node-link and --redis-link need --redis-memory")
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
        raise click.UsageError(
            "give either --model or --layers, --kv-heads and --head-dim, not both"
        )
    if model:
        require("transformers", "transformers")
        return shape.from_model(model, dtype)
    if all(sizes.values()):
        return shape.from_shape(dtype=dtype, **sizes)
    if dtype or any(sizes.values()):
        raise click.UsageError("give --model, or all of --layers, --kv-heads and --head-dim")
    return None
