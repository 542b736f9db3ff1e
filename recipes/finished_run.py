"""For the commands that use a run's model: finding it, loading it with stock code, and reading rows as it did."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from meshtune.components.checkpoint.manifest import Manifest
from meshtune.components.config.dataset import DatasetConfig
from meshtune.components.config.schema import Config, ModelConfig
from meshtune.components.config.validation import validate
from meshtune.components.errors import UserError, import_extra
from meshtune.components.model.balance import for_inference
from meshtune.components.model.source import ModelSource
from meshtune.components.run.folder import RunFolder


def finished_run(path: Path) -> tuple[RunFolder, Config]:
    folder = RunFolder(path.parent if path.name == "final" else path)
    if not folder.config.is_file():
        raise UserError(f"{path} is no run's folder. Name the output_dir of a run.")
    if not folder.final.is_dir():
        raise UserError(f"{folder.path} has no final/ yet. Run its training command again to finish it.")
    return folder, validate(folder.read_config())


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


def load_trained_model(folder: RunFolder, config: Config, options: dict[str, Any]) -> Any:
    """`options` go to transformers' `from_pretrained`."""
    options = {"trust_remote_code": config.model.trust_remote_code} | options
    if not folder.final.is_dir():
        raise UserError(f"{folder.path} has no final/. Train again to write it.")
    if config.method.name == "reward":
        return AutoModelForSequenceClassification.from_pretrained(folder.final, **options)
    if not config.peft:
        return AutoModelForCausalLM.from_pretrained(folder.final, **options)
    base = ModelSource.open(base_section(folder, config, None)).without_new_rows()
    base.weight_files()
    model = AutoModelForCausalLM.from_pretrained(base.weights, **{"config": for_inference(base.config)} | options)
    keys = weights_at(str(folder.final)) | {"base_model": base.weights, "trust_remote_code": base.trust_remote_code}
    adapted = ModelSource.open(ModelConfig.model_validate(keys))
    if adapted.vocab_size > adapted.stored_rows:
        model.resize_token_embeddings(adapted.vocab_size)
    model.generation_config = adapted.generation_config()  # It has the trained stop token.
    return import_extra("peft", extra="lora", needed_for="A LoRA run").PeftModel.from_pretrained(model, folder.final)


def base_section(folder: RunFolder, config: Config, moved_to: str | None) -> ModelConfig:
    """The base model that the run's weights or adapter belong to, without any adapter that the run started from."""
    # A checkpoint knows the base model's absolute path. The config's may be relative to where training ran.
    recorded = [Manifest.read(checkpoint).base_model for checkpoint in folder.saved_checkpoints()[:1]]
    facts = folder.final_facts()
    names = moved_to, *recorded, facts.get("base_model"), config.model.pretrained_model_name_or_path
    if not any(names):
        raise UserError("This adapter's base had random weights. `meshtune export --merge` makes a model of both.")
    keys = weights_at(next(filter(None, names))) | {"revision": None if moved_to else facts.get("revision")}
    if "base_model" in facts:  # The run started from an adapter, and the subfolder was that adapter's.
        keys["subfolder"] = None
    return config.model.model_copy(update=keys)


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
