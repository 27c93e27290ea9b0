import re

import pytest
import torch

from kvstore import CacheConfig, ConfigError
from kvstore.config import device_blocks, private_host_memory
from kvstore.core.dtypes import DTYPES, PACKED
from kvstore.core.memory import check_budget
from kvstore.core.text import redact_url
from support.servers import ROOT

GIB = 1 << 30


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4GiB", 4 * GIB),
        ("500 MB", 500_000_000),
        ("4 gb", 4 * 10**9),
        ("1.5Gi", 3 * GIB // 2),
        (4096, 4096),
    ],
)
def test_sizes(text, size):
    assert CacheConfig(host_memory=text).host_memory == size


def test_it_knows_whether_the_user_set_the_block_size():
    assert (CacheConfig().block_size, CacheConfig().user_specified_block_size) == (16, False)
    assert CacheConfig(block_size=16).user_specified_block_size
    assert not CacheConfig(block_size=None).user_specified_block_size


def test_arguments_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    file = tmp_path / "kv.yaml"
    file.write_text("block_size: 32\ngeneration: 1\nhost_memory: 1GiB\nsocket_mode: 0660\n")
    monkeypatch.setenv("KVSTORE_GENERATION", "2")
    monkeypatch.setenv("KVSTORE_HOST_MEMORY", "2GiB")
    config = CacheConfig.load(file, host_memory="3GiB")
    assert (config.block_size, config.generation, config.host_memory) == (32, 2, 3 * GIB)
    assert config.socket_mode == "0660"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_as_people_save_them(tmp_path, encoding):
    text = 'Block-Size: "32"\r\nHOST_MEMORY: 4 gb\r\nredis_url:\r\nenable_prefix_caching: No\r\n'
    (tmp_path / "kv.yaml").write_bytes(text.encode(encoding))
    expected = CacheConfig(block_size=32, host_memory=4 * 10**9, enable_prefix_caching=False)
    assert CacheConfig.load(tmp_path / "kv.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("block_size: 16\nblock_size: 32\n", "line 2: block_size is set twice"),
        ("redis:\n  url: x\n", "not nested"),
        ("- a\n", "setting: value"),
        ('a: 1\nredis_url: "redis://:hunter2@x\n', "not YAML"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "kv.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        CacheConfig.load(tmp_path / "kv.yaml")
    assert "hunter2" not in str(caught.value)


def test_kubernetes_service_variables_are_not_settings(monkeypatch):
    for name in ("PORT", "SERVICE_HOST", "SERVICE_PORT_GRPC", "PORT_50051_TCP_ADDR", "REDIS_PORT"):
        monkeypatch.setenv(f"KVSTORE_{name}", "tcp://10.0.0.1:50051")
    assert CacheConfig.load() == CacheConfig()
    monkeypatch.setenv("KVSTORE_HOST_MEMROY", "1GiB")
    with pytest.raises(ConfigError, match="did you mean KVSTORE_HOST_MEMORY"):
        CacheConfig.load()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blok_size": 16}, "'blok_size'; did you mean 'block_size'"),
        ({"kv_offloading_size": 4}, "use host_memory"),
        ({"block_size": 0}, "block_size: it must be greater than 0, not 0"),
        ({"block_size": True}, "block_size: a number"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization: .* 1, not 90"),
        ({"prefix_caching_hash_algo": "sha265"}, "did you mean 'sha256'"),
        ({"cache_dtype": "bfloat61"}, "cache_dtype: .*did you mean 'bfloat16'"),
        ({"cache_dtype": "fp8_ds_lma"}, "did you mean 'fp8_ds_mla'"),
        ({"offload_dtype": torch.float16}, "offload_dtype: .*auto, which is lossless, int8"),
        ({"offload_dtype": "int4"}, "offload_dtype: .*auto, which is lossless, int8"),
        ({"offload_dtype": "int8"}, "needs scales: set calculate_kv_scales, or kv_scales"),
        ({"kv_scales": "x", "calculate_kv_scales": True}, "not both"),
        ({"host_memory": "4 gigs"}, "host_memory: .*4GiB"),
        ({"host_memory": "-1"}, "host_memory"),
        ({"prefetch_timeout": float("nan")}, "prefetch_timeout"),
        ({"host_memory": 1, "host_memory_ratio": 2}, "not both"),
        ({"service": "localhost"}, "service: .*host:port"),
        ({"redis_url": "localhost:6379"}, "redis://"),
        ({"tls_cert_file": "x"}, "together"),
    ],
)
def test_a_bad_setting_names_itself(settings, message):
    with pytest.raises(ConfigError, match=message):
        CacheConfig(**settings)


def test_the_hash_covers_only_what_changes_stored_bytes():
    base = CacheConfig().compute_hash()
    same = CacheConfig(host_memory="1GiB", redis_url="redis://x", num_gpu_blocks_override=4)
    assert same.compute_hash() == base
    changes = [
        {"block_size": 32},
        {"cache_dtype": torch.float8_e5m2},
        {"prefix_caching_hash_algo": "xxhash"},
        {"hash_seed": 1},
        {"generation": 1},
        {"offload_dtype": "int8", "calculate_kv_scales": True},
        {"offload_dtype": "fp8", "calculate_kv_scales": True},
        {"offload_dtype": "int8", "kv_scales": ROOT / "tests/data/scales_v1.safetensors"},
    ]
    assert len({base, *(CacheConfig(**change).compute_hash() for change in changes)}) == 9


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@db:1/0",
        "rediss://user:hunter2@db",
        "redis://:p@hunter2/x?y@db",
        "redis://db?password=hunter2",
        "unix:///db?password=a@hunter2",
    ],
)
def test_a_password_is_never_shown(url):
    config = CacheConfig(redis_url=url)
    assert "db" in redact_url(url)
    assert "hunter2" not in f"{config} {config!r} {config.metrics_info()}"
    assert all(isinstance(value, str) for value in config.metrics_info().values())


def test_pool_sizes():
    def blocks(**settings):
        return device_blocks(CacheConfig(**settings), GIB, lambda: (60 * GIB, 80 * GIB))

    assert blocks(gpu_memory_utilization=0.5) == 20
    assert blocks(gpu_memory_utilization=0.5, kv_cache_memory_bytes="3.5GiB") == 3
    assert blocks(kv_cache_memory_bytes="3GiB", num_gpu_blocks_override=7) == 7
    for impossible in ({"gpu_memory_utilization": 0.2}, {"num_gpu_blocks_override": 61}):
        with pytest.raises(ConfigError, match=next(iter(impossible))):
            blocks(**impossible)
    assert private_host_memory(CacheConfig(host_memory_ratio=1.5), 1000) == 1500


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/pod/app", "pod/memory.max"), ("4:memory:/pod/app", "memory/memory.limit_in_bytes")],
)
def test_a_budget_over_the_cgroups_limit_is_refused_with_both_figures(
    tmp_path, membership, limit_file
):
    for name, text in (("proc/self/cgroup", membership), (f"sys/fs/cgroup/{limit_file}", GIB)):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    check_budget(GIB // 2, tmp_path)
    with pytest.raises(ConfigError, match="2 GiB, but the cgroup's limit is 1 GiB"):
        check_budget(2 * GIB, tmp_path)


def test_the_manual_says_what_each_dtype_name_means():
    manual = (ROOT / "docs/configuration.md").read_text()
    rows = re.findall(r"^\| (`.*`) \| `torch\.(\w+)` \|", manual, re.M)
    assert len(rows) == len(DTYPES)
    for names, in_torch in rows:
        for given in (*re.findall(r"\w+", names), getattr(torch, in_torch)):
            assert DTYPES[CacheConfig(cache_dtype=given).cache_dtype][0] == in_torch
    assert all(f"`{name}`" in manual for name in PACKED)


def test_the_manual_lists_every_setting():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert set(CacheConfig.model_fields) <= set(listed)
