"""Where a service listens: `unix:///path` or `host:port`."""

import ipaddress
import os
import re
from dataclasses import dataclass

_ENGINE_SUFFIX = ".arena"
# sockaddr_un holds 104 bytes on macOS and 108 on Linux, with the final zero.
MAX_SOCKET_PATH = 103 - len(_ENGINE_SUFFIX)


@dataclass(frozen=True)
class Address:
    path: str = ""
    host: str = ""
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> "Address":
        text = text.strip()
        if text.startswith(("unix:", "/", "./")):
            path = re.sub("^unix:(//)?", "", text)
            if not path or len(os.fsencode(os.path.abspath(path))) > MAX_SOCKET_PATH:
                raise ValueError(f"a socket's path has 1 to {MAX_SOCKET_PATH} bytes: {text!r}")
            return cls(path=os.path.abspath(path))
        match = re.fullmatch(r"(?:tcp://)?(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", text)
        if not match or int(match[2]) > 65535:
            raise ValueError(f"{text!r} is not an address: write unix:///path or host:port")
        return cls(host=match[1], port=int(match[2]))

    def __str__(self) -> str:
        return f"unix://{self.path}" if self.path else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        if self.path or self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return False

    @property
    def engine_socket(self) -> str:
        """The socket beside this one, on which engines get the arena."""
        return self.path + _ENGINE_SUFFIX


def default_address() -> str:
    directory = os.environ.get("XDG_RUNTIME_DIR") or "/tmp"
    return f"unix://{directory}/kvstore-{os.getuid()}/kvstore.sock"
