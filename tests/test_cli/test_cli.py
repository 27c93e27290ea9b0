"""The admin commands, against a real service."""

import dataclasses
import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import kvstore
from support.blocks import BLOCK_BYTES, SPEC, fetch, outcome, save, tokens, wipe
from support.servers import run_cli, wait_until


def prompt(num_blocks, number=0):
    return "--tokens", ",".join(map(str, tokens(num_blocks, number)))


@pytest.fixture
def store(open_store, service):
    store = open_store(service, name="llama-0")
    save(store, store.keys(tokens(4)))
    return store


def test_admin_commands_import_neither_torch_nor_the_service():
    code = (
        "import sys, kvstore.cli.status, kvstore.cli.manage, kvstore.cli.prompts;"
        "import kvstore.cli.doctor, kvstore.cli.clear, kvstore.cli.tenants, kvstore.cli.pins;"
        "import kvstore.cli.namespaces;"
        "print({'torch', 'numpy', 'redis', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_status_and_top(store, service):
    wipe(store)
    fetch(store, store.keys(tokens(8)))
    status = service.json("status")
    assert (status["host"]["hit_blocks"], status["host"]["used_bytes"]) == (4, 4 * BLOCK_BYTES)
    assert status["engines"][0]["name"] == "llama-0"
    shown = service.cli("status").stdout
    assert all(word in shown for word in ("llama-0", "org/tiny", "32 KiB", " up, "))
    assert service.cli("top", "--count", 2, "--interval", "50ms").stdout.count("B/s") == 12
    assert (
        json.loads(service.cli("top", "--count", 1, "--interval", 0, "--json").stdout)["mode"]
        == "on"
    )


def test_users_text_is_not_markup_or_terminal_codes(open_store, service):
    open_store(service, dataclasses.replace(SPEC, model="[/bold]\x1b[2J\nx"), "[red]:smile:")
    for command in ("status", "namespaces"):
        shown = service.cli(command).stdout
        assert "[/bold]\\x1b[2J\\nx" in shown
        assert "[red]:smile:" in shown


def test_lookup_and_prefetch_take_tokens_keys_or_text(store, service, scratch):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(100)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(scratch / "tokenizer.json"))
    (scratch / "ids").write_bytes(json.dumps(tokens(5), indent=1).encode("utf-16"))
    for arguments in (
        (*prompt(5), "--model", "org/tiny"),
        ("--tokens-file", scratch / "ids", "--namespace", store.namespace),
        ("--keys", " ".join(key.hex().upper() for key in store.keys(tokens(5)))),
        ("--text", " ".join(f"w{n}" for n in tokens(5)), "--tokenizer", scratch),
    ):
        found = service.json("lookup", *arguments)
        assert (found["num_blocks"], found["total_blocks"]) == (4, 5)
    wipe(store)
    done = service.cli("prefetch", "--tokens-file", "-", "--tier", "device", stdin=prompt(4)[1])
    assert "4 of 4 blocks are in the device tier (complete)" in done.stdout


def test_errors_are_one_line(store, service):
    for arguments, message in (
        (("lookup", "--tokens", "1,two"), "'two' is not a token id"),
        (("lookup", *prompt(1), "--engine", "llama"), "did you mean 'llama-0'"),
        (("lookup", "--tokens-file", "/nowhere"), "cannot read /nowhere"),
        (("pin", *prompt(1), "--ttl", "soon"), "not a duration"),
        (("clear",), "--namespace ID or --all"),
        (("lookup", "--model", "m", "--tokens", "[[1, 2], [3, 4]]"), "several prompts"),
        (("clear", "--namespace", "*", "--yes"), "no namespace '*'"),
        (("unpin", "x"), "no pin 'x'"),
        (("mode", "half"), "read-only"),
    ):
        done = service.cli(*arguments)
        assert (done.returncode > 0, done.stdout, done.stderr.count("\n")) == (True, "", 1)
        assert message in done.stderr
    service.kill()
    assert "is `kvstore serve` running?" in service.cli("status").stderr


def test_a_pin_outlasts_pressure_until_unpinned_or_expired(open_store, start_service):
    service = start_service(host_memory=8 * BLOCK_BYTES)
    store = open_store(service, name="e")
    save(store, store.keys(tokens(3)))
    pin = service.json("pin", *prompt(3), "--ttl", "10m")["pin"]
    assert (pin["num_blocks"], round(pin["seconds_left"])) == (3, 600)
    for number in range(1, 4):
        save(store, store.keys(tokens(4, number)))
    assert service.admin.lookup(tokens(3), engine="e").num_blocks == 3
    with pytest.raises(kvstore.LimitError, match="max_pinned"):
        service.admin.pin(60, 1, token_ids=tokens(2, 3), engine="e")
    assert service.cli("unpin", pin["id"]).returncode == 0
    assert service.status()["host"]["pinned_bytes"] == 0
    assert service.admin.pin(0.3, 1, token_ids=tokens(2, 3), engine="e")["pin"]["num_blocks"] == 2
    service.wait_for_no_pins()


def test_clear_asks_and_touches_only_what_it_was_told_to(open_store, start_service, redis):
    service = start_service(redis_url=redis.url, redis_key_prefix="k*[v]")
    doomed, spared = open_store(service), open_store(service, generation=1)
    keys = doomed.keys(tokens(3))
    for store in (doomed, spared):
        save(store, keys)
    tail = f":v1:{doomed.namespace}:{keys[0].hex()}:0"
    foreign = {f"kv{tail}", f"k*[v]{tail}:mine", "session:1"}
    redis.client.mset(dict.fromkeys(foreign, 1))
    scope = ("clear", "--namespace", doomed.namespace)
    for answer in ("n\n", ""):
        assert service.cli(*scope, stdin=answer).returncode == 1
    assert service.status()["host"]["blocks"] == 6
    assert "1 device pool, 3 host blocks and 0 Redis" in service.cli(*scope, stdin="y\n").stdout
    assert fetch(doomed, keys).from_remote == 3
    every_tier = ("--tier", "device", "--tier", "host", "--tier", "remote", "--yes")
    assert service.json(*scope, *every_tier)["remote_values"] == 3
    assert (outcome(doomed, keys), fetch(spared, keys).from_device) == ((0, "miss"), 3)
    service.json("clear", "--all", *every_tier)
    assert {key.decode() for key in redis.client.scan_iter()} == foreign


def test_modes(store, service):
    old, new = store.keys(tokens(4)), store.keys(tokens(4, 1))
    assert service.json("mode", "read-only") == {"previous": "on", "mode": "read-only"}
    save(store, new)
    wipe(store)
    assert (fetch(store, old).num_blocks, fetch(store, new).num_blocks) == (4, 0)
    assert service.admin.put([bytes(BLOCK_BYTES)], keys=new, engine="llama-0").dropped == 1
    service.cli("mode", "off")
    assert (store.lookup(old).num_blocks, fetch(store, old).num_blocks) == (0, 0)
    assert (
        service.admin.prefetch(keys=old, engine="llama-0", tier="device").result().num_blocks == 0
    )
    service.cli("mode", "on")
    assert fetch(store, old).num_blocks == 4


def test_verify_finds_and_drops_bad_values(store, service, redis):
    assert service.json("verify")["checked_values"] == 4
    names = [redis.key(store, key) for key in store.keys(tokens(3))]
    redis.client.setrange(names[0], 100, b"rot")
    redis.client.set(names[1], b"x")
    redis.client.set(names[2], bytes(5 << 20))
    done = service.cli("verify")
    assert (done.returncode, redis.client.exists(*names)) == (1, 3)
    assert all(name in done.stdout for name in names)
    assert service.json("verify", "--drop")["dropped_values"] == 3
    assert service.json("verify", "--namespace", store.namespace)["checked_values"] == 1


def test_why_names_the_field_that_differs(store, open_store, start_service, redis):
    far = start_service(redis_url=redis.url)
    for field, spec, settings in (
        ("dtype", {"dtype": "bfloat16"}, {}),
        ("revision", {"revision": "r2"}, {}),
        ("block_size", {}, {"block_size": 32}),
        ("hash_seed", {}, {"hash_seed": "7"}),
    ):
        open_store(far, dataclasses.replace(SPEC, **spec), field, **settings)
        (neighbour,) = far.admin.explain(token_ids=tokens(4), engine=field)["neighbours"]
        assert [each["field"] for each in neighbour["differences"]] == [field]
    shown = far.cli("why", *prompt(4), "--engine", "dtype").stdout
    assert "ends after 0 of 4 blocks" in shown
    assert "dtype is 'float16' there and 'bfloat16' here" in shown
    assert {each["id"] for each in far.json("namespaces")["namespaces"] if each["in_remote"]} == {
        store.namespace
    }


def test_why_finds_gaps_and_salts(store, service, redis):
    assert "without a salt" in service.cli("why", *prompt(4), "--salt", "s").stdout
    assert "never saved" in service.cli("why", *prompt(4, 1)).stdout
    service.admin.clear(None, ["host"])
    redis.client.delete(redis.key(store, store.keys(tokens(4))[1]))
    (chain,) = service.json("why", *prompt(4))["chains"]
    assert (chain["num_blocks"], chain["blocks_after_gap"]) == (1, 2)


def test_doctor_says_what_to_do(service, redis, scratch):
    def checks(done):
        return {check["name"]: check for check in json.loads(done.stdout)["checks"]}

    found = checks(service.cli("doctor", "--json"))
    assert "allkeys-lru" in found["redis eviction"]["advice"]
    assert {"config", "memory", "redis version", "redis round trip"} <= found.keys()
    redis.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    assert (
        checks(run_cli("doctor", "--redis-url", redis.url, "--json"))["redis eviction"]["level"]
        == "ok"
    )
    (scratch / "kv.yaml").write_text("host_memroy: 1GiB")
    done = run_cli("doctor", "--config", scratch / "kv.yaml")
    assert (done.returncode, "did you mean 'host_memory'" in done.stdout) == (1, True)
    redis.kill()
    wait_until(lambda: not service.status()["redis"]["healthy"])
    done = service.cli("doctor", "--json")
    assert (done.returncode, checks(done)["redis"]["level"]) == (1, "error")


def test_a_host_memory_without_a_unit_gets_a_warning(start_service):
    assert "as in 64GiB" in run_cli("doctor", "--host-memory", "64").stdout
    service = start_service(host_memory=64)
    wait_until(lambda: "as in 64GiB" in service.log)
