"""Small tokenizers that are built on the spot, so that tests need no download."""

import re
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_TRAINING_TEXT = (
    "system user assistant tools Hello world, what is the weather like today?\n\n"
    "Name the intent. My card has not yet arrived. The answer is one, two or three.\n\n"
    "Please order a large coffee and a small tea. Thank you very much, that is all for now.\n\n"
)
# Line breaks stay together, as in recent tokenizers, so that a token can span a header and a reply.
_WORDS = Regex(r" ?\p{L}+| ?\p{N}| ?[^\s\p{L}\p{N}]+|\n+|\s")


@cache
def _byte_level_bpe():
    backend = Tokenizer(models.BPE())
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(_WORDS, "isolated"), bytes_only])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([_TRAINING_TEXT], trainer)
    return backend.to_str()


def plain_tokenizer(*, adds_bos=False, markers=()):
    """A base model's tokenizer: no chat template, and EOS doubles as padding. Each call gives a new one."""
    backend = Tokenizer.from_str(_byte_level_bpe())
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in ("<|bos|>", "<|eos|>", *markers)])
    if adds_bos:
        bos = ("<|bos|>", backend.token_to_id("<|bos|>"))
        backend.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[bos])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>", pad_token="<|eos|>"
    )


def chat_tokenizer(*, adds_bos=False):
    """384 tokens and a ChatML-like template. Turns end with `<|im_end|>`, which is not the EOS token."""
    tokenizer = plain_tokenizer(adds_bos=adds_bos, markers=("<|im_start|>", "<|im_end|>"))
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def llama_tokenizer():
    """One that llama.cpp's converter takes, with a token per character. Turns end with an unusual marker."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=[], add_prefix_space=False, add_bos_token=True)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<|go|>", "<|over|>")], special_tokens=True)
    template = CHAT_TEMPLATE.replace("<|im_start|>", "<|go|>").replace("<|im_end|>", "<|over|>")
    tokenizer.chat_template = "{{ bos_token }}" + template
    return tokenizer


def tokenizer_for(template, *, adds_bos=False):
    """A tokenizer with this template, in which all that looks like one of its markers is a special token."""
    markers = re.findall(r"</?[^<>\s{}'+~\\]+>|\[/?[A-Z_]{3,}\]", template)
    tokenizer = plain_tokenizer(adds_bos=adds_bos, markers=sorted(set(markers)))
    tokenizer.chat_template = template
    return tokenizer
