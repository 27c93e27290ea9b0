"""What a namespace calls the weights that vLLM has loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvstore.core.hub import hub_id_of
from kvstore.engine.checkpoint import Checkpoint
from kvstore.integrations.vllm.settings import Settings


@dataclass(frozen=True)
class Name:
    model: str
    revision: str


def name_weights(vllm_config: Any, settings: Settings) -> tuple[Name, Name]:
    """What a namespace calls them, and what it called them before."""
    model = vllm_config.model_config
    files = checkpoint_of(model, vllm_config.load_config)
    # Offline, vLLM gives us the snapshot's folder. Its name is a commit, which leaves no doubt.
    sampled = settings.legacy_names or bool(hub_id_of(Path(model.model)))
    former = Name(files.path_name, settings.revision or files.revision(sampled))
    # An operator's revision, such as "v2", is unique only beside the model's name.
    if settings.revision or settings.legacy_names:
        return former, former
    content = files.fingerprint()
    return Name(model.hf_config.model_type or "model", content) if content else former, former


def checkpoint_of(model: Any, load_config: Any) -> Checkpoint:
    is_multimodal = model.multimodal_config is not None
    return Checkpoint(
        str(model.model),
        model.revision,
        "elsewhere" if model.model_weights else load_config.load_format,
        load_config.download_dir,
        is_multimodal,
        bool(model.quantization),
        model.trust_remote_code and (is_multimodal or model.using_transformers_backend()),
    )
