"""What a process holds, measured from outside."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from soak.plan import MEMORY_SLACK, POOLED_CONNECTIONS


def measure(pid, pooled_ports):
    """`pooled_ports` are the present primaries'. Connections to any other server all count."""
    process, maps = psutil.Process(pid), Path(f"/proc/{pid}/maps")
    memory = process.memory_info()
    lines = maps.read_text().splitlines() if maps.exists() else []
    peers = Counter(each.raddr.port for each in process.net_connections("tcp") if each.raddr)
    pooled = sum(min(peers[port], POOLED_CONNECTIONS) for port in pooled_ports)
    return {
        "threads": process.num_threads(),
        # Counted above too. gRPC sizes this pool itself, so the report tells it from our own.
        "threads of gRPC's pool": _thread_names(pid).count("event_engine"),
        "descriptors": process.num_fds() - pooled,
        # An arena counts as resident only as it is touched, so arenas are counted by inode.
        "memory": memory.rss - getattr(memory, "shared", 0),
        "arenas": len({line.split()[4] for line in lines if "/memfd:" in line}),
    }


def _thread_names(pid):
    names = []
    for file in Path(f"/proc/{pid}/task").glob("*/comm"):
        with suppress(OSError):
            names.append(file.read_text().strip())
    return names


def leaks(growth):
    return [
        f"{name} holds {more} more {'bytes' if kind == 'memory' else kind}"
        for name, kinds in growth.items()
        for kind, more in kinds.items()
        if more > (MEMORY_SLACK if kind == "memory" else 0)
    ]
