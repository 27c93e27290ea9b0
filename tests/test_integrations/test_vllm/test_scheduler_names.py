"""Which weights share blocks, and what people call them."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
from huggingface_hub import constants
from safetensors.numpy import save
from vllm.config import ModelConfig

from kvstore import ConfigError, ConflictError
from kvstore.integrations.vllm.describe import describe_kv
from kvstore.integrations.vllm.identity import name_weights
from kvstore.integrations.vllm.settings import Settings
from kvstore.integrations.vllm.shapes import Shape
from support.servers import wait_until
from support.vllm_scheduler import make_config, prompt

COMMIT = "c0" * 20


@pytest.fixture
def folder(scratch):
    def folder(path, **files):
        (made := scratch / path).mkdir(parents=True)
        make_config(made, None)
        for name, content in ({"model.safetensors": b"weights"} | files).items():
            (made / name).write_bytes(save({"weight": np.frombuffer(content, np.uint8)}))
        return made

    return folder


def test_only_the_files_that_are_loaded_decide(patient, service, folder):
    def hit(path, files=(), **settings):
        options = {"folder": folder(path, **dict(files))}
        return patient(service, options=options, **settings).hit(prompt(40))

    assert hit("a/tiny-llama") == 0
    assert hit("mnt/models", {"training_args.bin": b"?", "pytorch_model.bin": b"old"}) == 32
    assert hit(f"hub/models--org--tiny/snapshots/{COMMIT}") == 32
    assert hit("b/tiny-llama", {"model.safetensors": b"Weights"}) == 0
    assert hit("c/tiny-llama", {"head.pt": b"more"}) == 0
    # Two models may well both be at "v1".
    assert [hit(path, revision="v1") for path in ("d/one", "d/two", "e/one")] == [0, 0, 32]


def test_a_hub_model_has_its_snapshots_name_wherever_it_was_downloaded(folder, monkeypatch):
    snapshot = folder(f"weights/models--org--tiny/snapshots/{COMMIT}")
    vllm_config = make_config(snapshot, None)
    offline, _ = name_weights(vllm_config, Settings())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(snapshot / "elsewhere"))
    model = vllm_config.model_config
    model.model, model.revision = "org/tiny", SimpleNamespace(resolved=COMMIT)
    streamed, former = name_weights(vllm_config, Settings())
    assert (streamed.model, streamed.revision, former) == ("org/tiny", COMMIT, streamed)
    vllm_config.load_config.download_dir = str(snapshot.parents[2])
    assert name_weights(vllm_config, Settings()) == (offline, former)


@pytest.mark.parametrize(
    ("path", "size", "hit"),
    [("tiny", 9, 32), ("big", 17 << 20, 0), (f"models--o--big/snapshots/{COMMIT}", 17 << 20, 32)],
)
def test_released_blocks_hit_unless_their_name_left_a_doubt(
    patient, service, folder, scratch, monkeypatch, path, size, hit
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(scratch))
    options = {"folder": folder(path, **{"model.safetensors": bytes(size)})}
    patient(service, options=options, legacy_names=True).hit(prompt(40))
    service.admin.clear(None, ["host"])
    assert patient(service, options=options).hit(prompt(40)) == hit
    assert patient(service, options=options, legacy_names=True).hit(prompt(40)) == 32


def test_what_may_differ_unseen_is_never_shared(folder, monkeypatch):
    def name(path, load_format="auto", **files):
        vllm_config = make_config(folder(path, **files), None, trust_remote_code=True)
        vllm_config.load_config.load_format = load_format
        monkeypatch.setattr(ModelConfig, "using_transformers_backend", lambda _: True)
        return name_weights(vllm_config, Settings())[0]

    assert name("a") == name("b")
    assert name("c", "tensorizer") != name("d", "tensorizer")
    assert name("e", **{"rotary.py": b"1"}) != name("f", **{"rotary.py": b"2"})


def test_a_draft_is_known_by_its_content_and_never_by_its_former_path(folder, monkeypatch):
    vllm_config, cpu = make_config(folder("target"), None), torch.device("cpu")
    monkeypatch.setattr(type(vllm_config), "num_hash_lookahead_tokens", 0)

    def describe(path, weights):
        draft = make_config(folder(path, **{"model.safetensors": weights}), None).model_config
        vllm_config.speculative_config = SimpleNamespace(
            method="eagle", model=draft.model, draft_model_config=draft
        )
        shape = Shape(
            {"layer": SimpleNamespace(tp_replicated=False, shapes=1, dtypes=1)}, 16, None, True
        )
        return describe_kv(vllm_config, Settings(), [shape], "", cpu, 0, 0)

    first = describe("a", b"1")
    assert describe("b", b"1") == first != describe("c", b"2")
    assert not first.formerly


def test_people_find_an_engine_and_its_tokenizer_by_any_name(patient, service, folder):
    snapshot, plain = folder(f"models--org--tiny/snapshots/{COMMIT}"), folder("models")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 7}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(plain / "tokenizer.json"))
    patient(service, options={"folder": snapshot, "served_model_name": "small"}).hit([7] * 40)
    patient(service, options={"folder": plain, "served_model_name": "chat"}, name="b")
    assert {each.model for each in service.admin.engines()} == {"org/tiny", "models"}
    for name in ("org/tiny", "small", "chat", "models"):
        assert service.admin.lookup([7] * 40, model=name).num_blocks == 2
    for target in (("--engine", "b"), ("--model", "chat")):
        assert "All 2 blocks" in service.cli("why", *target, "--text", "a " * 40).stdout
    shutil.rmtree(plain)
    assert "give --tokenizer" in service.cli("why", "--engine", "b", "--text", "a").stderr


def train(engine, weights):
    engine.model.weights = weights
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)


def test_replicas_share_at_once_under_the_name_of_their_new_weights(patient, service):
    first, second, third = (patient(service, name=name, ranks=2) for name in "abc")
    first.hit(prompt(70))
    for engine, weights in ((first, 1), (second, 1), (third, 2)):
        train(engine, weights)
    assert service.json("weights", "step 2", "--engine", "c") == {"engines": ["c"]}
    with pytest.raises(ConflictError, match=r"'c' has had no reset .* others took the name"):
        service.admin.name_weights("step 1", None, "llama")
    assert [each.hit(prompt(70)) for each in (first, second, third)] == [0, 64, 0]
    assert service.cli("weights", "step 1", "--engine", "a").returncode == 0
    train(first, 3)
    assert [each.hit(prompt(70)) for each in (first, second)] == [0, 64]


@pytest.mark.parametrize("is_busy", [False, True])
def test_nothing_from_before_the_name_is_saved_under_it(patient, service, is_busy):
    late, other = patient(service, name="late"), patient(service, name="other")
    train(late, 0)
    late.hit(prompt(70))
    if is_busy:
        late.add(prompt(70, 1), new_tokens=20)
        while not late.computed["r1"]:
            late.step()
    train(other, 0)
    service.admin.name_weights("new", None, "llama")
    request = late.add(prompt(70))
    late.run()
    assert late.began_at[request.request_id] == 64 * is_busy
    assert [other.hit(prompt(70)), other.hit(prompt(70, 1))] == [0 if is_busy else 64, 0]
    late.add(prompt(100))
    late.run()
    assert other.hit(prompt(100)) == 96


def test_requests_that_waited_for_the_name_are_all_saved(patient, service):
    first, other = patient(service, name="first"), patient(service, name="other")
    for engine in (first, other):
        train(engine, 1)
    first.add(prompt(100))
    longer = first.add(prompt(200))
    service.admin.name_weights("new", None, "llama")
    first.run()
    assert first.began_at[longer.request_id] == 96
    assert other.hit(prompt(200)) == 192


def test_an_idle_engine_leaves_its_blocks_at_a_reset(patient, service, looping):
    loop, engine = looping(lambda: patient(service))
    loop.call(engine.hit, prompt(70))
    loop.call(train, engine, 1)
    wait_until(lambda: not service.admin.lookup(prompt(70), engine=engine.name).num_blocks)


def test_a_name_is_refused_with_its_cause(patient, service, open_store):
    patient(service, name="fresh")
    train(patient(service, name="fixed", fixed_weights=True), 0)
    open_store(service, name="store")
    for name, cause in {"fresh": "no reset", "fixed": "fixed_weights", "store": "no vLLM"}.items():
        done = service.cli("weights", "new", "--engine", name)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    with pytest.raises(ConfigError, match="leave fixed_weights out"):
        patient(service, fixed_weights=True, training_run="ppo")


def test_a_trainers_weight_version_names_them_within_its_run(patient, service, looping):
    def after_an_update(run, version, weights):
        loop, engine = looping(lambda: patient(service, training_run=run))
        loop.call(engine.hit, prompt(40, 9))
        core = engine.workers[0]._worker.store.core
        engine.model.weights = weights
        loop.call(loop.set_weight_version, version)
        # An idle engine moves too, so that routers' hints find the new blocks.
        wait_until(lambda: "weights" in core.namespace.fields)
        return loop.call(engine.hit, prompt(70))

    updates = [("ppo", "1", 1), ("ppo", "1", 1), ("dpo", "1", 2), ("ppo", "2", 3)]
    assert [after_an_update(*each) for each in updates] == [0, 64, 0, 0]
