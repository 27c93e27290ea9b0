import dataclasses
import json

import pytest
import torch
from safetensors.torch import save_file

from kvstore import ConfigError, KVSpec
from kvstore.engine.scales import Scales
from support.servers import ROOT

SAMPLE = ROOT / "tests/data/scales_v1.safetensors"
VALUES = torch.arange(1, 17).view(4, 2, 2, 1) / 64
SPEC = KVSpec(
    model="org/tiny", revision="r", num_layers=4, num_kv_heads=2, head_dim=32, dtype="bfloat16"
)


def checkpoint(folder, name="model.layers.{}.self_attn.{}_scale", change=None, **config):
    """Two shards, with a scale for each layer's K and V beside the weights."""
    tensors = {
        name.format(layer, side): VALUES[layer, "kv".index(side), 0, 0].bfloat16()
        for layer in range(4)
        for side in "kv"
    } | {"model.layers.0.self_attn.k_proj.weight_scale": torch.zeros(3)}
    for key, value in (change or {}).items():
        tensors[name.format(*key)] = value
    items = [(key, torch.as_tensor(value)) for key, value in tensors.items() if value is not None]
    for shard in (0, 1):
        save_file(dict(items[shard::2]), folder / f"model-{shard}.safetensors")
    config = {"num_hidden_layers": 4, "num_key_value_heads": 2} | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_file_of_version_1_is_read_and_written_the_same(tmp_path):
    scales = Scales.load(SAMPLE)
    assert torch.equal(scales.for_spec(SPEC, torch.int8), VALUES)
    # It is part of a namespace, so a change would leave stored blocks behind.
    assert scales.fingerprint == "3febc7f33f20fde5"
    scales.save(tmp_path / "again")
    again = Scales.load(tmp_path / "again")
    assert (again.fingerprint, again.identity) == (scales.fingerprint, scales.identity)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.{}.self_attn.{}_scale",
        "model.layers.{0}.self_attn.{1}_proj.{1}_scale",
        "model.language_model.layers.{}.self_attn.attn.{}_scale",
        "transformer.h.{}.attention.kv_cache_{}_scale",
    ],
)
def test_a_checkpoints_scales_keep_their_range_in_any_dtype(name, tmp_path):
    scales = Scales.load(checkpoint(tmp_path, name))
    assert torch.equal(scales.for_spec(SPEC, "fp8"), VALUES[:, :, :1])
    assert torch.allclose(scales.for_spec(SPEC, "int8") * 127, VALUES[:, :, :1] * 448)


def test_a_checkpoint_may_be_calibrated_for_int8_and_for_each_head(tmp_path):
    scheme = {"kv_cache_scheme": {"type": "int", "num_bits": 8}}
    change = {(1, "k"): torch.tensor([3.0, 5.0]).view(2, 1, 1)}
    scales = Scales.load(checkpoint(tmp_path, change=change, quantization_config=scheme))
    assert scales.for_spec(SPEC, "int8")[1].flatten().tolist() == [3, 5, 7 / 64, 7 / 64]
    scheme["kv_cache_scheme"]["num_bits"] = 4
    with pytest.raises(ConfigError, match="not symmetric 8-bit"):
        Scales.load(checkpoint(tmp_path, quantization_config=scheme))


@pytest.mark.parametrize(
    ("rank", "expected"),
    [
        ({"tp_size": 2, "tp_rank": 1, "num_kv_heads": 1}, VALUES[:, :, 1:]),
        ({"tp_size": 4, "tp_rank": 1, "num_kv_heads": 1}, VALUES[:, :, :1]),
        ({"tp_size": 2, "tp_rank": 1, "tp_replicated": True}, VALUES),
        ({"pp_size": 2, "num_layers": 3}, VALUES[:3]),
        ({"pp_size": 2, "pp_rank": 1, "num_layers": 1}, VALUES[3:]),
        ({"pp_size": 3, "pp_rank": 1, "num_layers": 1, "extra": {"first_layer": "2"}}, VALUES[2:3]),
        ({"model": "/models/Tiny/"}, VALUES),
    ],
)
def test_each_rank_takes_its_part_of_one_file(rank, expected):
    spec = dataclasses.replace(SPEC, **rank)
    assert torch.equal(Scales.load(SAMPLE).for_spec(spec, "int8"), expected)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"model": "org/tiny-chat"}, "is for org/tiny, not org/tiny-chat"),
        ({"num_layers": 3}, "4 layers, not 3"),
        ({"num_layers": 5}, "4 layers, not 5"),
        ({"num_kv_heads": 4}, "2 KV heads, not 4"),
        ({"head_dim": 64}, "heads of 32, not of 64"),
        ({"pp_size": 3, "pp_rank": 1, "num_layers": 1}, "first_layer"),
    ],
)
def test_another_models_scales_are_refused(other, message):
    with pytest.raises(ConfigError, match=message):
        Scales.load(SAMPLE).for_spec(dataclasses.replace(SPEC, **other), "int8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({(2, "v"): None}, "layer 2 has no V scale"),
        ({(3, "k"): None, (3, "v"): None}, "none for layer 3"),
        ({(1, "k"): 0.0}, "layer 1 has a K scale of 0,"),
        ({(1, "v"): -2.0}, "V scale of -2,"),
        ({(0, "v"): torch.nan}, "scale of nan"),
        ({(0, "v"): torch.inf}, "scale of inf"),
        ({(0, "v"): 1.0}, "placeholders"),
        ({(0, "k"): torch.ones(3)}, r"shape \[3\]"),
    ],
)
def test_bad_scales_are_a_clear_error(change, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        Scales.load(checkpoint(tmp_path, change=change)).for_spec(SPEC, "int8")


def test_layers_that_are_not_quantized_need_no_scales(tmp_path):
    scales = Scales.load(checkpoint(tmp_path, change={(1, "k"): None, (1, "v"): None}))
    assert torch.equal(scales.for_spec(SPEC, "fp8", [0, 3]), VALUES[[0, 3], :, :1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "no such file"),
        (lambda data: b"", "not a whole safetensors file"),
        (lambda data: data[:-1], "not a whole safetensors file"),
        (lambda data: data.replace(b"_scale", b"_other"), "holds no k_scale"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "version 2: upgrade"),
    ],
)
def test_a_bad_file_is_a_clear_error(damage, message, tmp_path):
    if damage:
        (tmp_path / "scales").write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(ConfigError, match=f"kv_scales {tmp_path}.*{message}"):
        Scales.load(tmp_path / "scales")
