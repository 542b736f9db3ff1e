"""What the tiny models cannot show: the widths of published ones, and processors that read their part for videos."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from meshtune.components.config.schema import ModelConfig
from meshtune.components.engine.narrowing import Level, narrowed
from meshtune.components.model.settings import with_depth
from meshtune.components.model.source import ModelSource
from tests.tokenizers import chat_tokenizer


def text(hidden_size, heads, sections=None):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}}
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "num_key_value_heads": 4, "vocab_size": 16}
    return sizes | {"pad_token_id": 0} | (rope if sections else {})


def patches(width):
    return {"pixel_values": torch.rand(4, width), "image_grid_thw": torch.tensor([[1, 2, 2]])}


@pytest.mark.parametrize(
    ("model_type", "text_config", "vision_config", "inputs"),
    [
        pytest.param("qwen2_vl", text(3584, 28, [16, 24, 24]), {"depth": 1}, patches(1176), id="hidden_size is output"),
        pytest.param(
            "qwen3_vl",
            text(2048, 16, [24, 20, 20]) | {"num_key_value_heads": 16},
            {"depth": 1, "hidden_size": 1024, "out_hidden_size": 2048, "deepstack_visual_indexes": [0]},
            patches(1536),
            id="the decoder is twice the tower",
        ),
        pytest.param(
            "kimi_k25",
            {"vocab_size": 16},
            {"num_hidden_layers": 1},
            patches(588) | {"pixel_values": torch.rand(4, 3, 14, 14)},
            id="the projector repeats the tower's width",
        ),
        pytest.param(
            "llama4",
            text(5120, 40),
            {"num_hidden_layers": 1, "hidden_size": 1408, "image_size": 28}
            | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 8),
            {"pixel_values": torch.rand(1, 3, 28, 28)},
            id="the tower's MLP is as wide as four patches",
        ),
    ],
)
def test_the_narrowest_copy_takes_an_image(model_type, text_config, vision_config, inputs):
    config = AutoConfig.for_model(model_type, text_config=text_config, vision_config=vision_config)
    config.image_token_id = 5
    narrow = narrowed(with_depth(config, 1), Level.HEAD_SIZE, divisor=1)
    ids = torch.tensor([[1, 5, 2]])
    kinds = {"mm_token_type_ids": (ids == 5).int()} if "rope_parameters" in text_config else {}

    logits = AutoModelForImageTextToText.from_config(narrow)(input_ids=ids, use_cache=False, **inputs, **kinds).logits

    assert logits.shape == (1, 3, 16) and narrow.text_config.hidden_size <= 64


def test_a_processor_that_reads_its_part_for_videos_loads_without_one(tmp_path):
    names = [
        "image",
        "video",
        *(f"{kind}_{end}" for kind in ("image", "slice", "image_id") for end in ("start", "end")),
    ]
    chat_tokenizer().save_pretrained(tmp_path)
    file = tmp_path / "tokenizer_config.json"
    named = {"extra_special_tokens": {f"{name}_token": f"<{name}>" for name in names}}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    AutoConfig.for_model("minicpmv4_6").save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "MiniCPMV4_6ImageProcessor"}')
    (tmp_path / "model.safetensors").touch()

    source = ModelSource.open(ModelConfig(pretrained_model_name_or_path=str(tmp_path)))

    assert source.processor().token == "<image>"
