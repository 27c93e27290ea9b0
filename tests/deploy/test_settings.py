"""The chart's list of settings and their formats, held to the service's own CacheConfig."""

import json
import shutil

import pytest
import yaml

import kvstore
from deploy.chart import BASE, CHART, helm, render
from kvstore.config import settings_of
from kvstore.core.policy.choice import POLICIES

KNOWN = yaml.safe_load((CHART / "files/settings.yaml").read_text())
TENANT = "0123456789abcdef"
# Every setting gets every one of these: each format's spellings, and both sides of each limit.
SAMPLES = [
    *(True, False, 0, 1, -1, 0.5, 1.5, 1e-7, 64, 65, 86400, 86401, 10**9, 10**9 + 1),
    *(2**31 - 1, 2**31, 10**15, "0", "1", "007", "+5", "-0.5", "+.5", "5.", "5.0", "1_000", "_"),
    *("1e3", "1E-1", "1e100", "0x10", "1,5", "50%", "inf", "nan", " 8 ", "1 2", "1.2.3", "."),
    *("4GiB", "500 MB", "4Gi", "1.5k", "2Gi", "2G", "1ti", "1PiB", "1_0mb", "1b", "0.5b", "Gi"),
    *("4\N{NO-BREAK SPACE}MiB", "1 Gi B", "1ib", "500ms", "0s", "10m", "10 MIN", "1.5 h", "24h"),
    *("25h", "1d", "11574d", "11575d", "1w", "1h30m", "5sec", "ms"),
    *("true", "No", "ON", "off", "y", "f", "yes", "t", "n", "maybe"),
    *("plain", "JSON", "debug", "info", " warning", "error", "warn", "critical", *POLICIES),
    *("auto", "All", "inherit", "0-1", "0,2-3", "0-", "0,", "12345"),
    *("banana", "a b", "{a}", "a:b/é#'\"", "x" * 128, "x" * 129),
]


def accepted_by_the_service(name, value):
    """Read from a file, a value is its text."""
    try:
        kvstore.CacheConfig(**{name: value if isinstance(value, str) else json.dumps(value)})
    except kvstore.ConfigError:
        return False
    return True


def load(objects, tmp_path):
    file = tmp_path / "kvstore.yaml"
    file.write_text(objects["ConfigMap", "kvstore"]["data"][file.name])
    return kvstore.CacheConfig.load(file)


def test_the_chart_lists_every_setting_on_its_side():
    """If this fails, add the new setting to deploy/chart/files/settings.yaml."""
    assert sorted([*KNOWN["service"], *KNOWN["chart"]]) == sorted(settings_of("service", "both"))
    assert sorted(KNOWN["engine"]) == sorted(settings_of("engine"))


def test_a_refusal_names_a_value_that_exists():
    for path in KNOWN["chart"].values():
        values = yaml.safe_load((CHART / "values.yaml").read_text())
        for key in path.split("."):
            assert key in values, path
            values = values[key]


def test_the_chart_and_the_service_accept_the_same_values(tmp_path):
    # The chart's own templates, asked for every verdict in one run where they would stop at one.
    for part in ("Chart.yaml", "templates/_settings.tpl"):
        (tmp_path / part).parent.mkdir(exist_ok=True)
        shutil.copy(CHART / part, tmp_path / part)
    (tmp_path / "templates/verdicts.yaml").write_text("""
kind: Verdicts
metadata: {name: all}
{{- range $name, $rule := .Values.rules }}
{{ $name }}:
{{- range $.Values.samples }}
  - {{ not (include "kvstore.setting.expected" (list $rule (include "kvstore.setting.text" .))) }}
{{- end }}
{{- end }}
""")
    rules = {name: rule for name, rule in KNOWN["service"].items() if "byTenant" not in rule}
    verdicts = render({"rules": rules, "samples": SAMPLES}, chart=tmp_path)["Verdicts", "all"]
    assert [
        (name, sample, verdict)
        for name in rules
        for sample, verdict in zip(SAMPLES, verdicts[name], strict=True)
        if verdict != accepted_by_the_service(name, sample)
    ] == []


@pytest.mark.parametrize(
    "shares",
    [
        *({}, {TENANT: 1, "none": 0.1, "unknown": 0.1}, {TENANT.upper(): "0.5"}, {"abc": 0.5}),
        *({TENANT: 0}, {TENANT: 1.5}, {TENANT: 0.1, TENANT.upper(): 0.2}, 0.5),
    ],
)
def test_the_chart_and_the_service_accept_the_same_shares(shares, tmp_path):
    values = {"config": {"tenant_shares": shares}}
    try:
        expected = kvstore.CacheConfig(tenant_shares=shares).tenant_shares
    except kvstore.ConfigError:
        assert "config.tenant_shares" in helm("template", CHART, values=BASE | values).stderr
    else:
        assert load(render(values), tmp_path).tenant_shares == expected


@pytest.mark.parametrize("unset", [None, "", " None ", "~"])
def test_a_setting_that_is_unset_keeps_its_default(unset, tmp_path):
    config = dict.fromkeys([*KNOWN["service"], *KNOWN["engine"]], unset)
    assert not load(render({"config": config}), tmp_path).model_fields_set & config.keys()


def test_null_removes_a_tenants_share(tmp_path):
    config = {"tenant_shares": {TENANT: 0.5, "f" * 16: None}}
    assert load(render({"config": config}), tmp_path).tenant_shares == {TENANT: 0.5}
