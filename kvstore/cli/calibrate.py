"""`calibrate`, which needs torch and transformers."""

import os
from pathlib import Path
from typing import Any

import click

from kvstore.cli.output import json_option, progress_bar, report, require, table
from kvstore.cli.try_out import device_option
from kvstore.config import CacheConfig
from kvstore.core.dtypes import dtype_name
from kvstore.core.text import read_text


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.argument("text_file")
@click.option(
    "-o",
    "--output",
    type=Path,
    default="scales.safetensors",
    metavar="FILE",
    help="The scale file to write.",
)
@click.option(
    "--dtype",
    type=click.Choice(["int8", "fp8", "fp8_e4m3", "fp8_e5m2"], case_sensitive=False),
    default="int8",
    help="The dtype to report quality for. One scale file serves all of them.",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(256),
    default=16384,
    metavar="N",
    help="Use at most this many tokens of the text.",
)
@click.option(
    "--context",
    type=click.IntRange(16),
    default=2048,
    metavar="N",
    help="Split the text into prompts of this many tokens.",
)
@device_option
@json_option
def calibrate(
    model: str,
    text_file: str,
    output: Path,
    dtype: str,
    max_tokens: int,
    context: int,
    device: str,
    as_json: bool,
) -> None:
    """Measure a model's KV scales, for storing KV in 8 bits.

    MODEL is a Hugging Face model's name or folder. TEXT_FILE is plain text that resembles your
    prompts. Part of the text is held back, to report how much quality the scales cost.
    """
    text, device = read_text(text_file), CacheConfig(device=device).device
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text_file} is empty, or is not plain text")
    if model.startswith(("/", ".")) and not os.path.isdir(model):
        raise ValueError(
            f"{model} is not a folder: MODEL is a model's folder, or its name on a hub"
        )
    _check_output(output)
    require("transformers", "torch", "transformers")
    from kvstore.tools.calibrate import measure_quality, measure_scales, split_text

    tokenizer, loaded = _load(model, device)
    most = getattr(loaded.config.get_text_config(), "max_position_embeddings", None) or context
    prompts, held_back = split_text(tokenizer, text, max_tokens, min(context, most))
    with progress_bar("Calibrating", "tokens") as update:
        scales = measure_scales(loaded, prompts, dtype_name(dtype), update)
    scales.save(output)
    with progress_bar("Checking   ", "passes") as update:
        quality = measure_quality(loaded, held_back, scales, update)
    result = {
        "model": scales.identity["model"],
        "output": str(output),
        "fingerprint": scales.fingerprint,
        "dtype": scales.dtype,
        "calibration_tokens": sum(map(len, prompts)),
        "held_back_tokens": len(held_back),
        "quality": quality,
    }
    forms = {"perplexity": ".3f", "perplexity_change": "+.2%", "same_top_token": ".1%"}
    rows = [
        (name, *(format(figures[figure], form) for figure, form in forms.items()))
        for name, figures in quality.items()
    ]
    report(
        result,
        as_json,
        f"Wrote {output}, from {result['calibration_tokens']} tokens.",
        f"On {len(held_back)} tokens that were held back, with all KV in {scales.dtype}:",
        "",
        table(["scales", "perplexity", "change", "same top token"], rows),
        "",
        f"To use it, set offload_dtype to {scales.dtype} and kv_scales to {output}.",
    )


def _check_output(path: Path) -> None:
    """Fails before the slow work starts, and refuses to overwrite anything but a scale file."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: give --output a file in a writable folder")
    if path.is_file():
        with path.open("rb") as existing:
            start = existing.read(1 << 16)
        if start and b'"kvstore-scales"' not in start:
            raise ValueError(
                f"{path} exists and is not a scale file: remove it, or change --output"
            )


def _load(name: str, device_name: str) -> tuple[Any, Any]:
    from kvstore.engine.store import choose_device
    from kvstore.tools.models import load_model

    device = choose_device(device_name)
    try:
        return load_model(name, device)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load the model {name!r}: {cause}") from None
