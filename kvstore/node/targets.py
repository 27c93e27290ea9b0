"""Turns a caller's names and tokens into namespaces and stored keys."""

from dataclasses import replace

from kvstore.core.errors import ConflictError, NotFoundError
from kvstore.core.keys import Recipe, Span
from kvstore.core.namespace import Namespace
from kvstore.core.prompt import Prompt
from kvstore.node.engines import Target
from kvstore.node.node import Node


def engine_target(node: Node, name: str) -> Target:
    engine = node.engines.named(name)
    engine.require_whole()
    return Target(engine.namespaces, [engine])


def model_target(node: Node, model: str) -> Target:
    running = node.engines.running(model)
    engines = [engine for engine in running if engine.is_whole]
    if not engines:
        running[0].require_whole()
    if any(engine.namespaces != engines[0].namespaces for engine in engines):
        names = ", ".join(repr(engine.name) for engine in engines)
        raise ConflictError(f"{names} run {model!r} with different settings: name the engine")
    return Target(engines[0].namespaces, engines)


def namespace_target(node: Node, namespace: Namespace) -> Target:
    namespace = node.admit_namespace(namespace)
    engines = node.engines.by_name.values()
    return Target([namespace], [engine for engine in engines if engine.namespaces == [namespace]])


async def stored_namespaces(node: Node) -> list[Namespace]:
    """Those that a lower tier describes."""
    return [each for tier in node.lower.tiers for each in await tier.namespaces()]


async def find_namespace(node: Node, namespace_id: str) -> Namespace:
    if held := node.host.namespaces.get(namespace_id):
        return held
    for tier in node.lower.tiers:
        for namespace in await tier.namespaces():
            if namespace.id == namespace_id:
                return namespace
    raise NotFoundError(f"there is no namespace {namespace_id!r}: see `kvstore namespaces`")


async def resolve(node: Node, target: Target, prompt: Prompt) -> tuple[Prompt, Span]:
    """Check a caller's prompt. Returns it with its keys and revision filled in, and its span."""
    return await hash_prompt(node, target.recipe, check_prompt(node, target, prompt))


def check_prompt(node: Node, target: Target, prompt: Prompt) -> Prompt:
    """Returns it with its adapter's revision."""
    recipe = target.recipe
    if prompt.keys:
        if prompt.token_ids or prompt.salt or prompt.media:
            raise ValueError("keys cover the tokens, salt and media already: send one or the other")
        node.check_request(len(prompt.keys), prompt.salted or bool(prompt.tenant))
        recipe.check(prompt.keys)
    else:
        if "extra.hash_lookahead" in target.namespaces[0].fields:
            raise ConflictError(
                "this engine's keys also cover its draft model's lookahead: send keys"
            )
        node.check_request(len(prompt.token_ids) // recipe.block_size, bool(prompt.salt))
        if sum(length for _, _, length in prompt.media) > len(prompt.token_ids) + (1 << 20):
            raise ValueError("the media's lengths add up to far more than the prompt's")
    return with_revision(target, prompt)


def with_revision(target: Target, prompt: Prompt) -> Prompt:
    if not prompt.lora:
        return prompt
    name, path, revision = prompt.lora
    for engine in target.engines:
        revision = revision or engine.adapters.get((name, path), "")
    if not revision:
        paths = {at for engine in target.engines for known, at in engine.adapters if known == name}
        advice = f"its path is {min(paths)!r}" if paths else "load it, or give its revision"
        raise NotFoundError(f"no engine here has used adapter {name!r} at {path!r} yet: {advice}")
    return replace(prompt, lora=(name, path, revision))


async def hash_prompt(node: Node, recipe: Recipe, prompt: Prompt) -> tuple[Prompt, Span]:
    if prompt.keys:
        return prompt, prompt.span()
    keys = await node.hasher.begin(recipe, prompt)
    await node.hasher.extend(keys, keys.total)
    return replace(prompt, keys=keys.own, salted=bool(prompt.salt)), keys.span
