"""Requests and /tokenize's replies as prompts. test_vllm/test_endpoints.py has real engines."""

import json

import pytest
from tokenizers import Tokenizer, models

from kvstore.tools.local_redis import free_port
from support.blocks import save, tokens, wipe
from support.faulty_server import FaultyServer

CHAT = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
RENDER = "/v1/kvstore/render"


@pytest.fixture
def store(open_store, service):
    store = open_store(service, name="llama-0")
    save(store, store.keys(tokens(4)))
    return store


def tokenize_reply(token_ids):
    return json.dumps({"count": len(token_ids), "max_model_len": 2048, "tokens": token_ids})


def assert_fails(done, message):
    assert (done.returncode > 0, done.stdout, done.stderr.count("\n")) == (True, "", 1), done
    assert message in done.stderr


def test_lookup_counts_each_tier_for_a_reply_of_tokenize(store, service):
    service.admin.clear(None, ["host"])
    wipe(store)
    service.admin.prefetch(tokens(3), engine="llama-0").result()
    service.admin.prefetch(tokens(2), engine="llama-0", tier="device").result()
    reply = tokenize_reply(tokens(5))
    found = service.json("lookup", "--tokens", reply)
    assert [found[f"{name}_blocks"] for name in ("device", "host", "num", "total")] == [2, 3, 4, 5]
    assert service.cli("lookup", "--tokens-file", "-", stdin=reply).stdout == (
        "4 of 5 blocks are stored (64 tokens)\n"
        "leading blocks: 2 on the device, 3 in host memory, 4 in host memory or Redis\n"
    )


def test_why_shows_the_text_at_the_end_of_the_chain_as_text(store, service, scratch):
    words = {f"w{n}": n for n in range(100)} | {"[/bold]\x1b[2J\n": 100}
    Tokenizer(models.WordLevel(words, "w0")).save(str(scratch / "tokenizer.json"))
    changed = tokens(4)
    changed[34] = 100
    why = ("why", "--tokenizer", scratch, "--tokens")
    end, stored, missing = service.cli(*why, tokenize_reply(changed)).stdout.splitlines()
    assert "ends after 2 of 4 blocks" in end
    assert stored.endswith(' w30 w31"')
    assert missing.startswith('  first missing: "w32 w33 [/bold]\\x1b[2J\\n w35 ')
    assert missing.endswith(' w47"')
    assert "\x1b[2J\n" in service.json(*why, tokenize_reply(changed))["text"]["missing"]
    assert "text" not in service.json(*why, tokenize_reply(tokens(4)))


def test_why_answers_without_the_text_if_the_engine_is_down(store, service):
    url = f"127.0.0.1:{free_port()}"
    done = service.cli("why", "--tokens", tokenize_reply(tokens(5)), "--engine-url", url)
    assert (done.returncode, "ends after 4 of 5 blocks" in done.stdout) == (0, True)
    assert done.stderr.startswith("warning: cannot show the text: cannot reach an engine")


def test_a_bad_request_or_reply_is_named(store, service):
    engine = ("--engine-url", f"127.0.0.1:{free_port()}")
    for arguments, message in (
        (("--request", CHAT), "needs --engine-url"),
        (("--request", CHAT, "--tokens", "1"), "give one of"),
        (("--request", CHAT, "--salt", "s", *engine), "drop --salt"),
        (("--request", CHAT[:-1], *engine), "--request, line 1: not JSON"),
        (("--request", "[" * 100_000, *engine), "nested too deeply"),
        (("--request", f"[{CHAT}]", *engine), "not one JSON object"),
        (("--request", '{"input": "Hi"}', *engine), "neither `messages` nor `prompt`"),
        (("--request", CHAT, *engine), "cannot reach an engine"),
        (("--request", CHAT, "--engine-url", "http://me:secret@127.0.0.1"), "***@127.0.0.1"),
        (("--tokens", CHAT), "give a request as --request"),
        (("--tokens", '{"tokens": ["Hi"]}'), "no integers in `tokens`"),
        (("--tokens", '{"tokens": [-1]}'), "token id"),
    ):
        assert_fails(service.cli("lookup", *arguments), message)


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ({RENDER: (200, "<html>")}, "did not answer with JSON"),
        ({RENDER: (200, "[]")}, "does not answer as vLLM does"),
        ({RENDER: (502, "<html>")}, "answered 502: Bad Gateway"),
        ({RENDER: (500, '{"error": {"message": "a\\u001b[2J\\nb"}}')}, "500: a\\x1b[2J b"),
        ({}, "/v1/models answered 404"),
    ],
)
def test_a_faulty_engine_gives_one_line(store, service, replies, message):
    with FaultyServer(replies) as server:
        assert_fails(service.cli("lookup", "--request", CHAT, "--engine-url", server.url), message)
