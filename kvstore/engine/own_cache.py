"""Passes erasures on to a `TensorStore`'s engine, which alone can reach its cache."""

import logging
import threading
import traceback
from collections.abc import Callable
from functools import partial

from kvstore.client.link import Listener
from kvstore.core.session import Forget, Forgotten
from kvstore.core.tenants import tenant_of
from kvstore.engine.core import Core
from kvstore.engine.erasures import Erased, Erasures
from kvstore.engine.running_saves import RunningSaves

log = logging.getLogger(__name__)

# It is given a test for a salt, and may say how many blocks it dropped.
OnForget = Callable[[Callable[[str | None], bool]], int | None]


class OwnCache:
    def __init__(self, core: Core, saves: RunningSaves, on_forget: OnForget | None) -> None:
        self._core, self._saves, self._on_forget = core, saves, on_forget
        # Those that the engine has carried out. One that it failed at comes again.
        self._carried_out, self._one_at_a_time = Erasures(), threading.Lock()
        self._under_way: list[Erased] = []

    def is_forgetting(self, tenant: bytes) -> bool:
        """Then the engine may still offer KV from before. It needs the core's lock."""
        return any(erased.covers(tenant) for erased in self._under_way)

    def forget(self, what: Forget, tell: Callable[[Forgotten], None]) -> None:
        core = self._core
        with core.lock:
            if new := core.erasures.see(what):
                core.erasures.begin_epoch(new)
            if not (on_forget := self._on_forget):
                self._saves.stop(new, partial(Listener().forget, what, tell))
                return
            self._under_way.append(erased := self._carried_out.unseen(what))
            self._saves.stop(erased)

        def run() -> None:
            answer = self._ask_engine(on_forget, what)
            with core.lock:
                self._under_way.remove(erased)
                self._saves.stop(erased, partial(tell, answer))

        # The engine may well wait for its own lock, which the link's thread must not.
        threading.Thread(target=run, name="kvstore-forget", daemon=True).start()

    def _ask_engine(self, on_forget: OnForget, what: Forget) -> Forgotten:
        with self._one_at_a_time:
            if not (erased := self._carried_out.unseen(what)):
                return Forgotten()
            try:
                blocks = max(int(on_forget(lambda salt: erased.covers(tenant_of(salt))) or 0), 0)
            except Exception as error:
                # Without its text, which may have a salt in it.
                name, where = type(error).__name__, traceback.format_tb(error.__traceback__)
                log.error("on_forget raised %s, so blocks may be left:\n%s", name, "".join(where))
                return Forgotten(refusal=f"raised {name} in its on_forget")
            self._carried_out.see(what)
            return Forgotten(blocks)
