"""How long a prefetch is worth waiting for."""

import time

# Enough for a hit in host memory, even behind a busy GIL.
LEAST_WAIT = 0.025
# A slow link is given another chance after this long.
_RETRY_SECONDS = 10.0
_MEMORY = 0.8
# In a shorter prefill, the step's fixed cost hides the rate.
_MEASURABLE_TOKENS = 128


class _Rate:
    """Seconds a token, over recent samples. Long ones weigh more."""

    def __init__(self) -> None:
        self._seconds = self._tokens = self.updated = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self._seconds = _MEMORY * self._seconds + seconds
        self._tokens = _MEMORY * self._tokens + max(tokens, 1)
        self.updated = time.monotonic()

    @property
    def seconds_a_token(self) -> float:
        return self._seconds / self._tokens if self._tokens else 0.0


class Pace:
    def __init__(self, longest: float, fixed: bool) -> None:
        self.longest, self._fixed = longest, fixed
        self.prefill, self.load = _Rate(), _Rate()

    @property
    def loading_is_slower(self) -> bool:
        recent = time.monotonic() - self.load.updated < _RETRY_SECONDS
        return recent and 0 < self.prefill.seconds_a_token < self.load.seconds_a_token

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= _MEASURABLE_TOKENS:
            self.prefill.add(tokens, seconds)

    def patience(self, tokens: int) -> float:
        """As long as computing these tokens would take, unless loading has been the slower."""
        if self._fixed or not self.prefill.seconds_a_token:
            return self.longest
        if self.loading_is_slower:
            return LEAST_WAIT
        return min(max(tokens * self.prefill.seconds_a_token, LEAST_WAIT), self.longest)
