"""Where the arena lies. The topologies are made up, and the system calls are real."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kvstore
from kvstore.core import arena, numa
from kvstore.engine import placement
from kvstore.server.doctor import check_arena, diagnose
from support.servers import Service

GIB = 1 << 30
CPUS = sorted(os.sched_getaffinity(0))
GPU_0, GPU_1 = "0000:1b:00.0", "0001:9a:00.0"

needs_numa = pytest.mark.skipif(
    not Path("/proc/self/numa_maps").exists(), reason="this kernel has no NUMA"
)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Two sockets with a GPU and 100 GiB of room each, and a third node with no CPUs."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    def plug(address, node, vendor="0x10de", kind="0x030200"):
        for name, text in {"numa_node": node, "vendor": vendor, "class": kind}.items():
            write(f"sys/bus/pci/devices/{address}/{name}", text)

    monkeypatch.setattr(numa, "ROOT", tmp_path)
    write("sys/devices/system/node/has_memory", "0-2")
    figures = {"MemTotal": 256, "MemFree": 10, "Active(file)": 40, "Inactive(file)": 50}
    for node, cpus in enumerate((CPUS[0], "9000-9001", "")):
        lines = [f"Node {node} {name}:  {gib << 20} kB" for name, gib in figures.items()]
        lines.append(f"Node {node} HugePages_Total:     0")
        write(f"sys/devices/system/node/node{node}/meminfo", "\n".join(lines))
        write(f"sys/devices/system/node/node{node}/cpulist", cpus)
    write("proc/self/status", "Name:\tpython\nMems_allowed:\t7\nMems_allowed_list:\t0-2")
    write("proc/thread-self/numa_maps", "5630da705000 default file=/usr/bin/python N0=2")
    plug(GPU_0, 0)
    plug(GPU_1, 1)
    return SimpleNamespace(root=tmp_path, write=write, plug=plug)


@pytest.mark.parametrize(
    ("setting", "gib", "gpus", "expected"),
    [
        ("auto", 64, [], [0, 1]),
        ("auto", 64, [GPU_1], [1]),
        ("auto", 64, [GPU_0, GPU_1], [0, 1]),
        ("auto", 81, [GPU_1], [0, 1]),
        ("all", 1, [GPU_1], [0, 1]),
        ("inherit", 1, [GPU_1], []),
        ("1", 500, [GPU_0], [1]),
        ("0,1-2", 1, [], [0, 1, 2]),
    ],
)
def test_the_choice_of_nodes(host, setting, gib, gpus, expected):
    assert numa.choose_nodes(setting, gib * GIB, gpus) == expected


@pytest.mark.parametrize("other", [{"vendor": "0x1a03"}, {"kind": "0x068000"}])
def test_a_console_or_a_switch_is_no_gpu(host, other):
    host.plug(GPU_0, 0, **other)
    assert numa.choose_nodes("auto", GIB) == [1]


def test_where_no_gpu_names_a_node_the_arena_follows_our_cpus(host):
    host.plug(GPU_0, -1)
    host.plug(GPU_1, -1)
    assert numa.choose_nodes("auto", GIB) == [0]


def test_a_cpuset_limits_the_choice(host):
    host.write("proc/self/status", "Mems_allowed_list:\t0")
    assert numa.choose_nodes("auto", GIB, [GPU_1]) == numa.choose_nodes("all", GIB) == []
    with pytest.raises(kvstore.ConfigError, match="names node 1, but this process may use only 0"):
        numa.choose_nodes("0-1", GIB)
    (check,) = [c for c in diagnose(kvstore.CacheConfig(host_numa_nodes=1)) if c["name"] == "arena"]
    assert check["level"] == "error"


def test_only_auto_gives_way_to_numactl(host):
    host.write("proc/thread-self/numa_maps", "5630da705000 bind:0 file=/usr/bin/python N0=2")
    assert numa.choose_nodes("auto", GIB, [GPU_1]) == []
    assert numa.choose_nodes("all", GIB) == [0, 1]


def test_a_kernel_without_numa_needs_no_placement(host):
    shutil.rmtree(host.root / "sys")
    assert [numa.choose_nodes(each, GIB) for each in ("auto", "all", "0")] == [[], [], []]


@pytest.mark.parametrize(
    ("ranks", "expected"), [((0,), "1"), ((0, 1), "0,1"), ((0, 1, 2), "0,1")], ids=str
)
def test_a_private_service_lies_beside_its_engines_gpus(
    host, monkeypatch, cleanup, ranks, expected
):
    gpus = [
        SimpleNamespace(pci_domain_id=domain, pci_bus_id=bus, pci_device_id=0)
        for domain, bus in ((0, 0x1B), (1, 0x9A))
    ]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(placement.PrivateService, "ensure_running", lambda _: None)
    machine, config = placement.Machine(0, ranks), kvstore.CacheConfig()
    service = placement.service_of(0, machine, config, 1 << 20, 1, lambda address: address)
    cleanup.callback(service.close)
    assert service._settings["host_numa_nodes"] == expected


@pytest.mark.parametrize("mbind", [numa._SYS_MBIND, -1], ids=["allowed", "refused"])
@pytest.mark.parametrize("advice", [arena._MADV_COLLAPSE, 9999], ids=["huge", "small"])
def test_nodes_take_turns_and_each_is_filled_from_its_own_cpus(
    host, monkeypatch, cleanup, mbind, advice
):
    host.write("sys/devices/system/node/node1/cpulist", CPUS[-1])
    monkeypatch.setattr(numa, "_SYS_MBIND", mbind)
    monkeypatch.setattr(arena, "_MADV_COLLAPSE", advice)
    allocate, ran_on = os.posix_fallocate, {}

    def watched(descriptor, offset, length):
        ran_on[offset >> 21] = os.sched_getaffinity(0)
        allocate(descriptor, offset, length)

    monkeypatch.setattr(os, "posix_fallocate", watched)
    cleanup.callback(os.close, descriptor := arena.create_arena(size := 9 << 20, [0, 1]))
    assert ran_on == {piece: {(CPUS[0], CPUS[-1])[piece % 2]} for piece in range(5)}
    assert os.fstat(descriptor).st_blocks * 512 >= size
    assert sorted(os.sched_getaffinity(0)) == CPUS


@needs_numa
def test_a_service_asks_the_kernel_and_says_what_it_got(tmp_path):
    node = numa._allowed_nodes()[0]
    with Service(tmp_path, host_memory="8MiB", host_numa_nodes=node) as service:
        (check,) = [each for each in service.admin.diagnose()["checks"] if each["name"] == "arena"]
        maps = Path(f"/proc/{service.process.pid}/numa_maps").read_text().splitlines()
    assert check["level"] == "ok"
    assert check["finding"].startswith(f"8 MiB on NUMA node {node}, ")
    if "Seccomp:\t0" in Path("/proc/self/status").read_text():
        assert [line.split()[1] for line in maps if "kvstore-arena" in line] == [f"prefer:{node}"]


@pytest.mark.parametrize(
    ("nodes", "placed", "level"),
    [
        ([0, 1], {0: 33, 1: 31}, "ok"),
        ([0, 1], {0: 64}, "warning"),
        ([1], {0: 24, 1: 40}, "warning"),
        ([], {0: 24, 1: 40}, "ok"),
        ([1], {}, "ok"),
    ],
)
def test_doctor_warns_of_a_node_that_got_too_little(nodes, placed, level):
    location = arena.Location({node: gib * GIB for node, gib in placed.items()}, 16 * GIB)
    check = check_arena(64 * GIB, nodes, location)
    assert check["level"] == level
    assert check["finding"].endswith("25% in huge pages")
    assert check["advice"].startswith("Node 1 ") == (level == "warning")


@pytest.mark.parametrize("value", ["near", "0-", "-1", "0 1", True, []])
def test_a_bad_setting_is_refused(value):
    with pytest.raises(kvstore.ConfigError, match=r"host_numa_nodes: .* is not auto, all, inherit"):
        kvstore.CacheConfig(host_numa_nodes=value)
