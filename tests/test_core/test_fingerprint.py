"""Names for weights on disk."""

import fcntl
import os
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

import kvstore
from kvstore.core import fingerprint
from support.blocks import save, tokens

# Rows of 4 KiB, and what the first release called a folder with that many.
SMALL, LARGE = 64, 8192
RELEASED = {SMALL: "58cf793e67c5f5a9690b536804cd82b5", LARGE: "658cc6a3fc342425449243985d468b14"}


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/kvstore/fingerprints"


@pytest.fixture
def reads(monkeypatch):
    """The large files that are read. Every file counts as settled, however new."""
    names, digest = [], fingerprint._digest

    def counting(file, sampled):
        names.extend([file.name] * (file.suffix == ".safetensors"))
        return digest(file, sampled)

    monkeypatch.setattr(fingerprint, "_digest", counting)
    monkeypatch.setattr(fingerprint, "_SETTLING_NS", -1)
    return names


def write_weights(folder, rows=LARGE, tuned=()):
    folder.mkdir(exist_ok=True)
    weights = np.arange(rows * 1024, dtype=np.float32).reshape(rows, 1024)
    weights[list(tuned)] = 0
    save_file({"w": weights}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return str(folder)


def revision_after_restart(folder):
    fingerprint._remembered_digest.cache_clear()
    return kvstore.weights_revision(folder)


def test_a_revision_follows_every_row_of_the_weights_and_not_their_place(tmp_path):
    def revision(name, tuned=()):
        return kvstore.weights_revision(write_weights(tmp_path / name, tuned=tuned))

    assert revision("here") == revision("there")
    changes = [(), range(1000, 1010), [1001], [LARGE - 1]]
    assert len({revision("here", tuned) for tuned in changes}) == len(changes)
    with pytest.raises(ValueError, match="neither"):
        kvstore.weights_revision(str(tmp_path))


def test_small_files_keep_their_released_name_and_large_ones_have_it_when_sampled(tmp_path):
    small, large = write_weights(tmp_path / "small", SMALL), write_weights(tmp_path / "large")
    assert kvstore.weights_revision(small) == RELEASED[SMALL]
    assert kvstore.weights_revision(large) != RELEASED[LARGE]
    assert kvstore.weights_revision(large, sampled=True) == RELEASED[LARGE]


@pytest.mark.parametrize("name", ["hf_quant_config.json", "modeling_tiny.py", "extra.npz"])
def test_a_revision_covers_quantizer_settings_and_model_code(tmp_path, name):
    folder = write_weights(tmp_path, SMALL)
    (tmp_path / name).write_text("1")
    first = kvstore.weights_revision(folder)
    (tmp_path / name).write_text("2")
    assert kvstore.weights_revision(folder) != first
    assert kvstore.weights_revision(folder, sampled=True) == RELEASED[SMALL]


def test_a_client_puts_a_retrained_adapters_blocks_under_its_new_files(
    tmp_path, open_store, service
):
    store, lora = open_store(service), ("sql", write_weights(tmp_path / "adapter", SMALL))
    save(store, store.keys(tokens(1), lora=lora))
    chain = {"token_ids": tokens(1), "lora": lora, "engine": store.name}
    (old,) = service.admin.get(**chain)
    write_weights(tmp_path / "adapter", SMALL, tuned=[1])
    assert service.admin.get(**chain) == []
    service.admin.put([bytes(len(old))], **chain)
    assert service.admin.get(**chain | {"lora": (*lora, RELEASED[SMALL])}) == [old]


def test_legacy_names_find_an_adapters_released_blocks(tmp_path, open_store, service):
    lora = "sql", write_weights(tmp_path / "adapter")
    released = open_store(service)
    save(released, released.keys(tokens(3), lora=(*lora, RELEASED[LARGE])))
    for legacy, blocks in [(False, 0), (True, 3)]:
        store = open_store(service, legacy_names=legacy)
        assert store.lookup(store.keys(tokens(3), lora=lora)).num_blocks == blocks


def test_a_restart_reads_a_large_file_again_only_if_it_has_changed(tmp_path, reads):
    folder = write_weights(tmp_path / "model")
    first = revision_after_restart(folder)
    assert revision_after_restart(folder) == first and len(reads) == 1
    file = tmp_path / "model/model.safetensors"
    before = file.stat()
    time.sleep(0.02)  # Past a tick of the file system's clock.
    with file.open("r+b") as stream:
        stream.seek(5 << 20)
        stream.write(b"tuned")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert revision_after_restart(folder) != first


@pytest.mark.parametrize("damage", [lambda note: b"", lambda note: note[:20], bytes.swapcase])
def test_a_damaged_note_is_not_believed(tmp_path, notes, reads, damage):
    folder = write_weights(tmp_path / "model")
    first = revision_after_restart(folder)
    (note,) = notes.iterdir()
    note.write_bytes(damage(note.read_bytes()))
    assert revision_after_restart(folder) == first and len(reads) == 2


def test_a_file_that_may_still_be_changing_is_not_remembered(tmp_path, notes, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLING_NS", 10**12)
    revision_after_restart(write_weights(tmp_path / "model"))
    assert not notes.exists()


def test_without_a_place_for_notes_it_warns_and_still_answers(tmp_path, reads, caplog):
    (tmp_path / "cache").write_text("not a folder")
    folder = write_weights(tmp_path / "model")
    assert revision_after_restart(folder) == revision_after_restart(folder)
    assert "set XDG_CACHE_HOME" in caplog.text


def test_a_frozen_reader_of_the_same_file_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "_SETTLING_NS", -1)
    (tmp_path / "model.bin").write_bytes(bytes(17 << 20))
    expected = fingerprint.fingerprint_files(tmp_path)
    fingerprint._remembered_digest.cache_clear()
    (note,) = (tmp_path / "cache/kvstore/fingerprints").iterdir()
    with note.open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert fingerprint.fingerprint_files(tmp_path) == expected
