"""How much memory this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvstore.core.errors import ConfigError
from kvstore.core.text import format_size

# What the service needs beside its arena.
SERVICE_OVERHEAD = 150_000_000


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    # The lines of memory.stat that count page cache, which the kernel takes back when it must.
    page_cache: tuple[str, str]


_VERSION_1 = _CgroupFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _CgroupFiles("memory.max", "memory.current", ("active_file", "inactive_file"))


def memory_limit(root: Path = Path("/")) -> tuple[int, str]:
    """The tightest limit in bytes, and its name."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [(limit, "the cgroup's limit") for limit, _, _ in _limited_cgroups(root)]
    return min([(machine, "the machine's memory"), *limits])


def check_budget(host_memory: int, root: Path = Path("/")) -> None:
    """Refuse an arena that would get the service, or an engine beside it, killed."""
    limit, name = memory_limit(root)
    if host_memory + SERVICE_OVERHEAD > limit:
        raise ConfigError(
            f"host_memory is {format_size(host_memory)}, but {name} is {format_size(limit)} and"
            f" the service needs {format_size(SERVICE_OVERHEAD)} of its own: lower host_memory"
        )
    for free, place in _free_memory(root):
        if host_memory > free:
            raise ConfigError(
                f"host_memory is {format_size(host_memory)}, but only {format_size(free)} is free"
                f" {place}: lower host_memory, or wait for engines to let go of an earlier arena"
            )


def volunteer_for_oom_kill() -> None:
    """When memory runs out, losing the cache is better than losing an engine."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _free_memory(root: Path) -> Iterator[tuple[int, str]]:
    with suppress(OSError, KeyError):
        yield _read_figures(root / "proc/meminfo")["MemAvailable:"] << 10, "on this machine"
    for limit, directory, files in _limited_cgroups(root):
        with suppress(OSError, KeyError):
            used, stat = int((directory / files.usage).read_text()), directory / "memory.stat"
            cached = sum(map(_read_figures(stat).__getitem__, files.page_cache))
            yield max(limit - used + cached, 0), "in the cgroup"


def _read_figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def _limited_cgroups(root: Path) -> Iterator[tuple[int, Path, _CgroupFiles]]:
    """Ours and those above it, each with its limit, in either version of cgroups."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, files = ("memory", _VERSION_1) if controllers else ("", _VERSION_2)
        path = Path(group.lstrip("/"))
        for each in (path, *path.parents):
            directory = root / "sys/fs/cgroup" / mount / each
            with suppress(OSError, ValueError):
                yield int((directory / files.limit).read_text()), directory, files
