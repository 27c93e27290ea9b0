"""A process that holds one object, whose methods the run calls."""

import ctypes
import gc
import logging
import multiprocessing
import os
import pkgutil
import queue
import signal
import threading
import traceback
from contextlib import suppress

from soak.ledger import Ledger
from soak.plan import PATIENCE

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Importing torch takes seconds, so engines are forked from a process that has done so.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["soak.engine", "soak.router"])


class Worker:
    """`role` names a class, which is given a Ledger and `arguments`."""

    def __init__(self, journal, name, role, *arguments):
        self.name, self._journal, self._role, self._arguments = name, journal, role, arguments
        self.start()

    def start(self):
        self._pipe, theirs = _context.Pipe()
        arguments = theirs, self._role, self._arguments
        self.process = _context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self._replies = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def ask(self, method, *arguments):
        self.tell(method, *arguments)
        return self.answer(method)

    def tell(self, method, *arguments):
        self._pipe.send((method, arguments))

    def answer(self, method):
        try:
            kind, reply = self._replies.get(timeout=PATIENCE)
        except queue.Empty:
            # A timed call has said so itself by now. This is for the others.
            if not any(hang.startswith(f"{self.name}:") for hang in self._journal.hangs):
                self._journal.record(self.name, "hang", method)
            raise AssertionError(f"{self.name} hangs in {method}") from None
        assert kind == "reply", f"{self.name} failed in {method}: {reply}"
        return reply

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()
        self._listener.join()
        self._pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def _listen(self):
        with suppress(EOFError, OSError):
            while True:
                kind, *body = self._pipe.recv()
                if kind in ("reply", "failure"):
                    self._replies.put((kind, *body))
                else:
                    self._journal.record(self.name, kind, *body)
        self._replies.put(("failure", "the process has ended"))


class _ErrorsToLedger(logging.Handler):
    """Warnings are expected under faults. An error is a bug that some thread swallowed."""

    def __init__(self, ledger):
        super().__init__(logging.ERROR)
        self._ledger = ledger

    def emit(self, record):
        self._ledger.send("error", self.format(record))


def _serve(pipe, role, arguments):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # As serving engines do: a full collection over torch's objects stops every thread.
    gc.freeze()
    # Or malloc would keep the room of the largest arrays it has freed, which looks like a leak.
    for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(setting, 4 << 20)
    ledger = Ledger(pipe)
    threading.Thread(target=ledger.keep_flushing, daemon=True).start()
    logging.getLogger().addHandler(_ErrorsToLedger(ledger))
    threading.excepthook = lambda crash: ledger.send(
        "error", "".join(traceback.format_exception(crash.exc_value))
    )
    try:
        subject = pkgutil.resolve_name(role)(ledger, *arguments)
        while True:
            method, arguments = pipe.recv()
            ledger.send("reply", getattr(subject, method)(*arguments))
    except EOFError:
        pass
    except Exception:
        ledger.send("failure", traceback.format_exc())
    finally:
        os._exit(0)
