"""Certificates as managed Redis has them: for a name alone, loosely made, and renewed."""

import datetime
import ssl
from contextlib import closing

import pytest
import redis as redis_py
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import kvstore
from kvstore.tiers.redis.doctor import check_redis
from kvstore.tools.local_redis import connect, free_port
from support.fleets import ClusterFleet, SentinelProcess, answers
from support.secret_volume import SecretVolume
from support.servers import wait_until

RELAXED = "ssl_exclude_verify_flags=VERIFY_X509_STRICT"


def issue(authority, name):
    return authority.issue_cert(name).private_key_and_cert_chain_pem.bytes()


@pytest.fixture
def authority(scratch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(scratch / "ca")
    return authority


def tls_settings(scratch, port, pem):
    (file := scratch / f"{port}.pem").write_bytes(pem)
    files = f"tls-cert-file {file}", f"tls-key-file {file}", f"tls-ca-cert-file {scratch}/ca"
    return *files, "tls-auth-clients no", f"tls-port {port}"


def serve_tls(client, settings):
    client.config_set(*(word for setting in settings for word in setting.split()))


def reached(url):
    with closing(connect(url)) as topology:
        return {server.name for server in topology.servers}


def test_a_clusters_nodes_are_checked_by_their_address_or_by_the_urls_name(
    cleanup, scratch, authority
):
    cluster = cleanup.enter_context(ClusterFleet(scratch, shards=2))
    ports = [free_port(), free_port()]
    if cluster.servers[0].client.info()["redis_version"].startswith("7.0."):
        pytest.skip("Redis 7.0 announces TLS ports only if the Cluster's own bus has TLS too")

    def show(number, pem):
        serve_tls(cluster.servers[number].client, tls_settings(scratch, ports[number], pem))

    show(0, issue(authority, "localhost"))
    show(1, issue(authority, "localhost"))
    url = f"rediss://localhost:{ports[0]}?ssl_ca_certs={scratch}/ca"
    nodes = {f"127.0.0.1:{port}" for port in ports}
    seed = cleanup.enter_context(redis_py.from_url(url, protocol=2))
    wait_until(
        lambda: {each[2][1] for each in seed.execute_command("CLUSTER", "SLOTS")} == {*ports}
    )
    assert reached(url) == nodes
    show(1, issue(authority, "127.0.0.1"))
    assert reached(url) == nodes
    show(1, issue(authority, "other.test"))
    with pytest.raises(kvstore.UnavailableError, match=r"must cover 127\.0\.0\.1 or localhost"):
        connect(url)
    show(1, issue(trustme.CA(), "localhost"))
    with pytest.raises(kvstore.UnavailableError, match="certificate verify failed"):
        connect(url)


@pytest.fixture
def start_sentinel(cleanup, scratch, start_redis):
    """Returns its URL, and the port of the primary that it announces by IP address."""

    def start(pem):
        primary, port = free_port(), free_port()
        start_redis(*tls_settings(scratch, primary, pem))
        settings = (*tls_settings(scratch, port, pem), "tls-replication yes")
        sentinel = cleanup.enter_context(SentinelProcess(scratch, primary, *settings))
        wait_until(lambda: answers(sentinel.client.ping))
        return f"rediss+sentinel://localhost:{port}/cache?ssl_ca_certs={scratch}/ca", primary

    return start


def test_a_sentinels_primary_is_checked_by_the_urls_name(start_sentinel, authority):
    url, primary = start_sentinel(issue(authority, "localhost"))
    assert reached(url) == {f"127.0.0.1:{primary}"}


def loose_certificate(scratch):
    """For localhost, from a CA without the key usage and identifiers that RFC 5280 asks for."""
    now, pem = datetime.datetime.now(datetime.UTC), serialization.Encoding.PEM
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def sign(subject, key, extension):
        names = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("provider", subject))
        day = datetime.timedelta(1)
        builder = x509.CertificateBuilder(
            *names, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return (
            builder.add_extension(extension, True).sign(ca_key, hashes.SHA256()).public_bytes(pem)
        )

    (scratch / "ca").write_bytes(sign("provider", ca_key, x509.BasicConstraints(True, None)))
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + sign("redis", key, x509.SubjectAlternativeName([x509.DNSName("localhost")]))


@pytest.mark.skipif(redis_py.VERSION < (7,), reason="the option came with redis-py 7")
def test_a_certificate_that_fails_only_the_strict_checks_can_be_used(start_sentinel, scratch):
    sentinel_url, port = start_sentinel(loose_certificate(scratch))
    direct_url = f"rediss://localhost:{port}?ssl_ca_certs={scratch}/ca"
    is_strict = ssl.create_default_context().verify_flags & ssl.VERIFY_X509_STRICT
    strict = "" if is_strict else "&ssl_include_verify_flags=VERIFY_X509_STRICT"
    for url in (direct_url + strict, sentinel_url + strict):
        with pytest.raises(kvstore.UnavailableError, match=RELAXED):
            connect(url)
        (check,) = check_redis(kvstore.CacheConfig(redis_url=url))
        assert (check["level"], RELAXED in check["advice"]) == ("error", True)
        assert reached(f"{url}&{RELAXED}")
    for url, words in (
        (direct_url.replace("localhost", "127.0.0.1") + f"&{RELAXED}", "mismatch"),
        (f"rediss://localhost:{port}?{RELAXED}", "certificate verify failed"),
    ):
        (check,) = check_redis(kvstore.CacheConfig(redis_url=url))
        assert words in check["finding"]
        assert "ssl_ca_certs" in check["advice"]


def test_a_sentinel_that_is_down_is_named_without_its_options():
    port = free_port()
    with pytest.raises(kvstore.UnavailableError, match=f"127.0.0.1:{port} - ") as caught:
        connect(f"rediss+sentinel://127.0.0.1:{port}/cache?ssl_password=hunter2")
    assert "ssl_password" not in str(caught.value)


def test_the_service_reaches_redis_with_renewed_files(start_redis, start_service, scratch):
    def files(authority, password):
        pem = issue(authority, "localhost")
        return {"ca": authority.cert_pem.bytes(), "pem": pem, "password": password}

    def demand(authority, password):
        authority.cert_pem.write_to_path(scratch / "ca")
        settings = tls_settings(scratch, port, issue(authority, "localhost"))
        serve_tls(redis.client, [each.replace("clients no", "clients yes") for each in settings])
        redis.client.execute_command("ACL SETUSER cache on resetpass ~* +@all", f">{password}")
        redis.client.client_kill_filter(user="cache")

    redis, port, old, new = start_redis(), free_port(), trustme.CA(), trustme.CA()
    demand(old, "first")
    volume = SecretVolume(scratch / "secret", files(old, b"first"))
    service = start_service(
        redis_url=f"rediss://cache@localhost:{port}"
        f"?ssl_ca_certs={volume.path}/ca&ssl_certfile={volume.path}/pem",
        redis_password_file=volume.path / "password",
    )
    wait_until(lambda: service.status()["redis"]["round_trip_seconds"])
    demand(new, "second")
    service.wait_for_redis(healthy=False)
    volume.swap(files(new, b"second"))
    service.wait_for_redis()
