"""Sends conversations to a router, each from a thread of its own, as their agents would."""

import itertools
import json
import math
import operator
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from agent_traces import Turn

from kvstore.core.advice import MAX_SECONDS, NEVER

BLOCK_TOKENS = 32


@dataclass(frozen=True)
class Scale:
    # One token here stands for so many of the trace's, and one second likewise.
    tokens: int
    seconds: float

    def prompt_tokens(self, turn: Turn) -> int:
        return math.ceil(len(turn.ids) * turn.block_tokens / self.tokens)

    def answer_tokens(self, turn: Turn) -> int:
        return max(round(turn.answer_tokens / self.tokens), 1)


@dataclass(frozen=True)
class Sent:
    agent: int
    request_id: str
    prompt_tokens: int
    # In the whole blocks that earlier turns have computed: what a perfect cache would hit.
    reusable_tokens: int
    first_token_seconds: float


class Agent:
    def __init__(self, number: int, turns: list[Turn], scale: Scale) -> None:
        self._number, self._turns, self._scale = number, turns, scale
        self._tokens: dict[tuple[int, int], int] = {}
        self._computed: list[list[int]] = []

    def run(self, router: Any, hint_error: float | None) -> Iterator[Sent]:
        """`hint_error` is the sigma of a lognormal factor on `return_in`, or None for no hints."""
        words, errors = random.Random(self._number), random.Random(f"errors {self._number}")
        answer: list[int] = []
        for turn in self._turns:
            text = itertools.chain(answer, iter(lambda: words.randrange(100, 40_000), None))
            prompt = self._prompt(turn, text)
            body = _chat(router.model, prompt, self._scale.answer_tokens(turn))
            gap = None if turn.gap is None else turn.gap / self._scale.seconds
            if hint_error is not None:
                factor = errors.lognormvariate(0, hint_error)
                return_in = NEVER if gap is None else min(gap * factor, MAX_SECONDS)
                body["kv_transfer_params"] = {"kvstore": {"return_in": return_in}}
            request_id, seconds, answer = _ask(router, body)
            returns_at = time.monotonic() + (gap or 0)
            yield Sent(self._number, request_id, len(prompt), self._reusable(prompt), seconds)
            self._computed.append(prompt + answer[:-1])
            if turn is not self._turns[-1]:
                time.sleep(max(returns_at - time.monotonic(), 0))

    def _prompt(self, turn: Turn, text: Iterator[int]) -> list[int]:
        """What the trace has not shown before is taken from `text`: first the last answer."""
        prompt = []
        for position in range(self._scale.prompt_tokens(turn)):
            block, offset = divmod(position * self._scale.tokens, turn.block_tokens)
            if (place := (turn.ids[block], offset)) not in self._tokens:
                self._tokens[place] = next(text)
            prompt.append(self._tokens[place])
        return prompt

    def _reusable(self, prompt: list[int]) -> int:
        # vLLM always computes the last token.
        shared = (_shared(prompt[:-1], earlier) for earlier in self._computed)
        return max(shared, default=0) // BLOCK_TOKENS * BLOCK_TOKENS


def _shared(first: list[int], second: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _chat(model: str, prompt: list[int], answer_tokens: int) -> dict[str, Any]:
    """Not a completion, which the router places by load alone if it has `kv_transfer_params`."""
    messages = [{"role": "user", "content": " ".join(map(str, prompt))}]
    greedy = {"temperature": 0, "ignore_eos": True, "stream": True}
    return {"model": model, "messages": messages, "max_tokens": answer_tokens} | greedy


def _ask(router: Any, body: dict[str, Any]) -> tuple[str, float, list[int]]:
    started = time.perf_counter()
    with router.open("POST", "/v1/chat/completions", body) as reply:
        # vLLM sends nothing until it has the first token.
        lines = [reply.readline()]
        seconds = time.perf_counter() - started
        lines += reply.readlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    answer = list(map(int, text.split()))
    assert len(answer) == body["max_tokens"], lines
    return chunks[0]["id"], seconds, answer


def replay(
    router: Any, conversations: list[list[Turn]], scale: Scale, ramp: float, error: float | None
) -> list[Sent]:
    """The conversations start at even intervals within `ramp` of the trace's seconds."""

    def converse(number: int) -> list[Sent]:
        time.sleep(number / len(conversations) * ramp / scale.seconds)
        return list(Agent(number, conversations[number], scale).run(router, error))

    with ThreadPoolExecutor(len(conversations)) as threads:
        return list(itertools.chain(*threads.map(converse, range(len(conversations)))))
