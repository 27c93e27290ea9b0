"""Reads files of any layout into one sequence of requests, whose keys cover their prefixes."""

import random
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from kvstore.core.advice import Advice
from kvstore.tools.plan import doubts, hashed, meanings
from kvstore.tools.plan.chats import Prompts, request_body
from kvstore.tools.plan.records import Fields, read_records
from kvstore.tools.plan.request import Layout, Request
from kvstore.tools.plan.runs import Runs, as_runs

# Rotation adds a number or a date.
_TRACE_NAME = re.compile(r"\.(nd)?jsonl?([-.][-\d]+)?(\.gz)?$", re.IGNORECASE)
_MOST_NAMED = 3


@dataclass(frozen=True)
class Reading:
    """What the files may leave open. None has it worked out from them."""

    block_size: int | None = None
    time_unit: str | None = None
    ids: str | None = None
    tokenizer: str | None = None
    # Seconds between the starts of agents' conversations, whose times all begin at 0.
    stagger: float = 20.0
    # How many ShareGPT chats, which have no times, take turns.
    open_chats: int = 64


@dataclass
class Trace:
    chains: list[list[bytes]]
    # For each request, where the trace gives them.
    seconds: list[float | None]
    tokens: list[float | None]
    advice: list[Advice | None]
    block_size: int
    layouts: list[str]
    # What was taken for granted in reading it.
    notes: list[str] = field(default_factory=list)

    @cached_property
    def num_blocks(self) -> int:
        return sum(map(len, self.chains))

    @cached_property
    def runs(self) -> list[Runs]:
        return as_runs(self.chains)

    @cached_property
    def distinct_blocks(self) -> int:
        return len(set[bytes]().union(*self.chains))


def read_trace(*paths: str | Path, reading: Reading | None = None) -> Trace:
    """A folder stands for its JSON files, in the order of their names."""
    reader = _Reader(reading or Reading())
    read = {path: reader.read(path) for path in _files(paths, reader.notes)}
    # A node that got no traffic leaves an empty file.
    files = {path: file for path, file in read.items() if any(request.ids for request in file)}
    if not files:
        where = paths[0] if len(paths) == 1 else "each file"
        raise ValueError(f"{where} has no request with hash_ids, or with a full block of text")
    if empty := [path for path in read if path not in files]:
        reader.notes.append(f"No request with a block is in {_listed(empty)}.")
    doubts.note_copies(files, reader.notes)
    return reader.join(list(files.values()))


def _listed(paths: Sequence[Path]) -> str:
    more = len(paths) - _MOST_NAMED
    return ", ".join(map(str, paths[:_MOST_NAMED])) + (f" and {more} more" if more > 0 else "")


def _files(paths: Iterable[str | Path], notes: list[str]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in map(Path, paths):
        found = [path]
        if path.is_dir():
            inside = sorted(path.glob("[!.]*"))
            found = [each for each in inside if _TRACE_NAME.search(each.name) and each.is_file()]
            if not found:
                raise ValueError(f"cannot read {path}: it is a folder with no .json or .jsonl file")
            if others := sorted({*inside} - {*found}):
                notes.append(f"Not read, unless you name them: {_listed(others)}.")
        for file in found:
            if file.resolve() in files:
                raise ValueError(f"{file} is given twice, so all its requests would hit")
            files[file.resolve()] = file
    return list(files.values())


class _Reader:
    def __init__(self, reading: Reading) -> None:
        self._reading, self.notes = reading, list[str]()
        self._ids, self._prompts = hashed.Ids(), Prompts(reading.tokenizer, reading.block_size)
        self._conversations = 0

    def read(self, path: Path) -> list[Request]:
        groups, promptless = [], []
        for where, fields in read_records(str(path), self.notes):
            try:
                if (found := self._requests_in(fields)) is None:
                    promptless.append(where)
                else:
                    groups.append(list(found))
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
        requests = [request for group in groups for request in group]
        if promptless:
            # Only a server's log has other calls among its requests, such as for embeddings.
            if not (requests and requests[0].layout is Layout.OPENAI):
                raise ValueError(
                    f"{promptless[0]}: it has no hash_ids, requests, messages, prompt or"
                    " conversations"
                )
            self.notes.append(
                f"Records with no messages or prompt ({len(promptless):,}) are left out."
                f" The first is {promptless[0]}."
            )
        if requests and all(request.layout is Layout.SHAREGPT for request in requests):
            self.notes.append(
                f"Chats have no times, so {self._reading.open_chats} at once take turns at random."
                " Give your own figure with --open-chats."
            )
            return list(_taking_turns(groups, self._reading.open_chats))
        meanings.put_times_in_seconds(requests, self._reading.time_unit, self.notes)
        return requests

    def join(self, files: Sequence[list[Request]]) -> Trace:
        reading, notes = self._reading, self.notes
        sizes = {reading.block_size or meanings.block_size_of(file, notes) for file in files}
        if len(sizes) > 1:
            raise ValueError(f"the files mix block sizes {sorted(sizes)}: plan them apart")
        doubts.note_separate_ids(files, notes)
        requests, size = [request for file in files for request in file], sizes.pop()
        doubts.note_other_lengths(requests, size, notes)
        meanings.tie_ids_to_prefixes(requests, reading.ids, notes)
        self._put_in_order(requests, len(files))
        if self._conversations > 1:
            notes.append(
                f"Each conversation starts {reading.stagger:g} s after the one before."
                " Give your own figure with --stagger."
            )
        if count := self._prompts.media_parts:
            notes.append(f"Images and other media ({count:,}) count as only a few tokens each.")
        return Trace(
            chains=[request.ids for request in requests],
            seconds=[request.time for request in requests],
            tokens=[request.tokens for request in requests],
            advice=[request.advice for request in requests],
            block_size=size,
            layouts=list(dict.fromkeys(request.layout.value for request in requests)),
            notes=list(dict.fromkeys(notes)),
        )

    def _requests_in(self, fields: Fields) -> Iterable[Request] | None:
        if "hash_ids" in fields:
            return [hashed.read_line(fields, self._ids)]
        if "requests" in fields:
            number, self._conversations = self._conversations, self._conversations + 1
            start = number * self._reading.stagger
            return hashed.read_conversation(fields, self._ids, number, start)
        if "conversations" in fields:
            return self._prompts.read_chat(fields)
        if body := request_body(fields):
            return self._prompts.read_request(fields, body)
        return None

    def _put_in_order(self, requests: list[Request], num_files: int) -> None:
        times = [request.time for request in requests if request.time is not None]
        if len(times) == len(requests):
            if num_files == 1 and not self._conversations and times != sorted(times):
                self.notes.append("The requests were not in the order of their times, and now are.")
            requests.sort(key=lambda request: request.time or 0)
            doubts.note_long_silence(sorted(times), self.notes)
            return
        if times:
            first = next(at for at, request in enumerate(requests, 1) if request.time is None)
            self.notes.append(f"Request {first:,} has no time, so no request's time is used.")
        if num_files > 1:
            self.notes.append("Without times, the files are played one by one.")
        if any(request.advice for request in requests):
            self.notes.append("Without times, return_in is left out.")
            for request in requests:
                request.advice = None


def _taking_turns(chats: Iterable[list[Request]], at_once: int) -> Iterator[Request]:
    """Played one by one, every chat would hit in the smallest cache."""
    waiting, pick = map(deque, filter(None, chats)), random.Random(0).randrange
    going_on = list(islice(waiting, at_once))
    while going_on:
        at = pick(len(going_on))
        yield going_on[at].popleft()
        if not going_on[at]:
            going_on[at : at + 1] = islice(waiting, 1)
