"""Redis as fleets run it: behind Sentinel, and as a Cluster. All on loopback."""

import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import redis

from kvstore.tools.local_redis import find_redis, free_port
from support.servers import Process, RedisServer, wait_until

SLOTS = 16384
_QUICK_SYNC = "repl-diskless-sync-delay 0"


def answers(question):
    """The answer, or None while the server is down or not ready."""
    with suppress(redis.RedisError):
        return question()


class _Fleet(ExitStack):
    def _server(self, directory, *settings):
        folder = Path(tempfile.mkdtemp(dir=directory))
        return self.enter_context(RedisServer(folder, _QUICK_SYNC, *settings))


class SentinelProcess(Process):
    def __init__(self, directory, primary_port, *settings):
        self.port = free_port()
        path = Path(tempfile.mkdtemp(dir=directory)) / "sentinel.conf"
        lines = [
            "bind 127.0.0.1",
            f"port {self.port}",
            f"sentinel monitor cache 127.0.0.1 {primary_port} 1",
            "sentinel down-after-milliseconds cache 1000",
            "sentinel failover-timeout cache 3000",
            *settings,
        ]
        path.write_text("\n".join([*lines, ""]))
        self.process = subprocess.Popen(
            [find_redis(), path, "--sentinel"], stdout=subprocess.DEVNULL, cwd=path.parent
        )
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2)


class SentinelFleet(_Fleet):
    """A primary, a replica and one Sentinel, which knows them as `cache`."""

    def __init__(self, directory, *settings):
        super().__init__()
        with ExitStack() as on_failure:
            on_failure.push(self)
            first = self._server(directory, *settings)
            second = self._server(directory, f"replicaof 127.0.0.1 {first.port}", *settings)
            self.servers = [first, second]
            wait_until(self._in_sync)
            self.sentinel = self.enter_context(SentinelProcess(directory, first.port))
            self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/cache"
            self.wait_until_whole()
            on_failure.pop_all()

    @property
    def primary(self):
        port = self.sentinel.client.sentinel_get_master_addr_by_name("cache")[1]
        return next(server for server in self.servers if server.port == port)

    def wait_until_whole(self):
        """Until a failover could start."""

        def replica_is_known():
            replicas = answers(lambda: self.sentinel.client.sentinel_slaves("cache")) or ()
            return any(
                each["flags"] == "slave" and each["master-link-status"] == "ok" for each in replicas
            )

        wait_until(lambda: self._in_sync() and replica_is_known(), 60)

    def fail_over(self):
        """Returns once Sentinel names the other server."""
        old = self.primary
        wait_until(lambda: answers(lambda: self.sentinel.client.sentinel_failover("cache")), 60)
        wait_until(lambda: self.primary is not old, 60)

    def _in_sync(self):
        infos = [answers(lambda s=s: s.client.info("replication")) or {} for s in self.servers]
        return any(info.get("master_link_status") == "up" for info in infos)


class ClusterFleet(_Fleet):
    """`servers` are the first primaries. With `replicas`, each has one, in the same order."""

    def __init__(self, directory, *settings, shards=3, replicas=False):
        super().__init__()
        with ExitStack() as on_failure:
            on_failure.push(self)
            self.servers = [self._node(directory, settings) for _ in range(shards)]
            self.replicas = [self._node(directory, settings) for _ in range(shards * replicas)]
            self._form()
            self.url = self.servers[0].url
            on_failure.pop_all()

    def wait_until_whole(self):
        nodes = self.servers + self.replicas

        def whole(node):
            info = answers(lambda: node.client.cluster("INFO")) or {}
            known = int(info.get("cluster_known_nodes", 0))
            return info.get("cluster_state") == "ok" and known == len(nodes)

        wait_until(lambda: all(map(whole, nodes)), 60)

    def slot_of(self, redis_key):
        return self.servers[0].client.cluster("KEYSLOT", redis_key)

    def owner(self, slot):
        ranges = self.servers[0].client.execute_command("CLUSTER", "SLOTS")
        port = next(primary[1] for low, high, primary, *_ in ranges if low <= slot <= high)
        return next(server for server in self.servers + self.replicas if server.port == port)

    def set_node_timeout(self, milliseconds, but=None):
        for node in self.servers + self.replicas:
            if node is not but:
                node.client.config_set("cluster-node-timeout", milliseconds)

    def wait_until_sealed(self):
        """Until a running service could read every replica, and each has all that was written."""

        def is_sealed(primary, replica):
            keys = replica.client.keys("*:seal:*:own")
            seals = {x.client.get(key) for x in self.servers for key in x.client.keys("*:seal:*")}
            offsets = [each.client.info()["master_repl_offset"] for each in (primary, replica)]
            return keys and len(seals) == 1 and None not in seals and offsets[0] <= offsets[1]

        for pair in zip(self.servers, self.replicas, strict=True):
            wait_until(lambda pair=pair: is_sealed(*pair), 60)

    def wait_until_replicas_are_listed(self):
        """A node lists a replica once it has heard that the replica has received something."""

        def lists_all(node):
            return all(len(each) == 4 for each in node.client.execute_command("CLUSTER", "SLOTS"))

        for server in self.servers:
            server.client.execute_command("FLUSHALL")
        wait_until(lambda: all(map(lists_all, self.servers)), 60)

    def begin_move(self, slot, source, target, most_keys=1_000_000):
        """Leaves the slot half moved, so that `source` answers ASK for the keys that have gone."""
        target.client.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.client.cluster("SETSLOT", slot, "MIGRATING", target.id)
        self._carry(slot, source, target, most_keys)

    def end_move(self, slot, source, target):
        while self._carry(slot, source, target, 100):
            pass
        for node in dict.fromkeys([target, source, *self.servers, *self.replicas]):
            if node.client.role()[0] == b"master":  # After a failover, others are.
                node.client.cluster("SETSLOT", slot, "NODE", target.id)

    def _carry(self, slot, source, target, most_keys):
        if keys := source.client.cluster("GETKEYSINSLOT", slot, most_keys):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 10_000, replace=True)
        return keys

    def _node(self, directory, settings):
        bus_port = free_port()
        node = self._server(
            directory,
            "cluster-enabled yes",
            f"cluster-port {bus_port}",
            "cluster-node-timeout 1000",
            "cluster-require-full-coverage no",
            *settings,
        )
        node.bus_port, node.id = bus_port, node.client.execute_command("CLUSTER", "MYID")
        return node

    def _form(self):
        nodes, shards = self.servers + self.replicas, len(self.servers)
        for number, server in enumerate(self.servers):
            low, high = number * SLOTS // shards, (number + 1) * SLOTS // shards - 1
            server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", low, high)
            server.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for number, node in enumerate(nodes):
            for other in nodes[:number]:
                node.client.cluster("MEET", "127.0.0.1", other.port, other.bus_port)
        self.wait_until_whole()
        for replica, primary in zip(self.replicas, self.servers, strict=False):
            wait_until(
                lambda r=replica, p=primary: answers(lambda: r.client.cluster("REPLICATE", p.id))
            )
        for replica in self.replicas:
            wait_until(lambda r=replica: r.client.info().get("master_link_status") == "up")
