"""A small model whose words are its token ids, so that a chat has exactly the tokens we choose."""

from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from support.tiny_llama import write_tiny_llama

_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
# vLLM refuses more characters for each token than the longest word has, and spaces count.
_ZERO = "000000"


def write_model(folder: Path) -> Path:
    transformers.logging.disable_progress_bar()
    write_tiny_llama(folder)
    ids = range(transformers.AutoConfig.from_pretrained(folder).vocab_size)
    vocabulary = {_ZERO: 0} | {str(token): token for token in ids[1:]}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token=_ZERO))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=_CHAT_TEMPLATE
    ).save_pretrained(folder)
    return folder
