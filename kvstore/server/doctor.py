"""Checks of a service's surroundings, each with what to do about it."""

from collections.abc import Sequence
from typing import Any

from kvstore.config import DEFAULT_HOST_MEMORY, CacheConfig
from kvstore.core.address import Address
from kvstore.core.arena import Location
from kvstore.core.checks import Check, result
from kvstore.core.errors import ConfigError
from kvstore.core.memory import check_budget, memory_limit
from kvstore.core.numa import choose_nodes, format_list
from kvstore.core.stats import NO_ROOM
from kvstore.core.text import format_size
from kvstore.tiers.lower import check_lower_tiers


def diagnose(config: CacheConfig, is_serving: bool = False) -> list[Check]:
    """It blocks while it tries the lower tiers."""
    checks = [_check_config(config), _check_memory(config)]
    if not is_serving:
        checks.append(_check_numa_nodes(config))
    return [*checks, *check_lower_tiers(config, is_serving)]


def check_arena(size: int, nodes: Sequence[int], location: Location) -> Check:
    """Where a running service's arena lies, against the `nodes` that it asked for."""
    placed = location.bytes_by_node
    places = [f"{format_size(each)} on NUMA node {node}" for node, each in sorted(placed.items())]
    finding = ", ".join([*places, f"{location.huge_page_bytes / size:.0%} in huge pages"])
    short = [node for node in nodes if placed and placed.get(node, 0) < 0.9 * size / len(nodes)]
    advice = (
        f"Node {format_list(short)} was to hold more, so copies to GPUs may be slow. Free its"
        " memory and page cache, or give a container some of its CPUs or SYS_NICE, and restart."
        " Or change host_numa_nodes."
    )
    return result("arena", finding, advice if short else "")


def check_disk_traffic(disk: dict[str, Any]) -> list[Check]:
    """From a running service's status."""
    checks = []
    for drive in disk["drives"]:
        if drive["problem"]:
            is_up = drive["state"] == "up"
            advice = (
                "Free some space." if is_up else "Check the drive. It is used again once it works."
            )
            finding = f"{drive['path']}: {drive['problem']}"
            checks.append(result("disk traffic", finding, advice, "warning" if is_up else "error"))
        elif not drive["direct_io"]:
            finding = f"{drive['path']} has no direct I/O, so blocks pass through the page cache"
            checks.append(result("disk traffic", finding, "Use ext4 or XFS."))
    if refused := disk["dropped_blocks"][NO_ROOM]:
        finding = f"{refused} blocks found no room, since they or their chains are too large"
        checks.append(result("disk size", finding, "Raise disk_size."))
    left, budget = disk["write_budget_left_bytes"], disk["write_budget_bytes"]
    finding = f"{format_size(budget - left)} of {format_size(budget)} written in the last day"
    tight = "New chains are no longer written. Raise disk_write_budget if the drives can take it."
    return [
        *checks,
        result("disk write budget", finding, tight if disk["write_budget_is_tight"] else ""),
    ]


def _check_config(config: CacheConfig) -> Check:
    exposed = [address for address in config.listen if not Address.parse(address).is_local]
    if exposed and not config.tls_cert_file:
        finding = f"{exposed[0]} carries tokens and prompts in the clear"
        return result("config", finding, "Set tls_cert_file and tls_key_file.")
    if exposed and config.allow_unauthenticated:
        finding = f"{exposed[0]} may be used without a token"
        return result("config", finding, "Set token files, and drop allow_unauthenticated.")
    return result("config", "the settings are valid")


def _check_numa_nodes(config: CacheConfig) -> Check:
    try:
        nodes = choose_nodes(config.host_numa_nodes, config.host_memory or DEFAULT_HOST_MEMORY)
    except ConfigError as error:
        return result("arena", str(error), "Change host_numa_nodes.", "error")
    place = f"NUMA node {format_list(nodes)}" if nodes else "the NUMA nodes that the kernel picks"
    return result("arena", f"host memory would be on {place}")


def _check_memory(config: CacheConfig) -> Check:
    size, (limit, name) = config.host_memory or DEFAULT_HOST_MEMORY, memory_limit()
    finding = f"host_memory takes {format_size(size)} of {name}, {format_size(limit)}"
    try:
        check_budget(size)
    except ConfigError:
        return result("memory", finding, "Lower host_memory, or raise the limit.", "error")
    tight = "Lower host_memory: the index needs room too." if size > 0.9 * limit else ""
    return result("memory", finding, advice_on_unit(size) or tight)


def advice_on_unit(host_memory: int) -> str:
    """Other caches take a number of gigabytes."""
    if host_memory >= 4096:
        return ""
    return f"host_memory is {host_memory} bytes. Give a unit, as in {host_memory}GiB."
