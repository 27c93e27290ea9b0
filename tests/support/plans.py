"""Runs `kvstore plan` in this process."""

import json

from click.testing import CliRunner

from kvstore.cli import cli

# 1 MiB a block of 512 tokens.
SHAPE = ("--layers", 4, "--kv-heads", 2, "--head-dim", 64)


def plan(*arguments):
    return json.loads(_output(*arguments, "--json"))


def shown(*arguments):
    return " ".join(_output(*arguments).split())


def hit_rate(result, policy="lru"):
    """At the first capacity."""
    return next(each["hit_rate"] for each in result["results"] if each["policy"] == policy)


def _output(*arguments):
    done = CliRunner().invoke(cli, ["plan", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done.stdout
