"""Names a model's weights by their content, and finds what people call them."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from kvstore.core.errors import ConfigError
from kvstore.core.fingerprint import fingerprint_of, weights_revision
from kvstore.core.hub import hub_id_of, snapshot_folder

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|ckpt|npz|distcp)")
# A folder often has these too, while an engine neither downloads nor loads them.
_BESIDE_SAFETENSORS = re.compile(
    r"(pytorch_model|consolidated|training_args|optimizer|scheduler|scaler|rng_state).*\.(bin|pth?)"
)
_SAFETENSORS_FORMATS = ("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor")
# Any other loader may take the weights from where we do not look.
_FILE_FORMATS = (*_SAFETENSORS_FORMATS, "pt", "npcache", "sharded_state", "runai_streamer")
_NOT_ABOUT_KV = ("_name_or_path", "transformers_version", "_commit_hash")


@dataclass(frozen=True)
class Checkpoint:
    """`source` is a file, a folder or a hub id. `load_format` is in vLLM's words."""

    source: str
    hub_revision: Any
    load_format: str
    download_dir: str | None
    is_multimodal: bool
    is_quantized: bool
    runs_own_code: bool

    @property
    def path_name(self) -> str:
        return Path(self.source).resolve().name if os.path.exists(self.source) else self.source

    def names(self, served: str | None) -> list[str]:
        """The first is what routers know as the engine's `model`."""
        hub_id = hub_id_of(Path(self.source)) if os.path.exists(self.source) else self.source
        given = served if served != self.source else None
        return [name for name in (hub_id, self.path_name, given, self.source) if name]

    def revision(self, sampled: bool) -> str:
        """A hub model's commit, or a fingerprint of a whole folder."""
        try:
            return getattr(self.hub_revision, "resolved", None) or weights_revision(
                self.source, self.hub_revision, sampled=sampled
            )
        except ValueError as error:
            raise ConfigError(f"{error}: name its weights with the setting `revision`") from None

    def fingerprint(self) -> str | None:
        """Of the files that are loaded, wherever they are. None if we cannot tell which."""
        if self.load_format not in _FILE_FORMATS:
            return None
        try:
            if os.path.isfile(self.source):
                return fingerprint_of([("", Path(self.source))])
            files = {
                str(file.relative_to(folder)): file
                for folder in self._folders()
                for file in (*folder.iterdir(), *folder.glob("*/*.safetensors"))
            }
            names = self._loaded_files(sorted(files))
            return fingerprint_of([(name, files[name]) for name in names]) if names else None
        except OSError as error:
            raise ConfigError(f"{error}: name the weights with the setting `revision`") from None

    def _folders(self) -> list[Path]:
        if os.path.isdir(self.source):
            return [Path(self.source)]
        # With --download-dir, the configs and the weights are in different places.
        try:
            commit = self.revision(sampled=False)
        except ConfigError:  # It has not been downloaded.
            return []
        caches = constants.HF_HUB_CACHE, self.download_dir
        folders = (snapshot_folder(cache, self.source, commit) for cache in caches if cache)
        return [folder for folder in folders if folder.is_dir()]

    def _loaded_files(self, names: list[str]) -> list[str]:
        """The model's config is left out, since the namespace has it as the engine has read it."""
        # A multimodal model's encoders may be in subfolders.
        in_reach = [name for name in names if self.is_multimodal or "/" not in name]
        weights = [name for name in in_reach if _WEIGHTS.fullmatch(name)]
        safetensors = [name for name in weights if name.endswith(".safetensors")]
        mistral = [name for name in safetensors if name.startswith("consolidated")]
        wanted = []
        if mistral and self.load_format in ("auto", "mistral"):
            weights = safetensors = mistral
        elif safetensors and self.load_format in _SAFETENSORS_FORMATS:
            weights = [name for name in weights if not _BESIDE_SAFETENSORS.fullmatch(name)]
        if len(safetensors) > 1:
            wanted.append(r"(consolidated|model)\.safetensors\.index\.json")
        if self.is_quantized:
            wanted.append(r".*quant.*config\.json")
        if self.is_multimodal:
            wanted.append(r".*processor_config\.json")
        if self.runs_own_code:
            wanted.append(r".*\.py")
        return weights and weights + [n for n in names if re.fullmatch("|".join(wanted), n)]


def absolute_source(source: str) -> str:
    """A path or a hub id, as another process can use it."""
    return os.path.abspath(source) if os.path.exists(source) else source


def describe_rope(text_config: Any) -> tuple[str, bool]:
    """Its parameters in short, and whether it picks its factors by the engine's longest length."""
    rope = json.dumps(getattr(text_config, "rope_parameters", None), sort_keys=True, default=str)
    return rope[:200], bool(re.search("longrope|dynamic", rope))


def digest_of(value: Any) -> str:
    """A short name for a config, whichever folder it came from."""

    def without_paths(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        return {str(k): without_paths(v) for k, v in item.items() if k not in _NOT_ABOUT_KV}

    text = json.dumps(without_paths(value), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
