"""Clients that outlive their tokens and certificates, and that keep idle connections alive."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import trustme

import kvstore
from kvstore.client.admin_client import AdminClient
from support.blocks import content, tokens
from support.secret_volume import SecretVolume
from support.servers import wait_until


def secret(authority, token=b"first"):
    issued = authority.issue_cert("127.0.0.1")
    return {
        "ca": authority.cert_pem.bytes(),
        "cert": issued.cert_chain_pems[0].bytes(),
        "key": issued.private_key_pem.bytes(),
        "token": token,
    }


class Site:
    """A service with mutual TLS and a token. It and its clients each mount a Secret."""

    def __init__(self, start_service, scratch):
        self.authority = trustme.CA()
        self.ours, self.theirs = (
            SecretVolume(scratch / name, secret(self.authority)) for name in ("client", "service")
        )
        path = self.theirs.path
        self.service = start_service(
            also=["127.0.0.1:0"],
            tls_cert_file=path / "cert",
            tls_key_file=path / "key",
            tls_client_ca_file=path / "ca",
            admin_token_file=path / "token",
        )
        self.files = {f"{n}_file": self.ours.path / n for n in ("ca", "cert", "key", "token")}

    def connections(self):
        port = int(self.service.tcp.rpartition(":")[2])
        found = psutil.Process().net_connections()
        return {each.laddr for each in found if each.raddr and each.raddr.port == port}


@pytest.fixture
def site(start_service, scratch):
    return Site(start_service, scratch)


def test_clients_follow_a_new_authority_certificate_and_token(site):
    async def route():
        admin = AdminClient(site.service.tcp, **site.files)
        async with kvstore.AsyncClient(site.service.tcp, **site.files) as router:
            assert admin.namespaces()["namespaces"] == await router.engines() == []
            renewed = trustme.CA()
            site.theirs.swap(secret(renewed, b"second"))
            with pytest.raises(kvstore.AccessError):
                await router.engines()
            site.ours.swap(secret(renewed, b"second"))
            # The old connections would hide stale certificates.
            site.service.kill()
            site.service.command[site.service.command.index("127.0.0.1:0")] = site.service.tcp
            site.service.start()
            assert admin.namespaces()["namespaces"] == await router.engines() == []
        admin.close()
        await asyncio.to_thread(wait_until, lambda: not site.connections())

    asyncio.run(route())


def test_a_renewal_cuts_no_call_and_unusable_files_are_passed_over(site, open_store, caplog):
    engine = open_store(site.service)
    keys = engine.keys(tokens(2))
    with kvstore.Client(site.service.tcp, **site.files) as client, ThreadPoolExecutor(1) as thread:
        assert client.engines()
        (first,) = site.connections()
        site.service.freeze()
        try:
            put = thread.submit(client.put, map(content, keys), keys=keys, engine=engine.name)
            wait_until(lambda: client._channel._generations[0].busy_until > time.monotonic() + 30)
            site.ours.swap(secret(site.authority))
            with pytest.raises(kvstore.UnavailableError):
                client.engines()
        finally:
            site.service.thaw()
        assert put.result().num_blocks == 2
        assert client.get(keys=keys, engine=engine.name) == list(map(content, keys))
        assert len(site.connections() - {first}) == 1
        good = secret(site.authority)
        for bad in ({"key": secret(site.authority)["key"]}, {"ca": b""}, {"token": b""}):
            site.ours.swap(good | bad)
            assert client.engines()
    assert caplog.text.count("in use") == 3


def test_the_connections_of_old_certificates_are_closed(site):
    async def route():
        with kvstore.Client(site.service.tcp, grace=1, **site.files) as client:
            async with kvstore.AsyncClient(site.service.tcp, grace=1, **site.files) as router:
                assert client.engines() == await router.engines()
                old = site.connections()
                assert len(old) == 2
                site.ours.swap(secret(site.authority))
                async with asyncio.timeout(15):
                    while old & site.connections():
                        assert client.engines() == await router.engines()
                        await asyncio.sleep(0.05)

    asyncio.run(route())


def test_credentials_that_cannot_be_meant_are_refused(scratch):
    (empty := scratch / "empty").touch()
    for arguments, words in (
        ({"ca_file": empty}, "is empty"),
        ({"token_file": empty}, "is empty"),
        ({"token_file": empty, "token": "a"}, "not both"),
    ):
        with pytest.raises(ValueError, match=words):
            kvstore.Client("127.0.0.1:1", **arguments)


def test_an_idle_router_may_send_keepalives(start_service):
    """gRPC's defaults hang up after the third ping, so pings a second apart stand for any."""
    options = [
        ("grpc.keepalive_time_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]

    async def idle(address):
        async with grpc.aio.insecure_channel(address, options) as channel:
            await channel.channel_ready()
            change = channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(change, 5.5)

    asyncio.run(idle(start_service(also=["127.0.0.1:0"]).tcp))
