"""What `status`, `top` and `namespaces` make of given replies, an older release's among them."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvstore.cli.output import format_duration
from kvstore.v1 import admin_pb2, admin_pb2_grpc, cache_pb2, cache_pb2_grpc, types_pb2

TOKENS = {"device": 500, "host": 100, "disk": 0, "remote": 60, "computed": 340}


class Canned(cache_pb2_grpc.CacheServiceServicer, admin_pb2_grpc.AdminServiceServicer):
    """Gives its statuses in turn, and then the last one for good."""

    def __init__(self, address, statuses):
        self.address, self.statuses, self.listing = address, list(statuses), {}

    def Status(self, *_):
        status = self.statuses.pop(0) if len(self.statuses) > 1 else self.statuses[0]
        return cache_pb2.StatusResponse(boot_id=self.address, mode=types_pb2.MODE_ON, **status)

    def Clear(self, *_):
        return admin_pb2.ClearResponse()

    def ListNamespaces(self, *_):
        return admin_pb2.ListNamespacesResponse(**self.listing)


@pytest.fixture
def canned(cleanup, scratch):
    def start(name, *statuses):
        service, server = (
            Canned(f"unix://{scratch}/{name}", statuses),
            grpc.server(ThreadPoolExecutor(2)),
        )
        cache_pb2_grpc.add_CacheServiceServicer_to_server(service, server)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(service, server)
        server.add_insecure_port(service.address)
        server.start()
        cleanup.callback(server.stop, None)
        return service

    return start


def busy(tokens=TOKENS, **fields):
    return {
        "node_name": "n",
        "host": {"queried_blocks": 10, "hit_blocks": 1},
        "savings": {"prompt_tokens": tokens, "saved_seconds": {"device": 150, "host": 30}},
        "prefetches": {"used": 7, "wasted": 2},
    } | fields


def test_status_and_top_count_prompt_tokens_and_not_blocks(run, canned):
    done = run("status", on=[a := canned("a", busy())])
    assert (
        done.row("prompts")
        == "prompts 66.0% of 1,000 tokens were cached, which saved 3 min of prefill"
    )
    assert done.row("device (") == "device (engine's own) 500 50.0% 2.5 min"
    assert done.row("hints") == "hints 7 used, 2 wasted"
    assert not any(word in done.out for word in ("hit rate", "tenant", "erasures"))
    done = run("status", on=[a, canned("b", busy({"computed": 3000}))])
    assert done.row(a.address), "nodes that share a name are told apart by address"
    assert done.row("total").endswith("16.5% 6 min"), "nodes are weighted by their tokens"

    later = busy(TOKENS | {"host": 110, "computed": 370})
    top = ("top", "--count=1", "--interval=0")
    assert "25.0% of 40 tokens" in run(*top, on=[canned("c", busy(), later)]).row("prompts")
    assert "25.0% of 40 tokens" in run(*top, on=[a, canned("d", busy(), later)]).row("prompts")


def test_status_lists_the_largest_tenants_and_unfinished_erasures(run, canned):
    tenants = [
        {"id": f"t{n}", "host_bytes": n << 20, "share": 0.25, "prompt_tokens": TOKENS}
        for n in range(8)
    ]
    a = canned("a", busy(tenants=tenants, num_tenants=300, erasures={"unfinished": ["t1"]}))
    done = run("status", on=[a])
    assert done.row("t7") == "t7 7 MiB 0 B 25% 1,000 66.0%"
    assert ("t3 " in done.out, "t2 " in done.out) == (True, False)
    assert "the largest 5 of 300 tenants" in done.out
    assert done.row("erasures") == "erasures 1 unfinished: t1"
    assert run("status", "--all-tenants", on=[a]).row("t0")
    unsalted = canned("b", busy(tenants=[{"id": "none", "host_bytes": 1}], num_tenants=1))
    assert "tenant" not in run("status", on=[unsalted]).out


def test_names_and_labels_are_not_markup_or_terminal_codes(run, canned):
    text = "[/bold]\x1b[2J"
    status = busy(
        node_name=text,
        pins=[{"id": "p", "label": text}],
        tenants=[{"id": text}],
        erasures={"unfinished": [text]},
    )
    a, b = canned("a", status), canned("b", busy())
    for services in ([a], [a, b]):
        assert run("status", on=services).out.count("[/bold]\\x1b[2J") == 4


def test_an_older_service_is_shown_and_is_not_asked_for_what_it_would_ignore(run, canned):
    status = {"host": {"queried_blocks": 10, "hit_blocks": 1}, "engines": [{"name": "e"}]}
    old = canned("old", status)
    assert "prefix cache of engine 'e'" in run("clear", "--all", "--yes", on=[old]).err
    assert "10.0%" in run("status", on=[old]).row("host")
    done = run("status", on=[old, canned("new", busy())])
    assert (done.status, old.address in done.row("older")) == (0, True)
    for arguments, message in (
        (
            ("pin", "--fleet", "--engine=e", "--tokens=1"),
            "too old for --fleet: upgrade the service",
        ),
        (("erase", "--salt=s"), "too old to erase a tenant: upgrade the service"),
        (("verify", "--tier=disk"), "no disk_path: upgrade the service"),
        (("weights", "v2", "--engine=e"), "lacks this call: upgrade the service"),
    ):
        done = run(*arguments, on=[old])
        assert (done.status, message in done.err) == (1, True)


def test_namespaces_marks_an_estimate_and_an_unknown_age(run, canned):
    a = canned("a", busy())
    measured = {
        "fields": {"model": "m", "block_size": "16"},
        "remote_blocks": 1,
        "remote_bytes": 2048,
    }
    ages = {"remote_min_idle_seconds": 0, "remote_max_idle_seconds": 2_592_000}
    a.listing = {
        "namespaces": [measured | ages | {"id": "n1"}, measured | {"id": "n2"}],
        "remote_is_estimate": True,
    }
    done = run("namespaces", on=[a])
    assert done.row("n1").endswith("~2 KiB 0 s to 30 days")
    assert done.row("n2").endswith("~2 KiB -")
    assert "are estimates" in done.out
    assert (
        run("namespaces", "n2", "--json", on=[a]).json["namespaces"][0]["remote_min_idle_seconds"]
        is None
    )


def test_durations_read_as_people_say_them():
    seconds = (0, 0.3, 1.5, 59, 90, 600, 3599, 5400, 9000, 86400, 129600, 2_592_000)
    assert list(map(format_duration, seconds)) == [
        *("0 s", "300 ms", "1.5 s", "59 s", "90 s", "10 min", "1 h", "90 min", "2.5 h"),
        *("1 day", "36 h", "30 days"),
    ]
