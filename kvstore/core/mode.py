from enum import StrEnum


class Mode(StrEnum):
    """What the cache is allowed to do."""

    ON = "on"
    READ_ONLY = "read-only"
    OFF = "off"
