"""What a published folder would say, for the image-text types whose defaults do not fit together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.census.tiny import INDEXER

SIDE = 4
"""Patches along a side of a tile."""
PATCH = 4
TILE = SIDE * PATCH
GRIDS = [[TILE, TILE], [TILE, 2 * TILE], [2 * TILE, TILE]]
WIDTH = 32
"""Of a tower."""
TEXT_WIDTH = object()
"""Stands for the decoder's hidden size."""


@dataclass(frozen=True)
class Settings:
    given: dict[str, Any] = field(default_factory=dict)
    """For the config, before it shrinks."""
    config: dict[str, Any] = field(default_factory=dict)
    """For the config, after that, by dotted path."""
    images: dict[str, Any] = field(default_factory=dict)
    videos: dict[str, Any] = field(default_factory=dict)
    processor: dict[str, Any] = field(default_factory=dict)
    processor_of: str | None = None
    """The type whose processor it uses."""
    images_of: str | None = None
    feature_extractor: str = "WhisperFeatureExtractor"
    shown: str | None = None
    """What the chat template writes for an image."""
    tokens: dict[str, str] = field(default_factory=dict)
    """The tokenizer's named tokens."""
    unnamed: tuple[str, ...] = ()
    """Names that the processor has to find missing."""
    markers: tuple[str, ...] = ()
    ids: dict[str, str] = field(default_factory=dict)
    """The tokens that the config's ids stand for."""
    finish: Callable[[Any, Any], None] | None = None
    """Changes the config, given the tokenizer."""


def _codes(spelled: Callable[[int], str], **others: int) -> Callable[[Any, Any], None]:
    """A model that turns an image into tokens finds those by their names. They take ids that no text has."""

    def finish(config: Any, tokenizer: Any) -> None:
        codes = {spelled(code): len(tokenizer) + code for code in range(config.vq_config.num_embeddings)}
        config.vocabulary_map = {"<image>": tokenizer.image_token_id, **codes, **others}

    return finish


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_HALF_ROTARY = {"text_config": {"rope_parameters": {**_ROPE, "partial_rotary_factor": 0.5}}}
_GLM = "<|begin_of_image|><|image|><|end_of_image|>"
_BETWEEN_MARKERS = "<|image_start_token|><|image_token|><|image_end_token|>"
_GEMMA_3 = Settings(config={"mm_tokens_per_image": 4})
_GEMMA_4 = {
    "images": {"max_soft_tokens": 70, "pooling_kernel_size": 2},
    "feature_extractor": "Gemma4AudioFeatureExtractor",
}
_BLIP_2 = Settings(config={"num_query_tokens": 4, "qformer_config.vocab_size": 511}, shown="", unnamed=("image_token",))
_INKLING_2 = Settings(images={"size": _square(2 * PATCH)})
_MISTRAL = Settings(
    config={"vision_config.image_size": 2 * TILE},
    images={"patch_size": _square(2 * PATCH), "size": {"longest_edge": 2 * TILE}},
)
_MUSE = {"out_hidden_size": 4 * WIDTH}
_MOLMO = {
    "config": {"adapter_config.vision_feature_layer": [1, 0]},
    "images": {"overlap_margins": [1, 1], "size": _square(TILE)},
    "tokens": {"image_token": "<|image|>"},
}
_MOLMO_TOKENS = {
    "image_patch": "<im_patch>",
    "image_start": "<im_start>",
    "image_end": "<im_end>",
    "image_low_res": "<im_low>",
    "low_res_image_start": "<low_res_im_start>",
}
_OMNI = {"given": {"vision_start_token_id": 0}, "images_of": "qwen2_vl"}

TYPES: dict[str, Settings] = {
    "apertus1p5": Settings(
        config={
            "image_token_offset": 440,
            "audio_token_offset": 472,
            "audio_config.codebook_dim": WIDTH,
            "text_config.output_vocab_size": None,
            "vision_config.channel_multiplier": [1, 1, 1],
        },
        images={"spatial_factor": 4, "size": {"min_pixels": TILE**2, "max_pixels": 2 * TILE**2}},
    ),
    "aria": Settings(
        config={
            "vision_config.image_size": 980,
            "vision_config.patch_size": 140,
            "projector_patch_to_query_dict": {49: 4},
            "max_value_projector_patch_to_query_dict": 4,
        },
        images={"max_image_size": 980},
        processor={"size_conversion": {980: 4}},
    ),
    "aya_vision": Settings(processor={"img_size": TILE, "downsample_factor": 2}),
    "blip": Settings(config={"text_config.encoder_hidden_size": WIDTH}),
    "blip-2": _BLIP_2,
    "chameleon": Settings(
        config={"vq_config.channel_multiplier": [1, 1, 1, 1], "vq_config.resolution": TILE},
        finish=_codes(lambda code: "IMGIMG" + "".join("ABCDEFGHIJ"[int(digit)] for digit in str(code)) + "Z"),
    ),
    "cohere2_vision": Settings(config={"alignment_intermediate_size": WIDTH}, images={"patch_size": SIDE // 2}),
    "cohere_compass": Settings(given={"text_config": {"rope_parameters": {"full_attention": _ROPE}}}),
    "cosmos3_omni": Settings(processor_of="qwen3_vl"),
    "deepseek_ocr2": Settings(  # Its 256 queries fix the size of an image.
        given={
            "text_config": {
                "num_hidden_layers": 2,
                "mlp_layer_types": ["dense", "sparse"],
                "n_routed_experts": 8,
                "num_experts_per_tok": 2,
            }
        },
        config={
            "vision_config.sam_config.downsample_channels": [WIDTH, WIDTH],
            "vision_config.sam_config.image_size": 16 * TILE,
            "vision_config.sam_config.global_attn_indexes": [],
        },
        images={"size": _square(16 * TILE), "tile_size": 12 * TILE},
    ),
    "deepseek_vl_hybrid": Settings(
        config={"high_res_vision_config.image_size": 4 * TILE, "high_res_vision_config.global_attn_indexes": [0]},
        images={"high_res_size": _square(4 * TILE)},
    ),
    "diffusion_gemma": Settings(
        given={"text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}},
        config={"vision_config.pooling_kernel_size": 2},
        images_of="gemma4",
        **_GEMMA_4,
    ),
    "dots3_note": Settings(images={"temporal_patch_size": 1}),
    "emu3": Settings(
        config={"vq_config.num_embeddings": 32, "vq_config.channel_multiplier": [1, 1, 1, 1]},
        images={
            "size": {"min_pixels": TILE**2, "max_pixels": 4 * TILE**2},
            "min_pixels": TILE**2,
            "max_pixels": 4 * TILE**2,
        },
        finish=_codes(lambda code: f"<|visual token {code:06}|>", **{"<|extra_200|>": 510}),
    ),
    "ernie4_5_vl_moe": Settings(videos={"draw_on_frames": False}, shown=_BETWEEN_MARKERS),
    "fast_vlm": Settings(processor_of="llava"),
    "florence2": Settings(images={"image_seq_length": 2, "size": _square(32), "crop_size": _square(32)}, shown=""),
    "fuyu": Settings(
        config={"patch_size": PATCH}, images={"size": _square(2 * TILE)}, shown="", markers=("|SPEAKER|", "|NEWLINE|")
    ),
    "gemma3": _GEMMA_3,
    "gemma4": Settings(
        given={"vision_config": {"pooling_kernel_size": 2}, "text_config": {"use_bidirectional_attention": "vision"}},
        **_GEMMA_4,
    ),
    "gemma4_unified": Settings(given={"vision_config": {"pooling_kernel_size": 2}}, **_GEMMA_4),
    "glm46v": Settings(given=_HALF_ROTARY, shown=_GLM),
    "glm4v": Settings(given=_HALF_ROTARY, shown=_GLM),
    "glm4v_moe": Settings(images_of="glm4v", shown=_GLM),
    "glm5_next": Settings(config={"text_config.index_kpool": 2}, images={"min_image_tokens": 4}, shown=_GLM),
    "glm_ocr": Settings(processor_of="glm46v", shown=_GLM),
    "glmga": Settings(given=_HALF_ROTARY, processor_of="glm46v", images_of="glmga", shown=_GLM),
    "got_ocr2": Settings(
        config={"vision_config.image_size": 16 * TILE, "vision_config.global_attn_indexes": []},
        images={"size": _square(16 * TILE)},
    ),
    "granite4_vision": Settings(
        given={"deepstack_layer_map": [[-1, 0], [-2, 1]], "downsample_rate": "1/2"},
        config={"spatial_target_layers": [0, 1, 0, 1], "vision_config.hidden_size": 64},
        processor={"downsample_rate": "1/2"},
    ),
    "granite_docling": Settings(config={"vision_config.scale_factor": 2}),
    "hunyuan_vl": Settings(
        given={"text_config": {"head_dim": 128}},
        config={"vision_config.max_image_size": 2 * TILE},
        shown=_BETWEEN_MARKERS,
    ),
    "idefics2": Settings(
        config={"perceiver_config.resampler_n_latents": 4, "perceiver_config.hidden_size": TEXT_WIDTH}
    ),
    "idefics3": Settings(images={"size": {"longest_edge": 2 * TILE}}),
    "inkling2": _INKLING_2,
    "inkling2_loop": _INKLING_2,
    "instructblip": _BLIP_2,
    "kimi_k25": Settings(
        config={"projection_hidden_size": WIDTH}, images={"size": {"max_height": 512, "max_width": 512}}
    ),
    "lfm2_vl": Settings(
        given={"text_config": {"num_hidden_layers": 2, "full_attn_idxs": [1]}},
        images={"encoder_patch_size": PATCH, "tile_size": TILE, "min_image_tokens": 4, "max_image_tokens": 16},
    ),
    "lighton_ocr": _MISTRAL,
    "llama4": Settings(
        config={
            "vision_config.intermediate_size": 4 * WIDTH,
            "vision_config.vision_output_dim": WIDTH,
            "vision_config.projector_input_dim": WIDTH,
            "vision_config.projector_output_dim": WIDTH,
        },
        tokens={"image_token": "<|image|>"},
    ),
    "llava_onevision1_5": Settings(images={"temporal_patch_size": 1}),
    "minimax_m3_vl": Settings(markers=("]<]image[>[", "]<]video[>[", "]<]start of image[>[", "]<]end of image[>[")),
    "mistral3": _MISTRAL,
    "mistral_large4": _MISTRAL,
    "mllama": Settings(
        config={
            "vision_config.intermediate_layers_indices": [0],
            "vision_config.vision_output_dim": 2 * WIDTH,
            "text_config.cross_attention_layers": [1],
        }
    ),
    "molmo2": Settings(ids=_MOLMO_TOKENS, **_MOLMO),
    "molmo3": Settings(
        **_MOLMO | {"tokens": {f"{name}_token": token for name, token in _MOLMO_TOKENS.items()}}, ids=_MOLMO_TOKENS
    ),
    "muse_glimmer": Settings(config=_MUSE),
    "muse_spark": Settings(
        config=_MUSE
        | {
            "audio_config.hidden_sizes": [8] * 4,
            "audio_config.depths": [1] * 4,
            "audio_config.patch_sizes": [2] * 4,
            "audio_config.num_hidden_layers": 4,
            "text_config.moe_hidden_size": WIDTH,
        }
    ),
    "ovis2": Settings(config={"vision_config.hidden_stride": 2, "hidden_size": TEXT_WIDTH, "vocab_size": 511}),
    "paligemma": Settings(
        config={"vision_config.projection_dim": TEXT_WIDTH, "projection_dim": TEXT_WIDTH},
        images={"image_seq_length": SIDE**2},
    ),
    "perception_lm": Settings(images={"tile_size": TILE, "max_num_tiles": 2}),
    "pp_chart2table": Settings(
        config={"vision_config.image_size": 2 * TILE}, images={"size": _square(2 * TILE)}, shown="<|image_token|>" * 4
    ),
    "qianfan_ocr": Settings(shown="<image>"),
    "qwen2_5_omni_thinker": Settings(processor_of="qwen2_5_omni", **_OMNI),
    "qwen2_vl": Settings(config={"vision_config.hidden_size": TEXT_WIDTH}),
    "qwen3_omni_moe_thinker": Settings(processor_of="qwen3_omni_moe", **_OMNI),
    "qwen3_vl_moe": Settings(images_of="qwen3_vl"),
    "qwen4_exp": Settings(given={"text_config": INDEXER}),
    "shieldgemma2": Settings(config=_GEMMA_3.config, processor_of="gemma3"),
    "smolvlm": Settings(images={"size": {"longest_edge": 2 * TILE}}),
    "step3p7": Settings(
        given={"text_config": {"sliding_window": 512}},
        config={"vision_config.image_size": 2 * TILE},
        images={"size": _square(2 * TILE), "patch_size": TILE, "vision_patch_size": PATCH},
    ),
    "unlimited_ocr": Settings(
        config={
            "vision_config.sam_config.downsample_channels": [WIDTH, WIDTH],
            "vision_config.sam_config.image_size": 2 * TILE,
        },
        images={"size": _square(2 * TILE), "tile_size": TILE, "maximum_pad_value": TILE},
    ),
    "vipllava": Settings(config={"vision_feature_layer": [-2, -1]}),
}
