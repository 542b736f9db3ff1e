"""For the commands that use a run's model: finding it, loading it, and reading rows as it did."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TextIO

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerBase,
)

from meshtune.components.checkpoint.manifest import DamagedCheckpointError, Manifest
from meshtune.components.checkpoint.resume import Checkpoint, open_checkpoint
from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.distributed import DistributedConfig
from meshtune.components.config.method import RowKind
from meshtune.components.config.schema import Config, ModelConfig
from meshtune.components.config.validation import validate
from meshtune.components.data.batching.split import TOKEN_BUDGET, BatchSplitter
from meshtune.components.data.corpus import Corpus, load_corpus
from meshtune.components.data.images import TEXT_ONLY, ImageSupport
from meshtune.components.data.prompts import Prompter
from meshtune.components.data.tokenizing.template_sources import find_chat_template
from meshtune.components.device.backends import has_bf16, own_backends
from meshtune.components.engine.engine import Engine
from meshtune.components.errors import UserError, import_extra
from meshtune.components.launch.process import silenced
from meshtune.components.model.balance import for_inference
from meshtune.components.model.build import build_empty
from meshtune.components.model.hub import ADAPTER_CONFIG
from meshtune.components.model.settings import setting
from meshtune.components.model.source import ModelSource
from meshtune.components.model.weights import base_as_trained
from meshtune.components.parallel.mesh import Mesh, local_device
from meshtune.components.run.folder import RunFolder, is_checkpoint, model_facts, usable_path
from meshtune.recipes.choices import as_frozen

logger = logging.getLogger(__name__)

# These commands have options where training has config keys.
_AS_OPTIONS = {
    r"Name it in model\.base_model or, .*": "If it has moved, name it with --base-model.",
    r"model\.base_model": "--base-model",
    r"Set model\.trust_remote_code": "Add --trust-remote-code",
    r"^model\.pretrained_model_name_or_path: ": "",
}


@dataclass(frozen=True)
class TrainedModel:
    """One step's weights, in one or both of the forms that a run leaves them in."""

    path: Path
    """What the user named."""
    run: RunFolder | None
    folder: Path | None
    """`final/` or `best/`: stock files, in the source's dtype."""
    has_checkpoint: bool

    @classmethod
    def find(cls, name: str | Path) -> Self | None:
        """A checkpoint, `final/`, `best/`, or a run for its latest weights. None for anything else."""
        path = usable_path(name, "The model")
        if is_checkpoint(path):
            return cls(path, None, None, has_checkpoint=True)
        for folder in (path, path.resolve()):
            run = RunFolder(folder.parent)
            if folder in (run.final, run.best) and folder.is_dir() and run.config.is_file():
                return cls(path, run, folder, has_checkpoint=False)
        run = RunFolder(path)
        saved = max(run.saved_steps(), default=-1)
        finished = model_facts(run.final).get("step", 0) if run.final.is_dir() and run.config.is_file() else -1
        if saved > finished:
            logger.info("%s is not finished, so it stands for its newest checkpoint.", path)
        elif finished < 0:
            if run.has_started:
                raise UserError(f"{path} has no final/ and no checkpoint yet. Run its training command to finish it.")
            return None
        return cls(path, run, run.final if finished >= saved else None, has_checkpoint=saved >= finished)

    @classmethod
    def open(cls, name: str | Path) -> Self:
        if found := cls.find(name):
            return found
        raise UserError(
            f"{name} is no checkpoint and no run's folder. Name a run's output_dir, or the final/, best/ or "
            "checkpoints/step_N in it."
        )

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """All of its files are checked, so it is opened only for a command that reads them."""
        return open_checkpoint(self.path, Mesh(torch.device("cpu")))

    @cached_property
    def manifest(self) -> Manifest:
        """A folder has none of its own, so it gets what the run still knows."""
        if self.run is None or self.folder is None:
            return self.checkpoint.manifest
        config, facts = self.run.read_config(), model_facts(self.folder)
        step, attempt = facts.get("step", 0), facts.get("attempt", "")
        for checkpoint in self.run.saved_checkpoints():  # The config's paths may be relative to where training ran.
            with suppress(DamagedCheckpointError):
                return replace(Manifest.read(checkpoint), step=step, attempt=attempt, config=config)
        named = validate(config).model.pretrained_model_name_or_path
        named = str(Path(named).resolve()) if named and Path(named).exists() else named
        base, adapter = (facts["base_model"], named) if "base_model" in facts else (named, None)
        commits = {base: facts["revision"]} if base and "revision" in facts else {}
        return Manifest(step, step, "", attempt, config, "", "", "", base, commits=commits, adapter=adapter)

    @cached_property
    def config(self) -> Config:
        return validate(self.manifest.config)

    @property
    def metrics(self) -> bytes:
        """The lines of `metrics.jsonl` up to this step."""
        if self.run is None or self.folder is None:
            return RunFolder(self.checkpoint.folder).metrics.read_bytes()
        lines = self.run.read_metrics() if self.run.metrics.exists() else []
        return "".join(json.dumps(line) + "\n" for line in lines if line["step"] <= self.manifest.step).encode()

    def base_section(self, moved_to: str | None) -> ModelConfig:
        """The base model that the weights or the adapter belong to, without any adapter that the run started from."""
        manifest = self.manifest
        if (name := moved_to or manifest.base_model) is None:
            raise UserError("This adapter's base had random weights. `meshtune export --merge` makes a model of both.")
        keys = weights_at(name) | {"revision": None if moved_to else manifest.base_commit}
        if manifest.adapter:  # The subfolder was that adapter's.
            keys["subfolder"] = None
        return self.config.model.model_copy(update=keys)

    def source(self, folder: Path, base_model: str | None, trust_remote_code: bool) -> ModelSource:
        return open_source(self.section(folder, base_model, trust_remote_code), trust_remote_code)

    def section(self, folder: Path, base_model: str | None, trust_remote_code: bool) -> ModelConfig:
        """For `folder`, which holds these weights as stock files. `base_model` counts only for an adapter."""
        keys, model = weights_at(str(folder)), self.config.model
        keys["processor"] = model.processor
        if (folder / ADAPTER_CONFIG).is_file():  # It carries neither the base model's subfolder nor its overrides.
            if model.subfolder and not self.manifest.adapter:
                base_model = str(open_source(self.base_section(base_model), trust_remote_code).weight_files()[0].parent)
            keys |= {"base_model": base_model, "overrides": model.overrides}
        return ModelConfig(**keys)


def open_source(section: ModelConfig, trust_remote_code: bool) -> ModelSource:
    try:
        return ModelSource.open(section.model_copy(update={"trust_remote_code": trust_remote_code}))
    except UserError as error:
        message = str(error)
        for key, option in _AS_OPTIONS.items():
            message = re.sub(key, option, message)
        raise UserError(message) from None


def prompter_of(
    config: Config,
    tokenizer: PreTrainedTokenizerBase,
    system: str | None = None,
    options: dict[str, Any] | None = None,
    image_support: ImageSupport = TEXT_ONLY,
) -> Prompter:
    """For the tokenizer that the run has exported."""
    template = find_chat_template(final_template(config), tokenizer, "dataset.chat_template")
    if config.model.processor is not None:  # A run saves that key exactly if its model had a tower.
        image_support = image_support.with_tower()
    return Prompter(config.datasets[0], tokenizer, template, system, RowKind.of(config.method), options, image_support)


def final_template(config: Config) -> str | None:
    """`dataset.chat_template` for `final/`, which has the template that was trained with, even if its file has gone."""
    if any(dataset.chat_template == "none" for dataset in config.datasets):
        return "none"
    return "default" if any(dataset.chat_template for dataset in config.datasets) else None


def reading_as(dataset: DatasetConfig, path: str, changes: dict[str, Any]) -> DatasetConfig:
    """All of another file, in the way of a training dataset."""
    file = {"path": path, "arguments": {}, "validation_share": 0, "streaming": False}
    file |= dict.fromkeys(("target", "name", "split", "revision", "limit", "weight"))
    return dataset.model_copy(update=file | changes)


def corpus_loader(source: ModelSource, kind: RowKind, seed: int) -> Callable[..., Corpus]:
    """`load_corpus`, with the tokens and the images of a model that trains no more."""
    tokenizer, size, images = source.tokenizer, source.vocab_size, source.image_support
    return partial(load_corpus, tokenizer=tokenizer, vocab_size=size, seed=seed, kind=kind, image_support=images)


@own_backends()
def frozen_on_one_device(source: ModelSource) -> Engine:
    device = local_device()
    dtype = torch.bfloat16 if device.type == "cuda" and has_bf16() else torch.float32
    if source.has_scalar_head:  # Rounding the weights to bf16 would move the scores.
        dtype = torch.promote_types(dtype, source.dtype)
    longest = setting(source.config.get_text_config(), "max_position_embeddings") or 1
    with silenced():  # The choice of a path is explained in terms of training. The sampler says what it means here.
        layout = Mesh(device), DistributedConfig(), BatchSplitter(max_tokens=TOKEN_BUDGET[device.type][0])
        engine = Engine(as_frozen(source), *layout, dtype, longest, False, None, None)
    engine.load_initial_weights(seed=0)
    return engine


def load_trained_model(folder: RunFolder, config: Config, options: dict[str, Any]) -> Any:
    """`options` go to transformers' `from_pretrained`."""
    options = {"trust_remote_code": config.model.trust_remote_code} | options
    if not folder.final.is_dir():
        raise UserError(f"{folder.path} has no final/. Train again to write it.")
    if config.method.name == "reward":
        return AutoModelForSequenceClassification.from_pretrained(folder.final, **options)
    trained = TrainedModel.open(folder.final)
    auto_class = AutoModelForCausalLM if trained.config.model.processor is None else AutoModelForImageTextToText
    if not config.peft:
        return auto_class.from_pretrained(folder.final, **options)
    base = ModelSource.open(trained.base_section(None)).without_new_rows()
    base.weight_files()
    keys = weights_at(str(folder.final)) | {"base_model": base.weights, "trust_remote_code": base.trust_remote_code}
    adapted = ModelSource.open(ModelConfig.model_validate(keys))
    options = {"config": for_inference(base.config)} | options
    if (adapted.stored_nf4 or base.stored_as) and "quantization_config" not in options:
        weights = dict(base_as_trained(replace(base, nf4=adapted.stored_nf4), config.peft))
        model = type(build_empty(base)).from_pretrained(None, state_dict=weights, **options)
    else:
        model = auto_class.from_pretrained(base.weights, **options)
    if adapted.vocab_size > adapted.stored_rows:
        model.resize_token_embeddings(adapted.vocab_size)
    model.generation_config = adapted.generation_config()  # It has the trained stop token.
    return import_extra("peft", extra="lora", needed_for="A LoRA run").PeftModel.from_pretrained(model, folder.final)


def started_from(manifest: Manifest) -> dict[str, Any]:
    """The run's `model` section, with the places and the commit that its names stood for."""
    section = manifest.config["model"] | {"revision": manifest.base_commit}
    if manifest.adapter:
        return section | weights_at(manifest.adapter) | {"base_model": manifest.base_model, "revision": None}
    return section | weights_at(manifest.base_model) if manifest.base_model else section


def weights_at(name: str) -> dict[str, Any]:
    return {"pretrained_model_name_or_path": name, "config": None, "base_model": None}


@contextmanager
def created(path: Path | None) -> Iterator[TextIO]:
    """Stdout, or a new file. It is opened before the long work, and removed if that fails."""
    if path is None:
        yield sys.stdout
        return
    try:
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise UserError(f"--output {path}: {error.strerror}. Name a new file.") from None
    try:
        with file:
            yield file
    except BaseException:
        path.unlink()
        raise
