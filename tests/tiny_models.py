"""Two-layer models with random weights, saved as a user's would be, and data for them."""

import json

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 127  # Odd, so that no axis divides it.
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = {**_COMMON, "intermediate_size": 96, "num_key_value_heads": 2, "pad_token_id": 70}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_DELTA_NET = {
    **_DECODER,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
MODELS = {
    "llama": ("llama", {**_DECODER, "tie_word_embeddings": True}),
    "llama_biases": ("llama", {**_DECODER, "attention_bias": True, "mlp_bias": True}),
    "llama_9_heads": (
        "llama",
        {
            **_DECODER,
            "hidden_size": 72,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "tie_word_embeddings": True,
        },
    ),
    "qwen2": ("qwen2", _DECODER),
    "qwen3": ("qwen3", {**_DECODER, "head_dim": 16}),
    "mixtral": ("mixtral", {**_DECODER, "num_local_experts": 4}),
    "mistral": ("mistral", {**_DECODER, "sliding_window": 4}),
    "gpt2": ("gpt2", {**_COMMON, **_NO_DROPOUT, "n_positions": 64}),
    "gpt_neox": ("gpt_neox", {**_COMMON, "intermediate_size": 96}),
    "opt": ("opt", {**_COMMON, "ffn_dim": 96, "word_embed_proj_dim": 64, "dropout": 0.0}),
    "phi3": ("phi3", _DECODER),
    "granite": ("granite", {**_DECODER, "logits_scaling": 8.0, "attention_multiplier": 0.5}),
    "cohere": ("cohere", {**_DECODER, "logit_scale": 0.25}),
    "gemma2": (
        "gemma2",
        {
            **_DECODER,
            "head_dim": 16,
            "query_pre_attn_scalar": 8,
            "sliding_window": 4,
            "attn_logit_softcapping": 0.5,
            "final_logit_softcapping": 2.0,
        },
    ),
    "qwen3_next": ("qwen3_next", {**_DELTA_NET, **_EXPERTS}),
}
# Kept apart, so that tests which go through all of `MODELS` stay short.
VARIANTS = {
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_DECODER,
            "num_key_value_heads": 4,
            "q_lora_rank": 32,
            "kv_lora_rank": 32,
            "first_k_dense_replace": 0,
            "qk_nope_head_dim": 16,
            "qk_rope_head_dim": 8,
            "v_head_dim": 16,
            "moe_intermediate_size": 32,
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "n_group": 2,
            "topk_group": 1,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            **{key: value for key, value in _DECODER.items() if key != "num_hidden_layers"},
            "layers_block_type": ["attention", "moe"],
            "head_dim": 16,
            "n_routed_experts": 4,
            "moe_intermediate_size": 32,
            "moe_shared_expert_intermediate_size": 32,
        },
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {**_DECODER, "head_dim": 16, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "gpt_oss": (
        "gpt_oss",
        {**_DECODER, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 128},
    ),
    "phi": ("phi", _DECODER),
    "phimoe": ("phimoe", {**_DECODER, "num_local_experts": 4, "router_jitter_noise": 0.0}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_DELTA_NET, **_EXPERTS}),
}


def tiny_config(name, **changes):
    model_type, settings = (MODELS | VARIANTS)[name]
    return AutoConfig.for_model(model_type, **settings | changes)


def save_tiny_model(name, folder, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(name, **changes), attn_implementation="eager")
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            # Norms at one and biases at zero would hide faults, and so would near-uniform attention.
            parameter += 0.08 * torch.randn_like(parameter)
            if key.endswith("A_log"):
                parameter.fill_(-2.0)  # A state that decays slowly is one whose leaks show.
    model.to(dtype).save_pretrained(folder)
    return folder


def random_rows(count, seed=0, longest=24):
    """Unequal lengths, unlabelled prompts, and prefixes that some rows share."""
    generator = np.random.default_rng(seed)
    stems = generator.integers(0, VOCAB_SIZE, (2, longest))
    rows = []
    for index in range(count):
        ids = generator.integers(0, VOCAB_SIZE, generator.integers(5, longest + 1))
        shared = generator.integers(0, len(ids))
        ids[:shared] = stems[index % 2, :shared]
        prompt = int(generator.integers(0, len(ids) - 1))
        rows.append({"input_ids": ids.tolist(), "labels": [-100] * prompt + ids[prompt:].tolist()})
    return rows


def random_pairs(count, seed=0):
    """Replies of unequal lengths, some of which begin alike, after prompts that also do."""
    generator = np.random.default_rng(seed)
    pairs = []
    for index in range(count):
        prompt = [5, 6, 7][: index % 4] + generator.integers(0, VOCAB_SIZE, generator.integers(2, 9)).tolist()
        replies = [
            [9] * (index % 3) + generator.integers(0, VOCAB_SIZE, generator.integers(2, 12)).tolist() for _ in "cr"
        ]
        rows = [{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply} for reply in replies]
        pairs.append(dict(zip(("chosen", "rejected"), rows, strict=True)))
    return pairs


def rated_rows(count, seed=0):
    """For KTO. More are good than bad."""
    return [row | {"label": index % 5 in (0, 2, 3)} for index, row in enumerate(random_rows(count, seed))]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
