"""Our log lines in vLLM's processes, where only the logger `vllm` has a handler by default."""

import copy
import logging
import sys

_PACKAGES = ("kvstore", "kvstore_workers", "kvstore_kernels")
_PLAIN = logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%m-%d %H:%M:%S")


class _AsVllm(logging.Handler):
    """It decides for each line, since logging may be configured after we are loaded."""

    def emit(self, record: logging.LogRecord) -> None:
        if _has_other_handlers(logging.getLogger(record.name)):
            return
        try:
            record, text = copy.copy(record), record.getMessage()
            # vLLM's format names only the file, and it has a scheduler.py too.
            record.msg, record.args = text if text.startswith("kvstore") else f"kvstore: {text}", ()
            if (theirs := logging.getLogger("vllm")).handlers:
                theirs.handle(record)
            else:
                print(_PLAIN.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


_HANDLER = _AsVllm()


def log_as_vllm_does() -> None:
    """Use vLLM's format, stream and level, unless the user's own handlers get our lines."""
    for logger in map(logging.getLogger, _PACKAGES):
        if not _has_other_handlers(logger):
            logger.addHandler(_HANDLER)
            logger.setLevel(logger.level or logging.getLogger("vllm").level)


def _has_other_handlers(logger: logging.Logger) -> bool:
    if any(handler is not _HANDLER for handler in logger.handlers):
        return True
    return bool(logger.propagate and logger.parent and _has_other_handlers(logger.parent))
