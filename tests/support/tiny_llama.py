"""A small Llama with random weights and a real tokenizer, which `vllm serve` runs quickly."""

import torch
import transformers

from support.vllm_server import MODEL

LAYERS, KV_HEADS, HEAD_SIZE = 4, 2, 32
# Of its KV, in float32.
TOKEN_BYTES = LAYERS * 2 * KV_HEADS * HEAD_SIZE * 4


def write_tiny_llama(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=4 * HEAD_SIZE,
        intermediate_size=16 * HEAD_SIZE,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=32768,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
