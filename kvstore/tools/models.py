"""Loads a transformers model for the demo and for calibration."""

from typing import Any

import torch
import transformers


def load_model(name: str, device: torch.device) -> tuple[Any, Any]:
    """The tokenizer and the model, loaded without transformers' warnings and progress bars."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Most CPUs emulate 16-bit floats slowly, which would also exaggerate the demo's speedup.
    dtype = torch.float32 if device.type == "cpu" else "auto"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return transformers.AutoTokenizer.from_pretrained(name), model.to(device)
