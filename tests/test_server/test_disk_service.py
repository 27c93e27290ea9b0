"""The disk tier as engines, routers and operators see it, through real services."""

import json
import os
import re
import urllib.request
from pathlib import Path

import pytest

import kvstore
from kvstore.tiers.disk.format import ENTRY_BYTES
from kvstore.tools.local_redis import free_port
from support.blocks import BLOCK_BYTES, fetch, save, tokens, wipe
from support.disks import damage_blocks, wait_for_disk
from support.servers import ROOT, run_cli, wait_until


@pytest.fixture
def disk(scratch):
    return {"disk_path": scratch / "my disk [1], é", "disk_size": "8MiB"}


def sources(store, service, keys):
    """Where blocks come from once the faster tiers have lost them."""
    wipe(store)
    service.admin.clear(None, ["host"])
    state = fetch(store, keys)
    assert state.from_remote == state.num_blocks
    return state.from_disk, state.from_redis


def test_what_was_flushed_outlasts_a_kill_with_no_redis(start_service, open_store, disk):
    service = start_service(**disk)
    keys = (first := open_store(service)).keys(tokens(20))
    assert save(first, keys).dropped == 0
    first.close(), service.kill(), service.start(), wait_for_disk(service)
    with kvstore.Client(service.address) as router:  # It needs no engine to name the namespace.
        chain = {"namespace": first.namespace, "token_ids": tokens(25)}
        found = router.lookup(**chain)
        assert (found.num_blocks, found.host_blocks, found.disk_blocks) == (20, 0, 20)
        store = open_store(service, name="second")
        assert store.lookup(keys).disk_blocks == 20
        state = router.prefetch(tokens(20), engine="second", tier="device").result()
    assert (state.tier, state.from_remote, state.from_disk, state.from_redis) == (
        "device",
        20,
        20,
        0,
    )
    assert fetch(store, keys).from_device == 20


def test_a_private_service_keeps_its_disk_to_itself_and_for_the_next(open_store, disk):
    with open_store(**disk) as first:
        save(first, keys := first.keys(tokens(8)), flush=False)
        with pytest.raises(kvstore.ConfigError, match="in use by another kvstore service"):
            open_store(**disk)
    assert fetch(open_store(**disk), keys).from_disk == 8


def test_each_tier_makes_up_for_the_other(start_service, open_store, disk, redis):
    service = start_service(**disk, redis_url=redis.url)
    store = open_store(service)
    save(store, keys := store.keys(tokens(10)))
    damage_blocks(disk["disk_path"])
    assert sources(store, service, keys) == (0, 10)
    wait_until(lambda: service.status()["disk"]["blocks"] == 10)
    redis.client.flushall()
    assert sources(store, service, keys) == (10, 0)
    wait_until(lambda: redis.client.exists(*(redis.key(store, key) for key in keys)) == 10)
    status = service.status()
    assert [status[each]["checksum_failures"] for each in ("disk_health", "redis")] == [10, 0]
    assert [status[each]["hit_blocks"] for each in ("disk", "remote")] == [10, 10]
    assert [status[each]["queried_blocks"] for each in ("disk", "remote")] == [20, 10]
    redis.kill()
    assert save(store, later := store.keys(tokens(5, prompt=1))).dropped == 5
    assert sources(store, service, later) == (5, 0)


def test_a_tight_budget_goes_to_prompts_that_come_back(start_service, open_store, disk):
    service = start_service(**disk, disk_write_budget=40 * (BLOCK_BYTES + ENTRY_BYTES))
    store = open_store(service)
    first, once, again = (store.keys(tokens(size, at)) for at, size in enumerate((30, 8, 8)))
    assert [save(store, keys).dropped for keys in (first, once, again)] == [0, 8, 8]
    wipe(store)
    assert fetch(store, again).from_host == 8
    wait_until(lambda: service.status()["disk"]["blocks"] == 38)
    assert service.status()["writes"]["dropped_blocks"]["write_budget"] == 16
    assert [sources(store, service, keys) for keys in (once, again)] == [(0, 0), (8, 0)]
    assert "kept 16 saved blocks off" in service.cli("why", "--tokens", str(tokens(8, 1))).stdout


def test_advice_after_a_save_gets_it_past_a_tight_budget(start_service, open_store, disk):
    service = start_service(**disk, disk_write_budget=40 * (BLOCK_BYTES + ENTRY_BYTES))
    store = open_store(service)
    first, over, advised = (store.keys(tokens(size, at)) for at, size in enumerate((30, 4, 8)))
    assert [save(store, keys).dropped for keys in (first, over, advised)] == [0, 4, 8]
    store.advise(over, return_in="never"), store.advise(advised, return_in=600)
    wait_until(lambda: service.status()["disk"]["blocks"] >= 38)
    assert [sources(store, service, keys) for keys in (over, advised)] == [(0, 0), (8, 0)]


def test_operators_see_it_check_it_and_clear_it(start_service, open_store, disk):
    service = start_service(**disk, metrics_listen=f"127.0.0.1:{(port := free_port())}")
    store, prompt = open_store(service), ("--tokens", str(tokens(4)))
    save(store, keys := store.keys(tokens(4)))
    service.admin.clear(None, ["host"])
    assert "0 in host memory, 4 on disk" in service.cli("lookup", *prompt).stdout
    assert "0 in host memory and 4 on disk" in service.cli("why", *prompt).stdout
    assert "4 from disk, 0 from Redis" in service.cli("prefetch", *prompt).stdout
    assert (
        f"{disk['disk_path']} up, 32 KiB of" in service.cli("status", env={"COLUMNS": "200"}).stdout
    )
    assert service.json("namespaces")["namespaces"][0]["disk_bytes"] == 4 * BLOCK_BYTES
    assert "disk write budget" in {each["name"] for each in service.json("doctor")["checks"]}
    damage_blocks(disk["disk_path"])
    failed = service.cli("verify", "--json")
    assert failed.returncode == 1 and json.loads(failed.stdout)["bad_keys"][0].endswith(
        keys[0].hex()
    )
    assert service.json("verify", "--drop")["dropped_values"] == 4
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        metrics = reply.read().decode().splitlines()
    assert {'kvstore_hit_blocks_total{tier="disk"} 4.0', "kvstore_disk_up 1.0"} <= set(metrics)
    documented = re.findall(r"`(kvstore_disk_\w+)`", (ROOT / "docs/operations.md").read_text())
    assert {each.split()[2] for each in metrics if "TYPE kvstore_disk_" in each} == set(documented)
    save(store, store.keys(tokens(3, prompt=1)))
    on_disk = wait_until(lambda: service.status()["disk"]["blocks"])
    assert service.json("clear", "--all", "--yes")["disk_blocks"] >= on_disk >= 3
    assert service.status()["disk"]["used_bytes"] == 0


def test_a_lost_drive_is_reported_and_fails_no_health_check(start_service, open_store, disk):
    service = start_service(**disk, metrics_listen=f"127.0.0.1:{(port := free_port())}")
    disk["disk_path"].rename(away := disk["disk_path"].with_name("away"))
    wait_for_disk(service, "down")
    store = open_store(service)
    assert save(store, keys := store.keys(tokens(4))).dropped == 4
    urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz").close()
    if not disk["disk_path"].exists():  # On a slow machine, the service has made a new one.
        away.rename(disk["disk_path"])
    wait_until(lambda: service.status()["disk"]["blocks"] == 4)  # Host memory still had them.
    assert sources(store, service, keys) == (4, 0)


def test_a_lost_drive_keeps_nothing_else_from_being_cleared(start_service, open_store, scratch):
    service = start_service(disk_path=f"{scratch}/a,{scratch}/b", disk_size="8MiB")
    store = open_store(service)
    save(store, store.keys(tokens(6)))
    (scratch / "a/kvstore-v1.index").unlink(), (scratch / "a/theirs").touch()
    wait_until(lambda: "'theirs'" in service.status()["disk_health"]["problem"])
    with pytest.raises(kvstore.UnavailableError, match="All else is cleared"):
        service.admin.clear(None, ["host", "disk"])
    assert [service.status()[tier]["blocks"] for tier in ("host", "disk")] == [0, 0]


def test_a_namespace_that_has_lost_its_description_is_listed(start_service, open_store, disk):
    service = start_service(**disk)
    with open_store(service) as store:
        save(store, store.keys(tokens(3)))
    service.kill(), (disk["disk_path"] / "kvstore-v1.namespaces").unlink()
    service.start(), wait_for_disk(service)
    assert re.search(rf"{store.namespace} .* 3 blocks", service.cli("namespaces").stdout)


def test_a_refused_folder_is_one_line(scratch):
    (scratch / "theirs").touch()
    done = run_cli("serve", "--listen", "127.0.0.1:0", "--disk-path", scratch, "--disk-size", "1Mi")
    assert done.returncode and done.stderr.count("\n") == 1 and "'theirs'" in done.stderr


def test_doctor_checks_a_folder_without_a_service(start_service, scratch):
    start_service(disk_path=scratch / "used", disk_size="1MiB")
    (scratch / "file").touch()
    paths = [
        word for name in ("new", "used", "file/below") for word in ("--disk-path", scratch / name)
    ]
    done = run_cli("doctor", *paths, "--disk-size", "900TiB", "--json")
    new, used, below = (
        each for each in json.loads(done.stdout)["checks"] if each["name"] == "disk"
    )
    assert done.returncode == 1 and not (scratch / "new").exists()
    assert (
        new["level"] == "warning" and "in use" in used["finding"] and "not one" in below["finding"]
    )


@pytest.mark.parametrize(
    ("given", "folders"),
    [
        ("/a, /b", ["/a", "/b"]),
        ("/a:/b/", ["/a", "/b"]),
        ("/a /b,", ["/a", "/b"]),
        ("/a,b:c", ["/a,b:c"]),
        (["~/a", Path("b")], [os.path.expanduser("~/a"), os.path.abspath("b")]),
    ],
)
def test_folders_as_people_list_them(given, folders):
    assert (
        list(map(str, kvstore.CacheConfig(disk_path=given, disk_size="1Gi").disk_path)) == folders
    )


@pytest.mark.parametrize(
    ("path", "size", "cause"),
    [
        ("/a", None, "needed together"),
        (None, "1GiB", "needed together"),
        ("/a", 500, "give it a unit"),
        (["/a", "/a/"], "1GiB", "twice"),
        (["/a", "/a/b"], "1GiB", "which holds it"),
        ("s3://bucket", "1GiB", "not a folder"),
        ('["/a", "/b"]', "1GiB", "looks quoted"),
        ("$HOME/kv", "1GiB", "unexpanded"),
        ("a,b", "1GiB", "give absolute paths"),
        (["/proc/self/root/a", "/a"], "1GiB", "twice"),
        ("", "1GiB", "not a folder"),
    ],
)
def test_impossible_settings_are_refused(path, size, cause):
    with pytest.raises(kvstore.ConfigError, match=cause):
        kvstore.CacheConfig(disk_path=path, disk_size=size)
