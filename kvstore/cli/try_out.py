"""`demo` and `bench`, which need torch."""

import signal
import sys
from typing import Any

import click

from kvstore.cli.output import console, json_option, line, progress_bar, report, require, table
from kvstore.core.text import parse_size, read_text

_redis_url = click.option(
    "--redis-url",
    metavar="URL",
    help="The Redis to use. By default, a temporary one is started if redis-server is on PATH.",
)
device_option = click.option(
    "--device",
    default="auto",
    show_default=True,
    metavar="DEVICE",
    help="The device to run on: cpu, cuda or cuda:N. auto is CUDA if there is a GPU.",
)


@click.command()
@click.option(
    "--model",
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
    show_default=True,
    help="A Hugging Face model's name or folder.",
)
@click.option(
    "--prompt-file",
    metavar="FILE",
    help="A text file for the model to read. Defaults to a built-in document.",
)
@click.option("--question", help="The question to ask about the document.")
@_redis_url
@device_option
@json_option
def demo(as_json: bool, prompt_file: str | None, **options: Any) -> None:
    """Show how much a cache hit cuts the time to first token, on a real model.

    One process reads a document and stores its KV. Other processes then load that KV from a
    temporary disk tier or from Redis, instead of computing it.
    """
    require("transformers", "torch", "transformers")
    from kvstore.tools.demo import run_demo

    document = read_text(prompt_file) if prompt_file else None
    # As for Ctrl-C, so that the temporary folder is removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    result = run_demo(document=document, say=_say, progress_bar=progress_bar, **options)
    runs = {"cold": result["cold"], "from disk": result["disk"]}
    speed = f"The first token comes {result['disk_speedup']:.1f}x as fast from disk"
    if result["has_redis"]:
        runs["from Redis"] = result["warm"]
        speed += f", and {result['speedup']:.1f}x as fast from Redis"
    rows = [
        (label, *(form.format(run[name]) for run in runs.values()))
        for label, name, form in (
            ("time to first token", "first_token_seconds", "{:.3f} s"),
            ("  of which prefetch", "prefetch_seconds", "{:.3f} s"),
            ("blocks from disk", "from_disk", "{}"),
            ("blocks from Redis", "from_redis", "{}"),
            ("blocks from host memory", "from_host", "{}"),
            ("tokens computed", "computed_tokens", "{}"),
        )
    ]
    verdict = "the same" if result["same_tokens"] else "DIFFERENT"
    report(
        result,
        as_json,
        "",
        f"Q: {result['question']}",
        f"A: {' '.join(result['warm']['answer'].split())}",
        "",
        table(["", *runs], rows),
        "",
        f"{speed}. The generated tokens are {verdict}.",
    )
    if not result["same_tokens"]:
        sys.exit(1)


@click.command()
@click.option(
    "--size",
    metavar="SIZE",
    default="512MiB",
    show_default=True,
    help="How much KV to move in each round.",
)
@click.option(
    "--block-bytes",
    metavar="SIZE",
    default="2MiB",
    show_default=True,
    help="The size of one block: a multiple of 256KiB.",
)
@click.option(
    "--rounds",
    type=click.IntRange(1),
    default=7,
    show_default=True,
    metavar="N",
    help="How many times to time each path.",
)
@_redis_url
@device_option
@json_option
def bench(as_json: bool, size: str, block_bytes: str, **options: Any) -> None:
    """Time saves, loads and lookups on this machine.

    Each path is compared with its limit: the same work done by a plain memcpy, a bare socket or an
    idle gRPC call.
    """
    require("torch", "torch", "numpy")
    from kvstore.tools.bench.paths import run_bench

    result = run_bench(
        parse_size(size), parse_size(block_bytes), say=_say, progress_bar=progress_bar, **options
    )

    def spread(figures: dict[str, float], unit: str) -> str:
        return f"{figures['median']:.2f} {unit} ({figures['min']:.2f}-{figures['max']:.2f})"

    rows = [
        (
            row["path"],
            spread(row["ours"], row["unit"]),
            spread(row["limit"], row["unit"]),
            f"{row['ratio']:.2f}x",
            row["limit_is"],
        )
        for row in result["results"]
    ]
    report(
        result,
        as_json,
        table(["path", "kvstore", "limit", "kvstore / limit", "the limit is"], rows),
        "",
        *_copy_summary(result),
    )


def _copy_summary(result: dict[str, Any]) -> list[str]:
    ratios, matmul = result["copy_ratios"], result["matmul_beside_saves"]
    lines = [
        f"During continuous saves at {matmul['save_gb_per_second']:.1f} GB/s, a matmul's time"
        f" changes by {matmul['slowdown']:+.1%}."
    ]
    if gpu := result["gpu"]:
        lines += [
            f"On this {gpu}, saves reach {ratios['device_to_host']:.2f}x a pinned cudaMemcpy and"
            f" loads {ratios['host_to_device']:.2f}x.",
        ]
    return lines


def _say(text: str) -> None:
    console(stderr=True).print(line(text))
