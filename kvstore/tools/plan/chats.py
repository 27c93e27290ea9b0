"""The layouts that give text, which the model's tokenizer turns into blocks."""

import json
import textwrap
from array import array
from collections.abc import Iterator
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import xxhash

from kvstore.tools.plan.records import Fields, fields_of
from kvstore.tools.plan.request import Layout, Request, advice_in, time_in

# vLLM's default.
TEXT_BLOCK_SIZE = 16
# Logs, and OpenAI's batch files, keep the request under one of these.
_WRAPPERS = ("body", "request", "request_body")
_TIMES = ("timestamp", "time", "created", "created_at")
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"
)


def request_body(fields: Fields) -> Fields | None:
    """The OpenAI request that a record is or holds."""
    for body in (fields, *map(fields.get, _WRAPPERS)):
        if isinstance(body, str) and body.lstrip().startswith("{"):
            try:
                body = json.loads(body)
            except (ValueError, RecursionError):
                raise ValueError("its request is text that is not JSON") from None
        if isinstance(body, dict) and any(map(fields_of(body).get, ("messages", "prompt"))):
            return fields_of(body)
    return None


class Prompts:
    def __init__(self, tokenizer: str | None, block_size: int | None) -> None:
        self._source, self._block_size = tokenizer, block_size or TEXT_BLOCK_SIZE
        self._keys: dict[bytes, bytes] = {}
        # Images and sounds, whose tokens only the engine can count.
        self.media_parts = 0

    def read_request(self, record: Fields, body: Fields) -> Iterator[Request]:
        fields = body | record
        time, in_seconds = time_in(fields, *_TIMES)
        # An adapter is named as a model is, and shares no blocks with it.
        given = record | body | fields_of(body.get("extra_body") or {})
        scope = json.dumps([given.get("model"), given.get("cache_salt")])
        if not body.get("messages"):
            prompts = self._completion_prompts(body.get("prompt"))
        else:
            options = {
                "tools": body.get("tools"),
                **fields_of(given.get("chat_template_kwargs") or {}),
            }
            messages = self._system(body) + self._messages(body["messages"])
            prompts = [self._chat_prompt(messages, options)]
        for tokens in prompts:
            request = self._request(Layout.OPENAI, tokens, scope)
            request.time, request.in_seconds, request.advice = time, in_seconds, advice_in(fields)
            yield request

    def read_chat(self, fields: Fields) -> Iterator[Request]:
        """A request for each turn that the model answers."""
        messages = self._system(fields) + self._messages(fields["conversations"])
        roles = [message["role"] for message in messages]
        for stop, (role, following) in enumerate(zip(roles, [*roles[1:], None], strict=False), 1):
            if role in ("user", "tool") and following in ("assistant", None):
                yield self._request(Layout.SHAREGPT, self._chat_prompt(messages[:stop], {}), "")

    def _request(self, layout: Layout, tokens: list[int], scope: str) -> Request:
        """Only full blocks are cached."""
        packed, keys, key = array("q", tokens).tobytes(), [], scope.encode()
        step = 8 * self._block_size
        for start in range(0, len(packed) - step + 1, step):
            key = xxhash.xxh3_128_digest(key + packed[start : start + step])
            keys.append(self._keys.setdefault(key, key))
        return Request(layout, keys, tokens=len(tokens), block_size=self._block_size)

    def _completion_prompts(self, prompt: object) -> list[list[int]]:
        is_batch = isinstance(prompt, list) and not _is_tokens(prompt)
        prompts: Any = prompt if is_batch else [prompt]
        if not all(isinstance(each, str) or _is_tokens(each) for each in prompts):
            raise ValueError("prompt must be text or token ids, or a list of those")
        return [self._encode(each, True) if isinstance(each, str) else each for each in prompts]

    def _system(self, fields: Fields) -> list[Fields]:
        """Some layouts keep the system prompt beside the messages."""
        content = fields.get("system")
        return [self._message({"role": "system", "content": content})] if content else []

    def _messages(self, messages: object) -> list[Fields]:
        if not isinstance(messages, list):
            raise ValueError("its messages must be a list")
        return [self._message(fields_of(each)) for each in messages]

    def _message(self, fields: Fields) -> Fields:
        """As an engine gives it to the chat template."""
        if not (role := str(fields.get("role") or fields.get("from") or "").strip().lower()):
            raise ValueError("a message has no role")
        content = fields.get("content", fields.get("value")) or ""
        if isinstance(content, list):
            content = "\n".join(map(self._text_of, content))
        message = fields | {"role": _ROLES.get(role, role), "content": str(content)}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _with_parsed_arguments(calls)
        return message

    def _text_of(self, part: object) -> str:
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            return text
        # Prompts must still part where their images differ.
        self.media_parts += 1
        return xxhash.xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode())

    def _chat_prompt(self, messages: list[Fields], options: Fields) -> list[int]:
        if not self._tokenizer.chat_template:
            raise ValueError(
                f"{self._source} has no chat template: give a chat model as --tokenizer"
            )
        try:
            text = self._tokenizer.apply_chat_template(
                messages, **options | {"tokenize": False, "add_generation_prompt": True}
            )
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"{self._source}'s chat template refuses it: {error}") from None
        return self._encode(text, False)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Logs cut emoji in half, and the tokenizer takes only whole characters.
        text = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    @cached_property
    def _tokenizer(self) -> Any:
        if not self._source:
            raise ValueError("it has text, so give --model or --tokenizer")
        if not find_spec("transformers"):
            raise ValueError("text needs the `transformers` extra of tiered-kvstore")
        import transformers

        transformers.logging.set_verbosity_error()
        try:
            return transformers.AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = textwrap.shorten(str(error), 200)
            raise ValueError(
                f"{self._source} has no tokenizer that loads: give another as --tokenizer ({cause})"
            ) from None


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and all(type(x) is int and 0 <= x < 1 << 32 for x in value)


def _with_parsed_arguments(calls: Any) -> Any:
    """The API has a call's arguments as JSON text, and templates expect the object."""
    try:
        for function in (call["function"] for call in calls):
            if isinstance(arguments := function.get("arguments"), str):
                function["arguments"] = json.loads(arguments or "{}")
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError("tool_calls must be functions whose arguments are JSON") from None
    return calls
