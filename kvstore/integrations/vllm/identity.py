"""Names a model's weights by their content, and finds what people call them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from kvstore.core.errors import ConfigError
from kvstore.core.fingerprint import fingerprint_of, weights_revision
from kvstore.core.hub import hub_id_of, snapshot_folder
from kvstore.integrations.vllm.settings import Settings

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|ckpt|npz|distcp)")
# A folder often has these too, while vLLM neither downloads nor loads them.
_BESIDE_SAFETENSORS = re.compile(
    r"(pytorch_model|consolidated|training_args|optimizer|scheduler|scaler|rng_state).*\.(bin|pth?)"
)
_SAFETENSORS_FORMATS = ("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor")
# Any other loader may take the weights from where we do not look.
_FILE_FORMATS = (*_SAFETENSORS_FORMATS, "pt", "npcache", "sharded_state", "runai_streamer")


@dataclass(frozen=True)
class Name:
    model: str
    revision: str


def name_weights(vllm_config: Any, settings: Settings) -> tuple[Name, Name]:
    """What a namespace calls them, and what it called them before."""
    model = vllm_config.model_config
    # Offline, vLLM gives us the snapshot's folder. Its name is a commit, which leaves no doubt.
    sampled = settings.legacy_names or bool(hub_id_of(Path(model.model)))
    former = Name(_path_name(model), settings.revision or _revision(model, sampled))
    # An operator's revision, such as "v2", is unique only beside the model's name.
    if settings.revision or settings.legacy_names:
        return former, former
    content = fingerprint_model(model, vllm_config.load_config)
    return Name(model.hf_config.model_type or "model", content) if content else former, former


def fingerprint_model(model: Any, load_config: Any) -> str | None:
    """Of the files that vLLM loads, wherever they are. None if we cannot tell which those are."""
    if load_config.load_format not in _FILE_FORMATS or model.model_weights:
        return None
    try:
        if os.path.isfile(model.model):
            return fingerprint_of([("", Path(model.model))])
        files = {
            str(file.relative_to(folder)): file
            for folder in _folders(model, load_config)
            for file in (*folder.iterdir(), *folder.glob("*/*.safetensors"))
        }
        names = _loaded_files(sorted(files), model, load_config.load_format)
        return fingerprint_of([(name, files[name]) for name in names]) if names else None
    except OSError as error:
        raise ConfigError(f"{error}: name the weights with the connector's `revision`") from None


def model_names(model: Any) -> list[str]:
    """The usual one comes first."""
    hub_id = hub_id_of(Path(model.model)) if os.path.exists(model.model) else model.model
    served = model.served_model_name
    given = served if served != model.model else None
    return [name for name in (hub_id, given, _path_name(model), model.model) if name]


def tokenizer_of(model: Any) -> str:
    source = str(model.tokenizer or model.model)
    return os.path.abspath(source) if os.path.exists(source) else source


def _path_name(model: Any) -> str:
    return Path(model.model).resolve().name if os.path.exists(model.model) else str(model.model)


def _revision(model: Any, sampled: bool) -> str:
    try:
        return getattr(model.revision, "resolved", None) or weights_revision(
            model.model, model.revision, sampled=sampled
        )
    except ValueError as error:
        raise ConfigError(f"{error}: name its weights with the connector's `revision`") from None


def _folders(model: Any, load_config: Any) -> list[Path]:
    if os.path.isdir(model.model):
        return [Path(model.model)]
    # With --download-dir, the configs and the weights are in different places.
    try:
        commit = _revision(model, sampled=False)
    except ConfigError:  # It has not been downloaded.
        return []
    caches = constants.HF_HUB_CACHE, load_config.download_dir
    folders = (snapshot_folder(cache, model.model, commit) for cache in caches if cache)
    return [folder for folder in folders if folder.is_dir()]


def _loaded_files(names: list[str], model: Any, load_format: str) -> list[str]:
    """The model's config is left out, since the namespace has it as vLLM has read it."""
    is_multimodal = model.multimodal_config is not None  # Its encoders may be in subfolders.
    weights = [n for n in names if _WEIGHTS.fullmatch(n) and (is_multimodal or "/" not in n)]
    safetensors = [name for name in weights if name.endswith(".safetensors")]
    mistral = [name for name in safetensors if name.startswith("consolidated")]
    wanted = []
    if mistral and load_format in ("auto", "mistral"):
        weights = safetensors = mistral
    elif safetensors and load_format in _SAFETENSORS_FORMATS:
        weights = [name for name in weights if not _BESIDE_SAFETENSORS.fullmatch(name)]
    if len(safetensors) > 1:
        wanted.append(r"(consolidated|model)\.safetensors\.index\.json")
    if model.quantization:
        wanted.append(r".*quant.*config\.json")
    if is_multimodal:
        wanted.append(r".*processor_config\.json")
    if model.trust_remote_code and (is_multimodal or model.using_transformers_backend()):
        wanted.append(r".*\.py")
    return weights and weights + [name for name in names if re.fullmatch("|".join(wanted), name)]
