from enum import StrEnum


class Reason(StrEnum):
    """Why a prefetch ended. Whatever the reason, its ready prefix is good to use."""

    COMPLETE = "complete"
    MISS = "miss"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    CAPACITY = "capacity"
