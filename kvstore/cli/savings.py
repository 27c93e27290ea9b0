"""Whether the cache pays: prompt tokens by source, prefill time saved, hints and tenants."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.console import RenderableType

from kvstore.cli.output import format_duration, line, table
from kvstore.core.stats import CACHE_SOURCES, SOURCES
from kvstore.core.text import format_size

Status = dict[str, Any]
# A node's status, and the earlier one to count from, if not from its start.
Period = tuple[Status, Status | None]

_FEW_TENANTS = 5


@dataclass
class Savings:
    tokens: Counter[str] = field(default_factory=Counter)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    used: int = 0
    wasted: int = 0


def since(now: Status, before: Status | None) -> Savings:
    return total([(now, before)])


def total(periods: Iterable[Period]) -> Savings:
    result = Savings()
    for now, before in periods:
        for status, sign in ((now, 1), (before, -1)):
            if status:
                for source, count in status["savings"]["prompt_tokens"].items():
                    result.tokens[source] += sign * count
                for source, seconds in status["savings"]["saved_seconds"].items():
                    result.seconds[source] += sign * seconds
                result.used += sign * status["prefetches"]["used"]
                result.wasted += sign * status["prefetches"]["wasted"]
    return result


def share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def cached_share(tokens: Mapping[str, int]) -> str:
    return share(sum(tokens.values()) - tokens.get("computed", 0), sum(tokens.values()))


def time_saved(saved: Savings, sources: Sequence[str] = CACHE_SOURCES) -> str:
    """A dash until an engine has measured its prefill rate."""
    seconds = sum(saved.seconds[source] for source in sources)
    return format_duration(seconds) if seconds >= 0.0005 else "-"


def describe(saved: Savings, tiers: Sequence[str]) -> list[RenderableType]:
    if not (count := saved.tokens.total()):
        return [line("prompts     no tokens reported by engines")]
    rows = [
        (
            "device (engine's own)" if source == "device" else source,
            f"{saved.tokens[source]:,}",
            share(saved.tokens[source], count),
            time_saved(saved, [source]),
        )
        for source in SOURCES
        if source in (*tiers, "computed") or saved.tokens[source]
    ]
    summary = f"prompts     {cached_share(saved.tokens)} of {count:,} tokens were cached"
    if (seconds := time_saved(saved)) != "-":
        summary += f", which saved {seconds} of prefill"
    return [line(summary, "bold"), table(["came from", "tokens", "share", "prefill saved"], rows)]


def hints(saved: Savings) -> str:
    return f"hints       {saved.used} used, {saved.wasted} wasted"


def tenants(periods: Sequence[Period], show_all: bool) -> list[RenderableType]:
    """The largest first. Nothing if no request had a salt."""
    room: dict[str, Counter[str]] = defaultdict(Counter)
    tokens: dict[str, Counter[str]] = defaultdict(Counter)
    quotas: dict[str, set[float]] = defaultdict(set)
    for now, before in periods:
        earlier = {each["id"]: each["prompt_tokens"] for each in (before or {}).get("tenants", ())}
        # One that has only now come among a node's largest has no earlier count to subtract.
        was_cut = bool(before and before["num_tenants"] > len(earlier))
        for each in now["tenants"]:
            name, counted = each["id"], each["prompt_tokens"]
            room[name].update(host=each["host_bytes"], disk=each["disk_bytes"])
            tokens[name] += Counter(counted) - Counter(
                earlier.get(name, counted if was_cut else {})
            )
            quotas[name].add(each["share"])
    if not room.keys() - {"none"}:
        return []
    names = sorted(room, key=lambda name: (-room[name].total(), -tokens[name].total(), name))
    shown = names if show_all else names[:_FEW_TENANTS]
    rows = [
        (
            name,
            format_size(room[name]["host"]),
            format_size(room[name]["disk"]),
            _quota(quotas[name]),
            f"{tokens[name].total():,}",
            cached_share(tokens[name]),
        )
        for name in shown
    ]
    parts: list[RenderableType] = [
        "",
        table(["tenant", "host", "disk", "quota", "prompt tokens", "cached"], rows),
    ]
    known = max(len(names), *(now["num_tenants"] for now, _ in periods))
    if known > len(shown):
        # Nodes list only their largest, so their other tenants may or may not be the same ones.
        is_exact = len(periods) == 1 or all(
            s["num_tenants"] == len(s["tenants"]) for s, _ in periods
        )
        tip = "" if show_all else ": --all-tenants lists more"
        parts.append(
            f"the largest {len(shown)} of {'' if is_exact else 'at least '}{known} tenants{tip}"
        )
    return [line(part) if isinstance(part, str) else part for part in parts]


def _quota(shares: set[float]) -> str:
    return " or ".join(f"{each * 100:.3g}%" if each else "-" for each in sorted(shares))
