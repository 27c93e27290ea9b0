"""Shards by head and 8-bit codes, in tensors that vLLM lays out as for its GPU back ends."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.kv_cache_interface import KVQuantMode

from kvstore import ConfigError
from kvstore.engine.scales import Scales
from kvstore.integrations.vllm import pages
from support.vllm_layers import PACKED, attention, latent, mamba, window
from support.vllm_scheduler import prompt

COMPUTED = {"offload_dtype": "int8", "calculate_kv_scales": True}
BF16 = {"dtype": torch.bfloat16, "head_size": 32}


def on(back_end, layout="LBNHC"):
    return {"back_end": back_end, "cache": {"kv_cache_layout": layout}}


@pytest.mark.parametrize(
    ("back_end", "layout", "page"),
    [
        ("FLASH_ATTN", "LBNHC", {}),
        ("FLASH_ATTN", "BLNHC", PACKED),
        ("FLASHINFER", "LBHNC", {}),
        ("FLASHINFER", "BLHNC", {}),
        ("TRITON_ATTN", "BHLNC", {}),
        ("CPU_ATTN", "LBHNC", {}),
    ],
)
def test_every_head_finds_its_place_at_any_size(patient, service, back_end, layout, page):
    def engine(ranks):
        heads = {"num_kv_heads": 8 // ranks} | page
        layers = [window(40, **heads), attention(**heads)] * 2
        options = on(back_end, layout)
        return patient(service, options=options, ranks=ranks, layers=layers, store_tp_size=4)

    engines = [engine(ranks) for ranks in (1, 2, 4)]
    for number in range(3):
        writer, *readers = engines[number:] + engines[:number]
        assert writer.hit(prompt(70, number)) == 0
        service.admin.clear(None, ["host"])
        assert [each.hit(prompt(70, number)) for each in readers] == [64, 64]


def test_ranks_that_outnumber_the_heads_store_each_once(patient, service, redis, monkeypatch):
    settings = {"options": on("FLASH_ATTN"), "store_tp_size": 4}
    whole = patient(service, layers=[attention(num_kv_heads=2)], **settings)
    monkeypatch.setattr(pages, "_total_heads", lambda: {"model.layers.0.attn": 2})
    wide = patient(service, ranks=4, layers=[attention()], **settings)
    wide.model.replicas = 2
    assert [wide.hit(prompt(70)), whole.hit(prompt(70))] == [0, 64]
    assert len(redis.first_parts()) == 2 * 4
    assert [whole.hit(prompt(70, 1)), wide.hit(prompt(70, 1))] == [0, 64]


def test_the_projection_says_which_ranks_hold_one_head():
    def block(name, replicas):
        layer, projection = pages.Attention.__new__(pages.Attention), torch.nn.Module()
        torch.nn.Module.__init__(layer)
        layer.layer_name = name
        projection.num_kv_head_replicas, projection.total_num_kv_heads = replicas, 8 // replicas
        return torch.nn.ModuleList([projection, layer])

    class Runner(SimpleNamespace):
        def get_model(self):
            return torch.nn.ModuleList([block("global", 4), block("local", 1)])

        def register(self):
            return pages._total_heads()

    assert Runner().register() == {"global": 2}


def test_latent_attention_is_shared_with_no_setting(shaped, service):
    engines = [shaped(service, "fp8_ds_mla and an index", ranks=ranks) for ranks in (2, 1, 4)]
    assert [engine.hit(prompt(70)) for engine in engines] == [0, 64, 64]


@pytest.mark.parametrize(
    ("back_end", "layer", "message"),
    [
        ("ROCM_ATTN", attention(num_kv_heads=2), "back end ROCM_ATTN have not been checked"),
        ("FLASH_ATTN", attention(num_kv_heads=2, head_size_v=4), "two equal parts"),
        ("FLASHINFER", attention(dtype=torch.uint8, kv_quant_mode=KVQuantMode.NVFP4), "NVFP4"),
        ("FLASH_ATTN", mamba(), "a recurrent state"),
    ],
)
def test_other_pages_are_refused_by_name(start, service, back_end, layer, message):
    with pytest.raises(ConfigError, match=f"store_tp_size 2 .*{message}"):
        start(service, options=on(back_end), layers=[layer], store_tp_size=2)


@pytest.mark.parametrize(
    ("back_end", "layers", "stored"),
    [
        ("FLASH_ATTN", [attention(num_kv_heads=2, **BF16)], 4 * (2048 + 4 * 64)),
        ("ROCM_ATTN", [attention(num_kv_heads=2, **BF16)], 4 * (2048 + 4 * 32)),
        ("CPU_ATTN", [window(20, **BF16), attention(**BF16)], (2 + 4) * (1024 + 4 * 32)),
        ("FLASHMLA", [latent(head_size=576, dtype=torch.bfloat16)], 4 * (9216 + 4 * 144)),
        (
            "FLASHMLA_SPARSE",
            [latent(head_size=576, dtype=torch.bfloat16), latent(head_size=132, dtype=torch.uint8)],
            4 * (9216 + 4 * 144 + 16 * 132),
        ),
        ("FLASH_ATTN", [mamba(padded=2048), attention(**BF16)], 448 + 4 * (1024 + 4 * 32)),
    ],
)
def test_each_shape_goes_through_redis_as_8_bit_codes(patient, service, back_end, layers, stored):
    engine = patient(service, options=on(back_end, "LBHNC"), layers=layers, **COMPUTED)
    engine.model.survives_8_bits = True
    assert engine.hit(prompt(70)) == 0
    service.admin.clear(None, ["host"])
    assert engine.hit(prompt(70)) == 64
    assert service.status()["remote"]["read_bytes"] == stored


# As each back end's source takes K and V, here as [block, head, token, dim].
SPLITS = {
    "FLASH_ATTN": lambda cache: cache.split(32, dim=-1),
    "CPU_ATTN": lambda cache: cache.view(len(cache), 2, 32, -1).chunk(2, dim=2),
}


@pytest.mark.parametrize("back_end", SPLITS)
def test_each_layers_head_and_side_gets_its_own_calibrated_scale(
    patient, service, scratch, back_end
):
    # Any other scale than its own would saturate a value, or round it to 0.
    sizes = 256.0 ** torch.arange(-7, 9).view(4, 2, 2, 1) / 2**16
    Scales(sizes.repeat(8, 1, 1, 1) / 127, "int8", {}).save(scratch / "scales")
    heads = {"num_kv_heads": 2} | BF16
    settings = {"offload_dtype": "int8", "kv_scales": str(scratch / "scales"), "store_tp_size": 2}
    layers = [window(40, **heads), attention(**heads)] * 2
    engine = patient(service, options=on(back_end, "LBHNC"), layers=layers, **settings)
    core, caches = engine.workers[0]._worker.store.core, engine.model.caches[0]
    for number, by_side in enumerate(sizes):
        halves = SPLITS[back_end](caches[f"model.layers.{number}.attn"])
        for half, by_head in zip(halves, by_side, strict=True):
            # vLLM lays its groups over each other, so each has blocks of its own.
            half[number % 2] = by_head[..., None]
    for group in core.groups:
        arena, block = core.attachment.link.arena, int("sliding_window" not in group.fields)
        group.mover.copy(arena, [0], [block], to_device=False, after=[])
        assert set(arena.bytes[: group.mover.stored_bytes].tolist()) == {127}


def test_calibrated_scales_are_refused_where_the_order_is_unknown(start, service, scratch):
    Scales(torch.full((32, 2, 1, 1), 0.1), "int8", {}).save(scratch / "scales")
    settings = {"offload_dtype": "int8", "kv_scales": str(scratch / "scales")}
    with pytest.raises(ConfigError, match=r"ROCM_ATTN .* set calculate_kv_scales"):
        start(service, options=on("ROCM_ATTN"), layers=[attention(**BF16)], **settings)
