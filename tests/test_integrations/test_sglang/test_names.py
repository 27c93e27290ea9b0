"""Blocks never cross weights, salts or adapters."""

import shutil

import pytest

import kvstore
from kvstore.core.sglang_keys import adapter_id
from support import sglang_models
from support.servers import wait_until

from .conftest import found, prompt, same, wait_for_hit

TOKENS = prompt(330)
LINKER = "/unified-cache/external-linker"


def update(engine, model, **fields):
    engine.post("/update_weights_from_disk", {"model_path": str(model.path)} | fields)


def test_weights_are_known_by_their_content(models, node, launch, scratch):
    services = [node() for _ in range(3)]
    moved, retrained = scratch / "elsewhere", scratch / "other" / models().path.name
    shutil.copytree(models().path, moved)
    shutil.copytree(models(seed=1).path, retrained)
    paths = models().path, moved, retrained
    first, *others = (
        launch(sglang_models.Model(path), service=service)
        for path, service in zip(paths, services, strict=True)
    )
    first.__enter__().generate(TOKENS)
    wait_for_hit(services[0], TOKENS, 320)
    assert [each.__enter__().generate(TOKENS).cached_tokens for each in others] == [320, 0]


def test_other_dtypes_page_sizes_ranks_and_configs_miss(models, node, launch):
    service = node()
    first = launch(models(), service=service, name="first").__enter__()
    first.generate(TOKENS)
    wait_for_hit(service, TOKENS, 320)
    for flags in (
        ("--dtype", "bfloat16"),
        ("--page-size", 32),
        ("--tp-size", 2),
        ("--json-model-override-args", '{"rms_norm_eps": 0.01}'),
    ):
        with launch(models(), *flags, service=service) as other:
            assert other.generate(TOKENS).cached_tokens == 0, flags


def test_a_salt_or_an_extra_key_hits_only_itself(models, node, start):
    service = node()
    engine = start(models(), service=service, fixed_weights=True)
    engine.generate(TOKENS, extra_key="ab", cache_salt="c")
    for salt in ("tenant ü", "sglang-mm-v1:x"):
        engine.generate(TOKENS, cache_salt=salt)
        wait_for_hit(service, TOKENS, 320, salt=salt)
    assert found(service, TOKENS) == found(service, TOKENS, salt="other") == 0
    engine.forget_device_cache()
    others = {}, {"extra_key": "tenant ü"}, {"extra_key": "a", "cache_salt": "bc"}
    assert [engine.generate(TOKENS, **each).cached_tokens for each in others] == [0, 0, 0]
    assert engine.generate(TOKENS, cache_salt="tenant ü").cached_tokens == 320
    assert engine.generate(TOKENS, extra_key="ab", cache_salt="c").cached_tokens == 320


def test_a_service_that_requires_salts_gets_only_salted_blocks(models, node, start, redis):
    service = node(require_salt=True)
    engine = start(models(), service=service)
    engine.generate(TOKENS)
    engine.generate(TOKENS, cache_salt="s")
    wait_for_hit(service, TOKENS, 320, salt="s")
    assert len(redis.first_parts()) == 20
    assert "require_salt" in engine.log


def test_an_adapter_is_known_by_its_name_path_and_content(models, node, launch, scratch):
    model, here, there = sglang_models.with_lora(models()), node(), node()
    path = sglang_models.lora_adapter(scratch / "adapter", seed=1)
    first = launch(model, "--lora-paths", f"a={path}", service=here)
    second = launch(model, service=there, fixed_weights=True)
    computed = first.__enter__().generate(TOKENS, lora_path="a")
    wait_for_hit(here, TOKENS, 320, lora=("a", str(path), kvstore.weights_revision(path)))
    assert found(here, TOKENS, lora=("a", str(path))) == 320

    # Loaded at run time, it has a random id.
    adapter = {"lora_name": "a", "lora_path": str(path)}
    second.__enter__().post("/load_lora_adapter", adapter)
    assert second.generate(TOKENS).cached_tokens == 0
    loaded = second.generate(TOKENS, lora_path="a")
    assert loaded.cached_tokens == 320
    assert same(loaded, computed)

    second.post("/unload_lora_adapter", {"lora_name": "a"})
    sglang_models.lora_adapter(path, seed=2)
    second.post("/load_lora_adapter", adapter)
    retrained = second.generate(TOKENS, lora_path="a")
    assert retrained.cached_tokens == 0
    assert not same(retrained, computed)


def test_an_extra_key_that_passes_for_an_adapter_stores_nothing_under_it(
    models, node, start, scratch
):
    service, path = node(), sglang_models.lora_adapter(scratch / "adapter")
    engine = start(sglang_models.with_lora(models()), "--lora-paths", f"a={path}", service=service)
    engine.generate(TOKENS[:200], extra_key=adapter_id("a", str(path)))
    assert engine.generate(TOKENS, lora_path="a").cached_tokens == 192  # SGLang's own mistake.
    engine.generate(prompt(330, seed=1))
    wait_for_hit(service, prompt(330, seed=1), 320)
    assert service.status()["host"]["blocks"] == 12 + 20


def test_a_flush_or_an_update_leaves_no_stale_hit_and_spoils_nobody(models, node, launch, redis):
    service, model = node(), models("latent_attention")
    engine = launch(model, "--tp-size", 2, service=service, name="trained")
    plain = launch(models("latent_attention", seed=1))
    engine.__enter__().generate(TOKENS)
    wait_for_hit(service, TOKENS, 320)
    stored = set(redis.first_parts())

    engine.forget_device_cache()
    assert engine.generate(TOKENS).cached_tokens == 0
    wait_for_hit(service, TOKENS, 320)  # Its ranks still share a namespace, in host memory.
    assert "kvstore weights" in engine.log

    update(engine, models("latent_attention", seed=1))
    answer = engine.generate(TOKENS)
    assert answer.cached_tokens == 0
    assert same(answer, plain.__enter__().generate(TOKENS))
    wait_for_hit(service, TOKENS, 320)
    assert set(redis.first_parts()) == stored


def test_an_update_is_not_refused_for_a_save_and_overrides_fixed_weights(models, node, start):
    service = node()
    engine = start(models(), service=service, fixed_weights=True, service_timeout=60)
    engine.generate(TOKENS)
    wait_for_hit(service, TOKENS, 320)
    service.freeze()
    engine.generate(prompt(10), new_tokens=30)
    update(engine, models(seed=1))
    service.thaw()
    assert engine.generate(TOKENS).cached_tokens == 0


def test_new_weights_are_shared_once_they_have_a_name(models, node, launch):
    services = node(), node()
    engines = [launch(models(), "--tp-size", 2, service=each, name="e") for each in services]
    with pytest.raises(kvstore.ConflictError, match="no reset"):
        engines[0].__enter__()
        services[0].admin.name_weights("step 7", "e", None)
    for engine, service in zip(engines, services, strict=True):
        update(engine.__enter__(), models(seed=1))
        assert service.cli("weights", "step 7", "--engine", "e").returncode == 0
    computed = engines[0].generate(TOKENS)
    wait_for_hit(services[0], TOKENS, 320)
    loaded = engines[1].generate(TOKENS)
    assert loaded.cached_tokens == 320
    assert same(loaded, computed)


def test_a_training_run_names_weights_by_version_and_saves_no_old_kv(models, node, launch):
    here, there = node(), node()
    first, second = (launch(models(), service=x, training_run="run") for x in (here, there))
    first.__enter__().generate(TOKENS[:200])
    update(first, models(seed=1), weight_version="2", flush_cache=False)
    update(second.__enter__(), models(seed=1), weight_version="2")
    assert first.generate(TOKENS).cached_tokens == 192  # SGLang's own, from the weights before.
    wait_until(lambda: "saves nothing" in first.log)

    first.forget_device_cache()
    computed = first.generate(TOKENS)
    assert computed.cached_tokens == 0
    wait_for_hit(here, TOKENS, 320)
    loaded = second.generate(TOKENS)
    assert loaded.cached_tokens == 320
    assert same(loaded, computed)

    update(second, models(seed=2))  # With no new version.
    assert second.generate(TOKENS).cached_tokens == 0
    second.post("/update_weight_version", {"new_version": "3"})
    second.generate(TOKENS + TOKENS)
    wait_for_hit(there, TOKENS, 320)
    # The other engine has had no update for that version.
    first.post("/update_weight_version", {"new_version": "3"})
    first.forget_device_cache()
    assert first.generate(TOKENS).cached_tokens == 0
    update(first, models(seed=2))
    assert first.generate(TOKENS).cached_tokens == 320


def test_a_linker_that_is_attached_again_knows_of_updates_meanwhile(models, node, start):
    service = node()
    engine = start(models(), service=service, fixed_weights=True)
    engine.generate(TOKENS)
    wait_for_hit(service, TOKENS, 320)
    for model, hit in ((None, 320), (models(seed=1), 0)):
        assert engine.request("DELETE", LINKER)[0] == 200
        wait_until(lambda: not service.status()["engines"])
        update(engine, model) if model else engine.forget_device_cache()
        assert engine.request("PUT", LINKER)[0] == 200
        assert engine.generate(TOKENS).cached_tokens == hit


def test_weights_that_a_check_has_overwritten_spoil_nobody(models, node, start, redis):
    service = node()
    engine = start(models(), service=service, fixed_weights=True)
    engine.post("/weights_checker", {"action": "reset_tensors"})
    engine.generate(TOKENS)
    wait_for_hit(service, TOKENS, 320)
    assert not redis.first_parts()


def test_a_prefix_on_the_device_is_saved_again_under_a_new_name(models, node, start):
    service = node()
    engine = start(models(), service=service, name="e")
    update(engine, models(seed=1))
    engine.generate(TOKENS[:200])
    wait_for_hit(service, TOKENS, 192)
    service.admin.name_weights("new", "e", None)
    wait_for_hit(service, TOKENS, 0)
    assert engine.generate(TOKENS).cached_tokens == 192
    wait_for_hit(service, TOKENS, 320)
