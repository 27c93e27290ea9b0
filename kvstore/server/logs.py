"""The service's log: one line a record, plain or JSON."""

import json
import logging
from datetime import UTC, datetime

from kvstore.core.text import printable


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            entry = {"time": when, "level": level, "logger": record.name, "message": message}
            return json.dumps(entry | ({"traceback": trace} if trace else {}))
        return f"{when} kvstore {level}: {printable(message)}\n{trace}".rstrip()


def configure_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("kvstore", "kvstore_workers"):
        logging.getLogger(package).setLevel(level.upper())
