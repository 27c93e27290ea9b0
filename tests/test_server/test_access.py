"""Tokens, TLS and salts."""

import os
import threading

import grpc
import pytest
import trustme

import kvstore
from kvstore.client.admin_client import AdminClient
from kvstore.core.address import Address, default_address
from kvstore.server.access import Access, Right
from kvstore.v1 import cache_pb2, cache_pb2_grpc
from support.blocks import save, tokens
from support.servers import run_cli


def allowed(call):
    try:
        call()
    except kvstore.AccessError:
        return False
    return True


def test_each_token_has_its_own_rights_and_those_below(start_service, open_store, scratch):
    files = {f"{right}_token_file": scratch / right for right in ("hint", "data", "admin")}
    for file in files.values():
        file.write_bytes(f"old-{file.name}\r\nsecret-{file.name}\r\n".encode("utf-8-sig"))
    service = start_service(also=["127.0.0.1:0"], **files)
    engine = open_store(service).name

    def rights(address, token):
        with AdminClient(address, token=token) as client:
            return [
                allowed(lambda: client.prefetch(tokens(1), engine=engine).result()),
                allowed(lambda: client.get(tokens(1), engine=engine)),
                allowed(lambda: client.clear(None, ["host"])),
            ]

    assert rights(service.tcp, None) == rights(service.tcp, "guess") == [False, False, False]
    assert rights(service.tcp, "secret-hint") == [True, False, False]
    assert (
        rights(service.tcp, "secret-data") == rights(service.address, None) == [True, True, False]
    )
    assert rights(service.tcp, "old-admin") == rights(service.address, "secret-admin") == [True] * 3
    with grpc.insecure_channel(service.tcp) as channel, pytest.raises(grpc.RpcError) as caught:
        cache_pb2_grpc.CacheServiceStub(channel).Status(cache_pb2.StatusRequest())
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert "needs a token with the admin right" in service.cli("mode", "off").stderr
    assert service.cli("mode", "off", "--token-file", scratch / "admin").returncode == 0
    assert "secret" not in service.log


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(start_service, scratch, mutual):
    ours, theirs = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(scratch / "ca")
    theirs.cert_pem.write_to_path(scratch / "other-ca")
    for name, authority in (("server", ours), ("client", ours), ("stranger", theirs)):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            scratch / name
        )
    settings = {"tls_cert_file": scratch / "server", "tls_key_file": scratch / "server"}
    settings |= {"tls_client_ca_file": scratch / "ca"} if mutual else {}
    service = start_service(also=["127.0.0.1:0"], **settings)

    def connects(ca=None, identity=None):
        files = {"ca_file": ca, "cert_file": identity, "key_file": identity}
        with kvstore.Client(
            service.tcp, **{k: v and scratch / v for k, v in files.items()}
        ) as client:
            try:
                return client.engines() == []
            except kvstore.UnavailableError:
                return False

    assert connects("ca", "client")
    assert connects("ca") == connects("ca", "stranger") == (not mutual)
    assert not connects()
    assert not connects("other-ca", "client")


def test_a_node_can_be_dialled_by_address_and_checked_by_name(start_service, scratch):
    authority, pem = trustme.CA(), scratch / "server"
    authority.cert_pem.write_to_path(ca := scratch / "ca")
    authority.issue_cert("kvstore.test").private_key_and_cert_chain_pem.write_to_path(pem)
    service = start_service(
        also=["127.0.0.1:0", "127.0.0.2:0"], tls_cert_file=pem, tls_key_file=pem
    )
    for name, status in (("kvstore.test", 0), ("other.test", 1)):
        done = run_cli("status", "--service", service.tcp, "--ca-file", ca, "--server-name", name)
        assert done.returncode == status, done.stderr


def test_a_token_file_is_followed_and_a_bad_one_admits_nobody(start_service, scratch):
    file = scratch / "tokens"
    file.write_text("first")
    service = start_service(also=["127.0.0.1:0"], admin_token_file=file)

    def admitted():
        found = []
        for token in (None, "first", "second"):
            with AdminClient(service.tcp, token=token) as client:
                found += [token] * allowed(client.status)
        assert not allowed(lambda: service.admin.clear(None, ["host"]))
        return found

    assert admitted() == ["first"]
    file.write_text("first\nsecond\n")
    assert admitted() == ["first", "second"]
    file.write_text("")
    assert admitted() == []
    file.unlink()
    assert admitted() == []
    file.write_text("second")
    assert admitted() == ["second"]
    assert service.log.count("admits nobody") == 2


def test_a_token_from_a_pipe_is_read_once(start_service, scratch):
    os.mkfifo(pipe := scratch / "pipe")
    threading.Thread(target=pipe.write_text, args=["piped"], daemon=True).start()
    service = start_service(also=["127.0.0.1:0"], hint_token_file=pipe)
    with kvstore.Client(service.tcp, token="piped") as client:
        assert client.engines() == []


def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(start_service, scratch):
    authorities = {"old": trustme.CA(), "new": trustme.CA()}
    issued = {name: ca.issue_cert("127.0.0.1") for name, ca in authorities.items()}
    for name, authority in authorities.items():
        authority.cert_pem.write_to_path(scratch / name)
    key, chain = scratch / "key", scratch / "chain"
    issued["old"].private_key_pem.write_to_path(key)
    issued["old"].cert_chain_pems[0].write_to_path(chain)
    service = start_service(also=["127.0.0.1:0"], tls_cert_file=chain, tls_key_file=key)

    def trusts(name):
        with kvstore.Client(service.tcp, ca_file=scratch / name) as client:
            try:
                return client.engines() == []
            except kvstore.UnavailableError:
                return False

    assert (trusts("old"), trusts("new")) == (True, False)
    chain.write_text("")
    assert trusts("old")
    issued["new"].cert_chain_pems[0].write_to_path(chain)
    assert trusts("old"), "the key does not match the certificate yet"
    issued["new"].private_key_pem.write_to_path(key)
    assert (trusts("old"), trusts("new")) == (False, True)


def test_the_default_bind_is_local_and_a_wider_one_needs_a_token_or_a_flag():
    assert Address.parse(default_address()).path
    done = run_cli("serve", "--listen", "0.0.0.0:0")
    assert done.returncode == 1
    assert "--allow-unauthenticated" in done.stderr
    access = Access(kvstore.CacheConfig(allow_unauthenticated=True), [Address.parse("[::]:1")])
    assert access._without_token("ipv4:127.0.0.1:5") == Right.DATA


def test_require_salt_refuses_unsalted_traffic(start_service, open_store):
    service = start_service(require_salt=True)
    store, router = open_store(service, name="e"), service.admin
    salted, plain = store.keys(tokens(2), salt="tenant"), store.keys(tokens(2))
    save(store, salted)
    assert router.lookup(tokens(2), engine="e", salt="tenant").num_blocks == 2
    assert router.prefetch(keys=salted, engine="e", tier="device").result().num_blocks == 2
    for call in (
        lambda: save(store, plain),
        lambda: store.prefetch(plain),
        lambda: router.lookup(tokens(2), engine="e"),
        lambda: router.prefetch(keys=plain, engine="e"),
        lambda: router.get(tokens(2), engine="e"),
        lambda: router.put([], tokens(2), engine="e"),
    ):
        assert not allowed(call)
