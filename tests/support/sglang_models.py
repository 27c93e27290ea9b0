"""Small, randomly initialised models of real architectures, for a real SGLang engine.

Their vocabulary is 1,000 tokens and their context 2,048. Each splits over one rank or two.
"""

import json
from pathlib import Path
from typing import NamedTuple

WINDOW = 50
_SIZES = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Five times the usual, so that the logprobs depend strongly on the prefix.
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}


class Model(NamedTuple):
    path: Path
    flags: tuple[str, ...] = ()
    # Functions of `sglang_kernels` to call in the server.
    stand_ins: tuple[str, ...] = ()


def _write(folder, kind, seed, adjust=None, **config):
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if adjust:
        with torch.no_grad():
            for name, weight in model.named_parameters():
                adjust(name, weight)
    model.save_pretrained(folder)
    return Path(folder).absolute()


def full_attention(folder, seed=0):
    return Model(_write(folder, "llama", seed))


def latent_attention(folder, seed=0):
    path = _write(
        folder,
        "deepseek_v2",
        seed,
        num_key_value_heads=4,
        first_k_dense_replace=2,
        num_experts_per_tok=2,
        moe_layer_freq=1,
        q_lora_rank=None,
        kv_lora_rank=64,
        qk_rope_head_dim=16,
        qk_nope_head_dim=32,
        v_head_dim=32,
        # SGLang takes no other kind on a CPU.
        rope_scaling={"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024},
    )
    return Model(path, stand_ins=("absorbed_attention",))


def sliding_window(folder, seed=0):
    """Two layers that see `WINDOW` tokens, then one that sees all."""

    def listen(name, weight):
        # As initialised, the last token's embedding drowns out its context.
        if name.endswith("embed_tokens.weight"):
            weight.mul_(0.2)
        elif name == "model.norm.weight":
            weight.fill_(4)

    path = _write(
        folder,
        "gemma3_text",
        seed,
        listen,
        tie_word_embeddings=True,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        sliding_window=WINDOW,
        head_dim=32,
        query_pre_attn_scalar=32,
    )
    return Model(path, stand_ins=("window_slots",))


def mamba_hybrid(folder, seed=0):
    """Attention and Mamba-2 side by side in each layer."""

    def remember(name, weight):
        # As initialised, a state forgets within a few tokens, and a wrong one would not show.
        if name.endswith("A_log"):
            weight.fill_(-5)

    path = _write(
        folder,
        "falcon_h1",
        seed,
        remember,
        mamba_d_ssm=256,
        mamba_n_heads=8,
        mamba_n_groups=2,
        mamba_d_state=16,
        mamba_chunk_size=64,
    )
    flags = ("--mamba-radix-cache-strategy", "extra_buffer", "--max-mamba-cache-size", "64")
    return Model(path, flags, ("mamba", "unpinned_memory"))


def with_lora(model):
    """`full_attention`'s model, able to serve adapters."""
    flags = ("--enable-lora", "--lora-backend", "torch_native", "--max-lora-rank", "8")
    flags += ("--lora-target-modules", "q_proj", "k_proj", "v_proj")
    return Model(model.path, model.flags + flags, (*model.stand_ins, "unpinned_memory"))


def lora_adapter(folder, seed=0):
    """For `with_lora`. It changes the keys and the values."""
    import torch
    from safetensors.torch import save_file

    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    rank, hidden = 8, _SIZES["hidden_size"]
    widths = {"q_proj": hidden, "k_proj": hidden // 2, "v_proj": hidden // 2}
    weights = {}
    for layer in range(_SIZES["num_hidden_layers"]):
        for module, width in widths.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            weights[f"{name}.lora_A.weight"] = 0.15 * torch.randn(rank, hidden)
            weights[f"{name}.lora_B.weight"] = 0.15 * torch.randn(width, rank)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(widths)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
