"""The public names, arguments, flags and settings are kept for good.

`python tests/test_surface.py` prints today's. A line of the snapshot may gain optional arguments,
and new lines may join it. Nothing else in it may change.
"""

import dataclasses
import enum
import inspect
import re
from importlib import import_module
from pathlib import Path

import click

import kvstore
from kvstore.cli import cli
from kvstore.client.calls import Chain
from kvstore.config.connector import ConnectorSettings

ROOT = Path(__file__).parents[1]
# kvstore makes these, so their constructors are not public.
HANDED_OUT = r"\w*(Job|Result|Info)|Lease|Hit|Loading|Saving|BlockKeys|\w*Error"
PROTOCOLS = ("__enter__", "__aenter__", "__await__", "__getitem__", "__len__")


def signature(function):
    plain = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in plain.parameters.values()]
    text = plain.replace(parameters=parameters, return_annotation=plain.empty)
    return str(text) + " async" * inspect.iscoroutinefunction(function)


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kvstore")]
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value!r}" for each in kind)
        return
    if issubclass(kind, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in kind.__bases__)}"
    elif not re.fullmatch(HANDED_OUT, name):
        yield name + signature(kind.__init__)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    for base in ours:
        for member, value in vars(base).items():
            value = getattr(value, "__func__", value)
            if member.startswith(("_", "model_")) and member not in PROTOCOLS:
                continue
            if inspect.isfunction(value):
                yield f"{name}.{member}{signature(value)}"
            elif isinstance(value, property):
                yield f"{name}.{member}"
        assigned = re.findall(r"\bself\.([a-z]\w*)(?=.* = )(?![.(\[\w])", inspect.getsource(base))
        yield from (f"{name}.{attribute}" for attribute in assigned)


def surface():
    for module in (kvstore, import_module("kvstore.integrations.transformers")):
        for name in module.__all__:
            value = getattr(module, name)
            lines = members(name, value) if inspect.isclass(value) else [name + signature(value)]
            yield from (f"{module.__name__}.{line}" for line in lines)
    yield from (f"client argument {name}" for name in Chain.__annotations__)
    for name, field in kvstore.CacheConfig.model_fields.items():
        yield f"setting {name} = {field.default!r}"
    for name, field in ConnectorSettings.model_fields.items():
        if name not in kvstore.CacheConfig.model_fields:
            yield f"vllm setting {name} = {field.default!r}"
    context = click.Context(cli)
    for name in cli.list_commands(context):
        options = (option for each in cli.get_command(context, name).params for option in each.opts)
        yield from (f"command {name} {option}" for option in options)


def test_the_public_surface_is_the_snapshots():
    snapshot = (ROOT / "tests/data/public_surface.txt").read_text().splitlines()
    assert sorted(set(surface())) == snapshot


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
