"""One request as a file gives it, and the fields that several layouts share."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum

from kvstore.core.advice import MAX_SECONDS, NEVER, Advice, read_advice
from kvstore.tools.plan.records import Fields, number_in


class Layout(Enum):
    MOONCAKE = "Mooncake's layout"
    RECORDING = "kvstore's recording"
    BAILIAN = "Qwen-Bailian's layout"
    AGENT = "agents' conversations"
    OPENAI = "OpenAI requests"
    SHAREGPT = "ShareGPT chats"


@dataclass(slots=True)
class Request:
    layout: Layout
    ids: list[bytes]
    # In the file's own unit, unless `in_seconds`.
    time: float | None = None
    in_seconds: bool = False
    tokens: float | None = None
    # Where the layout or the request states it.
    block_size: int | None = None
    advice: Advice | None = None
    # Tells apart recordings whose ids cannot be compared.
    id_key: str = ""


def time_in(fields: Fields, *names: str) -> tuple[float | None, bool]:
    """From the first of these that is set, and whether it is known to be in seconds."""
    name = next((name for name in names if fields.get(name) not in (None, "")), names[0])
    try:
        return number_in(fields, name), False
    except ValueError:
        with suppress(ValueError):
            date = datetime.fromisoformat(str(fields[name]).strip())
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp(), True
    raise ValueError(
        f"{name} must be a number from 0 up, or a time like 2026-05-01T12:00:00Z,"
        f" not {fields[name]!r:.40}"
    )


def advice_in(fields: Fields) -> Advice | None:
    if str(fields.get("return_in")).strip().lower() == NEVER:
        return read_advice(NEVER)
    seconds = number_in(fields, "return_in")
    # A caller could say no more than this to the service.
    return None if seconds is None else read_advice(min(seconds, MAX_SECONDS))
