"""Signs that a trace is not what its reader thinks. Each function adds to a plan's notes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import sub
from pathlib import Path

from kvstore.tools.plan.meanings import fits, lengths_of
from kvstore.tools.plan.request import Layout, Request

_HOUR = 3600


def note_copies(files: Mapping[Path, list[Request]], notes: list[str]) -> None:
    """Such as a file beside its gzip, or a recording that was fetched twice as it grew."""
    longest: dict[tuple[float | None, bytes], Path] = {}
    for path in sorted(files, key=lambda path: -len(files[path])):
        file = files[path]
        other = longest.setdefault((file[0].time, b" ".join(file[0].ids)), path)
        if other != path and files[other][: len(file)] == file:
            notes.append(
                f"Every request in {path} is in {other} too. If it is a copy, leave it out,"
                " since it counts as reuse."
            )


def note_long_silence(times: Sequence[float], notes: list[str]) -> None:
    """The times are in order."""
    silence = max(map(sub, times[1:], times), default=0)
    if silence > max(_HOUR, (times[-1] - times[0]) / 2):
        notes.append(
            f"No request comes for {silence / _HOUR:,.0f} h, which is most of the trace, so a day's"
            " writes may be understated. Look for a stray timestamp, or files with other clocks."
        )


def note_other_lengths(requests: Sequence[Request], block_size: int, notes: list[str]) -> None:
    if not fits(lengths_of(requests), block_size):
        notes.append(
            f"An id is taken as {block_size} tokens, but the requests' lengths do not agree."
            " If it is another size, give --block-size."
        )


def note_separate_ids(files: Sequence[Sequence[Request]], notes: list[str]) -> None:
    """Traffic that seems to share nothing has usually been given ids that cannot be compared."""
    recorded = [each for file in files for each in file if each.layout is Layout.RECORDING]
    advice = (
        "Nodes record comparable ids if they share a trace_key_file, or a Redis that is up and"
        " keeps its data."
    )
    if len(keys := Counter(each.id_key for each in recorded)) > 1:
        notes.append(
            f"The recordings were made under {len(keys)} keys, with {max(keys.values()):,} of their"
            f" {len(recorded):,} requests under the commonest. A prompt has other ids under each,"
            f" so reuse between them is missed. {advice}"
        )
    elif len(files) > 1 and not any(file[0].layout is Layout.AGENT for file in files):
        holders = Counter(key for file in files for key in {i for each in file for i in each.ids})
        if max(holders.values(), default=0) == 1:
            cause = f" {advice}" if recorded else ""
            notes.append(f"The files share no ids, so no reuse between them is seen.{cause}")
        elif files[0][0].layout in (Layout.MOONCAKE, Layout.BAILIAN):
            notes.append("An id is taken to mean the same in every file.")
