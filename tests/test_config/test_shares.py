"""The settings for quotas, and the node's name."""

import pickle

import pytest
from click.testing import CliRunner

from kvstore import CacheConfig, ConfigError
from kvstore.cli import serve
from kvstore.config.tiers import quotas_of
from kvstore.core.quotas import Quotas
from kvstore.core.tenants import NO_TENANT, UNKNOWN_TENANT

# YAML would read these as an octal number and a float.
OCTAL, FLOAT = "0012345670123456", "12345e6789012345"
SHARES = {OCTAL: 0.3, FLOAT: 0.2, "none": 0.1}
TEXT = f"{OCTAL}=0.3,{FLOAT}=0.2,none=0.1"


@pytest.mark.parametrize(
    "text",
    [
        f"\n  {OCTAL}: 0.3  # search\n  {FLOAT}: .2\n  none: 0.1",
        f'{{"{OCTAL}": 0.3, {FLOAT.upper()}: "0.2", None: 1e-1}}',
        f"[{TEXT}]",
        TEXT,
    ],
)
def test_shares_from_a_file(tmp_path, text):
    (tmp_path / "kv.yaml").write_text(f"tenant_shares: {text}\n")
    assert CacheConfig.load(tmp_path / "kv.yaml").tenant_shares == SHARES


def test_shares_from_a_variable_and_from_flags(monkeypatch):
    served = []
    monkeypatch.setattr(serve.server, "serve", served.append)
    monkeypatch.setattr(serve.server, "leave", lambda _: None)
    monkeypatch.setenv("KVSTORE_TENANT_SHARES", " unknown = 0.5, ")
    flags = ["--tenant-shares", f"{OCTAL}=0.3,{FLOAT}=0.2", "--tenant-shares", "none=0.1"]
    for given in (["--tenant-share", "0.25"], flags):
        CliRunner().invoke(serve.serve, given, catch_exceptions=False)
    assert quotas_of(served[0]) == Quotas(0.25, {UNKNOWN_TENANT: 0.5})
    assert served[1].tenant_shares == SHARES
    assert (quotas_of(served[1]).default, quotas_of(served[1]).share_of(NO_TENANT)) == (1, 0.1)


def test_a_config_with_shares_can_be_hashed_sent_and_shown():
    config = CacheConfig(tenant_shares=SHARES)
    sent = CacheConfig(**config.model_dump(mode="json", include={"tenant_shares"}))
    assert len({config, sent, pickle.loads(pickle.dumps(config)), CacheConfig()}) == 2
    assert config.metrics_info()["tenant_shares"] == TEXT
    assert (CacheConfig().metrics_info()["tenant_shares"], quotas_of(CacheConfig())) == ("", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tenant_shares: {none: 0.1, hunter2: 0.3}", "entry 2: a tenant's id is 16 hex digits"),
        ("tenant_shares: hunter2", "ID=SHARE"),
        ("tenant_shares: {none: hunter2}", "a number such as 0.3"),
        ("tenant_shares: {none: {hunter2: 1}}", "a number such as 0.3"),
        ("tenant_shares: [hunter2: 0.3]", "`ID: 0.3`"),
        ("tenant_shares: {none: 30}", "at most 1, not 30"),
        ("tenant_shares: {none: nan}", "at most 1, not nan"),
        ("tenant_shares: {none: 0.1, none: 0.2}", "entry 2: an earlier entry"),
        ("tenant_share: hunter2=0.3", "tenant_share: it must be a valid number"),
        ("tenant_share: 0", "greater than 0"),
        ('node_name: "a\\tb"', "node_name: a name is"),
    ],
)
def test_a_mistake_is_explained_without_the_salt(tmp_path, text, message):
    (tmp_path / "kv.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        CacheConfig.load(tmp_path / "kv.yaml")
    assert "hunter2" not in str(caught.value)


def test_an_id_that_was_read_as_a_number_is_refused():
    with pytest.raises(ConfigError, match="quote it"):
        CacheConfig(tenant_shares={1234567890123456: 0.3})
