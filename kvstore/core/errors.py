"""The errors that callers can catch. A bad argument is a plain ValueError or TypeError."""


class KVStoreError(Exception):
    """The base of every error below."""


class ConfigError(KVStoreError, ValueError):
    """A setting is unknown, malformed or impossible."""


class CapacityError(KVStoreError):
    """The device pool has too few blocks, or a cache is too short for a prompt, `in_tokens`.

    Nothing was changed.
    """

    def __init__(self, requested: int, available: int, total: int, in_tokens: bool = False) -> None:
        super().__init__(requested, available, total, in_tokens)
        self.in_tokens = in_tokens
        self.requested = requested
        self.available = available
        self.total = total

    def __str__(self) -> str:
        if self.in_tokens:
            return (
                f"{self.requested} tokens do not fit a KV cache with room for {self.available}:"
                " give fewer, or make the cache larger"
            )
        return (
            f"{self.requested} device blocks were asked for, but {self.available} of {self.total}"
            " are available: release a lease, or make the pool larger"
        )


class NotFoundError(KVStoreError, LookupError):
    """The service knows no engine, model, namespace or prefetch of that name."""


class UnavailableError(KVStoreError):
    """The service, its disk or its Redis cannot be reached, or did not answer in time."""


class LimitError(KVStoreError):
    """A request is past one of the service's limits."""


class AccessError(KVStoreError):
    """The token is missing, wrong or too weak, or the service requires a salt."""


class ConflictError(KVStoreError):
    """A request does not fit the service's version or present state."""
