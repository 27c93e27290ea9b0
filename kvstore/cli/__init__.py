"""The `kvstore` command. A subcommand's module is imported only when it runs."""

import os
import sys
from importlib import import_module

import click

from kvstore.core.errors import KVStoreError
from kvstore.core.text import printable
from kvstore.core.version import __version__

# Name: (module, summary). The summaries are here so that --help imports nothing.
_COMMANDS = {
    "serve": ("serve", "Run the node service."),
    "status": ("status", "Show hit rates, memory use, engines and health."),
    "top": ("status", "Watch hit rates and throughput live."),
    "namespaces": ("namespaces", "List what is cached, by model and KV layout."),
    "lookup": ("prompts", "Count a prompt's stored blocks."),
    "prefetch": ("prompts", "Load a prompt's blocks into host memory or a GPU."),
    "why": ("prompts", "Explain why a prompt missed."),
    "pin": ("pins", "Keep a prompt in host memory for a time."),
    "unpin": ("pins", "Release a pinned prompt."),
    "clear": ("clear", "Delete cached blocks, by namespace and tier."),
    "erase": ("tenants", "Remove a tenant's blocks from Redis and from every node."),
    "tenant": ("tenants", "Print the tenant id for a cache salt."),
    "mode": ("manage", "Turn the cache on or off, or make it read-only."),
    "weights": ("manage", "Name an engine's new weights, so it shares blocks again."),
    "verify": ("manage", "Check the checksums on disk and in Redis."),
    "doctor": ("doctor", "Check the settings, the memory limit, the disk and Redis."),
    "calibrate": ("calibrate", "Measure a model's KV scales, for storing KV in 8 bits."),
    "plan": ("plan", "Size host memory, the disk and Redis from a trace."),
    "demo": ("try_out", "Watch a real model reuse its KV from a disk and from Redis."),
    "bench": ("try_out", "Time saves, loads and lookups on this machine."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _ = _COMMANDS[cmd_name]
        command: click.Command = getattr(import_module(f"{__name__}.{module}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kvstore")
def cli() -> None:
    """A tiered KV cache for LLM inference.

    Start the service on a machine with `kvstore serve`. Most other commands talk to that service.
    `kvstore COMMAND --help` lists a command's options.
    """


def main() -> None:
    # gRPC would add lines of its own to our one-line errors.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        sys.exit(cli(prog_name="kvstore", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(" ".join(error.format_message().split()), error.exit_code)
    except click.Abort:
        _fail("stopped", 1)
    except (KVStoreError, ValueError, OSError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> None:
    click.echo(f"error: {printable(message)}", err=True)
    sys.exit(status)
