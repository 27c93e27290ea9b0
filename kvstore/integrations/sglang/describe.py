"""One rank's pools as a KVSpec, described by all that decides their bytes."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.runtime_context import (
    get_exec,
    get_model,
    get_observability,
    get_parallel,
    get_serving,
)

from kvstore.config.connector import ConnectorSettings
from kvstore.core.errors import ConfigError
from kvstore.core.spec import KVSpec, LayerGroup
from kvstore.engine.checkpoint import Checkpoint, absolute_source, describe_rope, digest_of
from kvstore.engine.groups import describe_gpu
from kvstore.integrations.sglang.pools import Pool, refusal
from kvstore.integrations.sglang.settings import RELEASE
from kvstore_kernels.pages import Layer

# SGLang's loaders that read the model's own files, as the vLLM loaders that read the same ones.
_FORMATS = dict.fromkeys(("auto", "layered", "bitsandbytes", "gguf"), "hf")
_MODEL_FLAGS = (
    "kv_cache_dtype",
    "indexer_kv_cache_dtype",
    "modelopt_quant",
    "modelopt_checkpoint_restore_path",
    "rl_quant_profile",
    "training_free_loop",
)


class Numbering:
    """A spec's layer is in one group, so a model's layer with attention and a state becomes two."""

    def __init__(self, pools: Sequence[Pool], depth: int) -> None:
        numbers = [layer for pool in pools for layer in pool.layers]
        self._parts = 1 if len(set(numbers)) == len(numbers) else 2
        self.depth = max(depth, max(numbers) + 1)
        self.layers: list[Layer | None] = [None] * (self.depth * self._parts)
        for pool in pools:
            for number, tensors in zip(self.of(pool), pool.layers.values(), strict=True):
                self.layers[number] = tensors

    def of(self, pool: Pool) -> list[int]:
        return [self.last_of(x) if pool.recurrent else x * self._parts for x in pool.layers]

    def last_of(self, model_layer: int) -> int:
        return (model_layer + 1) * self._parts - 1


def describe_kv(
    runner: Any, settings: ConnectorSettings, pools: Sequence[Pool], numbering: Numbering
) -> KVSpec:
    """`runner` is SGLang's ModelRunner."""
    model, parallel, serving = runner.model_config, get_parallel(), get_serving()
    files = _checkpoint(model)
    name, revision = files.path_name, settings.revision
    if not revision:
        name, revision = model.hf_config.model_type or "model", _fingerprint(files)
    groups = [
        LayerGroup(
            layers=numbering.of(pool),
            # SGLang's window leaves out the token that attends.
            sliding_window=pool.window and pool.window + 1,
            recurrent=pool.recurrent,
            tp_replicated=pool.replicated,
            layout=pool.layout,
        )
        for pool in pools
    ]
    return KVSpec(
        model=name,
        revision=revision,
        num_layers=len(numbering.layers),
        dtype=model.dtype,
        tp_rank=parallel.attn_tp_rank,
        tp_size=parallel.attn_tp_size,
        extra=_engine_settings(runner, pools),
        groups=groups,
        total_kv_heads=_total_kv_heads(model, pools, settings),
        model_names=files.names(serving.served_model_name),
        tokenizer=absolute_source(serving.tokenizer_path or files.source),
    )


def _checkpoint(model: Any) -> Checkpoint:
    flags = get_model()
    return Checkpoint(
        model.model_path,
        model.revision,
        _FORMATS.get(flags.load_format, flags.load_format),
        flags.download_dir,
        model.is_multimodal,
        bool(model.quantization),
        flags.trust_remote_code,
    )


def _fingerprint(files: Checkpoint) -> str:
    if files.load_format == "dummy":  # Each rank makes up its own part, from a fixed seed.
        return f"dummy weights on {get_parallel().tp_size} ranks"
    if fingerprint := files.fingerprint():
        return fingerprint
    raise ConfigError(
        f"kvstore cannot tell which files --load-format {get_model().load_format} has read for"
        f" {files.source!r}: name the weights with the setting `revision`"
    )


def _total_kv_heads(model: Any, pools: Sequence[Pool], settings: ConnectorSettings) -> int | None:
    """It matters only where ranks outnumber heads, and so each has one."""
    heads, total = {pool.heads for pool in pools if pool.heads}, model.get_total_num_kv_heads()
    has_windows = any(pool.window for pool in pools)
    if (
        settings.store_tp_size
        and 1 in heads
        and has_windows
        and model.get_swa_num_kv_heads(1) != total
    ):
        raise refusal(
            "store_tp_size is set, and its windows have a number of KV heads of their own"
        )
    return int(total) if heads == {1} else None


def _engine_settings(runner: Any, pools: Sequence[Pool]) -> dict[str, str]:
    """Values are kept short and readable, since `kvstore why` shows them."""
    model, kernel = runner.model_config, get_exec().kernel
    rope, depends_on_length = describe_rope(model.hf_text_config)
    back_ends = (kernel.prefill_attention_backend, kernel.decode_attention_backend)
    hooks, moe = get_observability().forward_hooks, get_exec().moe
    tensors = [tensor for pool in pools for layer in pool.layers.values() for tensor in layer]
    is_quantized = any(tensor.element_size() == 1 for tensor in tensors)
    settings = {name: getattr(get_model(), name) for name in _MODEL_FLAGS} | {
        "engine": f"sglang {RELEASE}, {type(runner.model).__name__}",
        "back_end": " and ".join(dict.fromkeys(x or kernel.attention_backend for x in back_ends)),
        "config": digest_of(model.hf_config.to_dict()),
        "rope": rope,
        "max_model_len": model.context_len if depends_on_length else None,
        "quantization": model.quantization,
        "kv_dtype": runner.kv_cache_dtype,
        "kv_scales": is_quantized and digest_of(_layer_scales(runner.model)),
        "gpu": is_quantized and describe_gpu(tensors[0].device),
        "experts_on_cpu": moe.kt_weight_path and f"{moe.kt_method} {moe.kt_weight_path}",
        "forward_hooks": hooks and digest_of(hooks),
    }
    return {name: str(value) for name, value in settings.items() if value}


def _layer_scales(model: Any) -> list[float]:
    """These lie outside the pages, and may come from a file that is not the checkpoint."""
    scales = (getattr(each, x, None) for each in model.modules() for x in ("k_scale", "v_scale"))
    return [
        scale.tolist() if hasattr(scale, "tolist") else scale
        for scale in scales
        if scale is not None
    ]
