"""Everything in a model's folder but the weights: the source's own files, but for what the run has changed."""

import copy
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import CHAT_TEMPLATE_FILE

from meshtune.components.checkpoint.config_file import updated_settings
from meshtune.components.data.tokenizing.chat_template import Templates
from meshtune.components.errors import UserError
from meshtune.components.model.balance import for_inference
from meshtune.components.model.hub import MODEL_FILES, TOKENIZER_FILES, Home
from meshtune.components.model.processor import LEGACY_TEMPLATE, with_options
from meshtune.components.model.quantization.files import without_quantization
from meshtune.components.model.settings import eos_ids
from meshtune.components.model.source import ModelSource

logger = logging.getLogger(__name__)

TOKENIZER_CONFIG, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"


class Assets:
    """The source's files are read at once, because they may be gone when the run ends."""

    def __init__(
        self,
        source: ModelSource,
        model: PreTrainedModel,
        chat_template: Templates | None = None,
        stop_token_ids: Sequence[int] = (),
    ) -> None:
        self.model = model
        """For its structure alone."""
        self.config = for_inference(source.config)
        self._source = source
        self._written = _settings_in(source.home) if source.home else None

        self._generation = generation = source.generation_config()
        # A chat template's end-of-turn token is often not the EOS that the base model stops at.
        known = eos_ids(generation)
        if stop_token_ids:
            generation.eos_token_id = list(dict.fromkeys([*stop_token_ids, *known]))
            generation._from_model_config = False  # Otherwise loading may derive it from config.json again.

        self._tokenizer = tokenizer = copy.copy(source.tokenizer)
        self._model_files = _read(source.home, MODEL_FILES)
        of_adapter = source.adapter.home if source.adapter else None
        self._model_files |= _read(of_adapter, MODEL_FILES)
        self._model_files = with_options(self._model_files, source.processor_options)
        self._tokenizer_files: dict[str, bytes] = {}
        if tokenizer is not None:
            own_names = getattr(tokenizer, "vocab_files_names", {}).values()
            self._tokenizer_files = _read(source.tokenizer_home, [*TOKENIZER_FILES, *own_names])
            if source.tokenizer_home is source.home:  # An adapter may bring a template without a tokenizer.
                self._tokenizer_files |= _read(of_adapter, [CHAT_TEMPLATE_FILE])
            if (
                source.has_tower
                and LEGACY_TEMPLATE in self._tokenizer_files
                and isinstance(own := tokenizer.chat_template, str)
            ):
                self._tokenizer_files[CHAT_TEMPLATE_FILE] = own.encode()  # So that the tokenizer has it too.
            if source.tokenizer_edits:
                self._edit_tokenizer_files(tokenizer, source.tokenizer_edits)
            if _has_a_new_eos(source, tokenizer):
                self.config.get_text_config().eos_token_id = tokenizer.eos_token_id
            if (templates := _after_training(tokenizer.chat_template, chat_template)) != tokenizer.chat_template:
                tokenizer.chat_template = templates
        self._loads_as_it_is: set[bool] = set()

    def pad_with_none_of(self, last_tokens: Collection[int]) -> None:
        """A stock classifier scores the last token that is not padding, so no sample may end with the padding token."""
        tokenizer, config = self._source.tokenizer, self.config.get_text_config()
        ends = {*last_tokens, tokenizer and tokenizer.eos_token_id, None}
        config.pad_token_id = pad = next(
            (token for token in _ways_to_pad(tokenizer, config) if token not in ends), None
        )
        if pad is None:
            logger.warning(
                "Every token ends some sample, so the reward model gets no padding token: score one at a time."
            )
        if pad is None or tokenizer is None or self._tokenizer is None:
            return
        # With padding on the left, a model with a table of positions would see the sample shifted.
        changes = {"pad_token": tokenizer.convert_ids_to_tokens(pad), "padding_side": "right"}
        if pad != tokenizer.pad_token_id:
            logger.info("The reward model pads with %s, which no sample ends with.", changes["pad_token"])
        self._tokenizer = copy.deepcopy(self._tokenizer)
        self._tokenizer.pad_token, self._tokenizer.padding_side = changes.values()
        self._set_in_tokenizer_files(changes)

    def _edit_tokenizer_files(self, tokenizer: PreTrainedTokenizerBase, edits: dict[str, Any]) -> None:
        """Every file that lists the added tokens gets the new ones, whichever of them a reader goes by."""
        files, added = self._tokenizer_files, tokenizer.added_tokens_decoder
        entries = added_token_entries(tokenizer)
        self._set_in_tokenizer_files(edits | {"added_tokens_decoder": entries})
        if "tokenizer.json" in files:
            listed = {"added_tokens": [{"id": index, **entry} for index, entry in entries.items()]}
            files["tokenizer.json"] = json.dumps(json.loads(files["tokenizer.json"]) | listed).encode()
        if "added_tokens.json" in files:
            files["added_tokens.json"] = _json({token.content: index for index, token in added.items()})

    def _set_in_tokenizer_files(self, changes: dict[str, Any]) -> None:
        files = self._tokenizer_files
        files[TOKENIZER_CONFIG] = _json(json.loads(files.get(TOKENIZER_CONFIG, "{}")) | changes)
        if _SPECIAL_TOKENS in files:
            roles = {key: token for key, token in changes.items() if key.endswith("_token")}
            files[_SPECIAL_TOKENS] = _json(json.loads(files[_SPECIAL_TOKENS]) | roles)

    def save(self, folder: Path, config: PreTrainedConfig | None) -> None:
        folder.mkdir(exist_ok=True)
        _write(folder, self._model_files)
        if config is not None:
            self._save_config(folder, config)
        # `save_pretrained` would refuse the inconsistent sampling settings that some published models have.
        self._generation.to_json_file(folder / "generation_config.json", use_diff=True)
        if self._tokenizer is not None:
            self._save_tokenizer(folder, self._tokenizer, has_config=config is not None)

    def _save_config(self, folder: Path, config: PreTrainedConfig) -> None:
        if settings := self._written and updated_settings(self._written, config):
            _write_json(folder / "config.json", settings)
            return
        if self.model._auto_class is not None:  # The model brought its own code.
            custom_object_save(self.model, folder, config=config)
        config.save_pretrained(folder)

    def _save_tokenizer(self, folder: Path, tokenizer: PreTrainedTokenizerBase, has_config: bool) -> None:
        _write(folder, self._tokenizer_files)
        settings = json.loads(self._tokenizer_files.get(TOKENIZER_CONFIG, "{}"))
        if tokenizer.chat_template != getattr(self._source.tokenizer, "chat_template", None):
            (folder / LEGACY_TEMPLATE).unlink(missing_ok=True)  # A processor would prefer it.
            settings, _ = tokenizer.save_chat_templates(folder, settings, None, save_jinja_files=True)
            _write_json(folder / TOKENIZER_CONFIG, settings)
        if has_config in self._loads_as_it_is or self._loads_alike(folder, tokenizer):
            self._loads_as_it_is.add(has_config)
            return
        # transformers also chooses the class by the config.json beside it and by the hub id, so it has to be told.
        name = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
        _write_json(folder / TOKENIZER_CONFIG, settings | {"tokenizer_class": name})
        if not self._loads_alike(folder, tokenizer):
            logger.warning(
                "The source's files do not give the run's tokenizer, so it is saved for transformers 5 only."
            )
            tokenizer.save_pretrained(folder)

    def _loads_alike(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> bool:
        with suppress(Exception):  # Whatever it is, the answer is no.
            found = AutoTokenizer.from_pretrained(folder, trust_remote_code=self._source.trust_remote_code)
            return tokenizes_alike(found, tokenizer) and found.chat_template == tokenizer.chat_template
        return False


def _has_a_new_eos(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> bool:
    """By `model.eos_token`, of this run or of the one that made the adapter, which has no config.json to keep it in."""
    if "eos_token" in source.tokenizer_edits:
        return True
    of_base = source.without_adapter().own_tokenizer() if source.adapter else None
    return of_base is not None and tokenizer.eos_token not in (None, of_base.eos_token)


def _ways_to_pad(tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig) -> Iterator[int]:
    """Token ids, the best first."""
    tokens = range(min(config.vocab_size, len(tokenizer) if tokenizer else config.vocab_size))
    known: list[Any] = [tokenizer.pad_token_id if tokenizer else getattr(config, "pad_token_id", None)]
    known += [index for index, token in tokenizer.added_tokens_decoder.items() if token.special] if tokenizer else []
    yield from (token for token in known if token in tokens)
    # Padding makes it a special token, which is found in text by its name. So that name should not be its text.
    for token in reversed(tokens):
        if tokenizer is None or tokenizer.decode([token]) != tokenizer.convert_ids_to_tokens(token):
            yield token


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    file = folder / TOKENIZER_CONFIG
    return json.loads(file.read_bytes()) if file.exists() else {}


def added_token_entries(tokenizer: PreTrainedTokenizerBase) -> dict[int, dict[str, Any]]:
    """As a tokenizer's files list them."""
    return {index: token.__getstate__() for index, token in sorted(tokenizer.added_tokens_decoder.items())}


def tokenizes_alike(one: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase) -> bool:
    def essence(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        steps = (backend.normalizer, backend.pre_tokenizer, backend.decoder) if backend else ()
        ends = tokenizer.encode(""), tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        return [tokenizer.get_vocab(), ends, [step and step.__getstate__() for step in steps]]

    return essence(one) == essence(other)


def _after_training(own: Templates | None, trained: Templates | None) -> Templates | None:
    """The trained template is the default, and none of the source's named ones is lost."""
    if trained is None or not isinstance(own, dict):
        return trained or own
    templates = own | (trained if isinstance(trained, dict) else {"default": trained})
    is_displaced = "default" in own and own["default"] not in templates.values()
    return {"source_default": own["default"], **templates} if is_displaced else templates


def _settings_in(home: Home) -> dict[str, Any]:
    written = without_quantization(PreTrainedConfig.get_config_dict(home.folder)[0])
    return {key: value for key, value in written.items() if key not in ("_commit_hash", "_name_or_path")}


def _read(home: Home | None, patterns: Iterable[str]) -> dict[str, bytes]:
    if home is None:
        return {}
    try:
        paths = [path for pattern in patterns for path in home.folder.glob(pattern) if path.is_file()]
        # A model's, a tokenizer's or a processor's settings name their own code in this way.
        if any(b'"auto_map"' in path.read_bytes() for path in home.folder.glob("*config.json")):
            paths += home.folder.glob("*.py")
        return {str(path.relative_to(home.folder)): path.read_bytes() for path in paths}
    except OSError as error:
        raise UserError(f"model: cannot read {error.filename}, which the export needs: {error.strerror}.") from None


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(contents)


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_bytes(_json(contents))


def _json(contents: dict[str, Any]) -> bytes:
    return json.dumps(contents, indent=2).encode() + b"\n"
