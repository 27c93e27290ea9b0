"""The options that name a prompt, and the engines that it is for."""

import functools
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

from kvstore.cli.engine_api import EngineApi
from kvstore.cli.fleet import Node, NotHereError
from kvstore.cli.options import SERVICE_OPTIONS, Command, add_options, connect
from kvstore.cli.rendering import is_token_ids, render
from kvstore.cli.salts import read_salt, salt_file_option
from kvstore.client.admin_client import AdminClient
from kvstore.core.address import Address
from kvstore.core.hub import hub_id_of
from kvstore.core.tenants import tenant_id
from kvstore.core.text import decode, read_text, read_tokens, suggest, without_comments

_TARGETS = ("engine", "model", "namespace")
_KINDS = ("request", "tokens", "keys", "text")
# So that nodes that are asked at once load a tokenizer only once.
_loading = threading.Lock()
_PROMPT_OPTIONS = [
    click.option(
        "--engine",
        metavar="NAME",
        help="The engine that the prompt is for. Not needed if only one is attached.",
    ),
    click.option(
        "--model", metavar="NAME", help="The model that the prompt is for, instead of --engine."
    ),
    click.option(
        "--namespace", metavar="ID", help="The namespace to look in, instead of --engine."
    ),
    click.option(
        "--request",
        metavar="JSON",
        help="The prompt as the body of a chat or completion request. Needs --engine-url.",
    ),
    click.option(
        "--request-file", metavar="FILE", help="Read --request from a file, or - for stdin."
    ),
    click.option(
        "--engine-url", metavar="URL", help="The vLLM server that turns --request into tokens."
    ),
    click.option(
        "--api-key-file",
        metavar="FILE",
        help="A file with the vLLM server's API key. Defaults to $VLLM_API_KEY.",
    ),
    click.option(
        "--tokens",
        metavar="IDS",
        help="The prompt as token ids: separated by commas or spaces, a JSON list, or the reply"
        " of vLLM's /tokenize.",
    ),
    click.option(
        "--tokens-file", metavar="FILE", help="Read --tokens from a file, or - for stdin."
    ),
    click.option(
        "--keys",
        metavar="HEX",
        help="The prompt as block keys in hex, separated by commas or spaces.",
    ),
    click.option("--keys-file", metavar="FILE", help="Read --keys from a file, or - for stdin."),
    click.option(
        "--text",
        help="The prompt as text, exactly as the engine sees it, including the chat template.",
    ),
    click.option("--text-file", metavar="FILE", help="Read --text from a file, or - for stdin."),
    click.option(
        "--tokenizer",
        metavar="MODEL",
        help="The name or folder of the tokenizer for --text. Defaults to the engine's.",
    ),
    click.option(
        "--salt",
        help="The request's cache salt. With --keys, the salt that the keys were made with.",
    ),
    salt_file_option,
    click.option(
        "--lora",
        nargs=2,
        metavar="NAME PATH",
        help="The name and path of the request's LoRA adapter.",
    ),
]


class GivenPrompt(NamedTuple):
    # The arguments of a client's call.
    chain: dict[str, Any]
    # Turns token ids back into text, if the options name an engine or a tokenizer that can.
    detokenize: Callable[[list[int]], str] | None


# The engine, and so the tokenizer, may differ by node.
PromptOn = Callable[[Node], GivenPrompt]


def with_prompt(command: Command) -> Command:
    """Adds the options that find the services and name a prompt. Passes a Fleet and a PromptOn."""

    @functools.wraps(command)
    def run(tokenizer: str | None, salt_file: str | None, **options: Any) -> None:
        chain = {name: options.pop(name) for name in (*_TARGETS, "salt", "lora")}
        if salt_file == "-" and any(options[f"{kind}_file"] == "-" for kind in _KINDS):
            raise click.UsageError("stdin can hold the prompt or the salt, but not both")
        chain["salt"] = read_salt(chain["salt"], salt_file)
        (option, text), api = _read_prompt(options), _engine_api(options)
        if option.startswith("--request"):
            engine_service = _add_request(chain, _json_object(text, option), api)
            if engine_service and not any(options["service"]):
                options["service"] = (engine_service,)
        elif option.startswith("--keys"):
            keys = _items(text, option, r"(?:0x)?((?:[0-9a-f]{32}){1,2})", "a key in hex")
            chain |= {"token_ids": None, "keys": list(map(bytes.fromhex, keys))}
            if salt := chain.pop("salt"):
                chain["tenant"] = tenant_id(salt)
        elif option.startswith("--tokens"):
            chain["token_ids"] = _token_ids(text, option)

        def prompt_on(node: Node) -> GivenPrompt:
            there, source = chain.copy(), tokenizer
            if not fleet.is_one_node:
                _require_target(node.status["engines"], there)
            if all(there[name] is None for name in _TARGETS):
                there["engine"] = _only_engine(node.client)
            if option.startswith("--text"):
                source = source or _tokenizer_of(node.client, there)
                with _loading:
                    there["token_ids"] = list(_load_tokenizer(source).encode(text).ids)
            local = functools.partial(_detokenize, source) if source else None
            return GivenPrompt(there, api.detokenize if api else local)

        with connect(options) as fleet:
            command(fleet, prompt_on, **options)

    return add_options([*SERVICE_OPTIONS, *_PROMPT_OPTIONS], run)


def _require_target(engines: list[dict[str, Any]], chain: dict[str, Any]) -> None:
    """Of a node among many, which need not all run the same engines."""
    names = [engine["name"] for engine in engines]
    models = [name for engine in engines for name in (engine["model"], *engine["model_names"])]
    if (engine := chain["engine"]) and engine not in names:
        raise NotHereError(f"no engine named {engine!r} is attached{suggest(engine, names)}")
    if (model := chain["model"]) and model not in models:
        raise NotHereError(f"no engine runs {model!r}{suggest(model, models)}")
    if not engines and all(chain[name] is None for name in _TARGETS):
        raise NotHereError("no engine is attached")


def _read_prompt(options: dict[str, Any]) -> tuple[str, str]:
    """The one option that holds the prompt, and its text."""
    given = {}
    for kind in _KINDS:
        if (inline := options.pop(kind)) is not None:
            given[f"--{kind}"] = inline
        if (path := options.pop(f"{kind}_file")) is not None:
            given[f"--{kind}-file"] = (
                decode(sys.stdin.buffer.read(), "stdin") if path == "-" else read_text(path)
            )
    if len(given) != 1:
        raise click.UsageError(
            "give one of --request, --tokens, --keys or --text as the prompt, or read it from a"
            " file with an option such as --tokens-file"
        )
    return given.popitem()


def _engine_api(options: dict[str, Any]) -> EngineApi | None:
    url, key_file = options.pop("engine_url"), options.pop("api_key_file")
    key = read_tokens(key_file)[0] if key_file else os.environ.get("VLLM_API_KEY")
    return EngineApi(url, key) if url else None


def _add_request(
    chain: dict[str, Any], request: dict[str, Any], api: EngineApi | None
) -> str | None:
    """Gives the socket of the engine's service, if the engine names one on this machine."""
    if not api:
        raise click.UsageError(
            "a request needs --engine-url: only its engine can turn it into tokens"
        )
    if chain["salt"] or chain["lora"]:
        raise click.UsageError(
            "a request carries its own salt and adapter, in `cache_salt` and `model`: drop --salt"
            " and --lora"
        )
    prompt, services = render(api, request)
    chain |= prompt
    if services and all(chain[name] is None for name in _TARGETS):
        if len(services) > 1:
            raise click.UsageError(f"give --engine: {api.url} has {', '.join(services)}")
        (chain["engine"],) = services
    service = services.get(chain["engine"])
    # Never a host and port, or a server could send our token wherever it liked.
    return service if service and Path(Address.parse(service).path).is_socket() else None


def _json_object(text: str, option: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        tip = ": a file goes in --request-file" if option == "--request" else ""
        raise ValueError(f"{option}, line {error.lineno}: not JSON ({error.msg}){tip}") from None
    except RecursionError:
        raise ValueError(f"{option} is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"{option} is not one JSON object")
    return value


def _token_ids(text: str, option: str) -> Any:
    if not text.lstrip().startswith("{"):
        return list(map(int, _items(text, option, r"([0-9]+)", "a token id")))
    reply = _json_object(text, option)
    if not is_token_ids(reply.get("tokens")):
        advice = ": give a request as --request" if reply.keys() & {"messages", "prompt"} else ""
        raise ValueError(f"{option} has no integers in `tokens`, unlike /tokenize's reply{advice}")
    return reply["tokens"]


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
        raise click.UsageError(
            f"give --engine, --model or --namespace: the attached engines are {', '.join(names)}"
            if names
            else "no engine is attached: give --namespace, with an id from `kvstore namespaces`"
        )
    return names[0]


def _tokenizer_of(client: AdminClient, chain: dict[str, Any]) -> str:
    """The one that the engine names, or else that of the model's name."""
    known = []
    for engine in client.engines():
        known += (names := [engine.model, *engine.model_names])
        is_named = chain["engine"] == engine.name or chain["model"] in names
        if is_named or chain["namespace"] in engine.namespace_ids:
            source = engine.tokenizer or engine.model
            # The engine's copy of a hub model may be in another container.
            return (not os.path.exists(source) and hub_id_of(Path(source))) or source
    if model := chain["model"]:
        raise ValueError(f"no engine runs {model!r}{suggest(model, known)}")
    models = []
    if chain["namespace"]:
        listed = client.namespaces()["namespaces"]
        models = [each["fields"]["model"] for each in listed if each["id"] == chain["namespace"]]
    if not models:
        kind = "engine" if chain["engine"] else "namespace"
        raise NotHereError(f"the service knows no {kind} {chain[kind]!r}")
    return str(models[0])


def _detokenize(model: str, token_ids: list[int]) -> str:
    return str(_load_tokenizer(model).decode(token_ids, skip_special_tokens=False))


@functools.cache
def _load_tokenizer(model: str) -> Any:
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
    return tokenizer
