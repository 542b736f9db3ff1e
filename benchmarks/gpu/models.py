"""The sizes of published models, from their config.json files, so that nothing has to be downloaded."""

from typing import Any


def _decoder(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
    names += "num_attention_heads", "num_key_value_heads", "head_dim"
    return {"model_type": model_type, "max_position_embeddings": 8192, **dict(zip(names, sizes, strict=True)), **others}


# Those of configs/model/, under the same names, and gpt-oss for its attention sinks.
MODELS = {
    "smollm2_135m": _decoder("llama", 49152, 576, 1536, 30, 9, 3, 64, tie_word_embeddings=True),
    "llama3_2_1b": _decoder("llama", 128256, 2048, 8192, 16, 32, 8, 64, tie_word_embeddings=True),
    "llama3_1_8b": _decoder("llama", 128256, 4096, 14336, 32, 32, 8, 128),
    "qwen3_8b": _decoder("qwen3", 151936, 4096, 12288, 36, 32, 8, 128),
    "mixtral_8x7b": _decoder("mixtral", 32000, 4096, 14336, 32, 32, 8, 128, num_local_experts=8),
    "gemma2_2b": _decoder(
        "gemma2",
        *(256000, 2304, 9216, 26, 8, 4, 256),
        sliding_window=4096,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    ),
    "gpt_oss_20b": _decoder("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, num_local_experts=32, sliding_window=128),
}
TOY = _decoder("llama", 256, 64, 128, 2, 4, 2, 16)
