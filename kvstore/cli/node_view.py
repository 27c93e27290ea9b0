"""One node's status, for people."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from kvstore.cli import savings
from kvstore.cli.fleet import predates_fleets
from kvstore.cli.output import format_duration, line, table
from kvstore.cli.savings import Status
from kvstore.core.text import format_size

# An erasure should reach every node within so many seconds.
_LATE_ERASURES = 5


def render_node(now: Status, before: Status | None, all_tenants: bool) -> RenderableType:
    """With `before`, traffic and tokens are those since then."""
    redis, prefetches, writes = now["redis"], now["prefetches"], now["writes"]
    advice, disk = now["advice"], now["disk_health"]
    tiers = ["device", "host", *["disk"] * bool(disk["drives"]), *["remote"] * bool(redis["url"])]
    is_old, saved = predates_fleets(now), savings.since(now, before)
    columns = ["tier", "used", "size", "pinned", "hit rate", "read", "written", "evicted"]
    if not is_old:  # It counts hints and pins too, so it only stands in for the prompt tokens.
        columns.remove("hit rate")
    rows = [_tier_row(tier, now, before) for tier in tiers]
    parts: list[RenderableType] = [
        line(
            f"kvstore {now['version']}{'' if is_old else ' on ' + now['node_name']},"
            f" mode {now['mode']}, up {format_duration(now['uptime_seconds'])},"
            f" boot {now['boot_id']}",
            "bold",
        ),
        "",
        table(columns, ([row[column] for column in columns] for row in rows)),
        "",
        *([] if is_old else [*savings.describe(saved, tiers), ""]),
        *erasure_lines([now]),
        *_disk_lines(disk),
        line(f"redis       {_health(redis)}", "red" if redis["problem"] else ""),
        line(
            f"prefetches  {prefetches['running']} running, ended: {_counts(prefetches['outcomes'])}"
        ),
        line(f"hints       {saved.wasted} wasted" if is_old else savings.hints(saved)),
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
            + (f", {e['ranks_elsewhere']} elsewhere" if e["ranks_elsewhere"] else ""),
            " ".join(e["namespace_ids"]),
        )
        for e in now["engines"]
    ]
    parts.append(
        table(["engine", "model", "ranks", "namespaces"], engines)
        if engines
        else "no engines are attached"
    )
    if pins := [_pin_row(pin) for pin in now["pins"]]:
        parts += ["", table(["pin", "label", "scope", "blocks", "size", "expires in"], pins)]
    return Group(*parts, *savings.tenants([(now, before)], all_tenants))


def erasure_lines(statuses: Sequence[Status]) -> Iterator[RenderableType]:
    if names := sorted({name for each in statuses for name in each["erasures"]["unfinished"]}):
        yield line(f"erasures    {len(names)} unfinished: {', '.join(names)}", "red")
    behind = max((each["erasures"]["behind_seconds"] for each in statuses), default=0)
    if behind > _LATE_ERASURES:
        yield line(f"erasures    last read from Redis {format_duration(behind)} ago", "red")


def _pin_row(pin: Status) -> list[object]:
    total = f" of {pin['total_blocks']}" if pin["total_blocks"] else ""
    return [
        pin["id"],
        pin["label"],
        "fleet" if pin["fleet"] else "node",
        f"{pin['num_blocks']}{total}",
        format_size(pin["size_bytes"]),
        format_duration(pin["seconds_left"]),
    ]


def _tier_row(tier: str, now: Status, before: Status | None) -> dict[str, object]:
    def count(name: str) -> int:
        return int(now[tier][name] - (before[tier][name] if before else 0))

    def traffic(name: str) -> str:
        if not before:
            return format_size(count(name))
        seconds = now["uptime_seconds"] - before["uptime_seconds"]
        return f"{format_size(count(name) / seconds if seconds else 0)}/s"

    def size(name: str) -> str:
        return format_size(now[tier][name]) if tier != "remote" else "-"

    queried = count("queried_blocks")
    return {
        "tier": tier,
        "used": size("used_bytes"),
        "size": size("capacity_bytes"),
        "pinned": size("pinned_bytes"),
        "hit rate": savings.share(count("hit_blocks"), queried),
        "read": traffic("read_bytes"),
        "written": traffic("written_bytes"),
        "evicted": count("evicted_blocks") if tier != "remote" else "-",
    }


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
        return "not configured"
    state = f"up, {redis['round_trip_seconds'] * 1000:.1f} ms" if redis["healthy"] else "DOWN"
    problem = f" ({redis['problem']})" if redis["problem"] else ""
    return f"{redis['url']} {state}{problem}, {redis['checksum_failures']} checksum failures"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "none yet"
