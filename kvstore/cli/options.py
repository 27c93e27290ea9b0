"""Options that several commands share."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from kvstore.cli.fleet import Fleet
from kvstore.cli.output import json_option, parsed_by
from kvstore.core.address import default_address
from kvstore.core.text import parse_duration, read_tokens

Command = Callable[..., None]


class _WholeValue(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        """A socket's path may have spaces, at which click would split the variable."""
        return [rv]


SERVICE_OPTIONS = [
    click.option(
        "--service",
        envvar="KVSTORE_SERVICE",
        metavar="ADDRESS",
        type=_WholeValue(),
        multiple=True,
        help="The service's address: unix:///path or host:port. To reach several nodes, repeat"
        " this or give a DNS name with several addresses. Defaults to $KVSTORE_SERVICE, or"
        " else to the default socket of `kvstore serve`.",
    ),
    *(
        click.option(
            f"--{name}-file", envvar=f"KVSTORE_{name.upper()}_FILE", metavar="FILE", help=text
        )
        for name, text in (
            ("token", "A file with the bearer token for the service. Defaults to $KVSTORE_TOKEN."),
            ("ca", "Connect with TLS, and trust the CA certificate in this file."),
            ("cert", "A client certificate, for mutual TLS."),
            ("key", "The private key of the client certificate."),
        )
    ),
    click.option(
        "--server-name",
        metavar="NAME",
        help="The name to expect in the service's TLS certificate. Defaults to the host in"
        " --service.",
    ),
    json_option,
]


def duration_option(flag: str, default: str, text: str) -> Callable[[Command], Command]:
    return click.option(
        flag,
        type=parsed_by(parse_duration),
        default=default,
        show_default=True,
        metavar="TIME",
        help=text,
    )


fetch_timeout_option = duration_option(
    "--timeout", "30s", "How long to wait for the blocks to load."
)


def with_fleet(command: Command) -> Command:
    """Adds the options that find the services, and passes those as the first argument."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        with connect(options) as fleet:
            command(fleet, **options)

    return add_options(SERVICE_OPTIONS, run)


def connect(options: dict[str, Any]) -> Fleet:
    """Takes the options that it uses out of `options`."""
    names = ("ca_file", "cert_file", "key_file", "server_name")
    tls = {name: options.pop(name) for name in names}
    token_file = options.pop("token_file")
    token = read_tokens(token_file)[0] if token_file else None
    if (services := options.pop("service")) in ((), ("",)):
        services = [os.environ.get("KVSTORE_SERVICE") or default_address()]
    return Fleet(services, token=token, **tls)


def add_options(options: list[Any], command: Command) -> Command:
    for option in reversed(options):
        command = option(command)
    return command
