import json
import socket
import sys
from typing import NamedTuple

import pytest

from kvstore.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def row(self, start):
        """The one line that starts so, with single spaces."""
        lines = (" ".join(line.split()) for line in self.out.splitlines())
        (found,) = (line for line in lines if line.startswith(start))
        return found


@pytest.fixture
def run(monkeypatch, capsys):
    """The command in this process, which is faster, and sees patches. `on` lists services."""
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")

    def run(*arguments, on=()):
        services = [f"--service={getattr(each, 'address', each)}" for each in on]
        monkeypatch.setattr(sys, "argv", ["kvstore", *map(str, arguments), *services])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return Done(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def dns(monkeypatch):
    """The addresses of names under `.test`. No resolver is asked about those."""
    records, real = {}, socket.getaddrinfo

    def getaddrinfo(host, port, *arguments, **options):
        if not str(host).endswith(".test"):
            return real(host, port, *arguments, **options)
        if host not in records:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [each for ip in records[host] for each in real(ip, port, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return records


@pytest.fixture
def pair(start_service, redis):
    return [start_service(redis_url=redis.url, node_name=name) for name in ("a", "b")]
