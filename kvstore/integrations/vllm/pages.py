"""A worker's tensors, and the order within their pages for the back ends that we have checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from kvstore.config import CacheConfig
from kvstore.engine.page_order import PageOrder, tensors_of
from kvstore.integrations.vllm.engine_loop import caller_with
from kvstore.integrations.vllm.shapes import Shape, refusal
from kvstore_kernels.pages import Layer


def _side_by_side(pages: torch.Tensor) -> torch.Tensor:
    """Each token's K is followed by its V."""
    return torch.unflatten(pages, -1, (2, -1)).permute(0, 1, 4, 3, 2, 5)


def _one_after_the_other(pages: torch.Tensor) -> torch.Tensor:
    """All of a head's K comes first. Each half is packed in some way, which no scale minds."""
    tokens = pages.shape[3]
    return pages.view(*pages.shape[:3], 2, tokens, -1).permute(0, 1, 3, 4, 2, 5)


# Each turns [block, piece, head, token, K and V] into [block, piece, K or V, token, head, dim].
_CHECKED: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "FLASH_ATTN": _side_by_side,
    "FLASHINFER": _side_by_side,
    "TRITON_ATTN": _side_by_side,
    "CPU_ATTN": _one_after_the_other,
}
_HEAD_DIM = 2


def paged_tensors(shapes: list[Shape], kv_caches: dict[str, Any]) -> list[torch.Tensor]:
    """Each layer's tensor, with a row for each block. vLLM's views leave out a page's padding."""
    tensors = []
    for name, spec in (layer for shape in shapes for layer in shape.specs.items()):
        tensor, page_bytes = kv_caches[name], spec.real_page_size_bytes
        # A back end may split each block into smaller ones of its own.
        pieces, rest = divmod(page_bytes, tensor[0].nbytes)
        if rest or not pieces or len(tensor) % pieces:
            raise refusal(
                f"{name} has the shape {list(tensor.shape)}, which is not rows of {page_bytes}"
                " bytes a block"
            )
        tensors.append(tensor.unflatten(0, (-1, pieces)))
    return tensors


def back_ends(vllm_config: Any, shape: Shape) -> set[str]:
    context = vllm_config.compilation_config.static_forward_context
    return {context[name].get_attn_backend().get_name() for name in shape.specs if name in context}


def page_orders(vllm_config: Any, shapes: list[Shape], config: CacheConfig) -> list[PageOrder]:
    model_layers = None
    if config.kv_scales:
        numbers = [extract_layer_index(name) for shape in shapes for name in shape.specs]
        model_layers = numbers, vllm_config.model_config.hf_text_config.num_hidden_layers
    totals, orders = _total_heads() if config.store_tp_size else {}, []
    for shape in shapes:
        names = back_ends(vllm_config, shape)
        if problem := _why_unknown(shape, names):
            orders.append(PageOrder(problem))
            continue
        own_totals = {totals.get(name) for name in shape.specs}
        orders.append(
            PageOrder(
                "",
                lambda _: _HEAD_DIM,
                partial(_halves, _CHECKED[min(names)]),
                own_totals.pop() if len(own_totals) == 1 else None,
                model_layers,
            )
        )
    return orders


def _halves(arrange: Callable[[torch.Tensor], torch.Tensor], layer: Layer) -> list[torch.Tensor]:
    (pages,) = tensors_of(layer)
    return [half for piece in arrange(pages).unbind(1) for half in piece.unbind(1)]


def _why_unknown(shape: Shape, names: set[str]) -> str | None:
    if shape.recurrent or shape.replicated:
        return "a latent or a state has no K and V by head"
    if len(names) != 1 or not names <= _CHECKED.keys():
        return (
            f"the pages of the back end {' and '.join(sorted(names)) or 'in use'} have not been"
            f" checked, and only those of {', '.join(_CHECKED)} have"
        )
    for spec in shape.specs.values():
        if spec.kv_quant_mode.name not in ("NONE", "FP8_PER_TENSOR"):
            return f"{min(names)} packs the pages of a {spec.kv_quant_mode.name} cache"
        plain = 2 * spec.num_kv_heads * spec.block_size * spec.head_size * spec.dtype.itemsize
        if spec.real_page_size_bytes != plain or spec.num_heads != spec.num_kv_heads:
            return f"{min(names)} does not hold this model's K and V as two equal parts of a head"
    return None


def _total_heads() -> dict[str, int]:
    """By layer. Only its projection knows whether several ranks hold the same KV head."""
    runner, totals = caller_with("get_model"), {}
    for module in runner.get_model().modules() if runner else ():
        children = list(module.children())
        layers = [each.layer_name for each in children if isinstance(each, Attention)]
        projections = [each for each in children if hasattr(each, "num_kv_head_replicas")]
        if len(layers) == len(projections) == 1 and projections[0].num_kv_head_replicas > 1:
            totals[layers[0]] = projections[0].total_num_kv_heads
    return totals
