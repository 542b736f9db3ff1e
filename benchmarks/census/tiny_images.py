"""A tiny image-text model of any type, saved with its stock processor as a user's would be."""

import copy
import inspect
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedConfig
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from benchmarks.census.image_types import GRIDS, PATCH, SIDE, TEXT_WIDTH, TILE, TYPES, WIDTH, Settings
from benchmarks.census.tiny import keep_few_layers, lower_counts, random_model
from meshtune.components.engine.narrowing import Level, narrowed
from meshtune.components.model.settings import layer_overrides, setting, without_dropout
from tests.tiny_vision import image_rows
from tests.tokenizers import plain_tokenizer

ROWS_OF_A_STEP = 6
_VOCAB_SIZE = 511
_MOST_PARAMETERS = 20_000_000
_MOST_TOKENS = 1024
_REACH = 16  # Shorter than a row, but long enough for a reply to see its image.
_ROWS = (0, 1, 3, 4, 2, 7, 6, 13)
# The settings of all that is not the decoder, by the kind of their name.
_TOWER = {
    r"^(out|text)_hidden_size$|^adapter_out_dim$|^output_dim$": TEXT_WIDTH,
    r"(hidden|input|intermediate)_size$|(hidden|embed|mlp|ffn|projection|_in)_dim$": WIDTH,
    r"proj_dims$|^d_model$|_channels$": WIDTH,
    r"heads$": 2,
    r"head_dim$": WIDTH // 2,
    r"^(num_hidden|n|encoder|num_global)_layers$|^depth$": 2,
    r"^(num_embeddings|codebook_size|vocab_size)$": 32,
    r"^num_(local_)?experts$": 4,
    r"^num_res_blocks$": 1,
}
# As first drawn, a state decays at once and streams hardly mix. These gradients are then mostly rounding, in stock too.
_LIVELY = {r"A_log$": -2.0, r"hc[._]scale$": 1.0}
_NEEDS_TORCHVISION = "its processor needs torchvision"
_MARKER = re.compile(r"<[|/]?[\w|@-]+>|\[[A-Z_]{3,}\]")
_TOKEN_ID = re.compile(r"(\w+?)(_token)?_(id|index)")


def save_tiny_image_model(model_type: str, folder: Path) -> None:
    """Raises what the narrowest try raises, if stock transformers can train none of them."""
    own = TYPES.get(model_type, Settings())
    if (own.processor_of or model_type) not in PROCESSOR_MAPPING_NAMES:
        raise ValueError("transformers names no processor for it")
    config = without_dropout(AutoConfig.for_model(model_type, **copy.deepcopy(own.given)))
    failures = []
    for level in Level:
        try:
            shutil.rmtree(folder, ignore_errors=True)
            small = _shrunk(config, level, own)
            processor = _processor(model_type, small, own)
            processor.save_pretrained(folder)
            _point_at_tokens(small, processor, own)
            small.save_pretrained(folder)
            return _save_weights(folder)
        except Exception as error:
            failures.append(error)
    raise failures[0]


def census_rows(folder: Path) -> list[dict[str, Any]]:
    """Two images under one text, two rows with none, the first image again, and a chat with an image in each turn.

    The second step has one row with an image and one without, so that one of two ranks gets none.
    """
    rows = image_rows(folder, max(_ROWS) + 1)
    return [rows[index] for index in _ROWS]


def _parts(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _parts(value)


def _shrunk(config: PreTrainedConfig, level: Level, own: Settings) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if setting(text, "hidden_size") is None:
        raise ValueError("its config has no decoder of text")
    if "num_hidden_layers" not in own.given.get("text_config", {}):
        keep_few_layers(text)
    lower_counts(text)
    sections = (setting(text, "rope_parameters") or {}).get("mrope_section")
    # A flat config holds its tower too, which shrinks by other rules below.
    narrow = narrowed(text, level, divisor=2)
    vars(text).update({name: value for name, value in vars(narrow).items() if name not in text.sub_configs})
    for name, value in list(vars(text).items()):
        if "vocab_size" in name and value:
            setattr(text, name, _VOCAB_SIZE)
        elif re.search(r"window(_size)?$|chunk_size$|index_topk|indexer_budget", name) and value:
            setattr(text, name, _REACH)
    if sections or "mrope_section" in text.ignore_keys_at_rope_validation:
        _divide_rope(text)
    for part in _parts(config):
        if part is not text:
            _shrink_tower(part, text.hidden_size)
    if setting(config, "image_grid_pinpoints"):
        config.image_grid_pinpoints = GRIDS
    for path, value in own.config.items():
        *owners, name = path.split(".")
        owner = config
        for step in owners:
            owner = getattr(owner, step)
        setattr(owner, name, text.hidden_size if value is TEXT_WIDTH else copy.deepcopy(value))
    return config


def _divide_rope(text: PreTrainedConfig) -> None:
    """Time, height and width share a head's rotary pairs. The base is low, so that a small grid turns them all."""
    head_size = setting(text, "head_dim") or text.hidden_size // text.num_attention_heads
    ropes = [rope for rope in text.rope_parameters.values() if isinstance(rope, dict)] or [text.rope_parameters]
    for rope in ropes:
        if "partial_rotary_factor" in rope:
            rope["partial_rotary_factor"] = text.partial_rotary_factor = max(0.5, rope["partial_rotary_factor"])
        pairs = int(head_size * rope.get("partial_rotary_factor", 1)) // 2
        third = round(pairs / 3)
        rope |= {"mrope_section": [third, third, pairs - 2 * third], "rope_theta": 100.0}


def _shrink_tower(part: PreTrainedConfig, text_width: int) -> None:
    if layer_overrides(part):
        part.per_layer_config = None
    depth = setting(part, "num_hidden_layers") or setting(part, "depth")
    for name, value in list(vars(part).items()):
        wanted = next((size for pattern, size in _TOWER.items() if re.search(pattern, name)), None)
        if type(value) is int and wanted:
            setattr(part, name, text_width if wanted is TEXT_WIDTH else min(value, wanted))
        elif size := {"image_size": TILE, "patch_size": PATCH}.get(name):
            setattr(part, name, size if type(value) is int else [size] * len(value))
        elif isinstance(value, list | tuple) and name.endswith("_indexes"):
            setattr(part, name, [0, 1][-len(value) :] if name.startswith("deepstack") else [1])
        elif isinstance(value, list | tuple) and len(value) == depth:
            setattr(part, name, [value[0], value[-1]])
        elif name == "num_position_embeddings":
            setattr(part, name, SIDE**2)


def _processor(model_type: str, config: PreTrainedConfig, own: Settings) -> Any:
    relative = own.processor_of or model_type
    stock = getattr(transformers, PROCESSOR_MAPPING_NAMES[relative])
    tower = setting(config, "vision_config") or config
    parts = {}
    for name in stock.get_attributes():
        if "tokenizer" in name:
            parts[name] = _tokenizer(stock, own)
        elif name == "image_processor":
            parts[name] = _image_processor(relative, tower, own)
        elif name == "video_processor":
            parts[name] = _video_processor(relative, own)
        else:
            parts[name] = getattr(transformers, own.feature_extractor)()
    strategy = setting(config, "vision_feature_select_strategy")
    known = {
        "patch_size": PATCH,
        "vision_feature_select_strategy": strategy,
        "num_additional_image_tokens": int(strategy == "default"),
        "spatial_merge_size": setting(config, "spatial_merge_size"),
        "num_query_tokens": setting(config, "num_query_tokens"),
        "num_image_tokens": SIDE**2,
        **dict.fromkeys(("image_seq_len", "image_seq_length"), SIDE**2 // 4),
    }
    options = {name: value for name, value in known.items() if name in inspect.signature(stock.__init__).parameters}
    processor = stock(**parts, **options | own.processor)
    processor.chat_template = _template(_placeholder(config, processor) if own.shown is None else own.shown)
    processor.tokenizer.chat_template = processor.chat_template
    return processor


def _image_processor(model_type: str, tower: PreTrainedConfig, own: Settings) -> Any:
    names = IMAGE_PROCESSOR_MAPPING_NAMES[own.images_of or model_type]
    if not (name := (is_torchvision_available() and names.get("torchvision")) or names.get("pil")):
        raise ImportError(_NEEDS_TORCHVISION)
    stock = getattr(transformers, name)
    defaults = stock().to_dict()
    options: dict[str, Any] = {}
    for name, value in defaults.items():
        if name == "image_grid_pinpoints":
            options[name] = GRIDS
        elif name in ("size", "crop_size", "max_image_size") and isinstance(value, dict):
            options[name] = dict.fromkeys(value, TILE)
        elif name == "scale_resolution":
            options[name] = 2 * TILE
        elif name == "patch_size":
            options[name] = dict.fromkeys(value, PATCH) if isinstance(value, dict) else PATCH
        elif name == "temporal_patch_size":
            options[name] = setting(tower, name) or value
        elif name in ("max_patches", "max_tiles", "max_crops", "max_slice_nums") and value < 100:
            options[name] = 2
    if "merge_size" in defaults and "shortest_edge" in defaults.get("size", {}):  # These count pixels.
        options["size"] = {"shortest_edge": TILE**2, "longest_edge": 4 * TILE**2}
    return stock(**options | own.images)


def _video_processor(model_type: str, own: Settings) -> Any:
    if not is_torchvision_available():
        raise ImportError(_NEEDS_TORCHVISION)
    names = VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type) or VIDEO_PROCESSOR_MAPPING_NAMES["qwen2_vl"]
    return getattr(transformers, names if isinstance(names, str) else names["torchvision"])(**own.videos)


def _tokenizer(processor_class: type, own: Settings) -> Any:
    """It has the markers that the processor's source spells out, and the named tokens that it asks a tokenizer for."""
    source = inspect.getsource(inspect.getmodule(processor_class))
    spelled = dict(re.findall(rf'(\w+_token)(?:: str)? ?= ?\(?\s*(?:AddedToken\()?"({_MARKER.pattern})"', source))
    asked = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source)) | {"image_token"}
    asked -= {"bos_token", "eos_token", "pad_token", "unk_token", "add_bos_token", "add_eos_token"}
    named = {name: spelled.get(name, f"<|{name}|>") for name in sorted(asked)} | own.tokens
    literals = [marker for text in re.findall(r'"[^"\n]*"', source) for marker in _MARKER.findall(text)]
    markers = ["<|turn|>", "<|end|>", *named.values(), *literals, *_MARKER.findall(own.shown or ""), *own.markers]
    backend = plain_tokenizer(markers=dict.fromkeys(markers)).backend_tokenizer
    tokens = {"bos_token": "<|bos|>", "eos_token": "<|end|>", "pad_token": "<|eos|>", "unk_token": "<|eos|>"}
    named = {name: token for name, token in named.items() if name not in own.unnamed}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **tokens)


def _placeholder(config: PreTrainedConfig, processor: Any) -> str:
    token = str(getattr(processor, "image_token", None) or "")
    if setting(config, "vision_start_token_id") is None:
        return token
    ends = [getattr(processor, f"vision_{end}_token", f"<|vision_{end}|>") for end in ("start", "end")]
    processor.tokenizer.add_tokens(ends, special_tokens=True)
    return token.join(ends)


def _template(placeholder: str) -> str:
    return (
        "<|bos|>{% for turn in messages %}<|turn|>{{ turn.role }}\n"
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        "{% if part.type == 'image' %}" + placeholder + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


def stock_inputs(processor: Any, row: dict[str, Any]) -> Any:
    images = [Image.open(path).convert("RGB") for path in row["images"]]
    images = [images] if len(images) > 1 else images or None  # A processor may tile an image only if it is alone.
    text = processor.tokenizer.apply_chat_template(row["messages"], tokenize=False)
    inputs = processor(text=[text], images=images, return_tensors="pt").to(torch.float32)
    if "input_ids" not in inputs:
        raise ValueError("its processor makes no input_ids")
    if (length := inputs["input_ids"].shape[1]) > _MOST_TOKENS:
        raise ValueError(f"a row has {length:,} tokens")
    return inputs


def _point_at_tokens(config: PreTrainedConfig, processor: Any, own: Settings) -> None:
    """An id in the config becomes that of the token of its name, or one that no text has."""
    tokenizer = processor.tokenizer
    with tempfile.TemporaryDirectory() as scratch:
        ids = stock_inputs(processor, census_rows(Path(scratch))[0])["input_ids"][0].tolist()
    commonest = Counter(index for index in ids if index in tokenizer.added_tokens_decoder).most_common(1)[0][0]
    known = {"image": commonest, **{name: tokenizer.convert_tokens_to_ids(token) for name, token in own.ids.items()}}
    spare = iter(range(_VOCAB_SIZE - 1, len(tokenizer), -1))
    for part in _parts(config):
        is_outer = part is config or part is config.get_text_config()
        for name in list(vars(part)):
            if (found := _TOKEN_ID.fullmatch(name)) and (found[2] or found[1] in known) and is_outer:
                kind = found[1]
                token = getattr(processor, f"{kind}_token", None) or getattr(tokenizer, f"{kind}_token", f"<|{kind}|>")
                setattr(part, name, known.setdefault(kind, tokenizer.get_vocab().get(str(token)) or next(spare)))
            elif found and found[2] and getattr(part, name) is not None:
                setattr(part, name, 0)
    if own.finish:
        own.finish(config, tokenizer)


def _save_weights(folder: Path) -> None:
    """From the files as they read back, and only if the stock model trains on what the stock processor makes."""
    config, processor = AutoConfig.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    model = random_model(AutoModelForImageTextToText, config, _MOST_PARAMETERS)
    for name, weight in model.named_parameters():
        for pattern, value in _LIVELY.items():
            if re.search(pattern, name):
                weight.data.fill_(value)
    last = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in census_rows(Path(scratch))[:2]:
            inputs = stock_inputs(processor, row)
            if config.is_encoder_decoder:
                inputs["decoder_input_ids"] = torch.arange(3, 9)[None]
            logits = model(**inputs, use_cache=False).logits
            if not logits.isfinite().all():
                raise ValueError("it does not give finite logits")
            logits.sum().backward()
            last.append(logits[0, -1].detach())
    if torch.allclose(*last, rtol=0, atol=1e-5):  # Such a model would pass whatever became of its images.
        raise ValueError("its logits do not depend on the image")
    model.save_pretrained(folder)
    if AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]:
        raise ValueError("transformers does not load the weights that it has saved")
