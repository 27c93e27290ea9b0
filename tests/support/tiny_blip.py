"""A small BLIP-2 with random weights, whose chat template renders tools, and an adapter for it.

Unlike most of vLLM's image models, it runs without torchvision.
"""

import json

import torch
import transformers
from safetensors.torch import save_file

from support.vllm_server import MODEL

_IMAGE_TOKENS = 64
_WIDTH = 128
_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_blip(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens("<image>", special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    sizes = {
        "hidden_size": _WIDTH,
        "intermediate_size": 2 * _WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "initializer_range": 0.2,
    }
    config = transformers.Blip2Config(
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        qformer_config=sizes,
        text_config=sizes | {"model_type": "llama", "vocab_size": len(tokenizer)},
        num_query_tokens=_IMAGE_TOKENS,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    config.text_config.architectures = ["LlamaForCausalLM"]
    config.text_config.max_position_embeddings = 4096
    torch.manual_seed(0)
    transformers.Blip2ForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.BlipImageProcessorPil(size={"height": 32, "width": 32})
    transformers.Blip2Processor(images, tokenizer, _IMAGE_TOKENS).save_pretrained(folder)
    return folder


def write_blip_adapter(folder):
    folder.mkdir()
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    prefix = "base_model.model.language_model.model.layers.0.self_attn.v_proj"
    weights = {
        f"{prefix}.lora_A.weight": torch.randn(8, _WIDTH),
        f"{prefix}.lora_B.weight": torch.randn(_WIDTH, 8),
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return folder
