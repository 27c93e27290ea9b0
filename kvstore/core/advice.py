"""What a caller knows of a conversation's future."""

from dataclasses import dataclass
from enum import Enum, auto
from numbers import Real

MAX_SECONDS = 3600.0
NEVER = "never"
# Advice lapses once its caller is late by as long as it said, and by this much more.
_GRACE_SECONDS = 10.0


class Outlook(Enum):
    # It comes back in about so many seconds.
    RETURNS = auto()
    # It may come back at any time within so many seconds.
    RETAINED = auto()
    OVER = auto()


@dataclass(frozen=True)
class Advice:
    outlook: Outlook
    seconds: float = 0.0

    @property
    def lifetime(self) -> float:
        if self.outlook is Outlook.RETURNS:
            return 2 * self.seconds + _GRACE_SECONDS
        return self.seconds if self.outlook is Outlook.RETAINED else MAX_SECONDS


def read_advice(return_in: object = None, retain: object = None) -> Advice:
    """Every entry point checks its caller's values here."""
    if (return_in is None) == (retain is None):
        raise ValueError("give either return_in or retain")
    if retain is not None:
        return Advice(Outlook.RETAINED, _seconds(retain, "retain is"))
    if isinstance(return_in, str) and return_in == NEVER:
        return Advice(Outlook.OVER)
    return Advice(Outlook.RETURNS, _seconds(return_in, f'return_in is "{NEVER}" or'))


def _seconds(value: object, subject: str) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= MAX_SECONDS):  # type: ignore[operator]
        raise ValueError(
            f"{subject} a number of seconds from 0 to {MAX_SECONDS:g}, not {value!r:.100}"
        )
    return float(value)  # type: ignore[arg-type]
