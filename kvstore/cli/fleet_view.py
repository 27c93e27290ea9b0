"""Many nodes' status, for people."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import Group, RenderableType

from kvstore.cli import savings
from kvstore.cli.fleet import Answer, predates_fleets
from kvstore.cli.fleet_report import node_table, replies
from kvstore.cli.node_view import erasure_lines
from kvstore.cli.output import format_duration, line, table
from kvstore.cli.savings import Period, Status
from kvstore.core.text import format_size


def render_fleet(
    answers: Sequence[Answer], earlier: Mapping[str, Status] | None, all_tenants: bool
) -> RenderableType:
    """With `earlier` statuses, by boot id, tokens and traffic are those since then."""

    def period(now: Status) -> Period:
        return now, None if earlier is None else earlier.get(now["boot_id"], now)

    statuses = replies(answers)
    periods = [period(status) for status in statuses]
    has_disk = any(status["disk_health"]["drives"] for status in statuses)
    sized = ["host", *["disk"] * has_disk]
    columns = ["mode", "engines", *sized, "cached", "saved", *["loads"] * (earlier is not None)]

    def figures(some: Sequence[Period]) -> list[object]:
        saved = savings.total(some)
        return [
            sum(len(now["engines"]) for now, _ in some),
            *(_use([now[tier] for now, _ in some]) for tier in sized),
            savings.cached_share(saved.tokens),
            savings.time_saved(saved),
            *[f"{format_size(sum(map(_load_rate, some)))}/s"] * (earlier is not None),
        ]

    parts: list[RenderableType] = [
        node_table(
            columns,
            answers,
            lambda now: [now["mode"], *figures([period(now)])],
            ["", *figures(periods)],
        )
    ]
    if statuses:
        saved = savings.total(periods)
        tiers = ["device", *sized, *["remote"] * any(each["redis"]["url"] for each in statuses)]
        parts += ["", *savings.describe(saved, tiers), "", line(savings.hints(saved))]
        parts += [*erasure_lines(statuses), *_problems(answers), *_pins(statuses)]
        parts += savings.tenants(periods, all_tenants)
    return Group(*parts)


def _use(tiers: Sequence[Status]) -> str:
    used, size = (sum(tier[name] for tier in tiers) for name in ("used_bytes", "capacity_bytes"))
    return f"{used / size:.0%} of {format_size(size)}" if size else "-"


def _load_rate(period: Period) -> float:
    """Bytes a second that engines load. Whatever tier had them, they pass through host memory."""
    now, before = period
    if not before or not (seconds := now["uptime_seconds"] - before["uptime_seconds"]):
        return 0
    return float((now["host"]["read_bytes"] - before["host"]["read_bytes"]) / seconds)


def _problems(answers: Sequence[Answer]) -> Iterator[RenderableType]:
    for answer in answers:
        if not (status := answer.reply):
            continue
        redis, disk = status["redis"], status["disk_health"]
        if redis["url"] and (redis["problem"] or not redis["healthy"]):
            yield line(f"redis       {answer.node}: {redis['problem'] or 'DOWN'}", "red")
        if disk["problem"]:
            yield line(f"disk        {answer.node}: {disk['problem']}", "red")
        if predates_fleets(status):
            yield line(
                f"older       {answer.node} does not count prompt tokens or hints used:"
                " upgrade the service"
            )


def _pins(statuses: Sequence[Status]) -> list[RenderableType]:
    copies: dict[tuple[str, str, bool], list[Status]] = {}
    for status in statuses:
        for pin in status["pins"]:
            copies.setdefault((pin["id"], pin["label"], pin["fleet"]), []).append(pin)
    rows = []
    for (name, label, is_fleets), pins in copies.items():
        held = sorted(pin["num_blocks"] for pin in pins)
        blocks = str(held[0]) if held[0] == held[-1] else f"{held[0]} to {held[-1]}"
        total = max(pin["total_blocks"] for pin in pins)
        rows.append(
            (
                name,
                label,
                "fleet" if is_fleets else "node",
                f"{len(pins)} of {len(statuses)}",
                f"{blocks} of {total}" if total else blocks,
                format_duration(min(pin["seconds_left"] for pin in pins)),
            )
        )
    return (
        ["", table(["pin", "label", "scope", "nodes", "blocks", "expires in"], rows)]
        if rows
        else []
    )
