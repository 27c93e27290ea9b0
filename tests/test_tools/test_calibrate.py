import json
import sys

import pytest
import torch

import kvstore
from kvstore.cli import main
from kvstore.engine.scales import Scales
from support.blocks import wipe
from support.servers import ROOT

transformers = pytest.importorskip("transformers")
TEXT = (ROOT / "kvstore/tools/demo.txt").read_text()[:600]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small random model that reads bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("tiny")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def calibrate(folder, tmp_path, monkeypatch, capsys):
    def run(text, *options, model=folder):
        (tmp_path / "text").write_bytes(text)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["kvstore", "calibrate", str(model), "text", *options])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


def test_scales_fit_the_sample_and_quality_is_from_the_rest(calibrate, folder):
    status, out, err = calibrate(TEXT.encode(), "--json", "--max-tokens=500")
    report, scales = json.loads(out), Scales.load("scales.safetensors")
    assert (status, report["calibration_tokens"], report["held_back_tokens"]) == (0, 400, 100)
    assert "400/400" in err
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    cache = model(ids[:, :400], use_cache=True)[1]
    kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
    assert torch.allclose(scales.values[..., 0] * 127, kv.abs().amax((3, 4)))
    for name in ("calibrated", "computed"):
        assert 0 < abs(report["quality"][name]["perplexity_change"]) < 0.05
        assert report["quality"][name]["same_top_token"] > 0.8


def test_the_file_serves_the_model_it_was_made_for(calibrate, folder):
    from kvstore.integrations.transformers import CachedModel

    windows = TEXT.replace("\n", "\r\n").encode("utf-16")
    status, out, _ = calibrate(windows, "-o", "mine", "--context=64")
    assert status == 0 and "same top token" in out
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    config = kvstore.CacheConfig(offload_dtype="int8", kv_scales="mine", num_gpu_blocks_override=4)
    with CachedModel(model, config) as cached:
        for _ in range(2):
            cached.generate(torch.arange(33)[None], max_new_tokens=1)
            cached.store.flush()
            wipe(cached.store)
        assert cached.last_hit.from_host == 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (b" \n", [], "is empty"),
        (b"Too short.", [], "has 10 tokens, and at least 256"),
        (b"caf\xe9", [], "save it as UTF-8"),
        (TEXT.encode(), ["-o", "no/such/folder"], "cannot write"),
        (TEXT.encode(), ["-o", "text"], "exists and is not a scale file"),
    ],
    ids=range(5),
)
def test_bad_input_is_one_clear_line(calibrate, text, options, message):
    status, _, err = calibrate(text, *options)
    assert status == 1 and message in err and err.count("\n") == 1


def test_a_missing_model_folder_is_not_looked_for_on_a_hub(calibrate):
    assert "./nowhere is not a folder" in calibrate(TEXT.encode(), model="./nowhere")[2]
