"""The service notices what it has lost, and keeps what an operator gave it."""

import asyncio
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvstore
from kvstore.core.keys import Span
from kvstore.core.memory import check_budget
from kvstore.core.mode import Mode
from kvstore.core.namespace import Namespace
from kvstore.core.turns import Place
from kvstore.node import hint as hints
from kvstore.node.engines import Target
from kvstore.node.fetch import Query
from kvstore.node.node import Node
from kvstore.tiers.lower import open_lower_tier
from support.blocks import BLOCK_BYTES, save, tokens
from support.servers import wait_until

GIB = 1 << 30


def test_a_deleted_socket_fails_the_health_check_and_a_chmod_does_not(start_service, cleanup):
    service = start_service(also=["127.0.0.1:0"])
    stub = health_pb2_grpc.HealthStub(cleanup.enter_context(grpc.insecure_channel(service.tcp)))
    engine_socket = Path(service.status()["engine_socket"])
    service.path.chmod(0o660)
    engine_socket.unlink()
    not_serving = health_pb2.HealthCheckResponse.NOT_SERVING
    wait_until(lambda: stub.Check(health_pb2.HealthCheckRequest()).status == not_serving)
    assert f"{engine_socket} has been deleted" in service.log
    assert f"{service.path} has been deleted" not in service.log


def test_pinning_again_while_the_mode_is_off_keeps_the_pin(open_store, start_service):
    service = start_service()
    store = open_store(service)
    save(store, store.keys(tokens(3)))
    service.admin.pin(600, 5, token_ids=tokens(3), engine=store.name)
    service.admin.set_mode(Mode.OFF)
    with pytest.raises(kvstore.ConflictError, match="mode is off"):
        service.admin.pin(600, 5, token_ids=tokens(3), engine=store.name)
    assert [pin["size_bytes"] for pin in service.status()["pins"]] == [3 * BLOCK_BYTES]


def test_a_hint_that_fails_still_ends(monkeypatch):
    fields = {"model": "m", "block_size": "1", "block_bytes": "4", "hash_seed": "0"}
    target = Target([Namespace(fields | {"hash_algo": "sha256"})], [])
    monkeypatch.setattr(hints, "Fetch", lambda *_: 1 / 0)

    async def run():
        node = Node(kvstore.CacheConfig(host_memory=4096), open_lower_tier)
        try:
            hint = hints.Hint(node, "a", Query(target, Span([bytes(32)]), Place(), 1))
            watching = asyncio.ensure_future(hint.result())
            with pytest.raises(ZeroDivisionError):
                await hint.run()
            return await asyncio.wait_for(watching, 10)
        finally:
            node.close()

    assert asyncio.run(run()).reason == "cancelled"


CGROUP_2 = {
    "proc/self/cgroup": "0::/pod",
    "sys/fs/cgroup/pod/memory.max": 4 * GIB,
    "sys/fs/cgroup/pod/memory.current": 4 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"file {3 * GIB}\nactive_file 0\ninactive_file {GIB}",
}
CGROUP_1 = {
    "proc/self/cgroup": "4:memory:/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_active_file {GIB}\ntotal_inactive_file 0",
}
MACHINE = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 1048576 kB\nHugePages_Total: 0"}


@pytest.mark.parametrize("files", [MACHINE, CGROUP_1, CGROUP_2], ids=["machine", "v1", "v2"])
def test_an_arena_larger_than_the_free_memory_is_refused(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    check_budget(GIB, tmp_path)
    with pytest.raises(kvstore.ConfigError, match=r"1\.5 GiB, but only 1 GiB is free"):
        check_budget(GIB * 3 // 2, tmp_path)


def test_the_kernel_would_kill_the_service_first(start_service):
    assert Path(f"/proc/{start_service().process.pid}/oom_score_adj").read_text() == "1000\n"


def test_a_hint_that_cannot_land_names_the_cause(open_store, service):
    store = open_store(service)
    save(store, store.keys(tokens(3), lora=("sql", "/adapters/sql", "v1")))

    def hint(**options):
        return service.admin.prefetch(tokens(3), engine=store.name, tier="device", **options)

    def advice():
        with pytest.raises(kvstore.NotFoundError) as error:
            hint(lora=("sql", "/adapters/sql/"))
        return "its path is '/adapters/sql'" in str(error.value)

    wait_until(advice)
    service.admin.set_mode(Mode.OFF)
    assert hint().result().detail == "the service's mode is off"
