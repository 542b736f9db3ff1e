"""What the `model` section names: its config and tokenizer, without its weights."""

import copy
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import CHAT_TEMPLATE_FILE

from meshtune.components.config.quantization import Fp8Config, QatConfig, QuantizationConfig
from meshtune.components.config.schema import ModelConfig
from meshtune.components.data.images import ImageProcessor, ImageSupport
from meshtune.components.errors import UserError
from meshtune.components.model import opening
from meshtune.components.model.adapter import Adapter
from meshtune.components.model.hub import Home
from meshtune.components.model.new_tokens import edit_tokenizer, token_count, with_vocab_size
from meshtune.components.model.processor import has_processor_files, legacy_template, load_processor
from meshtune.components.model.quantization.files import StoredQuantization
from meshtune.components.model.settings import eos_ids, with_tie

logger = logging.getLogger(__name__)

_OF_THE_WHOLE = re.compile(r"\.(language_model|visual|vision_\w+|multi_modal_projector)\.")


@dataclass(frozen=True)
class ModelSource:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase | None
    weights: str | None
    """The folder of the weights; None for random ones. A hub model's arrive there with `weight_files`."""
    trust_remote_code: bool = False
    definition: dict[str, Any] = field(default_factory=dict)
    """The settings as they are written down, which no upgrade of transformers changes."""
    home: Home | None = None
    """Where the config is from, unless the `model` section spells it out."""
    tokenizer_home: Home | None = None
    opened_config: PreTrainedConfig | None = None
    """`config`, before any caller cut the model down."""
    has_scalar_head: bool = False
    adapter: Adapter | None = None
    """If the section names one. `config`, `weights` and `home` are then its base model's."""
    is_untied: bool = False
    """Whether `config` has lost the base model's tie, because the adapter changes the embedding or the head."""
    stored_rows: int = 0
    """The size of the vocabulary in the base model's files. `config` has the run's."""
    new_rows: range = range(0)
    """The tokens that those files know nothing of. The first few may lie in spare rows."""
    adapter_rows: int = 0
    """How many tokens the adapter was trained with."""
    tokenizer_edits: dict[str, Any] = field(default_factory=dict)
    """What the section has changed in the tokenizer's settings."""
    stored_as: StoredQuantization | None = None
    """If the files are quantized."""
    nf4: QuantizationConfig | None = None
    """Set by a run that holds the model's frozen weights in 4 bits."""
    rounding: Fp8Config | QatConfig | None = None
    """Set by a run whose matmuls round."""
    has_tower: bool = False
    """Whether it is built as an image-text-to-text model. Some types also have a class for their text alone."""
    processor_options: dict[str, Any] = field(default_factory=dict)
    images: ImageProcessor | None = None
    """Set by a run that gives the model images."""

    @classmethod
    def open(cls, section: ModelConfig, commits: Mapping[str, str] | None = None) -> Self:
        """`commits` holds hub ids to those commits, wherever their branches have moved since."""
        transformers.logging.disable_progress_bar()
        commits, has_weights = commits or {}, section.pretrained_model_name_or_path is not None
        name = opening.expanded(section.pretrained_model_name_or_path if has_weights else section.config)
        key = "model.pretrained_model_name_or_path" if has_weights else "model.config"
        with opening.blaming(key, name):
            named = None
            if name is not None:
                named = opening.find_home(name, commits.get(name, section.revision), section.subfolder)
            adapter = Adapter.open(named, key) if named and named.holds_an_adapter() else None
        if section.base_model and not adapter:
            raise UserError(f"model.base_model is for an adapter, and {key} names none. Leave it out.")
        home = opening.base_of(adapter, opening.expanded(section.base_model), commits, key) if adapter else named
        with opening.blaming(key, home.name if home else None):
            written = opening.written_settings(section, home)
            config = opening.load_config(section, home, written)
        if section.revision and not (named and named.commit):
            logger.warning("model.revision has no effect, because the model is not from the hub.")
        is_causal, takes_images = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING, _takes_images(config)
        if not (is_causal or takes_images or section.trust_remote_code):
            raise UserError(f"{key}: '{config.model_type}' is not a causal language model.")
        stored_as = StoredQuantization.take_from(config, f"{key}: '{home and home.name}'", has_weights)
        tokenizer_home = opening.find_tokenizer(section, [one for one in (named, home) if one], commits)
        tokenizer = tokenizer_home and opening.load_tokenizer(tokenizer_home, section.trust_remote_code)
        if adapter and tokenizer and tokenizer_home is home and (adapter.home.folder / CHAT_TEMPLATE_FILE).is_file():
            tokenizer.chat_template = (adapter.home.folder / CHAT_TEMPLATE_FILE).read_text(encoding="utf-8")
        if tokenizer and tokenizer_home and takes_images and not is_causal:
            tokenizer.chat_template = legacy_template(tokenizer_home) or tokenizer.chat_template
        adapter = adapter if has_weights else None
        keeps_tower = takes_images and (not is_causal or section.processor is not None)
        if adapter and takes_images and is_causal and _has_text_class(config):
            keeps_tower = _is_for_the_whole(adapter, keeps_tower)
        stored, before = config.get_text_config().vocab_size, token_count(tokenizer)
        edits = edit_tokenizer(tokenizer, section)
        after = token_count(tokenizer) if edits else before
        if tokenizer and section.tokenizer and after > before and has_weights:
            # The weights may be from a run of this same section, and then have trained rows for its new tokens.
            own = opening.own_tokenizer([named, home], section.trust_remote_code)
            known, ours = own.get_vocab() if own else {}, tokenizer.added_tokens_decoder
            before = next((new for new in range(before, after) if known.get(str(ours.get(new))) != new), after)
        of_adapter = adapter.rows(stored, before) if adapter else 0
        is_untied = bool(
            adapter and getattr(config, "tie_word_embeddings", False) and adapter.changes_vocabulary_weights(of_adapter)
        )
        config = with_tie(config, False) if is_untied else config
        source = cls(
            config=config,
            tokenizer=tokenizer,
            weights=str(home.folder) if home and has_weights else None,
            trust_remote_code=section.trust_remote_code,
            definition=written | section.overrides,
            home=home,
            tokenizer_home=tokenizer_home,
            opened_config=config,
            adapter=adapter,
            is_untied=is_untied,
            stored_rows=stored,
            new_rows=range(min(before, stored), after) if after > before else range(0),
            adapter_rows=of_adapter if of_adapter > stored else min(before, stored),
            tokenizer_edits=edits,
            stored_as=stored_as,
            has_tower=keeps_tower,
            processor_options=section.processor or {},
        )
        return source.resized(max(stored, of_adapter, after if after > before or section.tokenizer else 0))

    def processor(self) -> ImageProcessor:
        """Loaded on the first call, so that text needs neither its files nor Pillow."""
        return self.images or self._processor

    @cached_property
    def _processor(self) -> ImageProcessor:
        if not _takes_images(self.config):
            raise UserError(f"the model, of type '{self.config.model_type}', takes no images. Choose one that does.")
        homes = self.adapter.home if self.adapter else None, self.home, self.tokenizer_home
        if not (home := next((one for one in homes if one and has_processor_files(one)), None)) or not self.tokenizer:
            raise UserError("the model has no processor files for images. Name a model or model.tokenizer that has.")
        return ImageProcessor(
            load_processor(home, self.config, self.tokenizer, self.processor_options, self.trust_remote_code)
        )

    @property
    def image_support(self) -> ImageSupport:
        return ImageSupport(self.processor, self.has_tower)

    @property
    def drops_tower(self) -> bool:
        """Whether it is built from its type's class for text alone, in which the weights have other names."""
        return _takes_images(self.config) and self.auto_class is AutoModelForCausalLM and _has_text_class(self.config)

    def for_images(self) -> Self:
        if self.adapter and self.drops_tower:
            raise UserError(f"{self.adapter} is for the model without its vision tower, so it takes no images.")
        return replace(self, has_tower=True, images=self.processor())

    def resized(self, size: int) -> Self:
        """With that many rows for tokens, which are at least the stored ones."""
        first = self.new_rows.start if self.new_rows else self.stored_rows
        rows = range(first, size if size > self.stored_rows else min(self.new_rows.stop, size))
        source = self if size == self.vocab_size else self._changed(lambda config: with_vocab_size(config, size))
        return replace(source, new_rows=rows)

    def uncut(self) -> Self:
        """With all its layers, so that a check of the first few has the same verdict as the run."""
        is_whole = self.opened_config is None or self.config is self.opened_config
        return self if is_whole else replace(self, config=self.opened_config)

    def without_new_rows(self) -> Self:
        return replace(self.resized(self.stored_rows), new_rows=range(0))

    def own_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The one that came with the weights, as it came."""
        homes = [self.adapter.home if self.adapter else None, self.home]
        if opening.first_with_a_tokenizer(homes) is self.tokenizer_home and not self.tokenizer_edits:
            return self.tokenizer
        return opening.own_tokenizer(homes, self.trust_remote_code)

    def without_adapter(self) -> Self:
        """The base model, as its own files have it."""
        source = self._changed(lambda config: with_tie(config, True)) if self.is_untied else self
        return replace(source, adapter=None, is_untied=False)

    def _changed(self, change: Callable[[PreTrainedConfig], PreTrainedConfig]) -> Self:
        config = change(self.config)
        opened = config if self.config is self.opened_config else change(self.opened_config)
        return replace(self, config=config, opened_config=opened)

    def as_reward_model(self, dtype: torch.dtype) -> Self:
        """With a scalar head in the place of the vocabulary's, and stored with no less precision than `dtype`."""
        if type(self.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not self._own_classifier:
            raise UserError(
                f"method.name: reward needs a model that AutoModelForSequenceClassification loads, and transformers "
                f"has no such class for '{self.config.model_type}'. Choose another model."
            )
        config, opened = copy.deepcopy((self.config, self.opened_config))  # Still one object, if they were.
        for one in filter(None, (config, opened)):
            one.num_labels, one.dtype = 1, torch.promote_types(self.dtype, dtype)
        return replace(self, config=config, opened_config=opened, has_scalar_head=True)

    @property
    def stored_nf4(self) -> QuantizationConfig | None:
        """How the base model can be held in 4 bits at no loss: its files are, or its adapter was trained on it so."""
        return (self.adapter.nf4 if self.adapter else None) or (self.stored_as.nf4 if self.stored_as else None)

    @property
    def _own_classifier(self) -> bool:
        return self.trust_remote_code and "AutoModelForSequenceClassification" in getattr(self.config, "auto_map", ())

    @property
    def auto_class(self) -> Any:
        if self.has_scalar_head:
            return AutoModelForSequenceClassification
        return AutoModelForImageTextToText if self.has_tower else AutoModelForCausalLM

    def weight_files(self) -> list[Path]:
        """The first call downloads them."""
        return self.home.weight_files() if self.home and self.weights else []

    @property
    def name(self) -> str | None:
        return self.home.name if self.home else None

    @property
    def commits(self) -> dict[str, str]:
        homes = self.tokenizer_home, self.adapter and self.adapter.home, self.home
        return {home.name: home.commit for home in homes if home and home.commit}

    @property
    def weight_folders(self) -> list[Path]:
        homes = (self.home, self.adapter and self.adapter.home) if self.weights else ()
        return [home.folder.resolve() for home in homes if home]

    @property
    def vocabulary(self) -> dict[str, int]:
        """The tokenizer's, which may have fewer tokens than the model has rows."""
        return self.tokenizer.get_vocab() if self.tokenizer else {}

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model is stored in, and that it is exported in."""
        return self.config.dtype or torch.float32

    @property
    def base_model(self) -> str | None:
        """The hub id or absolute path of the weights. For an adapter, of those that it is for."""
        return self.home.location if self.home and self.weights else None

    def generation_config(self) -> GenerationConfig:
        generation, tokenizer = self._stored_generation_config(), self.tokenizer
        if tokenizer and "eos_token" in self.tokenizer_edits:
            stops = [tokenizer.eos_token_id, *eos_ids(generation)]
            generation.eos_token_id = [token for token in dict.fromkeys(stops) if token is not None]
        if tokenizer and "pad_token" in self.tokenizer_edits:
            generation.pad_token_id = tokenizer.pad_token_id
        if self.tokenizer_edits:
            generation._from_model_config = False  # Otherwise loading may derive it from config.json again.
        return generation

    def _stored_generation_config(self) -> GenerationConfig:
        for folder in reversed(self.weight_folders):
            with suppress(OSError):  # The file is optional.
                return GenerationConfig.from_pretrained(folder)
        return GenerationConfig.from_model_config(self.config)


def _takes_images(config: PreTrainedConfig) -> bool:
    """As tokens of its one decoder."""
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def _has_text_class(config: PreTrainedConfig) -> bool:
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return len({mapping.get(type(config), None) for mapping in mappings}) > 1


def _is_for_the_whole(adapter: Adapter, is_asked_for: bool) -> bool:
    """The names of its weights tell which class it is for, unless it adapts only the head."""
    keys = adapter.tensors()
    if any(map(_OF_THE_WHOLE.search, keys)):
        return True
    if is_asked_for and any(".layers." in key for key in keys):
        raise UserError(f"model.processor: {adapter} is for the model without its vision tower, so it takes no images.")
    return is_asked_for
