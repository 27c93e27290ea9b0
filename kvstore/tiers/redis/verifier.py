"""Reads stored values back and checks them, for `kvstore verify`."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from kvstore.tiers.redis import value
from kvstore.tiers.redis.blocks import LEAST_IN_FLIGHT, without_touching
from kvstore.tiers.redis.resp import ReplyError, Wire, command
from kvstore.tiers.redis.server import Server
from kvstore.tiers.redis.topology import Topology

# Other admin calls to the server wait for a step to end.
_BYTES_A_STEP = 64 << 20


@dataclass
class Checked:
    values: int = 0
    nbytes: int = 0
    bad_keys: list[bytes] = field(default_factory=list)


class Verifier:
    """Serves one run of `verify`. `step` blocks."""

    def __init__(self, topology: Topology, space: value.KeySpace) -> None:
        self._topology, self._space = topology, space
        self._scratch = memoryview(bytearray(value.LARGEST_BYTES))
        # A pipeline is bounded in bytes, so a value counts as the largest until its kind is known.
        self._lengths: dict[bytes, int] = {}

    def step(self, server: Server, redis_keys: Sequence[bytes]) -> Checked:
        """Check the first of these values, and as many more as fit in a step."""
        checked, unasked = Checked(), deque(redis_keys)
        in_flight: deque[tuple[bytes, int]] = deque()
        expected_bytes = 0
        with server.wire() as wire, without_touching(wire):
            while True:
                if expected_bytes <= LEAST_IN_FLIGHT // 2 and checked.nbytes < _BYTES_A_STEP:
                    requests = []
                    while unasked and expected_bytes < LEAST_IN_FLIGHT:
                        requests.append(command(b"GET", key := unasked.popleft()))
                        length = self._lengths.get(_kind(key), value.LARGEST_BYTES)
                        in_flight.append((key, length))
                        expected_bytes += length
                    if requests:
                        wire.send([b"".join(requests)])
                if not in_flight:
                    return checked
                key, length = in_flight.popleft()
                expected_bytes -= length
                self._check(server, wire, key, checked)

    def _check(self, server: Server, wire: Wire, key: bytes, checked: Checked) -> None:
        read = partial(self._read, key)
        try:
            length, is_sound = read(wire)
        except ReplyError as error:
            request = [command(b"GET", key)]
            length, is_sound = self._topology.follow(server, error, "admin", request, read)
        checked.values += 1
        checked.nbytes += length
        if not is_sound:
            checked.bad_keys.append(key)

    def _read(self, key: bytes, wire: Wire) -> tuple[int, bool]:
        """A value's length, and whether it is sound. One that has gone meanwhile is not bad."""
        if (length := wire.value_length()) is None:
            return 0, True
        if not 0 <= length <= value.LARGEST_BYTES:
            wire.skip_value(length)
            return max(length, 0), False
        wire.value_into(stored := self._scratch[:length])
        parsed = self._space.parse(key)
        assert parsed
        header, payload = stored[: value.HEADER_BYTES], stored[value.HEADER_BYTES :]
        if is_sound := value.check_header(bytes(header), *parsed, payload) is not None:
            self._lengths[_kind(key)] = length
        return length, is_sound


def _kind(redis_key: bytes) -> bytes:
    """A value's key without its block's. Sound values of one kind have one length."""
    return redis_key[: redis_key.rindex(b"{")] + redis_key[redis_key.rindex(b"}") :]
