"""The doctor's trial of one server: our commands, our largest value and our largest pipelines."""

import re
import secrets
import time
from collections.abc import Sequence
from typing import Any

import redis

from kvstore.config import CacheConfig
from kvstore.core.checks import Check, result
from kvstore.core.reach import ceil_div
from kvstore.core.text import format_size
from kvstore.tiers.redis import value
from kvstore.tiers.redis.blocks import LEAST_IN_FLIGHT
from kvstore.tiers.redis.resp import ProtocolError, ReplyError, command
from kvstore.tiers.redis.server import FAILURES, Server
from kvstore.tiers.redis.tier import BYTES_A_SECOND, KEYS_A_CALL
from kvstore.tiers.redis.topology import Topology, is_redirect
from kvstore_workers import prefetch, write_back

_PIPELINED_VALUE = 1 << 20
# Valkey applies its output buffer limit only to a reader that asks for more while it is behind.
_STALL_SECONDS = 0.05
# The keys expire by themselves if the doctor is killed, or may not delete them.
_LIFETIME_MS = b"60000"

# Blocks are saved and loaded without these. KEY stands for a key of ours.
_ADMIN_COMMANDS: dict[str, list[Any]] = {
    "UNLINK": ["KEY:absent"],
    "GETRANGE": ["KEY", 0, 0],
    "SCAN": [0, "COUNT", 1],
    "HSET": ["KEY", "field", 1],
    "HGET": ["KEY", "field"],
    "HGETALL": ["KEY"],
    "HSCAN": ["KEY", 0],
    "HLEN": ["KEY"],
    "HDEL": ["KEY", "field"],
    "DBSIZE": [],
    "TIME": [],
    "PING": [],
}
_OPTIONAL_COMMANDS = {
    "OBJECT IDLETIME": ["KEY"],
    "MEMORY USAGE": ["KEY"],
    "CLIENT NO-TOUCH": ["OFF"],
}


def bytes_in_flight(round_trip: float) -> int:
    """The most that a connection asks for before it reads a reply."""
    values = ceil_div(LEAST_IN_FLIGHT + int(round_trip * BYTES_A_SECOND), _PIPELINED_VALUE)
    return min(values * _PIPELINED_VALUE, prefetch.BATCH_BYTES)


class Trial:
    """It uses one key of its own under our prefix, and goes past the server's breaker."""

    def __init__(self, config: CacheConfig, topology: Topology, server: Server) -> None:
        self._config, self._topology, self._server = config, topology, server
        self._prefix = value.KeySpace(config.redis_key_prefix).prefix
        name = b"doctor:%b:" % secrets.token_hex(8).encode()
        self._key = topology.tagged_for(server, self._prefix + name)
        # What is being tried, and what to do if Redis hangs up on it.
        self._step = self._remedy = ""

    def run(self, in_flight: int) -> list[Check]:
        checks = []
        try:
            self._try_block_commands()
            checks += self._try_other_commands()
            self._try_large_values(in_flight)
        except FAILURES as error:
            return [self._failure(error), *checks]
        finally:
            self._clean_up()
        finding = (
            f"{self._server.name} took values of 4 MiB, and"
            f" sent {format_size(2 * in_flight)} in one pipeline"
        )
        return [result("redis read and write", finding), *checks]

    def _try_block_commands(self) -> None:
        key, self._remedy = self._key, "See Redis's own log."
        # We send commands with several keys wherever we see no Cluster.
        keys = [key] if self._topology.is_cluster else [key, self._prefix]
        renew = (b"PEXPIRE", key, _LIFETIME_MS) if self._config.redis_ttl else (b"TOUCH", key)
        self._step = "EXISTS"
        self._send([command(b"EXISTS", *keys) * KEYS_A_CALL], KEYS_A_CALL)
        self._step = "SET"
        self._set(block := secrets.token_bytes(16))
        self._step = "GET"
        self._get(block)
        self._step = renew[0].decode()
        self._send([command(*renew) * KEYS_A_CALL], KEYS_A_CALL)

    def _try_other_commands(self) -> list[Check]:
        self._step = "the admin commands"
        name, checks = self._server.name, []
        if self._topology.is_cluster and self._refused({"ASKING": []}):
            finding = f"{name} refuses ASKING, so blocks miss while their slot moves"
            checks.append(result("redis cluster", finding, "Give this user +asking."))
        if refused := self._refused(_ADMIN_COMMANDS):
            advice = (
                f"Give this user {' '.join(f'+{each.lower()}' for each in refused)}. Without them"
                " blocks are saved and loaded, but admin commands such as `kvstore erase`,"
                " `namespaces` and fleet-wide pins may fail."
            )
            finding = f"{name} refuses {', '.join(refused)}"
            return [*checks, result("redis commands", finding, advice)]
        finding = f"{name} allows every command that kvstore needs"
        if refused := self._refused(_OPTIONAL_COMMANDS):
            finding += f", but not the optional {', '.join(refused)}"
        return [*checks, result("redis commands", finding)]

    def _try_large_values(self, in_flight: int) -> None:
        self._step = "writing values of 4 MiB"
        self._remedy = (
            "Set proto-max-bulk-len and client-query-buffer-limit to 8mb or more. If"
            " maxmemory-clients is set, raise it."
        )
        # A batch's worth, all to one key, so that a full Redis evicts little for it.
        largest = secrets.token_bytes(value.LARGEST_BYTES)
        self._set(largest, write_back.BATCH_BYTES // value.LARGEST_BYTES)
        self._step = f"reading {format_size(2 * in_flight)} in one pipeline"
        self._remedy = (
            'Set client-output-buffer-limit to "normal 0 0 0", or to 64mb or more. If'
            " maxmemory-clients is set, raise it."
        )
        self._get(largest)
        self._set(block := largest[:_PIPELINED_VALUE])
        # Twice over, or the sockets' buffers would hide a limit that real reads reach at times.
        count = in_flight // _PIPELINED_VALUE
        self._get(block, (count, count - 1, 1))

    def _send(self, requests: list[bytes], replies: int) -> None:
        with self._server.wire() as wire:
            wire.send(requests)
            for _ in range(replies):
                wire.status()

    def _set(self, block: bytes, times: int = 1) -> None:
        self._send([command(b"SET", self._key, block, b"PX", _LIFETIME_MS)] * times, times)

    def _get(self, expected: bytes, bursts: Sequence[int] = (1,)) -> None:
        """Sends so many GETs in each burst, and only then reads their replies."""
        found = bytearray(len(expected))
        with self._server.wire() as wire:
            for count in bursts:
                wire.send([command(b"GET", self._key) * count])
                if len(bursts) > 1:
                    time.sleep(_STALL_SECONDS)
            for _ in range(sum(bursts)):
                if (length := wire.value_length()) is None:
                    raise ReplyError("OOM: the value was evicted as soon as it was written")
                if length == len(expected):
                    wire.value_into(memoryview(found))
                if length != len(expected) or found != expected:
                    raise ProtocolError("the value read is not the one written")

    def _refused(self, commands: dict[str, list[Any]]) -> list[str]:
        refused = []
        for name, words in commands.items():
            arguments = (str(word).encode().replace(b"KEY", self._key) for word in words)
            try:
                self._server.client.execute_command(name, *arguments)
            except redis.exceptions.AskError:
                pass
            except redis.ResponseError as error:
                # Redis checks rights before types. So no hash is made, which would never expire.
                if "WRONGTYPE" not in str(error):
                    refused.append(name)
        return refused

    def _failure(self, error: Exception) -> Check:
        problem = self._topology.url.describe(error)
        level, code, advice = "error", problem.partition(" ")[0].rstrip(":"), self._remedy
        if code == "NOPERM":
            pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._config.redis_key_prefix)
            advice = f"Give this user ~{pattern}:* +get +set +exists +pexpire +touch."
        elif code == "READONLY":
            advice = "Point redis_url at the primary."
        elif code == "OOM":
            advice = "Raise maxmemory, and set maxmemory-policy to allkeys-lru."
        elif code in ("CROSSSLOT", "MOVED") and not self._topology.is_cluster:
            advice = "This is a Cluster: give this user +cluster|slots."
        elif code == "TRYAGAIN" or (isinstance(error, ReplyError) and is_redirect(error)):
            level, advice = "warning", "A slot is moving: run this again afterwards."
        elif problem.startswith("no answer"):
            advice = "Check Redis's load and the link's speed, or raise redis_timeout."
        finding = f"{self._step} failed at {self._server.name}: {problem}"
        return result("redis read and write", finding, advice, level)

    def _clean_up(self) -> None:
        for words in (("UNLINK", self._key), ("DEL", self._key), ("PEXPIRE", self._key, 0)):
            try:
                self._server.client.execute_command(*words)
            except redis.ResponseError:
                continue
            except FAILURES:
                pass
            return
