import json

import pytest

from kvstore import KVStoreError
from kvstore.cli.try_out import _copy_summary
from kvstore.tools.bench.matmul import MatmulBesideSaves
from kvstore.tools.bench.rig import Rig
from kvstore_kernels.mover import Mover
from support.servers import run_cli


def test_it_measures_every_path_and_leaves_a_users_redis_as_it_was(redis):
    redis.client.set("theirs", 1)
    done = run_cli("bench", "--size", "8MiB", "--rounds", 1, "--redis-url", redis.url, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    rows = {row["path"]: row for row in result["results"]}
    assert result["copy_ratios"]["host_to_device"] == rows["host to device"]["ratio"]
    assert result["matmul_beside_saves"]["save_gb_per_second"] > 0
    on_a_gpu = " ".join(_copy_summary(result | {"gpu": "H100"}))
    assert f"loads {rows['host to device']['ratio']:.2f}x" in on_a_gpu
    assert {"Redis to device", "device to Redis", "host to device", "device to host"} <= rows.keys()
    assert {"Redis to host", "verify in Redis"} <= rows.keys()
    assert redis.client.keys() == [b"theirs"]


def test_it_notices_wrong_bytes(monkeypatch, cleanup):
    rig = Rig(1 << 20, 256 << 10, "cpu")
    cleanup.callback(rig.close)
    rig.save()
    monkeypatch.setattr(Mover, "copy", lambda *_, **__: None)
    with pytest.raises(KVStoreError, match="wrong bytes"):
        rig.load(from_remote=False)


def test_a_matmul_is_not_timed_beside_saves_that_fail(monkeypatch, cleanup):
    rig = Rig(1 << 20, 256 << 10, "cpu")
    cleanup.callback(rig.close)
    monkeypatch.setattr(Mover, "copy", lambda *_, **__: 1 / 0)
    with pytest.raises(KVStoreError, match="not all stored"):
        MatmulBesideSaves(rig, 1 << 20).measure(1, lambda *_: None)
