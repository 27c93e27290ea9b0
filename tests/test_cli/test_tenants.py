"""`erase`, `tenant`, and salts as options."""

import io

import pytest

from kvstore.client.admin_client import AdminClient
from kvstore.client.calls import chain_fields
from kvstore.core.tenants import tenant_id, tenant_of
from support.blocks import save, tokens

SALT = "#s3cret é"
ID = tenant_id(SALT)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["", "\n", " \r\n\r\n"])
def test_a_salt_file_gives_the_tenant_of_its_salt(run, scratch, monkeypatch, encoding, end):
    (scratch / "salt").write_bytes(data := (SALT + end).encode(encoding))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    for option in (("--salt", SALT), ("--salt-file", scratch / "salt"), ("--salt-file", "-")):
        assert run("tenant", *option) == (0, f"{ID}\n", "")


def test_no_error_shows_the_salt(run, scratch):
    (scratch / "two").write_text(f"{SALT}\n{SALT}")
    (scratch / "latin").write_bytes(SALT.encode("latin-1"))
    (scratch / "empty").write_text("\n")
    for arguments, message in (
        (("erase",), "give one of"),
        (("erase", SALT), "stray argument"),
        (("erase", "--salt", "my", SALT), "stray argument"),
        (("erase", "--salt", ""), "not empty"),
        (("erase", "--salt", SALT, "--salt", "other"), "more than once"),
        (("erase", "--tenant", ID, "--tenant", ID), "more than once"),
        (("erase", "--salt-file", "a", "--salt-file", "b"), "more than once"),
        (("erase", "--salt", SALT + "\udce9"), "not UTF-8"),
        (("erase", "--tenant", "none"), "not one tenant"),
        (("erase", "--tenant", SALT), "16 hex digits"),
        (("erase", "--tenant", ID, "--salt", SALT), "give one of"),
        (("erase", "--salt-file", SALT), "cannot read --salt-file"),
        (("erase", "--salt-file", scratch / "two"), "has 2 lines"),
        (("erase", "--salt-file", scratch / "latin"), "not UTF-8"),
        (("erase", "--salt-file", scratch / "empty"), "is empty"),
        (("erase", "--salt", SALT), "cannot reach"),
        (("lookup", "--salt-file", "-", "--tokens-file", "-"), "not both"),
        (("lookup", "--salt", SALT, "--salt-file", "-", "--tokens", "1"), "not both"),
    ):
        done = run(*arguments, on=[scratch / "nobody"])
        assert (done.status > 0, done.out, done.err.count("\n")) == (True, "", 1), arguments
        assert message in done.err
        assert "s3cret" not in done.err


def test_keys_can_name_their_tenant():
    keys = {"keys": [bytes(32)], "engine": "e"}
    prompt = chain_fields(None, tenant=ID, **keys)["prompt"]
    assert (prompt.tenant, prompt.salted) == (tenant_of(SALT), True)
    for token_ids, chain in (
        ([1], {"engine": "e", "tenant": ID}),
        (None, keys | {"tenant": "none"}),
    ):
        with pytest.raises(ValueError, match="tenant"):
            chain_fields(token_ids, **chain)


def test_erase_reports_each_node_and_never_sends_the_salt(
    run, pair, open_store, scratch, monkeypatch
):
    a, b = pair
    store = open_store(a, name="e")
    other = open_store(b, name="e")
    save(store, keys := store.keys(tokens(4), salt=SALT))
    save(other, other.keys(tokens(3), salt="other"))
    sent, real = [], AdminClient._call

    def record(client, method, request, *rest):
        sent.append(request.SerializeToString())
        return real(client, method, request, *rest)

    monkeypatch.setattr(AdminClient, "_call", record)
    (scratch / "salt").write_text(SALT + "\n")
    salt = ("--salt-file", scratch / "salt")
    assert run("prefetch", "--keys", " ".join(key.hex() for key in keys), *salt, on=[b]).status == 0
    assert {each["id"] for each in b.status()["tenants"]} == {ID, tenant_id("other")}
    assert run("status", on=pair).row(ID).startswith(f"{ID} 64 KiB 0 B")

    done = run("erase", *salt, on=[scratch / "nobody", a, b])
    assert (done.status, done.err.startswith("warning: ")) == (0, True), done.err
    assert done.row("tenant") == f"tenant {ID}: removed 4 values from Redis"
    assert (done.row("a "), done.row("b ")) == ("a 4 4 0", "b 0 4 0")
    assert not any(b"s3cret" in request for request in sent)
    assert a.admin.lookup(tokens(3), engine="e", salt="other").num_blocks == 3


def test_erase_asks_each_node_that_has_no_redis_to_hear_from(
    run, start_service, open_store, scratch
):
    alone = [start_service(node_name=name) for name in ("a", "b")]
    for service in alone:
        store = open_store(service)
        save(store, store.keys(tokens(2), salt=SALT))
    done = run("erase", "--tenant", ID.upper(), "--json", on=[*alone, scratch / "nobody"])
    assert [(each["node_name"], each["host_blocks"]) for each in done.json["nodes"]] == [
        ("a", 2),
        ("b", 2),
    ]
    assert (done.status, len(done.json["unreached"])) == (1, 1)
    assert done.err.startswith(f"error: not reached: unix://{scratch}/nobody")
