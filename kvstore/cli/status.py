"""`status` and `top`."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import click
from rich.console import Group, RenderableType

from kvstore.cli.options import duration_option, with_client
from kvstore.cli.output import console, line, report, table
from kvstore.client.admin_client import AdminClient
from kvstore.core.errors import UnavailableError
from kvstore.core.text import format_size

Status = dict[str, Any]


@click.command()
@with_client
def status(client: AdminClient, as_json: bool) -> None:
    """Show use, hit rates, engines and health, counted from the service's start."""
    now = client.status()
    report(now, as_json, _render(now, None))


@click.command()
@duration_option("--interval", "1s", "Time between updates.")
@click.option("--count", type=click.IntRange(1), help="Stop after this many updates.")
@with_client
def top(client: AdminClient, as_json: bool, interval: float, count: int | None) -> None:
    """Show hit rates and throughput over each interval. With --json, one status a line."""
    from rich.live import Live

    before, screen = client.status(), console()
    live = Live(_render(before, before), console=screen, auto_refresh=False)
    if screen.is_terminal and not as_json:
        live.start(refresh=True)
    show: Any = partial(live.update, refresh=True) if live.is_started else screen.print
    try:
        with suppress(KeyboardInterrupt):
            for _ in range(count) if count else itertools.count():
                time.sleep(max(interval, 0.05))
                try:
                    now = client.status()
                except UnavailableError as error:
                    if not live.is_started:
                        raise
                    show(line(str(error), "red"))
                    continue
                if as_json:
                    click.echo(json.dumps(now))
                else:
                    show(_render(now, before if before["boot_id"] == now["boot_id"] else now))
                before = now
    finally:
        live.stop()


def _render(now: Status, before: Status | None) -> RenderableType:
    redis, prefetches, writes = now["redis"], now["prefetches"], now["writes"]
    advice, disk = now["advice"], now["disk_health"]
    tiers = ["device", "host", *["disk"] * bool(disk["drives"]), *["remote"] * bool(redis["url"])]
    parts: list[RenderableType] = [
        line(
            f"kvstore {now['version']}, mode {now['mode']}, up {now['uptime_seconds']:.0f} s,"
            f" boot {now['boot_id']}",
            "bold",
        ),
        "",
        table(
            ["tier", "used", "size", "pinned", "hit rate", "read", "written", "evicted"],
            [_tier_row(tier, now, before) for tier in tiers],
        ),
        "",
        *_disk_lines(disk),
        line(f"redis       {_health(redis)}", "red" if redis["problem"] else ""),
        line(
            f"prefetches  {prefetches['running']} running, {_counts(prefetches['outcomes'])},"
            f" {prefetches['wasted']} wasted"
        ),
        line(
            f"writes      {format_size(writes['queued_bytes'])} queued, blocks dropped:"
            f" {_counts(writes['dropped_blocks'])}"
        ),
        line(
            f"advice      {advice['active']} active ({format_size(advice['host_bytes'])}),"
            f" {advice['accepted']} accepted, {advice['ignored']} ignored"
        ),
        "",
    ]
    engines = [
        (
            e["name"],
            e["model"],
            f"{e['attached_ranks']}/{e['num_ranks']}"
            + (f", {e['remote_ranks']} elsewhere" if e["remote_ranks"] else ""),
            " ".join(e["namespace_ids"]),
        )
        for e in now["engines"]
    ]
    parts.append(
        table(["engine", "model", "ranks", "namespaces"], engines) if engines else "no engines"
    )
    pins = [
        (
            pin["id"],
            pin["num_blocks"],
            format_size(pin["size_bytes"]),
            f"{pin['seconds_left']:.0f} s",
        )
        for pin in now["pins"]
    ]
    if pins:
        parts += ["", table(["pin", "blocks", "size", "left"], pins)]
    return Group(*parts)


def _tier_row(tier: str, now: Status, before: Status | None) -> list[object]:
    def count(name: str) -> int:
        return int(now[tier][name] - (before[tier][name] if before else 0))

    def traffic(name: str) -> str:
        if not before:
            return format_size(count(name))
        seconds = now["uptime_seconds"] - before["uptime_seconds"]
        return f"{format_size(count(name) / seconds if seconds else 0)}/s"

    local = tier != "remote"
    sizes = [now[tier][name] for name in ("used_bytes", "capacity_bytes", "pinned_bytes")]
    queried = count("queried_blocks")
    return [
        tier,
        *(format_size(size) if local else "-" for size in sizes),
        f"{count('hit_blocks') / queried:.1%}" if queried else "-",
        traffic("read_bytes"),
        traffic("written_bytes"),
        count("evicted_blocks") if local else "-",
    ]


def _disk_lines(disk: Status) -> Iterator[RenderableType]:
    for drive in disk["drives"]:
        state = drive["state"] if drive["state"] in ("up", "loading") else drive["state"].upper()
        problem = f" ({drive['problem']})" if drive["problem"] else ""
        used = f"{format_size(drive['used_bytes'])} of {format_size(drive['capacity_bytes'])}"
        yield line(
            f"disk        {drive['path']} {state}{problem}, {used}", "red" if problem else ""
        )
    if disk["drives"]:
        left, budget = disk["write_budget_left_bytes"], disk["write_budget_bytes"]
        tight = " (tight)" if disk["write_budget_is_tight"] else ""
        written = f"{format_size(budget - left)} written of {format_size(budget)} a day{tight}"
        yield line(
            f"            {written},"
            f" errors: {disk['errors']}, checksum failures: {disk['checksum_failures']}"
        )
        yield line(f"            blocks dropped: {_counts(disk['dropped_blocks'])}")


def _health(redis: Status) -> str:
    if not redis["url"]:
        return "none"
    state = f"up, {redis['round_trip_seconds'] * 1000:.1f} ms" if redis["healthy"] else "DOWN"
    problem = f" ({redis['problem']})" if redis["problem"] else ""
    return f"{redis['url']} {state}{problem}, {redis['checksum_failures']} checksum failures"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "none yet"
