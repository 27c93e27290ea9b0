"""The manual's SGLang command, on a real server."""

from support.manual import commands_of
from support.servers import wait_until

from .conftest import prompt


def test_it_saves_a_prompt_to_redis(start, models, redis):
    model = models()
    (arguments,) = commands_of("python -m sglang.launch_server")
    for theirs, ours in {
        "$MODEL": model.path,
        "redis://cache": redis.url,
        "32GiB": "64MiB",
    }.items():
        assert theirs in " ".join(arguments)
        arguments = [each.replace(theirs, str(ours)) for each in arguments]
    start(model, *arguments).generate(prompt(3 * 64 + 1))
    wait_until(lambda: len(redis.first_parts()) == 3)
