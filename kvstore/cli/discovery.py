"""Finds the addresses behind `--service`, and which of them are worth showing as nodes."""

import ipaddress
import socket
from collections.abc import Collection, Sequence

from kvstore.core.address import Address
from kvstore.core.errors import UnavailableError


def resolve(service: Address) -> list[Address]:
    """Each IP address of a name that has several. Anything else is left for gRPC to dial."""
    if service.path or service.host == "localhost" or _is_ip(service.host):
        return [service]
    try:
        found = socket.getaddrinfo(service.host, service.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnavailableError(f"cannot find the addresses of {service} ({cause})") from None
    # Sorted, since DNS servers shuffle their answers.
    ips = sorted({ipaddress.ip_address(each[4][0]) for each in found}, key=_by_family)
    if len(ips) < 2:
        return [service]
    return [
        Address(host=f"[{ip}]" if ip.version == 6 else str(ip), port=service.port) for ip in ips
    ]


def without_spare_family(
    addresses: Sequence[Address], answered: Collection[Address]
) -> list[Address]:
    """One name's addresses, less an IP family in which its nodes do not listen.

    A dual-stack name has two addresses for each node. If none of one family answers, and the other
    family has as many, the silent ones are taken for second addresses, not for nodes that are down.
    """
    v4, v6 = ([a for a in addresses if a.host.startswith("[") == is_v6] for is_v6 in (False, True))
    for silent, other in ((v6, v4), (v4, v6)):
        if len(silent) <= len(other) and not any(address in answered for address in silent):
            return other
    return list(addresses)


def _by_family(ip: ipaddress.IPv4Address | ipaddress.IPv6Address) -> tuple[int, int]:
    return ip.version, int(ip)


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True
