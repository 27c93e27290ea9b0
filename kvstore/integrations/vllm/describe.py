"""One rank's tensors as layer groups, each described by all that decides its bytes."""

from dataclasses import asdict
from typing import Any

import torch
from vllm.platforms import current_platform

from kvstore.core.spec import KVSpec, LayerGroup
from kvstore.engine.checkpoint import absolute_source, describe_rope, digest_of
from kvstore.engine.groups import describe_gpu
from kvstore.integrations.vllm.identity import checkpoint_of, name_weights
from kvstore.integrations.vllm.pages import back_ends
from kvstore.integrations.vllm.settings import RELEASE, Settings
from kvstore.integrations.vllm.shapes import Shape


def describe_kv(
    vllm_config: Any,
    settings: Settings,
    shapes: list[Shape],
    layout: str,
    device: torch.device,
    tp_rank: int,
    pp_rank: int,
) -> KVSpec:
    """Layers are numbered through the groups in order, as `paged_tensors` gives them."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    names: list[str] = []
    groups = []
    gpu = None if settings.legacy_names else describe_gpu(device)
    for shape in shapes:
        groups.append(
            LayerGroup(
                layers=range(len(names), len(names) + len(shape.specs)),
                block_size=shape.block_size,
                sliding_window=shape.window,
                recurrent=shape.recurrent,
                tp_replicated=shape.replicated,
                layout=", ".join([layout, *_describe_pages(vllm_config, shape, gpu)]),
            )
        )
        names += shape.specs
    name, former = name_weights(vllm_config, settings)
    extra = _engine_settings(vllm_config) | {"layers": digest_of(names)}
    renamed = {} if settings.legacy_names else _renamed_settings(vllm_config, settings, extra)
    # A draft's path says nothing of its weights, unless they are part of the model's own.
    is_doubtful = renamed.keys() - {"draft"} or (renamed and not _drafts_itself(vllm_config))
    formerly = asdict(former) | {f"extra.{each}": extra[each] for each in renamed}
    return KVSpec(
        model=name.model,
        revision=name.revision,
        num_layers=len(names),
        dtype=model.dtype,
        tp_rank=tp_rank,
        tp_size=parallel.tensor_parallel_size,
        pp_rank=pp_rank,
        pp_size=parallel.pipeline_parallel_size,
        extra=extra | renamed,
        groups=groups,
        model_names=checkpoint_of(model, vllm_config.load_config).names(model.served_model_name),
        tokenizer=absolute_source(str(model.tokenizer or model.model)),
        formerly={} if is_doubtful else formerly,
    )


def describe_layout(kv_cache_config: Any, device: torch.device) -> str:
    layout = f"vllm {RELEASE}, {kv_cache_config.kv_cache_layout}"
    if device.type != "cpu":
        return layout
    # Its pages are packed for the instruction set.
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{layout}, {capability}, amx {torch.cpu._is_amx_tile_supported()}"


def _describe_pages(vllm_config: Any, shape: Shape, gpu: str | None) -> list[str]:
    """A back end may order a page as it likes, whatever the tensor's shape says."""
    context = vllm_config.compilation_config.static_forward_context
    modules = [context[name] for name in shape.specs if name in context]
    parts = back_ends(vllm_config, shape)
    if shape.recurrent:  # To vLLM's view, a state is only bytes.
        parts |= {f"{spec.shapes} of {spec.dtypes}" for spec in shape.specs.values()}
    elif any(spec.kv_quant_mode for spec in shape.specs.values()):
        # Scales for a whole layer are the only ones that lie outside the page.
        scales = [
            getattr(module, name).tolist()
            for module in modules
            for name in ("_k_scale", "_v_scale")
            if hasattr(module, name)
        ]
        modes = [spec.kv_quant_mode for spec in shape.specs.values()]
        parts.add(f"scales {digest_of([modes, scales])}")
    if gpu and not shape.recurrent and _is_quantized(vllm_config, shape):
        parts.add(f"{current_platform.fp8_dtype()} on {gpu}")
    return sorted(parts)


def _is_quantized(vllm_config: Any, shape: Shape) -> bool:
    """A model may quantize some pages whatever the flag says, as for a sparse index."""
    flagged = vllm_config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16")
    specs = shape.specs.values()
    return flagged or any(spec.kv_quant_mode or spec.dtype.itemsize == 1 for spec in specs)


def _engine_settings(vllm_config: Any) -> dict[str, str]:
    """Values are kept short and readable, since `kvstore why` shows them."""
    model, draft = vllm_config.model_config, vllm_config.speculative_config
    rope, depends_on_length = describe_rope(model.hf_text_config)
    dummy = vllm_config.load_config.load_format == "dummy"
    multimodal = model.multimodal_config
    settings = {
        "config": digest_of(model.hf_config.to_dict()),
        "rope": rope,
        "max_model_len": model.max_model_len if depends_on_length else None,
        "quantization": model.quantization,
        "quantization_config": getattr(model, "quantization_config", None),
        "kv_cache_dtype": vllm_config.cache_config.cache_dtype,
        "disable_sliding_window": model.disable_sliding_window,
        "dummy_weights_seed": str(model.seed) if dummy else None,
        "draft": f"{draft.method} {draft.model}" if draft and draft.method != "ngram" else None,
        "hash_lookahead": vllm_config.num_hash_lookahead_tokens,
        "mm_processor": multimodal
        and multimodal.mm_processor_kwargs
        and digest_of(multimodal.mm_processor_kwargs),
        "video_pruning": multimodal and getattr(multimodal, "video_pruning_rate", None),
    }
    return {name: str(value) for name, value in settings.items() if value}


def _drafts_itself(vllm_config: Any) -> bool:
    draft = vllm_config.speculative_config.draft_model_config
    return bool(draft.model == vllm_config.model_config.model)


def _renamed_settings(
    vllm_config: Any, settings: Settings, named: dict[str, str]
) -> dict[str, str]:
    """Those of `_engine_settings` that are named otherwise than in the first release."""
    draft, ranks = vllm_config.speculative_config, vllm_config.parallel_config.tensor_parallel_size
    renamed = {}
    if "draft" in named and not settings.revision and (own := draft.draft_model_config):
        load_config = getattr(draft, "draft_load_config", None) or vllm_config.load_config
        if content := checkpoint_of(own, load_config).fingerprint():
            renamed["draft"] = f"{draft.method} {content} {digest_of(own.hf_config.to_dict())}"
    # Each rank makes up its own part of dummy weights, so no other size has the same.
    if "dummy_weights_seed" in named and ranks > 1:
        renamed["dummy_weights_seed"] = f"{named['dummy_weights_seed']} on {ranks} ranks"
    return renamed
