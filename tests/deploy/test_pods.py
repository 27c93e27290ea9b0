"""The rendered pods, running the real service from the replayed image."""

import json
import os
import signal
import stat
from pathlib import Path

import pytest
import trustme

import kvstore
from deploy.chart import DRIVES, EVERYTHING, ROUTED, SIDECAR_DISK, VALKEY, added_to_container
from deploy.images import IS_ROOT
from deploy.kubelet import get
from kvstore.tools.local_redis import free_port
from support.servers import wait_until

pytestmark = pytest.mark.timeout(600)

TOKENS = [1, 2, 3, 4]
BLOCKS = [b"a" * 65536, b"b" * 65536]
FIELDS = {"model": "m", "block_size": "2", "hash_algo": "sha256_cbor", "hash_seed": "0"}
TARGET = {"namespace": FIELDS | {"block_bytes": "65536"}}
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")

# Run by the service's interpreter as it starts. A signal then breaks it from inside its loop.
FAULTS = """
import asyncio, gc, signal, time

def crash(*_):
    async def fail():
        raise RuntimeError("a test's fault")

    gc.unfreeze()
    (node,) = [it for it in gc.get_objects() if type(it).__module__ == "kvstore.node.node"
               and type(it).__name__ == "Node"]
    asyncio.get_running_loop().call_soon_threadsafe(node.tasks.start, fail())

signal.signal(signal.SIGUSR1, crash)
signal.signal(signal.SIGUSR2, lambda *_: time.sleep(3600))
"""


def certificate(authority):
    issued = authority.issue_cert("127.0.0.1")
    blobs = (authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem)
    return {
        k: v.bytes().decode() for k, v in zip(("ca.crt", "tls.crt", "tls.key"), blobs, strict=True)
    }


def write(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return {
        "ca_file": folder / "ca.crt",
        "cert_file": folder / "tls.crt",
        "key_file": folder / "tls.key",
    }


def status(pod):
    done = pod.exec("kvstore", "kvstore", "status", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def passing(pod):
    return [pod.probe("kvstore", kind) for kind in PROBES]


def verdict(pod):
    return get(pod.node.ports[9410], "/healthz")[1].strip()


@pytest.mark.parametrize("mode", ["daemonset", "sidecar"])
def test_a_router_reaches_an_engines_service_and_secrets_rotate(install, engine, scratch, mode):
    old, new = certificate(trustme.CA()), certificate(trustme.CA())
    node = install(EVERYTHING | {"mode": mode}, tls=old)
    node.pod("kvstore-valkey").start()
    # The engine comes first, which in a DaemonSet means before there is a socket.
    engines_pod = node.pod("kvstore-vllm").start(engine)
    pod = node.pod("kvstore").start() if mode == "daemonset" else engines_pod
    assert pod.probe("kvstore", "livenessProbe")
    identity = Path(f"/proc/{pod.running['kvstore'].process.pid}/status").read_text()
    assert f"Uid:\t{10001 if IS_ROOT else os.getuid()}\t" in identity
    assert f"CapEff:\t{0:016}" in identity

    old_files, new_files = write(scratch / "old", old), write(scratch / "new", new)
    address, target = node.address("kvstore"), {"engine": engines_pod.name}
    with kvstore.Client(address, token="for-data", **old_files) as client:
        engines_pod.running["vllm"].wait_for(client.engines)
        assert client.put(BLOCKS, TOKENS, **target).dropped == 0
    assert status(pod)["remote"]["written_bytes"] == 2 * 65536

    def lookup(token, files):
        with kvstore.Client(address, token=token, **files) as router:
            try:
                return router.lookup(TOKENS, **target).num_blocks
            except kvstore.KVStoreError as error:
                return type(error)

    assert lookup("for-routers", old_files) == 2
    assert lookup(None, old_files) is kvstore.AccessError
    assert lookup("for-routers", {"ca_file": old_files["ca_file"]}) is kvstore.UnavailableError
    node.rotate("tls", new)
    node.rotate("tokens", {"hint": "renewed", "data": "for-data"})
    assert lookup("renewed", new_files) == 2
    assert lookup("for-routers", new_files) is kvstore.AccessError
    assert lookup("renewed", old_files) is kvstore.UnavailableError


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_an_engine_outlives_its_services_pod_and_lets_go_of_the_old_arena(
    install, engine, cleanup, signal_number
):
    node = install(ROUTED | VALKEY)
    node.pod("kvstore-valkey").start()
    old, engines_pod = node.pod("kvstore").start(), node.pod("kvstore-vllm").start(engine)
    client = cleanup.enter_context(kvstore.Client(node.address("kvstore"), token="for-data"))
    vllm = engines_pod.running["vllm"]

    def arenas():
        lines = Path(f"/proc/{vllm.process.pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "kvstore-arena" in line}

    vllm.wait_for(client.engines)
    client.put(BLOCKS, TOKENS, engine=engines_pod.name)
    (old_arena,) = arenas()
    old.running["kvstore"].process.send_signal(signal_number)
    assert old.running["kvstore"].process.wait(60) == (0 if signal_number == signal.SIGTERM else -9)

    new = node.pod("kvstore").start()
    vllm.wait_for(lambda: status(new)["engines"] and old_arena not in arenas())
    assert len(arenas()) == 1
    assert 'node_name="node/inference/kvstore"' in get(node.ports[9410], "/metrics")[1]
    with kvstore.Client(node.address("kvstore"), token="for-data") as client:
        assert client.get(TOKENS, engine=engines_pod.name) == BLOCKS


def test_both_example_engines_attach_to_their_nodes_service(install, engine):
    node = install(ROUTED | {"sglang": {"enabled": True}})
    service = node.pod("kvstore").start()
    names = {node.pod(f"kvstore-{name}").start(engine).name for name in engine}
    service.running["kvstore"].wait_for(
        lambda: {it["name"] for it in status(service)["engines"]} == names
    )


@pytest.mark.parametrize(
    ("values", "file"),
    [
        ({"trace": {"enabled": True}}, "/var/lib/kvstore-trace/trace.jsonl"),
        (added_to_container("own") | {"config": {"trace_file": "/mnt/own/a"}}, "/mnt/own/a"),
    ],
)
def test_the_service_opens_its_trace_in_a_volume(install, values, file):
    pod = install(values).pod("kvstore").start()
    assert pod.exec("kvstore", "cat", file).returncode == 0
    assert [path for it in pod.volumes.values() for path in it.glob(Path(file).name)]


def put_and_stop(pod):
    with kvstore.Client(pod.node.address("kvstore"), token="for-data") as client:
        assert client.put(BLOCKS, TOKENS, **TARGET).dropped == 0
    pod.running["kvstore"].process.terminate()
    assert pod.running["kvstore"].process.wait(60) == 0


def wait_for_hits(pod):
    """The service answers before it has read the disk's index."""
    with kvstore.Client(pod.node.address("kvstore"), token="for-data") as client:
        pod.running["kvstore"].wait_for(lambda: client.get(TOKENS, **TARGET) == BLOCKS)


def test_a_new_pod_hits_on_the_drives_which_it_shares_with_others(install, scratch):
    node, drive = install(ROUTED | DRIVES), scratch / "mnt/nvme0"
    (drive / "weights").write_text("someone else's")
    before = drive.stat()
    put_and_stop(node.pod("kvstore").start())

    values = ROUTED | DRIVES | {"daemonset": {"hostPath": "/run/other"}}
    other = install(values, "other").pod("other-kvstore").start()
    wait_for_hits(node.pod("kvstore").start())
    with kvstore.Client(other.node.address("other-kvstore"), token="for-data") as client:
        assert client.get(TOKENS, **TARGET) == []
    folders = {"kvstore.inference.kvstore", "kvstore.inference.other-kvstore"}
    assert set(os.listdir(scratch / "mnt/nvme1")) == folders
    assert set(os.listdir(drive)) == folders | {"weights"}
    assert (drive.stat().st_mode, drive.stat().st_gid) == (before.st_mode, before.st_gid)


def test_a_restarted_sidecar_hits_on_its_disk(install):
    pod = install(ROUTED | SIDECAR_DISK).pod("kvstore-vllm")
    del pod.containers["vllm"]
    put_and_stop(pod.start())
    wait_for_hits(pod.start())


@pytest.mark.skipif(not IS_ROOT, reason="only root can run processes as several users")
def test_the_host_path_is_open_to_the_group_and_to_no_others(install, engine):
    node = install(ROUTED)
    unprepared = node.pod("kvstore")
    del unprepared.containers["prepare"]
    with pytest.raises(AssertionError, match="Permission denied"):
        unprepared.start()

    service, outsider = node.pod("kvstore").start(), node.pod("kvstore-vllm")
    folder = service.volumes["kvstore-socket"]
    assert {
        path.name: (path.stat().st_gid, stat.S_IMODE(path.stat().st_mode))
        for path in (folder, *folder.iterdir())
    } == {
        "kvstore": (10001, 0o2770),
        "kvstore.sock": (10001, 0o660),
        "kvstore.sock.arena": (10001, 0o660),
    }
    outsider.spec = outsider.spec | {"securityContext": {}}
    vllm = outsider.start(engine).running["vllm"]
    vllm.wait_for(lambda: "Permission denied" in vllm.log)


def test_redis_over_mutual_tls_with_a_user(install, start_redis, scratch):
    files, port = certificate(trustme.CA()), free_port()
    paths = write(scratch / "redis", files)
    start_redis(
        f"tls-port {port}",
        f"tls-ca-cert-file {paths['ca_file']}",
        f"tls-cert-file {paths['cert_file']}",
        f"tls-key-file {paths['key_file']}",
        "user default off",
        "user kv on >secret ~* +@all",
    )
    redis = {"url": f"rediss://kv@127.0.0.1:{port}", "password": {"secret": "login", "key": "kv"}}
    redis["tls"] = {"secret": "client", "mutual": True}
    pod = install({"redis": redis}, login={"kv": "secret"}, client=files).pod("kvstore").start()
    pod.running["kvstore"].wait_for(lambda: status(pod)["redis"]["round_trip_seconds"])


def test_a_redis_outage_passes_the_probes_and_a_stuck_worker_fails_them(install):
    node = install(VALKEY | {"config": {"redis_timeout": "100ms"}})
    pod = node.pod("kvstore").start()
    service = pod.running["kvstore"]

    def redis_is(up):
        service.wait_for(
            lambda: f"kvstore_redis_up {up:.1f}" in get(node.ports[9410], "/metrics")[1]
        )

    redis_is(up=False)
    assert all(passing(pod))
    valkey = node.pod("kvstore-valkey").start().running["valkey"]
    redis_is(up=True)
    valkey.freeze()
    redis_is(up=False)
    assert all(passing(pod))

    # As with a hung mount, the worker that reconnects never gets its password.
    password = (pod.volumes["kvstore-redis"] / "password").resolve()
    os.mkfifo(pipe := password.with_name("pipe"))
    pipe.replace(password)
    valkey.thaw()
    valkey.kill()
    node.pod("kvstore-valkey").start()
    service.wait_for(lambda: not pod.probe("kvstore", "livenessProbe"), 120)
    assert not any(passing(pod))
    assert verdict(pod) == "a worker is stuck or has crashed"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (signal.SIGUSR1, "a worker is stuck or has crashed"),
        (signal.SIGUSR2, "the event loop does not answer"),
    ],
    ids=["crashed worker", "blocked loop"],
)
def test_a_broken_service_fails_the_liveness_probe(install, scratch, fault, reason):
    (scratch / "sitecustomize.py").write_text(FAULTS)
    pod = install({}).pod("kvstore").start(env={"PYTHONPATH": str(scratch)})
    assert all(passing(pod))
    pod.running["kvstore"].process.send_signal(fault)
    pod.running["kvstore"].wait_for(lambda: not pod.probe("kvstore", "livenessProbe"))
    assert verdict(pod) == reason


def test_a_draining_service_is_not_ready(install, engine, cleanup):
    node = install(ROUTED | VALKEY | {"drainSeconds": 600, "config": {"redis_timeout": 600}})
    valkey = node.pod("kvstore-valkey").start().running["valkey"]
    pod, engines_pod = node.pod("kvstore").start(), node.pod("kvstore-vllm").start(engine)
    service, target = pod.running["kvstore"], {"engine": engines_pod.name}
    client = cleanup.enter_context(kvstore.Client(node.address("kvstore"), token="for-data"))
    engines_pod.running["vllm"].wait_for(client.engines)
    service.wait_for(lambda: client.status()["redis"]["round_trip_seconds"])
    valkey.freeze()
    assert client.put(BLOCKS, TOKENS, timeout=0, **target).dropped == len(BLOCKS)
    assert client.status()["writes"]["queued_bytes"]
    service.process.terminate()
    wait_until(lambda: verdict(pod) == "stopping")
    assert not pod.probe("kvstore", "readinessProbe")
    valkey.thaw()
    assert service.process.wait(60) == 0
