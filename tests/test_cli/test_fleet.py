"""One command for many real services."""

import os
import signal
import threading

import trustme

from kvstore.client.admin_client import AdminClient
from kvstore.core.errors import UnavailableError
from kvstore.core.mode import Mode
from kvstore.tools.local_redis import free_port
from support.blocks import BLOCK_BYTES, save, tokens
from support.servers import wait_until, within

PROMPT = ("--tokens", ",".join(map(str, tokens(4))))
EVERY_TIER = ("--all", "--yes", "--tier=device", "--tier=host", "--tier=disk", "--tier=remote")


def column(done, name):
    return [node.get(name) for node in done.json["nodes"]]


def test_each_node_has_a_row_and_one_that_is_down_sets_the_status(run, pair, open_store, scratch):
    a, b = pair
    store = open_store(a, name="e")
    save(store, store.keys(tokens(4)))
    done = run("status", on=pair)
    assert done.status == 0
    assert done.row("a ").startswith("a on 1 1% of 4 MiB")
    assert done.row("total").startswith("total (2 of 2) 1 0% of 8 MiB")
    used = [host["used_bytes"] for host in column(run("status", "--json", on=pair), "host")]
    assert used == [4 * BLOCK_BYTES, 0]
    assert "B/s" in run("top", "--count=1", "--interval=0", on=pair).row("total")

    assert column(run("mode", "off", "--json", on=pair), "previous") == ["on", "on"]
    a.admin.set_mode(Mode.ON)
    assert "1 of 2 nodes have the mode off: b" in run("mode", on=pair).out
    assert run("doctor", "--json", on=pair).json["differences"] == {
        "mode": {"on": [a.address], "off": [b.address]}
    }
    assert run("doctor", on=pair).row("warning mode off").endswith(" b")
    for command in (("prefetch", *PROMPT), ("verify",)):
        done = run(*command, on=pair)
        assert (done.status, "takes one node" in done.err) == (2, True)

    gone = f"unix://{scratch}/gone"
    for command in (
        ("status",),
        ("top", "--count=1", "--interval=0"),
        ("mode",),
        ("namespaces",),
        ("lookup", *PROMPT),
        ("why", *PROMPT),
        ("pin", *PROMPT),
        ("clear", "--all", "--yes"),
    ):
        done = run(*command, "--json", on=[gone, a])
        assert done.status == 1, command
        assert done.err.startswith(f"error: {gone}: cannot reach")
        assert [bool(error) for error in column(done, "error")] == [True, False]

    for service in pair:
        service.freeze()
    with within(3.9):  # Each call waits for 2 s.
        done = run("mode", "on", on=pair)
    assert (done.status, done.err.count("did not answer in time")) == (1, 2)


def test_each_address_of_a_name_is_a_node_with_that_names_certificate(
    run, dns, start_service, scratch, monkeypatch
):
    authority, pem, port = trustme.CA(), scratch / "server", free_port()
    authority.cert_pem.write_to_path(ca := scratch / "ca")
    issued = authority.issue_cert("fleet.test", "one.test")
    issued.private_key_and_cert_chain_pem.write_to_path(pem)
    tls = {"tls_cert_file": pem, "tls_key_file": pem}
    a, b = (start_service(also=[f"127.0.0.{n}:{port}"], **tls) for n in (1, 3))
    boot_ids = [each.status()["boot_id"] for each in (a, b)]

    def status(name, *ips):
        dns[name] = ips
        return run("status", "--json", "--ca-file", ca, on=[f"{name}:{port}"])

    done = status("fleet.test", "127.0.0.3", "127.0.0.1", "::1")
    assert (done.status, column(done, "boot_id")) == (0, boot_ids)
    done = status("one.test", "127.0.0.1", "::1")
    assert (done.status, done.json["boot_id"]) == (0, boot_ids[0])
    done = status("fleet.test", "127.0.0.1", "127.0.0.4")
    assert (done.status, done.err.startswith(f"error: 127.0.0.4:{port}: ")) == (1, True)
    assert column(status("other.test", "127.0.0.1", "127.0.0.3"), "boot_id") == [None, None]
    done = run("status", on=["unknown.test:1"])
    assert (done.status, "cannot find the addresses of unknown.test:1" in done.err) == (1, True)

    dns["fleet.test"] = ["127.0.0.1", "127.0.0.3", "127.0.0.4"]
    monkeypatch.setattr("kvstore.cli.status._ticks", lambda *_: [dns["fleet.test"].pop()])
    done = run("top", "--json", "--ca-file", ca, on=[f"fleet.test:{port}"])
    assert (done.status, column(done, "boot_id")) == (0, boot_ids)


def test_one_node_with_many_addresses_is_one_node(run, dns, start_service, scratch, monkeypatch):
    dns["one.test"], port = ["127.0.0.1", "127.0.0.2"], free_port()
    service = start_service(also=[f"{ip}:{port}" for ip in dns["one.test"]])
    for names in ([f"one.test:{port}"], [f"localhost:{port}"], [service, f"one.test:{port}"]):
        assert run("mode", on=names) == (0, "the mode is on\n", "")
    (spaced := scratch / "a b").symlink_to(service.path)
    monkeypatch.setenv("KVSTORE_SERVICE", str(spaced))
    assert run("mode").status == 0


def test_lookup_and_pins_pass_over_a_node_without_the_engine(run, pair, open_store):
    a, b = pair
    store = open_store(a, name="e0")
    save(store, store.keys(tokens(4)))
    for target in ((), ("--engine", "e0"), ("--model", "org/tiny")):
        done = run("lookup", *PROMPT, *target, "--json", on=pair)
        assert (done.status, column(done, "num_blocks")) == (0, [4, None])
        assert "no engine" in column(done, "skipped")[1]
    done = run("lookup", *PROMPT, "--engine", "e", on=pair)
    assert (done.status, "did you mean 'e0'" in done.err) == (1, True)

    open_store(b, name="e1")
    assert column(run("lookup", *PROMPT, "--json", on=pair), "host_blocks") == [4, 0]
    name = column(run("pin", *PROMPT, "--ttl=30d", "--json", on=pair), "pin")[0]["id"]
    assert run("status", on=pair).row(name) == f"{name} node 2 of 2 4 of 4 30 days"
    a.admin.unpin(name)
    assert run("unpin", name, on=pair).status == 0
    assert b.status()["pins"] == []
    assert run("unpin", name, on=pair).status == 1

    b.admin.set_mode(Mode.OFF)
    assert "the mode is off" in run("lookup", *PROMPT, on=[b]).out
    assert f"b ({b.address}): the mode is off" in run("lookup", *PROMPT, on=pair).out


def test_a_fleet_pin_reaches_a_node_that_was_not_named(run, pair, open_store, scratch):
    a, b = pair
    stores = [open_store(service, name="e") for service in pair]
    save(stores[0], stores[0].keys(tokens(4)))
    label = "[red]\x1b[2J"
    done = run("pin", *PROMPT, "--fleet", "--label", "[red]FAQ", on=[a])
    assert (done.status, "every node" in done.out) == (0, True), done.err
    wait_until(lambda: [pin["num_blocks"] for pin in b.status()["pins"]] == [4])
    name = b.status()["pins"][0]["id"]
    assert run("status", on=[b]).row(name).startswith(f"{name} [red]FAQ fleet 4 of 4 32 KiB")
    assert "\x1b" not in "".join(run("pin", *PROMPT, "--fleet", "--label", label, on=pair)[1:])
    done = run("unpin", name, on=pair)
    assert (done.status, done.err) == (0, "")
    wait_until(lambda: not a.status()["pins"] and not b.status()["pins"])

    row = run("namespaces", on=pair).row(stores[0].namespace)
    assert " 16 64 KiB 0 B 32" in row, "host memory adds up, and Redis counts once"
    assert " 0 B yes - " in run("namespaces", "--quick", on=pair).row(stores[0].namespace)


def test_clear_outlasts_a_late_write_and_a_refill(run, pair, open_store, redis, monkeypatch):
    a, b = pair
    store = open_store(a, name="e")
    open_store(b, name="e")
    save(store, keys := store.keys(tokens(4)))
    values = {name: redis.client.get(name) for name in (redis.key(store, key) for key in keys)}
    real, has_refilled, modes = AdminClient.clear, threading.Event(), set()

    def clear(client, *arguments):
        if client.status()["node_name"] == "b":
            assert has_refilled.wait(20)
        modes.update(service.status()["mode"] for service in pair)
        reply = real(client, *arguments)
        if not has_refilled.is_set():
            redis.client.mset(values)  # As a write of b's would that was on its way.
            assert a.admin.prefetch(tokens(4), engine="e").result().from_remote == 4
            has_refilled.set()
        return reply

    monkeypatch.setattr(AdminClient, "clear", clear)
    done = run("clear", *EVERY_TIER, "--json", on=pair)
    assert (done.status, column(done, "host_blocks"), modes) == (0, [8, 0], {"read-only"})
    for service in pair:
        assert service.admin.lookup(tokens(4), engine="e").num_blocks == 0
        assert service.status()["mode"] == "on"


def test_clear_names_what_it_missed_and_leaves_the_modes_as_they_were(run, pair, monkeypatch):
    a, b = pair
    b.admin.set_mode(Mode.READ_ONLY)
    real = AdminClient.clear
    monkeypatch.setattr(
        AdminClient, "clear", lambda *given: real(*given) | {"unreached": ["engine e\x1b"]}
    )
    for services in ([a], pair):
        done = run("clear", *EVERY_TIER, on=services)
        assert (done.status, done.err.count("not reached: engine e\\x1b")) == (1, len(services))

    has_ended = threading.Event()

    def terminate(client, *_):
        if client.status()["node_name"] == "a":
            os.kill(os.getpid(), signal.SIGTERM)
        has_ended.wait(20)
        raise UnavailableError("the command has ended")

    monkeypatch.setattr(AdminClient, "clear", terminate)
    assert "stopped" in run("clear", *EVERY_TIER, on=pair).err
    has_ended.set()
    assert [service.status()["mode"] for service in pair] == ["on", "read-only"]

    def freeze(client, *arguments):
        if client.status()["node_name"] == "b":
            b.freeze()
        return real(client, *arguments)

    monkeypatch.setattr(AdminClient, "clear", freeze)
    monkeypatch.setattr("kvstore.cli.clear._PATIENCE", 0.1)
    monkeypatch.setattr("kvstore.cli.clear._MOST_SILENCES", 1)
    done = run("clear", *EVERY_TIER, on=pair)
    assert (done.status, a.status()["mode"]) == (1, "on")
    assert "can put its blocks back" in done.err
