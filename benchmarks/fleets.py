"""`kvstore bench` against a three-shard Cluster and over TLS, and what a lost shard costs.

`make bench-fleets` runs it. `ARGS=--shard-loss` runs only the last part.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import trustme

import kvstore
from kvstore.tools.local_redis import free_port
from support.blocks import SPEC, fetch, leave_in_redis, tokens, wipe
from support.fleets import ClusterFleet
from support.servers import RedisServer, Service

PROMPTS, PROMPT_BLOCKS = 8, 2048


def bench(title: str, url: str) -> None:
    print(title, flush=True)
    command = [sys.executable, "-m", "kvstore", "bench", "--redis-url", url, *sys.argv[1:]]
    subprocess.run(command, check=True)


def lose_a_shard(directory: str, replicas: bool, fault: str) -> None:
    """No failover comes to the rescue: it is off, so all that hits is read from the replica."""
    with ClusterFleet(directory, "cluster-replica-no-failover yes", replicas=replicas) as cluster:
        if replicas:
            cluster.wait_until_replicas_are_listed()
        cluster.set_node_timeout(15_000)
        service = Service(Path(directory), redis_url=cluster.url, host_memory="64MiB")
        cluster.enter_context(service)
        config = kvstore.CacheConfig(
            device="cpu", num_gpu_blocks_override=PROMPT_BLOCKS, service=service.address
        )
        store = cluster.enter_context(kvstore.Store(SPEC, config))
        prompts = [store.keys(tokens(PROMPT_BLOCKS, number)) for number in range(PROMPTS)]
        for keys in prompts:
            leave_in_redis(store, service, keys)
        if replicas:
            cluster.wait_until_sealed()

        def load(keys: list[bytes]) -> tuple[float, float]:
            """The share that hits, with every byte checked, and the seconds that it took."""
            wipe(store)
            service.admin.clear(None, ["host"])
            started = time.monotonic()
            with store.prefetch(keys, timeout=30).result():
                seconds = time.monotonic() - started
            return fetch(store, keys, timeout=30).num_blocks / len(keys), seconds

        before = list(map(load, prompts))
        getattr(cluster.servers[1], fault)()
        shares, seconds = zip(*map(load, prompts), strict=True)
    usual = median(each for _, each in before)
    print(
        f"{'one' if replicas else 'none':<10}{fault:<8}{mean(x for x, _ in before):>12.1%}"
        f"{mean(shares):>12.1%}{seconds[0]:>14.2f} s{median(seconds[1:]) / usual:>14.2f}x",
        flush=True,
    )


def bench_shard_loss() -> None:
    print(f"One primary of three is lost, with {PROMPTS} prompts of {PROMPT_BLOCKS} blocks")
    print("replicas  fault    hits before  hits after      first load  later loads' time")
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        for replicas, fault in ((False, "kill"), (True, "kill"), (True, "freeze")):
            lose_a_shard(directory, replicas, fault)


def bench_speed() -> None:
    with tempfile.TemporaryDirectory() as directory:
        with ClusterFleet(directory, "cluster-node-timeout 15000") as cluster:
            bench("Cluster", cluster.url)
        authority, port = trustme.CA(), free_port()
        ca, pem = Path(directory, "ca.pem"), Path(directory, "server.pem")
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
        files = (f"tls-cert-file {pem}", f"tls-key-file {pem}", "tls-auth-clients no")
        with RedisServer(directory, f"tls-port {port}", *files):
            bench("TLS", f"rediss://localhost:{port}?ssl_ca_certs={ca}")


if __name__ == "__main__":
    if sys.argv[1:] != ["--shard-loss"]:
        bench_speed()
    bench_shard_loss()
