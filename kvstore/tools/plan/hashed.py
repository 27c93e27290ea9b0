"""The layouts that give an id for each block of a prompt."""

from collections.abc import Iterator
from typing import Any

from kvstore.tools.plan.records import Fields, fields_of, number_in
from kvstore.tools.plan.request import Layout, Request, advice_in, time_in

_BAILIAN_BLOCK_SIZE = 16


class Ids:
    """Gives equal ids of one scope the same short key."""

    def __init__(self) -> None:
        self._of_scope: dict[str, dict[Any, bytes]] = {}
        self._count = 0

    def keys_for(self, ids: object, scope: str = "") -> list[bytes]:
        kinds = set(map(type, ids)) if isinstance(ids, list) else {object}
        if isinstance(ids, list) and float in kinds:  # Some tools write 7 as 7.0.
            ids = [int(i) if isinstance(i, float) and i.is_integer() else i for i in ids]
            kinds = set(map(type, ids))
        if not isinstance(ids, list) or kinds - {int, str}:
            raise ValueError("hash_ids must be a list of whole numbers or strings")
        keys = self._of_scope.setdefault(scope, {})
        return [keys.get(i) or self._add(keys, i) for i in ids]

    def _add(self, keys: dict[Any, bytes], new: int | str) -> bytes:
        self._count += 1
        # 7 and "7" are one id.
        keys[new] = key = keys.setdefault(str(new), b"%d" % self._count)
        return key


def read_line(fields: Fields, ids: Ids) -> Request:
    """Mooncake's fields. Two other layouts have them too, with other meanings."""
    keys, size = ids.keys_for(fields["hash_ids"]), _block_size(fields)
    time, in_seconds = time_in(fields, "timestamp")
    layout = Layout.MOONCAKE
    if {"chat_id", "parent_chat_id"} <= fields.keys():
        layout, size = Layout.BAILIAN, size or _BAILIAN_BLOCK_SIZE
    elif size and fields.get("output_length") == 0:
        layout = Layout.RECORDING
    tokens, id_key = number_in(fields, "input_length"), str(fields.get("id_key", ""))
    return Request(layout, keys, time, in_seconds, tokens, size, advice_in(fields), id_key)


def read_conversation(fields: Fields, ids: Ids, number: int, start: float) -> Iterator[Request]:
    """An agent's requests, and those of the agents that it starts. They begin at `start`."""
    scope = "" if fields.get("hash_id_scope") == "global" else str(number)
    size = _block_size(fields)
    waiting = [(fields, start)]
    while waiting:
        agent, began = waiting.pop()
        if not isinstance(agent["requests"], list):
            raise ValueError("requests must be a list")
        for at, each in enumerate(agent["requests"], 1):
            try:
                request = fields_of(each)
                if (offset := number_in(request, "t")) is None:
                    raise ValueError("it has no t, the seconds since its agent began")
                if "requests" in request:
                    waiting.append((request, began + offset))
                    continue
                if "hash_ids" not in request:
                    raise ValueError("it has no hash_ids")
                keys, tokens = ids.keys_for(request["hash_ids"], scope), number_in(request, "in")
                advice = advice_in(request)
            except ValueError as error:
                raise ValueError(f"request {at}: {error}") from None
            yield Request(Layout.AGENT, keys, began + offset, True, tokens, size, advice)


def _block_size(fields: Fields) -> int | None:
    return int(number_in(fields, "block_size") or 0) or None
