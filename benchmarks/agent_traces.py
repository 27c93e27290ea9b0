"""Agents' conversations, read from traces or generated."""

import gzip
import itertools
import json
import math
import random
import zlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import (
    BaseModel,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
)

_GENERATED_BLOCK_TOKENS = 64
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Turn:
    # One id for each block of the prompt. An id means nothing outside its conversation.
    ids: list[int]
    block_tokens: int
    answer_tokens: int
    # From the conversation's start.
    seconds: float
    # Until the next turn, or None if there is none.
    gap: float | None


class _Request(BaseModel):
    t: FiniteFloat
    hash_ids: list[int]
    out: NonNegativeInt


class _Trace(BaseModel):
    block_size: PositiveInt
    requests: list[_Request] = Field(min_length=1)

    @field_validator("requests", mode="before")
    @classmethod
    def _without_subagents(cls, requests: object) -> object:
        if not isinstance(requests, list):
            return requests
        return [each for each in requests if not (isinstance(each, dict) and "requests" in each)]


def read(paths: list[Path]) -> list[list[Turn]]:
    """One conversation for each file, without the requests of the agents that it starts."""
    files = []
    for path in paths:
        found = sorted(path.glob("[!.]*.json*")) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} has no .json or .json.gz file")
        files += found
    return [_turns(file) for file in files]


def _turns(file: Path) -> list[Turn]:
    trace = _load(file)
    # A prompt shorter than one block has no ids.
    requests = sorted((each for each in trace.requests if each.hash_ids), key=lambda each: each.t)
    if not requests:
        raise ValueError(f"{file} has no request with hash_ids")
    gaps = [*(later.t - now.t for now, later in itertools.pairwise(requests)), None]
    return [
        Turn(request.hash_ids, trace.block_size, request.out, request.t - requests[0].t, gap)
        for request, gap in zip(requests, gaps, strict=True)
    ]


def _load(file: Path) -> _Trace:
    try:
        data = file.read_bytes()
        text = gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data
        return _Trace.model_validate(json.loads(text))
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror or error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'])) or 'its top level'}: {first['msg']}"
    except (ValueError, EOFError, zlib.error) as error:
        problem = str(error)
    raise ValueError(f"{file} is not one conversation, as in docs/performance.md: {problem}")


def generate(seed: int) -> list[Turn]:
    """A conversation with about the medians and spreads of WEKA's traces of coding agents."""
    rng = random.Random(seed)

    def draw(median: float, sigma: float) -> float:
        return rng.lognormvariate(math.log(median), sigma)

    turns, tokens, seconds = [], min(draw(50_000, 0.9), 140_000), 0.0
    for left in reversed(range(math.ceil(draw(35, 0.9)))):
        # A tool's result comes soon, and a person's reply takes minutes.
        gap = draw(15, 0.5) if rng.random() < 0.75 else draw(110, 1.2)
        answer = math.ceil(draw(250, 0.8))
        ids = list(range(int(min(tokens, 170_000)) // _GENERATED_BLOCK_TOKENS))
        turns.append(Turn(ids, _GENERATED_BLOCK_TOKENS, answer, seconds, gap if left else None))
        tokens, seconds = tokens + answer + draw(450, 1.5), seconds + gap
    return turns
