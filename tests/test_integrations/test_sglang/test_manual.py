"""The manual's SGLang command."""

import argparse
import json

from sglang.srt.server_args import ServerArgs

from kvstore.integrations.sglang.settings import read_settings
from support.manual import commands_of


def test_sglang_and_the_linker_accept_it():
    (arguments,) = commands_of("python -m sglang.launch_server")
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    parsed = parser.parse_args(arguments)
    config = parsed.unified_cache_external_linker_config
    config = json.loads(config) if isinstance(config, str) else config
    assert read_settings(config["linker_extra_config"], parsed.page_size).host_memory == 32 << 30
