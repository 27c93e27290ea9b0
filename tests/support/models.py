"""Small random models of transformers' real architectures."""

import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}
WINDOW = {"sliding_window": 24, "head_dim": 16}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 3,
}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 32}
SETTINGS = {
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | {"index_n_heads": 16, "index_head_dim": 12, "index_topk": 20},
    "mistral": WINDOW,
    "gemma2": ALTERNATING,
    "gemma3_text": ALTERNATING,
    "gemma3n_text": WINDOW
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 200,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 8,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "mamba": {"state_size": 8, "intermediate_size": 128},
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 32},
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 128},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 8},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "mlp_only_layers": [0, 1, 2],
    },
}
GREEDY = {"max_new_tokens": 20, "do_sample": False}
LOGITS = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
PROMPT = torch.randint(200, (1, 70), generator=torch.Generator().manual_seed(0))


def make_model(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    shape = {} if kind in ("gpt2", "gpt_neox", "bloom") else GROUPED
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | shape | SETTINGS.get(kind, {}) | settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def letter_tokenizer():
    """Token n is character n."""
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(200)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters)


def record_steps(model):
    """A list that gains the number of tokens in each step of the model."""
    steps = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: steps.append(inputs[0].numel())
    )
    return steps


def assert_same_logits(output, expected, tolerance=1e-3):
    assert torch.equal(output.sequences, expected.sequences)
    torch.testing.assert_close(output.logits, expected.logits, atol=tolerance, rtol=tolerance)


def pad_left(*prompts):
    """The arguments for a batch."""
    length = max(map(len, prompts))
    input_ids = torch.stack([torch.nn.functional.pad(p, (length - len(p), 0)) for p in prompts])
    starts = torch.tensor([[length - len(prompt)] for prompt in prompts])
    return {"input_ids": input_ids, "attention_mask": (torch.arange(length) >= starts).long()}
