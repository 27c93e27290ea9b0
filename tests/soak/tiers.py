"""The three shapes of Redis behind one face, as someone outside kvstore sees them.

A tier is healthy once every shard has a primary that serves, and whole once it could fail over.
Failure detection is slow except inside `quick_to_fail_over`, so that a busy machine starts no
failover of its own. `without` is a server that is down or frozen, and must not be asked.
"""

from contextlib import contextmanager, suppress

from soak.plan import PATIENCE
from support.fleets import SLOTS, ClusterFleet, SentinelFleet, answers
from support.servers import RedisServer, free_port, wait_until

MAX_MEMORY = 256 << 20
_SETTINGS = (
    f"maxmemory {MAX_MEMORY}",
    "maxmemory-policy allkeys-lru",
    # So that a replica catches up quickly.
    "rdbcompression no",
    "repl-diskless-load swapdb",
)
_QUICK_MS, _SLOW_MS = 1000, 15_000


def some_keys(client, rng, count):
    """Keys of blocks' values. Split blocks are few, so some are added on purpose."""
    keys = sorted(client.keys("kvstore:v1:*}:*[01]"))
    second_parts = [key for key in keys if key.endswith(b"1")]
    split = rng.sample(second_parts, min(len(second_parts), 3))
    chosen = rng.sample(keys, min(len(keys), count))
    return list(dict.fromkeys(chosen + [key[:-1] + rng.choice((b"0", b"1")) for key in split]))


def _replication(server):
    return answers(lambda: server.client.info("replication")) or {}


def is_primary(server):
    return _replication(server).get("role") == "master"


class Single:
    def __init__(self, stack, directory, tls):
        self.tls_port = free_port()
        settings = *_SETTINGS, *tls.redis_settings(self.tls_port)
        self.servers = [stack.enter_context(RedisServer(directory, *settings))]
        self.url = self.servers[0].url

    def primaries(self, without=None):
        return self.servers

    def is_healthy(self, without=None):
        return is_primary(self.servers[0])


class Sentinel:
    def __init__(self, stack, directory, tls):
        self.fleet = stack.enter_context(SentinelFleet(directory, *_SETTINGS))
        self.servers, self.url = self.fleet.servers, self.fleet.url
        self._detect_within(_SLOW_MS)
        # By default it learns that a replica is fit to take over only every ten seconds.
        self.fleet.sentinel.client.execute_command("SENTINEL", "DEBUG", "INFO-PERIOD", 500)

    def primaries(self, without=None):
        return [self.fleet.primary]

    def is_healthy(self, without=None):
        return is_primary(self.fleet.primary)

    def wait_until_whole(self):
        # Sentinel would do the same to a deposed primary, some ten seconds later.
        primary = self.fleet.primary
        (other,) = (server for server in self.servers if server is not primary)
        other.client.replicaof("127.0.0.1", primary.port)
        self.fleet.wait_until_whole()

    def hand_over(self, primary):
        self.fleet.fail_over()

    @contextmanager
    def quick_to_fail_over(self, primary):
        """Ends once another server has taken over."""
        self._detect_within(_QUICK_MS)
        yield
        wait_until(lambda: self.fleet.primary is not primary, PATIENCE)
        self._detect_within(_SLOW_MS)

    def _detect_within(self, milliseconds):
        self.fleet.sentinel.client.sentinel_set("cache", "down-after-milliseconds", milliseconds)


class Cluster:
    def __init__(self, stack, directory, tls):
        settings = "cluster-replica-validity-factor 0", "cluster-allow-replica-migration no"
        fleet = ClusterFleet(directory, *_SETTINGS, *settings, replicas=True)
        self.fleet, self.url = stack.enter_context(fleet), fleet.url
        self.servers = fleet.servers + fleet.replicas
        self._pairs = list(zip(fleet.servers, fleet.replicas, strict=True))
        self.wait_until_whole()

    def primaries(self, without=None):
        return [server for server in self.servers if server is not without and is_primary(server)]

    def is_healthy(self, without=None):
        def serves(server):
            info = answers(lambda: server.client.cluster("INFO")) or {}
            return info.get("cluster_state") == "ok" and int(info["cluster_slots_ok"]) == SLOTS

        primaries = self.primaries(without)
        return len(primaries) == len(self._pairs) and all(map(serves, primaries))

    def wait_until_whole(self):
        def agreed():
            """Every node knows who replicates whom, or it would not vote for the replica."""
            expected = {self._partner(p).id.decode(): p.id.decode() for p in self.primaries()}
            for server in self.servers:
                nodes = server.client.cluster("NODES").values()
                replicas = {n["node_id"]: n["master_id"] for n in nodes if "slave" in n["flags"]}
                if replicas != expected or any("fail" in node["flags"] for node in nodes):
                    return False
            return True

        def in_sync():
            links = [_replication(server).get("master_link_status") for server in self.servers]
            return links.count("up") == len(self._pairs)

        wait_until(lambda: self.is_healthy() and in_sync() and answers(agreed), PATIENCE)
        self._detect_within(_SLOW_MS, self.servers)  # One may have restarted.

    def hand_over(self, primary):
        replica = self._partner(primary)

        def has_taken_over():
            # Asked again only if Redis gives up, which it does after five seconds.
            answers(lambda: replica.client.execute_command("CLUSTER", "FAILOVER"))
            with suppress(AssertionError):
                return wait_until(lambda: is_primary(replica) and not is_primary(primary), 6)

        # For four node timeouts after an election, a replica reuses its votes and its old epoch.
        # It then wins and steps back at once, while the primary holds all writes for five seconds.
        self._detect_within(_QUICK_MS, self.servers)
        wait_until(has_taken_over, PATIENCE)
        self._detect_within(_SLOW_MS, self.servers)

    @contextmanager
    def quick_to_fail_over(self, primary):
        """Ends once another server has taken over."""
        others = [server for server in self.servers if server is not primary]
        self._detect_within(_QUICK_MS, others)
        yield
        wait_until(lambda: is_primary(self._partner(primary)), PATIENCE)
        self._detect_within(_SLOW_MS, others)

    def _partner(self, server):
        return next(pair[pair[0] is server] for pair in self._pairs if server in pair)

    def _detect_within(self, milliseconds, servers):
        for server in servers:
            server.client.config_set("cluster-node-timeout", milliseconds)


TIERS = {"single": Single, "sentinel": Sentinel, "cluster": Cluster}
