"""Which NUMA nodes the arena should lie on, and how to have the kernel allocate from one."""

import ctypes
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kvstore.core.errors import ConfigError

ROOT = Path("/")

_NODES, _PCI_DEVICES = "sys/devices/system/node", "sys/bus/pci/devices"
# NVIDIA's and AMD's display controllers and accelerators.
_GPU_VENDORS, _GPU_CLASSES = ("0x10de", "0x1002"), ("0x03", "0x12")
# An engine that is bound to its GPU's node would be killed if the arena left it no memory there.
_MOST_OF_A_NODE = 0.8

# libc has no function for this system call.
_SYS_MBIND = {"x86_64": 237, "aarch64": 235}.get(platform.machine(), -1)
_MPOL_PREFERRED = 1
_syscall = ctypes.CDLL(None).syscall


def choose_nodes(setting: str, size: int, gpus: Sequence[str] = ()) -> list[int]:
    """The nodes for `host_numa_nodes`, or none to leave it to the kernel.

    `gpus` are the PCI addresses of those that will use the arena. The default is the machine's.
    """
    if setting == "inherit":
        return []
    allowed = _allowed_nodes()
    if setting not in ("auto", "all"):
        if refused := set(parse_list(setting)).difference(allowed):
            raise ConfigError(
                f"host_numa_nodes names node {min(refused)}, but this process may use only"
                f" {format_list(allowed)}: see `numactl --hardware`, and the container's cpuset"
            )
        return parse_list(setting) if _read(_NODES, "has_memory") else []
    # A node without CPUs is a GPU's own memory, or slow memory on CXL.
    ordinary = [node for node in allowed if _cpus_of(node)]
    if len(ordinary) < 2 or (setting == "auto" and _has_memory_policy()):
        return []
    if setting == "all":
        return ordinary
    of_gpus = {_read(_PCI_DEVICES, gpu, "numa_node") for gpu in gpus or _find_gpus()}
    near = [node for node in ordinary if str(node) in of_gpus]
    near = near or [node for node in ordinary if _cpus_of(node) & os.sched_getaffinity(0)]
    fits = all(size / len(near) <= _MOST_OF_A_NODE * _available_bytes(node) for node in near)
    return near if near and fits else ordinary


@contextmanager
def allocating_from(node: int, address: int, size: int) -> Iterator[None]:
    """Meanwhile, the pages that this thread adds to a shared mapping come from `node`.

    It is only a preference: a strict policy would get a process killed when the node is full.
    The policy stays on the memory afterwards, which stops NUMA balancing from moving it.
    """
    words = node // 64 + 1
    mask = (ctypes.c_uint64 * words)(*[0] * (words - 1), 1 << node % 64)
    arguments = _SYS_MBIND, address, size, _MPOL_PREFERRED, ctypes.addressof(mask), 64 * words + 1
    _syscall(*map(ctypes.c_long, (*arguments, 0)))
    # A container's default seccomp profile refuses that call. With no policy, pages come from
    # the node that the thread runs on.
    usual_cpus = os.sched_getaffinity(0)
    try:
        with suppress(OSError):  # The cpuset has none of them.
            os.sched_setaffinity(0, _cpus_of(node))
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, usual_cpus)


def bytes_by_node(address: int) -> dict[int, int]:
    """Where the pages of the mapping at `address` lie. Empty if the kernel does not say."""
    for line in _read("proc/self/numa_maps").splitlines():
        start, *words = line.split()
        if int(start, 16) == address:
            fields = dict(word.split("=", 1) for word in words if "=" in word)
            page = int(fields.get("kernelpagesize_kB", 0)) << 10
            return {int(key[1:]): int(n) * page for key, n in fields.items() if key[0] == "N"}
    return {}


def parse_list(text: str) -> list[int]:
    """Linux's way to list nodes or CPUs, such as `0,2-3`."""
    ranges = [sorted(map(int, part.split("-"))) for part in text.split(",") if part]
    return sorted({number for ends in ranges for number in range(ends[0], ends[-1] + 1)})


def format_list(nodes: Iterable[int]) -> str:
    return ",".join(map(str, nodes))


def _allowed_nodes() -> list[int]:
    """Those that have memory and are in our cpuset. A kernel without NUMA has just node 0."""
    nodes = parse_list(_read(_NODES, "has_memory") or "0")
    for line in _read("proc/self/status").splitlines():
        if line.startswith("Mems_allowed_list:"):
            return [node for node in parse_list(line.split()[1]) if node in nodes]
    return nodes


def _has_memory_policy() -> bool:
    """As under `numactl`. The first mapping is the program, which has its thread's policy."""
    with suppress(OSError, IndexError), (ROOT / "proc/thread-self/numa_maps").open("rb") as maps:
        return maps.readline().split()[1] != b"default"
    return False


def _find_gpus() -> list[str]:
    return [
        device.name
        for device in (ROOT / _PCI_DEVICES).glob("*")
        if _read(_PCI_DEVICES, device.name, "vendor") in _GPU_VENDORS
        and _read(_PCI_DEVICES, device.name, "class").startswith(_GPU_CLASSES)
    ]


def _cpus_of(node: int) -> set[int]:
    return set(parse_list(_read(_NODES, f"node{node}", "cpulist")))


def _available_bytes(node: int) -> int:
    """Free memory and page cache. Lines read `Node 0 MemFree: 123 kB`."""
    lines = map(str.split, _read(_NODES, f"node{node}", "meminfo").splitlines())
    counted = "MemFree:", "Active(file):", "Inactive(file):"
    return sum(int(kib) << 10 for _, _, name, kib, *_ in lines if name in counted)


def _read(*parts: str) -> str:
    with suppress(OSError):
        return ROOT.joinpath(*parts).read_text(errors="replace").strip()
    return ""
