"""Options that several commands share."""

import functools
from collections.abc import Callable
from typing import Any

import click

from kvstore.cli.output import json_option, parsed_by
from kvstore.client.admin_client import AdminClient
from kvstore.core.text import parse_duration, read_tokens

Command = Callable[..., None]

SERVICE_OPTIONS = [
    click.option(
        "--service",
        envvar="KVSTORE_SERVICE",
        metavar="ADDRESS",
        help="unix:///path or host:port. Defaults to where `kvstore serve` listens by default.",
    ),
    *(
        click.option(
            f"--{name}-file", envvar=f"KVSTORE_{name.upper()}_FILE", metavar="FILE", help=text
        )
        for name, text in (
            ("token", "A bearer token. KVSTORE_TOKEN works too."),
            ("ca", "Use TLS, and trust this CA."),
            ("cert", "A client certificate."),
            ("key", "Its private key."),
        )
    ),
    click.option("--server-name", help="The name in its certificate, if not the address's host."),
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


def with_client(command: Command) -> Command:
    """Adds the options that find the service, and passes a client as the first argument."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        with connect(options) as client:
            command(client, **options)

    return add_options(SERVICE_OPTIONS, run)


def connect(options: dict[str, Any]) -> AdminClient:
    """Takes the options that it uses out of `options`."""
    names = ("ca_file", "cert_file", "key_file", "server_name")
    tls = {name: options.pop(name) for name in names}
    token_file = options.pop("token_file")
    token = read_tokens(token_file)[0] if token_file else None
    return AdminClient(options.pop("service"), token=token, **tls)


def add_options(options: list[Any], command: Command) -> Command:
    for option in reversed(options):
        command = option(command)
    return command
