"""Has the nodes of one Redis record their traces under one key, so that their ids compare."""

import asyncio
import logging
import time

from kvstore.core.errors import AccessError, UnavailableError
from kvstore.core.tiers import Board
from kvstore.node.recorder import Recorder
from kvstore.node.records import TRACE_KEYS, TraceKey, read_records

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


async def keep_trace_key_shared(recorder: Recorder, board: Board) -> None:
    """The oldest key wins. Any node that knows it puts it back if Redis loses it."""
    key = TraceKey(secret=recorder.secret.hex(), made=time.time())
    while True:
        try:
            key = await _agree(key, board)
            secret = bytes.fromhex(key.secret)
            if secret != recorder.secret and recorder.has_secret.is_set():
                log.warning(
                    "the trace now uses an older key from Redis, so its ids will not compare with"
                    " those recorded so far: trace_key_file avoids this"
                )
            recorder.secret = secret
        except AccessError as error:
            log.warning("other nodes' traces will not compare with ours: %s", error)
            return
        except UnavailableError:
            pass
        finally:
            recorder.has_secret.set()
        await asyncio.sleep(_POLL_SECONDS)


async def _agree(ours: TraceKey, board: Board) -> TraceKey:
    async def read() -> list[TraceKey]:
        return list(read_records(TraceKey, await board.read(TRACE_KEYS)).values())

    def oldest(keys: list[TraceKey]) -> TraceKey:
        return min([ours, *keys], key=lambda key: (key.made, key.secret))

    if oldest(posted := await read()) not in posted:
        await board.post(TRACE_KEYS, {repr(ours.made): ours.model_dump()})
        # Nodes that start together each find no key at first.
        posted = await read()
    return oldest(posted)
