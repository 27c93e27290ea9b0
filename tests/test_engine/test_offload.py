"""Compressed lower tiers, through the stores."""

import dataclasses

import pytest
import torch

import kvstore
from kvstore.engine import groups
from kvstore.engine.groups import make_groups
from kvstore.engine.scales import Scales
from kvstore_kernels.quantize import dequantize, quantize, row_scales
from support.blocks import SPEC, save, tokens, wipe
from support.layouts import tensors_of

COMPUTED = {"offload_dtype": "int8", "calculate_kv_scales": True}
LAYOUT = "kv,token,head,dim"


def write_scales(path, largest=4.0):
    values = largest / 127 * torch.arange(1, 9).view(2, 2, 2, 1) / 4
    Scales(values, "int8", {"model": SPEC.model}).save(path)
    return values


def lossy(values):
    scales = row_scales(values, torch.int8)
    return dequantize(quantize(values, scales, torch.int8), scales, values.dtype)


def pool(*shape, dtype=torch.float16):
    return list(torch.randn(2, *shape).to(dtype))


@pytest.mark.parametrize("calibrated", [False, True])
def test_blocks_come_back_from_redis_in_about_half_the_bytes(
    calibrated, open_store, service, start_service, redis, scratch
):
    scales = write_scales(path := scratch / "scales.safetensors")
    settings = {"offload_dtype": torch.int8, "kv_scales": path} if calibrated else COMPUTED
    writer = open_store(service, **settings)
    keys, kv = writer.keys(tokens(4)), torch.stack(pool(4, 2, 16, 2, 32))
    with writer.allocate(4) as lease:
        for layer, values in zip(writer.layers, kv, strict=True):
            layer[lease.block_ids] = values
        writer.commit(keys, lease)
    assert writer.flush().dropped == 0
    reader = open_store(start_service(redis_url=redis.url), **settings)
    wipe(reader)
    job = reader.prefetch(keys)
    with job.result() as lease:
        loaded = torch.stack([layer[lease.block_ids] for layer in reader.layers])
    scales = scales[:, None, :, None]
    fixed = dequantize(quantize(kv, scales, torch.int8), scales, kv.dtype)
    assert job.state().from_remote == 4
    assert torch.equal(loaded, fixed if calibrated else lossy(kv))
    sizes = {redis.client.strlen(key) for key in redis.client.scan_iter("*{*")}
    assert sizes == {48 + (4096 if calibrated else 4096 + 512)}


def test_lossless_and_each_lossy_choice_never_mix(open_store, service, scratch):
    write_scales(scratch / "a", 4.0), write_scales(scratch / "b", 5.0)
    choices = [
        {},
        COMPUTED,
        COMPUTED | {"offload_dtype": "fp8"},
        COMPUTED | {"offload_dtype": "fp8_e5m2"},
        {"offload_dtype": "int8", "kv_scales": scratch / "a"},
        {"offload_dtype": "int8", "kv_scales": scratch / "b"},
    ]
    for settings in choices:
        store = open_store(service, **settings)
        keys = store.keys(tokens(2))
        assert store.lookup(keys).num_blocks == 0
        save(store, keys)
    write_scales(scratch / "copy", 4.0)
    same = open_store(service, offload_dtype="int8", kv_scales=scratch / "copy")
    assert same.lookup(keys).num_blocks == 2


@pytest.mark.parametrize(
    ("layout", "block_dim", "arrange"),
    [
        (LAYOUT, 1, lambda kv: kv.transpose(0, 1).contiguous()),
        ("head,token,kv,dim", 0, lambda kv: kv.permute(0, 3, 2, 1, 4).contiguous()),
        ("kv,head,token,dim", 0, lambda kv: [h.transpose(1, 2).contiguous() for h in kv.unbind(1)]),
    ],
)
def test_the_layout_says_which_scale_a_value_has(layout, block_dim, arrange, cleanup, scratch):
    scales = write_scales(scratch / "scales")[:, None, :, None]
    kv = torch.stack(pool(4, 2, 16, 2, 32))
    layers = [arrange(layer) for layer in kv]
    config = kvstore.CacheConfig(offload_dtype="int8", kv_scales=scratch / "scales")
    store = kvstore.TensorStore(SPEC, config, layers=layers, layout=layout, block_dim=block_dim)
    keys = cleanup.enter_context(store).keys(tokens(2))
    store.save(keys, [0, 1])
    store.flush()
    with store.prefetch(keys).result() as hit:
        store.load(hit, [3, 2], layers_at_once=1).wait()
    kv = kv.clone()
    kv[:, [3, 2]] = dequantize(quantize(kv[:, :2], scales, torch.int8), scales, kv.dtype)
    for layer, expected in zip(layers, map(arrange, kv), strict=True):
        assert all(map(torch.equal, layer, expected))


def test_recurrent_state_stays_exact_but_apart_from_lossless_engines(cleanup):
    groups = [kvstore.LayerGroup(layers=[0]), kvstore.LayerGroup(layers=[1], recurrent=True)]
    spec = dataclasses.replace(SPEC, groups=groups)
    attention, state = layers = [pool(2, 2, 16, 2, 32)[0], torch.randn(2, 999)]
    config = kvstore.CacheConfig(**COMPUTED)
    store = cleanup.enter_context(kvstore.TensorStore(spec, config, layers=layers, layout=LAYOUT))
    for group in (0, 1):
        store.save(keys := store.keys(tokens(1)), [0], group=group)
    store.flush()
    with store.prefetch(keys).result() as hit:
        for group in (0, 1):
            store.load(hit, [1], group=group).wait()
    assert torch.equal(attention[1], lossy(attention[0]))
    assert torch.equal(state[1], state[0])
    ours, exact = (make_groups(spec, c, layers, LAYOUT)[1] for c in (config, kvstore.CacheConfig()))
    assert ours.fields != exact.fields


@pytest.mark.parametrize(
    ("layers", "layout", "message"),
    [
        (pool(4, 3, 3), "latent", "9 adjacent values are not a multiple of 32"),
        ([[*pool(4, 16, 64), *pool(4, 16, 32)]] * 2, "latent and index", "differ in shape"),
        (pool(4, 2, 2, 16, 32), LAYOUT, r"\[4, 2, 2, 16, 32\] is not .* token=16"),
        (pool(4, 16, 2, 64), LAYOUT, "is not blocks of"),
        ([[*pool(4, 16, 2, 32), torch.ones(4)]] * 2, LAYOUT, "is not blocks of"),
        (pool(4, 2, 16, 2, 32, dtype=torch.float32), LAYOUT, "float32, not float16"),
        ([each[..., 1:33] for each in pool(4, 2, 16, 2, 40)], LAYOUT, "multiples of 16 bytes"),
        ([each.transpose(3, 4) for each in pool(4, 2, 16, 32, 2)], LAYOUT, "side by side"),
    ],
)
def test_a_pool_whose_meaning_is_not_known_is_refused(layers, layout, message):
    with pytest.raises(kvstore.ConfigError, match=f"offload_dtype int8 .*{message}"):
        kvstore.TensorStore(SPEC, kvstore.CacheConfig(**COMPUTED), layers=layers, layout=layout)


@pytest.mark.parametrize(
    ("cut", "run"),
    [
        (lambda new: new(8, 16, 576), 64),
        (lambda new: new(8, 16, 80), 80),
        (lambda new: new(8, 16, 264), 32),
        (lambda new: new(8, 16, 8), 32),
        (lambda new: new(8, 2, 4, 16, 8), 128),
        (lambda new: new(2, 3, 8, 16, 64).permute(2, 0, 3, 1, 4), 64),
        (lambda new: [new(8, 16, 64), new(8, 16, 64)], 64),
    ],
)
def test_computed_scales_need_no_known_order(service, cleanup, cut, run):
    layers = [cut(lambda *shape: torch.randn(shape).bfloat16()) for _ in range(2)]
    config = kvstore.CacheConfig(service=service.address, **COMPUTED)
    store = kvstore.TensorStore(SPEC, config, layers=layers, layout="its own")
    keys = cleanup.enter_context(store).keys(tokens(2))
    store.save(keys, [5, 1])
    assert store.flush(20).dropped == 0
    service.admin.clear(None, ["host"])
    with store.prefetch(keys).result() as hit:
        store.load(hit, [0, 7], layers_at_once=1).wait()
    for tensor in (tensors := tensors_of(layers)):
        saved, loaded = tensor[[5, 1]].float(), tensor[[0, 7]].float()
        assert 0 < (saved - loaded).norm() < 0.01 * saved.norm()
    values = 2 * sum(tensor[0].numel() for tensor in tensors)
    assert service.status()["remote"]["read_bytes"] == values + 4 * values // run


def test_calibrated_scales_need_a_known_order(tmp_path):
    write_scales(tmp_path / "scales")
    config = kvstore.CacheConfig(offload_dtype="int8", kv_scales=tmp_path / "scales")
    with pytest.raises(kvstore.ConfigError, match=r"'flash' names no .*set calculate_kv_scales"):
        kvstore.TensorStore(SPEC, config, layers=pool(4, 2, 16, 2, 32), layout="flash")


def test_a_packed_format_passes_through_as_bytes_with_its_scales(open_store, service, cleanup):
    codes, scales = torch.randint(256, (2, 16, 656), dtype=torch.uint8), torch.rand(2, 16)
    stores = [
        kvstore.TensorStore(
            SPEC,
            kvstore.CacheConfig(cache_dtype=name, service=service.address),
            layers=[[codes, scales], None],
            layout="latent,scales",
        )
        for name in ("fp8_ds_mla", "packed:mine")
    ]
    store, other = map(cleanup.enter_context, stores)
    store.save(keys := store.keys(tokens(1)), [0])
    store.flush()
    with store.prefetch(keys).result() as hit:
        store.load(hit, [1]).wait()
    assert torch.equal(*codes) and torch.equal(*scales)
    assert other.lookup(keys).num_blocks == 0
    with pytest.raises(kvstore.ConfigError, match="give its tensors to a TensorStore"):
        open_store(cache_dtype="fp8_inc")


@pytest.mark.parametrize(
    ("settings", "dtype", "namespaces"),
    [
        ({"cache_dtype": "nvfp4"}, torch.uint8, 3),
        ({"cache_dtype": "packed:mine"}, torch.int8, 3),
        ({"cache_dtype": "fp8"}, torch.uint8, 3),
        ({"cache_dtype": "fp8"}, torch.float8_e4m3fn, 1),
        ({"cache_dtype": "nvfp4", "legacy_names": True}, torch.uint8, 1),
        ({}, torch.float16, 1),
    ],
)
def test_an_engines_own_format_is_shared_only_by_gpus_of_one_kind(
    monkeypatch, settings, dtype, namespaces
):
    fields, describe = [], groups.describe_gpu
    monkeypatch.setattr(groups, "describe_gpu", lambda _: describe(torch.device("cuda")))
    for hip, capability in [(None, (9, 0)), (None, (10, 0)), ("6.4", (9, 0))]:
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, it=capability: it)
        layers = pool(4, 2, 16, 2, 32, dtype=dtype)
        fields.append(make_groups(SPEC, kvstore.CacheConfig(**settings), layers, LAYOUT)[0].fields)
    assert len({str(each) for each in fields}) == namespaces


@pytest.mark.parametrize(
    ("settings", "lines"), [({}, 0), (COMPUTED, 1), ({"cache_dtype": "fp8"}, 1)]
)
def test_a_lossy_choice_is_logged_once(settings, lines, caplog):
    spec = dataclasses.replace(SPEC, model="logged")
    for _ in range(2):
        make_groups(spec, kvstore.CacheConfig(**settings), pool(4, 2, 16, 2, 32), LAYOUT)
    assert caplog.text.count("is lossy") == lines
