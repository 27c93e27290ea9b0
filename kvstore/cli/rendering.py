"""Has an engine turn a chat or completion request into all that the request's keys cover."""

from contextlib import suppress
from typing import Any, NamedTuple

from kvstore.cli.engine_api import EngineApi
from kvstore.core.errors import KVStoreError, NotFoundError
from kvstore.core.keys import Media

Json = dict[str, Any]

# These can change the prompt, and /tokenize ignores them in some or all releases.
_NOT_FOR_TOKENIZE = (
    "documents",
    "reasoning_effort",
    "response_format",
    "suffix",
    "truncate_prompt_tokens",
)
_MODALITIES = ("image", "audio", "video")
_USE_PLUGIN = "start the engine with VLLM_PLUGINS=kvstore"


class Rendered(NamedTuple):
    # `token_ids`, `salt`, `lora` and `media`, as a client's calls take them.
    prompt: Json
    # Each engine behind the URL, with its service's address. Only the plugin tells them.
    services: dict[str, str]


def render(api: EngineApi, request: Json) -> Rendered:
    """Through our plugin if it is on, and otherwise through vLLM's own routes."""
    if request.get("prompt_embeds") is not None:
        raise ValueError("only the engine can make the keys of `prompt_embeds`: give --keys")
    if not request.keys() & {"messages", "prompt"}:
        raise ValueError("the request has neither `messages` nor `prompt`")
    try:
        with suppress(NotFoundError):
            reply = api.call("/v1/kvstore/render", request)
            prompt = {name: reply[name] for name in ("token_ids", "salt", "lora", "media")}
            return Rendered(prompt, dict(reply["services"]))
        return Rendered(_without_plugin(api, request), {})
    except (KeyError, TypeError, AttributeError) as error:
        raise KVStoreError(f"{api.url} does not answer as vLLM does: {error!r}") from None


def _without_plugin(api: EngineApi, request: Json) -> Json:
    cards, model = api.call("/v1/models")["data"], request.get("model")
    if model and model not in (names := [card["id"] for card in cards]):
        raise ValueError(f"the engine has no model {model!r}, only {', '.join(names)}")
    adapters = {card["id"]: card["root"] for card in cards if card.get("parent")}
    try:
        token_ids, media = _from_render_route(api, request)
    except NotFoundError:
        token_ids, media = _from_tokenize(api, request), []
    lora = (model, adapters[model]) if model and model in adapters else None
    # vLLM may add an adapter's name to an image's hash, or pick an adapter by the modality.
    if media and (lora or adapters.keys() & _MODALITIES):
        raise ValueError(f"vLLM does not report the keys of media with an adapter: {_USE_PLUGIN}")
    return {"token_ids": token_ids, "salt": request.get("cache_salt"), "lora": lora, "media": media}


def _from_render_route(api: EngineApi, request: Json) -> tuple[list[int], list[Media]]:
    """vLLM has these routes with --enable-scale-out."""
    if "messages" in request:
        reply = api.call("/v1/chat/completions/render", request | {"mm_payload": "none"})
    else:
        reply = _only(api.call("/v1/completions/render", request))
    features = reply.get("features") or {"mm_hashes": {}}
    return reply["token_ids"], [
        (digest, place["offset"], place["length"])
        for modality, digests in features["mm_hashes"].items()
        for digest, place in zip(digests, features["mm_placeholders"][modality], strict=True)
    ]


def _from_tokenize(api: EngineApi, request: Json) -> Any:
    if missed := _missed_by_tokenize(request):
        raise ValueError(f"/tokenize does not give the keys of `{missed[0]}`: {_USE_PLUGIN}")
    if not isinstance(request.get("cache_salt") or "", str):
        raise ValueError("the request's `cache_salt` is not a string")
    if "messages" not in request:
        prompt = request["prompt"]
        if isinstance(prompt, list) and not is_token_ids(prompt):
            prompt = _only(prompt)
        if is_token_ids(prompt):
            return prompt
        request = request | {"prompt": prompt}
    return api.call("/tokenize", request)["tokens"]


def _missed_by_tokenize(request: Json) -> list[str]:
    """The fields and kinds of content that could make a hit look like a miss."""
    missed = [name for name in _NOT_FOR_TOKENIZE if request.get(name) is not None]
    if request.get("tools") and request.get("tool_choice", "auto") != "auto":
        missed.append("tool_choice")
    if any("prompt_token_ids" in each for each in _objects([request.get("kv_transfer_params")])):
        missed.append("kv_transfer_params.prompt_token_ids")
    for message in _objects(request.get("messages")):
        # Only the chat route reads this older name of `reasoning`.
        if message.get("reasoning_content"):
            missed.append("reasoning_content")
        # A part may leave its type out, and then has a field of that name.
        for part in _objects(message.get("content")):
            kinds = str(part.get("type")), *part
            missed += [k for k in kinds if any(word in k for word in (*_MODALITIES, "embeds"))]
    return missed


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _objects(items: Any) -> list[Json]:
    """Anything else is for the engine to refuse."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _only(prompts: list[Any]) -> Any:
    if len(prompts) != 1:
        raise ValueError(f"the request has a batch of {len(prompts)} prompts: give one")
    return prompts[0]
