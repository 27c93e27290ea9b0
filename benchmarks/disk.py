"""The disk tier beside fio and LMCache, and with a million blocks. It prints Markdown tables."""

import argparse
import shutil
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from disk_restart import BATCH, restart, write_long_chains, write_single_blocks
from disk_transfers import FIO, LMCACHE_CACHED, LMCACHE_DIRECT, compare_transfers

from kvstore.core.text import format_size, parse_size

BLOCK_SIZES = 256 << 10, 2 << 20
# LMCache's chunks and fio's threads must divide the size.
SIZE_STEP = 32 << 20


def transfers(args: argparse.Namespace) -> None:
    rows = {}
    for block_bytes in BLOCK_SIZES:
        name = f"{format_size(block_bytes)} blocks"
        with scratch(args.folder) as folder:
            update = partial(say, f"{name}: round {{}} of {{}}")
            for row in compare_transfers(folder, args.size, block_bytes, args.rounds, update):
                rows[f"{row['path'].capitalize()}, {name}"] = row
    heads = ["fio", "Ratio", "LMCache, direct I/O", "Ratio", "LMCache, page cache", "Ratio"]
    print_table(
        ["GB/s", "kvstore", *heads],
        ([name, spread(row["ours"]), *beside_peers(row)] for name, row in sorted(rows.items())),
    )
    print_table(
        ["GB/s", "Every setting", ""],
        (
            [name, setting, spread(figures)]
            for name, row in sorted(rows.items())
            for setting, figures in row["all_limits"].items()
        ),
    )


def beside_peers(row: Mapping[str, Any]) -> Iterator[str]:
    """Each peer's best setting counts."""
    for peer in (FIO, LMCACHE_DIRECT, LMCACHE_CACHED):
        settings = (each for name, each in row["all_limits"].items() if name.startswith(peer))
        best = max(settings, key=lambda each: each["median"])
        yield spread(best)
        yield f"{row['ours']['median'] / best['median']:.2f}x"


def restarts(args: argparse.Namespace) -> None:
    columns = {}
    writers = {f"Chains of {BATCH:,}": write_long_chains, "Chains of one": write_single_blocks}
    for name, write in writers.items():
        say("{}: writing {:,} blocks, then restarting", name, args.blocks)
        with scratch(args.folder) as folder:
            written = write(folder, args.blocks)
            runs = [restart(folder, args.blocks) for _ in range(args.restarts)]
        columns[name] = [
            summary([each.first_answer_seconds for each in runs], 2),
            summary([each.index_seconds for each in runs], 1),
            summary([each.slowest_call_seconds * 1000 for each in runs], 0),
            f"{written:.0f}",
            summary([each.bytes_a_block for each in runs], 0),
        ]
    labels = (
        "From the start to the first answer, s",
        "From the start until the index is back, s",
        "The slowest call meanwhile, ms",
        "Memory for each block after writing, bytes",
        "Memory for each block after a restart, bytes",
    )
    print_table([f"{args.blocks:,} blocks", *columns], zip(labels, *columns.values(), strict=True))


def spread(figures: Mapping[str, float], digits: int = 2) -> str:
    return "{median:.{0}f} ({min:.{0}f}-{max:.{0}f})".format(digits, **figures)


def summary(values: list[float], digits: int) -> str:
    figures = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return spread(figures, digits)


def print_table(heads: list[str], rows: Iterable[Iterable[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (heads, *rows)]
    print("", lines[0], "|---" * len(heads) + "|", *lines[1:], "", sep="\n", flush=True)


def say(text: str, *values: object) -> None:
    print(text.format(*values), file=sys.stderr)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kvstore-bench-", dir=parent) as folder:
        yield Path(folder).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=("transfers", "restarts"), help="one of the two parts")
    # /tmp is often in memory.
    add("--folder", type=Path, default="/var/tmp", help="on the drive to measure, with 5 GB free")
    add("--size", type=parse_size, default="512MiB", help="moved in each round")
    add("--rounds", type=int, default=5, help="of transfers, after one that is not counted")
    add("--blocks", type=int, default=1_000_000, help="of 4 KiB, for the restarts")
    add("--restarts", type=int, default=3, help="for each length of chain")
    args = parser.parse_args()
    if min(args.size, args.rounds, args.blocks, args.restarts) < 1:
        parser.error("sizes and counts must be positive")
    if args.size % SIZE_STEP or args.blocks % BATCH:
        parser.error(f"--size goes in steps of {format_size(SIZE_STEP)}, and --blocks of {BATCH}")
    if not args.folder.is_dir():
        parser.error(f"--folder {args.folder} is not a folder")
    if args.only != "restarts" and not shutil.which("fio"):
        parser.error("fio is not on PATH: `make bench-disk` installs it")
    return args


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the gigabytes are removed.
    for part in (transfers, restarts):
        if args.only in (None, part.__name__):
            part(args)


if __name__ == "__main__":
    main()
