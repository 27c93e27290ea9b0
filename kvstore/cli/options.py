"""Options that several commands share."""

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvstore.cli.output import json_option, parsed_by
from kvstore.client.admin_client import AdminClient
from kvstore.core.text import decode, parse_duration, read_text, read_tokens, without_comments

Command = Callable[..., None]

_SERVICE_OPTIONS = [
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
_PROMPT_OPTIONS = [
    click.option("--engine", help="An attached engine. Not needed if there is only one."),
    click.option("--model", help="The engines that run this model."),
    click.option("--namespace", metavar="ID", help="One namespace."),
    click.option("--tokens", metavar="IDS", help="Token ids, with commas or spaces, or as JSON."),
    click.option("--tokens-file", metavar="FILE", help="The same from a file, or - for stdin."),
    click.option("--keys", metavar="HEX", help="Block keys, in the same forms."),
    click.option("--keys-file", metavar="FILE"),
    click.option("--text", help="Text, exactly as the engine sees it, chat template included."),
    click.option("--text-file", metavar="FILE"),
    click.option("--tokenizer", metavar="MODEL", help="For text. Defaults to the target's model."),
    click.option(
        "--salt", help="The request's cache salt. With keys, the one they were made with."
    ),
    click.option("--lora", nargs=2, metavar="NAME PATH", help="The request's adapter."),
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
    def run(service: str | None, token_file: str | None, **options: Any) -> None:
        names = ("ca_file", "cert_file", "key_file", "server_name")
        tls = {name: options.pop(name) for name in names}
        token = read_tokens(token_file)[0] if token_file else None
        with AdminClient(service, token=token, **tls) as client:
            command(client, **options)

    return _add(_SERVICE_OPTIONS, run)


def with_prompt(command: Command) -> Command:
    """Adds the options that name a chain, and passes it as the argument after the client."""

    @functools.wraps(command)
    def run(client: AdminClient, tokenizer: str | None, **options: Any) -> None:
        chain = {
            name: options.pop(name) for name in ("engine", "model", "namespace", "salt", "lora")
        }
        given = {}
        for kind in ("tokens", "keys", "text"):
            if (inline := options.pop(kind)) is not None:
                given[f"--{kind}"] = inline
            if (path := options.pop(f"{kind}_file")) is not None:
                piped = path == "-"
                given[f"--{kind}-file"] = (
                    decode(sys.stdin.buffer.read(), "stdin") if piped else read_text(path)
                )
        if len(given) != 1:
            raise click.UsageError("give one of --tokens, --keys and --text, or its -file form")
        ((option, text),) = given.items()
        if all(chain[name] is None for name in ("engine", "model", "namespace")):
            chain["engine"] = _only_engine(client)
        if option.startswith("--keys"):
            keys = _items(text, option, r"(?:0x)?((?:[0-9a-f]{32}){1,2})", "a key in hex")
            chain |= {"token_ids": None, "keys": list(map(bytes.fromhex, keys))}
            chain["salted"] = bool(chain.pop("salt"))
        elif option.startswith("--tokens"):
            chain["token_ids"] = list(map(int, _items(text, option, r"([0-9]+)", "a token id")))
        else:
            chain["token_ids"] = _tokenize(text, tokenizer or _model_of(client, chain))
        command(client, chain, **options)

    return with_client(_add(_PROMPT_OPTIONS, run))


def _add(options: list[Any], command: Command) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def _items(text: str, option: str, pattern: str, expected: str) -> list[str]:
    items, lines = [], without_comments(text.lower())
    if re.search(r"\[\s*\[.*\]\s*,\s*\[", " ".join(lines)):
        raise ValueError(f"{option} has a batch of several prompts: give one")
    for number, line in enumerate(lines, 1):
        for word in re.findall(r"""[^\s,;\[\]"']+""", line):
            if not (match := re.fullmatch(pattern, word)):
                raise ValueError(f"{option}, line {number}: {word[:80]!r} is not {expected}")
            items.append(match[1])
    if not items:
        raise ValueError(f"{option} is empty")
    return items


def _only_engine(client: AdminClient) -> str:
    names = [engine.name for engine in client.engines()]
    if len(names) != 1:
        attached = ", ".join(names) or "none"
        raise click.UsageError(f"give --engine, --model or --namespace (engines: {attached})")
    return names[0]


def _model_of(client: AdminClient, chain: dict[str, Any]) -> str:
    if chain["namespace"]:
        listed = client.namespaces()["namespaces"]
        models = [each["fields"]["model"] for each in listed if each["id"] == chain["namespace"]]
    else:
        models = [each.model for each in client.engines() if each.name == chain["engine"]]
    if not (chain["model"] or models):
        raise ValueError(f"the service knows no {chain['engine'] or chain['namespace']!r}")
    return str(chain["model"] or models[0])


def _tokenize(text: str, model: str) -> list[int]:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ValueError(
            "--text needs the `tokenizers` package: install it, or use --tokens"
        ) from None
    local = Path(model) / "tokenizer.json" if Path(model).is_dir() else Path(model)
    try:
        tokenizer = (
            Tokenizer.from_file(str(local)) if local.is_file() else Tokenizer.from_pretrained(model)
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"no tokenizer for {model!r} ({cause}): give --tokenizer") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return list(tokenizer.encode(text).ids)
