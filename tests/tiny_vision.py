"""Four-layer image-text models with random weights, saved as published ones are, and chats with images for them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests.tokenizers import plain_tokenizer

FAMILIES = ("idefics3", "llava", "gemma3", "qwen2_5_vl", "qwen3_vl")

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_QWEN_MARKERS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}


def _content(image):
    """The part of a template that writes a turn's content, which is a string or a list of parts."""
    return (
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    )


def _tokenizer(markers, named, *, ends_turn, adds_bos=False):
    tokenizer = plain_tokenizer(adds_bos=adds_bos, markers=(*markers, *named.values()))
    return type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token="<|bos|>",
        eos_token=ends_turn,
        pad_token="<|eos|>",
        extra_special_tokens=named,
    )


def _idefics3():
    """Up to four tiles and a view of the whole, of four tokens each."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    markers = ("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles)
    tokenizer = _tokenizer(markers, {}, ends_turn="<end_of_utterance>")
    template = (
        "<|bos|>{% for turn in messages %}{{ turn.role | capitalize }}:"
        "{{ '' if turn.content is not string and turn.content[0].type == 'image' else ' ' }}"
        + _content("<image>")
        + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    config = {
        "text_config": {"model_type": "llama"},
        "vision_config": {**_TOWER, "image_size": 16},
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.pad_token_id,
    }
    return config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)


def _llava():
    """Nine tokens, from the tower's last layer but one: its last layer gets no gradient, as in the published model."""
    tokenizer = _tokenizer(("</s>",), {"image_token": "<image>"}, ends_turn="</s>", adds_bos=True)
    template = (
        "{% for turn in messages %}{{ turn.role | upper }}: "
        + _content("{{ '<image>\n' }}")
        + "{{ '</s>' if turn.role == 'assistant' else ' ' }}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    config = {
        "text_config": {"model_type": "llama"},
        "vision_config": {**_TOWER, "model_type": "clip_vision_model", "image_size": 12, "num_hidden_layers": 3},
        "image_token_index": tokenizer.image_token_id,
        "image_seq_length": 9,
    }
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, transformers.LlavaProcessor(images, tokenizer, chat_template=template, **options)


def _gemma3():
    """Nine tokens that all see each other, which is more than the window holds."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(("<start_of_turn>", "<end_of_turn>"), named, ends_turn="<|eos|>", adds_bos=True)
    template = (
        "{{ bos_token }}{% for turn in messages %}"
        "<start_of_turn>{{ 'model' if turn.role == 'assistant' else turn.role }}\n"
        + _content("<start_of_image>")
        + "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    config = {
        "text_config": {
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
        "vision_config": {**_TOWER, "image_size": 24, "vision_use_head": False},
        "mm_tokens_per_image": 9,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()},
    }
    return config, transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=9)


def _qwen(processor_class, text, tower):
    """A token for each 8 by 8 pixels, from 4 to 24 of them."""
    tokenizer = _tokenizer(("<|im_start|>", "<|im_end|>"), _QWEN_MARKERS, ends_turn="<|im_end|>")
    template = (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
        + _content("<|vision_start|><|image_pad|><|vision_end|>")
        + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    images = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 4 * 64, "longest_edge": 24 * 64}, patch_size=4
    )
    # A low base, so that the sections for height and width turn far enough to matter on a small grid.
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], **text.pop("rope", {})}
    config = {
        "text_config": {"rope_parameters": rope, **text},
        "vision_config": {**_QWEN_TOWER, **tower},
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_MARKERS.items()},
    }
    return config, _without_video(processor_class)(images, tokenizer, chat_template=template)


def _qwen2_5_vl():
    return _qwen(transformers.Qwen2_5_VLProcessor, {}, {"depth": 2, "fullatt_block_indexes": [1], "window_size": 16})


def _qwen3_vl():
    text = {"head_dim": 16, "rope": {"mrope_interleaved": True}}
    tower = {"depth": 4, "deepstack_visual_indexes": [0, 1, 2], "num_position_embeddings": 36}
    return _qwen(transformers.Qwen3VLProcessor, text, tower)


def _qwen3_5():
    """It also has a class for its text alone, and its linear attention takes the plain path."""
    text = {"head_dim": 16, "rope": {"mrope_interleaved": True, "partial_rotary_factor": 1.0}}
    text |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return _qwen(transformers.Qwen3VLProcessor, text, {"depth": 2, "num_position_embeddings": 36})


_BUILDERS = dict(zip(FAMILIES, (_idefics3, _llava, _gemma3, _qwen2_5_vl, _qwen3_vl), strict=True))
_BUILDERS["qwen3_5"] = _qwen3_5


def _without_video(stock):
    """The stock class, less the part that needs torchvision. Its name stays, since that is what a folder records."""
    attributes = [name for name in stock.get_attributes() if name != "video_processor"]
    return type(stock.__name__, (stock,), {"get_attributes": classmethod(lambda cls: attributes)})


def save_tiny_vlm(name, folder, **text_config_changes):
    settings, processor = _BUILDERS[name]()
    tokenizer = processor.tokenizer
    tokens = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    text = _DECODER | tokens | {"vocab_size": len(tokenizer)} | settings["text_config"] | text_config_changes
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][: text["num_hidden_layers"]]
    if name.startswith("qwen"):
        settings["vision_config"]["out_hidden_size"] = text["hidden_size"]
    config = AutoConfig.for_model(name, **settings | {"text_config": text})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            # Norms at one and biases at zero would hide faults, and Gemma 3's projector starts at zero.
            parameter += 0.08 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.chat_template = processor.chat_template
    processor.save_pretrained(folder)
    return folder


def stock_processor(folder):
    name = json.loads((Path(folder) / "processor_config.json").read_text())["processor_class"]
    stock = getattr(transformers, name)
    loader = _without_video(stock) if "video_processor" in stock.get_attributes() else AutoProcessor
    return loader.from_pretrained(folder, backend="pil")


_SIZES = ((24, 24), (40, 16), (16, 32), (48, 32), (17, 29), (32, 12))
_WORDS = [
    "one",
    "two",
    "three",
    "card",
    "coffee",
    "tea",
    "small",
    "large",
    "weather",
    "today",
    "world",
    "order",
    "answer",
]


def image_rows(folder, count, seed=0):
    """Chats in TRL's form. Each ten hold every case once, with images of their own."""
    generator = np.random.default_rng(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)

    def picture(name, size):
        path = Path(folder).resolve() / f"image-{seed}-{name}.png"
        # Coarse noise, which resizing does not average to the same grey in every image.
        coarse = Image.fromarray(generator.integers(0, 256, (5, 5, 3), dtype=np.uint8))
        coarse.resize(size, Image.Resampling.BILINEAR).save(path)
        return path

    def words():
        return " ".join(generator.choice(_WORDS, generator.integers(1, 6)))

    rows = []
    for group in range(-(-count // 10)):
        # The first two are of one size, so that their placeholders are equal too.
        a, b, c, d = (
            picture(f"{group}{name}", _SIZES[(3 * group + offset) % len(_SIZES)])
            for name, offset in zip("abcd", (0, 0, 1, 2), strict=True)
        )
        reply = words()
        rows += [
            _row([a, "What is that?"], [reply]),
            _row([b, "What is that?"], [reply]),
            _row([a, "Name the intent."], [words()]),
            _row(["Hello world, what is the weather like?"], [words()]),
            _row([f"Please order {words()}."], [words()]),
            _row([c, " or ", d, "?"], [words()]),
            _row(["Hello.", a, "What is that?"], [words()]),
            _row([c, "What is that?"], [words()], ["And now?", b], [words()]),
            _row(["Thank you very much.", a, "What is that?"], [words()]),
            _row([d, words()], [words()]),
        ]
    return rows[:count]


def _row(*turns):
    messages = [
        {
            "role": ("user", "assistant")[index % 2],
            "content": [
                {"type": "image"} if isinstance(part, Path) else {"type": "text", "text": part} for part in turn
            ],
        }
        for index, turn in enumerate(turns)
    ]
    return {"messages": messages, "images": [str(part) for turn in turns for part in turn if isinstance(part, Path)]}


def stock_inputs(processor, row):
    """The whole chat as a batch of one. Labels run from the end of a prompt through its reply's last marker."""
    messages = row["messages"]
    images = [Image.open(path).convert("RGB") for path in row.get("images") or []]

    def encode(turns, **options):
        text = processor.apply_chat_template(turns, tokenize=False, **options)
        shown = sum(
            part["type"] == "image" for turn in turns if isinstance(turn["content"], list) for part in turn["content"]
        )
        # As `apply_chat_template` does when it tokenizes: a template that writes BOS gets no second one.
        adds = not text.startswith(processor.tokenizer.bos_token)
        return processor(
            text=[text], images=[images[:shown]] if shown else None, add_special_tokens=adds, return_tensors="pt"
        )

    inputs = dict(encode(messages))
    ids = inputs["input_ids"][0].tolist()
    special = set(processor.tokenizer.added_tokens_decoder)
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    for index, turn in enumerate(messages):
        if turn["role"] == "assistant":
            prompt = encode(messages[:index], add_generation_prompt=True)["input_ids"][0].tolist()
            assert ids[: len(prompt)] == prompt, "a token spans the prompt and the reply"
            end = next(position for position in range(len(prompt), len(ids)) if ids[position] in special) + 1
            inputs["labels"][0, len(prompt) : end] = inputs["input_ids"][0, len(prompt) : end]
    return inputs
