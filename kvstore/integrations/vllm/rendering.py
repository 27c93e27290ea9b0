"""A chat or completion request as the prompt that the engine would hash, in vLLM's API server."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse


class RefusedError(Exception):
    """Carries an error that vLLM has already put in its own shape."""

    def __init__(self, response: Any) -> None:
        self.response = response


async def render_prompt(state: Any, body: dict[str, Any]) -> dict[str, Any]:
    """`token_ids`, `salt`, `lora` and `media`, as a client's calls take them."""
    request, serving, renderer = _parse(body), state.serving_tokenization, state.online_renderer
    is_chat = isinstance(request, ChatCompletionRequest)
    _checked(await serving._check_model(request))
    lora = serving._maybe_get_adapters(request, supports_default_mm_loras=is_chat)
    # The engine never gets this request. If its media entered the API server's cache of what the
    # engine has been sent, the real request would then go without them.
    if is_chat:
        _, prompts = _checked(await renderer.render_chat(request, skip_mm_cache=True))
    else:
        prompts = _checked(await renderer.render_completion(request, skip_mm_cache=True))
    if len(prompts) != 1:
        raise ValueError(f"the request has a batch of {len(prompts)} prompts: give one")
    (prompt,) = prompts
    if prompt["type"] not in ("token", "multimodal"):
        raise ValueError("kvstore takes neither `prompt_embeds` nor an encoder's prompt here")
    identify = state.engine_client.input_processor._get_mm_identifier
    return {
        "token_ids": prompt["prompt_token_ids"],
        "salt": prompt.get("cache_salt"),
        "lora": lora and (lora.lora_name, lora.lora_path),
        "media": [
            (identify(digest, lora), place.offset, place.length)
            for modality, places in prompt.get("mm_placeholders", {}).items()
            for digest, place in zip(prompt["mm_hashes"][modality], places, strict=True)
        ],
    }


def _parse(body: dict[str, Any]) -> Any:
    if not body.keys() & {"messages", "prompt", "prompt_embeds"}:
        raise ValueError("give a chat request, with `messages`, or a completion's, with `prompt`")
    kind = ChatCompletionRequest if "messages" in body else CompletionRequest
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_url=False)) from None


def _checked(result: Any) -> Any:
    if isinstance(result, ErrorResponse):
        raise RefusedError(result)
    return result
