"""What `kvstore plan` makes of each layout of trace."""

import gzip
import json

import pytest

from kvstore.tools.plan.trace import Reading, read_trace
from support.models import letter_tokenizer
from support.plans import hit_rate, plan, shown

ROOMY = ("--blocks", 1000)


@pytest.fixture
def write(scratch):
    def write(lines, name="trace.jsonl"):
        (scratch / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return scratch / name

    return write


@pytest.fixture
def tokenizer(scratch):
    letters = letter_tokenizer()
    letters.chat_template = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}{% endfor %}a"
    letters.save_pretrained(scratch / "tokenizer")
    return scratch / "tokenizer"


def test_bailians_ids_are_of_16_tokens_without_their_prefix_and_its_times_are_seconds(write):
    rows = [(0.5, [1, 2, 3]), (60, [1, 2, 3, 4]), (120.5, [9, 2, 3])]
    chat = {"chat_id": 0, "parent_chat_id": -1, "turn": 1}
    result = plan(write(chat | {"timestamp": t, "hash_ids": ids} for t, ids in rows), *ROOMY)
    assert (result["block_size"], result["seconds"], hit_rate(result)) == (16, 120, 3 / 10)
    assert result["layouts"] == ["Qwen-Bailian's layout"] and not result["notes"]


def test_an_id_that_follows_different_ids_hits_only_after_the_same_prefix(write):
    file = write({"hash_ids": ids} for ids in ([1, 2, 3], [4, 5, 6], [1, 5, 6], [1, 5, 3]))
    assert hit_rate(plan(file, *ROOMY)) == 3 / 12
    assert "hashed without their prefix" in shown(file)
    assert hit_rate(plan(file, *ROOMY, "--ids", "prefix")) == 6 / 12


def test_ids_that_may_be_either_kind_get_a_note(write):
    file = write({"hash_ids": ids} for ids in ([1, 2, 3], [2, 3]))
    assert "give --ids block" in shown(file)
    assert hit_rate(plan(file, *ROOMY, "--ids", "block")) == 0


@pytest.mark.parametrize(
    ("times", "seconds", "is_doubted"),
    [
        ((0, 9000), 9, False),
        ((1_780_000_000, 1_780_000_009), 9, False),
        ((1_780_000_000_000, 1_780_000_009_000), 9, False),
        (("2026-05-01T12:00:00Z", "2026-05-01T14:00:09+02:00"), 9, False),
        ((0.5, 9000.5), 9, True),
    ],
)
def test_the_unit_of_time_is_worked_out_or_doubted(write, times, seconds, is_doubted):
    result = plan(write({"timestamp": time, "hash_ids": [1]} for time in times))
    assert result["seconds"] == pytest.approx(seconds)
    assert any("--time-unit" in note for note in result["notes"]) == is_doubted


def test_the_block_size_is_what_the_lengths_show(write):
    file = write({"input_length": 64 * n - 5, "hash_ids": list(range(n))} for n in (3, 20, 41))
    assert plan(file)["block_size"] == 64
    assert plan(file, "--block-size", 32)["block_size"] == 32


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_reads_as_its_lines_do(write, scratch, indent):
    lines = [{"timestamp": 1000 * n, "hash_ids": [0, n]} for n in (1, 2, 3)]
    (scratch / "array.json").write_text(json.dumps(lines, indent=indent))
    assert read_trace(scratch / "array.json") == read_trace(write(lines))


def test_files_are_merged_by_time_and_none_counts_twice(write):
    one = write([{"timestamp": t, "hash_ids": [t]} for t in (1000, 3000)], "one.jsonl")
    two = write([{"timestamp": 2000, "hash_ids": [1000]}], "two.jsonl")
    assert hit_rate(plan(one, two, write([], "idle.jsonl"), "--blocks", 1)) == 1 / 3
    with pytest.raises(ValueError, match="given twice"):
        read_trace(one, one.parent)


def test_agents_conversations_have_their_own_ids_and_nested_requests(scratch):
    nested = {"t": 5, "type": "subagent", "requests": [{"t": 1, "hash_ids": [1, 7]}]}
    requests = [{"t": 0, "hash_ids": [1, 2]}, nested, {"t": 30, "hash_ids": [1, 2, 3]}]
    conversation = {"block_size": 64, "hash_id_scope": "local", "requests": requests}
    (folder := scratch / "agents").mkdir()
    (folder / "a.json").write_text(json.dumps(conversation, indent=1))
    (folder / "b.json.gz").write_bytes(gzip.compress(json.dumps(conversation).encode()))
    (folder / "README.md").write_text("Not a trace.")
    trace = read_trace(folder)
    assert (trace.seconds, trace.block_size) == ([0, 6, 20, 26, 30, 50], 64)
    assert hit_rate(plan(folder, *ROOMY)) == 6 / 14
    assert read_trace(folder, reading=Reading(stagger=100)).seconds[3] == 100


def test_openai_requests_share_blocks_as_their_tokens_models_and_salts_do(write, tokenizer):
    first = [{"role": "user", "content": "x" * 10}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "x" * 10}]}]
    later = [*parts, {"role": "assistant", "content": "yyyy"}, {"role": "user", "content": "zz"}]
    file = write(
        [
            {"model": "m", "messages": first},
            {"custom_id": "1", "body": {"model": "m", "messages": later}},
            {"request": json.dumps({"model": "m", "prompt": "uxxxxxxxq"})},
            {"model": "adapter", "messages": first},
            {"model": "m", "cache_salt": "s", "messages": first},
        ]
    )
    result = plan(file, *ROOMY, "--tokenizer", tokenizer, "--block-size", 4)
    assert (result["total_blocks"], hit_rate(result)) == (16, 5 / 16)
    with pytest.raises(ValueError, match="line 1: it has text, so give --model or --tokenizer"):
        read_trace(file)


def test_sharegpt_chats_make_a_request_a_turn_and_take_turns(write, tokenizer):
    def chat(letter):
        turns = [{"from": role, "value": letter * 3} for role in ("human", "gpt") * 2]
        return {"id": letter, "conversations": turns}

    options = (write(map(chat, "bcdefghijk")), "--tokenizer", tokenizer, "--block-size", 4)
    result = plan(*options, *ROOMY)
    assert (result["requests"], hit_rate(result)) == (20, 1 / 4)
    assert hit_rate(plan(*options, "--blocks", 3, "--open-chats", 1)) == 1 / 4
    assert hit_rate(plan(*options, "--blocks", 3)) < 1 / 8


def test_return_in_is_replayed_as_a_hint_to_the_default_policy_alone(write):
    asked = [([1], 3), ([2], "never"), ([3], "never"), ([1], None)]
    lines = [
        {"timestamp": 1000 * at, "hash_ids": ids, "return_in": hint}
        for at, (ids, hint) in enumerate(asked)
    ]
    result = plan(write(lines), "--blocks", 2)
    assert (hit_rate(result, "default"), hit_rate(result, "lru")) == (1 / 4, 0)
    assert result["hinted_requests"] == 3


def test_what_is_left_out_of_a_folder_or_a_file_is_named(write, scratch):
    for name in ("t.jsonl", "t.jsonl.1", "other.log"):
        write([{"hash_ids": [name]}], name)
    write([], "idle.jsonl")
    (scratch / "live.jsonl").write_text('{"hash_ids": [1]}\n{"hash_i')
    trace = read_trace(scratch)
    assert len(trace.chains) == 3
    for words in ("other.log", "idle.jsonl", "live.jsonl is cut short in line 2"):
        assert words in " ".join(trace.notes)


BAILIAN = {"chat_id": 0, "parent_chat_id": -1, "hash_ids": [1, 2]}


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([{"timestamp": t, "hash_ids": [1]} for t in (0, 1.78e12)], "stray timestamp"),
        ([{"timestamp": t, "hash_ids": [1]} for t in (0, None)], "Request 2 has no time"),
        ([BAILIAN | {"timestamp": 2000}], "give --time-unit"),
        ([BAILIAN | {"input_length": 1024}], "give --block-size"),
    ],
)
def test_a_sign_of_a_misreading_gets_a_note(write, lines, words):
    (note,) = read_trace(write(lines)).notes
    assert words in note


def test_an_earlier_copy_of_a_file_gets_a_note(write):
    lines = [{"timestamp": 1000 * n, "hash_ids": [0, n]} for n in (1, 2, 3)]
    whole = write(lines)
    assert "If it is a copy" in shown(write(lines[:2], "early"), whole)
    assert "If it is a copy" not in shown(write(lines[::2], "other"), whole)


def test_a_log_may_have_other_calls_and_fields_beside_its_requests(write, tokenizer):
    body = {"messages": [{"role": "user", "content": "xx"}]}
    lines = [
        {"request": {"input": "to embed"}},
        {"messages": []},
        {"request": body},
        {"request": body, "cache_salt": "a"},
        body | {"extra_body": {"cache_salt": "b"}},
        body | {"system": "yyy"},
    ]
    trace = read_trace(write(lines), reading=Reading(4, tokenizer=str(tokenizer)))
    assert trace.num_blocks == trace.distinct_blocks == 5
    assert "(2) are left out" in trace.notes[0]
